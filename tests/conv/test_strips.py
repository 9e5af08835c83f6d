"""A frozen depthwise layer and its neighbours give the bits of eager calls when they run in strips."""

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
from cases import DTYPES, assert_same_bits, laid_out, pick
from convdrop._backend import HOST
from convdrop._backend.cpu import planner
from convdrop._core import geometry


def steps_of(frozen):
    return [node.primitive.name for node in frozen._store.latest().graph.nodes]


def cut_finely(strip_bytes):
    HOST.tuning = HOST.tuning._replace(strip_bytes=strip_bytes, least_strip_values=0, strip_extra_work=np.inf)


def random_block(rng, dtype):
    """A function, and the shape of its input."""
    rank, channels, wide = pick(rng, [1, 2, 2, 2, 2, 3]), pick(rng, [3, 8, 16]), pick(rng, [8, 16, 21, 40])
    convolve, ones = getattr(F, f"conv{rank}d"), (1,) * rank
    taps, stride, dilation = pick(rng, [3, 3, 3, 2, 5, 7]), pick(rng, [1, 1, 2, 3]), pick(rng, [1, 1, 1, 2])
    reach, first_taps, last_taps = (taps - 1) * dilation, pick(rng, [1, 1, 3]), pick(rng, [1, 1, 3])
    padding = pick(rng, [reach // 2] * 4 + [0, reach + 2])
    expands, projects = pick(rng, [(True, True)] * 3 + [(True, False), (False, True)])
    channels, multiplier = channels if expands else wide, pick(rng, [1, 1, 1, 2])
    size = [int(rng.integers(reach + 1, reach + (60, 16, 5)[rank - 1])) for _ in range(rank)]

    def values(*shape):
        return cd.from_numpy(rng.standard_normal(shape).astype(dtype))

    expand, depthwise = values(wide, channels, *[first_taps] * rank), values(wide * multiplier, 1, *[taps] * rank)
    project, bias = values(channels, wide * multiplier, *[last_taps] * rank), values(wide)
    scale, activation = values(wide * multiplier, *ones), pick(rng, [lambda y: y.clamp(0, 6), cd.tanh, F.relu])
    if rng.random() < 0.1:
        depthwise.numpy().flat[0] = np.inf

    def block(x):
        y = x = x * 2
        if expands:
            y = activation(convolve(y, expand, bias, padding=first_taps // 2))
        y = activation(convolve(y, depthwise, None, stride, padding, dilation, wide) * scale)
        if projects:
            y = convolve(y, project, padding=last_taps // 2)
        return (y + x if y.shape == x.shape else y).sum(1)

    return block, (pick(rng, [1, 1, 2, 5]), channels, *size)


def test_strips_have_the_bits_of_whole_layers(isa, seeds):
    cut = 0
    for seed in (chosen := seeds(12 if isa == "scalar" else 80)):
        rng = np.random.default_rng([seed, 1200])
        dtype = pick(rng, DTYPES)
        block, shape = random_block(rng, dtype)
        cd.set_num_threads(pick(rng, [1, 2, 3]))
        cut_finely(pick(rng, [1, 4 << 10, 32 << 10]))
        frozen = cd.freeze(block)
        x = cd.from_numpy(laid_out(rng.standard_normal(shape).astype(dtype), "channels_last", rng))
        frozen(cd.ones_like(x))
        assert_same_bits(frozen(x), block(x), f"seed {seed}")
        cut += "conv_strips" in steps_of(frozen)
    assert cut > len(chosen) // 2


@pytest.mark.parametrize("use", ["none", "returned", "residual", "overwritten", "pass off"])
def test_layers_stay_whole_where_a_strip_would_change_a_value(use):
    expand, depthwise, project = cd.randn(16, 16, 1, 1), cd.randn(16, 1, 3, 3), cd.randn(16, 16, 1, 1)

    def block(x):
        wide = F.conv2d(x, expand)
        y = F.conv2d(wide, depthwise, padding=1, groups=16)
        if use == "residual":
            return (y + wide,)
        if use == "overwritten":
            return (x.copy_(F.conv2d(y, project)),)
        return (y, wide) if use == "returned" else (y,)

    cut_finely(1)
    frozen, x = cd.freeze(block), cd.randn(1, 9, 9, 16).permute(0, 3, 1, 2)
    frozen._without = frozenset(["run in strips"] if use == "pass off" else [])
    frozen(x.clone())
    for found, expected in zip(frozen(x.clone()), block(x.clone()), strict=True):
        assert_same_bits(found, expected)
    assert use == "overwritten" or ("conv_strips" in steps_of(frozen)) == (use == "none")


def inverted_residual(batch, channels, side):
    shapes = (6 * channels, channels, 1, 1), (6 * channels, 1, 3, 3), (channels, 6 * channels, 1, 1)
    return [
        geometry.forward("test", 2, (batch, w[1] * groups, side, side), w, 1, w[2] // 2, 1, groups)
        for w, groups in zip(shapes, (1, 6 * channels, 1), strict=True)
    ]


def test_strips_are_shared_evenly_and_repeat_little():
    def count(layers, threads):
        return len(planner.plan_strips(layers, 4, planner.running_machine(planner.FAMILIES["generic"], threads)))

    assert count(inverted_residual(1, 16, 64), 2) in (2, 4, 6, 8)
    assert count(inverted_residual(1, 16, 64), 32) == 0
    assert count(inverted_residual(1, 160, 7), 2) == 0
    assert count(inverted_residual(8, 160, 7), 2) == 1
