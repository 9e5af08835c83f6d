"""Stochastic gradient descent."""

from collections.abc import Mapping
from typing import Any, ClassVar

from convdrop._array import elementwise
from convdrop._core.arguments import flag, real
from convdrop._tensor import Tensor
from convdrop.optim._optimizer import Group, Optimizer, Parameters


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

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        values, momentum = parameter._array, group["momentum"]
        slope = elementwise("neg", grad._array) if group["maximize"] else grad._array.apart_from(values)
        if group["weight_decay"]:
            slope = elementwise("add_scaled", slope, values, group["weight_decay"])
        if momentum:
            state = self.state[parameter]
            if state.get("momentum_buffer") is None:
                velocity = values.empty_like().fill(slope)
                state["momentum_buffer"] = parameter._of(velocity)
            else:
                velocity = state["momentum_buffer"]._array
                velocity.assign("blend", velocity, momentum, slope, 1 - group["dampening"])
            slope = elementwise("add_scaled", slope, velocity, momentum) if group["nesterov"] else velocity
        values.assign("add_scaled", values, slope, -group["lr"])
