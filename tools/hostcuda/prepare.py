"""Builds what the stand-in lacks, outside the source tree, and prints the shell commands that turn it on."""

import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

import toolkit

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "convdrop" / "hostcuda"
PROFILER_CALLS = ("cuProfilerInitialize", "cuProfilerStart", "cuProfilerStop")  # declared outside cuda.h


def built(name: str, key: str, build: Callable[[Path], None]) -> Path:
    """A folder that `build` has filled. It appears whole or not at all, and one process builds while others wait."""
    folder = CACHE / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(folder.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                print(f"hostcuda: building {folder}", file=sys.stderr)
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                build(partial)
                partial.rename(folder)
    return folder


def build_driver(folder: Path, nvcc: str) -> None:
    include = toolkit.include_folder(nvcc)
    # PyCUDA binds every symbol when it loads, so what the stand-in leaves out must exist, and refuse.
    declared = toolkit.check("g++", "-E", "-P", include / "cuda.h")
    names = {*re.findall(r"\bCUresult\s+(cu\w+)\s*\(", declared), *PROFILER_CALLS}
    refusals = "".join(f'extern "C" [[gnu::weak]] int {name}() {{ return 801; }}\n' for name in sorted(names))
    (folder / "not_supported.cpp").write_text(refusals)
    sources = [*sorted(HERE.glob("driver/*.cpp")), folder / "not_supported.cpp"]
    # Fibers jump between stacks, which a shadow stack or a fortified longjmp would take for an attack.
    flags = ["-std=c++17", "-O1", "-Wall", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition"]
    flags += ["-fcf-protection=none"] * (platform.machine() == "x86_64")
    link = ["-shared", "-fPIC", "-pthread", "-ldl", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    toolkit.check("g++", *flags, "-isystem", include, *sources, *link)


def build_pycuda(folder: Path, nvcc: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        toolkit.install_pycuda(toolkit.download_pycuda(Path(scratch)), toolkit.include_folder(nvcc), folder, "-O0")


def environment() -> dict[str, str]:
    nvcc = toolkit.find_nvcc()
    if nvcc is None:
        sys.exit("hostcuda: nvcc is not on PATH or in $CUDA_HOME/bin. Install the CUDA toolkit; no GPU is needed.")
    version = toolkit.check(nvcc, "--version")
    sources = "".join(path.read_text() for path in (*sorted(HERE.glob("driver/*")), HERE / "launch.h", Path(__file__)))
    driver = built("driver", version + sources, lambda folder: build_driver(folder, nvcc))
    first = {"PATH": [HERE / "bin"], "LD_LIBRARY_PATH": [driver]}
    settings = {"HOSTCUDA_REAL_NVCC": nvcc, "HOSTCUDA_PYTHON": sys.executable}
    if importlib.util.find_spec("pycuda") is None:
        key = f"{version} {toolkit.PYCUDA} {sysconfig.get_config_var('SOABI')}"
        first["PYTHONPATH"] = [built("pycuda", key, lambda folder: build_pycuda(folder, nvcc))]
    if os.environ.get("HOSTCUDA_ASAN") == "1":
        # ASan wraps the throwing of exceptions, so it must find libstdc++ when it starts.
        names = ("libasan.so", "libstdc++.so")
        first["LD_PRELOAD"] = [toolkit.check("g++", f"-print-file-name={name}").strip() for name in names]
        first["ASAN_OPTIONS"] = ["detect_leaks=0", "allocator_may_return_null=1"]
    for name, items in first.items():
        settings[name] = ":".join(str(item) for item in (*items, os.environ.get(name)) if item)
    return settings


if __name__ == "__main__":
    for name, value in environment().items():
        print(f"export {name}={shlex.quote(value)}")
