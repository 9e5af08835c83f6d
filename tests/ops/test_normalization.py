"""Normalisations and their gradients run as one kernel each. They must equal the operators that they stand for."""

from functools import partial

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
import reference
from cases import DTYPES, assert_same_bits, laid_out, pick
from convdrop._backend import cache
from convdrop.nn._functional.normalization import layer_norm
from primitives import declined, watched


def values(rng, shape, dtype):
    """Mostly ordinary. Or else with special values, out of range for squares, or nearly equal."""
    x, kind = rng.standard_normal(shape) + 3, rng.integers(8)
    if kind == 0:
        x.flat[rng.integers(x.size, size=3)] = rng.choice([np.nan, np.inf, -0.0, 3e38], 3)
    return {1: x * 10.0 ** rng.integers(-30, 30, (*shape[:-1], 1)), 2: x * 1e-7 + 3.3}.get(kind, x).astype(dtype)


def batch_norm(training, rng, x):
    mean, variance = (cd.from_numpy(laid_out(rng.random(x.shape[1]).astype(x.dtype), "sliced", rng)) for _ in range(2))

    def call(x, *affine):
        running = mean.clone(), variance.clone()
        return F.batch_norm(x, *running, *affine, training=training), *running

    return call, x.shape[1:2]


def group_norm(rng, x):
    groups = pick(rng, [each for each in (1, 4, 13, x.shape[1]) if not x.shape[1] % each])
    return lambda x, *affine: (F.group_norm(x, groups, *affine),), x.shape[1:2]


def last_axes_norm(rng, x):
    sizes = x.shape[2:]
    return lambda x, *affine: (layer_norm(x, sizes, *affine),), sizes


KINDS = {
    "batch": (partial(batch_norm, True), ["batch_norm", "batch_norm_backward"]),
    "batch, by running moments": (partial(batch_norm, False), ["batch_norm", "normalize_backward"]),
    "group": (group_norm, ["group_norm", "group_norm_backward"]),
    "layer": (last_axes_norm, ["layer_norm", "layer_norm_backward"]),
}


def results_of(call, cotangent, *operands):
    cache.clear()
    operands = [None if each is None else each.detach() for each in operands]
    without_graph, leaves = call(*operands), [each.requires_grad_() for each in operands if each is not None]
    y, *running = call(*operands)
    alone = [cd.autograd.grad(y, each, cotangent, retain_graph=True)[0] for each in leaves]
    return [*without_graph, y.detach(), *running, *alone, *cd.autograd.grad(y, leaves, cotangent)]


def assert_primitives_equal_their_operators(names, *arguments):
    """Gives those of them that took a call."""
    with watched(*names) as answers:
        found = results_of(*arguments)
    with declined(*names):
        expected = results_of(*arguments)
    for at, pair in enumerate(zip(found, expected, strict=True)):
        assert_same_bits(*pair, f"result {at} of {arguments[2].shape} with strides {arguments[2].stride()}")
    return {name for name in names if any(answers[name])}


@pytest.mark.parametrize("kind", KINDS)
def test_a_normalisation_at_once_equals_its_operators(kind, isa, seeds):
    (random_call, names), taken = KINDS[kind], []
    for seed in seeds(24):
        rng = np.random.default_rng([seed, 1000])
        plane = pick(rng, [(32,), (33,), (7, 7), (14, 14), (5, 4, 3), (45, 47), (4097,)])
        shape, dtype = (pick(rng, [1, 2, 5]), pick(rng, [1, 13, 36, 40]), *plane), pick(rng, DTYPES)
        layout = pick(rng, ["default", "default", "misaligned", "channels_last", "sliced"])
        x, cotangent = (cd.from_numpy(laid_out(values(rng, shape, dtype), layout, rng)) for _ in range(2))
        call, sizes = random_call(rng, x)
        affine = [laid_out(rng.standard_normal(sizes).astype(dtype), layout, rng) for _ in range(2)]
        affine = [cd.from_numpy(each) if rng.random() < 0.8 else None for each in affine]
        cd.set_num_threads(pick(rng, [1, 2, 3]))
        taken += assert_primitives_equal_their_operators(names, call, cotangent, x, *affine)
    assert min(map(taken.count, names)) >= 4


@pytest.mark.parametrize("shape", [(8300, 1, 35), (33, 1, 200)])
def test_layer_norm_sums_its_rows_in_lanes_and_chunks(shape, isa):
    rng, names = np.random.default_rng(0), ["layer_norm_backward"]
    operands = [cd.from_numpy(rng.standard_normal(each, np.float32)) for each in (shape, shape, shape[2:], shape[2:])]
    call = last_axes_norm(rng, operands[1])[0]
    assert assert_primitives_equal_their_operators(names, call, *operands) == set(names)


def test_sums_over_rows_of_any_length_match_the_reference(isa):
    rng = np.random.default_rng(0)
    for length in [*range(32, 66), 196, 4095, 4097]:
        x = rng.standard_normal((9000 // length, 2, length)).astype(pick(rng, DTYPES))
        x[-1, 1, -1] = np.inf
        assert_same_bits(cd.from_numpy(x).sum((0, 2)), reference.sum_axes(x, (0, 2)), length)
