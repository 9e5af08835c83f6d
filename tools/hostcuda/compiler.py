"""Stands in for nvcc as PyCUDA calls it. The "cubin" is a shared library for the host, which driver/ loads."""

import argparse
import hashlib
import os
import platform
import re
import struct
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MAGIC = b"HOSTCUDA"

INNER = r"\((?:[^()]|\([^()]*\))*\)"
BOUNDS = rf"(?:__launch_bounds__\s*\(((?:[^(),]|{INNER})+)(?:[^()]|{INNER})*\)\s*)?"
KERNEL = re.compile(rf"(template\s*<[^;{{}}]*)?__global__\s+{BOUNDS}void\s+{BOUNDS}(\w+)\s*\(")
NAMESPACE = re.compile(r"^namespace (\w+) \{", re.MULTILINE)
DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w ]+?)\s+(\w+)\s*\[\s*\]\s*;")


def parse(arguments: list[str]) -> argparse.Namespace:
    """Defaults are nvcc's, so that a flag that the caller forgets changes results here as it would there."""
    parser = argparse.ArgumentParser(prog="nvcc (hostcuda)", allow_abbrev=False)
    for switch in ("--version", "--cubin", "--preprocess", "--keep", "-w", "-m64", "-g", "-G", "-lineinfo"):
        parser.add_argument(switch, action="store_true")
    for name, default in (("fmad", "true"), ("ftz", "false"), ("prec-div", "true"), ("prec-sqrt", "true")):
        # The approximations of division and square root are the hardware's own, and cannot be imitated.
        choices = ["true"] if name.startswith("prec") else ["true", "false"]
        parser.add_argument(f"--{name}", f"-{name}", default=default, choices=choices)
    for name in ("-D", "-I", "-O", "-W", "--compiler-options"):
        parser.add_argument(name, action="append", default=[])
    parser.add_argument("--std", "-std", default="c++17")
    parser.add_argument("-arch", default="sm_75")
    parser.add_argument("source", nargs="?", type=Path)
    # A value that starts with a dash would pass for an option.
    joined = "\0".join(arguments).replace("--compiler-options\0", "--compiler-options=")
    return parser.parse_args(joined.split("\0"))


def for_host(source: str) -> str:
    """Rewrites what no macro can. Lines keep their numbers."""
    source = DYNAMIC_SHARED.sub(r"\1* \2 = (\1*)hostcuda_thread.dynamic_shared;", source)
    # A copy of a large parameter for each thread would take longer than most kernels do.
    source = re.sub(r"__grid_constant__ +(\w+) +(\w+)", r"\1& \2", source)
    # Older code, such as PyCUDA's reductions, counts on a warp's stores through a volatile pointer being in step.
    for name in set(re.findall(r"\bvolatile\s+\w+\s*\*\s*(\w+)\s*=", source)):
        source = re.sub(rf"\b({name}\[[^]]*\]) = ([^;]*);", r"hostcuda::store_in_step(\1, \2);", source)
    return source


def host_flags() -> list[str]:
    flags = ["-fno-strict-aliasing", "-fno-math-errno", "-fno-gnu-unique", "-fvisibility=hidden", "-fPIC", "-w"]
    if platform.machine() == "x86_64" and " fma " in Path("/proc/cpuinfo").read_text():
        flags.append("-mfma")
    if os.environ.get("HOSTCUDA_ASAN") == "1":
        # ASan cannot follow the fibers' stacks. `bounds` watches the arrays that live there.
        # The rest are undefined, so a GPU may answer them otherwise than the host.
        undefined = "signed-integer-overflow,shift-exponent,float-cast-overflow,integer-divide-by-zero"
        checks = [f"-fsanitize=address,alignment,bounds,{undefined}", "-fno-sanitize-recover=all"]
        return [*flags, "-O1", "-g1", *checks, "--param=asan-stack=0"]
    return [*flags, "-O2", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]


def compile_for_host(options: argparse.Namespace, *arguments: str, source: str) -> bytes:
    architecture = re.sub(r"\D", "", options.arch)
    command = [
        *("g++", f"-std={options.std}", *host_flags(), f"-DHOSTCUDA_ARCH={architecture}0"),
        f"-ffp-contract={'fast' if options.fmad == 'true' else 'off'}",
        *(f"-D{definition}" for definition in options.D),
        *(f"-I{folder}" for folder in options.I),
        *("-include", str(HERE / "shim.h"), *arguments, "-x", "c++", "-"),
    ]
    result = subprocess.run(command, input=f'#line 1 "kernel.cu"\n{source}'.encode(), stdout=subprocess.PIPE)
    if result.returncode:
        sys.exit(result.returncode)
    return result.stdout


def main() -> None:
    options = parse(sys.argv[1:])
    if options.version:
        # Caches key on this text, which keeps host images apart from real cubins and from older stand-ins.
        files = b"".join((HERE / name).read_bytes() for name in ("compiler.py", "shim.h", "launch.h"))
        print("hostcuda stand-in for nvcc", platform.machine(), *host_flags(), hashlib.sha256(files).hexdigest())
        return
    if options.source is None or not (options.cubin or options.preprocess):
        sys.exit("nvcc (hostcuda): pass --cubin or --preprocess, and a file. The real nvcc is $HOSTCUDA_REAL_NVCC.")
    source = for_host(options.source.read_text())
    expanded = compile_for_host(options, "-E", "-P", "-DHOSTCUDA_KEEP_MARKERS", source=source).decode()
    if options.preprocess:
        print(expanded)
        return
    kernels = {name: early or late or "1024" for generic, early, late, name in KERNEL.findall(expanded) if not generic}
    # A kernel in a namespace still has a plain name if it is extern "C".
    source += "".join(f"\nnamespace {name} {{}} using namespace {name};" for name in NAMESPACE.findall(source))
    source += "".join(f"\nHOSTCUDA_EXPORT({name}, ({bound}), {options.ftz})" for name, bound in kernels.items())
    image = options.source.with_suffix(".cubin")
    compile_for_host(options, "-shared", "-o", str(image), source=source)
    library = image.read_bytes()
    image.write_bytes(MAGIC + struct.pack("Q", len(library)) + library)


if __name__ == "__main__":
    main()
