"""Which of ATen's operations give the same bits everywhere. What is not listed here is taken not to."""

from collections.abc import Sequence
from typing import Any

import torch

ROUNDS = "its rounding may depend on the machine, the threads or the batch"
SUMS_GRADIENT = "its gradient is a sum, in an order that PyTorch chooses"
RANDOM = "its random numbers depend on the device or the instruction set"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element goes to at most one place, so the gradients only move elements too.
_MOVES = _names("""
    alias as_strided_scatter cat channel_shuffle clone constant_pad_nd copy detach diagonal diagonal_backward diag_embed
    flip lift_fresh lift_fresh_copy masked_select narrow permute pixel_shuffle pixel_unshuffle resize roll rot90 select
    select_backward select_scatter set slice slice_backward slice_scatter split split_with_sizes squeeze stack t
    transpose tril triu unbind unsafe_split unsafe_split_with_sizes unsqueeze view _local_scalar_dense _neg_view
    _reshape_alias _to_copy _unsafe_view record_stream is_pinned _pin_memory is_same_size
""")
_CREATES = _names("""
    empty empty_like empty_strided eye fill full full_like new_empty new_empty_strided new_full new_ones new_zeros ones
    ones_like scalar_tensor zero zeros zeros_like _efficientzerotensor
""")
# One IEEE operation, or a choice, for each element. So are their gradients, unless an operand is broadcast.
_POINTWISE = _names("""
    abs add ceil clamp clamp_max clamp_min floor hardtanh hardtanh_backward masked_fill maximum minimum mul nan_to_num
    neg relu round rsub sgn sign sub threshold threshold_backward trunc where
""")
_DECIDES = _names("""
    all any argmax argmin count_nonzero eq equal ge gt isfinite isinf isnan isneginf isposinf le logical_and logical_not
    logical_or logical_xor lt ne nonzero signbit amax amin max min _is_all_true _is_any_true
""")
# An element may go to several places.
_SPREADS = _names("""
    as_strided embedding expand gather im2col index index_select reflection_pad1d reflection_pad2d reflection_pad3d
    repeat replication_pad1d replication_pad2d replication_pad3d take unfold upsample_nearest1d upsample_nearest2d
    upsample_nearest3d
""")
# Of equal keys or indices, which one wins is left open.
_UNSETTLED = _names("sort topk kthvalue median mode scatter index_put index_copy put")
_CPU_STREAM = _names("random randint randint_like randperm")
_BOOKKEEPING = ("profiler", "prim")


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    nested = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
    return [each for each in nested if isinstance(each, torch.Tensor)]


def _is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def objection(operation: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> str | None:
    """Why this call, or its gradient, may change bits. None if it cannot."""
    if operation.namespace in _BOOKKEEPING:
        return None
    name = operation.overloadpacket.__name__.removesuffix("_") if operation.namespace == "aten" else ""
    operands, results = _tensors([*arguments, *options.values()]), _tensors([result])
    if torch.Tag.nondeterministic_seeded in operation.tags:
        return None if name in _CPU_STREAM and results[0].is_cpu else RANDOM
    dtypes = {tensor.dtype for tensor in operands + results}
    if name and name not in _UNSETTLED and all(map(_is_whole, dtypes)):
        return None
    differentiated = [tensor for tensor in operands if tensor.requires_grad and torch.is_grad_enabled()]
    if name in _SPREADS:
        return (
            SUMS_GRADIENT if differentiated and (name != "expand" or results[0].numel() > operands[0].numel()) else None
        )
    if name in _POINTWISE or name in ("copy", "fill"):
        scaled = (
            options.get("alpha", 1) != 1
            or "decimals" in options
            or (name in ("add", "sub", "rsub") and arguments[2:] not in ((), (1,)))
        )
        narrow = any(not _is_whole(dtype) and dtype not in (torch.float32, torch.float64) for dtype in dtypes)
        if name in _POINTWISE and (scaled or narrow):
            return ROUNDS
        return SUMS_GRADIENT if any(tensor.numel() < results[0].numel() for tensor in differentiated) else None
    return None if name in _MOVES or name in _CREATES or name in _DECIDES else ROUNDS
