"""Batch norm of dense planes runs as one kernel. It must equal the operators that it stands for."""

from functools import partial

import numpy as np

import convdrop as cd
import convdrop.nn.functional as F
import reference
from cases import DTYPES, assert_same_bits, laid_out, pick
from convdrop._backend import HOST


def batch_norm_results(arrays, has_weight, has_bias):
    x, g, weight, bias, mean, variance = (cd.from_numpy(array) for array in arrays)
    mean, variance = mean.clone(), variance.abs()
    affine = [each if present else None for each, present in ((weight, has_weight), (bias, has_bias))]
    evaluated = F.batch_norm(x, mean, variance, *affine)
    leaves = [each.requires_grad_() for each in (x, *affine) if each is not None]
    y = F.batch_norm(x, mean, variance, *affine, training=True)
    last_alone = cd.autograd.grad(y, leaves[-1], g, retain_graph=True)
    return [evaluated, y, mean, variance, *last_alone, *cd.autograd.grad(y, leaves, g)]


def test_batch_norm_at_once_equals_its_operators(isa, seeds, monkeypatch):
    def watched(method, *arguments):
        taken.append(method(*arguments))
        return taken[-1]

    taken = []
    for seed in seeds(40):
        rng = np.random.default_rng([seed, 1000])
        plane = pick(rng, [(32,), (33,), (7, 7), (14, 14), (5, 4, 3), (45, 47), (4097,)])
        shape, dtype = (pick(rng, [1, 2, 5]), pick(rng, [1, 13, 17, 40]), *plane), pick(rng, DTYPES)
        arrays = [
            laid_out(rng.standard_normal(shape).astype(dtype) + 3, pick(rng, ["default", "misaligned"]), rng)
            for _ in range(2)
        ]
        arrays += [laid_out(rng.standard_normal(shape[1]).astype(dtype), "sliced", rng) for _ in range(4)]
        affine = rng.random(2) < 0.7
        cd.set_num_threads(pick(rng, [1, 2, 3]))
        with monkeypatch.context() as patch:
            for name in ("batch_norm", "batch_norm_backward"):
                patch.setattr(HOST, name, partial(watched, getattr(HOST, name)))
            found = batch_norm_results(arrays, *affine)
            for name in ("batch_norm", "batch_norm_backward"):
                patch.setattr(HOST, name, lambda *arguments: False)
            expected = batch_norm_results(arrays, *affine)
        for pair in zip(found, expected, strict=True):
            assert_same_bits(*(each.detach() for each in pair), f"seed {seed}")
    assert np.mean(taken) > 0.5


def test_sums_over_rows_of_any_length_match_the_reference(isa):
    rng = np.random.default_rng(0)
    for length in [*range(32, 66), 196, 4095, 4097]:
        x = rng.standard_normal((9000 // length, 2, length)).astype(pick(rng, DTYPES))
        x[-1, 1, -1] = np.inf
        assert_same_bits(cd.from_numpy(x).sum((0, 2)), reference.sum_axes(x, (0, 2)), length)
