"""The command line: `python -m convdrop demo` and `python -m convdrop info`."""

import argparse
import platform
import sys
from pathlib import Path

import numpy as np

import convdrop as cd
from convdrop import _backend
from convdrop._backend.cuda import devices as cuda_devices
from convdrop._demo import idx

__all__: list[str] = []


def _info() -> None:
    print(f"convdrop:        {cd.__version__} (numerics version {cd.NUMERICS_VERSION})")
    print(f"Python:          {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"NumPy:           {np.__version__}")
    print(f"instruction set: {_backend.get_isa()} (available: {', '.join(_backend.available_isas())})")
    print(f"threads:         {cd.get_num_threads()}")
    names = [f"cuda:{index}" for index in range(cd.cuda.device_count())]
    print(f"devices:         {', '.join(['cpu', *names])}")
    for name in names:
        try:
            print(f"{name + ':':17}{cd.cuda.get_device_name(name)}")
        except RuntimeError as error:
            print(f"{name + ':':17}{error}")
    if not names:
        print(f"cuda:            not available: {cuda_devices.why_unavailable()}")


def _demo(folder: Path, steps: int, seed: int, device: str) -> None:
    from convdrop._demo.train import train

    try:
        device = _backend.backend_for("--device", device).device
    except (RuntimeError, ValueError) as error:
        sys.exit(f"convdrop demo: {error}")
    try:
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


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m convdrop", description=cd.__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the versions, instruction set, threads and devices")
    demo = commands.add_parser(
        "demo", help="train a small network, and print its accuracy and hash", allow_abbrev=False
    )
    data_help = "a folder with the four IDX files, gzipped or not (default: a slice of Fashion-MNIST)"
    demo.add_argument("--data", type=Path, default=idx.SHIPPED, metavar="DIR", help=data_help)
    demo.add_argument("--steps", type=int, default=400, help="batches to train on (default: %(default)s)")
    demo.add_argument("--seed", type=int, default=0, help="for the weights, batches and masks (default: %(default)s)")
    demo.add_argument("--device", default="cpu", help="cpu, cuda or a name such as cuda:1 (default: %(default)s)")
    options = parser.parse_args()
    if options.command == "info":
        _info()
    elif not (1 <= options.steps <= sys.maxsize and 0 <= options.seed < 2**64):
        demo.error(f"--steps {options.steps} must be at least 1, and --seed {options.seed} from 0 to 2**64 - 1")
    else:
        _demo(options.data, options.steps, options.seed, options.device)


if __name__ == "__main__":
    try:
        _main()
    except KeyboardInterrupt:
        sys.exit(130)
