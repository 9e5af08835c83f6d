"""Indexing by arrays and masks, and dtypes, against PyTorch."""

import itertools
import operator

import numpy as np
import pytest
import torch

import convdrop as cd
from cases import LAYOUTS, assert_same_bits, laid_out, pick
from devices import tensor_on, to_numpy

ALL_DTYPES = [np.bool_, np.uint8, np.int64, np.float32, np.float64]


def random_key(rng, shape):
    block, key, axis = pick(rng, [(3,), (2, 1), (0,), (1,)]), [], 0
    while axis < len(shape) and rng.random() < 0.9:
        size = shape[axis]
        item = pick(
            rng,
            [
                None,
                slice(None),
                slice(1, None, 2),
                int(rng.integers(-size, size)),
                *[rng.integers(-size, size, block)] * 3,
            ],
        )
        if rng.random() < 0.15 and not any(isinstance(each, np.ndarray) for each in key):
            return (*key, rng.random(shape[axis : axis + pick(rng, [1, 2])]) < 0.5)
        key.append(item)
        axis += item is not None
    return tuple(key)


def for_torch(key):
    return tuple(torch.from_numpy(item) if isinstance(item, np.ndarray) else item for item in key)


def test_random_keys_read_and_write_as_in_pytorch(device, seeds):
    for seed in seeds(200):
        rng = np.random.default_rng(seed)
        shape, dtype = [pick(rng, [1, 2, 5, 19]) for _ in range(rng.integers(1, 5))], pick(rng, ALL_DTYPES)
        values = rng.integers(0, 2 if dtype is np.bool_ else 200, shape).astype(dtype)
        key, theirs = random_key(rng, shape), torch.tensor(values)
        ours = tensor_on(device, laid_out(values, pick(rng, LAYOUTS[:-1]), rng) if values.dtype.kind == "f" else values)
        np.testing.assert_array_equal(
            to_numpy(ours[key]), theirs[for_torch(key)].numpy(), f"{shape} {key}", strict=True
        )
        # Equal places get equal values, since PyTorch leaves open which of several stays.
        ours[key], theirs[for_torch(key)] = ours[key] * 3 > 150, (theirs[for_torch(key)] * 3 > 150).to(theirs.dtype)
        np.testing.assert_array_equal(to_numpy(ours), theirs.numpy(), f"{shape} {key}", strict=True)


def test_repeated_indices_add_their_gradients_in_order(device):
    rng = np.random.default_rng(0)
    index, g, expected = (
        rng.integers(5, size=300),
        rng.standard_normal((300, 3)).astype(np.float32),
        np.zeros((5, 3), np.float32),
    )
    for at, row in zip(index, g, strict=True):
        expected[at] += row
    x = cd.zeros(5, 3, device=device, requires_grad=True)
    x[index].backward(cd.tensor(g, device=device))
    assert_same_bits(to_numpy(x.grad), expected)


def test_of_repeated_writes_the_last_stays_and_takes_the_gradient(device):
    x, values = cd.zeros(3, device=device), cd.tensor([1.0, 2, 3], device=device, requires_grad=True)
    x[[1, 0, 1]] = values
    x.sum().backward()
    assert (x.tolist(), values.grad.tolist()) == ([2, 3, 0], [0, 1, 1])


def test_a_write_reads_its_own_memory_first(device):
    x = cd.arange(5, device=device)
    x[[4, 3, 2, 1, 0]] = x
    assert x.tolist() == [4, 3, 2, 1, 0]


def test_changing_the_indices_afterwards_does_not_change_the_gradient():
    x, index = cd.zeros(3, requires_grad=True), cd.tensor([0, 0])
    (largest, place), picked = x.max(0), x[index] + x.gather(0, index)
    index += 10**12
    place += 10**12
    (picked.sum() + largest).backward()
    assert x.grad.tolist() == [5, 0, 0]


@pytest.mark.parametrize("operation", [operator.add, operator.mul, operator.truediv, operator.lt, operator.eq])
def test_dtypes_mix_as_in_pytorch(operation, device):
    arrays = [np.array(values, dtype) for dtype in ALL_DTYPES for values in ([3, 0, 200], 2)]
    for pair in itertools.product(arrays, [*arrays, True, 7, 0.5]):
        ours, theirs = (
            operation(*(library.from_numpy(each).to(place) if isinstance(each, np.ndarray) else each for each in pair))
            for library, place in ((cd, device), (torch, "cpu"))
        )
        np.testing.assert_allclose(to_numpy(ours), theirs.numpy(), rtol=2e-7, err_msg=str(pair), strict=True)


def test_a_byte_is_compared_with_a_number_beyond_its_range():
    assert (cd.tensor([0, 255], dtype=cd.uint8) > -1).all()
    assert not (cd.tensor([0, 255], dtype=cd.uint8) == 256).any()


