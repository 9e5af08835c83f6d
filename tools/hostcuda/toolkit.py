"""Finds the CUDA toolkit, and builds PyCUDA against it. No driver is needed."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PYCUDA = "pycuda==2026.1"


def check(*command: object, **options: object) -> str:
    """A command's output. If it fails, so does this program, and the output says why."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    except FileNotFoundError:
        sys.exit(f"{words[0]} is needed, but is not on PATH. Install it.")
    if result.returncode:
        sys.exit(f"{result.stdout[-4000:]}\n`{' '.join(words)}` failed with status {result.returncode}.")
    return result.stdout


def pip(*arguments: object, python: object = sys.executable, **options: object) -> str:
    return check(python, "-m", "pip", "--disable-pip-version-check", *arguments, **options)


def find_nvcc() -> str | None:
    """The real compiler, also from inside tools/hostcuda/run."""
    roots = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    folders = [os.environ.get("PATH", ""), *(f"{root}/bin" for root in roots if root)]
    return os.environ.get("HOSTCUDA_REAL_NVCC") or shutil.which("nvcc", path=os.pathsep.join(folders))


def include_folder(nvcc: str) -> Path:
    """Asks nvcc, since the one on PATH may be a wrapper far from its toolkit."""
    for word in re.split(r"[\s\\]+", check(nvcc, "-M", "-x", "cu", "-include", "cuda.h", os.devnull)):
        if word.endswith("/cuda.h"):
            return Path(word).resolve().parent
    sys.exit(f"{nvcc} has no cuda.h. Install the CUDA toolkit's runtime headers.")


def download_pycuda(folder: Path) -> Path:
    pip("download", "--no-deps", "--no-binary", "pycuda", "--dest", folder, PYCUDA)
    return next(folder.glob("pycuda-*.tar.gz"))


def merge_sources(folder: Path) -> None:
    """Boost.Python's files each spend seconds on the same headers. As one file they build several times sooner."""
    parts = [path.rename(path.with_suffix(".part")) for path in sorted(folder.rglob("*.cpp"))]
    if parts:
        (folder / "whole.cpp").write_text("".join(f'#include "{part.relative_to(folder)}"\n' for part in parts))


def install_pycuda(sdist: Path, include: Path, target: Path, optimisation: str, *pip_options: object) -> None:
    """Installs PyCUDA and its dependencies into `target`. It binds to whichever libcuda.so.1 it meets when it runs."""
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(sdist) as archive:
            archive.extractall(scratch, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
        (source,) = Path(scratch).iterdir()
        merge_sources(source / "bpl-subset/bpl_subset/libs/python/src")
        check("g++", "-shared", "-x", "c", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", f"{scratch}/libcuda.so")
        settings = {
            "CUDA_ROOT": str(include.parent),
            "CUDA_INC_DIR": [str(include)],
            "CUDADRV_LIB_DIR": [scratch],
            "CUDA_ENABLE_CURAND": False,
            "CXXFLAGS": [optimisation, "-g0", "-w"],
        }
        (source / "siteconf.py").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
        # The empty library resolves no symbol, so the linker would otherwise forget it.
        environment = {**os.environ, "LDFLAGS": f"-Wl,--no-as-needed {os.environ.get('LDFLAGS', '')}"}
        pip("install", "--target", target, *pip_options, source, env=environment)
