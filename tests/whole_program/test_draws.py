"""Routed random numbers: the right distributions, and one result in any layout and on any machine."""

import hashlib
import math
import sys

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from torch import nn

import convdrop.torch as bridge
from cases import python
from convdrop._native import runtime
from torch_cases import assert_identical

SHAPE = (10, 20, 10, 10)
# Each with the mean and the variance of its results, for an operand that holds 0.25.
DRAWS = {
    "rand": (lambda x, **g: torch.rand(x.shape, dtype=x.dtype, **g), 0.5, 1 / 12),
    "randn": (lambda x, **g: torch.randn(*x.shape, dtype=x.dtype, **g), 0, 1),
    "rand_like": (lambda x, **g: torch.rand_like(x), 0.5, 1 / 12),
    "randn_like": (lambda x, **g: torch.randn_like(x), 0, 1),
    "uniform_": (lambda x, **g: x.uniform_(-0.3, 0.9, **g), 0.3, 0.12),
    "normal_": (lambda x, **g: x.normal_(std=3, mean=2, **g), 2, 9),
    "normal of numbers": (lambda x, **g: torch.normal(1, 2, x.shape, dtype=x.dtype, **g), 1, 4),
    "normal of a mean": (lambda x, **g: torch.normal(x, 2, **g), 0.25, 4),
    "normal of a deviation": (lambda x, **g: torch.normal(mean=1.0, std=x, **g), 1, 1 / 16),
    "log_normal_": (lambda x, **g: x.log_normal_(0, 0.5, **g), math.exp(1 / 8), math.exp(0.5) - math.exp(0.25)),
    "exponential_": (lambda x, **g: x.exponential_(lambd=2, **g), 0.5, 0.25),
    "geometric_": (lambda x, **g: x.geometric_(0.25, **g), 4, 12),
    "bernoulli": (lambda x, **g: x.bernoulli(**g), 0.25, 3 / 16),
    "bernoulli_": (lambda x, **g: x.bernoulli_(0.75, **g), 0.75, 3 / 16),
    "multinomial": (lambda x, **g: (x.reshape(-1, 4) * torch.arange(4)).multinomial(1, **g), 7 / 3, 5 / 9),
    "with replacement": (lambda x, **g: (x.reshape(-1, 4) * torch.arange(4)).multinomial(5, True, **g), 7 / 3, 5 / 9),
    "without": (lambda x, **g: (x.reshape(-1, 4) * torch.arange(4)).multinomial(3, **g), 2, 2 / 3),
    "alpha_dropout": (lambda x, **g: F.alpha_dropout(torch.randn_like(x), 0.3, True), 0, 1),
    "feature_alpha_dropout": (lambda x, **g: F.feature_alpha_dropout(torch.randn(5000, 2, 2), 0.3, True), 0, 1),
    "gumbel_softmax": (lambda x, **g: F.gumbel_softmax(x.reshape(-1, 2)), 0.5, 1 / 12),
    "init.uniform_": (lambda x, **g: nn.init.uniform_(x, -1, 2, **g), 0.5, 0.75),
    "init.normal_": (lambda x, **g: nn.init.normal_(x, **g), 0, 1),
    "init.kaiming_uniform_": (lambda x, **g: nn.init.kaiming_uniform_(x, **g), 0, 0.001),
    "init.xavier_normal_": (lambda x, **g: nn.init.xavier_normal_(x, **g), 0, 2 / 3000),
}


def drawn(name, dtype=torch.float32, memory_format=torch.contiguous_format, **generator):
    torch.manual_seed(5)
    x = torch.full(SHAPE, 0.25, dtype=dtype).contiguous(memory_format=memory_format)
    with bridge.enabled(strict=True):
        return DRAWS[name][0](x, **generator)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_its_distribution_and_the_same_values_in_any_layout(name, dtype):
    values, (_, mean, variance) = drawn(name, dtype), DRAWS[name]
    assert values.double().mean().item() == pytest.approx(mean, abs=5 * math.sqrt(variance / values.numel()))
    assert values.double().var().item() == pytest.approx(variance, rel=0.1)
    assert_identical(drawn(name, dtype, torch.channels_last), values)


@pytest.mark.parametrize("name", [name for name in DRAWS if not name.endswith(("like", "dropout", "softmax"))])
def test_an_explicit_generator_takes_the_place_of_the_default_one(name):
    values = drawn(name, generator=torch.Generator().manual_seed(5))
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(5).get_state())
    assert_identical(values, drawn(name))


