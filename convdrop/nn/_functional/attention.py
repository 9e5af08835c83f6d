"""Attention. It builds the whole matrix of scores, so that each softmax has one order of summation."""

from math import inf, sqrt

from convdrop._backend import StandardFloatMode
from convdrop._core import layout
from convdrop._core.arguments import flag, number
from convdrop._core.dtypes import bool_, int64
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import as_floats, as_tensor, common_dtype
from convdrop._functions.products import multiplied
from convdrop._host import upload
from convdrop._ops.operands import check_same_device
from convdrop._random import Generator
from convdrop._tensor import Tensor
from convdrop.nn._functional.dropout import drop, probability
from convdrop.nn._functional.operands import Same, TensorLike, as_partner, returned

_CALL = "scaled_dot_product_attention"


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


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    # The product with the values reads the scores in the layout in which this one writes them.
    scores = multiplied("matmul", query, key.transpose(-2, -1), row_major=False) * scale
    if is_causal:
        backend = scores._array.storage.backend
        rows, columns = (scores._of(upload(_CALL, range(size), int64, backend)) for size in scores.shape[-2:])
        scores = where(columns <= rows.unsqueeze(1), scores, -inf)
    if mask is None or not scores.numel():
        return scores.softmax(-1)
    scores = where(mask, scores, -inf) if mask.dtype is bool_ else scores + mask
    # As in PyTorch, a query whose keys are all masked gives zeros, where softmax would give NaN.
    all_masked = scores.detach().amax(-1, True) == -inf
    if scores.requires_grad:
        scores = where(all_masked, 0, scores)  # keeps that NaN out of the gradients
    return where(all_masked, 0, scores.softmax(-1))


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
    weights = _weights(q, k, mask, is_causal, scale)
    if p:
        weights = drop(_CALL, 0, weights, p, True, False, generator, sample_offset)
    return returned(weights @ v, query, key, value, attn_mask)
