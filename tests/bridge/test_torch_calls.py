"""What is valid in PyTorch is valid when routed: each spelling of a call, and what may be done with its tensors."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import convdrop.torch as bridge
from routed_calls import CASES, IMAGE, ROWS, as_tuple
from torch_cases import assert_identical, leaf, normal, uncovered

aten = torch.ops.aten


def gradients_after_a_write(function, shapes, written):
    """`written` counts the operands, and then the results."""
    leaves = [leaf(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    operands = [each.abs() for each in leaves]
    results = as_tuple(function(*operands))
    [*operands, *results][written].mul_(2)
    total = sum((each * normal(*each.shape)).sum() for each in results if each.requires_grad)
    return torch.autograd.grad(total, leaves, materialize_grads=True)


UNARY = ["exp", "log", "log2", "log1p", "erf", "erfc", "tanh", "sigmoid", "sqrt", "rsqrt", "square", "reciprocal"]
ACTIVATIONS = [
    "relu",
    "relu6",
    "hardtanh",
    "leaky_relu",
    "elu",
    "selu",
    "gelu",
    "silu",
    "mish",
    "softplus",
    "logsigmoid",
    "hardswish",
    "hardsigmoid",
]
# Each is one call, so that what is written to is that call's own operand or result.
DIRECT = {
    **{f"{name}, directly": (getattr(torch, name), ROWS) for name in UNARY},
    **{f"{name}, directly": (getattr(F, name), ROWS) for name in ACTIVATIONS},
    **{f"power of {each}": (partial(torch.pow, exponent=each), ROWS) for each in (1, 2, 3, 0.5, -0.5, -1, -2, 0.7)},
    **{f"norm {each}": (partial(torch.norm, p=each, dim=1), ROWS) for each in (0, 1, 2, 3, torch.inf)},
    **{each.__name__: (each, ROWS, (5,)) for each in (torch.div, torch.pow, torch.mul, torch.maximum, torch.clamp)},
    **{each.__name__: (partial(each, dim=1), ROWS) for each in (torch.var, torch.std, torch.amax, torch.logsumexp)},
    **{each.__name__: (partial(each, dim=1), ROWS) for each in (torch.softmax, torch.log_softmax)},
    **{each.__name__: (each, ROWS, ROWS, ROWS) for each in (torch.lerp, torch.addcmul, torch.addcdiv)},
    "number over": (lambda x: 3 / x, ROWS),
    "number to the power": (lambda x: 3**x, ROWS),
    "interpolate by 1": (partial(F.interpolate, scale_factor=1), IMAGE),
    "pad by 0": (lambda x: F.pad(x, (0, 0, 0, 0), "reflect"), IMAGE),
    "repeat once": (lambda x: x.repeat(1, 1), ROWS),
    "pool by 1": (lambda x: (F.max_pool2d(x, 1), F.avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (5, 6))), IMAGE),
    "reduce one element": (lambda x: (x.sum(), x.mean()), ()),
    "divide by 1": (lambda x: x / 1, ROWS),
}


# Of PyTorch's forms of attention, only the one for a mask with a gradient lets the keys be written to.
@pytest.mark.parametrize("name", [name for name in [*CASES, *DIRECT] if name != "attention, biased"])
def test_a_tensor_that_pytorch_lets_be_written_to_may_be(name):
    function, *shapes = {**CASES, **DIRECT}[name]
    for written in range(len(shapes) + len(as_tuple(function(*[normal(*shape) for shape in shapes])))):
        try:
            expected = gradients_after_a_write(function, shapes, written)
        except RuntimeError:
            continue
        found = gradients_after_a_write(bridge.enabled()(function), shapes, written)
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)


def test_a_result_may_be_written_to_after_an_activation_in_place():
    def gradient(routed):
        x = leaf(40)
        return torch.autograd.grad(routed(lambda y: F.relu6(y, inplace=True).sub_(3))(x * 9), x, normal(40))

    assert_identical(gradient(bridge.enabled(strict=True)), gradient(lambda function: function))


@pytest.mark.parametrize("used", ["before the write", "after the write"])
def test_the_base_of_an_expansion_may_be_written_to(used):
    x, w, noise = leaf(1, 5), leaf(5, seed=1), normal(3, 5)

    def gradients():
        base = x * 1
        expanded = base.expand(3, 5)
        early = expanded + noise
        base.mul_(w.detach()).add_(w)
        result = (early if used == "before the write" else expanded) * noise + base
        return result, *torch.autograd.grad(result.sum(), (x, w))

    torch.testing.assert_close(bridge.enabled()(gradients)(), gradients())
    if used == "after the write":  # PyTorch then makes the view anew, and sums its gradient itself.
        with pytest.raises(bridge.UncoveredError, match="gradient is a sum"), bridge.enabled(strict=True):
            gradients()
    else:
        bridge.enabled(strict=True)(gradients)()


def n(value):
    return torch.tensor(value)


SPELLINGS = {
    "alpha": lambda x: (x.add(x, alpha=n(0.5)), torch.sub(x, x[0], alpha=n(2)), x.clone().add_(x, alpha=n(3))),
    "value": lambda x: (x.addcmul(x, x, value=n(0.5)), torch.addcdiv(x, tensor1=x, tensor2=x + 9, value=n(2))),
    "beta": lambda x: torch.addmm(x[0, 0, 0, :5], mat1=x[0, 0], mat2=x[0, 1].t(), beta=n(0.5), alpha=n(2)),
    "negative_slope": lambda x: (F.leaky_relu(x, n(0.5)), F.elu(x, alpha=n(0.5)), F.softplus(x, n(2), n(3))),
    "bounds": lambda x: (F.hardtanh(x, n(-0.5), n(0.5)), x.clamp(n(-0.5), max=n(0.5))),
    "p": lambda x: (F.dropout(x, n(0.0)), F.dropout(x, n(1.0)), x.norm(n(3), 1), F.normalize(x, n(1))),
    "dim": lambda x: (x.sum(n(1)), x.mean((n(0), n(2))), x.softmax(n(1)), x.var(n(1), correction=n(0)), F.glu(x, n(1))),
    "eps": lambda x: (F.layer_norm(x, [n(6)], eps=n(0.5)), F.group_norm(x, n(2), eps=n(0.5))),
    "momentum": lambda x: F.batch_norm(x, None, None, training=True, momentum=n(0.5), eps=n(0.5)),
    "windows": lambda x: (F.max_pool2d(x, n(2), n(1)), F.avg_pool2d(x, (n(2), 3)), F.adaptive_avg_pool2d(x, (n(2), 2))),
    "sizes": lambda x: (x.repeat(n(2), 1, 1, 1), x[:1].expand(n(3), -1, -1, -1), F.pad(x, (n(1), 0, 0, 0), "reflect")),
    "where": lambda x: (torch.where(condition=x > 0, input=x, other=x[0]), torch.where(x > 0, self=1.0, other=x[0])),
    "repeats": lambda x: (x.repeat(repeats=(2, 1, 1, 1)), x[:1].expand_as(other=x), x[:1].broadcast_to(size=x.shape)),
    "powers": lambda x: (torch.pow(self=2, exponent=x), torch.pow(input=x, exponent=2)),
    "NumPy's names": lambda x: (torch.sum(a=x, axis=1, keepdims=True), torch.div(x1=x, x2=x[0]), torch.exp(x=x)),
    "skipped defaults": lambda x: (torch.max_pool2d(x, 2, ceil_mode=True), x.std(dim=1, keepdim=True)),
    "names that differ": lambda x: (torch.dropout(input=x, p=0.5, train=False), torch.mv(x[0, 0], vec=x[0, 0, 0])),
    "scales by position": lambda x: (x.add(2, x), torch.addcmul(x, 2, x, x), x.clone().addcdiv_(2, x, x + 9)),
    "products, scales by position": lambda x: torch.addmm(2, x[0, 0, 0, :5], 3, x[0, 0], x[0, 1].t()),
    "ATen's scalars": lambda x: (aten.add.Scalar(x, 2, 3), aten.pow.Scalar(2, x), aten.div(x, 3), aten.sum(x, [])),
    "ATen's names": lambda x: (aten.mean.dim(self=x, dim=[1]), aten.gelu.default(x, approximate="tanh")),
}


@pytest.mark.filterwarnings("ignore:This overload of .* is deprecated")
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_of_a_call_is_routed(name, monkeypatch):
    function, x = SPELLINGS[name], leaf(*IMAGE)
    found = as_tuple(bridge.enabled(strict=True)(function)(x))
    # PyTorch 2.8 itself misreads some of these tensors, so it is given their numbers.
    monkeypatch.setitem(globals(), "n", lambda number: number)
    expected = as_tuple(function(x))
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(sum(y.square().sum() for y in each), x) for each in (found, expected)]
    torch.testing.assert_close(*gradients)


def rnn_by_keywords(x):
    options = {"num_layers": 1, "dropout": 0.0, "train": False, "bidirectional": False, "batch_first": False}
    return torch.rnn_tanh(input=x[None], hx=x[None, :, :1], params=[x[:1], x[:1, :1]], has_biases=False, **options)


REWRITTEN = {
    "first operand": lambda x: (*aten.sort(self=x), *aten.topk(self=x, k=2), *torch.sort(x=x), aten.contiguous(self=x)),
    "conversion": lambda x: aten.to.dtype(self=x, dtype=torch.float32),
    "draw": lambda x: aten.normal_(self=x.clone(), mean=2.0, std=0.0),
    "lists": lambda x: (*torch._foreach_add([x], scalar=1), *torch._foreach_add(self=[x], other=[x], alpha=2)),
    "lists, scaled": lambda x: torch._foreach_addcmul([x], tensor1=[x], tensor2=[x], value=2),
    "recurrent layer": rnn_by_keywords,
    "window": lambda x: torch.hann_window(n(5)),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_each_spelling_of_a_rewritten_call_is_taken(name):
    function, x = REWRITTEN[name], normal(*ROWS)
    torch.testing.assert_close(bridge.enabled(strict=True)(function)(x), function(x))


@pytest.mark.parametrize("name", ["padding", "stride", "dilation", "groups"])
def test_a_tensor_may_stand_for_a_convolutions_integer(name):
    for size, value in [(9, 1), (9, 2), (30, 2), (30, 1), (64, 2)]:
        x, w = normal(2, 4, size, size), normal(6, 4 // value if name == "groups" else 4, 3, 3)
        for given in [n(value)] + [(n(value), n(value))] * (name != "groups"):
            torch.testing.assert_close(
                bridge.enabled()(F.conv2d)(x, w, **{name: given}), F.conv2d(x, w, **{name: value})
            )


@pytest.mark.parametrize("function", [torch.exp, torch.relu], ids=["computed", "cached"])
def test_a_result_may_be_resized(function):
    def grown(result):
        return result.resize_(2 * len(result))[: len(result) // 2]

    routed = bridge.enabled()(function)
    small, large = normal(1000), normal(300_000)
    assert_identical(grown(routed(small)), routed(small))
    assert torch.cat([small, small], out=routed(small).resize_(0)).shape == (2000,)
    with bridge.enabled(strict=True):
        assert_identical(grown(function(large)), function(large))
        assert function(large).resize_as_(torch.empty(600_000)).shape == (600_000,)


def test_a_write_in_place_is_seen_by_the_mode_that_copies_saved_tensors():
    w, x = leaf(9), normal(9, seed=1)
    with torch.autograd.graph.allow_mutation_on_saved_tensors(), bridge.enabled():
        total = (w * x).sum()
        x.relu_()
        total.backward()
    assert_identical(w.grad, normal(9, seed=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.int64])
@pytest.mark.parametrize("steps", [1, 2, 7, 64, 1001])
def test_linspace_is_covered_and_hits_both_ends(steps, dtype):
    found = bridge.enabled(strict=True)(torch.linspace)(-2.2, 55.4, steps=steps, dtype=dtype)
    expected = torch.linspace(-2.2, 55.4, steps, dtype=dtype)
    assert_identical(found[[0, -1]], expected[[0, -1]])
    torch.testing.assert_close(found, expected, **{"atol": 0.04, "rtol": 0} if dtype is torch.float16 else {})
    assert uncovered(torch.linspace, (0, 1, steps)) == ["aten.linspace"]


@pytest.mark.parametrize("eps", [0.1, 0.5, 0.6, 0.9])
def test_logit_holds_its_input_as_pytorch_does(eps):
    x = torch.tensor([0, 0.05, 0.3, 0.55, 0.7, 0.95, 1, float("nan")])
    expected = torch.logit(x, eps)
    with bridge.enabled(strict=True):
        found = torch.logit(x, eps)
    torch.testing.assert_close(found, expected, equal_nan=True)
