"""The gradients that only select. ATen takes them exactly and in one pass, from what PyTorch itself would save."""

from math import inf
from typing import Any

import torch

from convdrop.torch._autograd import Gate
from convdrop.torch._compat import aten


def _where_positive(cotangent: torch.Tensor, result: torch.Tensor) -> Any:
    return aten.threshold_backward(cotangent, result, 0)


def above_zero() -> Gate:
    return Gate(_where_positive, keeps_result=True)


def between(min_val: float = -1.0, max_val: float = 1.0) -> Gate:
    def gradient(cotangent: torch.Tensor, values: torch.Tensor) -> Any:
        # At a NaN, ATen's vector loop stops the cotangent and its scalar loop does not.
        return aten.hardtanh_backward(cotangent, values.nan_to_num(inf, inf, -inf), min_val, max_val)

    return Gate(gradient, keeps_result=False)
