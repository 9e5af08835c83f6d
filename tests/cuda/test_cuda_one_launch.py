"""Kernels that stand for many operators have the CPU's bits. test_cuda_stand_in.py runs this file again, sanitized."""

from itertools import product

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
from cases import DTYPES, LAYOUTS, assert_same_bits, laid_out, pick
from convdrop._backend.cuda.launch import Budget
from convdrop._backend.cuda.ops import rows
from convdrop._native import cache
from convdrop.nn._functional.normalization import instance_norm, layer_norm
from devices import queue_of, tensor_on, to_numpy

# Rows for a warp, and for a block with one round of chunks and with two.
SHAPES = [(3, 4, 5, 7), (2, 6, 1, 1), (1, 4, 33, 2), (2, 2, 2, 2100), (1, 70, 1, 3)]
LONG = (1, 2, 17, 4100)


def by_running_moments(x, weight, bias):
    moments = np.random.default_rng(0).random((x.shape[1], 2))
    return F.batch_norm(x, *cd.tensor(moments, dtype=x.dtype).to(x.device).t(), weight, bias)


NORMALIZATIONS = {
    "batch": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), lambda shape: shape[1:2]),
    "running": (by_running_moments, lambda shape: shape[1:2]),
    "group": (lambda x, w, b: F.group_norm(x, 2, w, b), lambda shape: shape[1:2]),
    "instance": (lambda x, w, b: instance_norm(x, weight=w, bias=b), lambda shape: shape[1:2]),
    "layer": (lambda x, w, b: layer_norm(x, x.shape[2:], w, b), lambda shape: shape[2:]),
    "softmax": (lambda x, w, b: x.softmax(-1) + x.log_softmax(1), lambda shape: ()),
}


def awkward(rng, shape, dtype):
    """Ordinary, with special values, out of range for squares or for their sum, all zeros, or nearly equal."""
    x, huge = rng.standard_normal(shape), np.finfo(dtype).max / 8
    spotted = np.where(rng.random(shape) < 2 / x.size, rng.choice([np.nan, np.inf, -np.inf], shape), x)
    kinds = [x, x, spotted, x * huge**0.6, x / huge**0.7, np.abs(x) * huge, np.copysign(0, x), x * 1e-7 + 3.3]
    with np.errstate(over="ignore"):
        return pick(rng, kinds).astype(dtype)


def results_on(device, function, arrays, cotangent):
    operands = [None if each is None else tensor_on(device, each).requires_grad_() for each in arrays]
    y = function(*operands)
    wanted = [each for each in operands if each is not None]
    with cd.no_grad():
        unrecorded = function(*operands)
    found = cd.autograd.grad(y, wanted, tensor_on(device, cotangent), allow_unused=True)
    return [to_numpy(each) for each in (y, unrecorded, *found) if each is not None]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_normalization_and_its_gradients(cuda, name, dtype, seeds):
    function, affine_shape = NORMALIZATIONS[name]
    for seed in seeds(12):
        rng = np.random.default_rng([seed, len(name)])
        queue_of(cuda).budget = Budget(grid=pick(rng, [2, 2**31 - 1]))
        shape = SHAPES[seed % len(SHAPES)] if seed else LONG
        if (name == "instance" and shape[2:] == (1, 1)) or (name == "softmax" and shape[-1] > 100 and seed):
            continue
        shape = (1, 1, 2, 4100) if name == "softmax" and not seed else shape
        x, cotangent = (laid_out(awkward(rng, shape, dtype), pick(rng, LAYOUTS), rng) for _ in range(2))
        arrays = [
            x,
            *[pick(rng, [None, *rng.standard_normal((3, *affine_shape(shape))).astype(dtype)]) for _ in range(2)],
        ]
        arrays = [each if each is None or np.ndim(each) else None for each in arrays]
        found, expected = (results_on(device, function, arrays, cotangent) for device in (cuda, "cpu"))
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same_bits(*pair, f"seed {seed}, result {at}")


@pytest.fixture
def in_chunks(monkeypatch):
    """Every batch norm is summed by the whole device, as if it were large and had its channels last."""
    monkeypatch.setattr(rows, "suits_layout", lambda x, axes: False)
    cache.clear()
    yield
    cache.clear()


@pytest.mark.usefixtures("in_chunks")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["batch", "running"])
def test_batch_norm_in_chunks(cuda, name, dtype, seeds):
    test_normalization_and_its_gradients(cuda, name, dtype, seeds)


