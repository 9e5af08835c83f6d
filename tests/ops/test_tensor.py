"""Tensors: memory, views, elementwise arithmetic and sums."""

import copy
import gc
import operator
import pickle

import numpy as np
import pytest
import torch

import convdrop as cd
import reference
from cases import DTYPES, LAYOUTS, assert_same_bits, laid_out, pick


def random_shape(rng, most=300_000):
    while True:
        shape = [pick(rng, [1, 2, 3, 7, 8, 33, 140, 4097, 13_000]) for _ in range(rng.integers(5))]
        if np.prod(shape, dtype=float) <= most:
            return shape


def random_array(rng, shape, dtype):
    return laid_out(np.asarray(rng.standard_normal(shape), dtype), pick(rng, LAYOUTS), rng)


def test_elementwise_operations_are_ieee_on_any_layout(isa, threads, seeds):
    for seed in seeds(60):
        rng = np.random.default_rng([seed, threads])
        shape, dtype = random_shape(rng), pick(rng, DTYPES)
        other_shape = [pick(rng, [size, size, 1]) for size in shape][rng.integers(len(shape) + 1) :]
        a, b = random_array(rng, shape, dtype), random_array(rng, other_shape, dtype)
        x, y = cd.from_numpy(a), cd.from_numpy(b)
        for operation in (operator.add, operator.sub, operator.mul, operator.truediv):
            assert_same_bits(operation(x, y), operation(a, b), seed)
            assert_same_bits(operation(y, x), operation(b, a), seed)
            assert_same_bits(operation(0.1, x), operation(dtype(0.1), a), seed)
        assert_same_bits((-x).relu().sqrt(), np.sqrt(np.maximum(-a, dtype(0))), seed)
        assert_same_bits(x.contiguous(), a, seed)
        assert_same_bits(x.clone(), a, seed)
        assert_same_bits(x.float(), a.astype(np.float32), seed)
        assert_same_bits(x.double(), a.astype(np.float64), seed)


def test_sums_match_the_reference(isa, threads, seeds):
    for seed in seeds(120):
        rng = np.random.default_rng([seed, threads])
        a = random_array(rng, random_shape(rng), pick(rng, DTYPES))
        axes = [axis for axis in range(a.ndim) if rng.random() < 0.6] or list(range(a.ndim))
        expected, context = reference.sum_axes(a, axes), f"seed {seed}: {a.shape} {a.strides} {axes}"
        assert_same_bits(cd.from_numpy(a).sum(axes[::-1]), expected, context)
        # Only a broadcast row's quotient leaves its range here, and the mean of that is its one value.
        mean = np.clip(expected / a.dtype.type(a.size // expected.size), a.min(tuple(axes)), a.max(tuple(axes)))
        assert_same_bits(cd.from_numpy(a).mean(axes), mean, context)


def test_sums_of_nothing():
    assert cd.ones(0, 3).sum(0).tolist() == [0, 0, 0]
    assert cd.ones(0, 3).sum(1, keepdim=True).shape == (0, 1)
    assert np.isnan(cd.ones(0).mean().item())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_numpy_round_trip_shares_memory_and_strides(layout):
    a = laid_out(np.ones((2, 3, 4)), layout, np.random.default_rng(1))
    x = cd.from_numpy(a)
    assert x.stride() == tuple(stride // 8 for stride in a.strides)
    back = x.numpy()
    assert (back.ctypes.data, back.strides, back.flags.writeable) == (a.ctypes.data, a.strides, a.flags.writeable)


def test_numpy_view_outlives_its_tensor():
    view = (cd.ones(100_000) * 3)[::-2].numpy()
    gc.collect()
    others = [cd.zeros(100_000) for _ in range(4)]
    assert (view == 3).all()
    assert not others[0].numpy().any()


def test_dlpack_shares_memory_in_both_directions():
    theirs = torch.arange(6.0).reshape(2, 3).t()
    ours = cd.from_dlpack(theirs)
    ours.mul_(2)
    assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()
    assert theirs.tolist() == [[0, 6], [2, 8], [4, 10]]
    assert cd.from_dlpack(torch.tensor([1 + 2j]).conj().imag).tolist() == [-2]
    with pytest.raises(BufferError, match="negative"):
        torch.from_dlpack(ours[::-1])


VIEWS = [
    lambda x: x.reshape(-1, 4),
    lambda x: x.view(2, 1, 12),
    lambda x: x.permute(2, 0, 1).reshape(4, 6),
    lambda x: x.transpose(0, -1).flatten(1),
    lambda x: x.unsqueeze(-1).squeeze().unsqueeze(1).squeeze(1),
    lambda x: x[:, :1].expand(5, -1, 3, 4).reshape(10, 3, 2, 2),
    lambda x: x[-1, None, ..., 1::2],
    lambda x: x[:, 5:],
    lambda x: x[1, 2, 3].flatten(),
]


@pytest.mark.parametrize("view", VIEWS)
def test_views_mean_what_they_do_in_pytorch(view):
    a = np.arange(24.0).reshape(2, 3, 4)
    ours, theirs = view(cd.from_numpy(a)).numpy(), view(torch.from_numpy(a)).numpy()
    assert_same_bits(ours, theirs)
    assert np.shares_memory(ours, a) == np.shares_memory(theirs, a)


def test_reshape_copies_exactly_when_numpy_does(seeds):
    for seed in seeds(300):
        rng = np.random.default_rng(seed)
        a = random_array(rng, rng.permutation([2, 6, 1, 4]), np.float32)
        shape = pick(rng, [(48,), (2, 24), (12, 1, 4), (2, 3, 2, 4), (4, 12), (8, 6), (6, 2, 2, 2)])
        found = cd.from_numpy(a).reshape(shape).numpy()
        assert_same_bits(found, a.reshape(shape))
        assert np.shares_memory(found, a) == np.shares_memory(a.reshape(shape), a)


def test_writing_in_place_reads_overlapping_operands_first():
    x = cd.tensor(np.arange(100.0))
    x[1:] += x[:-1]
    x.copy_(x[::-1])
    x -= x[0]
    assert x.tolist() == [max(2 * i - 1, 0) - 197 for i in range(99, -1, -1)]


def test_dtypes_follow_pytorch():
    single, double = cd.tensor([0.1]), cd.tensor(np.array([0.1]))
    assert (single.dtype, double.dtype) == (cd.float32, cd.float64)
    assert (single + double).dtype == cd.float64
    assert (single + double[0]).dtype == single.add_(double).dtype == cd.float32
    assert single.to(double).dtype == single.to("cpu", cd.float64).dtype == cd.float64


def test_an_array_on_the_left_keeps_the_graph():
    x = cd.ones(2, requires_grad=True)
    (np.float32(2) * (np.array([1, 2], np.float32) * x)).sum().backward()
    assert x.grad.tolist() == [2, 4]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_memory(duplicate):
    x = cd.ones(3, requires_grad=True)
    twin = duplicate(x)
    x.detach().zero_()
    assert (twin.tolist(), twin.requires_grad) == ([1, 1, 1], True)


def test_a_loss_formats_like_a_number():
    loss = cd.ones(4, requires_grad=True).sum() / 8
    assert f"{loss:.3f} {loss} {cd.ones(2)}" == "0.500 0.5 tensor([1., 1.])"
