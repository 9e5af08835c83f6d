"""docs/numerics.md for the tests. Nothing here calls convdrop."""

from reference.loops import conv_forward, conv_input_grad, conv_weight_grad, sum_axes
from reference.stream import dropout, philox, rand, randn

__all__ = ["conv_forward", "conv_input_grad", "conv_weight_grad", "dropout", "philox", "rand", "randn", "sum_axes"]
