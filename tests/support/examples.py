"""Runs and imports the scripts under tools/."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from cases import python

TOOLS = Path(__file__).resolve().parents[2] / "tools"


def output_of(script, *arguments, **environment):
    result = python(TOOLS / script, *map(str, arguments), **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def imported(script):
    return SimpleNamespace(**runpy.run_path(TOOLS / script))


def resnet18_weights():
    try:
        return imported("examples/resnet18.py").download_weights()
    except OSError as error:
        pytest.skip(f"ResNet-18's weights cannot be downloaded: {error}")
