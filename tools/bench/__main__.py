"""Times convdrop against its peers. Run `python tools/bench` with nothing else running; it prints Markdown."""

import argparse
import io
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from pkgutil import resolve_name

import manual
from run import Run
from suites.frozen import PEERS

# The suites of each module of suites/. A module is imported when it is needed, since `tasks` imports PyTorch.
MODULES = {
    "frozen": ["models", "first_call", "model_memory"],
    "onnx_files": ["onnx_files", "onnx_loading"],
    "converted": ["inference", "training", "training_memory", "calls", "converted"],
    "programs": ["programs", "program_operations", "operations"],
    "shards": ["shards", "record"],
    "native": ["networks", "memory"],
    "layers": ["layers", "unseen", "onnx", "avx2", "float64", "malloc", "scaling", "penalty", "small", "growth"],
    "dropout": ["dropout"],
    "sweep": ["sweep"],
    "shared": ["shared"],
    "tasks": ["tasks"],
}
SUITES = {suite: module for module, suites in MODULES.items() for suite in suites}
DEFAULT = ["layers", "dropout"]


class Echoed(io.StringIO):
    """Keeps what is printed, and shows it at once."""

    def write(self, text: str) -> int:
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python tools/bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"'all', or some of {', '.join(SUITES)} (default: {' '.join(DEFAULT)})")
    add("--layers", default="", metavar="REGEX", help="only the layers, kinds of `sweep` or `shared` that match")
    add("--networks", default="", metavar="REGEX", help="only the networks, programs or operations that match")
    add("--peers", default=",".join(PEERS), help="those of the frozen networks' suites (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the cases of `sweep`")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=7, help="turns that each library gets at each cell")
    add("--chart", metavar="FILE", type=Path, help="draw the models suite, or else layers, as .svg or .png")
    add("--against", metavar="DIR", type=Path, help="race another checkout, which is built in place")
    add("--write", action="store_true", help="put each suite's tables and chart into docs/")
    options = parser.parse_args()
    if options.suites == ["all"]:
        options.suites = list(SUITES)
    elif not options.suites and not options.against:
        options.suites = DEFAULT
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(sorted(unknown))}. Pass 'all', or some of {', '.join(SUITES)}")
    drawn = [suite for suite in manual.CHARTS if suite in options.suites]
    if min(options.threads, options.rounds) < 1 or (options.chart and not drawn):
        parser.error("--threads and --rounds start at 1, and --chart needs the models or the layers suite")
    options.peers = list(dict.fromkeys(options.peers.split(",")))
    if unknown := set(options.peers) - set(PEERS):
        parser.error(f"no peer is called {', '.join(map(repr, sorted(unknown)))}. Pass some of {','.join(PEERS)}")
    if options.write and (options.layers or options.networks or options.peers != PEERS or options.chart):
        parser.error("--write takes whole suites, and draws their charts. Drop --layers, --networks, --peers, --chart")
    options.charts = manual.CHARTS if options.write else {drawn[0]: options.chart} if options.chart else {}
    return options


def main() -> None:
    options = parsed()
    for name in ["machine", *options.suites, *["against"] * bool(options.against)]:
        start = time.perf_counter()
        print(f"\n## {name}", flush=True)
        with Run(options) as run, redirect_stdout(Echoed()) as printed:
            resolve_name(f"suites.{SUITES.get(name, name)}:{name}")(run)
        if options.write:
            manual.write(name, printed.getvalue())
        print(f"bench: {name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
