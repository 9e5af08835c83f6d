"""Activation functions."""

from convdrop._arguments import flag
from convdrop._functions.operands import as_floats
from convdrop._ops.inplace import check_writable, copy_into
from convdrop.nn._operands import Same, returned


def relu(input: Same, inplace: bool = False) -> Same:
    """Each element that is positive or NaN, and 0 for the rest."""
    x = as_floats("relu", "input", input)
    if not flag("relu", "inplace", inplace):
        return returned(x.relu(), input)
    check_writable("relu", x)
    copy_into("relu", x, x.relu())
    return input
