"""Builds convdrop on a GPU host, runs its CUDA tests and compute-sanitizer, and times it against PyTorch.

It builds in a temporary folder, and changes neither this Python nor the source tree, but for the report.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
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
    "pytest": "pytest",
    "xdist": "pytest-xdist",
    "wheel": "wheel",
    "pytools": "pytools",
    "platformdirs": "platformdirs",
    "mako": "mako",
}
BUILD_TOOLS = ["setuptools>=77", "Cython>=3.1"]
SOURCES = ["setup.py", "pyproject.toml", "README.md", "LICENSE", "convdrop", "pyx", "gpu"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--maxfail=10"]
SANITIZED = ["tests/cuda/test_cuda_kernels.py", "-k", "float32"]
HAS_GPU = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"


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


class Check:
    def __init__(self, work: Path, nvcc: str, options: argparse.Namespace) -> None:
        self.work, self.nvcc, self.options, self.began = work, nvcc, options, time.monotonic()
        self.rows: list[tuple[str, str, float, str]] = []
        self.failures: dict[str, str] = {}  # the end of each step's output
        self.folders = [work / name for name in ("packages", "pycuda", "convdrop")]
        paths = os.pathsep.join(filter(None, [*map(str, self.folders), os.environ.get("PYTHONPATH")]))
        os.environ.update(PYTHONPATH=paths, PYTHON=sys.executable, XDG_CACHE_HOME=str(work / "cache"))
        os.environ.update(CONVDROP_REQUIRE_CUDA="1", PYTHONDONTWRITEBYTECODE="1")

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def build(self) -> None:
        wheels, (packages, pycuda, convdrop) = self.options.wheels, self.folders
        index = ["--no-index", "--find-links", wheels] if wheels else []
        missing = [package for module, package in PACKAGES.items() if importlib.util.find_spec(module) is None]
        toolkit.pip("install", *index, "--target", packages, *BUILD_TOOLS, *missing)
        sdist = next(wheels.glob("pycuda-*.tar.gz")) if wheels else toolkit.download_pycuda(self.work)
        source, alone = self.work / "source", ["--no-index", "--no-deps", "--no-build-isolation"]
        source.mkdir()
        for name in SOURCES:
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
            else:
                shutil.copy(ROOT / name, source)
        with ThreadPoolExecutor() as pool:
            building = pool.submit(
                toolkit.install_pycuda, sdist, toolkit.include_folder(self.nvcc), pycuda, "-O1", *alone
            )
            toolkit.pip("install", *alone, "--target", convdrop, source)
            building.result()
        # The tests run beside no source, so they see the package as a user would.
        for name in ("tests", "tools", "docs"):
            shutil.copytree(ROOT / name, self.work / "run" / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, self.work / "run")
        self.rows.append(("build", "passed", self.elapsed(), f"Python {sys.version.split()[0]}"))

    def step(self, name: str, share: float, *command: object, **environment: str) -> str:
        """Runs a command with at most `share` of the time that is left, and returns what it printed."""
        print(f"[{self.elapsed():3.0f} s] {name}", file=sys.stderr, flush=True)
        start, limit = self.elapsed(), max(1, share * (60 * self.options.minutes - self.elapsed() - 5))
        words = [str(word) for word in (*[ROOT / "tools/hostcuda/run"] * self.options.stand_in, *command)]
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen(
                words, cwd=self.work / "run", env={**os.environ, **environment}, stdout=log, stderr=log, process_group=0
            )
            try:
                outcome = "FAILED" if process.wait(limit) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "OUT OF TIME"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            log.seek(0)
            output = log.read().strip()
        self.rows.append((name, outcome, self.elapsed() - start, output.rpartition("\n")[2].strip("= ")[:110]))
        if outcome != "passed":
            self.failures[name] = output[-6000:]
        return output

    def run(self) -> str:
        python, stand_in = sys.executable, self.options.stand_in
        sections = [f"```\n{self.step('device', 0.2, python, '-m', 'convdrop', 'info')}\n```"]
        workers = min(8, len(os.sched_getaffinity(0)))
        # By file, so that the tests that need many gigabytes take turns.
        matrix = [*PYTEST, f"--numprocesses={workers}", "--dist=loadfile", "-m", "cuda and not stand_in"]
        matrix += ["--ignore=tests/onnx_session"] * (not all(map(importlib.util.find_spec, ["onnx", "onnxruntime"])))
        self.step("tests and golden hashes", 0.9 if stand_in else 0.5, *matrix, OMP_NUM_THREADS="2")
        table = self.work / "speed.md"
        self.step(
            "benchmark",
            0.6,
            python,
            "tools/gpu_host/speed.py",
            table,
            *["--rehearse"] * stand_in,
            PYTHONPATH=f"{os.environ['PYTHONPATH']}{os.pathsep}tools/bench",
        )
        sections += [table.read_text()] if table.exists() else []
        folders = f"{os.environ['PATH']}{os.pathsep}{Path(self.nvcc).resolve().parent}"
        self.sanitize(None if stand_in else shutil.which("compute-sanitizer", path=folders))
        return self.report(sections)

    def sanitize(self, sanitizer: object) -> None:
        for tool, share in (("memcheck", 0.5), ("racecheck", 1.0)):
            name = f"compute-sanitizer {tool}"
            if sanitizer is None:
                self.rows.append((name, "not run", 0, "it needs a GPU and the full CUDA toolkit"))
                continue
            command = [sanitizer, "--tool", tool, "--error-exitcode=1", *PYTEST, *SANITIZED]
            # The pool would hide an overrun inside its rounded blocks.
            if "Device not supported" in self.step(name, share, *command, CONVDROP_CUDA_POOL="0"):
                self.rows[-1] = (name, "not run", self.rows[-1][2], "it does not support this device")
                self.failures.pop(name, None)

    def report(self, sections: list[str]) -> str:
        where = "the stand-in, not a GPU" if self.options.stand_in else "a GPU"
        lines = [
            f"# gpu_check on {where}: {'FAILED' if self.failures else 'passed'} in {self.elapsed():.0f} s",
            "",
            "| Step | Result | Seconds | Last line |",
            "| --- | --- | --- | --- |",
            *(
                f"| {name} | {outcome} | {seconds:.0f} | {line.replace('|', '/')} |"
                for name, outcome, seconds, line in self.rows
            ),
        ]
        failures = (f"## {name}: the end of its output\n\n```\n{end}\n```" for name, end in self.failures.items())
        return "\n\n".join(["\n".join(lines), *sections, *failures]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/gpu_check", description=__doc__, allow_abbrev=False)
    parser.add_argument("--prepare", type=Path, metavar="DIR", help="only download what an offline host needs")
    parser.add_argument("--python-version", default="3.12", help="the host's, for --prepare (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", help="the host's, for --prepare (default: %(default)s)")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="work offline, from a folder that --prepare made")
    parser.add_argument("--report", type=Path, default="gpu_check.md", metavar="FILE", help="default: %(default)s")
    parser.add_argument(
        "--minutes", type=float, default=8, help="steps are cut off to end in time (default: %(default)s)"
    )
    parser.add_argument("--stand-in", action="store_true", help="rehearse on tools/hostcuda, with no GPU")
    options = parser.parse_args()
    if options.prepare:
        return prepare(options.prepare, options.python_version, options.machine)
    if options.wheels and not list(options.wheels.glob("pycuda-*.tar.gz")):
        parser.error(
            f"{options.wheels} has no PyCUDA sdist. Fill it with `tools/gpu_check --prepare {options.wheels}`."
        )
    if not options.report.resolve().parent.is_dir():
        parser.error(f"the folder of --report {options.report} does not exist.")
    nvcc = toolkit.find_nvcc() or parser.error("nvcc is not on PATH or in $CUDA_HOME/bin. Install the CUDA toolkit.")
    if not options.stand_in and subprocess.run([sys.executable, "-c", HAS_GPU], capture_output=True).returncode:
        parser.error("the NVIDIA driver is missing, or finds no GPU. To rehearse without one, pass --stand-in.")
    with tempfile.TemporaryDirectory(prefix="gpu_check.") as work:
        check = Check(Path(work), nvcc, options)
        print("[  0 s] build", file=sys.stderr, flush=True)
        check.build()
        report = check.run()
    options.report.write_text(report)
    print(report)
    sys.exit(bool(check.failures))


if __name__ == "__main__":
    main()
