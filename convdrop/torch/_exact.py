"""Which of ATen's operations give the same bits everywhere. What is not listed here is taken not to."""

from collections.abc import Sequence
from typing import Any

import torch

from convdrop._core.layout import may_overlap
from convdrop.torch._aten import BOOKKEEPING, base_name, names, tensors_in
from convdrop.torch._nearest import axes_of

ROUNDS = "its rounding may depend on the machine, the threads or the batch"
SUMS_GRADIENT = "its gradient is a sum, in an order that PyTorch chooses"
RANDOM = "its random numbers depend on the device or the instruction set"
BY_MEMORY = "it follows the order of the elements in memory, and they are not row-major"
CHOOSES = "which element it takes may depend on the layout or the instruction set"


# Each element goes to at most one place, so the gradients only move elements too.
_MOVES = names("""
    alias as_strided_scatter cat channel_shuffle clone constant_pad_nd copy detach diagonal diagonal_backward diag_embed
    diagonal_copy flip lift_fresh lift_fresh_copy masked_select narrow_copy permute pixel_shuffle pixel_unshuffle resize
    resize_as roll rot90 select select_backward select_scatter set slice slice_backward slice_scatter split
    split_with_sizes squeeze stack t transpose tril triu unbind unsafe_split unsafe_split_with_sizes unsqueeze view
    _local_scalar_dense view_as_real view_as_complex _pack_padded_sequence _neg_view _reshape_alias _to_copy
    _unsafe_view record_stream is_pinned _pin_memory is_same_size
""")
_CREATES = names("""
    empty empty_like empty_strided eye fill full full_like new_empty new_empty_strided new_full new_ones new_zeros ones
    ones_like scalar_tensor zero zeros zeros_like _efficientzerotensor
""")
# One IEEE operation, or a choice, for each element. So are their gradients, unless an operand is broadcast.
_POINTWISE = names("""
    abs add ceil clamp clamp_max clamp_min floor hardtanh hardtanh_backward masked_fill mul nan_to_num
    neg relu round rsub sgn sign sub threshold threshold_backward trunc where
""")
_DECIDES = names("""
    all any argmax argmin count_nonzero eq equal ge gt isinf isnan isneginf isposinf le logical_and logical_not
    logical_or logical_xor lt ne nonzero signbit max min _is_all_true _is_any_true
""")
# An element may go to several places.
_SPREADS = names("""
    as_strided embedding expand gather im2col index index_select reflection_pad1d reflection_pad2d reflection_pad3d
    repeat replication_pad1d replication_pad2d replication_pad3d take unfold upsample_nearest1d upsample_nearest2d
    upsample_nearest3d
""")
# Of equal keys or indices, which one wins is left open.
_UNSETTLED = names("""
    sort topk kthvalue median nanmedian mode scatter index_put _index_put_impl _unsafe_index_put index_copy put
    max_unpool2d max_unpool3d
""")
# On integers too, these compute in floats or in narrow sums.
_ROUND_INTEGERS = ("upsample", "_upsample", "linspace", "logspace", "range", "histc", "_int_mm")
# They take a tensor's memory as it lies.
_REINTERPRET = names("as_strided as_strided_copy as_strided_scatter resize resize_as")
_CPU_STREAM = names("rand random randint randint_like randperm")


def _is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def reads_memory_order(operation: Any, arguments: Sequence[Any]) -> bool:
    """Asked before the call, which may change the tensor's strides."""
    name = base_name(operation)
    if name not in _REINTERPRET or arguments[0].is_contiguous():
        return False
    tensor, asked = arguments[0], arguments[2 if name == "as_strided_scatter" else 1 :]
    if name.startswith("resize"):
        return bool(tuple(getattr(asked[0], "shape", asked[0])) != tensor.shape)
    return (tuple(asked[0]), tuple(asked[1])) != (tensor.shape, tensor.stride())


def _chooses_by_layout(name: str, arguments: Sequence[Any], operands: Sequence[torch.Tensor], result: Any) -> bool:
    """Where the vector loop and the scalar loop of an exact operation disagree: at zeros of two signs, or at NaN."""
    if name in ("max", "min"):
        return isinstance(result, torch.Tensor)
    if name.startswith("clamp"):
        return len(operands) > 1
    if name == "hardtanh_backward":
        return bool(arguments[1].isnan().any())
    return name in ("maximum", "minimum", "amax", "amin")


