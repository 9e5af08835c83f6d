"""Schedules for the learning rate."""

from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from typing import Any

from convdrop import _host, _state
from convdrop._array import elementwise
from convdrop._backend import HOST, StandardFloatMode
from convdrop._core.arguments import count, items, real
from convdrop._core.dtypes import float64
from convdrop.optim._numbers import as_numbers
from convdrop.optim._optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "LRScheduler"]

# What PyTorch's states have beside the schedule itself.
_IGNORED = ("optimizer", "verbose", "_get_lr_called_within_step", "_is_initial")
# What its early releases leave out.
_OPTIONAL = ("_step_count", "_last_lr")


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
        loaded = optimizer._has_loaded_rates
        rates = optimizer._overwritten_rates or [group["lr"] for group in optimizer.param_groups]
        self.step()
        if loaded:  # load_state_dict puts the rates back
            optimizer._has_loaded_rates, optimizer._overwritten_rates = True, rates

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
        self.optimizer._has_loaded_rates, self.optimizer._overwritten_rates = False, ()

    def state_dict(self) -> dict[str, Any]:
        """Everything but the optimiser, whose own state has the current rates."""
        return {name: deepcopy(value) for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes over what `state_dict` gave, here or in PyTorch, and sets the rates of an optimiser not yet loaded."""
        self._plan_load("load_state_dict", state_dict)()

    def _plan_load(self, call: str, state_dict: Any) -> Callable[[], None]:
        own = self.state_dict()
        needed = [name for name in own if name not in _OPTIONAL]
        given = _state.checked_mapping(call, "the schedule's state", state_dict, *needed)
        # A subclass may have set attributes since its construction, so the state decides which there are.
        state = {
            name: as_numbers(call, name, deepcopy(value), like=own.get(name))
            for name, value in given.items()
            if name in own or name not in _IGNORED
        }
        loaded = copy(self)
        vars(loaded).update(state)
        loaded._check_loaded(call)
        state.setdefault("_step_count", int(loaded.last_epoch) + 1)
        if "_last_lr" in own and "_last_lr" not in given:
            loaded._step_count = 1  # asks for the closed form
            with StandardFloatMode():
                state["_last_lr"] = list(loaded.get_lr())
        previous = getattr(self, "_last_lr", [])

        def write() -> None:
            vars(self).update(state)
            self._resume_rates(state.get("_last_lr", []), previous)

        return write

    def _check_loaded(self, call: str) -> None:
        """Raises unless a loaded schedule can step."""
        real(call, "last_epoch", self.last_epoch, -1)
        count(call, "_step_count", self._step_count)
        groups = len(self.optimizer.param_groups)
        for name in ("base_lrs", "_last_lr"):
            if (found := len(items(call, name, getattr(self, name, self.base_lrs)))) != groups:
                raise ValueError(f"{call}: the schedule has {found} groups, but the optimiser {groups}.")

    def _resume_rates(self, stored: list[Any], previous: list[Any]) -> None:
        """Gives the optimiser the rates that go with a loaded state. `previous` are those that this schedule set."""
        groups = self.optimizer.param_groups
        # A loaded optimiser knows better: its rates include changes by hand, and those of other schedules.
        if self.optimizer._has_loaded_rates:
            for group, rate, replaced in zip(groups, self.optimizer._overwritten_rates, previous, strict=False):
                if group["lr"] == replaced:
                    group["lr"] = rate
            return
        for group, base, rate, replaced in zip(groups, self.base_lrs, stored, previous, strict=False):
            group["initial_lr"] = base
            if rate != replaced:
                group["lr"] = rate


class CosineAnnealingLR(LRScheduler):
    """Falls along half a cosine to `eta_min` in `T_max` steps. As in PyTorch, each rate follows from the one before."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max = count("CosineAnnealingLR", "T_max", T_max, 1)
        self.eta_min = real("CosineAnnealingLR", "eta_min", eta_min, 0)
        super().__init__(optimizer, last_epoch)

    def _check_loaded(self, call: str) -> None:
        super()._check_loaded(call)
        # PyTorch takes a T_max that is not whole.
        if not real(call, "T_max", self.T_max, 0):
            raise ValueError(f"{call}: T_max=0 is out of range. Pass the state of a schedule that has steps.")
        real(call, "eta_min", self.eta_min)
        for rate in (*self.base_lrs, *self._last_lr):
            real(call, "each rate", rate)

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
