"""Faults that were reported against other libraries. Each test covers the kind that its report stands for."""

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
from cases import DTYPES, Layer, assert_same_bits
from convdrop import nn
from devices import tensor_on, to_numpy

ranks = pytest.mark.parametrize("rank", [1, 2, 3])
DROPOUTS = {"dropout": 2, "dropout1d": 3, "dropout2d": 4, "dropout3d": 5}


def operands(layer, device, dtype=np.float32):
    return [tensor_on(device, array) for array in layer.operands(np.random.default_rng(0), dtype)]


def same(found, expected):
    assert_same_bits(to_numpy(found), to_numpy(expected))


@ranks
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_empty_batch_has_zero_gradients(kind, rank, device):
    """pytorch#19599"""
    layer = getattr(nn, f"{kind}{rank}d")(2, 4, 3, device=device)
    y = layer(cd.zeros(0, 2, *[5] * rank, device=device))
    y.sum().backward()
    assert y.shape == (0, 4, *[3 if kind == "Conv" else 7] * rank)
    for parameter in layer.parameters():
        same(parameter.grad, cd.zeros(parameter.shape))


@ranks
def test_no_input_channels_gives_the_bias(rank, device):
    """pytorch#101356"""
    layer, bias = Layer.of(2, 0, 4, (6,) * rank, 3), cd.arange(4.0, device=device)
    x, w, _ = operands(layer, device)
    same(layer.forward(x, w, bias), bias.view(4, *[1] * rank).expand(2, 4, *[4] * rank))
    same(F.linear(x.flatten(1), w.flatten(1), bias), bias.expand(2, 4))


@ranks
def test_a_reversed_view_gives_the_bits_of_a_dense_copy(rank, device):
    """cupy#10303"""
    layer = Layer.of(2, 3, 4, (7,) * rank, 3, padding=1)
    for axis in range(rank + 2):
        views = [each[(slice(None),) * axis + (slice(None, None, -1),)] for each in operands(layer, device)]
        copies = [each.contiguous() for each in views]
        for function, (a, b) in ((layer.forward, (0, 1)), (layer.transposed, (2, 1)), (layer.weight_grad, (0, 2))):
            same(function(views[a], views[b]), function(copies[a], copies[b]))


@ranks
@pytest.mark.parametrize("padding", [4, 6, 13])
def test_circular_padding_wraps_as_often_as_it_needs_to(rank, padding, device):
    """pytorch#57911"""
    layer = getattr(nn, f"Conv{rank}d")(
        1, 1, 3, padding=padding, dilation=padding, padding_mode="circular", device=device
    )
    x = cd.randn(1, 1, *[4] * rank, device=device)
    wrapped = cd.tensor(np.pad(to_numpy(x), [(0, 0)] * 2 + [(padding, padding)] * rank, "wrap"), device=device)
    assert layer(x).shape == x.shape
    same(layer(x), getattr(F, f"conv{rank}d")(wrapped, layer.weight, layer.bias, dilation=padding))


@ranks
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(4, 2, 1), (3, 3, 0), (2, 3, 2)])
def test_transposed_convolution_is_the_exact_adjoint(rank, kernel, stride, padding, device):
    """jax#32267. Whole numbers make both inner products exact."""
    layer = Layer.of(2, 2, 3, (8,) * rank, kernel, stride, padding)
    x, w, g = ((each * 4).round() for each in operands(layer, device, np.float64))
    assert (layer.forward(x, w) * g).sum().item() == (x * layer.transposed(g, w)).sum().item() != 0


@pytest.mark.parametrize("rank", [1, 2])
def test_second_derivative_with_stride_and_groups(rank, device):
    """pytorch/xla#2333"""
    layer = Layer.of(1, 1, 2, (4,) * rank, 2, 2, 1, groups=2)
    x, w, _ = (each.requires_grad_() for each in operands(layer, device, np.float64))
    assert cd.autograd.gradgradcheck(layer.forward, (x, w))


@pytest.mark.slow
def test_positions_times_reduction_past_2_to_the_32():
    """mlx#3138"""
    x, w = cd.randn(1, 256, 10, 256, 256), cd.randn(1, 256, 3, 3, 3)
    y = F.conv3d(x, w, padding=1)
    assert y.numel() * w.numel() > 2**32
    for d, h, v in ((0, 0, 0), (7, 248, 248), (4, 100, 3), (7, 0, 248)):
        same(F.conv3d(x[..., d : d + 3, h : h + 8, v : v + 8], w), y[..., d + 1 : d + 2, h + 1 : h + 7, v + 1 : v + 7])


@pytest.mark.parametrize("sizes", [(1, 1, 1, 66_000), (66_000, 1, 1, 1), (1, 66_000, 1, 1), (1, 1, 66_000, 1)])
def test_over_65535_positions_samples_or_channels(sizes, cuda):
    """mlx#3893"""
    layer = Layer.of(*sizes[:3], sizes[3:], 1)
    results = []
    for device in (cuda, "cpu"):
        x, w, g = operands(layer, device)
        results.append(
            [layer.forward(x, w), layer.transposed(g, w), layer.weight_grad(x, g), F.max_pool1d(g, 1), g.sum((0, 2))]
        )
    for pair in zip(*results, strict=True):
        same(*pair)


