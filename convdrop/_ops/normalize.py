"""Normalisation, by given moments or by those that moments.py measures. In every rule, `c` is the cotangent.

Each function first offers the whole job to the backend. The operators that follow a refusal define the bits.
`del` frees a refused call's results before those operators allocate theirs.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from convdrop._array import Array, elementwise
from convdrop._backend import active_trace
from convdrop._core.layout import Shape, is_dense, reduced_shape
from convdrop._graph.mode import Recording, state
from convdrop._graph.record import record_jointly
from convdrop._graph.variable import V
from convdrop._ops.arithmetic import add, constant, div, mul, neg, rsqrt
from convdrop._ops.moments import centered_product, count_of, inverse_deviation, moments, rescaled_product
from convdrop._ops.operator import Operator, evaluated
from convdrop._ops.views import broadcast_axes, reshape, sum_axes, sum_to

# With a smaller plane or input, a copy of the moments for each channel would cost more than it saves.
_LEAST_REPEATED_PLANE, _LEAST_REPEATED_INPUT = 8, 1 << 13

# (x - mean) * scale + shift
_normalize: Operator = Operator(
    "normalize",
    x=lambda c, scale: mul(c, scale),
    mean=lambda c, scale: neg(mul(c, scale)),
    scale=lambda c, x, mean: centered_product(c, x, mean, 1),
    shift=lambda c: c,
)
# (a * scale + (x - mean) * slope) * rescale + shift. The kernel is handed `scale * rescale`.
_normalize_backward: Operator = Operator(
    "normalize_backward",
    a=lambda c, scale, rescale: rescaled_product(c, scale, rescale),
    scale=lambda c, a, rescale: rescaled_product(c, a, rescale),
    x=lambda c, slope, rescale: rescaled_product(slope, c, rescale),
    mean=lambda c, slope, rescale: neg(rescaled_product(slope, c, rescale)),
    slope=lambda c, x, mean, rescale: centered_product(c, x, mean, rescale),
    shift=lambda c: c,
    rescale=None,
)


def _times_weight(inverse: V, weight: V | None, affine: Shape) -> V:
    return inverse if weight is None else mul(inverse, reshape(weight, affine))


def _shaped(x: V | None, shape: Shape) -> V | None:
    return None if x is None else reshape(x, shape)


def _array(x: V | None) -> Array | None:
    return None if x is None else x._array


def _repeated(x: V, shape: Shape) -> V:
    """`x` repeated in memory. It is a product with 1, since a frozen model would read a copy's source in its place."""
    array = x._array
    if array.shape == shape:
        return x
    return x._of(Array.empty(array.storage.backend, array.dtype, shape).assign("mul", array, 1))


def channel_shape(x: V) -> Shape:
    return (1, x._array.shape[1]) + (1,) * (len(x._array.shape) - 2)


def _is_recorded(*operands: V | None) -> bool:
    return state.recording and any(each is not None and each._requires_grad for each in operands)


def normalize_channels(x: V, mean: V, variance: V, weight: V | None, bias: V | None, eps: float) -> V:
    """By the given moments. `x` is (N, C, ...), and the others are (C,)."""
    array, given, affine = x._array, (mean._array, variance._array), (_array(weight), _array(bias))
    if array.size and not _is_recorded(x, mean, variance, weight, bias):
        out = array.empty_like()
        if array.storage.backend.batch_norm(out, array, given, affine, eps, False):
            return x._of(out)
    shape = channel_shape(x)
    center, inverse = reshape(mean, shape), rsqrt(add(reshape(variance, shape), eps))
    scale, shift = _times_weight(inverse, weight, shape), _shaped(bias, shape)
    if not (array.size and _is_recorded(scale)) or _is_recorded(center):
        return _normalize(x, center, scale, 0 if shift is None else shift)
    out, backend = array.empty_like(), array.storage.backend
    # `batch_norm` would spend a launch on the scales, which are here already.
    if backend.is_launch_bound or not (
        _may_run_at_once() and backend.batch_norm(out, array, given, affine, eps, False)
    ):
        out.assign("normalize", array, center._array, scale._array, 0 if shift is None else shift._array)
    saved = x, center, scale if x._requires_grad else None
    return record_jointly("normalize", out, {"x": x, "scale": scale, "shift": shift}, _channel_gradients, *saved)


def _channel_gradients(c: V, wanted: Sequence[bool], x: V, mean: V, scale: V | None) -> list[V | None]:
    """The rules of `_normalize`, which a backend may take in one pass."""
    array, shape = x._array, mean._array.shape
    if wanted[1] and not state.recording and _may_run_at_once():
        found, channels = _empty_gradients(wanted, array, shape[1:2]), mean._array.reshaped(shape[1:2])
        factors = channels if scale is None else scale._array.reshaped(shape[1:2])
        if array.storage.backend.normalize_backward(found, c._array, array, channels, factors):
            return _as_variables(x, found, array.shape, shape, shape)
        del found
    by_input, by_scale = mul(c, scale) if wanted[0] and scale is not None else None, None
    if wanted[1] and not state.recording and (axes := broadcast_axes(shape, array.shape)):
        by_scale = centered_product.summed(axes, c, x, mean, constant(1, x))
    elif wanted[1]:
        by_scale = sum_to(centered_product(c, x, mean, 1), shape)
    return [by_input, by_scale, sum_to(c, shape) if wanted[2] else None]


