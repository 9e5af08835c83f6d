"""Schedules for the learning rate."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from convdrop import _host, _state
from convdrop._arguments import count, real
from convdrop._array import elementwise
from convdrop._backend import HOST, StandardFloatMode
from convdrop._dtypes import float64
from convdrop.optim._optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "LRScheduler"]


class LRScheduler:
    """Sets each group's "lr" at every `step`. Subclass it with `get_lr`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        call = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{call}: optimizer is a {type(optimizer).__name__}. Pass one from convdrop.optim.")
        self.optimizer, self.last_epoch, self._step_count = optimizer, count(call, "last_epoch", last_epoch, -1), 0
        if last_epoch >= 0 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise KeyError(
                f"{call}: last_epoch={last_epoch} needs initial_lr in each group. Load the optimiser's state first."
            )
        self.base_lrs: list[Any] = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.step()

    def get_lr(self) -> list[float]:
        """Each group's rate for step `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__}: define get_lr() in the subclass.")

    def get_last_lr(self) -> list[float]:
        """The rates that the last step set."""
        return list(self._last_lr)

    def step(self) -> None:
        """Moves on by one step."""
        self.last_epoch += 1
        self._step_count += 1
        with StandardFloatMode():
            self._last_lr = list(self.get_lr())
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """Everything but the optimiser, whose own state has the current rates."""
        return {name: deepcopy(value) for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes over what `state_dict` gave."""
        self._plan_load("load_state_dict", state_dict)()

    def _plan_load(self, call: str, state_dict: Any) -> Callable[[], None]:
        names = self.state_dict().keys()
        given = _state.checked_mapping(call, "the schedule's state", state_dict, *names)
        if len(given["base_lrs"]) != len(self.base_lrs):
            raise ValueError(
                f"{call}: the schedule has {len(given['base_lrs'])} groups, but the optimiser {len(self.base_lrs)}."
            )
        return lambda: vars(self).update({name: deepcopy(given[name]) for name in names})


class CosineAnnealingLR(LRScheduler):
    """Falls along half a cosine to `eta_min` in `T_max` steps. As in PyTorch, each rate follows from the one before."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = (
            count("CosineAnnealingLR", "T_max", T_max, 1),
            real("CosineAnnealingLR", "eta_min", eta_min, 0),
        )
        super().__init__(optimizer, last_epoch)

    def _height(self, step: int) -> float:
        """(1 + cos(pi * step / T_max)) / 2, from the project's own cosine."""
        turns = _host.scalar(step % (4 * self.T_max) / (4 * self.T_max), float64, HOST)
        cosine: float = _host.to_python(elementwise("cosine_of_turns", turns))
        return cosine * cosine

    def get_lr(self) -> list[float]:
        """Each group's rate for step `last_epoch`."""
        rates, floor = [group["lr"] for group in self.optimizer.param_groups], self.eta_min
        if self.last_epoch == 0:
            return rates
        now, before = self._height(self.last_epoch), self._height(self.last_epoch - 1)
        if self._step_count == 1:
            return [floor + (base - floor) * now for base in self.base_lrs]
        if before == 0:
            return [rate + (base - floor) * now for rate, base in zip(rates, self.base_lrs, strict=True)]
        return [floor + (rate - floor) * (now / before) for rate in rates]
