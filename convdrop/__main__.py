"""The command line: `python -m convdrop demo`, `info`, `verify`, `run`, `diff` and `onnx`."""

import argparse
import importlib.util
import itertools
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import convdrop as cd
from convdrop import _backend
from convdrop._backend.cuda import devices as cuda_devices
from convdrop._demo import idx

__all__: list[str] = []

# A command gets its own parser, through which it reports bad arguments, and the options.
_Command = Callable[[argparse.ArgumentParser, argparse.Namespace], None]
_DEVICE_HELP = "cpu, cuda or a name such as cuda:1 (default: %(default)s)"


def _device_names() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(cd.cuda.device_count()))]


def _device(command: str, name: str) -> str:
    try:
        return _backend.backend_for("--device", name).device
    except (RuntimeError, ValueError) as error:
        sys.exit(f"convdrop {command}: {error}")


def _info(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    print(f"convdrop:        {cd.__version__} (numerics version {cd.NUMERICS_VERSION})")
    print(f"Python:          {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"NumPy:           {np.__version__}")
    print(f"instruction set: {_backend.get_isa()} (available: {', '.join(_backend.available_isas())})")
    print(f"threads:         {cd.get_num_threads()}{'' if _backend.HAS_OPENMP else ' (its own, without OpenMP)'}")
    print(f"devices:         {', '.join(_device_names())}")
    names = _device_names()[1:]
    for name in names:
        try:
            print(f"{name + ':':17}{cd.cuda.get_device_name(name)}")
        except RuntimeError as error:
            print(f"{name + ':':17}{error}")
    if not names:
        print(f"cuda:            not available: {cuda_devices.why_unavailable()}")


def _verify(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    from convdrop._verify import differences

    def passes(device: str, label: str) -> bool:
        total, wrong = differences(device)
        verdict = f"{len(wrong)} of {total} DIFFER: {', '.join(wrong)}" if wrong else f"all {total} hashes match"
        print(f"{label + ':':28} {verdict}", flush=True)
        return not wrong

    devices = [_device("verify", name) for name in ([options.device] if options.device else _device_names())]
    print(f"convdrop {cd.__version__}, numerics version {cd.NUMERICS_VERSION}, on {platform.machine()}")
    results, counts = [], sorted({1, max(cd.get_num_threads(), 2)})
    for device in devices:
        if device != "cpu":
            results.append(passes(device, f"{device}, {cd.cuda.get_device_name(device)}"))
            continue
        for isa, threads in itertools.product(_backend.available_isas(), counts):
            _backend.set_isa(isa)
            cd.set_num_threads(threads)
            results.append(passes(device, f"cpu, {isa}, {threads} thread{'s' * (threads > 1)}"))
    if not all(results):
        sys.exit(
            "convdrop verify: this machine did not give the pinned bits. Report it with `python -m convdrop info`."
        )


def _demo(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    from convdrop._demo.train import train

    if not (1 <= options.steps <= sys.maxsize and 0 <= options.seed < 2**64):
        parser.error(f"--steps {options.steps} must be at least 1, and --seed {options.seed} from 0 to 2**64 - 1")
    device = _device("demo", options.device)
    try:
        folder = idx.find_folder(options.data)
        training, held_out = idx.read_split(folder, "train"), idx.read_split(folder, "t10k")
    except idx.DataError as error:
        sys.exit(f"convdrop demo: {error}")
    source = "Fashion-MNIST (Zalando Research, MIT licence)" if folder == idx.SHIPPED else folder
    print(f"{source}: {len(training.labels):,} images to train on, {len(held_out.labels):,} held out.")
    if device == "cpu":
        print(f"Running on {_backend.get_isa()}, threads: {cd.get_num_threads()}. Neither changes the last line.")
    else:
        print(f"Running on {device}, {cd.cuda.get_device_name(device)}. The last line is the same on the CPU.")
    sys.stdout.flush()
    network = train(training, options.steps, options.seed, device)
    print(f"accuracy={network.accuracy(held_out):.4f} sha256={network.sha256()}")


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    program = options.program if options.module is None else [*options.module, *options.program]
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        parser.error("name a script or -m MODULE")
    target, *arguments = program
    if options.strict and options.no_routing:
        parser.error("--strict needs routing. Drop one of --strict and --no-routing")
    if options.module is None and not Path(target).exists():
        parser.error(f"there is no file {target}")
    if options.module is not None and not importlib.util.find_spec(target.partition(".")[0] or "?"):
        parser.error(f"there is no module {target}")
    if options.record and (Path(options.record).is_dir() or not Path(options.record).parent.is_dir()):
        parser.error(f"--record {options.record} must name a file in a folder that exists")
    if options.record and Path(options.record).resolve() == Path(target).resolve():
        parser.error(f"--record {options.record} would overwrite the script. Name another file")
    try:
        from convdrop.torch._run import run
    except ImportError as error:
        sys.exit(f"convdrop run: {error}")
    run(target, options.module is not None, arguments, not options.no_routing, options.strict, options.record)


def _diff(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    from convdrop._diff import compare
    from convdrop._records import RecordError

    try:
        is_same, text = compare(*options.records)
    except (OSError, RecordError) as error:
        print(f"convdrop diff: {error}", file=sys.stderr)
        sys.exit(2)
    print(text)
    sys.exit(0 if is_same else 1)


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, = and a value")
    return name, value


def _onnx(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not all(size.isdecimal() for _, size in options.size) or not 0 <= (options.seed or 0) < 2**64:
        parser.error("--size takes a whole number after the =, and --seed one from 0 to 2**64 - 1")
    sizes, device = {name: int(size) for name, size in options.size}, _device("onnx", options.device)
    try:
        from convdrop.onnx._command import report

        report(options.model, options.seed, dict(options.input), sizes, device)
    except (ImportError, OSError, ValueError, NotImplementedError, MemoryError) as error:
        sys.exit(f"convdrop onnx: {error}")


def _add_demo_arguments(demo: argparse.ArgumentParser) -> None:
    data_help = "a folder with the four IDX files in or below it, gzipped or not (default: a slice of Fashion-MNIST)"
    demo.add_argument("--data", type=Path, default=idx.SHIPPED, metavar="DIR", help=data_help)
    demo.add_argument("--steps", type=int, default=400, help="batches to train on (default: %(default)s)")
    demo.add_argument("--seed", type=int, default=0, help="for the weights, batches and masks (default: %(default)s)")
    demo.add_argument("--device", default="cpu", help=_DEVICE_HELP)


def _add_run_arguments(run: argparse.ArgumentParser) -> None:
    run.usage = "%(prog)s [-h] [--strict] [--no-routing] [--record FILE] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    run.add_argument("--strict", action="store_true", help="stop at the first operation that may change bits")
    run.add_argument("--no-routing", action="store_true", help="leave every operation to PyTorch, to record that")
    run.add_argument("--record", metavar="FILE", help="write a digest of each operation, for `diff`")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script to run, and its arguments")


def _add_onnx_arguments(onnx: argparse.ArgumentParser) -> None:
    add_pairs = partial(onnx.add_argument, type=_assignment, action="append", default=[])
    onnx.add_argument("model", metavar="MODEL.onnx")
    onnx.add_argument("--seed", type=int, help="run it, with this seed for its random operators and other inputs")
    add_pairs("--input", metavar="NAME=FILE.npy", help="run it, with this array as an input")
    add_pairs("--size", metavar="AXIS=N", help="a dynamic axis of the seeded inputs (default: 1)")
    onnx.add_argument("--device", default="cpu", help=_DEVICE_HELP)


def _main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m convdrop", description=cd.__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, action: _Command, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, allow_abbrev=False)
        own.set_defaults(action=partial(action, own))
        return own

    command("info", _info, "print the versions, instruction set, threads and devices")
    _add_demo_arguments(command("demo", _demo, "train a small network, and print its accuracy and hash"))
    verify = command("verify", _verify, "check that this machine gives the pinned bits")
    verify.add_argument("--device", help="check only this one (default: all that are available)")
    _add_run_arguments(command("run", _run, "run a PyTorch program on convdrop, and list what stayed in PyTorch"))
    diff = command("diff", _diff, "name the first operation at which two recorded runs part")
    diff.add_argument("records", nargs=2, metavar="FILE", help="as `run --record` wrote it")
    _add_onnx_arguments(command("onnx", _onnx, "list an ONNX model's inputs and outputs, or run it and print a hash"))
    options = parser.parse_args(arguments)
    options.action(options)


if __name__ == "__main__":
    try:
        _main()
    except KeyboardInterrupt:
        sys.exit(130)
