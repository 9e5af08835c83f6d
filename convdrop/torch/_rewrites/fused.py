"""The steps of PyTorch's optimisers with `fused=True`: one update of all parameters, or else routed calls on each."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from math import sqrt
from typing import Any

from convdrop.torch import _compat
from convdrop.torch._calls.binding import Options
from convdrop.torch._calls.route import overwriting_call
from convdrop.torch._rewrites.registry import add_routed
from convdrop.torch._rewrites.updates import Noted, Step, Tensors, updated_at_once


def _rows(params: Tensors, grads: Tensors, state: Sequence[Tensors], settings: Options) -> list[Tensors]:
    """None at all if a gradient scaler has found an infinity."""
    scale, found_inf = settings.get("grad_scale"), settings.get("found_inf")
    if found_inf is not None and found_inf.item() == 1:
        return []
    return list(zip(params, grads if scale is None else [each.div_(scale) for each in grads], *state, strict=True))


def _by_count(rows: Sequence[Tensors], counts: Tensors) -> list[tuple[int, list[Tensors]]]:
    """The runs of parameters that have taken equally many steps."""
    with _compat.without_function_modes():
        pairs = [(int(count), row) for count, row in zip(counts, rows, strict=False)]
    return [(count, [row for _, row in run]) for count, run in groupby(pairs, lambda pair: pair[0])]


def _take(step: Step, rows: Sequence[Tensors]) -> None:
    if rows and not updated_at_once(step, rows):
        for row in rows:
            step(*row)


def _power(base: float, exponent: int) -> float:
    """By squaring, since libm's `pow` may differ between machines."""
    result = 1.0
    while exponent:
        result, base, exponent = result * base if exponent & 1 else result, base * base, exponent >> 1
    return result


def _adam_step(
    weight: Any, grad: Any, mean: Any, square: Any, largest: Any, decoupled: bool, step: int, *numbers: float
) -> Any:
    lr, beta1, beta2, decay, eps = numbers
    if decay and decoupled:
        weight.mul_(1 - lr * decay)
    elif decay:
        grad = grad.add(weight, alpha=decay)
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    square = square if largest is None else largest.clamp_(min=square)
    first, second = (1 - _power(beta, step) for beta in (beta1, beta2))
    return weight.addcdiv_(mean, square.sqrt().div_(sqrt(second)).add_(eps), value=-lr / first)


def _noted_adam_step(
    weight: Noted,
    grad: Noted,
    mean: Noted,
    square: Noted,
    largest: Noted | None,
    decoupled: bool,
    step: int,
    *numbers: float,
) -> None:
    """The roundings of `_adam_step`, in three operators where that has nine."""
    lr, beta1, beta2, decay, eps = numbers
    grad = grad.add(weight, alpha=decay) if decay and not decoupled else grad
    mean.lerp_(grad, 1 - beta1)
    square.assign("decay_add_square", square, beta2, grad, 1 - beta2)
    square = square if largest is None else largest.assign("maximum", largest, square)
    first, second = (1 - _power(beta, step) for beta in (beta1, beta2))
    kept = 1 - lr * decay if decay and decoupled else 1
    weight.assign("decay_add_ratio", weight, kept, mean, square, sqrt(second), eps, -lr / first)


def _adam(decoupled: bool, params: Tensors, grads: Tensors, *state: Tensors, **settings: Any) -> None:
    numbers = [float(settings[name]) for name in ("lr", "beta1", "beta2", "weight_decay", "eps")]

    def arguments(count: int, weight: Any, grad: Any, mean: Any, square: Any, largest: Any = None) -> Any:
        return weight, -grad if settings["maximize"] else grad, mean, square, largest, decoupled, count, *numbers

    def step(count: int, *row: Any) -> None:
        _noted_adam_step(*arguments(count, *row))

    for count, rows in _by_count(_rows(params, grads, state[: 2 + settings["amsgrad"]], settings), state[3]):
        for row in () if updated_at_once(partial(step, count), rows) else rows:
            given = arguments(count, *row)
            with _compat.without_function_modes():
                result = overwriting_call("adam", _adam_step, *given)
            if result is NotImplemented:
                _adam_step(*given)


def _sgd(params: Tensors, grads: Tensors, velocities: Tensors, **settings: Any) -> None:
    momentum, decay, lr = settings["momentum"], settings["weight_decay"], float(settings["lr"])

    def step(weight: Any, grad: Any, velocity: Any = None) -> None:
        grad = -grad if settings["maximize"] else grad
        grad = grad.add(weight, alpha=decay) if decay else grad
        if momentum:
            if settings["is_first_step"]:
                velocity.copy_(grad)
            else:
                velocity.mul_(momentum).add_(grad, alpha=1 - settings["dampening"])
            grad = grad.add(velocity, alpha=momentum) if settings["nesterov"] else velocity
        weight.add_(grad, alpha=-lr)

    _take(step, _rows(params, grads, [velocities] if momentum else [], settings))


def _adagrad(params: Tensors, grads: Tensors, sums: Tensors, steps: Tensors, **settings: Any) -> None:
    def step(rate: float, weight: Any, grad: Any, total: Any) -> None:
        grad = -grad if settings["maximize"] else grad
        grad = grad.add(weight, alpha=settings["weight_decay"]) if settings["weight_decay"] else grad
        weight.addcdiv_(grad, total.addcmul_(grad, grad).sqrt().add_(settings["eps"]), value=-rate)

    for count, rows in _by_count(_rows(params, grads, [sums], settings), steps):
        _take(partial(step, float(settings["lr"]) / (1 + (count - 1) * settings["lr_decay"])), rows)


add_routed("_fused_adam_", partial(_adam, False))
add_routed("_fused_adamw_", partial(_adam, True))
add_routed("_fused_sgd_", _sgd)
add_routed("_fused_adagrad_", _adagrad)
