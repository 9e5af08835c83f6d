"""Attention, and its rotary positions."""

from collections.abc import Sequence
from functools import reduce
from math import inf, sqrt

from convdrop._core.dtypes import bool_
from convdrop._creation import arange
from convdrop._functions.arithmetic import where
from convdrop._functions.scattering import embedding
from convdrop._functions.shapes import cat, stack
from convdrop._tensor import Tensor
from convdrop.nn._functional.attention import grouped_attention
from convdrop.nn._functional.padding import pad
from convdrop.onnx._operators.checks import chosen, require
from convdrop.onnx._operators.table import operator


def _by_heads(x: Tensor, heads: int | None) -> Tensor:
    """(N, heads, L, E), from that or from (N, L, heads * E)."""
    require(x.ndim == 4 or (x.ndim == 3 and heads), "an input must have 4 axes, or 3 and a count of heads.")
    return x if x.ndim == 4 or not heads else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def _as_given(y: Tensor, x: Tensor) -> Tensor:
    return y if x.ndim == 4 else y.transpose(1, 2).flatten(2)


def _mask(given: Tensor | None, limits: list[Tensor], keys: int, like: Tensor) -> Tensor | None:
    """Flags if it can be, and otherwise what is added to the scores."""
    if given is not None:
        require(given.ndim and given.shape[-1] <= keys, "the mask must have at most one column for each key.")
        given = given if given.dtype is bool_ else given.to(like.dtype)
        if given.shape[-1] < keys:
            given = pad(given, [0, keys - given.shape[-1]], value=False if given.dtype is bool_ else -inf)
    if not limits:
        return given
    allowed = reduce(Tensor.__and__, limits)
    return allowed if given is None else allowed & given if given.dtype is bool_ else where(allowed, given, -inf)


@operator("Attention", has_products=True, ignored=["softmax_precision"])
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    outputs: int,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Sequence[Tensor]:
    q, k, v = _by_heads(query, q_num_heads), _by_heads(key, kv_num_heads), _by_heads(value, kv_num_heads)
    require((past_key is None) == (past_value is None), "past_key and past_value go together.")
    rows, limits = arange(q.shape[2], device=q.device).unsqueeze(1), []
    if past_key is not None and past_value is not None:
        k, v = cat([past_key, k], 2), cat([past_value, v], 2)
        rows = rows + past_key.shape[2]
    columns = arange(k.shape[2], device=q.device)
    if lengths is not None:
        ends = lengths.reshape(len(q), 1, 1, 1)
        rows = rows + (ends - q.shape[2]) if past_key is None else rows
        limits.append(columns < ends)
    if is_causal or right_window_size >= 0:
        limits.append(columns - rows <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        limits.append(rows - columns <= left_window_size)
    mask = _mask(attn_mask, limits, k.shape[2], q)
    if not softcap and outputs < 4:
        y = grouped_attention(q, k, v.to(q.dtype), mask, enable_gqa=q.shape[1] != k.shape[1], scale=scale)
        return _as_given(y, query), k, v

    require(k.shape[1] and not q.shape[1] % k.shape[1], "the keys' heads must divide those of the queries.")
    heads = arange(q.shape[1], device=q.device) // (q.shape[1] // k.shape[1])
    stages = [q @ k[:, heads].transpose(2, 3) * (1 / sqrt(q.shape[3]) if scale is None else scale)]
    stages.append((stages[0] / softcap).tanh() * softcap if softcap else stages[0])
    stages.append(
        stages[1] if mask is None else where(mask, stages[1], -inf) if mask.dtype is bool_ else stages[1] + mask
    )
    stages.append(where(stages[2].amax(3, True) == -inf, 0, stages[2].softmax(3)))
    shown = stages[chosen("qk_matmul_output_mode", qk_matmul_output_mode, range(4))]
    return _as_given(stages[3] @ v[:, heads].to(q.dtype), query), k, v, shown


@operator("RotaryEmbedding")
def rotary_embedding(
    input: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    rotary_embedding_dim: int,
    interleaved: int,
    num_heads: int | None = None,
) -> Tensor:
    x = _by_heads(input, num_heads)
    half = (rotary_embedding_dim or x.shape[3]) // 2
    cos, sin = ((each if positions is None else embedding(each, positions)).unsqueeze(1) for each in (cosines, sines))
    fits = 0 < 2 * half <= x.shape[3] and cos.shape == sin.shape and cos.shape[3:] == (half,)
    require(fits, "the caches need one angle for each pair of rotated elements.")
    rotated = x[..., : 2 * half]
    a, b = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, 3)
    pair = [cos * a - sin * b, sin * a + cos * b]
    return _as_given(cat([stack(pair, 4 if interleaved else 3).flatten(3), x[..., 2 * half :]], 3), input)
