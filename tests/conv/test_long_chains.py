"""A reduction of over 65,536 terms is not one chain in float32. A shorter one still is."""

import numpy as np
import pytest
import torch
import torch.nn.functional as TF

import convdrop as cd
import convdrop.nn.functional as F
import convdrop.torch as bridge
import reference
from cases import DTYPES, LAYOUTS, Layer, assert_same_bits, extreme_layer, laid_out, pick, random_layer
from convdrop._core.windows import adaptive, sliding
from convdrop._ops import conv, long_chains, pool
from convdrop._program.calls import TRACED_AT
from devices import on, tensor_on, to_numpy
from kernel_cases import SPECIAL, depthwise_3x3_layer, geometry_of

LONGEST = 65536
KERNEL_CASES = {
    **SPECIAL,
    "3x3, planar": (depthwise_3x3_layer, "default"),
    "3x3, channels last": (depthwise_3x3_layer, "channels_last"),
    "any": (random_layer, "default"),
}
TENTH = float(np.float32(0.1))


def tenths(m, *shape):
    """One chain of 300,000 of them is 0.3% off."""
    return m.full(shape, 0.1)


def test_a_dot_product_does_not_stall():
    ones = cd.ones(1).expand(30_000_000)
    assert (ones @ ones).item() == 3e7
    x = np.random.default_rng(0).standard_normal(10_000_000, np.float32)
    assert (cd.from_numpy(x) @ cd.from_numpy(x)).item() == pytest.approx(np.square(x, dtype=float).sum(), rel=1e-6)


def gradient(m, function, x):
    y = function(x.requires_grad_())
    return m.autograd.grad(y, x, m.full_like(y, 0.1))[0]


