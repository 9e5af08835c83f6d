"""Adam, with its weight decay in the gradient or apart from it."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from math import sqrt
from typing import Any, ClassVar

from convdrop import _state
from convdrop._backend.protocol import Column, Statement
from convdrop._core.arguments import count, flag, real
from convdrop._creation import zeros_like
from convdrop._ops.updates import update_rows
from convdrop.optim._optimizer import Group, Optimizer, Parameters

# `_ADJUSTED` is a temporary: the gradient after its sign and the weight decay.
_VALUES, _GRADIENT, _MEAN, _SQUARE, _LARGEST_SQUARE, _ADJUSTED = map(Column, range(6))


@lru_cache(maxsize=16)
def _power(base: float, exponent: int) -> float:
    """By squaring, since `**` calls libm, which differs between machines."""
    result = 1.0
    while exponent:
        result, base, exponent = result * base if exponent & 1 else result, base * base, exponent >> 1
    return result


def _statements(group: Group, step: int) -> tuple[Statement, ...]:
    statements, gradient, square = list[Statement](), _GRADIENT, _SQUARE
    (first, second), decay, decoupled = group["betas"], group["weight_decay"], group["decoupled_weight_decay"]
    if group["maximize"]:
        statements.append(("neg", _ADJUSTED, (gradient,)))
        gradient = _ADJUSTED
    if decay and not decoupled:
        statements.append(("add_scaled", _ADJUSTED, (gradient, _VALUES, decay)))
        gradient = _ADJUSTED
    statements.append(("blend", _MEAN, (_MEAN, first, gradient, 1 - first)))
    statements.append(("blend_square", _SQUARE, (_SQUARE, second, gradient, 1 - second)))
    if group["amsgrad"]:
        square = _LARGEST_SQUARE
        statements.append(("maximum", square, (square, _SQUARE)))
    # Both bias corrections are folded into the two scalars.
    root, kept = sqrt(1 - _power(second, step)), 1 - group["lr"] * decay * decoupled
    rate = group["lr"] * root / (1 - _power(first, step))
    return *statements, ("adam_step", _VALUES, (_VALUES, kept, _MEAN, square, group["eps"] * root, rate))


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

    def _update(self, parameters: Sequence[Any], group: Group) -> None:
        names, pairs = Adam._moment_keys[: 2 + group["amsgrad"]], []
        for parameter in parameters:
            state, row = self.state[parameter], [parameter._array, parameter._grad._array]
            for name in names:
                if state.get(name) is None:
                    state[name] = zeros_like(parameter)
                row.append(state[name]._array)
            state["step"] = int(state.get("step", 0)) + 1
            pairs.append((state["step"], tuple(row)))
        for step, alike in groupby(pairs, lambda pair: pair[0]):
            update_rows(_statements(group, step), [row for _, row in alike])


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
