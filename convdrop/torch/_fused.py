"""The steps of PyTorch's optimisers with `fused=True`, as routed calls on each parameter."""

from collections.abc import Callable, Sequence
from functools import partial
from math import sqrt
from typing import Any

import torch

from convdrop.torch import _compat
from convdrop.torch._binding import Arguments, Options
from convdrop.torch._rewrites import REWRITES, Rewrite
from convdrop.torch._route import overwriting_call

Tensors = Sequence[torch.Tensor]


def _gradients(grads: Tensors, maximize: bool, grad_scale: Any, found_inf: Any) -> list[torch.Tensor]:
    """None at all if a gradient scaler has found an infinity."""
    if found_inf is not None and found_inf.item() == 1:
        return []
    unscaled = grads if grad_scale is None else [each.div_(grad_scale) for each in grads]
    return [-each if maximize else each for each in unscaled]


def _power(base: float, exponent: int) -> float:
    """By squaring, since libm's `pow` may differ between machines."""
    result = 1.0
    while exponent:
        result, base, exponent = result * base if exponent & 1 else result, base * base, exponent >> 1
    return result


def _adam_step(
    weight: Any, grad: Any, mean: Any, square: Any, largest: Any, decoupled: bool, step: int, *numbers: float
) -> Any:
    """On either library's tensors."""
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


def _adam(decoupled: bool, params: Tensors, grads: Tensors, *state: Tensors, **settings: Any) -> None:
    means, squares, largest, steps = state
    numbers = [float(settings[name]) for name in ("lr", "beta1", "beta2", "weight_decay", "eps")]
    for at, grad in enumerate(
        _gradients(grads, settings["maximize"], settings.get("grad_scale"), settings.get("found_inf"))
    ):
        tensors = params[at], grad, means[at], squares[at], largest[at] if settings["amsgrad"] else None
        arguments: Any = *tensors, decoupled, int(steps[at]), *numbers
        with _compat.without_function_modes():
            result = overwriting_call("adam", _adam_step, *arguments)
        if result is NotImplemented:
            _adam_step(*arguments)


def _sgd(params: Tensors, grads: Tensors, velocities: Tensors, **settings: Any) -> None:
    momentum, decay = settings["momentum"], settings["weight_decay"]
    for at, grad in enumerate(
        _gradients(grads, settings["maximize"], settings.get("grad_scale"), settings.get("found_inf"))
    ):
        grad = grad.add(params[at], alpha=decay) if decay else grad
        if momentum:
            if settings["is_first_step"]:
                velocities[at].copy_(grad)
            else:
                velocities[at].mul_(momentum).add_(grad, alpha=1 - settings["dampening"])
            grad = grad.add(velocities[at], alpha=momentum) if settings["nesterov"] else velocities[at]
        params[at].add_(grad, alpha=-float(settings["lr"]))


def _adagrad(params: Tensors, grads: Tensors, sums: Tensors, steps: Tensors, **settings: Any) -> None:
    for at, grad in enumerate(
        _gradients(grads, settings["maximize"], settings.get("grad_scale"), settings.get("found_inf"))
    ):
        grad = grad.add(params[at], alpha=settings["weight_decay"]) if settings["weight_decay"] else grad
        rate = float(settings["lr"]) / (1 + (int(steps[at]) - 1) * settings["lr_decay"])
        params[at].addcdiv_(grad, sums[at].addcmul_(grad, grad).sqrt().add_(settings["eps"]), value=-rate)


def _rewrite(step: Callable[..., None], inside: Rewrite, arguments: Arguments, options: Options) -> Any:
    return inside(step, arguments, options)


_STEPS: dict[str, Callable[..., None]] = {
    "adam": partial(_adam, False),
    "adamw": partial(_adam, True),
    "sgd": _sgd,
    "adagrad": _adagrad,
}
for _name, _step in _STEPS.items():
    REWRITES[f"_fused_{_name}_"] = partial(_rewrite, _step)
