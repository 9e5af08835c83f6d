"""A loss's `reduction` as ATen passes it, which is as a number."""

from convdrop._tensor import Tensor

NONE, MEAN, SUM = range(3)


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()
