"""Normalisation of activations, and of weights."""

from collections.abc import Sequence
from math import prod

from convdrop._array import Array
from convdrop._backend import StandardFloatMode
from convdrop._backend.protocol import Column, Statement
from convdrop._core import layout
from convdrop._core.arguments import axis, count, flag, integers, real
from convdrop._core.layout import Shape
from convdrop._functions.operands import as_floats
from convdrop._graph.mode import no_grad
from convdrop._ops.arithmetic import mul
from convdrop._ops.checks import check_same_device
from convdrop._ops.inplace import check_writable
from convdrop._ops.moments import euclidean_norm, over_root_mean_square
from convdrop._ops.normalize import channel_shape, normalize_channels, normalize_last_axes, standardize
from convdrop._ops.updates import update_rows
from convdrop._ops.views import reshape
from convdrop._program.calls import cached
from convdrop._tensor import Tensor
from convdrop.nn._functional.tensor_like import Same, TensorLike, as_partner, returned

# The columns of the update of the running moments. The running variance comes last, with or without a running mean.
_MEAN, _SQUARES, _RESCALE, _RUNNING_MEAN = map(Column, range(4))


def _input(call: str, input: object) -> Tensor:
    x = as_floats(call, "input", input)
    if x.ndim < 2:
        raise ValueError(f"{call}: input {x.shape} has no channel axis. Pass (N, C, ...).")
    return x


def _per_channel(call: str, x: Tensor, **operands: TensorLike | None) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    for name, operand in operands.items():
        vector = None if operand is None else as_partner(call, name, operand, "input", x)
        if vector is not None and vector._array.shape != x._array.shape[1:2]:
            raise ValueError(
                f"{call}: {name} has shape {vector.shape}, but input {x.shape} needs ({x.shape[1]},): one value for "
                "each channel."
            )
        found.append(vector)
    return found


def _update_running(
    mean: Tensor | None, variance: Tensor | None, measured: Sequence[Array], momentum: float, samples: int
) -> None:
    statements: list[Statement] = []
    row, keep = [*measured], 1 - momentum
    if mean is not None:
        statements.append(("blend_unscaled", _RUNNING_MEAN, (_RUNNING_MEAN, keep, _MEAN, momentum, 1)))
        row.append(mean._array.overwritten())
    if variance is not None:
        running = Column(len(row))
        statements.append(("blend_unscaled", running, (running, keep, _SQUARES, momentum / (samples - 1), _RESCALE)))
        row.append(variance._array.overwritten())
    if statements:
        update_rows(tuple(statements), [tuple(row)])


