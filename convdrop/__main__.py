"""The command line: `python -m convdrop demo`, `info` and `verify`."""

import argparse
import itertools
import platform
import sys
from pathlib import Path

import numpy as np

import convdrop as cd
from convdrop import _backend
from convdrop._backend.cuda import devices as cuda_devices
from convdrop._demo import idx

__all__: list[str] = []


def _device_names() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(cd.cuda.device_count()))]


def _device(command: str, name: str) -> str:
    try:
        return _backend.backend_for("--device", name).device
    except (RuntimeError, ValueError) as error:
        sys.exit(f"convdrop {command}: {error}")


def _info() -> None:
    print(f"convdrop:        {cd.__version__} (numerics version {cd.NUMERICS_VERSION})")
    print(f"Python:          {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"NumPy:           {np.__version__}")
    print(f"instruction set: {_backend.get_isa()} (available: {', '.join(_backend.available_isas())})")
    print(f"threads:         {cd.get_num_threads()}{'' if _backend.HAS_OPENMP else ' (built without OpenMP)'}")
    print(f"devices:         {', '.join(_device_names())}")
    names = _device_names()[1:]
    for name in names:
        try:
            print(f"{name + ':':17}{cd.cuda.get_device_name(name)}")
        except RuntimeError as error:
            print(f"{name + ':':17}{error}")
    if not names:
        print(f"cuda:            not available: {cuda_devices.why_unavailable()}")


def _verify(devices: list[str]) -> None:
    from convdrop._verify import differences

    def passes(device: str, label: str) -> bool:
        total, wrong = differences(device)
        verdict = f"{len(wrong)} of {total} DIFFER: {', '.join(wrong)}" if wrong else f"all {total} hashes match"
        print(f"{label + ':':28} {verdict}", flush=True)
        return not wrong

    print(f"convdrop {cd.__version__}, numerics version {cd.NUMERICS_VERSION}, on {platform.machine()}")
    results, counts = [], sorted({1, max(cd.get_num_threads(), 1 + _backend.HAS_OPENMP)})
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


def _demo(folder: Path, steps: int, seed: int, device: str) -> None:
    from convdrop._demo.train import train

    try:
        folder = idx.find_folder(folder)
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
    network = train(training, steps, seed, device)
    print(f"accuracy={network.accuracy(held_out):.4f} sha256={network.sha256()}")


def _main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m convdrop", description=cd.__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the versions, instruction set, threads and devices")
    demo = commands.add_parser(
        "demo", help="train a small network, and print its accuracy and hash", allow_abbrev=False
    )
    data_help = "a folder with the four IDX files in or below it, gzipped or not (default: a slice of Fashion-MNIST)"
    demo.add_argument("--data", type=Path, default=idx.SHIPPED, metavar="DIR", help=data_help)
    demo.add_argument("--steps", type=int, default=400, help="batches to train on (default: %(default)s)")
    demo.add_argument("--seed", type=int, default=0, help="for the weights, batches and masks (default: %(default)s)")
    demo.add_argument("--device", default="cpu", help="cpu, cuda or a name such as cuda:1 (default: %(default)s)")
    verify = commands.add_parser("verify", help="check that this machine gives the pinned bits", allow_abbrev=False)
    verify.add_argument("--device", help="check only this one (default: all that are available)")
    options = parser.parse_args(arguments)
    if options.command == "info":
        _info()
    elif options.command == "verify":
        _verify([_device("verify", name) for name in ([options.device] if options.device else _device_names())])
    elif not (1 <= options.steps <= sys.maxsize and 0 <= options.seed < 2**64):
        demo.error(f"--steps {options.steps} must be at least 1, and --seed {options.seed} from 0 to 2**64 - 1")
    else:
        _demo(options.data, options.steps, options.seed, _device("demo", options.device))


if __name__ == "__main__":
    try:
        _main()
    except KeyboardInterrupt:
        sys.exit(130)
