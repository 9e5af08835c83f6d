"""Whole converted models: the real ResNets, a fresh process, and two ranks."""

import itertools
import socket
import textwrap

import numpy as np
import pytest
import safetensors.torch
import torch

import convdrop as cd
import convdrop.torch as bridge
from cases import assert_same_bits, python
from convdrop._native import runtime
from examples import TOOLS, imported, resnet18_weights
from torch_cases import assert_identical, converted_copy

STEPS = 5
IMAGES = np.random.default_rng(0).standard_normal((4, 3, 224, 224), np.float32)


@pytest.fixture(scope="module")
def weights():
    return resnet18_weights()


@pytest.fixture(scope="module")
def native_logits(weights):
    model = imported("examples/resnet18.py").ResNet18().eval().requires_grad_(False)
    model.load_state_dict(cd.load(weights))
    return model(cd.from_numpy(IMAGES)).numpy()


def test_resnet18_has_the_bits_of_the_native_example(weights, native_logits):
    model = imported("bench/workloads/classifiers.py").resnet18().eval()
    model.load_state_dict(safetensors.torch.load_file(weights))
    bridge.convert(model)
    assert bridge.coverage(model, torch.from_numpy(IMAGES[:1, :, :64, :64])) == []
    for layout, threads, batch in itertools.product((torch.contiguous_format, torch.channels_last), (1, 2), (1, 4)):
        torch.set_num_threads(threads)
        cd.set_num_threads(threads)
        logits = model.to(memory_format=layout)(torch.from_numpy(IMAGES[:batch]).contiguous(memory_format=layout))
        assert_same_bits(logits.detach().numpy(), native_logits[:batch], (layout, threads, batch))


def run(source, *arguments, **environment):
    result = python("-c", textwrap.dedent(source), *map(str, arguments), **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.skipif("avx2" not in runtime.available_isas(), reason="this CPU has no AVX2")
def test_resnet18_keeps_its_bits_with_both_libraries_limited_to_avx2(weights, native_logits, tmp_path, monkeypatch):
    source = """
        import runpy, sys, numpy, safetensors.torch, torch
        torch.set_num_threads(1)
        import convdrop.torch
        model = runpy.run_path(sys.argv[1])["resnet18"]().eval().requires_grad_(False)
        model.load_state_dict(safetensors.torch.load_file(sys.argv[2]))
        numpy.save(sys.argv[3], convdrop.torch.convert(model)(torch.from_numpy(numpy.load(sys.argv[3]))))
        print(torch.backends.cpu.get_cpu_capability(), convdrop._backend.get_isa(), torch.get_num_threads())
    """
    monkeypatch.syspath_prepend(TOOLS / "bench")
    file, limits = tmp_path / "values.npy", imported("bench/workers.py").LIMIT_TO_AVX2
    np.save(file, IMAGES)
    assert run(source, TOOLS / "bench/workloads/classifiers.py", weights, file, **limits) == ["AVX2", "avx2", "1"]
    assert_same_bits(np.load(file), native_logits)


def test_convdrop_may_be_imported_first_and_leaves_pytorchs_threads_alone():
    source = """
        import sys, convdrop
        convdrop.set_num_threads(3)
        convdrop.nn.functional.conv2d(convdrop.ones(4, 16, 64, 64), convdrop.ones(16, 16, 3, 3))
        print("torch" in sys.modules)
        sys.modules["torch"] = None
        try:
            import convdrop.torch
        except ModuleNotFoundError as error:
            print(".[torch]" in str(error))
        del sys.modules["torch"]
        import convdrop.torch, torch
        with convdrop.torch.enabled():
            y = torch.conv2d(torch.ones(4, 16, 64, 64), torch.ones(16, 16, 3, 3))
        print(int(y.min()), torch.get_num_threads(), convdrop.get_num_threads())
    """
    assert run(source, OMP_NUM_THREADS="1") == ["False", "True", "144", "1", "3"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_resnet50_of_transformers_converts_unchanged():
    transformers = pytest.importorskip("transformers")
    try:
        plain = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    except OSError as error:
        pytest.skip(f"ResNet-50's weights cannot be downloaded: {error}")
    model, images = converted_copy(plain), torch.from_numpy(IMAGES)
    assert bridge.coverage(model, {"pixel_values": images[:1], "labels": torch.tensor([7])}) == []
    with torch.no_grad():
        logits = model(images).logits
        error = (logits - plain(images).logits).abs().max()
        print(f"\nlargest difference from PyTorch: {error:.1e}")
        assert error < 1e-4
        assert_identical(torch.cat([model(part).logits for part in images.split([1, 3])]), logits)


def on_two_ranks(file, threads):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    launch = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    script = TOOLS / "examples/distributed.py", f"--steps={STEPS}", f"--save={file}"
    result = python(
        "-m", "torch.distributed.run", *launch, *script, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS=threads
    )
    assert result.returncode == 0, result.stderr
    return torch.load(file)


@pytest.fixture(scope="module")
def trained_on_two_ranks(tmp_path_factory):
    return on_two_ranks(tmp_path_factory.mktemp("ranks") / "state.pt", "1")


def test_two_ranks_match_one_process(trained_on_two_ranks):
    alone = imported("examples/distributed.py").train(STEPS).state_dict()
    error = max((trained_on_two_ranks[name] - alone[name]).abs().max() for name in alone)
    print(f"\nlargest difference from one process: {error:.1e}")
    assert error < 1e-6


@pytest.mark.slow
def test_two_ranks_repeat_exactly_on_other_threads(trained_on_two_ranks, tmp_path):
    assert_identical(on_two_ranks(tmp_path / "state.pt", "2").values(), trained_on_two_ranks.values())
