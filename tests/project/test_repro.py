"""The five scripts of tools/repro, and the instruments behind the first."""

import runpy
import sys

import numpy as np
import pytest
import torch

import convdrop as cd
import convdrop.nn.functional as F
from convdrop.diagnostics import check_same_bits, gradient_norms
from examples import TOOLS

SCRIPTS = ["dropout_grad_norm", "batched_conv_sign", "double_backward", "bias_grad_shape", "strided_dropout"]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.syspath_prepend(TOOLS / "repro")
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments), *["--seeds", "6"] * ("norm" in script)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(TOOLS / f"repro/{script}.py"), run_name="__main__")
        return stop.value.code, capsys.readouterr().out

    return run


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_property_holds_and_the_control_is_caught(script, device, run):
    status, output = run(
        script, "--device", device, *["--torch"] * (cd._backend.get_isa() != "scalar" and device == "cpu")
    )
    assert (status, output.splitlines()[-1]) == (0, f"Verdict on {device}: PASS")
    assert "  caught" in output


def test_a_broken_library_fails_a_script(run, monkeypatch):
    convolve = F.conv2d
    monkeypatch.setattr(F, "conv2d", lambda x, *weights: convolve(x, *weights) * (1 + len(x) * 1e-6))
    status, output = run("batched_conv_sign")
    assert status == 1
    assert output.endswith("FAIL: the property does not hold\n")
    assert ("convdrop on cuda:0" in output) == cd.cuda.is_available()


def test_the_norms_are_drawn(run, tmp_path):
    assert run("dropout_grad_norm", "--device", "cpu", "--plot", tmp_path / "norms.png")[0] == 0
    assert (tmp_path / "norms.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("m", [cd, torch])
def test_gradient_norms_of_either_librarys_module(m):
    model = m.nn.Linear(2, 1)
    model.bias.requires_grad_(False)
    model(m.tensor([3.0, 4.0])).sum().backward()
    norms = gradient_norms(model)
    assert norms == {"weight": 5, "bias": None}
    assert [line.split() for line in str(norms).splitlines()[1:]] == [["weight", "5"], ["bias", "none"]]


def test_a_model_keeps_its_bits_and_the_settings_are_left_as_found(device):
    model = cd.nn.Sequential(cd.nn.Conv2d(3, 4, 3), cd.nn.Dropout(), cd.nn.BatchNorm2d(4)).to(device)
    x, before = cd.randn(5, 3, 6, 6, device=device), (cd.get_rng_state().tolist(), cd.get_num_threads())
    assert check_same_bits(model, x, batched=False)
    assert [name for name, changed in check_same_bits(model, x).items() if changed] == ["batches of 1", "batches of 3"]
    assert check_same_bits(lambda x: {"y": (model.eval()(x.mul_(2)), x.log())}, x)
    assert (cd.get_rng_state().tolist(), cd.get_num_threads()) == before


@pytest.mark.parametrize(
    ("function", "culprits"),
    [
        (lambda x: x * (1 + 2**-52 * (cd.get_num_threads() == 7)), {"7 threads"}),
        (lambda x: x * 0 * (1 if x.flags.c_contiguous else -1), {"channels-last", "column-major", "sliced"}),
        (lambda x: x.astype(np.float32) if len(x) == 2 else x, {"batches of 2"}),
    ],
)
def test_the_condition_that_changes_a_bit_is_named(function, culprits):
    report = check_same_bits(function, np.ones((4, 2, 3)))
    assert not report
    assert {name for name, changed in report.items() if changed} == culprits
    assert str(report).count("changed") == len(culprits)


def test_pytorch_is_checked_under_its_own_threads():
    report = check_same_bits(
        lambda x: x * torch.get_num_threads(), torch.ones(2, 2), threads=[torch.get_num_threads() + 1]
    )
    assert sorted(report.values())[-2:] == [0, 4]
