"""What a convolution's bits may not depend on, and its answers at the edges."""

from dataclasses import replace

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
from cases import DTYPES, LAYOUTS, Layer, assert_same_bits, laid_out, pick, random_layer
from convdrop._backend.cpu import planner
from convdrop._core import layout
from devices import on, to_numpy
from kernel_cases import geometry_of


def test_sample_keeps_its_bits_in_any_batch(device, threads, seeds):
    for seed in seeds(25):
        rng = np.random.default_rng([seed, threads])
        layer = replace(random_layer(rng, 1_000_000), batch=pick(rng, [2, 5, 9]))
        x, w, g = layer.operands(rng, pick(rng, DTYPES))
        x[-1], g[-1] = np.nan, np.inf
        sample = int(rng.integers(layer.batch - 1))
        alone = [on(device, laid_out(array[sample : sample + 1], pick(rng, LAYOUTS[:-1]), rng)) for array in (x, g)]
        x, w, g = (on(device, array) for array in (x, w, g))
        y, dx = layer.forward(x, w), layer.input_grad(g, w)
        assert_same_bits(layer.forward(alone[0], w)[0], y[sample], layer)
        assert_same_bits(layer.input_grad(alone[1], w)[0], dx[sample], layer)
        assert_same_bits(layer.forward(x[sample], w), y[sample], layer)
        assert_same_bits(layer.transposed(g[sample], w), dx[sample], layer)


def test_crop_keeps_the_bits_of_the_outputs_that_it_holds(device):
    x, w, _ = (on(device, a) for a in Layer.of(2, 20, 24, (40, 50), 3).operands(np.random.default_rng(0), np.float32))
    whole = F.conv2d(x, w, stride=2, padding=2, dilation=2)
    assert_same_bits(F.conv2d(x[..., 8:21, 10:37], w, stride=2, dilation=2), whole[..., 5:10, 6:18])


@pytest.mark.parametrize("batch", [1, 2])
def test_padding_equals_explicit_zeros_even_with_an_infinite_weight(device, batch):
    x, w = np.ones((batch, 64, 5, 5), np.float32), np.ones((64, 64, 3, 3), np.float32)
    w[0, 0, 0, 0] = np.inf
    y = to_numpy(F.conv2d(on(device, x), on(device, w), padding=1))
    assert_same_bits(y, F.conv2d(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), w))
    assert np.isnan(y[:, 0, 0]).all()
    assert np.isposinf(y[:, 0, 1:, 1:]).all()


def test_infinite_input_with_positive_weights_gives_infinity(device):
    x, w = np.full((1, 160, 6, 6), np.inf, np.float32), np.full((5, 160, 3, 3), 0.5, np.float32)
    assert np.isposinf(to_numpy(F.conv2d(on(device, x), on(device, w), padding=1))).all()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0), (1, 0, 3, 2)])
def test_output_follows_the_inputs_layout(order):
    x = np.ones([(2, 4, 9, 10)[axis] for axis in order], np.float32).transpose(np.argsort(order))
    w = np.ones((4, 4, 3, 3), np.float32)
    for y in (F.conv2d(x, w), F.conv_transpose2d(x, w), F.conv2d(x[:, :, ::2, ::-1], w)):
        assert y.transpose(order).flags.c_contiguous


def test_numpy_operands_give_numpy_and_any_tensor_gives_a_tensor():
    x, w = np.ones((1, 2, 5), np.float32), np.ones((3, 2, 2), np.float32)
    assert type(F.conv1d(x, w)) is np.ndarray
    assert F.conv1d(x, cd.from_numpy(w).requires_grad_()).requires_grad


def test_weight_changed_through_numpy_is_seen_by_the_next_call():
    x, w = np.ones((1, 32, 6, 6), np.float32), np.ones((32, 32, 3, 3), np.float32)
    assert F.conv2d(x, w).max() == 288
    w *= 2
    assert F.conv2d(x, w).max() == 576


def test_empty_batch_has_an_empty_output_and_a_zero_weight_gradient(device):
    w, bias = cd.ones(4, 2, 3, 3, requires_grad=True, device=device), cd.ones(4, requires_grad=True, device=device)
    y = F.conv2d(cd.zeros(0, 2, 5, 5, device=device), w, bias)
    y.sum().backward()
    assert y.shape == (0, 4, 3, 3)
    assert_same_bits(w.grad, np.zeros(w.shape, np.float32))
    assert_same_bits(bias.grad, np.zeros(4, np.float32))


def test_no_input_channels_gives_the_bias(device):
    bias = np.arange(4, dtype=np.float32)
    y = F.conv2d(cd.zeros(2, 0, 6, 6, device=device), cd.zeros(4, 0, 3, 3, device=device), on(device, bias))
    assert_same_bits(y, np.broadcast_to(bias[:, None, None], (2, 4, 4, 4)))


def test_offsets_past_four_gigabytes(tmp_path):
    layer, far = Layer.of(2, 3, 8, (6, 40), 3, padding=1), 2**33
    x, w, g = layer.operands(np.random.default_rng(0), np.float32)
    sparse = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2, 3, far // 4))
    spread = sparse[:, :, :240].reshape(x.shape)
    spread[...] = x
    assert spread.strides[1] == far
    assert_same_bits(layer.forward(spread, w), layer.forward(x, w))
    assert_same_bits(layer.weight_grad(spread, g), layer.weight_grad(x, g))


@pytest.mark.parametrize("order", [range, lambda rank: (0, *range(2, rank), 1)], ids=["default", "channels_last"])
def test_large_weights_do_not_put_a_large_batch_in_one_box(isa, order):
    for layer in Layer.of(20_000, 512, 512, (7, 7), 3, padding=1), Layer.of(1, 1, 64, (700_000,), 50_000):
        assert scratch(layer, "forward", order, 2) <= 2 * 16e6 + 2 * 4 * np.prod(layer.weight_shape)


def scratch(layer, primitive, order, threads):
    """The most that any maker's processor takes."""
    geometry = geometry_of(layer)
    strides = [
        layout.dense_strides(s, order(len(s))) for s in (layer.input_shape, layer.weight_shape, layer.output_shape)
    ]
    machines = [planner.running_machine(tuning, threads) for tuning in planner.FAMILIES.values()]
    return max(planner.plan_convolution(primitive, geometry, strides, 4, each).scratch_bytes for each in machines)


@pytest.mark.parametrize("order", [range, lambda rank: (0, *range(2, rank), 1)], ids=["default", "channels_last"])
@pytest.mark.parametrize("primitive", ["forward", "input_grad", "weight_grad"])
def test_scratch_is_bounded_at_any_batch_and_area(isa, threads, primitive, order, seeds):
    for seed in seeds(40):
        rng = np.random.default_rng(seed)
        layer, wider = random_layer(rng), pick(rng, [1, 1, 8, 30])
        layer = replace(layer, channels=layer.channels * wider, outs=layer.outs * wider)
        limit = threads * 16e6 + 2 * 4 * np.prod(layer.weight_shape)
        for batch, side in ((1, 1), (10, 1), (1, 10), (1000, 1), (100, 100)):
            grown = replace(layer, batch=layer.batch * batch, size=tuple(size * side for size in layer.size))
            assert scratch(grown, primitive, order, threads) <= limit, grown
