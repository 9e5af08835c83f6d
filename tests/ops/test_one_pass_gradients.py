"""Gradients that are taken in one pass have the bits of the rules that a higher derivative records."""

from math import inf

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
import reference
from cases import DTYPES, LAYOUTS, assert_same_bits, laid_out, pick
from convdrop._backend import cache
from convdrop._functions.arithmetic import where
from convdrop._graph.variable import Saved
from convdrop._ops import activation
from convdrop.nn._functional import interpolation
from convdrop.nn._functional.activation import glu
from convdrop.nn._functional.ctc import ctc_loss
from convdrop.nn._functional.loss import huber_loss
from devices import tensor_on
from primitives import declined

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 3e38, -3e38, 1e-45, 3, -3, 0.7, -0.7, 14.75, -14.3, 1e4, -103]

FUNCTIONS = {
    "abs": cd.abs,
    "square": cd.square,
    "reciprocal": lambda x: 3 / x,
    "elu": lambda x: F.elu(x, 0.7),
    "softplus": lambda x: F.softplus(x, 0.7, 9),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, "tanh"),
    "silu": activation.silu,
    "mish": activation.mish,
    "hardsigmoid": activation.hardsigmoid,
    "hardswish": activation.hardswish,
    "huber": lambda x: huber_loss(x, cd.zeros_like(x), reduction="none", delta=0.7),
}
# For finite inputs, away from the bound at which a gate saturates.
COMPOSED = {
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * F.softplus(x).tanh(),
    "hardsigmoid": lambda x: activation.hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * (activation.hardtanh(x + 3, 0, 6) / 6),
    "huber": lambda x: where(x.abs() < 0.7, x.square() * 0.5, (x.abs() - 0.35) * 0.7),
}


def both_gradients(function, leaves, cotangent):
    """Those without a graph, and those with one."""
    result = function(*leaves)
    return [
        [each.detach() for each in cd.autograd.grad(result, leaves, cotangent, True, kept)] for kept in (False, True)
    ]


def assert_rules_agree(function, leaves, cotangent, context=""):
    for pair in zip(*both_gradients(function, [each.requires_grad_() for each in leaves], cotangent), strict=True):
        assert_same_bits(*pair, context)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_operator_equals_the_recorded_rule(name, isa):
    """tools/activations/run checks the vector kernels on every float32."""
    rng = np.random.default_rng(3)
    anywhere = rng.integers(0, 2**32, 2000, np.uint32).view(np.float32)
    parts = [np.repeat(SPECIAL, len(SPECIAL)), anywhere[np.isfinite(anywhere)], rng.uniform(-16, 16, 6000)]
    x = np.concatenate(parts)[:8192]
    c = np.concatenate([np.tile(SPECIAL, len(SPECIAL)), rng.standard_normal(8192)])[:8192]
    for dtype in DTYPES:
        for layout in ("default", pick(rng, LAYOUTS)):
            values, cotangent = (
                cd.from_numpy(laid_out(each.astype(dtype).reshape(64, -1), layout, rng)) for each in (x, c)
            )
            assert_rules_agree(FUNCTIONS[name], [values], cotangent, layout)


@pytest.mark.parametrize("name", COMPOSED)
def test_a_gate_equals_its_parts_and_saves_only_its_input(name, device):
    x, c = (tensor_on(device, each) for each in np.random.default_rng(4).uniform(-8, 8, (2, 500)).astype(np.float32))
    found, expected = (table[name](x.requires_grad_()) for table in (FUNCTIONS, COMPOSED))
    assert sum(isinstance(each, Saved) for each in found._node.saved) == 1
    assert_same_bits(found.detach(), expected.detach())
    assert_same_bits(*(cd.autograd.grad(each, x, c)[0] + 0 for each in (found, expected)))


@pytest.mark.parametrize("dim", [0, 1])
def test_the_halves_of_glus_gradient_equal_the_recorded_rule(dim, device):
    rng = np.random.default_rng(5)
    x, c = (rng.choice([*SPECIAL, 0.3, -1.7], shape).astype(np.float32) for shape in ((40, 40), (20, 40)))
    assert_rules_agree(lambda x: glu(x, dim), [tensor_on(device, x)], tensor_on(device, c.T if dim else c))


