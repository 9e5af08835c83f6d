"""Attention. It builds whole rows of scores, so that each softmax has one order of summation."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod, sqrt
from typing import Any, NamedTuple

from convdrop._backend import StandardFloatMode
from convdrop._core import layout
from convdrop._core.arguments import flag, number
from convdrop._core.dtypes import bool_, int64
from convdrop._engine import gradients
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import as_floats, as_tensor, common_dtype
from convdrop._functions.products import multiplied
from convdrop._functions.shapes import cat
from convdrop._graph.mode import enable_grad, no_grad, state
from convdrop._graph.record import record_jointly
from convdrop._host import upload
from convdrop._ops.checks import check_same_device
from convdrop._ops.regions import narrow
from convdrop._program.calls import on_host
from convdrop._random import Generator
from convdrop._tensor import Tensor
from convdrop.nn._functional.dropout import drop, probability
from convdrop.nn._functional.tensor_like import Same, TensorLike, as_partner, returned

_CALL = "scaled_dot_product_attention"
# The most scores in a block, and the most that a gradient saves rather than computes again.
_MOST_SCORES, _MOST_SAVED_SCORES = 1 << 22, 1 << 25
# Replaces both limits where whole heads can be taken one after another, since this many scores stay in the cache.
_MOST_SCORES_BY_HEADS = 1 << 19
# A block's graph holds several arrays as large as its scores, so a block that is differentiated is this much smaller.
_ARRAYS_IN_A_GRAPH = 4


def _check_operands(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    if min(query.ndim, key.ndim, value.ndim) < 2 or (query.shape[-1], value.shape[-2]) != key.shape[:-3:-1]:
        raise ValueError(
            f"{_CALL}: query {query.shape}, key {key.shape} and value {value.shape} do not fit. "
            "Pass (..., L, E), (..., S, E) and (..., S, V)."
        )
    scores = (*layout.broadcast_shapes(_CALL, query.shape[:-2], key.shape[:-2]), query.shape[-2], key.shape[-2])
    if mask is not None:
        check_same_device(_CALL, "query", query, "attn_mask", mask)
        if mask.dtype is not bool_ and not (mask.is_floating_point() and common_dtype([query, mask]) is query.dtype):
            raise TypeError(f"{_CALL}: attn_mask has dtype {mask.dtype}. Pass bools, or floats of {query.dtype}.")
        scores = layout.broadcast_shapes(_CALL, scores, mask.shape)
    layout.broadcast_shapes(_CALL, scores[:-2], value.shape[:-2])


class _Scoring(NamedTuple):
    is_causal: bool
    scale: float


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, scoring: _Scoring, offset: int) -> Tensor:
    """`offset` is the index of the first query, less that of the first key."""
    # The product with the values reads the scores in the layout in which this one writes them.
    scores = multiplied("matmul", query, key.transpose(-2, -1), row_major=False, saves_copies=False) * scoring.scale
    if scoring.is_causal:
        backend = scores._array.storage.backend
        rows, columns = (scores._of(upload(_CALL, range(size), int64, backend)) for size in scores.shape[-2:])
        scores = where(columns <= rows.unsqueeze(1) + offset, scores, -inf)
    if mask is None or not scores.numel():
        return scores
    return where(mask, scores, -inf) if mask.dtype is bool_ else scores + mask


def _weighted(weights: Tensor, value: Tensor) -> Tensor:
    return multiplied("matmul", weights, value, saves_copies=False)


def _zeroed(all_masked: Tensor | None, x: Tensor) -> Tensor:
    """As in PyTorch, a query whose keys are all masked gives zeros, where softmax would give NaN."""
    return x if all_masked is None else where(all_masked, 0, x)


def _all_masked(scores: Tensor, mask: Tensor | None) -> Tensor | None:
    return None if mask is None or not scores.numel() else scores.detach().amax(-1, True) == -inf


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, scoring: _Scoring, first_row: int = 0) -> Tensor:
    scores = _scores(query, key, mask, scoring, first_row)
    all_masked = _all_masked(scores, mask)
    # Zeroing the scores as well keeps NaN out of the gradients.
    return _zeroed(all_masked, (_zeroed(all_masked, scores) if scores.requires_grad else scores).softmax(-1))


def _blocks(x: Tensor, other: Tensor, arrays: int = 1) -> list[slice]:
    """Cuts the rows of `x` so that `arrays` copies of a block's scores with all rows of `other` fit the limit."""
    batch = prod(layout.broadcast_shapes(_CALL, x.shape[:-2], other.shape[:-2]))
    rows = max(_MOST_SCORES // (arrays * batch * other.shape[-2]), 1)
    return [slice(first, first + rows) for first in range(0, x.shape[-2], rows)]


def _narrowed(x: Tensor | None, axis: int, part: slice) -> Tensor | None:
    """`axis` counts from the end. An operand that is broadcast along it stays whole."""
    if x is None or x.ndim < -axis or x.shape[axis] == 1:
        return x
    return narrow(x, x.ndim + axis, part)


def _has_own_heads(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether each matrix of scores has its own queries, keys and values, so that no gradient sums over several."""
    batch = q.shape[:-2]
    fits_mask = mask is None or layout.broadcast_shapes(_CALL, batch, mask.shape[:-2]) == batch
    return batch == k.shape[:-2] == v.shape[:-2] and fits_mask and min(*k.shape[-2:], v.shape[-1]) > 1


def _by_heads(function: Callable[..., Sequence[Any]], q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Sequence[Any]:
    """The results of `function` on a few heads at a time. The first of `others` is the mask."""
    axis = next((at - q.ndim for at, size in enumerate(q.shape[:-2]) if size > 1), None)
    count = prod(q.shape[:-1]) * k.shape[-2]
    if axis is None or count <= _MOST_SCORES_BY_HEADS or not _has_own_heads(q, k, v, others[0]):
        return function(q, k, v, *others)
    step, parts = max(_MOST_SCORES_BY_HEADS * q.shape[axis] // count, 1), []
    for first in range(0, q.shape[axis], step):
        operands: list[Any] = [_narrowed(each, axis, slice(first, first + step)) for each in (q, k, v, *others)]
        parts.append(_by_heads(function, *operands))
    return [None if each[0] is None else cat(each, axis) for each in zip(*parts, strict=True)]


def _by_blocks(scoring: _Scoring, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Tensor]:
    parts = [_weights(q[..., rows, :], k, _narrowed(mask, -2, rows), scoring, rows.start) @ v for rows in _blocks(q, k)]
    return parts if len(parts) == 1 else [cat(parts, -2)]


def _recomputed_gradients(
    scoring: _Scoring, cotangent: Tensor, wanted: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Sequence[Tensor | None]:
    """Computes the scores again. The gradients have the bits that one saved graph would give."""
    if state.recording:
        return _through_graph(scoring, wanted, [each.view(each.shape) for each in (q, k, v)], mask, cotangent, True)
    return _by_heads(
        partial(_gradients_of_heads, scoring, wanted), q.detach(), k.detach(), v.detach(), mask, cotangent.detach()
    )


def _through_graph(
    scoring: _Scoring,
    wanted: Sequence[bool],
    operands: list[Tensor],
    mask: Tensor | None,
    cotangent: Tensor,
    is_recorded: bool,
) -> list[Tensor | None]:
    with enable_grad():
        result = _weighted(_weights(operands[0], operands[1], mask, scoring), operands[2])
    chosen = [each for each, needed in zip(operands, wanted, strict=True) if needed]
    found = iter(gradients(_CALL, [result], [cotangent], chosen, None, is_recorded))
    return [next(found) if needed else None for needed in wanted]


def _gradients_of_heads(
    scoring: _Scoring, wanted: Sequence[bool], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cotangent: Tensor
) -> list[Tensor | None]:
    """With too many scores for one graph, it makes two passes, so that no gradient's sum is cut.

    Blocks of queries give their own gradient, and each softmax's shift, total and the total's gradient. With those,
    blocks of keys give the gradients of the keys and the values.
    """
    if len(_blocks(q, k)) == 1:
        leaves = [each.detach().requires_grad_(needed) for each, needed in zip((q, k, v), wanted, strict=True)]
        return _through_graph(scoring, wanted, leaves, mask, cotangent, False)
    by_rows, by_keys = list[Sequence[Any]](), list[Sequence[Any]]()
    with enable_grad():
        for rows in _blocks(q, k, _ARRAYS_IN_A_GRAPH):
            queries, row_mask = q[..., rows, :].detach().requires_grad_(), _narrowed(mask, -2, rows)
            scores = _scores(queries, k, row_mask, scoring, rows.start)
            all_masked = _all_masked(scores, row_mask)
            scores = _zeroed(all_masked, scores)
            shift = scores.detach().amax(-1, True)
            powers = (scores - shift).exp()
            total = powers.sum(-1, True)
            result, seed = _weighted(_zeroed(all_masked, powers / total), v), cotangent[..., rows, :].detach()
            of_rows = gradients(_CALL, [result], [seed], [queries, total], None, False)
            by_rows.append([*of_rows, shift, total.detach(), all_masked])
        *parts, flags = zip(*by_rows, strict=True)
        of_q, of_total, shift, total = (cat(each, -2) for each in parts)
        all_masked = None if mask is None else cat(flags, -2)
        for columns in _blocks(k, q, _ARRAYS_IN_A_GRAPH) if wanted[1] or wanted[2] else ():
            keys, values = (each[..., columns, :].detach().requires_grad_() for each in (k, v))
            scores = _scores(q, keys, _narrowed(mask, -1, columns), scoring, -columns.start)
            powers = (_zeroed(all_masked, scores) - shift).exp()
            results = [_zeroed(all_masked, powers / total) @ values, powers.sum(-1, True)]
            by_keys.append(gradients(_CALL, results, [cotangent.detach(), of_total], [keys, values], None, False))
    return [of_q, *[cat(each, -2) for each in zip(*by_keys, strict=True)]] if by_keys else [of_q, None, None]


def scaled_dot_product_attention(
    query: Same,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    generator: Generator | None = None,
    sample_offset: int = 0,
) -> Same:
    """`dropout(softmax(query @ key.T * scale + attn_mask)) @ value`. By default, `scale` is `1 / sqrt(E)`.

    A mask of bools is true where a query may see a key. With `is_causal`, query i sees keys 0 to i.
    """
    q = as_floats(_CALL, "query", query)
    k, v = as_partner(_CALL, "key", key, "query", q), as_partner(_CALL, "value", value, "query", q)
    mask = None if attn_mask is None else as_tensor(_CALL, "attn_mask", attn_mask)
    _check_operands(q, k, v, mask)
    p, is_causal = probability(_CALL, dropout_p), flag(_CALL, "is_causal", is_causal)
    with StandardFloatMode():
        scale = 1 / sqrt(max(q.shape[-1], 1)) if scale is None else number(_CALL, "scale", scale)
    scoring, batch = _Scoring(is_causal, scale), prod(layout.broadcast_shapes(_CALL, q.shape[:-2], k.shape[:-2]))
    count = batch * q.shape[-2] * k.shape[-2]
    learns_mask = state.recording and mask is not None and mask.requires_grad
    is_recorded = state.recording and (q.requires_grad or k.requires_grad or v.requires_grad)
    most = _MOST_SAVED_SCORES if is_recorded else _MOST_SCORES
    if count > (min(most, _MOST_SCORES_BY_HEADS) if _has_own_heads(q, k, v, mask) else most) and not (p or learns_mask):
        if is_recorded and count <= most and batch > 1:
            # In the bridge, second derivatives are grouped by whether an operand is saved as it is or as a copy.
            q, k, v = q.clone(), k.clone(), v.clone()
        with no_grad():
            (values,) = _by_heads(partial(_by_blocks, scoring), on_host(q), on_host(k), on_host(v), on_host(mask))
        operands: dict[str, Tensor | None] = {"query": q, "key": k, "value": v}
        result = record_jointly(_CALL, values._array, operands, partial(_recomputed_gradients, scoring), q, k, v, mask)
        return returned(result, query, key, value, attn_mask)
    weights = _weights(q, k, mask, scoring)
    if p:
        weights = drop(_CALL, 0, weights, p, True, False, generator, sample_offset)
    return returned(_weighted(weights, v), query, key, value, attn_mask)


def grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, *rest: Any, enable_gqa: bool, **options: Any
) -> Tensor:
    """With `enable_gqa`, each head of the keys and values serves several neighbouring heads of the queries."""

    def repeated(x: Tensor) -> Tensor:
        if min(query.ndim, x.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
            raise ValueError(f"{_CALL}: the heads of {x.shape} must divide those of query {query.shape}, on axis -3.")
        copies = x.unsqueeze(-3).expand(*x.shape[:-2], query.shape[-3] // x.shape[-3], *x.shape[-2:])
        return copies.flatten(-4, -3)

    key, value = (repeated(key), repeated(value)) if enable_gqa else (key, value)
    return scaled_dot_product_attention(query, key, value, *rest, **options)
