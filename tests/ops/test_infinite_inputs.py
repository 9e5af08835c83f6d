"""Losses and activations take their limits at the infinities, as do their first two derivatives."""

from math import inf, log

import numpy as np
import pytest
import torch
import torch.nn.functional as TF

import convdrop as cd
import convdrop.nn.functional as F
import convdrop.torch as bridge


def derivatives(m, function, x):
    levels = [function(x.requires_grad_())]
    for _ in range(2):
        levels += m.autograd.grad(levels[-1].sum() * 3 + (x - x.detach()).sign().sum(), x, create_graph=True)
    return [level.detach().cpu().numpy() / 3**order for order, level in enumerate(levels)]


def both_ways(function, values, dtype="float32", device="cpu", native=True):
    """The value and two derivatives of function(m, f, x), routed and then natively."""
    with bridge.enabled():
        x = torch.tensor(values, dtype=getattr(torch, dtype))
        found = [derivatives(torch, lambda x: function(torch, TF, x), x)]
    if native:
        x = cd.tensor(values, dtype=getattr(cd, dtype), device=device)
        found.append(derivatives(cd, lambda x: function(cd, F, x), x))
    return found


RAMPS = {
    "gelu": lambda m, f, x: f.gelu(x),
    "gelu by tanh": lambda m, f, x: f.gelu(x, approximate="tanh"),
    "softplus": lambda m, f, x: f.softplus(x, 2),
}
ROUTED_RAMPS = {
    "silu": lambda m, f, x: f.silu(x),
    "mish": lambda m, f, x: f.mish(x),
    "hardswish": lambda m, f, x: f.hardswish(x),
    "logsigmoid": lambda m, f, x: -f.logsigmoid(-x),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [*RAMPS, *ROUTED_RAMPS])
def test_a_smooth_relu_is_a_relu_far_from_zero(name, dtype):
    sizes = [2e4, 1e20, float(np.finfo(dtype).max), inf]
    x = np.array([*sizes, *[-size for size in sizes]], dtype)
    for found in both_ways((RAMPS | ROUTED_RAMPS)[name], x.tolist(), dtype, native=name in RAMPS):
        np.testing.assert_array_equal(found, [np.maximum(x, 0), x > 0, np.zeros_like(x)])


@pytest.mark.parametrize(("name", "limits"), [("erf", [-1, 1]), ("erfc", [2, 0]), ("tanh", [-1, 1])])
def test_a_sigmoid_is_flat_at_the_infinities(name, limits, device):
    for found in both_ways(lambda m, f, x: getattr(x, name)(), [-inf, inf], device=device):
        np.testing.assert_array_equal(found, [limits, [0, 0], [0, 0]])


@pytest.mark.parametrize("name", [*RAMPS, *ROUTED_RAMPS])
def test_nan_stays_nan(name):
    for found in both_ways((RAMPS | ROUTED_RAMPS)[name], [np.nan], native=name in RAMPS):
        assert np.isnan(found[:2]).all()


def like(x, values):
    return (torch if isinstance(x, torch.Tensor) else cd).tensor(values, device=x.device)


@pytest.mark.parametrize(
    ("logit", "target", "weights", "loss", "slope"),
    [
        (-inf, 0.0, {}, 0, 0),
        (inf, 1.0, {}, 0, 0),
        (-inf, 1.0, {}, inf, -1),
        (inf, 0.0, {}, inf, 1),
        (inf, 0.25, {}, inf, 0.75),
        (-inf, 0.0, {"pos_weight": 2.0}, 0, 0),
        (inf, 1.0, {"pos_weight": 2.0}, 0, 0),
        (-inf, 1.0, {"pos_weight": 0.0}, 0, 0),
        (-200.0, 0.0, {"pos_weight": inf}, 0, 0),
        (inf, 0.0, {"weight": 0.0}, 0, 0),
    ],
)
def test_binary_cross_entropy_of_infinite_logits(logit, target, weights, loss, slope, device):
    def function(m, f, x):
        options = {name: like(x, [value]) for name, value in weights.items()}
        return f.binary_cross_entropy_with_logits(x, like(x, [target]), reduction="none", **options)

    for found in both_ways(function, [logit], device=device):
        np.testing.assert_array_equal(found, [[loss], [slope], [0]])


def test_binary_cross_entropy_keeps_a_nan():
    nan, zero = cd.tensor([np.nan]), cd.zeros(1)
    assert F.binary_cross_entropy_with_logits(nan, zero, zero).isnan()
    assert F.binary_cross_entropy_with_logits(cd.tensor([inf]), nan).isnan()


MASKED = {
    "labels": (lambda x: {"target": like(x, [0])}, log(2)),
    "probabilities": (lambda x: {"target": like(x, [[0.25, 0.0, 0.75]])}, log(2)),
    "weighted probabilities": (lambda x: {"target": like(x, [[0.5, 0.5, 0]]), "weight": like(x, [2.0, 0, 1])}, log(2)),
    "smoothing that gives the class no weight": (
        lambda x: {"target": like(x, [0]), "weight": like(x, [1.0, 0, 1]), "label_smoothing": 0.75},
        0.75 * log(2),
    ),
    "full smoothing": (lambda x: {"target": like(x, [1]), "label_smoothing": 1.0}, inf),
}


@pytest.mark.parametrize("name", MASKED)
def test_cross_entropy_with_a_class_masked_out(name):
    options, loss = MASKED[name]

    def function(m, f, x):
        return f.cross_entropy(x, **options(x))

    nearly = derivatives(torch, lambda x: function(torch, TF, x), torch.tensor([[1, -200.0, 1]]))
    for found in both_ways(function, [[1, -inf, 1]]):
        np.testing.assert_allclose(found[0], loss, rtol=1e-6)
        np.testing.assert_allclose(found[1:], nearly[1:], atol=1e-6)


def test_smoothing_over_classes_masked_by_the_least_float_is_finite():
    least = float(np.finfo(np.float32).min)
    found = F.cross_entropy(cd.tensor([[0, least, least, least]]), cd.tensor([0]), label_smoothing=0.1)
    assert found.item() == pytest.approx(-least * 0.075, rel=1e-6)


@pytest.mark.parametrize("name", ["huber_loss", "smooth_l1_loss"])
def test_huber_loss_of_huge_errors_has_a_slope_of_one(name):
    x = np.array([3e38, inf, -inf], np.float32)

    def function(m, f, x):
        return getattr(f, name)(x, m.zeros_like(x), reduction="none")

    (found,) = both_ways(function, x.tolist(), native=False)
    np.testing.assert_array_equal(found, [np.abs(x), np.sign(x), np.zeros(3)])
