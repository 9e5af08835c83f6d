"""The updates that optimisers make in place have the bits of their composed functions."""

import pytest

import convdrop as cd
from cases import DTYPES, assert_same_bits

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


def test_a_value_that_it_overwrites_is_missed_by_the_backward_pass():
    x, weight = cd.ones(4), cd.ones(4, requires_grad=True)
    loss = (x * weight).sum()
    x.addcmul_(x, x)
    with pytest.raises(RuntimeError, match="in place"):
        loss.backward()