def assert_same_gradients(cuda, name, shape, wanted=(0, 1, 2)):
    """Of ordinary values, in which the order of a sum shows. Only the operands in `wanted` require a gradient."""
    (function, affine_shape), rng = NORMALIZATIONS[name], np.random.default_rng(0)
    *arrays, cotangent = (rng.standard_normal(each, np.float32) for each in (shape, *[affine_shape(shape)] * 2, shape))
    cotangent[:, 0] = -0.0

    def gradients_on(device):
        operands = [tensor_on(device, each).requires_grad_(at in wanted) for at, each in enumerate(arrays)]
        return cd.autograd.grad(function(*operands), [operands[at] for at in wanted], tensor_on(device, cotangent))

    for pair in zip(gradients_on(cuda), gradients_on("cpu"), strict=True):
        assert_same_bits(*map(to_numpy, pair), f"{shape}, operands {wanted}")


SUBSETS = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)]


@pytest.mark.parametrize("name", ["running", "group", "layer"])
def test_some_gradients_without_the_others(cuda, name):
    for shape, wanted in product([(3, 4, 5, 1), (1, 4, 1, 1), (3, 4, 1, 1)], SUBSETS):
        assert_same_gradients(cuda, name, shape, wanted)


@pytest.mark.usefixtures("in_chunks")
@pytest.mark.parametrize("name", ["batch", "running"])
def test_some_gradients_in_chunks_and_more_chunks_than_a_warp_has_lanes(cuda, name):
    for wanted in SUBSETS:
        assert_same_gradients(cuda, name, (3, 4, 5, 1), wanted)
    assert_same_gradients(cuda, name, (1, 2, 67, 4100))


@pytest.mark.parametrize(("name", "shape"), [("group", (4100, 2, 2)), ("layer", (2050, 2, 3))])
def test_weight_and_bias_over_more_rows_than_one_chunk(cuda, name, shape):
    assert_same_gradients(cuda, name, shape)


def test_the_second_derivative_of_layer_norm_without_a_weight(cuda):
    def derivative_on(device):
        x = tensor_on(device, np.random.default_rng(0).standard_normal((3, 4, 5), np.float32)).requires_grad_()
        (first,) = cd.autograd.grad((layer_norm(x, (4, 5)) ** 3 + x * x).sum(), x, create_graph=True)
        return to_numpy(*cd.autograd.grad((first * first).sum(), x))

    assert_same_bits(derivative_on(cuda), derivative_on("cpu"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_first_of_equal_extremes_wins_and_so_does_nan(cuda, dtype, seeds):
    for seed in seeds(16):
        rng = np.random.default_rng([seed, 30])
        x = laid_out(awkward(rng, pick(rng, [(3, 70, 2), (2, 5, 9)]), dtype), pick(rng, LAYOUTS), rng)
        for name, axes in (("amax", 1), ("amin", (1, 2)), ("amax", (0, 1))):
            assert_same_bits(
                *[to_numpy(getattr(tensor_on(device, x), name)(axes)) for device in (cuda, "cpu")], f"seed {seed}"
            )


OPTIMIZERS = {
    "sgd": lambda each: cd.optim.SGD(each, 0.1, 0.9, weight_decay=0.01, nesterov=True, maximize=True),
    "adam": lambda each: cd.optim.Adam(each, 0.1, weight_decay=0.01, amsgrad=True),
}


@pytest.mark.parametrize("dtype", [cd.float32, cd.float64])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("shares_memory", [False, True])
def test_a_step_over_more_parameters_than_one_table_holds(cuda, name, dtype, shares_memory):
    def stepped(device):
        generator = cd.Generator(0)
        shapes = [(), (0,), (1030,), (5, 7), (6, 4), *[(1 + size % 7,) for size in range(120)]]
        parameters = [cd.randn(shape, dtype=dtype, generator=generator).to(device) for shape in shapes]
        parameters[3], parameters[4] = parameters[3].t(), parameters[4][::2, 1:]
        parameters += [parameters[2][5:]] * shares_memory
        parameters = [each.detach().requires_grad_() for each in parameters]
        optimizer = OPTIMIZERS[name](parameters)
        for step in range(3):
            # The first parameter joins late, with a state of its own.
            for each in parameters[not step :]:
                each.grad = cd.randn(each.shape, dtype=dtype, generator=generator).to(device)
            optimizer.step()
        return parameters

    for pair in zip(stepped(cuda), stepped("cpu"), strict=True):
        assert_same_bits(*map(to_numpy, pair))


def test_a_prepared_launch_takes_each_calls_numbers(cuda):
    for dtype in (cd.float32, cd.int64):
        x = cd.ones(3, dtype=dtype, device=cuda)
        assert [x._array.fill(value) and x.tolist()[0] for value in (2.0, 3.0, 4, 5)] == [2, 3, 4, 5]
    assert [np.signbit(to_numpy(cd.ones(1, device=cuda) * zero)[0]) for zero in (0.0, -0.0)] == [False, True]
