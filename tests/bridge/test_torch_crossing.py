"""Memory and streams between PyTorch and convdrop. The CUDA half runs on host memory, with mock streams."""

import gc
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import convdrop as cd
import convdrop.torch as bridge
from convdrop._backend import HOST
from convdrop.torch import _crossing
from convdrop.torch._calls import programs
from devices import queue_of
from torch_cases import assert_identical, converted_copy, leaf, normal, small_network


def test_operands_and_results_cross_without_copies():
    x, w = normal(2, 9, 6, 4).permute(0, 3, 1, 2)[:, :, 1::2], leaf(3, 4, 2, 2)
    with mock.patch.object(HOST, "conv_forward", wraps=HOST.conv_forward) as kernel, bridge.enabled():
        y = F.conv2d(x, w)
    seen = [(array.address, array.strides) for array in kernel.call_args.args[:3]]
    assert seen == [(tensor.data_ptr(), tensor.stride()) for tensor in (y, x, w)]


def test_a_result_keeps_its_memory():
    with bridge.enabled():
        view = torch.full((100_000,), 4.0).sqrt()[10:].detach()
        gc.collect(0)
        torch.full((100_000,), 9.0).sqrt()
    assert view.unique().tolist() == [2]


def test_lazy_values_are_resolved():
    x, negated = leaf(5), torch.complex(normal(5), normal(5)).conj().imag
    assert negated.is_neg()
    with bridge.enabled():
        assert_identical(negated.exp(), normal(5).neg().exp())
        y = x.exp()
    for cotangent in (negated, torch._efficientzerotensor(5, dtype=x.dtype)):
        assert_identical(torch.autograd.grad(y, x, cotangent, retain_graph=True)[0], y * cotangent.clone())


def test_all_results_can_live_in_pytorchs_allocator_as_on_a_gpu(monkeypatch):
    def step():
        model, x = converted_copy(small_network(p=0.3), strict=True), leaf(2, 3, 8, 8, dtype=torch.float32)
        y = model(x)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return [y, *torch.autograd.grad(slope.square().sum(), [*model.parameters()])]

    expected, backend = step(), _crossing.TorchAllocated(HOST, torch.device("cpu"))
    monkeypatch.setattr(_crossing, "backend_of", lambda tensor, lasting: backend)
    monkeypatch.setattr(programs, "key_of", lambda *arguments: None)  # only the CPU caches its calls
    monkeypatch.setattr(HOST, "allocate", None)
    found = step()
    assert_identical(found, expected)
    assert not found[0]._is_view()


def in_order_on(device):
    return _crossing.in_stream_order(mock.Mock(is_cpu=False, device=torch.device(device)))


def test_work_goes_to_pytorchs_current_stream_until_the_call_ends_or_fails(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: mock.Mock(cuda_stream=0x5000))
    pool, seen = queue_of(cuda).pool, []
    with suppress(MemoryError), in_order_on(cuda):
        seen.append(pool.stream())
        raise MemoryError
    assert [*seen, pool.stream()] == [0x5000, 0]


def test_graph_capture_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(NotImplementedError, match="CUDA graph"):
        in_order_on("cuda:1")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="this build of PyTorch has no GPU")
@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_a_gpu_gives_the_bits_of_the_cpu(on_a_side_stream):
    def step(device):
        model = converted_copy(small_network(p=0.3)).to(device)
        y = model(normal(2, 3, 8, 8, dtype=torch.float32).to(device))
        return [each.cpu() for each in (y, *torch.autograd.grad(y, [*model.parameters()], y))]

    with torch.cuda.stream(torch.cuda.Stream() if on_a_side_stream else None):
        assert_identical(step("cuda"), step("cpu"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="this build of PyTorch has no GPU")
def test_dlpack_orders_a_side_stream_with_ours_both_ways():
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.zeros(1 << 24, device="cuda")
        for _ in range(50):
            theirs += 1
        ours = cd.from_dlpack(theirs)
        for _ in range(50):
            ours += 1
        assert torch.from_dlpack(ours).unique().tolist() == [100]
