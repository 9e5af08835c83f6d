"""First, second and third derivatives against finite differences."""

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
from cases import Layer, assert_same_bits
from convdrop.autograd import GradcheckError, grad, gradcheck, gradgradcheck

TIGHT = {"atol": 1e-6, "rtol": 1e-6}
LAYERS = {
    "dense": Layer.of(2, 2, 3, (3, 4), (2, 3), padding=1),
    "grouped": Layer.of(1, 2, 2, (3, 3), 2, groups=2),
    "depthwise": Layer.of(1, 1, 1, (3, 4), 3, padding=1, groups=3),
    "strided": Layer.of(1, 1, 2, (5, 4), 3, stride=2, padding=1, groups=2),
    "dilated": Layer.of(2, 2, 2, (7,), 3, padding=1, dilation=2),
    "volume": Layer.of(1, 1, 2, (3, 2, 3), 2, stride=(2, 1, 1)),
}


def leaves(*shapes, device="cpu"):
    """Not contiguous."""
    rng = np.random.default_rng(0)
    return [cd.from_numpy(0.5 * rng.standard_normal(shape[::-1]).T).to(device).requires_grad_() for shape in shapes]


def layer_inputs(layer, transposed, biased, device="cpu"):
    first, last = (layer.output_shape, layer.input_shape) if transposed else (layer.input_shape, layer.output_shape)
    return leaves(first, layer.weight_shape, last[1:2], device=device)[: 2 + biased]


def check_three_orders(function, inputs):
    def first_derivatives(*values):
        # The cube keeps the third derivative of a linear or bilinear function from being zero.
        return grad((function(*values) ** 3).sum(), values, create_graph=True)

    assert gradcheck(function, inputs, **TIGHT)
    assert gradgradcheck(function, inputs, **TIGHT)
    assert gradgradcheck(first_derivatives, inputs, **TIGHT)


@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize("name", LAYERS)
def test_convolution(name, transposed, biased):
    layer = LAYERS[name]
    check_three_orders(layer.transposed if transposed else layer.forward, layer_inputs(layer, transposed, biased))


def three_orders(function, inputs):
    """The gradients of a cubed result, those of their squared norm, and those of that one's."""
    results, loss = [], (function(*inputs) ** 3).sum()
    for _ in range(3):
        gradients = grad(loss, inputs, create_graph=True)
        results += gradients
        loss = sum((gradient * gradient).sum() for gradient in gradients)
    return results


@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize("name", LAYERS)
def test_convolution_on_cuda(cuda, name, transposed, biased):
    layer, function = LAYERS[name], LAYERS[name].transposed if transposed else LAYERS[name].forward
    here, there = (layer_inputs(layer, transposed, biased, device) for device in ("cpu", cuda))
    assert not there[1].is_contiguous()
    assert gradgradcheck(function, there, **TIGHT)
    for found, expected in zip(three_orders(function, there), three_orders(function, here), strict=True):
        assert found.device == cuda
        assert_same_bits(found, expected)


def test_gradient_functions():
    layer = LAYERS["strided"]
    check_three_orders(layer.weight_grad, leaves(layer.input_shape, layer.output_shape))
    check_three_orders(layer.input_grad, leaves(layer.output_shape, layer.weight_shape))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("name", "rank"), [("dropout", 3), ("dropout1d", 3), ("dropout2d", 4), ("dropout3d", 5)])
def test_dropout(name, rank, inplace):
    def function(x):
        return getattr(F, name)(x * 1, 0.4, True, inplace, generator=cd.Generator(3), sample_offset=5)

    inputs = leaves((2, 3, 2, 1, 2)[:rank])
    assert 0 < np.count_nonzero(function(*inputs).detach().numpy()) < inputs[0].numel()
    check_three_orders(function, inputs)


def write_through_a_view(a, b):
    y = a * 2
    earlier = y[:, None].expand(2, 2, 3)
    y.transpose(0, 1)[1:].mul_(b[:2])
    y[0, ::-1] = b
    return earlier * y


def write_into_a_constant(a, b):
    y = cd.zeros(3, 3, dtype=cd.float64)
    row = y[2]
    y[1:] += a
    F.leaky_relu(y[2], 0, inplace=True)
    return row.div_(b + 3) * y


ELEMENTWISE = {
    "arithmetic": lambda a, b: (a + b) * (1 - a) / (b + 3) - 2 / (a - 4),
    "powers": lambda a, b: (a * a + 1).sqrt() + (b + 3) ** -2 + a**0 + a**1 + b**5,
    "relu": lambda a, b: F.relu(a - b) * -a,
    "reductions": lambda a, b: a.sum(0) * b.mean() + a.mean(1, keepdim=True),
    "views": lambda a, b: a.permute(1, 0).reshape(2, 3)[::-1, None, 1:] * b[-1] + b.expand(2, -1).contiguous()[..., :2],
    "write through a view": write_through_a_view,
    "write into a constant": write_into_a_constant,
    "square in place": lambda a, b: (lambda y: y.mul_(y))(a + b),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_and_views(name):
    check_three_orders(ELEMENTWISE[name], leaves((2, 3), (3,)))


class Square(cd.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.save_for_backward(x)
        ctx.fault = fault
        return x * x

    @staticmethod
    def backward(ctx, cotangent):
        (x,) = ctx.saved_tensors
        slopes = {None: 2 * x, "factor": 3 * x, "detached": 2 * x.detach(), "nan": x * np.nan}
        return cotangent * slopes[ctx.fault], None


def test_the_checks_catch_wrong_rules():
    (x,) = leaves((3,))
    before = x.tolist()
    check_three_orders(lambda x: Square.apply(x, None), [x])
    with pytest.raises(GradcheckError, match=r"output 0 at \(0,\) by input 0 at \(0,\)"):
        gradcheck(Square.apply, (x, "factor"))
    assert not gradcheck(Square.apply, (x, "nan"), raise_exception=False)
    assert not gradcheck(lambda x: x.detach() * 2, x, raise_exception=False)
    assert gradcheck(Square.apply, (x, "detached"))
    assert not gradgradcheck(Square.apply, (x, "detached"), raise_exception=False)
    assert x.tolist() == before


def test_float32_inputs_get_a_warning():
    with pytest.warns(UserWarning, match="Use float64"):
        gradcheck(lambda x: x * 2, cd.zeros(2, requires_grad=True))


def test_a_norm_below_1_has_gradient_0_at_an_element_that_is_0():
    x = cd.tensor([[0.0, 4.0], [0.0, 0.0]], requires_grad=True)
    x.norm(0.5, 1).sum().backward()
    assert x.grad.tolist() == [[0, 1], [0, 0]]
