"""The error of the project's own functions, and their special values. `-s` prints the figures of docs/numerics.md."""

import mpmath
import numpy as np
import pytest
import torch

import convdrop as cd
import convdrop.nn.functional as F
from cases import DTYPES, assert_same_bits
from convdrop._functions import transcendental as composed


def logistic(x, m):
    return 1 / (1 + m.exp(-x))


def at_least_one(x):
    return abs(x) * (abs(x) > 1) + 1.0 * (abs(x) <= 1)


def gelu(x, m):
    return x * m.erfc(-x / m.sqrt(x * 0 + 2)) / 2


# The function, its exact value in a library `m`, the largest size of x that is of interest, and the bound in ulp.
FUNCTIONS = {
    "exp": (cd.exp, lambda x, m: m.exp(x), 745, 1),
    "log": (lambda x: x.abs().log(), lambda x, m: m.log(abs(x)), np.inf, 1),
    "log2": (lambda x: x.abs().log2(), lambda x, m: m.log(abs(x)) / m.log(x * 0 + 2), np.inf, 1),
    "log1p": (
        lambda x: x.clamp(min=-0.75).log1p(),
        lambda x, m: m.log1p(x * (x > -0.75) - 0.75 * (x <= -0.75)),
        np.inf,
        1.5,
    ),
    "tanh": (cd.tanh, lambda x, m: m.tanh(x), 20, 1.5),
    "sigmoid": (cd.sigmoid, logistic, 700, 1.5),
    "erf": (cd.erf, lambda x, m: m.erf(x), 7, 1.5),
    "erfc": (cd.erfc, lambda x, m: m.erfc(x), 28, 2.5),
    "pow": (lambda x: x.abs() ** 2.375, lambda x, m: abs(x) ** 2.375, np.inf, 1),
    "elu": (F.elu, lambda x, m: m.expm1(x * (x < 0)) + x * (x > 0), 50, 1),
    "gelu": (F.gelu, gelu, 12, 3.5),
    "softplus": (lambda x: F.softplus(x, 1, np.inf), lambda x, m: m.log1p(m.exp(x)), 700, 2),
    **{
        name: (getattr(composed, name), lambda x, m, name=name: getattr(m, name)(x), largest, bound)
        for name, largest, bound in [
            ("sin", np.inf, 1),
            ("cos", np.inf, 1),
            ("tan", np.inf, 2.5),
            ("asin", 1, 3.5),
            ("acos", 1, 3.5),
            ("atan", np.inf, 2.5),
            ("sinh", 710, 3),
            ("cosh", 710, 2.5),
            ("asinh", np.inf, 2.5),
            ("atanh", 0.999, 2.5),
            ("expm1", 709, 2.5),
            ("erfinv", 0.9999, 3),
        ]
    },
    "acosh": (lambda x: composed.acosh(x.abs().clamp(min=1)), lambda x, m: m.acosh(at_least_one(x)), np.inf, 2.5),
    "log10": (lambda x: composed.log10(x.abs()), lambda x, m: m.log10(abs(x)), np.inf, 2),
    "exp2": (composed.exp2, lambda x, m: 2**x, 1020, 1),
    "atan2": (lambda x: composed.atan2(x, -0.75), lambda x, m: m.atan2(x, x * 0 - 0.75), np.inf, 3),
    "hypot": (lambda x: composed.hypot(x, 0.75), lambda x, m: m.hypot(x, x * 0 + 0.75), np.inf, 1.5),
    "logaddexp": (lambda x: composed.logaddexp(x, 2), lambda x, m: m.log(m.exp(x) + m.exp(x * 0 + 2)), 700, 1.5),
}


def samples(rng, count, dtype, largest):
    """Of every exponent, and densely near 0, near 1 and over the range of interest."""
    anywhere = rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    near = [
        rng.standard_normal(count),
        1 + rng.standard_normal(count) / 8,
        rng.uniform(-1, 1, count) * min(largest, 800),
    ]
    values = np.concatenate([anywhere[np.isfinite(anywhere)], *(part.astype(dtype) for part in near)])
    return values[(np.abs(values) <= largest) & (values != 0)]