def test_softplus_of_both_signs_equals_two_calls(isa):
    for dtype in DTYPES:
        x = cd.from_numpy(np.concatenate([SPECIAL, np.random.default_rng(5).uniform(-30, 30, 999)]).astype(dtype))
        for found, argument in zip(activation.softplus_of_both_signs(x), (-x, x), strict=True):
            assert_same_bits(found, activation.softplus(argument, 1, inf))


@pytest.mark.parametrize("function", [cd.mul, cd.div])
def test_the_gradient_of_a_broadcast_factor_needs_no_products_in_memory(function, isa, seeds):
    for seed in seeds(12):
        rng = np.random.default_rng([seed, 6])
        shape, dtype = pick(rng, [(3, 40, 33), (300, 17), (2, 1, 4200)]), pick(rng, DTYPES)
        shapes = shape, tuple(pick(rng, [size, 1]) for size in shape[rng.integers(2) :]), shape
        layout = pick(rng, ["default", "default", *LAYOUTS])
        *leaves, c = (cd.from_numpy(laid_out(rng.standard_normal(each).astype(dtype), layout, rng)) for each in shapes)
        assert_rules_agree(function, leaves[:: pick(rng, [1, -1])], c, f"seed {seed}")


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_sums_of_a_few_neighbours_match_the_reference(rank, isa):
    rng = np.random.default_rng(rank)
    for dtype in DTYPES:
        for channels, width in ((1, 16), (19, 37)):
            shape, axes = (2, channels, *(3, 2) * (rank - 1), width, 2), tuple(range(3, 2 * rank + 2, 2))
            x = np.where(rng.random(shape) < 0.6, -0.0, rng.standard_normal(shape)).astype(dtype)
            for layout in ("default", "channels_last", "misaligned"):
                assert_same_bits(cd.from_numpy(laid_out(x, layout, rng)).sum(axes), reference.sum_axes(x, axes), layout)


def test_interpolation_at_once_equals_its_taps_to_the_second_derivative(isa, seeds):
    def derivatives():
        cache.clear()
        y = interpolation.interpolate(x, size, [None] * len(size), *options)
        (slope,) = cd.autograd.grad(y, x, c, create_graph=True)
        return [each.detach() for each in (y, slope, *cd.autograd.grad(slope, c, x.detach()))]

    def values(shape):
        numbers = np.where(rng.random(shape) < 0.02, rng.choice(SPECIAL, shape), rng.standard_normal(shape))
        signed = np.where(rng.random(shape) < pick(rng, [0, 0.9]), -0.0, numbers)
        return cd.from_numpy(laid_out(signed.astype(dtype), layout, rng)).requires_grad_()

    for seed in seeds(16):
        rng = np.random.default_rng([seed, 8])
        dtype, layout, options = pick(rng, DTYPES), pick(rng, [*LAYOUTS, *LAYOUTS[:2]]), (rng.random(3) < 0.4).tolist()
        before, size = ([pick(rng, [1, 3, 9, 45]) for _ in range(2)] for _ in range(2))
        x = values((2, pick(rng, [1, 5, 37]), *before))
        c = values((*x.shape[:2], *size))
        cd.set_num_threads(pick(rng, [1, 2, 3]))
        found = derivatives()
        with declined("resample"):
            for pair in zip(found, derivatives(), strict=True):
                assert_same_bits(*pair, f"seed {seed}")


def test_the_recursions_of_ctc_equal_their_operators(isa, seeds):
    def results():
        losses = ctc_loss(x, targets, times, counts, blank, 0, bool(seed % 2))
        return losses.detach(), *cd.autograd.grad(losses.sum(), x)

    for seed in seeds(6):
        rng = np.random.default_rng([seed, 9])
        scores = np.where(rng.random((30, 5, 4)) < 0.02, -inf, -rng.random((30, 5, 4)) * 9).astype(pick(rng, DTYPES))
        x, blank = cd.from_numpy(laid_out(scores, pick(rng, LAYOUTS), rng)).requires_grad_(), int(rng.integers(4))
        targets = cd.from_numpy((blank + rng.integers(1, 4, (5, 17))) % 4)
        times, counts = rng.choice([0, 1, 9, 29, 30], 5).tolist(), rng.choice([0, 1, 8, 17], 5).tolist()
        found = results()
        with declined("ctc_paths"):
            for pair in zip(found, results(), strict=True):
                assert_same_bits(*pair, f"seed {seed}")
