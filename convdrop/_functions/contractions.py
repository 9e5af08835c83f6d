"""Sums of products over named axes. Each is a matrix product, so each element is one chain."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from math import prod
from string import ascii_letters
from typing import TYPE_CHECKING

from convdrop._core.arguments import axis
from convdrop._core.dtypes import int64
from convdrop._functions.operands import uploaded

if TYPE_CHECKING:
    from convdrop._tensor import Tensor

# A letter, or an axis of `...`, counted from its end.
Label = str | int


def _labels(equation: str, term: str, rank: int | None, spare: int = 0) -> list[Label]:
    """`rank` is None for the result, whose `...` has `spare` axes."""
    found = re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", term)
    spare = spare if rank is None or not found else rank - len(found[1] + found[3])
    if not found or spare < 0 or (rank is not None and spare and not found[2]):
        fit = "" if rank is None else f" of an operand with {rank} axes"
        raise ValueError(f"einsum: in {equation!r}, {term!r} cannot be the subscripts{fit}. Give each axis a letter.")
    return [*found[1], *(range(-spare, 0) if found[2] else ()), *found[3]]


def _diagonals(x: Tensor, labels: list[Label]) -> tuple[Tensor, list[Label]]:
    """Takes the diagonal of the axes that share a label, as in "ii"."""
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        same = [at for at, each in enumerate(labels) if each == label]
        others = [at for at in range(x.ndim) if at not in same]
        if len({x.shape[at] for at in same}) > 1:
            raise ValueError(f"einsum: {label!r} names axes of several sizes in {x.shape}. Use another letter for one.")
        steps = uploaded(range(x.shape[same[0]]), x, int64)
        x, labels = x.permute(*same, *others)[(steps,) * len(same)], [label, *[labels[at] for at in others]]
    return x, labels


def _summed(x: Tensor, labels: list[Label], kept: Sequence[Label]) -> tuple[Tensor, list[Label]]:
    axes = [at for at, label in enumerate(labels) if label not in kept]
    return (x.sum(axes) if axes else x), [label for label in labels if label in kept]


def _arranged(x: Tensor, labels: list[Label], groups: Sequence[list[Label]], sizes: dict[Label, int]) -> Tensor:
    """`x` with one axis for each group of labels."""
    order = [label for group in groups for label in group]
    spread = x.permute([labels.index(label) for label in order]).expand([sizes[label] for label in order])
    return spread.reshape([prod([sizes[label] for label in group]) for group in groups])


def _sizes(equation: str, operands: Sequence[Tensor], given: Sequence[list[Label]]) -> dict[Label, int]:
    """Of each label, after axes of size 1 are broadcast."""
    sizes: dict[Label, int] = {}
    for x, labels in zip(operands, given, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            if size != 1 and known not in (1, size):
                raise ValueError(f"einsum: in {equation!r}, {label!r} has sizes {known} and {size}. Make them equal.")
            sizes[label] = known if size == 1 else size
    return sizes


def _product(
    x: Tensor, ours: list[Label], y: Tensor, theirs: list[Label], kept: Sequence[Label], sizes: dict[Label, int]
) -> tuple[Tensor, list[Label]]:
    """One batch of matrix products, which sums the labels that both have and that are not `kept`."""
    batch = [label for label in ours if label in theirs and label in kept]
    depth = [label for label in ours if label in theirs and label not in kept]
    rows = [label for label in ours if label not in theirs]
    columns = [label for label in theirs if label not in ours]
    left, right = _arranged(x, ours, [batch, rows, depth], sizes), _arranged(y, theirs, [batch, depth, columns], sizes)
    labels = [*batch, *rows, *columns]
    return (left @ right if depth else left * right).reshape([sizes[label] for label in labels]), labels


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """From left to right. An axis is summed as soon as no later operand, nor the result, has it."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(operands):
        raise ValueError(
            f"einsum: {equation!r} has {len(terms)} terms for {len(operands)} operands. Pass one for each."
        )
    given = [_labels(equation, term, x.ndim) for term, x in zip(terms, operands, strict=True)]
    sizes = _sizes(equation, operands, given)
    if not arrow:
        once = [letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1]
        output = "..." + "".join(sorted(once))
    result = _labels(equation, output, None, sum([isinstance(label, int) for label in sizes]))
    if len(set(result)) < len(result) or not set(result) <= set(sizes):
        raise ValueError(f"einsum: the result of {equation!r} must have letters of the operands, each once.")

    x, labels = _diagonals(operands[0], given[0])
    for at in range(1, len(operands)):
        later = [*result, *[label for each in given[at + 1 :] for label in each]]
        y, theirs = _summed(*_diagonals(operands[at], given[at]), [*later, *labels])
        x, labels = _summed(x, labels, [*later, *theirs])
        x, labels = _product(x, labels, y, theirs, later, sizes)
    x, labels = _summed(x, labels, result)
    return x.permute([labels.index(label) for label in result])


def tensordot(input: Tensor, other: Tensor, dims_self: Sequence[int], dims_other: Sequence[int]) -> Tensor:
    left, right = ascii_letters[: input.ndim], list(ascii_letters[input.ndim : input.ndim + other.ndim])
    if len(dims_self) != len(dims_other):
        raise ValueError(f"tensordot: the axes {dims_self} and {dims_other} must be equally many.")
    pairs = {
        axis("tensordot", theirs, other.ndim): axis("tensordot", ours, input.ndim)
        for ours, theirs in zip(dims_self, dims_other, strict=True)
    }
    if len(set(pairs.values())) < len(dims_self):
        raise ValueError(f"tensordot: the axes {dims_self} or {dims_other} name an axis twice. Name each once.")
    for theirs, ours in pairs.items():
        right[theirs] = left[ours]
    return einsum(f"{left},{''.join(right)}", input, other)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return einsum("i,j", input, vec2)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input1.shape[:-1] != input2.shape[:-1]:
        raise ValueError(
            f"bilinear: input1 {input1.shape} and input2 {input2.shape} differ before their last axis. "
            "Expand them to one batch shape."
        )
    result = einsum("...i,oij,...j->...o", input1, weight, input2)
    return result if bias is None else result + bias
