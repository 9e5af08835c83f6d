"""Kernels that do the work of several operators, or restructure one, have the bits of what they stand for."""

from itertools import product

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
import reference
from cases import DTYPES, LAYOUTS, assert_same_bits, laid_out, pick
from convdrop._backend import cache
from convdrop._native import runtime
from convdrop.nn._functional.activation import hardsigmoid, hardswish, silu
from convdrop.nn._functional.interpolation import upsample_nearest
from convdrop.nn._functional.normalization import layer_norm
from devices import tensor_on
from primitives import declined, watched

PHASED = {
    "exp": cd.exp,
    "erf": cd.erf,
    "tanh": cd.tanh,
    "sigmoid": cd.sigmoid,
    "silu": silu,
    "softplus": lambda x: F.softplus(x, 0.7, 9),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, "tanh"),
}
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 3e38, -3e38, 1e-45]
SHAPES = [(1, 21, 9, 40), (3, 10), (2, 5, 1), (2, 35, 7, 7), (1, 96, 6, 5), (2, 3, 197), (1, 2, 4200), (2, 130, 17)]


def awkward_values(rng, shape, dtype):
    """Ordinary, with a few special values, out of range for squares, all zeros, or nearly equal."""
    x, kind = rng.standard_normal(shape), rng.integers(5)
    if kind == 1:
        x.flat[rng.integers(x.size, size=4)] = rng.choice(SPECIAL, 4)
    elif kind > 1:
        x = [x * 10.0 ** rng.integers(-30, 30, (*shape[:-1], 1)), np.copysign(0, x), x * 1e-7 + 3.3][kind - 2]
    return x.astype(dtype)


def awkward_tensor(rng, shape, dtype):
    return cd.from_numpy(laid_out(awkward_values(rng, shape, dtype), pick(rng, [*LAYOUTS, *LAYOUTS[:2] * 2]), rng))


@pytest.mark.parametrize("name", PHASED)
def test_vector_activations_equal_their_scalar_definitions(name, seeds):
    """tools/activations/run checks every float32."""
    for seed in seeds(1):
        rng = np.random.default_rng([seed, 7])
        anywhere = rng.integers(0, 2**32, 30_000, np.uint32).view(np.float32)
        parts = [anywhere, SPECIAL, rng.uniform(-16, 16, 50_000), rng.uniform(-112, 112, 20_002)]
        x = cd.from_numpy(np.concatenate([np.asarray(part, np.float32) for part in parts]))
        views = x, x.reshape(-1, 73)[:, 2:], x.reshape(-1, 137)[:, :40]
        runtime.set_isa("scalar")
        expected = [PHASED[name](view) for view in views]
        for isa in runtime.available_isas():
            runtime.set_isa(isa)
            for view, wanted in zip(views, expected, strict=True):
                assert_same_bits(PHASED[name](view), wanted, isa)


@pytest.mark.parametrize("function", [silu, hardsigmoid, hardswish])
def test_gated_activations_have_the_same_bits_with_and_without_a_graph(function, device):
    for dtype in DTYPES:
        values = np.concatenate([SPECIAL, [-3, 3, -1e4], np.random.default_rng(0).uniform(-8, 8, 2000)])
        x = tensor_on(device, values.astype(dtype))
        assert_same_bits(function(x), function(x.clone().requires_grad_()).detach())


def random_softmax(rng, x):
    function, axis = pick(rng, [cd.softmax, cd.log_softmax]), int(rng.integers(x.ndim))
    return lambda: function(x, axis)


def random_softmax_gradients(rng, x):
    call, slopes = random_softmax(rng, x.requires_grad_()), awkward_tensor(rng, x.shape, x.dtype)

    def derivatives():
        y = call()
        first, recorded = (cd.autograd.grad(y, x, slopes, True, kept)[0] for kept in (False, True))
        return cd.stack([y, first, *cd.autograd.grad(recorded + y, x, slopes)]).detach()

    return derivatives


def random_extreme(rng, x):
    function, axes = pick(rng, [cd.amax, cd.amin]), rng.permutation(x.ndim)[: rng.integers(1, 3)].tolist()
    return lambda: function(x, axes)


def random_layer_norm(rng, x):
    sizes = x.shape[-pick(rng, [1, 1, 2]) :]
    weight, bias = (awkward_tensor(rng, sizes, x.dtype) if rng.random() < 0.7 else None for _ in range(2))
    return lambda: layer_norm(x, sizes, weight, bias)