N = 300_000
# Each gives sums of N tenths.
SUMS = {
    "matmul": lambda m, f: tenths(m, 2, N) @ m.ones(N, 3),
    "bmm": lambda m, f: m.bmm(tenths(m, 2, 2, N), m.ones(2, N, 2)),
    "addmm": lambda m, f: m.addmm(m.zeros(1), tenths(m, 1, N), m.ones(N, 1)),
    "linear": lambda m, f: f.linear(tenths(m, 2, N), m.ones(3, N), m.zeros(3)),
    "linear's input gradient": lambda m, f: gradient(m, lambda x: f.linear(x, m.ones(N, 2)), m.ones(3, 2)),
    "matmul's gradient": lambda m, f: gradient(m, lambda x: x @ m.ones(2, 2, N), m.ones(2, 1, 2)),
    "many taps": lambda m, f: f.conv1d(tenths(m, 1, 1, N + 2), m.ones(2, 1, N)),
    "many channels": lambda m, f: f.conv2d(tenths(m, 1, N // 4, 3, 2), m.ones(1, N // 4, 2, 2)),
    "transposed": lambda m, f: f.conv_transpose1d(tenths(m, 1, N, 2), m.ones(N, 1, 2), stride=2),
    "avg_pool1d": lambda m, f: f.avg_pool1d(tenths(m, 1, 3, N + 1), N, 1) * N,
    "avg_pool2d": lambda m, f: f.avg_pool2d(tenths(m, 1, 600, 500), (600, 500), divisor_override=1),
    "adaptive_avg_pool2d": lambda m, f: f.adaptive_avg_pool2d(tenths(m, 1, 600, 1000), (1, 2)) * N,
    "adaptive pooling's gradient": lambda m, f: gradient(m, lambda x: f.adaptive_avg_pool1d(x, N), m.ones(1, 1)),
}
NATIVE_SUMS = {
    "index gradient": lambda m, f: gradient(m, lambda x: x[m.zeros(N, dtype=m.int64)], m.ones(1, 2)),
    "gather's gradient": lambda m, f: gradient(m, lambda x: x.gather(1, m.zeros(2, N, dtype=m.int64)), m.ones(2, 1)),
}


@pytest.mark.parametrize("name", [*SUMS, *NATIVE_SUMS])
def test_a_long_sum_is_accurate(name):
    # The last call runs as a cached Program.
    for _ in range(TRACED_AT + 1):
        np.testing.assert_allclose(to_numpy((SUMS | NATIVE_SUMS)[name](cd, F)), N * TENTH, rtol=1e-5)
        if name in SUMS:
            with bridge.enabled():
                np.testing.assert_allclose(SUMS[name](torch, TF).numpy(), N * TENTH, rtol=1e-5)


def test_attention_over_many_keys_is_accurate():
    with bridge.enabled():
        found = TF.scaled_dot_product_attention(torch.ones(1, 2, 1), torch.ones(1, N, 1), torch.ones(1, N, 2))
    np.testing.assert_allclose(found.numpy(), 1, rtol=1e-5)


LAYERS = {
    "the longest chain": Layer.of(2, LONGEST, 2, (1,), 1),
    "one more": Layer.of(2, LONGEST + 1, 2, (1,), 1),
    "padded groups": Layer.of(2, 7300, 2, (3, 4), 3, (1, 2), 1, groups=2),
    "many taps": Layer.of(1, 2, 1, (66_010,), 33_000, 7, 4, 2),
    "the longest transposed chain": Layer.of(1, 2, LONGEST // 2, (5,), 4, 2, 1),
    "phases on both sides of it": Layer.of(2, 2, 33_000, (6,), 3, 2, 1),
    "phases without taps": Layer.of(1, 1, LONGEST + 3, (7,), 2, 3, 0, groups=2),
    "dilated phases": Layer.of(1, 2, 11_000, (7, 6), (3, 4), (2, 2), (3, 1), (2, 1)),
    "a phase that reads only padding": Layer.of(1, 1, LONGEST + 1, (1,), 2, 2, 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_long_convolutions_match_the_reference(name, device):
    layer, rng = LAYERS[name], np.random.default_rng([len(name), len(device)])
    is_forward = layer.outs < 10
    x, w, g = layer.operands(rng, DTYPES[len(name) % 2])
    source, bias = x if is_forward else g, rng.standard_normal((g if is_forward else x).shape[1]).astype(x.dtype)
    expected = (reference.conv_forward if is_forward else reference.conv_input_grad)(layer, source, w, bias)
    for threads in (1, 3) if device == "cpu" else (1,):
        cd.set_num_threads(threads)
        operands = [on(device, laid_out(each, pick(rng, LAYOUTS[:-1]), rng)) for each in (source, w, bias)]
        assert_same_bits((layer.forward if is_forward else layer.transposed)(*operands), expected)


def test_same_padding_of_an_even_kernel_equals_explicit_zeros_in_a_long_convolution(device):
    """On the CPU this is a 3x3 depthwise weight gradient, with one zero before each row and two after it."""
    rng, channels = np.random.default_rng(0), LONGEST // 16 + 1
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((1, 16 * channels, 3, 3), (16, channels, 4, 4)))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 2), (1, 2)])
    expected = reference.conv_forward(Layer.of(1, channels, 1, (6, 6), 4, groups=16), padded, w)
    assert_same_bits(F.conv2d(on(device, x), on(device, w), padding="same", groups=16), expected)


@pytest.mark.parametrize("kind", KERNEL_CASES)
def test_a_weight_gradient_takes_any_number_of_zeros_after_an_axis(kind, device, seeds):
    """Only long convolutions ask for that, and they are too large to reach each kernel in a quick test."""
    make_layer, layout = KERNEL_CASES[kind]
    for seed in seeds(40):
        rng = np.random.default_rng([seed, 1100])
        layer = make_layer(rng)
        x, _, g = layer.operands(rng, pick(rng, DTYPES))
        size = tuple(
            max(1, length - pick(rng, [0, 1, 1, 2, 5])) if taps > 1 or before else length
            for length, taps, before in zip(layer.size, layer.kernel, layer.padding, strict=True)
        )
        x = x[:, :, *map(slice, size)]
        padded = np.pad(x, [(0, whole - kept) for whole, kept in zip(layer.input_shape, x.shape, strict=True)])
        operands = (tensor_on(device, laid_out(each.copy(), layout, rng)) for each in (x, g))
        found = conv.conv_weight_grad(*operands, geometry_of(layer)._replace(input_size=size))
        assert_same_bits(to_numpy(found), reference.conv_weight_grad(layer, padded, g), f"seed {seed}")


def test_a_row_keeps_its_bits_in_any_batch_of_a_long_product():
    rng = np.random.default_rng(0)
    a, b = (cd.from_numpy(rng.standard_normal(shape, np.float32)) for shape in ((19, 70_001), (70_001, 5)))
    assert_same_bits((a @ b)[7:8, 2:3], a[7:8] @ b[:, 2:3])


def test_only_a_crowded_target_is_added_in_float64(device):
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.repeat([3, 1, 0], [LONGEST + 1, LONGEST, 5]))
    values, x = rng.random(len(indices), np.float32), cd.zeros(5, device=device, requires_grad=True)
    (found,) = cd.autograd.grad(x[tensor_on(device, indices)], x, tensor_on(device, values))
    expected = np.zeros(5, np.float32)
    for target, dtype in ((3, np.float64), (1, np.float32), (0, np.float32)):
        expected[target] = np.cumsum(values[indices == target], dtype=dtype)[-1]
    assert_same_bits(found, expected)


