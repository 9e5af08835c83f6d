"""Every convolution kernel equals the plain reference bit for bit."""

import functools

import numpy as np
import pytest

import convdrop as cd
import reference
from cases import (
    DTYPES,
    LAYOUTS,
    Layer,
    assert_primitives_match_reference,
    assert_same_bits,
    extreme_layer,
    laid_out,
    pick,
    random_layer,
    special_operands,
)
from convdrop._backend import HOST
from convdrop._backend.cpu.planner import Lanes, running_family
from devices import on
from kernel_cases import LANES, SPECIAL, depthwise_3x3_layer, random_operands, short_reduction_layer, small_tuning


def test_random_layers_match_the_reference(device, threads, seeds):
    for seed in seeds(60):
        rng = np.random.default_rng([seed, threads])
        layer = random_layer(rng, 2_000_000)
        assert_primitives_match_reference(layer, *random_operands(layer, rng), rng, f"seed {seed}", device)


@pytest.mark.parametrize("lanes", LANES)
def test_no_tiling_changes_a_bit(isa, lanes, seeds):
    for seed in seeds(400):
        rng = np.random.default_rng([seed, 100, LANES[lanes]])
        layer = random_layer(rng)
        cd.set_num_threads(pick(rng, [1, 2, 3, 7]))
        HOST.tuning = small_tuning(rng, LANES[lanes])
        assert_primitives_match_reference(layer, *random_operands(layer, rng), rng, f"seed {seed}")


@pytest.mark.parametrize("lanes", LANES)
def test_special_values_match_the_reference(isa, lanes, seeds):
    for seed in seeds(80):
        rng = np.random.default_rng([seed, 200, LANES[lanes]])
        layer, dtype = random_layer(rng, 100_000), pick(rng, DTYPES)
        HOST.tuning = small_tuning(rng, LANES[lanes])
        operands = special_operands(layer, rng, dtype)
        layout = pick(rng, ["default", "channels_last"])
        assert_primitives_match_reference(layer, *(laid_out(a, layout, rng) for a in operands), rng, f"seed {seed}")


def test_depthwise_3x3_matches_the_reference(device, threads, seeds):
    for seed in seeds(120):
        rng = np.random.default_rng([seed, 300, threads])
        layer, HOST.tuning = depthwise_3x3_layer(rng), pick(rng, [running_family(), small_tuning(rng, Lanes.GROUPS)])
        x, w, g = layer.operands(rng, pick(rng, DTYPES))
        if rng.random() < 0.2:
            w.flat[rng.integers(9)] = np.inf
        layout = pick(rng, ["default", "channels_last"])
        x, g = (laid_out(array, pick(rng, [layout] * 5 + ["misaligned", "sliced"]), rng) for array in (x, g))
        assert_primitives_match_reference(
            layer, x, laid_out(w, pick(rng, LAYOUTS), rng), g, rng, f"seed {seed}", device
        )


def test_short_reductions_match_the_reference(isa, seeds):
    for seed in seeds(150):
        rng = np.random.default_rng([seed, 800])
        layer = short_reduction_layer(rng)
        HOST.tuning = pick(
            rng, [running_family(), running_family(), small_tuning(rng, pick(rng, list(LANES.values())))]
        )
        assert_primitives_match_reference(layer, *random_operands(layer, rng), rng, f"seed {seed}")


@pytest.mark.parametrize("kind", SPECIAL)
def test_kernels_for_special_shapes_match_the_reference(isa, kind, seeds):
    make_layer, usual = SPECIAL[kind]
    for seed in seeds(150):
        rng = np.random.default_rng([seed, 1000])
        layer, layout = make_layer(rng), pick(rng, [usual, usual, usual, pick(rng, LAYOUTS)])
        cd.set_num_threads(pick(rng, [1, 2, 7]))
        HOST.tuning = pick(
            rng,
            [
                running_family(),
                running_family()._replace(window_bytes=16 << 10, direct_lane_share=0),
                small_tuning(rng, Lanes.CHANNELS),
            ],
        )
        x, w, g = layer.operands(rng, pick(rng, DTYPES))
        if rng.random() < 0.2:
            spoiled = pick(rng, [x, w, g])
            spoiled.flat[pick(rng, [0, -1])] = np.inf
        x, w, g = laid_out(x, layout, rng), laid_out(w, pick(rng, [usual, *LAYOUTS]), rng), laid_out(g, layout, rng)
        assert_primitives_match_reference(layer, x, w, g, rng, f"seed {seed}")


