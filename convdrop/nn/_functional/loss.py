"""Losses. `reduction` is "mean", "sum" or "none"."""

from convdrop._backend import StandardFloatMode
from convdrop._core import layout
from convdrop._core.arguments import choice, integer, number, real
from convdrop._core.dtypes import int64, uint8
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import as_floats, as_tensor, promoted
from convdrop._ops import activation, moments, selection
from convdrop._ops.arithmetic import absorbing_mul, absorbing_square, huber
from convdrop._ops.checks import check_same_device
from convdrop._tensor import Tensor
from convdrop.nn._functional.tensor_like import Same, TensorLike, as_partner, returned

REDUCTIONS = ["mean", "sum", "none"]


def _reduced(losses: Tensor, reduction: str, total_weight: Tensor | None = None) -> Tensor:
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    return losses.mean() if total_weight is None else losses.sum() / total_weight


def _weighted(call: str, a: Tensor, b: Tensor | float) -> Tensor:
    """`a * b`, of a loss and a weight. An infinite one counts for nothing beside a 0."""
    product: Tensor = absorbing_mul(*promoted(call, a, b)[1])
    return product


def _scores(call: str, input: object, target: object, reduction: str) -> tuple[Tensor, Tensor]:
    choice(call, "reduction", reduction, REDUCTIONS)
    x, y = as_floats(call, "input", input), as_tensor(call, "target", target)
    check_same_device(call, "input", x, "target", y)
    return x, y


def _check_same_shape(call: str, x: Tensor, y: Tensor) -> None:
    if x.shape != y.shape:
        raise ValueError(f"{call}: input is {x.shape}, but target is {y.shape}. Make them equal with view or expand.")


def check_fits_input(call: str, name: str, operand: Tensor, x: Tensor) -> None:
    if layout.broadcast_shapes(call, x.shape, operand.shape) != x.shape:
        raise ValueError(f"{call}: {name} {operand.shape} must broadcast to the input's shape, {x.shape}.")


def mse_loss(input: Same, target: TensorLike, *, reduction: str = "mean") -> Same:
    """The squared differences. The shapes must be equal."""
    x, y = _scores("mse_loss", input, target, reduction)
    _check_same_shape("mse_loss", x, y)
    errors = x - y
    loss = moments.mean_square(errors) if reduction == "mean" else _reduced(errors.square(), reduction)
    return returned(loss, input, target)


def _broadcasting_scores(call: str, input: object, target: object, reduction: str) -> tuple[Tensor, Tensor]:
    """Either may hold integers, as long as the other holds floats."""
    choice(call, "reduction", reduction, REDUCTIONS)
    x, y = as_tensor(call, "input", input), as_tensor(call, "target", target)
    if not y.is_floating_point():
        as_floats(call, "input", x)
    check_same_device(call, "input", x, "target", y)
    layout.broadcast_shapes(call, x.shape, y.shape)
    return x, y


def l1_loss(input: Same, target: TensorLike, *, reduction: str = "mean") -> Same:
    """The sizes of the differences. The shapes broadcast."""
    x, y = _broadcasting_scores("l1_loss", input, target, reduction)
    return returned(_reduced((x - y).abs(), reduction), input, target)


def _huber(x: Tensor, y: Tensor, delta: float) -> Tensor:
    # A gradient that is negated or summed does so in each branch before they are added. One operator would add first.
    if not (
        y.requires_grad or (x.requires_grad and x.shape != layout.broadcast_shapes("huber_loss", x.shape, y.shape))
    ):
        errors: Tensor = x - y
        return huber(errors, delta, delta / 2)
    size = (x - y).abs()
    near, error = size < delta, x - y
    return where(near, absorbing_square(error, error) * 0.5, (size - delta / 2) * delta)


def huber_loss(input: Same, target: TensorLike, *, reduction: str = "mean", delta: float = 1.0) -> Same:
    """Half the square of a difference below `delta`, and a line of slope `delta` from there on."""
    x, y = _broadcasting_scores("huber_loss", input, target, reduction)
    if not number("huber_loss", "delta", delta) > 0:
        raise ValueError(f"huber_loss: delta={delta} is out of range. Pass a positive one.")
    return returned(_reduced(_huber(x, y, real("huber_loss", "delta", delta)), reduction), input, target)


