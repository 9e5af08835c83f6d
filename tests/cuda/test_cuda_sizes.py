"""More than 2^31 elements, and offsets past 2^32 bytes.

A GPU runs every block. The stand-in would take minutes, so it runs the last ones, which make the checked sample.
"""

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
import reference
from cases import Layer, assert_same_bits
from convdrop._backend.cuda import plan
from convdrop._backend.cuda.launch import Budget
from devices import Foreign, is_stand_in, on, queue_of

SAMPLE = 2**13
BATCH = 2**31 // SAMPLE + 3
MOST_BLOCKS, LAST_BLOCKS = 20_000, 600


@pytest.fixture
def large_cuda(cuda, monkeypatch):
    """The device, if it has the memory."""
    cd.cuda.empty_cache()
    with queue_of(cuda).context:
        free, _ = queue_of(cuda).context.pycuda.mem_get_info()
    if free < 11 << 30:
        pytest.skip("needs 11 GiB of free device memory")
    if is_stand_in():
        monkeypatch.setattr(
            plan, "grid_starts", lambda blocks, limit: [blocks - LAST_BLOCKS if blocks > MOST_BLOCKS else 0]
        )
    yield cuda
    cd.cuda.empty_cache()


def repeated(device, sample):
    """A batch of copies that takes the memory of one."""
    return on(device, sample).expand(BATCH, *sample.shape[1:])


@pytest.mark.parametrize(
    ("kernel", "layer"),
    [
        ("64x64", Layer.of(1, 8, 8, (32, 32), 3, padding=1)),
        ("direct", Layer.of(1, 8, 8, (32, 32), 3, padding=1)),
        ("depthwise", Layer.of(1, 1, 1, (32, 32), 3, padding=1, groups=8)),
    ],
)
def test_convolution(large_cuda, kernel, layer):
    queue_of(large_cuda).budget = Budget(kernel=kernel)
    x, w, g = layer.operands(np.random.default_rng(0), np.float32)
    assert x.size == g.size == SAMPLE
    assert_same_bits(
        layer.forward(repeated(large_cuda, x), on(large_cuda, w))[-1:], reference.conv_forward(layer, x, w)
    )
    assert_same_bits(
        layer.transposed(repeated(large_cuda, g), on(large_cuda, w))[-1:], reference.conv_input_grad(layer, g, w)
    )


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_dropout_and_arithmetic(large_cuda, order):
    x = np.random.default_rng(0).standard_normal((1, 64, SAMPLE // 64), np.float32).transpose(order)
    expected = reference.dropout(x, 0.3, 7, sample_offset=BATCH - 1)
    assert_same_bits(F.dropout(repeated(large_cuda, x), 0.3, generator=cd.Generator(7))[-1:], expected)
    assert_same_bits((repeated(large_cuda, x) * 3)[-1:], x * np.float32(3))


@pytest.mark.parametrize(("kernel", "taps"), [("32x32", 5), ("direct", 17), ("depthwise", 17)])
def test_weight_gradient(large_cuda, kernel, taps):
    """Only the last sample has a gradient. Skipped blocks leave zeros, as the stand-in's large allocations start."""
    queue_of(large_cuda).budget = Budget(scratch=1 << 30, kernel=kernel)
    layer = Layer.of(1, 1, 1, (SAMPLE,), taps, padding=taps // 2)
    x, _, g = layer.operands(np.random.default_rng(0), np.float32)
    gradients = cd.zeros(BATCH, 1, SAMPLE, device=large_cuda)
    gradients[-1:] = on(large_cuda, g)
    assert_same_bits(layer.weight_grad(repeated(large_cuda, x), gradients), reference.conv_weight_grad(layer, x, g))


def test_sum(large_cuda):
    factors = cd.from_numpy(np.arange(BATCH, dtype=np.float32)).to(large_cuda)
    assert factors[:, None, None].expand(BATCH, 2, SAMPLE // 2).sum(2)[-1].tolist() == [(BATCH - 1) * SAMPLE / 2] * 2


@pytest.mark.parametrize("kernel", ["32x32", "direct", "depthwise"])
def test_operands_whose_channels_lie_far_apart(large_cuda, kernel):
    queue_of(large_cuda).budget = Budget(kernel=kernel)
    layer, far = Layer.of(1, 2, 8, (6, 40), 3, padding=1), 2**31 + 4
    x, w, g = layer.operands(np.random.default_rng(0), np.float32)
    memory = cd.empty(far + 240, device=large_cuda)
    spread = cd.as_tensor(Foreign(memory, memory._array.address, x.shape, x.dtype, (0, 4 * far, 160, 4)))
    spread.copy_(on(large_cuda, x))
    assert_same_bits(layer.forward(spread, on(large_cuda, w)), reference.conv_forward(layer, x, w))
    assert_same_bits(layer.weight_grad(spread, on(large_cuda, g)), reference.conv_weight_grad(layer, x, g))
    assert_same_bits(spread.sum((0, 1, 2, 3)), reference.sum_axes(x, (0, 1, 2, 3)).reshape(()))