def _is_settled(name: str, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> bool:
    """Whether a call of an operation that is not always exact leaves PyTorch no choice."""
    if name == "sort":
        return bool(options.get("stable"))
    if name.startswith(("adaptive_max_pool", "fractional_max_pool")) and name.endswith("d") and "backward" not in name:
        return bool(arguments[0].is_contiguous() and arguments[0].is_cpu and not arguments[0].requires_grad)
    if name == "sum":
        return bool(arguments[0].numel() == result.numel() and not arguments[0].is_complex())
    if name == "scatter" and "reduce" not in options and arguments[2].dim():
        places = arguments[2].sort(arguments[1]).values.movedim(arguments[1], 0)
        return not isinstance(arguments[3], torch.Tensor) or bool((places[1:] != places[:-1]).all())
    if name in ("index_put", "_index_put_impl") and not any(arguments[3:4]):
        return _puts_each_once(arguments[0], arguments[1], arguments[2], result)
    return name == "scatter" and "reduce" not in options


def _puts_each_once(target: torch.Tensor, indices: Sequence[Any], values: torch.Tensor, result: torch.Tensor) -> bool:
    """Whether no two values compete for a place in `index_put`, and none that needs a gradient is broadcast."""
    key = tuple([slice(None) if each is None else each for each in indices])
    if values.requires_grad and torch.is_grad_enabled() and values.numel() != target.detach()[key].numel():
        return False
    if values.numel() == 1 or all(each is None or each.dtype is torch.bool for each in indices):
        return True
    positions = torch.arange(result.numel(), device=result.device).view(result.shape)[key]
    return bool(torch.unique(positions).numel() == positions.numel())


def _objection_to_draw(name: str, arguments: Sequence[Any], results: Sequence[torch.Tensor]) -> str | None:
    # With replacement, multinomial searches one chain of sums for a fraction.
    searches = name == "multinomial" and arguments[1] > 1 and tuple(arguments[2:3]) == (True,)
    is_narrow = name == "rand" and results[0].dtype not in (torch.float32, torch.float64)
    if not (name in _CPU_STREAM or searches) or is_narrow or not results[0].is_cpu:
        return RANDOM
    return None if results[0].is_contiguous() else BY_MEMORY


def _is_scaled(name: str, arguments: Sequence[Any], options: dict[str, Any]) -> bool:
    """Whether a pointwise operation also multiplies, which may or may not be rounded by itself."""
    by_position = name in ("add", "sub", "rsub") and arguments[2:] not in ((), (1,))
    return bool(options.get("alpha", 1) != 1 or "decimals" in options or by_position)


def _has_exact_dtypes(name: str, operands: Sequence[torch.Tensor], dtypes: set[torch.dtype]) -> bool:
    """For a pointwise operation. Whether a number is first rounded to half precision depends on the device."""
    mixed = name in ("add", "sub", "rsub", "mul") and (len(operands) < 2 or len(dtypes) > 1)
    exact = {torch.float32, torch.float64, *([] if mixed else [torch.float16, torch.bfloat16])}
    if name in ("add", "sub", "neg") and not mixed:
        exact |= {torch.complex64, torch.complex128}
    return all(map(_is_whole, dtypes - exact))


def objection(operation: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> str | None:
    """Why this call, or its gradient, may change bits. None if it cannot."""
    if operation.namespace in BOOKKEEPING:
        return None
    name = base_name(operation)
    operands, results = [*tensors_in([*arguments, *options.values()])], [*tensors_in([result])]
    # The meta device has no values. Autograd adds on it to find a shape, and libraries build models on it.
    if results and all(tensor.is_meta for tensor in results):
        return None
    if torch.Tag.nondeterministic_seeded in operation.tags:
        return _objection_to_draw(name, arguments, results)
    dtypes = {tensor.dtype for tensor in operands + results}
    if any(tensor.is_quantized for tensor in operands + results):
        return None if name in _MOVES else ROUNDS
    if name.startswith("upsample_nearest") and name in _SPREADS:
        if not all(axis.whole_factor for axis in axes_of(*arguments) or ()):
            return CHOOSES
    elif name and name not in _UNSETTLED and not name.startswith(_ROUND_INTEGERS) and all(map(_is_whole, dtypes)):
        return ROUNDS if name == "arange" and any(type(each) is float for each in arguments) else None
    if _is_settled(name, arguments, options, result):
        return None
    if _chooses_by_layout(name, arguments, operands, result):
        return CHOOSES
    differentiated = [tensor for tensor in operands if tensor.requires_grad and torch.is_grad_enabled()]
    if name in _SPREADS:
        repeats = name not in ("expand", "as_strided") or may_overlap(tuple(result.shape), result.stride())
        return SUMS_GRADIENT if differentiated and repeats else None
    if name in _POINTWISE or name in ("copy", "fill"):
        if name in _POINTWISE and (
            _is_scaled(name, arguments, options) or not _has_exact_dtypes(name, operands, dtypes)
        ):
            return ROUNDS
        return SUMS_GRADIENT if any(tensor.numel() < results[0].numel() for tensor in differentiated) else None
    return None if name in _MOVES or name in _CREATES or name in _DECIDES else ROUNDS
