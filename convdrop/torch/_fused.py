"""The steps of PyTorch's optimisers with `fused=True`, as routed calls on each parameter."""

from collections.abc import Callable, Sequence
from functools import partial
from math import sqrt
from typing import Any

import torch

from convdrop.torch._binding import Arguments, Options
from convdrop.torch._rewrites import REWRITES, Rewrite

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


def _adam(decoupled: bool, params: Tensors, grads: Tensors, *state: Tensors, **settings: Any) -> None:
    means, squares, largest, steps = state
    lr, beta1, beta2, decay = (float(settings[name]) for name in ("lr", "beta1", "beta2", "weight_decay"))
    for at, grad in enumerate(
        _gradients(grads, settings["maximize"], settings.get("grad_scale"), settings.get("found_inf"))
    ):
        if decay and decoupled:
            params[at].mul_(1 - lr * decay)
        elif decay:
            grad = grad.add(params[at], alpha=decay)
        means[at].lerp_(grad, 1 - beta1)
        square = squares[at].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        square = largest[at].clamp_min_(square) if settings["amsgrad"] else square
        first, second = (1 - _power(beta, int(steps[at])) for beta in (beta1, beta2))
        params[at].addcdiv_(means[at], (square.sqrt() / sqrt(second)).add_(settings["eps"]), value=-lr / first)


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