@pytest.mark.parametrize(("length", "dtype"), [(LONGEST, np.float32), (LONGEST + 1, np.float64)])
def test_only_a_long_window_is_added_in_float64(length, dtype, device):
    x = np.random.default_rng(0).random((1, 1, length), np.float32)
    found = F.avg_pool2d(tensor_on(device, x), (1, length), divisor_override=1)
    assert_same_bits(found, np.cumsum(x, 2, dtype)[..., -1:].astype(np.float32))


def test_a_maximum_of_many_windows_gets_all_their_gradients():
    """One chain of 2**24 and then ones would drop every one. Here the marks are those of such windows."""
    count = LONGEST + 2
    windows = adaptive("test", (1,), (count,))
    x = cd.ones(1, 1, 1, requires_grad=True)
    cotangent = cd.cat([cd.full((1, 1, 1), 2.0**24), cd.ones(1, 1, count - 1)], 2)
    assert cd.autograd.grad(pool.window_max(x, windows, False)[0], x, cotangent)[0].item() == 2**24 + count - 2


def test_the_longest_window_is_known_without_listing_them():
    for size in range(1, 14):
        every = [adaptive("test", (size,), (outputs,)) for outputs in range(1, 14)]
        every += [
            sliding("test", (size + 6,), (taps,), (step,), (0,), (1,), False) for taps in (2, 3) for step in (1, 2)
        ]
        for windows in (*every, *[each.adjoint for each in every]):
            ((scale, begin, end, divisor, _),), (length,) = windows.reads, windows.input_size
            starts = np.arange(windows.output_size[0]) * scale
            spans = np.minimum((starts + end) // divisor, length) - np.maximum((starts + begin) // divisor, 0)
            assert windows.longest == spans.max(), windows


@pytest.mark.parametrize("longest", [0, 12])
def test_any_geometry_can_be_cut_into_chunks(longest, device, seeds, monkeypatch):
    """Small whole numbers add up exactly in any order, so short layers can stand in for long ones."""
    monkeypatch.setattr(long_chains, "LONGEST_CHAIN", longest)
    for seed in seeds(40 if device == "cpu" else 8):
        rng = np.random.default_rng([seed, longest])
        layer = (random_layer if seed % 3 else extreme_layer)(rng, 20_000)
        x, w, g = (np.round(each * 3) for each in layer.operands(rng, pick(rng, DTYPES)))
        bias = np.arange(x.shape[1], dtype=x.dtype)
        ours = [on(device, laid_out(each, pick(rng, LAYOUTS[:-1]), rng)) for each in (x, w, g, bias)]
        assert_same_bits(layer.forward(*ours[:2]), reference.conv_forward(layer, x, w), layer)
        assert_same_bits(
            layer.transposed(ours[2], ours[1], ours[3]), reference.conv_input_grad(layer, g, w, bias), layer
        )
