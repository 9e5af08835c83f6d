"""Builds convdrop on a GPU host, runs its CUDA tests and compute-sanitizer, and times it against PyTorch.

It builds in a temporary folder, and changes neither this Python nor the source tree, but for the report.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import install
from install import ROOT, toolkit

PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-p",
    "no:cacheprovider",
    "--tb=short",
    "--continue-on-collection-errors",
]
SANITIZED = [f"tests/cuda/test_cuda_{name}.py" for name in ("kernels", "one_launch", "programs")]
HASHES = ["tests/project/test_golden.py", "tests/project/test_demo.py"]
TAKES_A_DEVICE = re.compile(r"def test_\w+\([^)]*\b(cuda|device|large_cuda|pycuda)\b")
SHARING = [
    "tests/bridge/test_torch_crossing.py",
    *(f"tests/cuda/test_cuda_{name}.py" for name in ("streams", "interop")),
]
HAS_GPU = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"


class Row(NamedTuple):
    name: str
    outcome: str
    seconds: float
    last_line: str


class Check:
    """The report is written afresh after each step, so a run that is cut off still leaves all that it has found."""

    def __init__(self, work: Path, nvcc: str, options: argparse.Namespace) -> None:
        self.work, self.nvcc, self.options, self.began = work, nvcc, options, time.monotonic()
        self.rows: list[Row] = []
        self.sections: list[str] = []
        self.failures: dict[str, str] = {}  # the end of each step's output
        self.is_finished = False
        paths = os.pathsep.join(filter(None, [*map(str, install.import_folders(work)), os.environ.get("PYTHONPATH")]))
        os.environ.update(PYTHONPATH=paths, PYTHON=sys.executable, XDG_CACHE_HOME=str(work / "cache"))
        os.environ.update(CONVDROP_REQUIRE_CUDA="1", PYTHONDONTWRITEBYTECODE="1", PYTHONUNBUFFERED="1")

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def note(self, row: Row, output: str = "") -> None:
        self.rows.append(row)
        if row.outcome not in ("passed", "not run"):
            self.failures[row.name] = output[-6000:]
        self.options.report.write_text(self.report())

    def step(self, name: str, share: float, *command: object, **environment: str) -> str:
        """Runs a command with at most `share` of the time that is left, and returns what it printed."""
        print(f"[{self.elapsed():3.0f} s] {name}", file=sys.stderr, flush=True)
        start, limit = self.elapsed(), max(1, share * (60 * self.options.minutes - self.elapsed() - 5))
        words = [str(word) for word in (*[ROOT / "tools/hostcuda/run"] * self.options.stand_in, *command)]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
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
        last_line = output.rpartition("\n")[2].strip("= ")[:140]
        if "Device not supported" in output and name.startswith("compute-sanitizer"):
            outcome, last_line = "not run", "it does not support this device"
        self.note(Row(name, outcome, self.elapsed() - start, last_line), output)
        return output

    def tests(self, name: str, share: float, *arguments: str) -> None:
        # By file, so that the tests that need many gigabytes take turns.
        workers = [f"--numprocesses={min(8, len(os.sched_getaffinity(0)))}", "--dist=loadfile"]
        self.step(name, share, *PYTEST, *workers, *arguments, OMP_NUM_THREADS="2", OMP_WAIT_POLICY="passive")

    def speed(self, part: str, share: float) -> None:
        """Its table grows row by row, so one that runs out of time is kept as far as it got."""
        table, path = self.work / f"{part}.md", f"{os.environ['PYTHONPATH']}{os.pathsep}tools/bench"
        command = [sys.executable, "tools/gpu_host/speed.py", part, table, *["--rehearse"] * self.options.stand_in]
        self.step(f"speed: {part}", share, *command, PYTHONPATH=path)
        self.sections += [table.read_text()] if table.exists() else []

    def run(self) -> None:
        """The cheapest and most telling come first. Only a failed build stops the rest."""
        python, stand_in = sys.executable, self.options.stand_in
        try:
            install.build(self.work, self.nvcc, self.options.wheels)
        except SystemExit as error:
            self.note(Row("build", "FAILED", self.elapsed(), str(error).rpartition("\n")[2][:140]), str(error))
            return
        self.note(Row("build", "passed", self.elapsed(), f"Python {sys.version.split()[0]}"))
        self.sections.append(f"```\n{self.step('device', 0.2, python, '-m', 'convdrop', 'info')}\n```")
        self.step("kernels compile", 0.3, python, "tools/gpu_host/compile_all.py")
        self.tests("golden hashes and the demo's", 0.3, "-m", "cuda", *HASHES)
        self.tests("bridge and streams", 0.3, "-m", "not stand_in", *SHARING)
        for part, share in (("dropout", 0.1), ("resnets", 0.25), ("layers", 0.4)):
            self.speed(part, share)
        files = [path for path in cuda_test_files(self.work / "run") if path not in (*HASHES, *SHARING)]
        self.tests("device matrix", 0.9 if stand_in else 0.5, "-m", "cuda and not stand_in and not slow", *files)
        folders = f"{os.environ['PATH']}{os.pathsep}{Path(self.nvcc).resolve().parent}"
        self.sanitize(None if stand_in else shutil.which("compute-sanitizer", path=folders))
        self.sections.append(self.step("machine code", 1, python, "tools/gpu_host/machine_code.py"))

    def sanitize(self, sanitizer: str | Path | None) -> None:
        for tool, share in (("memcheck", 0.45), ("racecheck", 0.8)):
            name = f"compute-sanitizer {tool}"
            if sanitizer is None:
                self.note(Row(name, "not run", 0, "it needs a GPU and the full CUDA toolkit"))
                continue
            # PyCUDA and convdrop ask the driver questions whose answer may be an error.
            options = ["--tool", tool, "--error-exitcode=1", "--report-api-errors=no"]
            tests = [*PYTEST, "-m", "not stand_in", "-k", "not float64", *SANITIZED]
            # The pool would hide an overrun inside its rounded blocks.
            self.step(name, share, sanitizer, *options, *tests, CONVDROP_CUDA_POOL="0")

    def report(self) -> str:
        where = "the stand-in, not a GPU" if self.options.stand_in else "a GPU"
        verdict = "FAILED" if self.failures else "passed" if self.is_finished else "unfinished"
        lines = [
            f"# gpu_check on {where}: {verdict} after {self.elapsed():.0f} s",
            "",
            "| Step | Result | Seconds | Last line |",
            "| --- | --- | --- | --- |",
            *(
                f"| {name} | {outcome} | {seconds:.0f} | {line.replace('|', '/')} |"
                for name, outcome, seconds, line in self.rows
            ),
        ]
        failures = (f"## {name}: the end of its output\n\n```\n{end}\n```" for name, end in self.failures.items())
        return "\n\n".join(["\n".join(lines), *self.sections, *failures]) + "\n"


def cuda_test_files(root: Path) -> list[str]:
    """Those with a test that takes a device. The others may need packages that the host lacks."""
    has_onnx = all(map(importlib.util.find_spec, ["onnx", "onnxruntime"]))
    return [
        path.relative_to(root).as_posix()
        for path in sorted(root.glob("tests/*/test_*.py"))
        if TAKES_A_DEVICE.search(path.read_text()) and (has_onnx or path.parent.name != "onnx_session")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/gpu_check", description=__doc__, allow_abbrev=False)
    parser.add_argument("--prepare", type=Path, metavar="DIR", help="only download what an offline host needs")
    parser.add_argument("--python-version", default="3.12", help="the host's, for --prepare (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", help="the host's, for --prepare (default: %(default)s)")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="work offline, from a folder that --prepare made")
    parser.add_argument("--report", type=Path, default="gpu_check.md", metavar="FILE", help="default: %(default)s")
    parser.add_argument(
        "--minutes", type=float, default=9, help="steps are cut off to end in time (default: %(default)s)"
    )
    parser.add_argument("--stand-in", action="store_true", help="rehearse on tools/hostcuda, with no GPU")
    options = parser.parse_args()
    if options.prepare:
        return install.prepare(options.prepare, options.python_version, options.machine)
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
        check.run()
        check.is_finished = True
    report = check.report()
    options.report.write_text(report)
    print(report)
    sys.exit(bool(check.failures))


if __name__ == "__main__":
    main()
