"""Plans gpu/ops/normalize.cu. Each normalisation gives its operands the rank of `x`, and names the axes of a row."""

from collections.abc import Sequence

from convdrop._backend.cuda.constants import SUM_CHUNK
from convdrop._backend.cuda.ops import chain, reduce, rows, sum_pairs
from convdrop._backend.cuda.plan import DeviceOperand, Plan, as_real
from convdrop._backend.protocol import Value
from convdrop._core.layout import Shape, dense_strides

_Operands = Sequence[DeviceOperand | None]

_NO_MOMENTS = (None, None, None)
_GROUP_AXES = (2, 3)  # of (N, G, C, P)


def _forward(
    plan: Plan,
    out: DeviceOperand,
    x: DeviceOperand,
    moments: _Operands,
    affine: Sequence[DeviceOperand | float | None],
    axes: Sequence[int],
    eps: float,
) -> None:
    arrays = [each if isinstance(each, DeviceOperand) else None for each in affine]
    numbers = [each if isinstance(each, int | float) else neutral for each, neutral in zip(affine, (1, 0), strict=True)]
    leading = [*map(as_real, numbers), as_real(eps)]
    rows.add(plan, "standardize", leading, x, [out, *arrays, *moments], axes, rows.length_of(x.shape, axes))


def _backward(
    plan: Plan,
    gradients: _Operands,
    cotangent: DeviceOperand,
    x: DeviceOperand,
    moments: _Operands,
    weight: DeviceOperand | None,
    axes: Sequence[int],
    affine: Shape,
    eps: float,
) -> bool:
    """A row is cut into parts that each have one weight. `affine` is the shape of the gradients of weight and bias."""
    within, across = [axis for axis in axes if affine[axis] == 1], [axis for axis in axes if affine[axis] > 1]
    part, parts = rows.length_of(x.shape, within), rows.length_of(x.shape, across)
    if not rows.suits_layout(x, axes) or (part > 1 and parts > SUM_CHUNK):
        return False
    by_input, by_weight, by_bias = gradients

    def add_kernel(*of_parts: DeviceOperand | None) -> None:
        others, longest_sum = [by_input, weight, cotangent, *moments, *of_parts], parts if part == 1 else part
        rows.add(plan, "standardize_backward", [as_real(eps)], x, others, axes, longest_sum, (within, across))

    terms_shape = tuple([1 if axis in within else size for axis, size in enumerate(x.shape)])
    if terms_shape == affine:
        add_kernel(by_weight, by_bias)
        return True
    # Rows share their weights, so the kernel gives terms, which are then summed over the rows.
    # Where a part is one element, the cotangent already holds the terms of the bias.
    weight_terms = by_weight and plan.temporary(x.dtype, terms_shape)
    bias_terms = plan.temporary(x.dtype, terms_shape) if by_bias and part > 1 else None
    add_kernel(weight_terms, bias_terms)
    if by_weight and weight_terms and by_bias:
        terms = [weight_terms, bias_terms or cotangent]
        sum_pairs.add_up(plan, "second_operand", by_weight, by_bias, terms_shape, terms)
    elif gradient := by_weight or by_bias:
        reduce.add_up(plan, "copy", gradient, terms_shape, [weight_terms or bias_terms or cotangent])
    return True


def _with_axes(operands: _Operands, before: int, after: int) -> _Operands:
    """Each with so many more axes of size 1."""

    def widened(operand: DeviceOperand) -> DeviceOperand:
        shape, strides = (1,) * before + operand.shape + (1,) * after, (0,) * before + operand.strides + (0,) * after
        return operand._replace(shape=shape, strides=strides)

    return [each and widened(each) for each in operands]


def _by_channel(vectors: _Operands, x: DeviceOperand) -> _Operands:
    return _with_axes(vectors, 1, len(x.shape) - 2)


def _all_but_channels(x: DeviceOperand) -> list[int]:
    return [0, *range(2, len(x.shape))]


def batch_norm(
    plan: Plan, out: DeviceOperand, x: DeviceOperand, moments: _Operands, affine: _Operands, eps: float, measures: bool
) -> bool:
    moments, affine, axes = _by_channel(moments, x), _by_channel(affine, x), _all_but_channels(x)
    if not measures:
        _by_given_moments(plan, out, x, moments, affine, eps)
    elif rows.suits_layout(x, axes):
        _forward(plan, out, x, moments, affine, axes, eps)
    else:
        _forward_in_chunks(plan, out, x, moments, affine, eps)
    return True


def _forward_in_chunks(
    plan: Plan, out: DeviceOperand, x: DeviceOperand, moments: _Operands, affine: _Operands, eps: float
) -> None:
    """The whole device takes each sum. The squares need the mean, and the result needs both."""
    (mean, squares, rescale), (weight, bias) = filter(None, moments), affine
    reduce.sum_term(plan, "mean", mean, x.shape, [x])
    reduce.sum_term(plan, "centered_square", squares, x.shape, [x, mean])
    reduce.sum_term(plan, "rescale_cubes", rescale, x.shape, [x, mean, squares, eps])
    scale, count = plan.temporary(x.dtype, mean.shape), rows.length_of(x.shape, _all_but_channels(x))
    inverse: chain.Link = "inverse_deviation", (squares, count, eps, rescale)
    chain.chain(plan, scale, [inverse, ("mul", (Value(1), weight or 1)), ("mul", (Value(2), rescale))])
    chain.operator(plan, "normalize", x.dtype, out, (x, mean, scale, bias or 0))