@pytest.mark.parametrize(
    ("primitive", "random_call"),
    [
        ("softmax", random_softmax),
        ("softmax_with_parts", random_softmax_gradients),
        ("extreme", random_extreme),
        ("layer_norm", random_layer_norm),
    ],
)
def test_rowwise_primitives_equal_their_operators(primitive, random_call, isa, seeds):
    taken = []
    for seed in seeds(80):
        rng = np.random.default_rng([seed, len(isa), 53])
        call = random_call(rng, awkward_tensor(rng, pick(rng, SHAPES), pick(rng, DTYPES)))
        cd.set_num_threads(pick(rng, [1, 2, 3]))
        with watched(primitive) as answers:
            cache.clear()
            found = call()
        with declined(primitive):
            cache.clear()
            assert_same_bits(found, call(), f"seed {seed}")
        taken += answers[primitive]
    # The parts of a softmax are not staged, so they need rows that are dense or lie side by side.
    assert np.mean(taken) > (0.4 if primitive == "softmax_with_parts" else 0.9)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((37, 1, 49), (2,)),
        ((19, 1, 4096), (2,)),
        ((2, 35, 4100), (2,)),
        ((2, 300, 389), (2,)),
        ((3, 17, 31), (0, 2)),
        ((1, 9, 2, 4096), (2, 3)),
        ((2, 8, 3, 50), (2, 3)),
    ],
)
def test_sums_of_strips_match_the_reference(shape, axes, isa):
    for dtype in DTYPES:
        x = np.random.default_rng(1).standard_normal(shape).astype(dtype)
        positions_outermost = np.moveaxis(np.moveaxis(x, -1, 1).copy(), 1, -1)
        for laid in (x, positions_outermost):
            assert_same_bits(cd.from_numpy(laid).sum(axes), reference.sum_axes(x, axes), laid.strides)


@pytest.mark.parametrize("channels", [16, 19, 128, 140, 259])
def test_channels_last_pooling_equals_planar_pooling_with_indices(channels, isa):
    rng = np.random.default_rng(channels)
    for dtype in DTYPES:
        x = rng.choice([*SPECIAL[1:], -1, -2, -3, -4] * 9 + [np.nan], (2, channels, 9, 8)).astype(dtype)
        planar, last = cd.from_numpy(x), cd.from_numpy(laid_out(x, "channels_last", rng))
        maxima, indices = F.max_pool2d(planar, 3, 2, 1, return_indices=True)
        assert_same_bits(F.max_pool2d(last, 3, 2, 1), maxima)
        assert_same_bits(F.max_pool2d(last, 3, 2, 1, return_indices=True)[1], indices)
        assert_same_bits(F.avg_pool2d(last, 2), F.avg_pool2d(planar, 2))
        slopes = rng.standard_normal(maxima.shape).astype(dtype)
        pairs = zip((planar, last), (slopes, laid_out(slopes, "channels_last", rng)), strict=True)
        found = [cd.autograd.grad(F.max_pool2d(x.requires_grad_(), 3, 2, 1), x, cd.from_numpy(c)) for x, c in pairs]
        assert_same_bits(found[0][0], found[1][0])


@pytest.mark.parametrize("width", [8, 15, 19, 70])
def test_pooling_in_pairs_along_rows_equals_channels_last_pooling(width, isa):
    rng = np.random.default_rng(width)
    calls = [
        lambda x: F.max_pool3d(x, 2, return_indices=True),
        lambda x: F.max_pool3d(x, (1, 3, 2), (1, 2, 2), (0, 1, 0), (1, 2, 1), True, True),
        lambda x: [F.avg_pool3d(x, (2, 3, 2), (1, 2, 2), (1, 1, 0))],
    ]
    for dtype, call in product(DTYPES, calls):
        x, found = rng.choice([*SPECIAL[1:], -1.1, 2.3, -3] * 9 + [np.nan], (2, 3, 3, 7, width)).astype(dtype), []
        slopes = rng.choice([-0.0, 1.7, -0.3, 1e-3], call(cd.from_numpy(x))[0].shape).astype(dtype)
        for layout in ("default", "channels_last"):
            leaf, cotangent = (cd.from_numpy(laid_out(each, layout, rng)) for each in (x, slopes))
            y, *indices = call(leaf.requires_grad_())
            found.append([y.detach(), *indices, *cd.autograd.grad(y, leaf, cotangent)])
        for pair in zip(*found, strict=True):
            assert_same_bits(*pair)


@pytest.mark.parametrize("shape", [(2, 5, 7), (2, 17, 3, 4), (1, 3, 2, 3, 4)])
def test_upsampling_keeps_channels_last_and_its_bits(shape):
    rng, found = np.random.default_rng(2), []
    values, slopes = rng.standard_normal(shape), rng.standard_normal((*shape[:2], *(3 * size for size in shape[2:])))
    for laid in (values, np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1)):
        x = cd.from_numpy(laid).requires_grad_()
        y = upsample_nearest(x, 3)
        assert (y.stride(1) == 1) is (x.stride(1) == 1)
        found.append((y.detach(), *cd.autograd.grad(y, x, cd.from_numpy(slopes))))
    for pair in zip(*found, strict=True):
        assert_same_bits(*pair)
