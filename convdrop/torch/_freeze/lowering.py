"""ATen's exact operations as elementwise primitives on views, which the passes can fuse or remove.

PyTorch has made the result, or is about to change it in place. Here it is only recorded how a program does the same.
"""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import Any

import torch

from convdrop._array import Array, Storage
from convdrop._backend import HOST, active_trace
from convdrop._core.dtypes import DType, bool_, float32, float64, int64, uint8
from convdrop._core.layout import MAX_RANK, may_overlap
from convdrop.torch import _compat
from convdrop.torch._aten import base_name, tensors_in
from convdrop.torch._crossing import DTYPES
from convdrop.torch._freeze.tensors import is_dense_on_host, is_lazy
from convdrop.torch._nearest import axes_of

# Each takes the result and then ATen's arguments. It raises `_Declined` before it has recorded anything.
_RULES: dict[str, Callable[..., None]] = {}
_FLOATS = (float32, float64)
_NUMBERS = (*_FLOATS, int64, uint8)
_ALL = (*_NUMBERS, bool_)
_RANGES = {bool_: range(2), uint8: range(256), int64: range(-(2**63), 2**63)}


class _Declined(Exception):
    """The operation stays in PyTorch."""


def _require(condition: object) -> None:
    if not condition:
        raise _Declined


