"""Every routed function against PyTorch's own: values, strides, two derivatives, and nothing left uncovered."""

import pytest
import torch
import torch.nn.functional as F

import convdrop.torch as bridge
from convdrop._backend import cache
from convdrop.torch._routing import mode as routing
from convdrop.torch._table.routes import ROUTES
from routed_calls import CASES, FIRST_ORDER, IMAGE, ROWS, as_tuple
from torch_cases import leaf, normal, uncovered


def gradients(outputs, inputs):
    """Of a function of the outputs that is not linear, so that the next derivative goes through them again."""
    terms = [(y * y * normal(*y.shape, seed=9) + y).sum() for y in outputs if y.requires_grad]
    return torch.autograd.grad(sum(terms), inputs, create_graph=True, materialize_grads=True)


def layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


@pytest.mark.parametrize("name", CASES)
def test_function_agrees_with_pytorch_to_second_order(name):
    function, *shapes = CASES[name]
    inputs, routed = [leaf(*shape, seed=seed) for seed, shape in enumerate(shapes)], bridge.enabled()(function)
    found = as_tuple(routed(*inputs))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = as_tuple(function(*inputs))
    assert list(map(layout, found)) == list(map(layout, expected))
    with torch.no_grad():
        torch.testing.assert_close(as_tuple(routed(*inputs)), expected, rtol=1e-11, atol=1e-11)
    for _ in range(2):
        torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
        found, expected = gradients(found, inputs), gradients(expected, inputs)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_function_leaves_nothing_inexact_to_pytorch(name):
    function, *shapes = CASES[name]
    inputs = tuple(leaf(*shape) for shape in shapes)
    assert set(uncovered(bridge.enabled()(function), inputs)) == set()
    exact_anyway = name.startswith(("relu", "hardtanh", "pad, circular", "l1_loss, none"))
    assert set(uncovered(function, inputs)) or exact_anyway


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_function_agrees_with_pytorch_to_first_order_and_has_a_second(name):
    function, *shapes = FIRST_ORDER[name]
    inputs, routed = (
        [leaf(*shape, seed=seed) for seed, shape in enumerate(shapes)],
        bridge.enabled(strict=True)(function),
    )
    found, expected = as_tuple(routed(*inputs)), as_tuple(function(*inputs))
    torch.testing.assert_close((found, gradients(found, inputs)), (expected, gradients(expected, inputs)))
    assert torch.autograd.gradgradcheck(routed, inputs, fast_mode=True)


def test_hardsigmoid_agrees_with_pytorch():
    # PyTorch's gradient is a float32 sixth in any dtype, and it has no second derivative.
    x = leaf(40, dtype=torch.float32)
    found, expected = bridge.enabled(strict=True)(F.hardsigmoid)(x * 4), F.hardsigmoid(x * 4)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))


def test_the_cases_reach_every_function_of_the_table(monkeypatch):
    reached, follow = set(), routing.follow

    def watched(name, route, *call):
        result = follow(name, route, *call)
        if result is not NotImplemented:
            reached.add(route.function)
        return result

    cache.clear()  # A known call is not followed.
    monkeypatch.setattr(routing, "follow", watched)
    with bridge.enabled():
        for function, *shapes in [
            *CASES.values(),
            *FIRST_ORDER.values(),
            (F.dropout, ROWS),
            (F.dropout2d, IMAGE),
            (F.hardsigmoid, ROWS),
        ]:
            function(*[leaf(*shape) for shape in shapes])
    assert [function for function, route in ROUTES.items() if route.function not in reached] == []
