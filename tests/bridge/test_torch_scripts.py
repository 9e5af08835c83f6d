"""Calls that are played from a script give what they give without one."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from convdrop.torch._script import Script, script_of
from torch import nn

import convdrop.torch as bridge
from convdrop.torch import _route
from torch_cases import assert_identical, converted_copy, normal


def network():
    torch.manual_seed(0)
    first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(inplace=True)
    second = nn.Conv2d(8, 8, 3, groups=8, bias=False), nn.BatchNorm2d(8, momentum=None), nn.ReLU()
    return nn.Sequential(*first, *second, nn.ConvTranspose2d(8, 2, 2, 2), nn.BatchNorm2d(2, affine=False))


def train(model, memory_format):
    """Steps of one shape come between others, with a frozen weight, a gradient penalty and evaluation."""
    results = []
    for step, size in enumerate([9, 9, 5, 9, 9, 9]):
        x = normal(2, 3, size, size, seed=step, dtype=torch.float32).contiguous(memory_format=memory_format)
        model[0].weight.requires_grad_(step != 3)
        y = model.train(step != 5)(x.requires_grad_())
        (slope,) = torch.autograd.grad(y, x, torch.ones_like(y).cumsum(-1), retain_graph=True, create_graph=step == 4)
        (y.square().sum() + slope.square().sum()).backward()
        with torch.no_grad():
            results += [y, slope, x.grad, model(x)]
    return [*results, *[each.grad for each in model.parameters()], *model.buffers()]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_scripts_change_no_bit_and_no_stride(memory_format, monkeypatch):
    played, play = [], Script.play
    monkeypatch.setattr(Script, "play", lambda *arguments: played.append(play(*arguments)) or played[-1])
    found = train(converted_copy(network()), memory_format)
    assert sum(results is not None for results in played) > 50
    monkeypatch.setattr(_route, "_key", lambda *arguments: None)
    expected = train(converted_copy(network()), memory_format)
    assert_identical(found, expected)
    assert [each.stride() for each in found] == [each.stride() for each in expected]


def test_arguments_that_compare_equal_get_their_own_scripts():
    with bridge.enabled():
        low, negative_low = (F.hardtanh(-torch.ones(4), bound, 1.0) for bound in (0.0, -0.0))
    assert not low.signbit().any()
    assert negative_low.signbit().all()


def test_a_played_write_is_seen_by_what_saved_the_tensor():
    for _ in range(2):
        x, weight = torch.randn(4), torch.randn(4, requires_grad=True)
        product = (x * weight).sum()
        with bridge.enabled():
            x.relu_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


def test_threads_play_the_same_call_on_their_own_memory():
    model = converted_copy(network()).eval()

    @torch.no_grad()
    def outputs(seed):
        mine, x = copy.deepcopy(model), normal(2, 3, 40, 40, seed=seed, dtype=torch.float32)
        return [mine(x) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for seed, found in enumerate(list(pool.map(outputs, range(4)))):
            assert_identical(found, outputs(seed))


def test_a_function_that_reads_a_value_gets_no_script():
    assert script_of("reads", lambda x: [x * x.sum().item()], [torch.ones(3)]) is None
    assert script_of("does not read", lambda x: [x * x.sum()], [torch.ones(3)]) is not None
