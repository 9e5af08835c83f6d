"""The parts of tools/gpu_check that are quick to try. A whole rehearsal takes minutes: see docs/cuda.md."""

import os
import re
from pathlib import Path

import pytest

from cases import python

TOOLS = Path(__file__).parents[2] / "tools"

SANITIZE = """
import argparse, pathlib, sys
from check import Check
work = pathlib.Path(sys.argv[1])
check = Check(work, "nvcc", argparse.Namespace(minutes=0.17, stand_in=False, report=work / "report.md"))
check.sanitize(work / "sanitizer")
print((work / "report.md").read_text())
"""


def with_tools(code, *arguments):
    folders = [str(TOOLS / "gpu_host"), str(TOOLS / "bench"), os.environ.get("PYTHONPATH", "")]
    result = python("-c", code, *arguments, PYTHONPATH=os.pathsep.join(folders))
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("script", "verdict", "row"),
    [
        ('echo "pool $CONVDROP_CUDA_POOL, $2"', "unfinished", "| passed | pool 0, memcheck |"),
        ("echo Invalid write; exit 1", "FAILED", "| FAILED | Invalid write |"),
        ("echo Error: Device not supported; exit 1", "unfinished", "| not run | it does not support this device |"),
        ('[ "$2" = racecheck ] || sleep 60', "FAILED", "| OUT OF TIME |"),
    ],
)
def test_the_report_says_how_a_step_ended(tmp_path, script, verdict, row):
    (tmp_path / "run").mkdir()
    (tmp_path / "sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "sanitizer").chmod(0o755)
    report = with_tools(SANITIZE, tmp_path)
    assert report.startswith(f"# gpu_check on a GPU: {verdict}")
    assert "| compute-sanitizer racecheck |" in report
    assert f"| compute-sanitizer memcheck {row}" in re.sub(r"\| \d+ ", "", report)


def test_a_failed_build_is_reported(tmp_path):
    (tmp_path / "pycuda-0.tar.gz").touch()
    code = "import check, sys; check.toolkit.find_nvcc = lambda: 'nvcc'; check.main()"
    arguments = "--stand-in", "--wheels", tmp_path, "--report", tmp_path / "report.md"
    assert python("-c", code, *arguments, PYTHONPATH=str(TOOLS / "gpu_host"), PIP_FIND_LINKS="").returncode == 1
    assert "| build | FAILED |" in (tmp_path / "report.md").read_text()


def test_every_file_that_the_check_names_exists():
    code = "from check import *; print(*install.SOURCES, *HASHES, *SHARING, *SANITIZED)"
    assert [name for name in with_tools(code).split() if not (TOOLS.parent / name).exists()] == []


def test_a_folder_without_pycuda_is_refused(tmp_path):
    result = python(TOOLS / "gpu_host/check.py", "--wheels", tmp_path)
    assert result.returncode == 2
    assert f"Fill it with `tools/gpu_check --prepare {tmp_path}`" in result.stderr


@pytest.mark.stand_in
def test_the_benchmark_runs_each_pass_and_agrees_with_pytorch(cuda):
    code = """
import speed
bench, layers = speed.Bench(True), speed.load_layers("conv_layers")
for name in ("resnext-grouped", "dcgan-transposed"):
    print(len(list(bench.convolution(speed.shrunk(layers[name]), "default"))))
"""
    assert with_tools(code) == "3\n3\n"