def smooth_l1_loss(input: Same, target: TensorLike, *, reduction: str = "mean", beta: float = 1.0) -> Same:
    """`huber_loss` with `delta=beta`, divided by `beta`. At 0 it is `l1_loss`."""
    x, y = _broadcasting_scores("smooth_l1_loss", input, target, reduction)
    beta = real("smooth_l1_loss", "beta", beta, 0)
    losses = _huber(x, y, beta) if beta else (x - y).abs()
    return returned(_reduced(losses if beta in (0, 1) else losses / beta, reduction), input, target)


def binary_cross_entropy_with_logits(
    input: Same,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Same:
    """The cross entropy between `sigmoid(input)` and the probabilities in `target`."""
    call = "binary_cross_entropy_with_logits"
    x, y = _scores(call, input, target, reduction)
    _check_same_shape(call, x, as_floats(call, "target", y))

    def weighted(losses: Tensor, name: str, factor: TensorLike | None) -> Tensor:
        if factor is None:
            return losses
        factor = as_tensor(call, name, factor)
        check_fits_input(call, name, factor, x)
        return _weighted(call, losses, factor)

    # Both terms are positive, so nothing cancels.
    if_true, if_false = activation.softplus_of_both_signs(x)
    positives = weighted(_weighted(call, y, if_true), "pos_weight", pos_weight)
    losses = weighted(positives + _weighted(call, 1 - y, if_false), "weight", weight)
    return returned(_reduced(losses, reduction), input, target, weight, pos_weight)


def _class_weights(call: str, x: Tensor, weight: TensorLike | None) -> tuple[int, Tensor | None]:
    """The class axis, and the weights as a view along it."""
    if not x.shape:
        raise ValueError(f"{call}: the input has no class axis. Pass (N, C, ...) or (C,).")
    axis = min(x.ndim - 1, 1)
    if weight is None:
        return axis, None
    weights = as_partner(call, "weight", weight, "input", x)
    if weights.shape != (x.shape[axis],):
        raise ValueError(f"{call}: weight has shape {weights.shape}, but needs ({x.shape[axis]},): one for each class.")
    return axis, weights.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


def _of_labels(
    call: str, logs: Tensor, y: Tensor, weight: TensorLike | None, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    axis, weights = _class_weights(call, logs, weight)
    classes, expected = logs.shape[axis], logs.shape[:axis] + logs.shape[axis + 1 :]
    if y.dtype not in (int64, uint8):
        raise TypeError(f"{call}: target has dtype {y.dtype}, but must hold class indices. Convert it with .long().")
    if y.shape != expected:
        raise ValueError(
            f"{call}: target is {y.shape}, but input {logs.shape} needs {expected}: one class for each row."
        )
    counted = y != integer(call, "ignore_index", ignore_index)
    labels = selection.checked_indices(
        call, "target", where(counted, y.long(), 0).unsqueeze(axis)._array, classes, False
    )

    def at_labels(values: Tensor) -> Tensor:
        return selection.gather_along(values, axis, labels).squeeze(axis)

    weighted = logs if weights is None else _weighted(call, logs, weights)
    losses = -at_labels(weighted)
    if smoothing:
        with StandardFloatMode():
            losses = _weighted(call, losses, 1 - smoothing) - weighted.mean(axis) * smoothing
    shares = counted.to(logs.dtype) if weights is None else where(counted, at_labels(weights.expand(logs.shape)), 0)
    return _reduced(where(counted, losses, 0), reduction, shares.sum())


def nll_loss(
    input: Same,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Same:
    """Minus the log-probabilities in (N, C, ...) of the classes in `target`."""
    x, y = _scores("nll_loss", input, target, reduction)
    return returned(_of_labels("nll_loss", x, y, weight, ignore_index, reduction, 0), input, target, weight)


def cross_entropy(
    input: Same,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Same:
    """The cross entropy of the logits in (N, C, ...). `target` holds class indices, or probabilities of that shape."""
    call = "cross_entropy"
    x, y = _scores(call, input, target, reduction)
    smoothing, (axis, weights) = real(call, "label_smoothing", label_smoothing, 0, 1), _class_weights(call, x, weight)
    logs = x.log_softmax(axis)
    if not (y.is_floating_point() and y.shape == x.shape):
        return returned(_of_labels(call, logs, y, weight, ignore_index, reduction, smoothing), input, target, weight)
    if integer(call, "ignore_index", ignore_index) >= 0:
        raise ValueError(f"{call}: ignore_index={ignore_index} has no meaning for probabilities. Leave it out.")
    if smoothing:
        with StandardFloatMode():
            y = y * (1 - smoothing) + smoothing / max(x.shape[axis], 1)
    losses = -_weighted(call, logs, y if weights is None else y * weights).sum(axis)
    return returned(_reduced(losses, reduction), input, target, weight)