def _empty_gradients(wanted: Sequence[bool], x: Array, shape: Shape) -> list[Array | None]:
    """Of the input, and of a weight and a bias of this shape."""
    others = [Array.empty(x.storage.backend, x.dtype, shape) if needed else None for needed in wanted[1:]]
    return [x.empty_like() if wanted[0] else None, *others]


def _as_variables(x: V, found: Sequence[Array | None], *shapes: Shape) -> list[V | None]:
    """Variables of the gradients that a backend has written."""
    return [None if each is None else x._of(each.reshaped(shape)) for each, shape in zip(found, shapes, strict=True)]


def _may_run_at_once() -> bool:
    """Not in the trace of a whole model: its passes choose the layouts later, and need separate operators for that."""
    trace = active_trace()
    return trace is None or not trace.chooses_layouts


class _Standardization(NamedTuple):
    axes: Shape
    affine: Shape  # of the weight and bias, when they broadcast against the input
    by_channel: bool  # whether it is batch norm, which a backend may do at once
    eps: float
    parameter_shape: Shape  # in which the weight and bias were passed, or () without them

    @property
    def is_grouped(self) -> bool:
        """Whether it is group or instance norm, which a backend may do at once too."""
        return self.axes == (2, 3) and len(self.affine) == 4 and self.affine[3] == 1 and 0 not in self.affine

    def _by_group(self, vector: V | None) -> Array | None:
        return None if vector is None else vector._array.reshaped(self.affine[1:3])

    def forward(self, x: V, weight: V | None, bias: V | None) -> tuple[Array, list[Array]]:
        """The result, and the mean, the sum of squares and `rescale` as vectors."""
        array, backend = x._array, x._array.storage.backend
        if self.by_channel and _may_run_at_once():
            out, measured = array.empty_like(), [Array.empty(backend, array.dtype, array.shape[1:2]) for _ in range(3)]
            if backend.batch_norm(out, array, measured, (_array(weight), _array(bias)), self.eps, True):
                return out, measured
            del out
        elif self.is_grouped and array.size and _may_run_at_once():
            out, measured = array.empty_like(), [Array.empty(backend, array.dtype, array.shape[:2]) for _ in range(3)]
            if backend.group_norm(out, array, measured, (self._by_group(weight), self._by_group(bias)), self.eps):
                return out, [each.reshaped((each.size,)) for each in measured]
            del out
        with Recording(False):
            mean, squares, rescale = moments(x, self.axes, self.eps)
            inverse = inverse_deviation(squares, count_of(x, self.axes), self.eps, rescale)
            result = self._normalized(x, mean, inverse, rescale, weight, bias)
        return result, [each._array.reshaped((each._array.size,)) for each in (mean, squares, rescale)]

    def _normalized(self, x: V, mean: V, inverse: V, rescale: V, weight: V | None, bias: V | None) -> Array:
        array, affine = x._array, self.affine
        if weight is not None and affine[-1] > 1 and len(affine) - 1 in self.axes:
            # In layer norm, the scales would be an array as large as `x`.
            shift = 0 if bias is None else reshape(bias, affine)._array
            factors = inverse._array, reshape(weight, affine)._array, rescale._array
            return elementwise("normalize_weighted", array, mean._array, *factors, shift)
        scale = mul(_times_weight(inverse, weight, affine), rescale)
        mean, scale = self._per_channel(x, mean), self._per_channel(x, scale)
        return _normalize(x, mean, scale, 0 if bias is None else reshape(bias, affine))._array

    def _per_channel(self, x: V, moment: V) -> V:
        """A group's moment, repeated for each channel. A channels-last loop then spans all channels, not one group."""
        shape = x._array.shape
        is_worth = self.is_grouped and shape[3] >= _LEAST_REPEATED_PLANE and x._array.size >= _LEAST_REPEATED_INPUT
        return _repeated(moment, (*shape[:3], 1)) if is_worth and not state.recording else moment

    def backward(self, c: V, wanted: Sequence[bool], x: V, weight: V | None, *measured: Array) -> list[V | None]:
        array, backend = x._array, x._array.storage.backend
        if state.recording or not measured:
            # Higher derivatives go through the moments, so they are measured again with their history.
            return self._gradients(c, wanted, x, weight, *moments(x, self.axes, self.eps))
        if self.by_channel and _may_run_at_once():
            found = _empty_gradients(wanted, array, self.parameter_shape)
            if backend.batch_norm_backward(found, c._array, array, measured, _array(weight), self.eps):
                return [None if each is None else x._of(each) for each in found]
            del found
        elif self.is_grouped and array.size and _may_run_at_once():
            shape = self.affine[:3] if backend.is_launch_bound else array.shape[:3]
            found = _empty_gradients(wanted, array, shape)
            rows = [each.reshaped(array.shape[:2]) for each in measured]
            is_affine = self.parameter_shape != ()
            if backend.group_norm_backward(found, c._array, array, rows, self._by_group(weight), is_affine, self.eps):
                by_input, *by_sample = _as_variables(x, found, array.shape, shape, shape)
                summed = [None if each is None else sum_to(each, self.affine[:3]) for each in by_sample]
                return [by_input, *[_shaped(each, self.parameter_shape) for each in summed]]
            del found
        kept = reduced_shape(array.shape, self.axes)
        return self._gradients(c, wanted, x, weight, *[x._of(each.reshaped(kept)) for each in measured])

    def _gradients(
        self, c: V, wanted: Sequence[bool], x: V, weight: V | None, mean: V, squares: V, rescale: V
    ) -> list[V | None]:
        """One rule covers the paths through the moments too, in three passes over `x`."""
        count, affine = count_of(x, self.axes), self.affine
        # `inverse`, `scale` and `centered` are those of the rescaled input.
        inverse = inverse_deviation(squares, count, self.eps, rescale)
        scale = _times_weight(inverse, weight, affine)
        # Along these the weight is constant, so they can be summed before it is applied.
        uniform = tuple([axis for axis in self.axes if affine[axis] == 1])
        spread = partial(self._per_channel, x)
        plain = sum_axes(c, uniform, True)
        centered = centered_product.summed(uniform, c, x, spread(mean), spread(rescale))
        by_input = None
        if wanted[0]:
            shift, slope = (div(sum_to(mul(total, scale), mean._array.shape), -count) for total in (plain, centered))
            others = mean, mul(mul(slope, rescale), mul(inverse, inverse)), mul(shift, rescale), rescale
            values = evaluated(
                "normalize_backward", c, spread(evaluated("mul", scale, rescale)), x, *map(spread, others)
            )
            by_input = _normalize_backward.record(values._array, (c, scale, x, *others))
        by_weight = sum_to(mul(centered, inverse), affine) if wanted[1] else None
        by_bias = sum_to(plain, affine) if wanted[2] else None
        return [by_input, _shaped(by_weight, self.parameter_shape), _shaped(by_bias, self.parameter_shape)]


