"""Every operation of the table, against PyTorch and against itself."""

import functools

import numpy as np
import pytest
import torch

import convdrop as cd
from cases import DTYPES, LAYOUTS, assert_same_bits, laid_out, pick
from convdrop._native import runtime
from operations import LARGE, OPERATIONS, SMALL, evaluate


def ours(name, arrays, orders, device="cpu"):
    return evaluate(cd, OPERATIONS[name], [cd.from_numpy(array).to(device) for array in arrays], orders)


@pytest.mark.parametrize(
    ("size", "dtype", "orders"), [(SMALL, np.float64, 3), (LARGE, np.float64, 2), (SMALL, np.float32, 2)]
)
@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_derivatives_are_pytorchs(name, size, dtype, orders):
    operation = OPERATIONS[name]
    arrays = operation.arrays(size, dtype, np.random.default_rng(0))
    # PyTorch's third derivative of a normalisation takes the moments for constants.
    orders = 2 if "_norm" in name else orders
    expected = evaluate(torch, operation, [torch.tensor(array) for array in arrays], orders)
    for order, levels in enumerate(zip(ours(name, arrays, orders), expected, strict=True)):
        scale = max(np.abs(value.astype(float)).max(initial=1e-3) for value in levels[1])
        for found, value in zip(*levels, strict=True):
            assert (found.shape, found.dtype) == (value.shape, value.dtype), order
            tolerance = (1e-11 if dtype is np.float64 else 3e-5) * (value.dtype.kind == "f")
            np.testing.assert_allclose(found, value, rtol=0, atol=tolerance * scale, err_msg=f"order {order}")


@functools.cache
def baseline(name, dtype):
    """Operands, and the results of the scalar kernels on one thread."""
    arrays, isa = OPERATIONS[name].arrays(LARGE, dtype, np.random.default_rng(1)), runtime.get_isa()
    runtime.set_isa("scalar")
    cd.set_num_threads(1)
    results = ours(name, arrays, 2)
    runtime.set_isa(isa)
    return arrays, results


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_layout_thread_count_or_device_changes_a_bit(name, device, seeds):
    for seed in seeds(3):
        rng = np.random.default_rng([seed, len(name)])
        arrays, expected = baseline(name, DTYPES[seed % 3 == 2])
        cd.set_num_threads([2, 7, 3][seed % 3])
        layouts = [pick(rng, LAYOUTS[:-1]) if seed else "channels_last" for _ in arrays]
        found = ours(name, [laid_out(*pair, rng) for pair in zip(arrays, layouts, strict=True)], 2, device)
        for order, levels in enumerate(zip(found, expected, strict=True)):
            for pair in zip(*levels, strict=True):
                assert_same_bits(*pair, f"order {order}, {layouts}")


@pytest.mark.parametrize("name", [name for name, operation in OPERATIONS.items() if operation.per_sample])
def test_sample_keeps_its_bits_in_any_batch(name, device):
    (arrays, (outputs, *gradients)), batched = baseline(name, np.float32), OPERATIONS[name].batched
    alone = ours(name, [array[1:2] if cut else array for array, cut in zip(arrays, batched, strict=True)], 1, device)
    for found, expected in zip(alone[0], outputs, strict=True):
        assert_same_bits(found, expected[1:2])
    for found, expected, cut in zip(alone[1], gradients[0], batched, strict=True) if gradients else ():
        if cut:
            assert_same_bits(found, expected[1:2], "the gradient")


@pytest.mark.parametrize("name", [name for name, operation in OPERATIONS.items() if operation.per_sample])
def test_empty_batch_gives_empty_results(name):
    operation = OPERATIONS[name]
    arrays = operation.arrays((0, *SMALL[1:]), np.float32, np.random.default_rng(0))
    outputs, *gradients = ours(name, arrays, 2)
    assert {len(output) for output in outputs} == {0}
    assert not any(value.any() for level in gradients for value in level)
