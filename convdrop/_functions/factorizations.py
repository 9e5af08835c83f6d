"""The QR factorisation, which orthogonal initialisation needs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from convdrop._core.dtypes import float64
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import uploaded

if TYPE_CHECKING:
    from convdrop._tensor import Tensor


def _reflect(rows: Tensor, direction: Tensor, scale: Tensor) -> None:
    rows.sub_((rows @ direction * scale).unsqueeze(1) * direction)


def qr(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The reduced one, by Householder's reflections in float64, with LAPACK's signs. It has no derivative."""
    columns, count = matrix.detach().t().to(float64).contiguous().clone(), min(matrix.shape)
    reflections = []
    for at in range(count):
        column = columns[at, at:]
        first, is_done = column[0].clone(), column[1:].norm() == 0
        diagonal = where(is_done, first, where(first < 0, column.norm(), -column.norm()))
        direction = column / where(is_done, 1, first - diagonal)
        direction[0] = 1
        reflections.append((direction, where(is_done, 0, (diagonal - first) / diagonal)))
        _reflect(columns[at + 1 :, at:], *reflections[-1])
        column[0], column[1:] = diagonal, 0
    basis = uploaded(np.eye(count, len(matrix)), columns)
    for at in reversed(range(count)):
        _reflect(basis[at:, at:], *reflections[at])
    return basis.t().to(matrix.dtype), columns[:, :count].t().to(matrix.dtype)