@pytest.mark.parametrize("layout", ["default", "channels_last"])
@pytest.mark.parametrize(("padding", "dilation"), [(1, 1), (2, 2), (3, 1), (6, 6)])
def test_weight_gradient_multiplies_one_infinity_by_the_padding(isa, layout, padding, dilation):
    """Plans that skip padded taps look for it in their sums. At the last two paddings, some outputs meet no input."""
    layer, rng = Layer.of(2, 32, 32, (5, 5), 2 + (dilation < 6), 1, padding, dilation), np.random.default_rng(0)
    x, _, finite = layer.operands(rng, np.float32)
    for row in range(finite.shape[2]):
        g = finite.copy()
        g[1, 31, row, row] = np.inf
        found = layer.weight_grad(laid_out(x, layout, rng), laid_out(g, layout, rng))
        assert_same_bits(found, reference.conv_weight_grad(layer, x, g), f"row {row}")


def test_transposing_to_one_channel_matches_the_reference(device, seeds):
    for seed in seeds(100):
        rng = np.random.default_rng([seed, 400])
        stride, rank = pick(rng, [2, 3, 5, 8]), pick(rng, [1, 1, 2])
        size, kernel = (
            (9, int(rng.integers(24, 200)))[-rank:],
            (3, stride * pick(rng, [1, 2, 3]) + pick(rng, [0, 0, 1, 3]))[-rank:],
        )
        layer = Layer.of(pick(rng, [1, 2]), 1, pick(rng, [1, 7, 40]), size, kernel, stride, int(rng.integers(10)))
        assert_primitives_match_reference(layer, *random_operands(layer, rng), rng, f"seed {seed}", device)


# Under the real cache sizes, these have several boxes, blocks, cache blocks of the reduction, and chunks.
LARGE = {
    "deep reduction": Layer.of(1, 1100, 35, (5, 6), 3, padding=1),
    "many blocks": Layer.of(2, 150, 200, (7, 7), 3, padding=1),
    "many boxes": Layer.of(2, 24, 24, (61, 67), 3, padding=1),
    "strided": Layer.of(3, 32, 48, (45, 44), 3, stride=2, padding=1),
    "stem": Layer.of(2, 3, 32, (101, 100), 7, stride=2, padding=3),
    "pointwise": Layer.of(3, 260, 250, (15, 14), 1),
    "depthwise": Layer.of(3, 1, 1, (57, 56), 3, padding=1, groups=112),
    "depthwise 7x7": Layer.of(2, 1, 1, (30, 41), 7, padding=3, groups=48),
    "depthwise strided": Layer.of(3, 1, 1, (56, 56), 5, stride=2, padding=2, groups=41),
    "small groups": Layer.of(2, 4, 4, (40, 40), 3, padding=1, groups=32),
    "long dilated": Layer.of(2, 16, 16, (20_000,), 3, padding=700, dilation=700),
    "one input channel": Layer.of(2, 1, 200, (15_001,), 10, stride=5),
    "volume": Layer.of(1, 12, 20, (9, 20, 21), 3, padding=1),
    "many chunks": Layer.of(9, 2, 3, (170, 171), 2),
    "enormous stride": Layer.of(1, 2, 3, (300_000,), 3, stride=70_001, padding=1),
}


@functools.cache
def large_case(name, dtype):
    layer = LARGE[name]
    x, w, g = layer.operands(np.random.default_rng(0), dtype)
    return (x, w, g), (
        reference.conv_forward(layer, x, w),
        reference.conv_input_grad(layer, g, w),
        reference.conv_weight_grad(layer, x, g),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LARGE)
def test_large_layers_match_the_reference(device, name, dtype):
    layer, rng, (operands, expected) = LARGE[name], np.random.default_rng(0), large_case(name, dtype)
    for layout in ("default", "channels_last"):
        x, w, g = (on(device, laid_out(array, layout, rng)) for array in operands)
        for count in (1, 2, 7) if device == "cpu" else (1,):
            cd.set_num_threads(count)
            found = layer.forward(x, w), layer.input_grad(g, w), layer.weight_grad(x, g)
            for primitive, pair in zip("FDW", zip(found, expected, strict=True), strict=True):
                assert_same_bits(*pair, f"{primitive} {layout} {count} threads")


def test_extreme_arguments_match_the_reference(isa, seeds):
    for seed in seeds(150):
        rng = np.random.default_rng([seed, 500])
        layer = extreme_layer(rng, 1_000_000)
        HOST.tuning = pick(rng, [running_family(), small_tuning(rng, pick(rng, list(LANES.values())))])
        assert_primitives_match_reference(layer, *random_operands(layer, rng), rng, f"seed {seed}")