def _rule(names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _array(tensor: torch.Tensor) -> Array:
    return Array(
        Storage(HOST, tensor, exposed=False),
        tensor.data_ptr(),
        tuple(tensor.shape),
        tensor.stride(),
        DTYPES[tensor.dtype],
    )


def _has_native_form(tensor: torch.Tensor) -> bool:
    # Splitting its axes may double its rank.
    return is_dense_on_host(tensor) and tensor.dtype in DTYPES and not is_lazy(tensor) and 2 * tensor.dim() <= MAX_RANK


def _number(value: Any, dtype: DType) -> float:
    """Where ATen would wrap it, cut it off, round it twice or raise, that is left to ATen."""
    _require(type(value) in (bool, int, float))
    if dtype in _FLOATS:
        _require(type(value) is float or abs(value) <= 2**53)
        return float(value)
    _require(type(value) is not float or value.is_integer())
    _require(int(value) in _RANGES[dtype])
    return int(value)


def _emit(name: str, dtype: DType, out: Array, *operands: Array | float) -> None:
    if out.size:
        apart = tuple([each.apart_from(out) if isinstance(each, Array) else each for each in operands])
        active_trace().record(HOST.elementwise, (name, dtype, out, apart))


def _converts_alike(source: DType, target: DType) -> bool:
    """A float beyond an integer's range saturates here, and not in ATen."""
    return source not in _FLOATS or target not in (int64, uint8)


def _move(out: Array, source: Array) -> None:
    _emit("copy" if source.dtype is out.dtype else f"to_{out.dtype}", source.dtype, out, source)


def _apply(name: str, out: Array, dtype: DType, operands: Sequence[Any], condition: Any = None) -> None:
    """With T = `dtype`, to which the operands are converted first, as in ATen."""
    values = [_array(each) if isinstance(each, torch.Tensor) else _number(each, dtype) for each in operands]
    flags = [] if condition is None else [_array(condition)]
    for each in [*flags, *values]:
        if isinstance(each, Array):
            _require(each.size and len(each.shape) <= len(out.shape))
    _require(all(each.dtype is bool_ for each in flags))
    _require(all(_converts_alike(each.dtype, dtype) for each in values if isinstance(each, Array)))
    converted = [each.copy(dtype) if isinstance(each, Array) and each.dtype is not dtype else each for each in values]
    _emit(name, dtype, out, *flags, *converted)


def _common(a: Any, b: Any) -> DType:
    dtype = torch.result_type(a, b)
    _require(dtype in DTYPES)
    return DTYPES[dtype]


# Arithmetic and comparisons.


def _binary(name: str, dtypes: Sequence[DType], swapped: bool = False) -> Callable[..., None]:
    def rule(out: Array, a: Any, b: Any, alpha: Any = 1) -> None:
        _require(alpha == 1 and _common(a, b) is out.dtype and out.dtype in dtypes)
        _apply(name, out, out.dtype, (b, a) if swapped else (a, b))

    return rule


def _comparison(name: str, swapped: bool = False) -> Callable[..., None]:
    def rule(out: Array, a: Any, b: Any) -> None:
        _require(out.dtype is bool_)
        _apply(name, out, _common(a, b), (b, a) if swapped else (a, b))

    return rule


def _unary(name: str, dtypes: Sequence[DType]) -> Callable[..., None]:
    def rule(out: Array, a: torch.Tensor, decimals: int = 0) -> None:
        _require(not decimals and DTYPES[a.dtype] is out.dtype and out.dtype in dtypes)
        _apply(name, out, out.dtype, (a,))

    return rule


_RULES.update(add=_binary("add", _NUMBERS), sub=_binary("sub", _NUMBERS), rsub=_binary("sub", _NUMBERS, swapped=True))
_RULES.update(mul=_binary("mul", _ALL), gt=_comparison("lt", swapped=True), ge=_comparison("le", swapped=True))
_RULES.update({name: _comparison(name) for name in ("eq", "ne", "lt", "le")})
_RULES.update({name: _unary(name, _NUMBERS) for name in ("neg", "abs", "sign", "relu")})
_RULES.update({name: _unary(name, _FLOATS) for name in ("floor", "ceil", "round")})
for _name in ("and", "or", "xor"):
    _RULES[f"bitwise_{_name}"] = _binary(f"bitwise_{_name}", (bool_, uint8, int64))
    _RULES[f"logical_{_name}"] = _binary(f"bitwise_{_name}", (bool_,))


@_rule("logical_not bitwise_not")
def _not(out: Array, a: torch.Tensor) -> None:
    _require(out.dtype is bool_)
    _apply("eq", out, DTYPES[a.dtype], (a, 0))


@_rule("isnan")
def _isnan(out: Array, a: torch.Tensor) -> None:
    _apply("ne", out, DTYPES[a.dtype], (a, a))


@_rule("clamp clamp_min")
def _clamp(out: Array, a: torch.Tensor, min: Any = None, max: Any = None) -> None:
    bounds = [each for each in (min, max) if each is not None]
    _require(
        bounds and DTYPES[a.dtype] is out.dtype and out.dtype in _NUMBERS and not any(map(torch.is_tensor, bounds))
    )
    _apply("maximum" if max is None else "minimum" if min is None else "clamp", out, out.dtype, (a, *bounds))


@_rule("clamp_max")
def _clamp_max(out: Array, a: torch.Tensor, max: Any) -> None:
    _clamp(out, a, None, max)


@_rule("where")
def _where(out: Array, condition: torch.Tensor, a: Any, b: Any) -> None:
    _apply("where", out, out.dtype, (a, b), condition)


@_rule("masked_fill")
def _masked_fill(out: Array, a: torch.Tensor, mask: torch.Tensor, value: Any) -> None:
    _require(not torch.is_tensor(value) or value.dtype is a.dtype)
    _apply("where", out, out.dtype, (value, a), mask)


# Copies.


@_rule("clone _to_copy")
def _clone(out: Array, source: torch.Tensor, **how: Any) -> None:
    _require(source.numel() and source.dim() <= len(out.shape) and _converts_alike(DTYPES[source.dtype], out.dtype))
    _move(out, _array(source))


@_rule("copy fill")
def _copy(out: Array, target: torch.Tensor, source: Any, non_blocking: bool = False) -> None:
    if isinstance(source, torch.Tensor):
        _clone(out, source)
    else:
        _emit("copy", out.dtype, out, _number(source, out.dtype))


@_rule("zero")
def _zero(out: Array, target: torch.Tensor) -> None:
    _copy(out, target, 0)


@_rule("cat")
def _cat(out: Array, parts: Sequence[torch.Tensor], dim: int = 0) -> None:
    start, axis = 0, dim % len(out.shape)
    for part in [_array(each) for each in parts if each.numel()]:
        _move(out.narrowed(axis, range(start, start + part.shape[axis])), part)
        start += part.shape[axis]


@_rule("slice_backward")
def _slice_backward(out: Array, gradient: torch.Tensor, sizes: Any, dim: int, start: int, end: int, step: int) -> None:
    _require(gradient.numel())
    _emit("copy", out.dtype, out, 0)
    _move(out.narrowed(dim % len(out.shape), range(out.shape[dim])[start:end:step]), _array(gradient))


@_rule("select_backward")
def _select_backward(out: Array, gradient: torch.Tensor, sizes: Any, dim: int, index: int) -> None:
    start = index % out.shape[dim]
    _slice_backward(out, gradient.unsqueeze(dim % len(out.shape)), sizes, dim, start, start + 1, 1)


@_rule("stack")
def _stack(out: Array, parts: Sequence[torch.Tensor], dim: int = 0) -> None:
    _cat(out, [each.unsqueeze(dim) for each in parts], dim)


@_rule("constant_pad_nd")
def _constant_pad(out: Array, input: torch.Tensor, pad: Sequence[int], value: Any = 0) -> None:
    source, interior, number = _array(input), out, _number(value, out.dtype)
    for at, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = input.dim() - 1 - at
        kept = range(max(-before, 0), source.shape[axis] - max(-after, 0))
        source = source.narrowed(axis, kept)
        interior = interior.narrowed(axis, range(max(before, 0), max(before, 0) + len(kept)))
    _require(source.size)
    if interior.shape != out.shape:
        _emit("copy", out.dtype, out, number)
    _move(interior, source)


# Along one axis: the places in the result, and those that they are read from. A single one is read for all.
_Piece = tuple[range, range]


def _in_pieces(out: Array, source: Array, pieces: dict[int, list[_Piece]]) -> None:
    for chosen in product(*[[piece for piece in each if piece[0]] for each in pieces.values()]):
        target, part = out, source
        for axis, (places, sources) in zip(pieces, chosen, strict=True):
            target, part = target.narrowed(axis, places), part.narrowed(axis, sources)
        _move(target, part)


def _margins(reflects: bool) -> Callable[..., None]:
    def rule(out: Array, input: torch.Tensor, padding: Sequence[int]) -> None:
        _require(min(padding) >= 0)
        pieces = {}
        for at, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
            size = input.shape[-1 - at]
            first = range(before, 0, -1) if reflects else range(1)
            last = range(size - 2, size - 2 - after, -1) if reflects else range(size - 1, size)
            end = before + size
            pieces[input.dim() - 1 - at] = [
                (range(before, end), range(size)),
                (range(before), first),
                (range(end, end + after), last),
            ]
        _in_pieces(out, _array(input), pieces)

    return rule


@_rule("flip")
def _flip(out: Array, input: torch.Tensor, dims: Sequence[int]) -> None:
    _require(input.dim())
    places = {dim % input.dim(): range(input.shape[dim]) for dim in dims}
    _in_pieces(out, _array(input), {axis: [(each, each[::-1])] for axis, each in places.items()})


@_rule("roll")
def _roll(out: Array, input: torch.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> None:
    _require(input.dim() and len({dim % input.dim() for dim in dims}) == len(shifts))
    pieces = {}
    for dim, shift in zip(dims, shifts, strict=True):
        size = input.shape[dim]
        moved = shift % size
        pieces[dim % input.dim()] = [
            (range(moved, size), range(size - moved)),
            (range(moved), range(size - moved, size)),
        ]
    _in_pieces(out, _array(input), pieces)


def _split(array: Array, factors: Sequence[Sequence[int]]) -> Array:
    """Each axis as several, from the outermost."""
    strides = [
        stride * prod(sizes[at + 1 :])
        for stride, sizes in zip(array.strides, factors, strict=True)
        for at in range(len(sizes))
    ]
    return array.view(tuple([size for sizes in factors for size in sizes]), tuple(strides))


def _upsample_nearest(out: Array, input: torch.Tensor, *sizes: Any, **scales: Any) -> None:
    axes = axes_of(input, *sizes) or []
    _require(axes and not scales and all(axis.whole_factor for axis in axes))
    leading = [(size,) for size in input.shape[:2]]
    target = _split(out, [*leading, *[(axis.before, axis.after // axis.before) for axis in axes]])
    _move(target, _split(_array(input), [*leading, *[(axis.before, 1) for axis in axes]]).broadcast_to(target.shape))


for _rank in (1, 2, 3):
    _RULES[f"reflection_pad{_rank}d"], _RULES[f"replication_pad{_rank}d"] = _margins(True), _margins(False)
    _RULES[f"upsample_nearest{_rank}d"] = _upsample_nearest


@_rule("repeat")
def _repeat(out: Array, input: torch.Tensor, repeats: Sequence[int]) -> None:
    _require(2 * len(repeats) <= MAX_RANK)
    source = _array(input).broadcast_to((1,) * (len(repeats) - input.dim()) + tuple(input.shape))
    target = _split(out, list(zip(repeats, source.shape, strict=True)))
    _move(target, _split(source, [(1, size) for size in source.shape]).broadcast_to(target.shape))


def _shuffled(coarse: Array, fine: Array, factor: int) -> tuple[Array, Array]:
    """Both as (..., C, H, factor, W, factor)."""
    leading, (channels, height, width) = [(size,) for size in coarse.shape[:-3]], coarse.shape[-3:]
    order = (*range(len(leading)), *[len(leading) + axis for axis in (0, 3, 1, 4, 2)])
    deep = _split(coarse, [*leading, (channels // factor**2, factor, factor), (height,), (width,)])
    return deep.permuted(order), _split(fine, [*leading, (channels // factor**2,), (height, factor), (width, factor)])


@_rule("pixel_shuffle")
def _pixel_shuffle(out: Array, input: torch.Tensor, factor: int) -> None:
    source, target = _shuffled(_array(input), out, factor)
    _move(target, source)


@_rule("pixel_unshuffle")
def _pixel_unshuffle(out: Array, input: torch.Tensor, factor: int) -> None:
    _move(*_shuffled(out, _array(input), factor))


@_rule("channel_shuffle")
def _channel_shuffle(out: Array, input: torch.Tensor, groups: int) -> None:
    batch, channels, *rest = out.shape
    source = _split(_array(input), [(batch,), (groups, channels // groups), *[(size,) for size in rest]])
    target = _split(out, [(batch,), (channels // groups, groups), *[(size,) for size in rest]])
    _move(target, source.permuted((0, 2, 1, *range(3, len(source.shape)))))


def record(operation: Any, arguments: Sequence[Any], options: dict[str, Any], results: Sequence[torch.Tensor]) -> bool:
    """False if the operation has no native form for these operands."""
    rule = _RULES.get(base_name(operation))
    if rule is None or len(results) != 1 or not all(map(_has_native_form, tensors_in([*results, *arguments]))):
        return False
    out = _array(results[0])
    if may_overlap(out.shape, out.strides):
        return False
    try:
        if out.size:
            rule(out, *arguments, **options)
    except _Declined:
        return False
    return True


_FILLS = {"zeros": 0, "zero": 0, "ones": 1, "full": "fill_value", "fill": "value", "scalar_tensor": "s"}


def fill_value(operation: Any, arguments: Sequence[Any], options: dict[str, Any], result: torch.Tensor) -> float | None:
    """The number that the operation puts in every element of its result, if that is all it does."""
    name = (
        str(operation.overloadpacket).removeprefix("aten.").removeprefix("new_").removesuffix("_like").removesuffix("_")
    )
    if (
        name not in _FILLS
        or "out" in options
        or not _has_native_form(result)
        or may_overlap(tuple(result.shape), result.stride())
    ):
        return None
    source = _FILLS[name]
    try:
        value = _compat.named_arguments(operation, arguments, options)[source] if isinstance(source, str) else source
        return _number(value, DTYPES[result.dtype])
    except _Declined:
        return None
