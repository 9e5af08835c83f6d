"""Stochastic gradient descent."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

from convdrop._backend.protocol import Column, Statement
from convdrop._core.arguments import flag, real
from convdrop._ops.updates import update_rows
from convdrop.optim._optimizer import Group, Optimizer, Parameters

# `_ADJUSTED` is a temporary: the gradient after its sign, the weight decay and Nesterov's term.
_VALUES, _GRADIENT, _VELOCITY, _ADJUSTED = map(Column, range(4))


def _statements(group: Group, is_first: bool) -> tuple[Statement, ...]:
    statements, gradient, momentum = list[Statement](), _GRADIENT, group["momentum"]
    if group["maximize"]:
        statements.append(("neg", _ADJUSTED, (gradient,)))
        gradient = _ADJUSTED
    if group["weight_decay"]:
        statements.append(("add_scaled", _ADJUSTED, (gradient, _VALUES, group["weight_decay"])))
        gradient = _ADJUSTED
    if momentum:
        blended = _VELOCITY, momentum, gradient, 1 - group["dampening"]
        statements.append(("copy", _VELOCITY, (gradient,)) if is_first else ("blend", _VELOCITY, blended))
        if group["nesterov"]:
            statements.append(("add_scaled", _ADJUSTED, (gradient, _VELOCITY, momentum)))
        gradient = _ADJUSTED if group["nesterov"] else _VELOCITY
    return *statements, ("add_scaled", _VALUES, (_VALUES, gradient, -group["lr"]))


class SGD(Optimizer):
    """Gradient descent, with momentum and weight decay as PyTorch defines them."""

    _moment_keys = ("momentum_buffer",)
    _implied_options: ClassVar[Mapping[str, Any]] = {"nesterov": False, "maximize": False}

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**options, "nesterov": nesterov, "maximize": maximize})

    def _check(self, call: str, group: Group) -> None:
        for name in ("lr", "momentum", "dampening", "weight_decay"):
            group[name] = real(call, name, group[name], 0)
        flag(call, "maximize", group["maximize"])
        if flag(call, "nesterov", group["nesterov"]) and (group["dampening"] or not group["momentum"]):
            raise ValueError(f"{call}: nesterov=True needs a momentum above 0, and dampening=0.")

    def _update(self, parameters: Sequence[Any], group: Group) -> None:
        if not group["momentum"]:
            update_rows(_statements(group, False), [(each._array, each._grad._array) for each in parameters])
            return
        pairs = [(each, self.state[each].get("momentum_buffer")) for each in parameters]
        for is_first, alike in groupby(pairs, lambda pair: pair[1] is None):
            run: list[Any] = [(each, each._of(each._array.empty_like()) if is_first else held) for each, held in alike]
            rows = [(each._array, each._grad._array, velocity._array) for each, velocity in run]
            update_rows(_statements(group, is_first), rows)
            for parameter, velocity in run if is_first else ():
                self.state[parameter]["momentum_buffer"] = velocity
