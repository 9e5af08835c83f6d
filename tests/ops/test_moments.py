"""Means stay within their elements' range, and squares are rescaled where they would overflow or underflow."""

import numpy as np
import pytest
import torch
import torch.nn.functional as TF

import convdrop as cd
import convdrop.nn.functional as F
import convdrop.torch as bridge
import reference
from cases import DTYPES, LAYOUTS, assert_same_bits, laid_out, pick
from devices import tensor_on, to_numpy
from primitives import declined


def batch_norm(m, f, x):
    mean, variance = m.zeros_like(x[0, :, 0, 0].detach()), m.zeros_like(x[0, :, 0, 0].detach())
    return f.batch_norm(x, mean, variance, training=True, momentum=1.0), mean, variance


CENTERED = {
    "group_norm": lambda m, f, x: f.group_norm(x, 1),
    "batch_norm": lambda m, f, x: batch_norm(m, f, x)[0],
    "running variance": lambda m, f, x: batch_norm(m, f, x)[2],
    "running mean": lambda m, f, x: batch_norm(m, f, x)[1] - x[0, :, 0, 0],
    "mean": lambda m, f, x: x - x.mean(),
    "mean by channel": lambda m, f, x: x - x.mean((0, 2, 3), keepdim=True),
    "mean of channels": lambda m, f, x: x - x.mean(1, keepdim=True),
    "global pooling": lambda m, f, x: x - f.adaptive_avg_pool2d(x, 1),
    "var": lambda m, f, x: x.var((1, 2, 3)),
    "std": lambda m, f, x: x.std(),
}
ROUTED_CENTERED = {
    "layer_norm": lambda m, f, x: f.layer_norm(x, x.shape[1:]),
    "instance_norm": lambda m, f, x: f.instance_norm(x),
}


@pytest.mark.parametrize("name", [*CENTERED, *ROUTED_CENTERED])
def test_equal_elements_do_not_differ_from_their_mean(name):
    function = (CENTERED | ROUTED_CENTERED)[name]
    for dtype in DTYPES:
        for value in (12345.6, -0.1, 7.7e-20, 3.3e30, np.finfo(dtype).max):
            for shape in ((2, 1, 10, 10), (3, 7, 5, 3), (1, 3, 70, 71)):
                x = np.full(shape, value, dtype)
                with bridge.enabled():
                    assert not function(torch, TF, torch.from_numpy(x)).any(), (value, shape)
                assert name not in CENTERED or not function(cd, F, cd.from_numpy(x)).any(), (value, shape)


def nearly_equal_rows(rng, dtype):
    """Rows that are constant, or an ulp or two from it, among ordinary ones."""
    rows, length = pick(rng, [(70, 3), (37, 9), (21, 100), (5, 3000), (3, 9001), (2, 40_000)])
    x = np.repeat((rng.standard_normal((rows, 1)) * 1e4).astype(dtype), length, 1)
    for row in x:
        kind = rng.integers(4)
        if kind == 1:
            row[rng.integers(length)] += np.spacing(row[0]) * pick(rng, [-2, 1, 3])
        elif kind > 1:
            row += rng.standard_normal(length) * pick(rng, [1e-3, 1e3])
    return x


def test_only_a_mean_outside_the_range_moves(device, seeds):
    moved = 0
    for seed in seeds(24):
        rng = np.random.default_rng([seed, 2])
        x = nearly_equal_rows(rng, DTYPES[seed % 3 == 2])
        cd.set_num_threads(pick(rng, [1, 2, 3]))
        found = to_numpy(tensor_on(device, laid_out(x, pick(rng, LAYOUTS[:-1]), rng)).mean(1))
        assert_same_bits(tensor_on(device, x.T.copy()).mean(0), found)
        plain = reference.sum_axes(x, (1,)) / x.dtype.type(x.shape[1])
        inside = (x.min(1) <= plain) & (plain <= x.max(1))
        assert_same_bits(found[inside], plain[inside])
        exact = x[:, 0] + (x - x[:, :1]).mean(1, dtype=float)
        assert np.all(np.abs(found - exact)[~inside] <= np.spacing(np.abs(found))[~inside] * 0.51)
        moved += np.count_nonzero(~inside)
    assert moved > 20


def test_a_mean_survives_the_overflow_of_its_sum(device):
    inf, nan = np.inf, np.nan
    rows = [
        [3e38, 3e38, 1e38, 1e38],
        [3e38, -3e38, 3e38, -2e38],
        [inf, -3e38, 1, -3e38],
        [inf, -inf, 1, 1],
        [1, nan, 1, 1],
    ]
    found = to_numpy(cd.tensor(rows, device=device).mean(1))
    np.testing.assert_allclose(found, [2e38, 2.5e37, inf, nan, nan], rtol=1e-6)


