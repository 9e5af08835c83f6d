"""Each example, run briefly."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import convdrop as cd
from cases import assert_same_bits
from examples import TOOLS, imported, output_of, resnet18_weights

WGAN_HASH = "sha256=d689eb656d9179f2cf97bd478508ba34426c1413158a04a5d82f9d0d7005a416"


def test_a_killed_training_run_resumes_to_the_same_hash_on_other_threads(tmp_path):
    script, arguments = "examples/fashion_mnist.py", ["--epochs", "3", "--checkpoint", tmp_path / "run"]
    with subprocess.Popen([sys.executable, TOOLS / script, *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("epoch 1")
        process.kill()
    resumed = output_of(script, *arguments, "--plot", tmp_path / "curves.png", OMP_NUM_THREADS="3")
    assert resumed[0].startswith(("epoch 2", "epoch 3"))
    assert resumed[-1] == output_of(script, "--epochs", 3, OMP_NUM_THREADS="1")[-1]
    assert float(resumed[-1].split()[0].removeprefix("accuracy=")) > 0.8
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_wgan_gives_one_hash_on_every_device(device):
    settings = {"CONVDROP_ISA": cd._backend.get_isa(), "OMP_NUM_THREADS": "3"}
    assert output_of("examples/wgan_gp.py", "--steps", 2, "--batch", 2, "--device", device, **settings)[-1] == WGAN_HASH


def test_streaming_equals_the_whole_signal(device):
    lines = output_of("examples/streaming_tcn.py", "--steps", 2, "--device", device, CONVDROP_ISA=cd._backend.get_isa())
    assert "the same bits" in lines[-1]


def test_entropy_parameters_are_identical_in_other_processes():
    lines = output_of("examples/gdn_codec.py", "--steps", 30)
    assert lines[-1] == "The entropy parameters are identical."
    assert any("on cuda" in line for line in lines) == cd.cuda.is_available()


def test_resnet18_has_pytorchs_logits_at_any_batch(monkeypatch):
    weights = resnet18_weights()
    monkeypatch.syspath_prepend(TOOLS / "bench")
    ours, theirs = (
        imported("bench/workloads/native.py").example("resnet18", m).ResNet18().eval().requires_grad_(False)
        for m in (cd, torch)
    )
    ours.load_state_dict(cd.load(weights))
    theirs.load_state_dict(safetensors.torch.load_file(weights))
    x = np.random.default_rng(0).standard_normal((4, 3, 224, 224), np.float32)
    logits = ours(cd.from_numpy(x)).numpy()
    error = np.abs(logits - theirs(torch.from_numpy(x)).numpy()).max()
    print(f"\nlargest difference from PyTorch: {error:.1e}")
    assert error < 1e-4
    assert_same_bits(cd.cat([ours(cd.from_numpy(x[at : at + 1])) for at in range(4)]), logits)
    assert "the same bits" in output_of("examples/resnet18.py", "--weights", weights)[-2]


@pytest.mark.parametrize("name", ["cnn_step", "wgan_step"])
def test_training_steps_have_pytorchs_gradients_after_a_change_of_imports(name, monkeypatch):
    monkeypatch.syspath_prepend(TOOLS / "bench")
    ours, theirs = (getattr(imported("bench/workloads/native.py"), name)(m)() for m in (cd, torch))
    assert np.linalg.norm(ours - theirs) < 2e-3 * np.linalg.norm(theirs)