def largest_error(function, exact, x):
    found, limits = function(cd.from_numpy(x)).numpy(), np.finfo(x.dtype)
    if x.dtype == np.float32:
        wide = exact(torch.from_numpy(x).double(), torch).numpy()
        with np.errstate(invalid="ignore"):
            errors = np.abs(found - wide)
    else:
        with mpmath.workprec(100):
            values = [exact(mpmath.mpf(each), mpmath) for each in x]
            wide = np.array([float(value) for value in values])
            # Scaled, since an error of part of a subnormal would round to 0.
            errors = np.array([float(abs(each - value) * 16) for each, value in zip(found, values, strict=True)])
    finite = np.abs(wide) <= limits.max
    assert np.array_equal(np.isfinite(found), finite)
    units = np.ldexp(1.0, np.maximum(np.frexp(wide[finite])[1] - 1, limits.minexp) - limits.nmant)
    return np.max(errors[finite] / units) / (1 if x.dtype == np.float32 else 16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_its_bound(name, dtype, seeds):
    function, exact, largest, bound = FUNCTIONS[name]
    count = 100_000 if dtype is np.float32 else 500
    worst = max(
        largest_error(function, exact, samples(np.random.default_rng(seed), count, dtype, largest)) for seed in seeds(1)
    )
    print(f"\n{name} in {dtype.__name__}: {worst:.2f} ulp")
    assert worst <= bound


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 0.6), (np.float64, 50)])
def test_lgamma_is_within_its_bound_of_the_larger_of_its_value_and_one(dtype, bound, seeds):
    x = np.concatenate([samples(np.random.default_rng(seed), 200, dtype, 1e30) for seed in seeds(1)])
    x = x[(x > 0) | (x != x.round())]
    with mpmath.workprec(100):
        exact = [mpmath.loggamma(float(each)).real for each in x]
        pairs = zip(composed.lgamma(cd.from_numpy(x)).tolist(), exact, strict=True)
        worst = max(float(abs(found - value) / max(abs(value), 1)) for found, value in pairs) / np.finfo(dtype).eps
    print(f"\nlgamma in {dtype.__name__}: {worst:.2f} epsilons")
    assert worst <= bound


def test_a_power_of_ten_has_a_whole_logarithm():
    assert composed.log10(cd.tensor([10.0**power for power in range(23)], dtype=cd.float64)).tolist() == [*range(23)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name",
    [
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "asinh",
        "acosh",
        "atanh",
        "expm1",
        "log10",
        "exp2",
        "erfinv",
        "lgamma",
        "logit",
    ],
)
def test_special_arguments_give_what_pytorch_gives(name, dtype):
    x = torch.tensor([0.0, -0.0, 1, -1, 2, -2, 1e-40, -1e-40, 1e30, -1e30, np.inf, -np.inf, np.nan], dtype=dtype)
    found, expected = torch.from_numpy(getattr(composed, name)(cd.from_dlpack(x)).numpy()), getattr(torch, name)(x)
    torch.testing.assert_close(found, expected, equal_nan=True, atol=0, rtol=1e-6)
    assert torch.equal(found.signbit() | found.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("name", ["atan2", "hypot", "logaddexp", "xlogy"])
def test_special_pairs_give_what_pytorch_gives(name):
    x = torch.tensor([0.0, -0.0, 1, -1, 1e-300, 1e300, np.inf, -np.inf, np.nan], dtype=torch.float64)
    found = getattr(composed, name)(cd.from_dlpack(x[:, None]), cd.from_dlpack(x)).numpy()
    torch.testing.assert_close(
        torch.from_numpy(found), getattr(torch, name)(x[:, None], x), equal_nan=True, atol=0, rtol=1e-14
    )


def special_values(dtype):
    limits = np.finfo(dtype)
    sizes = [
        0,
        limits.smallest_subnormal,
        limits.tiny,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        1000,
        2.0**60,
        limits.max,
        np.inf,
        np.nan,
    ]
    return np.array([*sizes, *(-size for size in sizes)], dtype)


def assert_agree(found, expected):
    """Exactly, sign included, wherever the answer is 0, 1, infinite or NaN."""
    found, expected = found.cpu().numpy(), np.asarray(expected)
    exact = np.isin(np.abs(expected), [0, 1, np.inf]) | np.isnan(expected)
    assert_same_bits(found[exact], expected[exact])
    limits = np.finfo(found.dtype)
    np.testing.assert_allclose(found, expected, rtol=32 * limits.eps, atol=limits.smallest_subnormal)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", ["exp", "log", "log2", "log1p", "tanh", "sigmoid", "erf", "erfc", "rsqrt", "round", "floor", "ceil", "abs"]
)
def test_special_values(name, dtype, device):
    x = special_values(dtype)
    with np.errstate(all="ignore"):  # PyTorch's log1p loses the smallest subnormal
        expected = np.log1p(x) if name == "log1p" else getattr(torch.from_numpy(x), name)()
    assert_agree(getattr(cd.from_numpy(x).to(device), name)(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_powers_and_remainders_are_numpys(dtype, device):
    a, b = special_values(dtype)[:, None], special_values(dtype)
    x, y = (cd.from_numpy(each).to(device) for each in (a, b))
    with np.errstate(all="ignore"):
        assert_agree(x**y, (a.astype(np.longdouble) ** b).astype(dtype))
        np.testing.assert_array_equal((x % y).cpu(), a % b)
        np.testing.assert_array_equal((x // y).cpu(), a // b)


@pytest.mark.parametrize("dtype", DTYPES)
def test_floats_beyond_an_integer_saturate(dtype, device):
    x = cd.tensor([np.nan, np.inf, -np.inf, 2.0**63, -(2.0**63), -1.9, 300.7], dtype=dtype, device=device)
    assert x.long().tolist() == [0, 2**63 - 1, -(2**63), 2**63 - 1, -(2**63), -1, 300]
    assert x.byte().tolist() == [0, 255, 0, 255, 0, 255, 44]
