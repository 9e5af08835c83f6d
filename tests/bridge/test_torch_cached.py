"""Routed calls that run as cached Programs give what they give without one."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from test_torch_routes import CASES, as_tuple
from torch import nn

import convdrop.torch as bridge
from convdrop._program.calls import TRACED_AT
from convdrop.torch import _cached
from convdrop.torch._cached import RoutedProgram
from torch_cases import assert_identical, converted_copy, leaf, normal


def network():
    torch.manual_seed(0)
    first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(inplace=True)
    second = nn.Conv2d(8, 8, 3, groups=8, bias=False), nn.BatchNorm2d(8, momentum=None), nn.ReLU()
    return nn.Sequential(*first, *second, nn.ConvTranspose2d(8, 2, 2, 2), nn.BatchNorm2d(2, affine=False))


def train(model, memory_format):
    """Steps of one shape come between others, with a frozen weight, a gradient penalty and evaluation."""
    results = []
    for step, size in enumerate([9] * 6 + [5, 9, 9, 9]):
        x = normal(2, 3, size, size, seed=step, dtype=torch.float32).contiguous(memory_format=memory_format)
        model[0].weight.requires_grad_(step != 7)
        y = model.train(step != 9)(x.requires_grad_())
        (slope,) = torch.autograd.grad(y, x, torch.ones_like(y).cumsum(-1), retain_graph=True, create_graph=step == 8)
        (y.square().sum() + slope.square().sum()).backward()
        with torch.no_grad():
            results += [y, slope, x.grad, model(x)]
    return [*results, *[each.grad for each in model.parameters()], *model.buffers()]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_programs_change_no_bit_and_no_stride(memory_format, monkeypatch):
    played, play = [], RoutedProgram.run
    monkeypatch.setattr(RoutedProgram, "run", lambda *arguments: played.append(play(*arguments)) or played[-1])
    found = train(converted_copy(network()), memory_format)
    assert sum(results is not None for results in played) > 50
    monkeypatch.setattr(_cached, "key_of", lambda *arguments: None)
    expected = train(converted_copy(network()), memory_format)
    assert_identical(found, expected)
    assert [each.stride() for each in found] == [each.stride() for each in expected]


def test_arguments_that_compare_equal_get_their_own_programs():
    with bridge.enabled():
        *_, low, negative_low = (F.hardtanh(-torch.ones(4), bound, 1.0) for bound in (0.0, -0.0) * (TRACED_AT + 1))
    assert not low.signbit().any()
    assert negative_low.signbit().all()


def test_a_programs_write_is_seen_by_what_saved_the_tensor():
    for _ in range(TRACED_AT + 1):
        x, weight = torch.randn(4), torch.randn(4, requires_grad=True)
        product = (x * weight).sum()
        with bridge.enabled():
            x.relu_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


def test_threads_run_the_same_call_on_their_own_memory():
    model = converted_copy(network()).eval()

    @torch.no_grad()
    def outputs(seed):
        mine, x = copy.deepcopy(model), normal(2, 3, 40, 40, seed=seed, dtype=torch.float32)
        return [mine(x) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for seed, found in enumerate(list(pool.map(outputs, range(4)))):
            assert_identical(found, outputs(seed))


@pytest.mark.parametrize("name", CASES)
def test_every_routed_function_follows_its_operands(name, monkeypatch):
    function, *shapes = CASES[name]

    def results(turn):
        inputs = [leaf(*shape, seed=turn * 10 + at) for at, shape in enumerate(shapes)]
        with bridge.enabled():
            with torch.no_grad():
                plain = as_tuple(function(*inputs))
            recorded = as_tuple(function(*inputs))
        outputs = [each for each in recorded if each.requires_grad]
        cotangents = [normal(*each.shape, seed=turn).to(each.dtype) for each in outputs]
        return [*plain, *recorded, *torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)]

    # A gradient is cached only after its function.
    *_, found = map(results, range(2 * TRACED_AT + 1))
    monkeypatch.setattr(_cached, "key_of", lambda *arguments: None)
    expected = results(2 * TRACED_AT)
    assert_identical(found, expected)
    assert [each.stride() for each in found] == [each.stride() for each in expected]


def test_a_program_does_not_write_to_what_it_reads_by_another_name():
    def updated(mean, variance, x):
        F.batch_norm(x, mean, variance, training=True)
        return mean

    with bridge.enabled():
        x = normal(4, 3, 5)
        shared = torch.ones(3, dtype=x.dtype)
        expected = updated(shared, shared, x).clone()
        for _ in range(TRACED_AT + 1):
            updated(*torch.ones(2, 3, dtype=x.dtype).clone(), x)
        assert_identical(updated(shared.fill_(1), shared, x), expected)