def weight_norm(m, f, x):
    layer = m.nn.Conv2d(x.shape[1], x.shape[0], x.shape[2:])
    layer = m.nn.utils.parametrizations.weight_norm(layer).parametrizations.weight
    layer._parameters.update(original0=m.ones_like(x[:, :1, :1, :1].detach()), original1=x)
    return layer()


# Each function, and its degree: f(k * x) = k^degree * f(x).
HOMOGENEOUS = {
    "std": (lambda m, f, x: x.std(), 1),
    "std by channel": (lambda m, f, x: x.std((0, 2, 3), correction=0), 1),
    "std of channels": (lambda m, f, x: x.std(1), 1),
    "norm": (lambda m, f, x: x.norm(), 1),
    "norm of channels": (lambda m, f, x: x.norm(2, 1), 1),
    "group_norm": (lambda m, f, x: f.group_norm(x, 2, eps=0.0), 0),
    "batch_norm": (
        lambda m, f, x: m.batch_norm(x, *[None] * 4, True, 0, 0, False) if m is torch else without_eps(x),
        0,
    ),
    "weight_norm": (weight_norm, 0),
}
ROUTED_HOMOGENEOUS = {
    "vector_norm": (lambda m, f, x: m.linalg.vector_norm(x, dim=(1, 2)), 1),
    "normalize": (lambda m, f, x: f.normalize(x, eps=0), 0),
    "cosine_similarity": (lambda m, f, x: f.cosine_similarity(x, x.flip(0), eps=0), 0),
    "layer_norm": (lambda m, f, x: f.layer_norm(x, x.shape[2:], eps=0), 0),
    "rms_norm": (lambda m, f, x: f.rms_norm(x, x.shape[2:], eps=0), 0),
}


def without_eps(x):
    return F.batch_norm(x, None, None, training=True, eps=0)


def with_gradient(m, f, function, x, cotangent_scale=1.0):
    y = function(m, f, x.requires_grad_())
    cotangent = np.random.default_rng(1).standard_normal(tuple(y.shape)) * cotangent_scale
    cotangent = m.from_numpy(np.asarray(cotangent, x.detach().cpu().numpy().dtype)).to(x.device)
    return [each.detach().cpu().numpy() for each in (y, m.autograd.grad(y, x, cotangent)[0])]


def normal(dtype):
    return np.random.default_rng(0).standard_normal((3, 4, 6, 7)).astype(dtype)


POWERS = {np.float32: (-100, -83, -60, 50, 70, 100), np.float64: (-900, -530, 400, 520, 900)}


def assert_homogeneous(m, f, function, degree, to_tensor):
    """A power of two changes no rounding, so the results must scale exactly."""
    for dtype, powers in POWERS.items():
        y, gradient = with_gradient(m, f, function, to_tensor(normal(dtype)))
        for power in powers:
            found = with_gradient(m, f, function, to_tensor(np.ldexp(normal(dtype), power)))
            assert_same_bits(found[0], np.ldexp(y, power * degree), power)
            assert_same_bits(found[1], np.ldexp(gradient, power * (degree - 1)), f"the gradient at {power}")


@pytest.mark.parametrize("name", HOMOGENEOUS)
def test_results_and_gradients_scale_exactly(name, device):
    assert_homogeneous(cd, F, *HOMOGENEOUS[name], lambda x: tensor_on(device, x))


@pytest.mark.parametrize("name", [*HOMOGENEOUS, *ROUTED_HOMOGENEOUS])
def test_routed_results_and_gradients_scale_exactly(name):
    with bridge.enabled():
        assert_homogeneous(torch, TF, *(HOMOGENEOUS | ROUTED_HOMOGENEOUS)[name], torch.from_numpy)


def clipped(m, f, x):
    parameters = [m.zeros_like(each).requires_grad_() for each in x.detach()]
    for parameter, gradient in zip(parameters, x.detach(), strict=True):
        parameter.grad = gradient.clone()
    return m.nn.utils.clip_grad_norm_(parameters, 1.0) + x.sum() * 0


def spike(m, x):
    return x * (x.detach() == x.detach().max())