def standardize(
    x: V, axes: Shape, weight: V | None, bias: V | None, affine: Shape, eps: float
) -> tuple[V, list[Array]]:
    """`x` normalised by its own `moments` over `axes`, then those as vectors.

    `weight` and `bias` have one shape, and are viewed as `affine` to broadcast against `x`.
    """
    given, shape = weight if bias is None else bias, x._array.shape
    if given is None:
        affine = reduced_shape(shape, axes)
    by_channel = len(shape) > 2 and 0 not in shape and axes == (0, *range(2, len(shape))) and affine == channel_shape(x)
    plan = _Standardization(axes, affine, by_channel, eps, () if given is None else given._array.shape)
    out, measured = plan.forward(x, weight, bias)
    operands = {"input": x, "weight": weight, "bias": bias}
    return record_jointly("normalization", out, operands, plan.backward, x, weight, *measured), measured


def normalize_last_axes(x: V, axes: Shape, weight: V | None, bias: V | None, eps: float) -> V:
    """Layer norm. `weight` and `bias` have the sizes of those axes."""
    array, affine = x._array, (1,) * axes[0] + x._array.shape[axes[0] :]
    is_recorded = _is_recorded(x, weight, bias)
    takes_gradients = weight is not None or (array.storage.backend.is_launch_bound and bias is None)
    if array.size and (takes_gradients or not is_recorded):
        out = Array.empty(array.storage.backend, array.dtype, array.shape)
        operands = {"input": x, "weight": weight, "bias": bias}
        factors = 1 if weight is None else weight._array, 0 if bias is None else bias._array
        if array.storage.backend.layer_norm(out, array, *factors, axes[0], eps):
            plan = _Standardization(axes, affine, False, eps, affine[axes[0] :])
            if weight is None and is_recorded:
                plan = plan._replace(affine=reduced_shape(array.shape, axes), parameter_shape=())
            return record_jointly("normalization", out, operands, partial(_layer_gradients, plan), x, weight)
        del out
    return standardize(x, axes, weight, bias, affine, eps)[0]


def _layer_gradients(plan: _Standardization, c: V, wanted: Sequence[bool], x: V, weight: V | None) -> list[V | None]:
    """No moments were saved: a row that is in the cache anyway is soon measured again."""
    if not state.recording:
        shape = x._array.shape
        length = prod(shape[plan.axes[0] :])
        cotangent, rows = (_as_rows(each._array, length) for each in (c, x))
        found = _empty_gradients(wanted, rows, (length,))
        factors = None if weight is None else weight._array.reshaped((length,))
        if rows.storage.backend.layer_norm_backward(found, cotangent, rows, factors, plan.eps):
            return _as_variables(x, found, shape, plan.parameter_shape, plan.parameter_shape)
        del found, cotangent, rows
    return plan.backward(c, wanted, x, weight)


def _as_rows(array: Array, length: int) -> Array:
    dense = array if is_dense(array.shape, array.strides, None) else array.row_major_copy()
    return dense.reshaped((array.size // length, length))