@pytest.mark.parametrize("name", ["rand", "rand_like", "bernoulli", "with replacement"])
def test_draws_that_repeat_in_plain_pytorch_keep_their_values(name):
    torch.manual_seed(5)
    assert_identical(DRAWS[name][0](torch.full(SHAPE, 0.25)), drawn(name))


def hash_of_all():
    return hashlib.sha256(b"".join(drawn(name).numpy().tobytes() for name in DRAWS)).hexdigest()


HASH = "9bc115f1fa0c71541adb26556adffebcb5f160c95558c192826787819046f131"


def test_the_values_are_pinned():
    assert hash_of_all() == HASH


def test_they_are_the_same_on_a_played_older_machine():
    source = f"import sys; sys.path = {sys.path!r}; import test_draws; print(test_draws.hash_of_all())"
    assert python("-c", source, ATEN_CPU_CAPABILITY="default", CONVDROP_ISA="scalar").stdout.strip() == HASH


# Each with the name and the parameters of its distribution in SciPy.
OTHERS = {
    "cauchy_": (lambda x: x.cauchy_(sigma=2, median=1), "cauchy", 1, 2),
    **{
        f"poisson {rate}": (lambda x, r=rate: torch.poisson(x * r), "poisson", rate) for rate in (0.3, 9.5, 10, 47, 1e5)
    },
    **{f"gamma {a}": (lambda x, a=a: torch.distributions.Gamma(x * a, 1).sample(), "gamma", a) for a in (0.2, 1, 7.5)},
    "beta": (lambda x: torch.distributions.Beta(x * 0.8, x * 3).sample(), "beta", 0.8, 3),
    "orthogonal_": (lambda x: nn.init.orthogonal_(x.reshape(400, 100)) * 20, "norm"),
}


def other_draw(name, memory_format=torch.contiguous_format):
    torch.manual_seed(5)
    # Beta draws inside an autograd.Function, where only `enable` routes a draw.
    bridge.enable(strict=True)
    try:
        return OTHERS[name][0](torch.ones(10, 10, 20, 20).contiguous(memory_format=memory_format))
    finally:
        bridge.disable()


@pytest.mark.parametrize("name", OTHERS)
def test_the_other_draws_have_their_distribution_functions(name):
    values, (_, family, *parameters) = other_draw(name), OTHERS[name]
    distribution = getattr(scipy.stats, family)(*parameters)
    for edge in distribution.ppf([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]):
        share = distribution.cdf(edge)
        spread = math.sqrt(share * (1 - share) / values.numel())
        assert (values <= edge).double().mean().item() == pytest.approx(share, abs=4.5 * spread)
    runtime.set_isa("scalar")
    assert_identical(other_draw(name, torch.channels_last), values)


def test_options_and_other_dtypes():
    out, mean = torch.empty(0), torch.zeros(3, requires_grad=True)
    with bridge.enabled(strict=True):
        assert torch.randn(2, 3, out=out) is out
        assert torch.randn((), requires_grad=True).is_leaf
        assert torch.randn(size=(0, 3)).shape == (0, 3)
        assert torch.randn_like(torch.ones(2, dtype=torch.long), dtype=torch.bfloat16).dtype == torch.bfloat16
        assert torch.ones(50, dtype=torch.bool).bernoulli_(0.0).sum() == 0
        assert torch.empty(5000, dtype=torch.bfloat16).uniform_(1, 2).float().max() < 2
        torch.normal(mean).sum().backward()
    assert (out.shape, mean.grad.tolist()) == ((2, 3), [0, 0, 0])
    with bridge.enabled():
        assert torch.randn(2, device="meta").is_meta
        assert torch.randn(2, dtype=torch.complex64).is_complex()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: x.uniform_(1, 0), "uniform_: the upper bound"),
        (lambda x: x.uniform_(-3e38, 3e38), "too wide"),
        (lambda x: x.normal_(0, -1), "normal_: std"),
        (lambda x: torch.normal(x, -x), "normal: std"),
        (lambda x: x.exponential_(0), "exponential_: lambd"),
        (lambda x: torch.poisson(-x), "poisson: a parameter is negative"),
        (lambda x: x.cauchy_(0, 0), "cauchy_: sigma"),
        (lambda x: x.bernoulli_(2), "bernoulli_: p"),
        (lambda x: x.bernoulli_(x * 2), "outside 0 to 1"),
        (lambda x: (x * 0).multinomial(1), "only zeros"),
    ],
)
def test_bad_parameters_are_refused_before_anything_is_written(call, words):
    x = torch.ones(4)
    with bridge.enabled(), pytest.raises(ValueError, match=words):
        call(x)
    assert x.tolist() == [1] * 4
