"""What the five scripts share: the command line, the table and the verdict."""

import argparse
import sys
import textwrap
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import convdrop as cd


class Finding(NamedTuple):
    case: str
    observed: str
    holds: bool | None  # None is only for information


class Setting(NamedTuple):
    """A check is written once, for whichever library is `m`. With `faulty`, it runs on its control instead."""

    m: Any
    device: str
    faulty: bool
    options: argparse.Namespace

    def tensor(self, values: Any) -> Any:
        return self.m.from_numpy(values).to(self.device)


def _print(title: str, findings: list[Finding], words: tuple[str, str]) -> None:
    print(f"\n{title}")
    widths = [max(len(finding[column]) for finding in findings) for column in range(2)]
    for case, observed, holds in findings:
        print(f"  {case:{widths[0]}}  {observed:{widths[1]}}  {'' if holds is None else words[holds]}".rstrip())


def run(
    parser: argparse.ArgumentParser, check: Callable[[Setting], Iterable[Finding]], control: str, explanation: str
) -> None:
    """Exits with 0 only if the property holds on every device, and the check catches the control on each."""
    parser.add_argument("--device", help="cpu, cuda or a name such as cuda:1 (default: all that are available)")
    parser.add_argument("--torch", action="store_true", help="also show what PyTorch does, on the CPU")
    options = parser.parse_args()
    available = ["cpu", *(f"cuda:{index}" for index in range(cd.cuda.device_count()))]
    try:
        devices = [cd.device(options.device)] if options.device else available
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))

    holds = caught = True
    for device in devices:
        name = device if device == "cpu" else f"{device} ({cd.cuda.get_device_name(device)})"
        found, faulty = (list(check(Setting(cd, device, each, options))) for each in (False, True))
        _print(f"convdrop on {name}", found, ("FAILS", "ok"))
        _print(f"The control on {device}: {control}", faulty, ("caught", "-"))
        holds &= False not in [finding.holds for finding in found]
        caught &= False in [finding.holds for finding in faulty]
    if options.torch:
        try:
            import torch
        except ImportError:
            print("\nPyTorch is not installed.")
        else:
            _print(
                f"PyTorch {torch.__version__} on cpu", list(check(Setting(torch, "cpu", False, options))), ("no", "ok")
            )

    print(*(textwrap.fill(" ".join(part.split()), 110) for part in ["", *explanation.split("\n\n")]), sep="\n")
    verdict = "FAIL: the property does not hold" if not holds else "PASS" if caught else "FAIL: the control was missed"
    print(f"\nVerdict on {', '.join(devices)}: {verdict}")
    sys.exit(not (holds and caught))
