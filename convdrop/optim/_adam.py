"""Adam, with its weight decay in the gradient or apart from it."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import sqrt
from typing import Any, ClassVar

from convdrop import _state
from convdrop._array import elementwise
from convdrop._core.arguments import count, flag, real
from convdrop._creation import zeros_like
from convdrop._tensor import Tensor
from convdrop.optim._optimizer import Group, Optimizer, Parameters


@lru_cache(maxsize=16)
def _power(base: float, exponent: int) -> float:
    """By squaring, since `**` calls libm, which differs between machines."""
    result = 1.0
    while exponent:
        result, base, exponent = result * base if exponent & 1 else result, base * base, exponent >> 1
    return result


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). The weight decay is added to the gradient, unless it is decoupled."""

    _moment_keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _implied_options: ClassVar[Mapping[str, Any]] = {
        "amsgrad": False,
        "maximize": False,
        "decoupled_weight_decay": False,
    }

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, {**options, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay})

    def _check(self, call: str, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            group[name] = real(call, name, group[name], 0)
        for name in ("amsgrad", "maximize", "decoupled_weight_decay"):
            flag(call, name, group[name])
        betas = (
            tuple(real(call, "each of betas", beta, 0, 1) for beta in group["betas"])
            if isinstance(group["betas"], Sequence)
            else ()
        )
        if len(betas) != 2 or 1 in betas:
            raise ValueError(f"{call}: betas={group['betas']} is not valid. Pass two numbers, from 0 and below 1.")
        group["betas"] = betas

    def _check_state(self, call: str, state: Mapping[str, Any]) -> None:
        present = {key: value for key, value in state.items() if value is not None}
        _state.checked_mapping(call, "a parameter's state", present, "step", "exp_avg", "exp_avg_sq")
        count(call, "step", state["step"])

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state, values, (first, second) = self.state[parameter], parameter._array, group["betas"]
        for name in Adam._moment_keys[: 2 + group["amsgrad"]]:
            if state.get(name) is None:
                state[name] = zeros_like(parameter)
        state["step"] = step = int(state.get("step", 0)) + 1
        decay, decoupled = group["weight_decay"], group["decoupled_weight_decay"]
        slope = elementwise("neg", grad._array) if group["maximize"] else grad._array
        if decay and not decoupled:
            slope = elementwise("add_scaled", slope, values, decay)
        mean, square = state["exp_avg"]._array, state["exp_avg_sq"]._array
        mean.assign("blend", mean, first, slope, 1 - first)
        square.assign("blend_square", square, second, slope, 1 - second)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"]._array.assign("maximum", state["max_exp_avg_sq"]._array, square)
        # Both bias corrections are folded into the two scalars.
        root, kept = sqrt(1 - _power(second, step)), 1 - group["lr"] * decay * decoupled
        values.assign(
            "adam_step", values, kept, mean, square, group["eps"] * root, group["lr"] * root / (1 - _power(first, step))
        )


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    _fixed_options: ClassVar[Mapping[str, Any]] = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)