@ranks
@pytest.mark.parametrize(("batch", "channels", "groups"), [(1, 1, 1), (2, 1, 1), (2, 40, 1), (3, 1, 16)])
def test_an_infinite_weight_on_a_padded_tap_gives_nan_at_every_shape(rank, batch, channels, groups, device):
    """burn#5385"""
    layer = Layer.of(batch, channels, channels, (4,) * rank, 3, padding=1, groups=groups)
    w = cd.ones(layer.weight_shape, device=device)
    w.view(-1)[0] = np.inf
    y = to_numpy(layer.forward(cd.ones(layer.input_shape, device=device), w))
    assert np.array_equal(np.isnan(y[:, 0]), [np.indices(layer.size).min(0) == 0] * batch)
    assert np.isfinite(y[:, 1:]).all()


@ranks
@pytest.mark.parametrize("channels", [1, 7, 160])
def test_infinite_input_and_positive_weights_give_infinity(rank, channels, device):
    """tensorflow#60315"""
    layer = Layer.of(1, channels, channels % 9, (4,) * rank, 3, padding=1)
    x, w, g = operands(layer, device)
    assert (layer.forward(x.fill_(np.inf), w.abs()) == np.inf).all()
    assert (layer.transposed(g.fill_(np.inf), w.abs()) == np.inf).all()


@ranks
def test_a_sample_has_the_same_bits_alone_and_in_a_batch(rank, device):
    """pytorch#134908. test_operations.py does this for every other operation."""
    model = nn.Sequential(getattr(nn, f"Conv{rank}d")(9, 17, 3), nn.Flatten(), nn.Linear(17 * 3**rank, 5)).to(device)
    assert cd.diagnostics.check_same_bits(model, cd.randn(5, 9, *[5] * rank, device=device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_subnormal_weights_are_kept(dtype, device):
    """pytorch#23862. test_runtime.py does this under a caller's flush-to-zero, and has the fork of yirgacheffe#43."""
    tiny = float(np.finfo(dtype).smallest_subnormal) * 7136
    x, w = cd.ones(1, 20, 5, 5, dtype=dtype, device=device), cd.full((3, 20, 3, 3), tiny, dtype=dtype, device=device)
    assert (F.conv2d(x, w) == 180 * tiny).all()
    assert (F.avg_pool2d(F.relu(w), 3).sum() == 60 * tiny).all()


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("inplace", [False, True])
def test_dropped_infinity_is_zero(name, inplace, device):
    """pytorch#59421"""
    x = cd.full((4, 9, 2, 2, 2)[: DROPOUTS[name]], np.inf, device=device)
    assert set(getattr(F, name)(x, inplace=inplace, generator=cd.Generator(0)).flatten().tolist()) == {0, np.inf}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropping_everything(name, device):
    """flax#2510"""
    layer, x = getattr(nn, name.capitalize())(1.0), cd.randn([3] * DROPOUTS[name], device=device, requires_grad=True)
    layer(x).sum().backward()
    same(layer(x), cd.zeros(x.shape))
    same(x.grad, cd.zeros(x.shape))
    same(layer.eval()(x), x)


@pytest.mark.parametrize("drop", [F.dropout2d, nn.Dropout2d(), nn.Dropout2d().eval()])
def test_dropout2d_of_three_axes_is_ambiguous(drop, device):
    """pytorch#69801"""
    with pytest.raises(ValueError, match=r"ambiguous.*dropout1d.*unsqueeze\(0\)"):
        drop(cd.ones(2, 3, 4, device=device))


@pytest.mark.parametrize("shape", [(2, 5), (1, 5), (5, 1), (1,), ()])
def test_a_gradient_that_only_broadcasts_is_refused(shape, device):
    """pytorch#65244"""

    class Scale(cd.autograd.Function):
        forward = staticmethod(lambda ctx, gain: gain * 2)
        backward = staticmethod(lambda ctx, grad: cd.ones(shape, device=device))

    with pytest.raises(RuntimeError, match=r"Scale: .* \(gain\) has shape .* has shape \(5,\)") as caught:
        Scale.apply(cd.ones(5, device=device, requires_grad=True)).sum().backward()
    assert f"has shape {shape}," in str(caught.value)


WRITES = [
    nn.Dropout(0.5, True),
    nn.Dropout1d(0.5, True),
    nn.ReLU(True),
    nn.ELU(1, True),
    cd.Tensor.exp_,
    cd.Tensor.normal_,
]


@pytest.mark.parametrize("write", [*WRITES, lambda x: x.__setitem__([0], 2)])
@pytest.mark.parametrize("strides", [(4, 4), (0, 4), (8, 4)])
def test_writing_to_overlapping_elements_is_refused(write, strides, device):
    x = tensor_on(device, np.lib.stride_tricks.as_strided(np.full(20, -1, np.float32), (4, 3), strides))
    with pytest.raises(ValueError, match="overlap in memory"):
        write(x)
    assert (x == -1).all()


@pytest.mark.parametrize("name", DROPOUTS)
@pytest.mark.parametrize("p", [np.nan, -0.1, 1.1, np.inf])
def test_a_dropout_layer_checks_its_probability(name, p):
    with pytest.raises(ValueError, match=f"{name.capitalize()}: p={p} is not a probability"):
        getattr(nn, name.capitalize())(p)