CREATIONS = [
    lambda m: m.arange(7),
    lambda m: m.arange(5, -4, -3),
    lambda m: m.arange(0.5, 2, 0.25),
    lambda m: m.arange(3, dtype=m.float64),
    lambda m: m.eye(2, 3),
    lambda m: m.full((2,), 3),
    lambda m: m.full_like(m.ones(2, 1), 2.5),
    lambda m: m.ones_like(m.zeros(2, dtype=m.bool)),
    lambda m: m.zeros_like(m.eye(2), dtype=m.long),
    lambda m: m.tensor([[1, 2], [3, 4]]),
    lambda m: m.tensor([True, False]),
    lambda m: m.tensor([1.9, -1.9], dtype=m.int64),
    lambda m: m.tensor([m.tensor(1.0), m.tensor(2.0)]),
    lambda m: m.tensor([]),
    lambda m: m.Tensor([[1, 2]]),
    lambda m: m.Tensor(2, 3).fill_(m.numel(m.Tensor())),
    lambda m: m.clone(m.ones(size=(2, 3)).permute(dims=(1, 0)).reshape(shape=(6,))),
    lambda m: m.arange(end=5).clamp_min(1).clamp_max(3),
    lambda m: m.arange(2).new_full((2,), 3) + m.arange(2).new_ones(1, 2) + m.arange(2).new_zeros((3, 1)),
    lambda m: m.as_tensor(np.arange(3), dtype=m.float),
]


@pytest.mark.parametrize("create", CREATIONS)
def test_creation_is_pytorchs(create):
    np.testing.assert_array_equal(create(cd).numpy(), create(torch).numpy(), strict=True)


def test_random_integers_follow_from_rand(device):
    fractions = cd.rand(1000, dtype=cd.float64, generator=cd.Generator(3)).numpy()
    assert (
        cd.randperm(1000, generator=cd.Generator(3), device=device).tolist()
        == np.argsort(fractions, kind="stable").tolist()
    )
    assert (
        cd.randint(-3, 4, (1000,), generator=cd.Generator(3), device=device).tolist()
        == ((fractions * 7).astype(int) - 3).tolist()
    )


def test_draws_follow_the_logical_index_in_any_layout(device):
    like = cd.zeros(2, 3, 4, 5, device=device).contiguous(memory_format=cd.channels_last)
    expected = cd.randn(like.shape, generator=cd.Generator(1))
    drawn = cd.randn_like(like, generator=cd.Generator(1))
    assert drawn.stride() == like.stride() == (60, 1, 15, 3)
    assert_same_bits(to_numpy(drawn), expected)
    assert_same_bits(to_numpy(like.normal_(2, 3, generator=cd.Generator(1))), expected * 3 + 2)
    assert_same_bits(
        to_numpy(like.uniform_(1, 5, generator=cd.Generator(1))), cd.rand(like.shape, generator=cd.Generator(1)) * 4 + 1
    )


def test_masked_fill_leaves_the_other_integers_exact():
    assert cd.tensor([2**60 + 1, 5]).masked_fill(cd.tensor([False, True]), 0.0).tolist() == [2**60 + 1, 0]


SMALL_SHAPES = [(), (0,), (1,), (2,), (0, 2), (2, 0), (2, 2)]
SMALL_ITEMS = [
    None,
    0,
    slice(1, None),
    True,
    False,
    np.array(True),
    np.array(False),
    np.zeros(0, int),
    np.zeros(0, bool),
]


def outcome(library, shape, function):
    """The result and its gradient, or None for a refusal."""
    x = library.from_numpy(np.arange(1.0, 1 + np.prod(shape)).reshape(shape)).requires_grad_()
    try:
        y = function(library, x * 1)
    except (IndexError, ValueError, RuntimeError):
        return None
    return tuple(y.shape), y.tolist(), library.autograd.grad((y * y).sum(), x)[0].tolist()


@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=str)
def test_tensors_without_axes_or_elements_index_as_in_pytorch(shape):
    for key in [(...,), *itertools.product(SMALL_ITEMS), *itertools.product(SMALL_ITEMS, repeat=2)]:

        def read(library, x, key=key):
            return x[for_torch(key) if library is torch else key]

        def write(library, x, key=key):
            x[for_torch(key) if library is torch else key] = x.sum()
            return x

        for function in (read, write):
            assert outcome(cd, shape, function) == outcome(torch, shape, function), (key, function.__name__)


@pytest.mark.parametrize("shape", SMALL_SHAPES, ids=str)
def test_tensors_without_axes_or_elements_gather_and_split_as_in_pytorch(shape):
    functions = [lambda m, x: x[x > 0], lambda m, x: x[x < 0], lambda m, x: m.cat(x.split(0))]
    for dim, index in itertools.product((0, -1, 1), SMALL_SHAPES):
        functions.append(lambda m, x, dim=dim, index=index: x.gather(dim, m.zeros(index, dtype=m.int64)))
    for at, function in enumerate(functions):
        assert outcome(cd, shape, function) == outcome(torch, shape, function), at


def test_a_tensor_without_axes_is_indexed_on_any_device(device):
    x, index = cd.tensor(3.0, device=device), cd.tensor(0, device=device)
    assert (x.gather(0, index).tolist(), x[x > 0].tolist(), x[x < 0].tolist()) == (3, [3], [])
    with pytest.raises(IndexError, match="index holds 1"):
        x.gather(0, index + 1)
