"""A little of every native module, with operands flush against guard pages. tools/sanitize/run relies on it."""

import numpy as np

import convdrop as cd
import convdrop.nn.functional as F
import reference
from cases import DTYPES, LAYOUTS, assert_primitives_match_reference, assert_same_bits, laid_out, pick, random_layer
from convdrop._backend import HOST
from convdrop._backend.cpu.planner import running_family
from convdrop._native import runtime
from kernel_cases import (
    LANES,
    SPECIAL,
    depthwise_3x3_layer,
    pointwise_layer,
    random_operands,
    short_reduction_layer,
    small_gemm_tuning,
    small_tuning,
)
from operations import OPERATIONS, evaluate
from test_conv_finish import assert_finishes_match, random_case


def test_random_geometries_match_the_reference(isa, seeds):
    for seed in seeds(200):
        rng = np.random.default_rng([seed, len(isa), 600])
        layer = random_layer(rng, 30_000)
        cd.set_num_threads(pick(rng, [1, 1, 2, 3]))
        HOST.tuning = pick(rng, [running_family(), *[small_tuning(rng, lanes) for lanes in LANES.values()]])
        x, w, g = random_operands(layer, rng)
        assert_primitives_match_reference(layer, x, w, g, rng, f"seed {seed}")
        assert_same_bits(F.dropout(x, 0.3, generator=cd.Generator(seed)), reference.dropout(x, 0.3, seed), seed)
        assert_same_bits(cd.from_numpy(g).sum((0, -1)), reference.sum_axes(g, (0, g.ndim - 1)), seed)


def test_kernels_for_special_shapes_match_the_reference(isa, seeds):
    for seed in seeds(160):
        rng = np.random.default_rng([seed, len(isa), 900])
        either = pick(rng, ["default", "default", "channels_last"])
        make_layer, layout = pick(
            rng, [(depthwise_3x3_layer, either), (short_reduction_layer, either), *SPECIAL.values()]
        )
        layer = make_layer(rng)
        operands = [laid_out(array, layout, rng) for array in layer.operands(rng, pick(rng, DTYPES))]
        assert_primitives_match_reference(layer, *operands, rng, f"seed {seed}")


def test_matrix_products_match_the_reference(isa, seeds):
    for seed in seeds(60):
        rng = np.random.default_rng([seed, len(isa), 1300])
        layer, HOST.tuning = pointwise_layer(rng), small_gemm_tuning(rng)
        operands = layer.operands(rng, pick(rng, DTYPES))
        operands = [laid_out(array, pick(rng, ["default", "channels_last"]), rng) for array in operands]
        assert_primitives_match_reference(layer, *operands, rng, f"seed {seed}")


def test_packed_and_finished_layers_match_the_reference(isa, seeds):
    for seed in seeds(120):
        rng = np.random.default_rng([seed, len(isa), 1200])
        assert_finishes_match(random_case(rng), rng, f"seed {seed}")


def test_operations_on_random_sizes_match_the_scalar_kernels(isa, seeds):
    for seed in seeds(len(OPERATIONS)):
        rng, name = np.random.default_rng([seed, len(isa), 700]), list(OPERATIONS)[seed % len(OPERATIONS)]
        size = pick(rng, [2, 3]), pick(rng, [4, 8, 20]), int(rng.integers(5, 12)), int(rng.integers(5, 36))
        arrays = OPERATIONS[name].arrays(size, pick(rng, DTYPES), rng)
        results = []
        for kernels, layout in ((isa, pick(rng, LAYOUTS[:-1])), ("scalar", "default")):
            runtime.set_isa(kernels)
            tensors = [cd.from_numpy(laid_out(array, layout, rng)) for array in arrays]
            results.append([value for level in evaluate(cd, OPERATIONS[name], tensors, 1) for value in level])
        for pair in zip(*results, strict=True):
            assert_same_bits(*pair, f"{name} of {size}, seed {seed}")
