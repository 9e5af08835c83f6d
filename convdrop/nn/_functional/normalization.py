"""Batch and group normalisation."""

from math import prod

from convdrop._backend import StandardFloatMode
from convdrop._core.arguments import count, flag, real
from convdrop._functions.operands import as_floats
from convdrop._ops.inplace import check_writable
from convdrop._ops.normalize import channel_shape, normalize_channels, standardize
from convdrop._ops.views import reshape
from convdrop._program.calls import cached
from convdrop._tensor import Tensor
from convdrop.nn._functional.operands import Operand, Same, as_partner, returned


def _input(call: str, input: object) -> Tensor:
    x = as_floats(call, "input", input)
    if x.ndim < 2:
        raise ValueError(f"{call}: input {x.shape} has no channel axis. Pass (N, C, ...).")
    return x


def _per_channel(call: str, x: Tensor, **operands: Operand | None) -> list[Tensor | None]:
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


@cached
def batch_norm(
    input: Same,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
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
    result, (batch_mean, squares, rescale) = standardize(x, (0, *range(2, x.ndim)), w, b, channel_shape(x), eps)
    for running, moment, divisor, scale in ((mean, batch_mean, 1, 1), (variance, squares, samples - 1, rescale)):
        if running is not None and samples:
            with StandardFloatMode():
                running._array.assign("blend_unscaled", running._array, 1 - momentum, moment, momentum / divisor, scale)
            running._array.storage.version += 1
    return returned(result, *operands)


@cached
def group_norm(
    input: Same, num_groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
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