# Each function, and the sizes of input at which it is tried.
AGAINST_FLOAT64 = {
    "std": (lambda m, f, x: x.std(), (1e-36, 1e-25, 1e-21, 1e19, 5e37)),
    "std times itself": (lambda m, f, x: x.std() * x.std(), (1e19,)),
    "var": (lambda m, f, x: x.var((1, 2, 3)), (5e18,)),
    "3-norm": (lambda m, f, x: x.norm(3, (1, 2)), (1e-25, 1e-15, 1e13, 1e30)),
    "1.5-norm": (lambda m, f, x: x.norm(1.5, 1), (1e-30, 1e30)),
    "20-norm": (lambda m, f, x: x.norm(20), (1e-3, 100)),
    "mse_loss": (lambda m, f, x: f.mse_loss(x, x.detach() * 0), (5e18,)),
    "mse_loss of one huge error": (lambda m, f, x: f.mse_loss(spike(m, x), x.detach() * 0), (5e19,)),
    "group_norm": (lambda m, f, x: f.group_norm(x, 2, x.detach()[0, :, 0, 0].sign() * 3), (1e-25, 1e19, 1e36)),
    "batch_norm": (lambda m, f, x: batch_norm(m, f, x)[0], (1e-25, 5e18, 1e30)),
    "running variance": (lambda m, f, x: batch_norm(m, f, x)[2] + x.sum() * 0, (5e18,)),
    "clip_grad_norm_": (clipped, (1e-25, 1e19)),
}


@pytest.mark.parametrize("name", AGAINST_FLOAT64)
def test_float32_agrees_with_pytorch_in_float64(name):
    function, sizes = AGAINST_FLOAT64[name]
    for size in sizes:
        x = normal(np.float32) * np.float32(size)
        expected = with_gradient(torch, TF, function, torch.from_numpy(x).double())
        results = [with_gradient(cd, F, function, cd.from_numpy(x))]
        if name != "clip_grad_norm_":
            with bridge.enabled():
                results.append(with_gradient(torch, TF, function, torch.from_numpy(x)))
        for found in results:
            for value, wanted in zip(found, expected, strict=True):
                np.testing.assert_allclose(value, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max(), err_msg=str(size))


@pytest.mark.parametrize("name", ["std", "norm of channels", "group_norm", "batch_norm"])
def test_second_derivatives_of_rescaled_rows_are_right(name):
    function, degree = HOMOGENEOUS[name]

    def second(power):
        x = cd.from_numpy(np.ldexp(normal(np.float64), power)).requires_grad_()
        y = function(cd, F, x)
        weights = cd.randn(*y.shape, dtype=y.dtype, generator=cd.Generator(1)) if y.ndim else cd.ones_like(y)
        (gradient,) = cd.autograd.grad(y, x, weights, create_graph=True)
        return cd.autograd.grad(gradient, x, x.detach().flip(0))[0].numpy()

    for power in (-600, 600):
        assert_same_bits(second(power), np.ldexp(second(0), power * (degree - 1)), power)


def mixed_results(x):
    x.requires_grad_()
    results = [x.std((0, 2)), x.var((0, 2)), x.norm(2, 2), x.norm(3, 2), x.mean((0, 2)), F.group_norm(x, x.shape[1])]
    results.append(F.batch_norm(x, None, None, training=True))
    return [to_numpy(each) for y in results for each in (y, cd.autograd.grad(y, x, y.detach().sign() + 0.5)[0])]


def test_no_layout_device_or_neighbouring_row_changes_a_rescaled_bit(device):
    rng = np.random.default_rng(0)
    for length in (40, 17_000):
        sizes = np.array([1e25, 1, 1e-25, 0, 3e37, 1e13])[:, None]
        x = (rng.standard_normal((2, len(sizes), length)) * sizes + sizes).astype(np.float32)
        with declined("batch_norm", "batch_norm_backward"):
            alone = [mixed_results(cd.from_numpy(x[:, at : at + 1])) for at in range(len(sizes))]
        expected = [np.concatenate(parts, min(parts[0].ndim - 1, 1)) for parts in zip(*alone, strict=True)]
        assert np.isfinite(expected[0]).all()
        for layout in ("default", "channels_last") if device == "cpu" or length < 100 else ("default",):
            cd.set_num_threads(1 if layout == "default" else 3)
            for pair in zip(mixed_results(tensor_on(device, laid_out(x, layout, rng))), expected, strict=True):
                assert_same_bits(*pair, f"{length} {layout}")


def test_rows_that_no_scale_can_mend_are_left_alone(device):
    x = cd.tensor([[0.0, 0.0], [np.inf, 1], [np.nan, 1e30], [3e38, 3e38]], device=device)
    for p in (2, 3):
        np.testing.assert_array_equal(to_numpy(x.norm(p, 1)), [0, np.inf, np.nan, np.inf])
    np.testing.assert_array_equal(to_numpy(x.std(1)), [0, np.nan, np.nan, 0])
