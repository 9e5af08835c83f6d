"""`python -m convdrop run`: another program, routed and perhaps recorded, with no edit."""

import atexit
import json
import os
import runpy
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from convdrop.torch._audit import Uncovered, refuse
from convdrop.torch._record.record import record
from convdrop.torch._whole_program import enable_with


class _Tally:
    """Counts what stays in PyTorch. Workers add theirs to a file, since they may be killed at any time."""

    def __init__(self) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="convdrop-")
        os.close(descriptor)
        self._process, self._counts = os.getpid(), Counter[Uncovered]()

    def __call__(self, found: Uncovered) -> None:
        if os.getpid() == self._process:
            self._counts[found] += 1
        elif os.path.exists(self._path):
            with open(self._path, "ab", buffering=0) as file:
                file.write(f"{json.dumps(found)}\n".encode())

    def print(self) -> None:
        if os.getpid() != self._process:
            return
        with open(self._path, "rb") as file:
            counts = self._counts + Counter(Uncovered(*json.loads(line)) for line in file if line.endswith(b"\n"))
        os.unlink(self._path)
        lines = [f"{count:>9,}  {found}" for found, count in counts.items()]
        heading = "These stayed in PyTorch, and may change bits:" if lines else "Nothing inexact stayed in PyTorch."
        print(f"convdrop run: {heading}", *lines, sep="\n", file=sys.stderr)


def run(
    target: str, is_module: bool, arguments: Sequence[str], routes: bool, strict: bool, record_path: str | None
) -> None:
    """As Python would run it. Whatever it raises, its `SystemExit` too, passes on."""
    sys.argv = [target, *arguments]
    if not is_module and not sys.flags.safe_path:
        sys.path[0] = str(Path(target).resolve().parent)
    with record(record_path) if record_path else nullcontext():
        if routes and strict:
            enable_with(refuse)
        elif routes:
            tally = _Tally()
            # The program's own threads, and its own exit functions, come first.
            atexit.register(tally.print)
            enable_with(tally)
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