def _by_given_moments(
    plan: Plan, out: DeviceOperand, x: DeviceOperand, moments: _Operands, affine: _Operands, eps: float
) -> None:
    """Nothing is summed, so this is elementwise work: each channel's scale, and then one pass."""
    (mean, variance), (weight, bias) = moments, affine
    assert mean is not None
    assert variance is not None
    scale = plan.temporary(x.dtype, variance.shape)
    links: list[chain.Link] = [("add", (variance, eps)), ("rsqrt", (Value(1),))]
    chain.chain(plan, scale, links if weight is None else [*links, ("mul", (Value(2), weight))])
    chain.operator(plan, "normalize", x.dtype, out, (x, mean, scale, bias or 0))


def batch_norm_backward(
    plan: Plan,
    gradients: _Operands,
    cotangent: DeviceOperand,
    x: DeviceOperand,
    moments: _Operands,
    weight: DeviceOperand | None,
    eps: float,
) -> bool:
    if not rows.suits_layout(x, _all_but_channels(x)):
        _backward_in_chunks(plan, gradients, cotangent, x, moments, weight, eps)
        return True
    by_input, *by_affine = gradients
    weight, *moments = _by_channel([weight, *moments], x)
    gradients, affine = [by_input, *_by_channel(by_affine, x)], (1, x.shape[1], *[1] * (len(x.shape) - 2))
    return _backward(plan, gradients, cotangent, x, moments, weight, _all_but_channels(x), affine, eps)


def _backward_in_chunks(
    plan: Plan,
    gradients: _Operands,
    cotangent: DeviceOperand,
    x: DeviceOperand,
    moments: _Operands,
    weight: DeviceOperand | None,
    eps: float,
) -> None:
    """The whole device takes both sums, a warp finishes each channel, and one pass gives the input's gradient."""
    (by_input, *by_affine), channels = gradients, x.shape[1]
    mean, _, rescale = filter(None, _by_channel(moments, x))
    sums = reduce.chunk_sums("sum_pair_centered_product", mean, x.shape, [cotangent, x, mean, rescale])
    factors, count = plan.temporary(x.dtype, (3, channels)), rows.length_of(x.shape, _all_but_channels(x))
    vectors = [weight, *moments[1:], *by_affine, factors._replace(shape=(channels,), strides=(1,))]
    sum_pairs.add_and_merge(plan, sums, "channel_gradients", [as_real(count), as_real(eps)], vectors)
    if by_input:
        starts = [factors.address + row * channels * x.dtype.itemsize for row in range(3)]
        scale, slope, shift = (DeviceOperand(each, mean.shape, dense_strides(mean.shape), x.dtype) for each in starts)
        chain.operator(
            plan, "normalize_backward", x.dtype, by_input, (cotangent, scale, x, mean, slope, shift, rescale)
        )


def normalize_backward(
    plan: Plan,
    gradients: _Operands,
    cotangent: DeviceOperand,
    x: DeviceOperand,
    mean: DeviceOperand,
    scale: DeviceOperand,
) -> bool:
    by_input, (by_scale, by_shift) = gradients[0], _by_channel(gradients[1:], x)
    mean, scale = filter(None, _by_channel([mean, scale], x))
    axes = _all_but_channels(x)
    length = rows.length_of(x.shape, axes)
    # The operators do not sum a single term, which shows in the sign of a zero.
    if length == 1 or not by_scale:
        return False
    if rows.suits_layout(x, axes):
        rows.add(
            plan, "normalize_backward", [], x, [by_input, cotangent, mean, scale, by_scale, by_shift], axes, length
        )
        return True
    by_shift = by_shift or plan.temporary(x.dtype, by_scale.shape)
    sum_pairs.add_up(plan, "unscaled_centered_product", by_shift, by_scale, x.shape, [cotangent, x, mean])
    if by_input:
        chain.operator(plan, "mul", x.dtype, by_input, (cotangent, scale))
    return True


def layer_norm(
    plan: Plan,
    out: DeviceOperand,
    x: DeviceOperand,
    weight: DeviceOperand | float,
    bias: DeviceOperand | float,
    first_axis: int,
    eps: float,
) -> bool:
    axes = range(first_axis, len(x.shape))
    if not rows.suits_shape(x.shape, axes):
        return False
    _forward(plan, out, x, _NO_MOMENTS, (weight, bias), axes, eps)
    return True


def layer_norm_backward(
    plan: Plan,
    gradients: _Operands,
    cotangent: DeviceOperand,
    x: DeviceOperand,
    weight: DeviceOperand | None,
    eps: float,
) -> bool:
    by_input, *by_affine = gradients
    gradients = [by_input, *_with_axes(by_affine, 1, 0)]
    return _backward(plan, gradients, cotangent, x, _NO_MOMENTS, weight, [1], (1, x.shape[1] if weight else 1), eps)


def group_norm(
    plan: Plan, out: DeviceOperand, x: DeviceOperand, moments: _Operands, affine: _Operands, eps: float
) -> bool:
    if not rows.suits_layout(x, _GROUP_AXES):
        return False
    _forward(plan, out, x, _with_axes(moments, 0, 2), _with_axes(affine, 1, 1), _GROUP_AXES, eps)
    return True


def group_norm_backward(
    plan: Plan,
    gradients: _Operands,
    cotangent: DeviceOperand,
    x: DeviceOperand,
    moments: _Operands,
    weight: DeviceOperand | None,
    is_affine: bool,
    eps: float,
) -> bool:
    by_weight, by_bias = _with_axes(gradients[1:], 0, 1)
    gradients, (weight,) = [gradients[0], by_weight, by_bias], _with_axes([weight], 1, 1)
    wanted = by_weight or by_bias
    affine = wanted.shape if wanted else (1, 1, x.shape[2] if is_affine else 1, 1)
    return _backward(plan, gradients, cotangent, x, _with_axes(moments, 0, 2), weight, _GROUP_AXES, affine, eps)