@cached
def batch_norm(
    input: Same,
    running_mean: TensorLike | None,
    running_var: TensorLike | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Same:
    """Normalises each channel of (N, C, ...). In training it uses the batch's moments, and updates the running ones."""
    call = "batch_norm"
    x: Tensor = _input(call, input)
    momentum, eps = real(call, "momentum", momentum), real(call, "eps", eps, 0)
    mean, variance, w, b = _per_channel(
        call, x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    operands = input, running_mean, running_var, weight, bias
    if not flag(call, "training", training):
        if mean is None or variance is None:
            raise ValueError(
                f"{call}: outside training it needs running_mean and running_var. Pass both, or training=True."
            )
        return returned(normalize_channels(x, mean, variance, w, b, eps), *operands)
    samples = x.shape[0] * prod(x.shape[2:])
    if samples == 1:
        raise ValueError(
            f"{call}: input {x.shape} has one value for each channel, so no variance. Use a larger batch, or eval()."
        )
    for running in (mean, variance):
        if running is not None:
            check_writable(call, running)
    result, measured = standardize(x, (0, *range(2, x.ndim)), w, b, channel_shape(x), eps)
    if samples:
        with StandardFloatMode():
            _update_running(mean, variance, measured, momentum, samples)
    return returned(result, *operands)


@cached
def group_norm(
    input: Same, num_groups: int, weight: TensorLike | None = None, bias: TensorLike | None = None, eps: float = 1e-5
) -> Same:
    """Normalises each sample of (N, C, ...) by its own moments, in `num_groups` groups of channels."""
    call, x = "group_norm", _input("group_norm", input)
    groups, eps = count(call, "num_groups", num_groups, 1), real(call, "eps", eps, 0)
    if x.shape[1] % groups:
        raise ValueError(f"{call}: num_groups={groups} must divide the {x.shape[1]} channels of input {x.shape}.")
    grouped: Tensor = reshape(x, (x.shape[0], groups, x.shape[1] // groups, prod(x.shape[2:])))
    w, b = _per_channel(call, x, weight=weight, bias=bias)
    result = standardize(grouped, (2, 3), w, b, (1, *grouped.shape[1:3], 1), eps)[0]
    return returned(reshape(result, x.shape), input, weight, bias)


@cached
def instance_norm(
    input: Same,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Same:
    """Normalises each channel of each sample of (N, C, ...). Running moments follow the mean over the samples."""
    call, x = "instance_norm", _input("instance_norm", input)
    momentum, eps = real(call, "momentum", momentum), real(call, "eps", eps, 0)
    mean, variance, w, b = _per_channel(
        call, x, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    operands = input, running_mean, running_var, weight, bias
    if not flag(call, "use_input_stats", use_input_stats):
        if mean is None or variance is None:
            raise ValueError(f"{call}: use_input_stats=False needs running_mean and running_var. Pass both.")
        return returned(normalize_channels(x, mean, variance, w, b, eps), *operands)
    if not x.shape[1]:
        raise ValueError(f"{call}: input {x.shape} has no channels. Pass at least one.")
    with no_grad():
        for running in (mean, variance):
            if running is not None:
                check_writable(call, running)
        for running, moment in ((mean, x.mean), (variance, x.var)):
            if running is not None and x.numel():
                running.lerp_(moment(tuple(range(2, x.ndim))).mean(0), momentum)
    return returned(group_norm(x, x.shape[1], w, b, eps), *operands)


def _trailing_axes(
    call: str, x: Tensor, normalized_shape: int | Sequence[int], **affine: TensorLike | None
) -> tuple[Shape, list[Tensor | None]]:
    """The axes that `normalized_shape` stands for, and the operands that must have that shape."""
    shape = integers(call, "normalized_shape", normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{call}: input {x.shape} does not end in normalized_shape={shape}. Pass its last sizes.")
    found = [None if each is None else as_partner(call, name, each, "input", x) for name, each in affine.items()]
    for name, each in zip(affine, found, strict=True):
        if each is not None and each.shape != shape:
            raise ValueError(f"{call}: {name} has shape {each.shape}. Pass one of normalized_shape={shape}.")
    return tuple(range(x.ndim - len(shape), x.ndim)), found


@cached
def layer_norm(
    input: Same,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Same:
    """Normalises over the last axes, whose sizes are `normalized_shape`."""
    call, x = "layer_norm", as_floats("layer_norm", "input", input)
    axes, (w, b) = _trailing_axes(call, x, normalized_shape, weight=weight, bias=bias)
    result = normalize_last_axes(x, axes, w, b, real(call, "eps", eps, 0))
    return returned(result, input, weight, bias)


@cached
def rms_norm(
    input: Same, normalized_shape: int | Sequence[int], weight: TensorLike | None = None, eps: float | None = None
) -> Same:
    """Divides by the root mean square over the last axes. By default, `eps` is the dtype's machine epsilon."""
    call, x = "rms_norm", as_floats("rms_norm", "input", input)
    axes, (w,) = _trailing_axes(call, x, normalized_shape, weight=weight)
    eps = {4: 2.0**-23, 8: 2.0**-52}[x.dtype.itemsize] if eps is None else real(call, "eps", eps, 0)
    scaled = over_root_mean_square(x, axes, eps)
    return returned(scaled if w is None else scaled * w, input, weight)


def axes_of_one_norm(dim: int | None, rank: int) -> Shape:
    """All but `dim`. As in PyTorch, -1 keeps none, like None."""
    kept = None if dim is None or dim == -1 else axis("weight_norm", dim, rank)
    return tuple([at for at in range(rank) if at != kept])


def weight_norm(v: Same, g: TensorLike, dim: int | None = 0) -> Same:
    """`g * v / norm(v)`, with one norm for each index of `dim`, or with None one in all."""
    call = "weight_norm"
    direction, length = as_floats(call, "v", v), as_floats(call, "g", g)
    check_same_device(call, "v", direction, "g", length)
    layout.broadcast_shapes(call, direction.shape, length.shape)
    summed = axes_of_one_norm(dim, direction.ndim)
    if not summed:
        return returned(direction * (length / direction.abs()), v, g)
    size, rescale = euclidean_norm(direction, summed)
    # The quotient's gradient divides by the norm twice, so the norm is rescaled too.
    return returned(direction * (length / mul(size, rescale) * rescale), v, g)
