"""The updates that optimisers make in place have the bits of their composed functions."""

import numpy as np
import pytest

import convdrop as cd
from cases import DTYPES, assert_same_bits, laid_out, pick
from primitives import declined, watched

CALLS = {
    "lerp by a number": ("lerp", lambda x, a, b: ((a, 0.1), {})),
    "lerp by a tensor": ("lerp", lambda x, a, b: ((a, b), {})),
    "lerp to its own transpose": ("lerp", lambda x, a, b: ((x.t(), 0.3), {})),
    "addcmul": ("addcmul", lambda x, a, b: ((a, b), {})),
    "addcmul with a value": ("addcmul", lambda x, a, b: ((a, a), {"value": 0.001})),
    "addcdiv": ("addcdiv", lambda x, a, b: ((a, b), {"value": -0.37})),
    "addcdiv that broadcasts": ("addcdiv", lambda x, a, b: ((a, b[0]), {"value": 3})),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CALLS)
def test_an_update_in_place_has_the_bits_of_the_function(case, dtype, device):
    x, a, b = cd.randn(3, 37, 37, dtype=dtype, device=device, generator=cd.Generator(1))
    name, operands_of = CALLS[case]
    arguments, options = operands_of(x, a, b)
    expected = getattr(cd, name)(x, *arguments, **options)
    assert getattr(x, f"{name}_")(*arguments, **options) is x
    assert_same_bits(x.cpu(), expected.cpu())


def test_a_value_that_it_overwrites_is_noticed_by_the_backward_pass():
    x, weight = cd.ones(4), cd.ones(4, requires_grad=True)
    loss = (x * weight).sum()
    x.addcmul_(x, x)
    with pytest.raises(RuntimeError, match="in place"):
        loss.backward()


OPTIMISERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True},
    "Adam": {"weight_decay": 0.1, "amsgrad": True},
    "AdamW": {},
}


@pytest.mark.parametrize("shares_a_gradient", [False, True])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_step_of_all_parameters_at_once_equals_its_operators(name, shares_a_gradient, isa):
    def trained():
        rng, weights = np.random.default_rng(9), []
        for shape in [(), (5,), (3, 17, 9), (70, 501), (70, 501)]:
            layouts = [pick(rng, ["default", "permuted", "sliced", "reversed"]) for _ in range(2)]
            weight, gradient = (laid_out(rng.standard_normal(shape, np.float32), each, rng) for each in layouts)
            weights.append(cd.from_numpy(weight).requires_grad_())
            weights[-1].grad = cd.from_numpy(gradient)
        if shares_a_gradient:
            weights[-1].grad = weights[-2].detach()
        optimizer = getattr(cd.optim, name)(weights, 0.01, **OPTIMISERS[name])
        for _ in range(3):
            optimizer.step()
        return weights

    with watched("update") as answers:
        found = trained()
    assert answers["update"] == [not shares_a_gradient] * 3
    with declined("update"):
        expected = trained()
    for pair in zip(found, expected, strict=True):
        assert_same_bits(*(each.detach() for each in pair))
