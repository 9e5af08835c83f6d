"""Builds convdrop, PyCUDA and what the tests need in a folder of their own, for check.py."""

import importlib.util
import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tools/hostcuda"))
import toolkit  # noqa: E402

# By the name to import. The host's own are used where it has them: its PyTorch was built for its NumPy.
PACKAGES = {
    "numpy": "numpy",
    "ml_dtypes": "ml_dtypes",
    "safetensors": "safetensors",
    "tqdm": "tqdm",
    "xxhash": "xxhash",
    "pytest": "pytest",
    "xdist": "pytest-xdist",
    "wheel": "wheel",
    "pytools": "pytools",
    "platformdirs": "platformdirs",
    "mako": "mako",
}
BUILD_TOOLS = ["setuptools>=77", "Cython>=3.1"]
SOURCES = ["setup.py", "pyproject.toml", "README.md", "LICENSE", "convdrop", "pyx", "gpu"]


def prepare(folder: Path, python_version: str, machine: str) -> None:
    platforms = [f"--platform=manylinux{tag}_{machine}" for tag in ("_2_28", "_2_17", "2014")]
    wanted = [*PACKAGES.values(), *BUILD_TOOLS]
    toolkit.pip(
        "download", "--dest", folder, "--only-binary=:all:", f"--python-version={python_version}", *platforms, *wanted
    )
    toolkit.download_pycuda(folder)
    files = list(folder.iterdir())
    print(f"{folder} has {len(files)} files, {sum(path.stat().st_size for path in files) / 1e6:.0f} MB.")
    print(f"On the GPU host, run: tools/gpu_check --wheels {folder}")


def import_folders(work: Path) -> list[Path]:
    """They must be on PYTHONPATH for the build, and after it."""
    return [work / name for name in ("packages", "pycuda", "convdrop")]


def build(work: Path, nvcc: str, wheels: Path | None) -> None:
    """Also fills `work`/run, from which the tests are run."""
    packages, pycuda, convdrop = import_folders(work)
    index = ["--no-index", "--find-links", wheels] if wheels else []
    missing = [package for module, package in PACKAGES.items() if importlib.util.find_spec(module) is None]
    toolkit.pip("install", *index, "--target", packages, *BUILD_TOOLS, *missing)
    sdist = next(wheels.glob("pycuda-*.tar.gz")) if wheels else toolkit.download_pycuda(work)
    source, alone = work / "source", ["--no-index", "--no-deps", "--no-build-isolation"]
    source.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        else:
            shutil.copy(ROOT / name, source)
    with ThreadPoolExecutor() as pool:
        building = pool.submit(toolkit.install_pycuda, sdist, toolkit.include_folder(nvcc), pycuda, "-O1", *alone)
        # The CPU only supplies the bits to compare with, so one vector instruction set will do.
        isas = {"CONVDROP_BUILD_ISAS": "avx2"} if platform.machine() == "x86_64" else {}
        toolkit.pip("install", *alone, "--target", convdrop, source, env={**os.environ, **isas})
        building.result()
    # The tests run beside no source, so they see the package as a user would.
    for name in ("tests", "tools", "docs"):
        shutil.copytree(ROOT / name, work / "run" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, work / "run")
