"""The base class of optimisers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar

from convdrop import _creation, _state
from convdrop._backend import StandardFloatMode
from convdrop._core import foreign
from convdrop._core.arguments import is_number, items
from convdrop._functions.operands import as_floats
from convdrop._graph.mode import enable_grad, no_grad
from convdrop._ops.checks import check_same_kind
from convdrop._ops.inplace import check_writable
from convdrop._tensor import Tensor
from convdrop.optim._numbers import as_numbers

Group = dict[str, Any]
Parameters = Iterable[Tensor] | Iterable[Group]


class Optimizer:
    """Holds `param_groups`, which are dicts of "params" and options, and a dict of `state` for each parameter."""

    # The entries of a parameter's state that have one element for each of the parameter's.
    _moment_keys: ClassVar[tuple[str, ...]] = ()
    # What a loaded group means by leaving an option out, as older PyTorch releases do.
    _implied_options: ClassVar[Mapping[str, Any]] = {}
    # What a loaded group cannot change.
    _fixed_options: ClassVar[Mapping[str, Any]] = {}
    # True from the loading of a scheduled run's state until the schedule's next step. The rates are then the run's.
    _has_loaded_rates = False
    # Those rates, if a schedule has been made since and has overwritten them.
    _overwritten_rates: Sequence[Any] = ()

    def __init__(self, params: Parameters, defaults: Mapping[str, Any]) -> None:
        call = type(self).__name__
        self.defaults, self.param_groups = dict(defaults), list[Group]()
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        if isinstance(params, Tensor | set):
            raise TypeError(f"{call}: params is a {type(params).__name__}. Pass a list, or model.parameters().")
        given = items(call, "params", params)
        if not given:
            raise ValueError(f"{call}: params is empty. Pass a fresh model.parameters(); it can be used only once.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _check(self, call: str, group: Group) -> None:
        """Raises unless the group's options are valid."""

    def _check_state(self, call: str, state: Mapping[str, Any]) -> None:
        """Raises unless this is one parameter's whole state."""

    def _update(self, parameters: Sequence[Tensor], group: Group) -> None:
        """Each has a gradient."""
        raise NotImplementedError(f"{type(self).__name__}: define step() in the subclass.")

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters with options of their own. The rest come from `defaults`."""
        call = type(self).__name__
        given = _state.checked_mapping(call, "a parameter group", param_group, "params")["params"]
        if isinstance(given, set):
            raise TypeError(f"{call}: a group's params is a set, whose order changes from run to run. Pass a list.")
        parameters = [
            as_floats(call, "each parameter", each)
            for each in ([given] if isinstance(given, Tensor) else items(call, "params", given))
        ]
        everyone = [*self._parameters(), *parameters]
        if len(set(map(id, everyone))) < len(everyone) or not all(each.is_leaf for each in parameters):
            raise ValueError(f"{call}: a parameter appears twice, or is not a leaf. List each leaf once.")
        group = {**self.defaults, **param_group, "params": parameters}
        self._check(call, group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops every parameter's gradient, or fills it with zeros."""
        _state.zero_grads(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Returns what `closure`, which is called first, returned."""
        call = f"{type(self).__name__}.step"
        with enable_grad():
            loss = None if closure is None else closure()
        pending = [[each for each in group["params"] if each._grad is not None] for group in self.param_groups]
        for group in self.param_groups:
            self._check(call, group)
        with no_grad():
            for parameters in pending:
                for parameter in parameters:
                    self._check_parameter(call, parameter)
        with StandardFloatMode():
            for parameters, group in zip(pending, self.param_groups, strict=True):
                for parameter in parameters:
                    parameter._array.storage.version += 1
                if parameters:
                    self._update(parameters, group)
        return loss

    def _check_parameter(self, call: str, parameter: Tensor) -> None:
        check_writable(call, parameter)
        own = parameter._array
        for name, value in self.state.get(parameter, {}).items():
            if not isinstance(value, Tensor):
                continue
            other = value._array
            if other.dtype is not own.dtype or other.storage.backend is not own.storage.backend:
                check_same_kind(call, "a parameter", parameter, f"its {name}", value)
            if other.shape != own.shape:
                raise ValueError(
                    f"{call}: a parameter is {own.shape}, but its {name} is {other.shape}. Make a new optimiser."
                )

    def state_dict(self) -> dict[str, Any]:
        """The options and state, with parameters numbered in order. The tensors share the optimiser's memory."""
        numbers = {id(parameter): number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {numbers[id(each)]: dict(self.state[each]) for each in self._parameters() if self.state.get(each)},
            "param_groups": [
                {**group, "params": [numbers[id(each)] for each in group["params"]]} for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave, here or in PyTorch. If any of it does not fit, nothing is changed."""
        self._plan_load("load_state_dict", state_dict)()

    def _plan_load(self, call: str, state_dict: Any) -> Callable[[], None]:
        given = _state.checked_mapping(call, "the optimiser's state", state_dict, "state", "param_groups")
        groups = [self._restored_group(call, each) for each in items(call, "param_groups", given["param_groups"])]
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"{call}: the state has groups of {sizes[0]} parameters, but the optimiser {sizes[1]}. Check the model."
            )
        # JSON and some checkpoint tools turn the keys into strings.
        stored = {
            str(number): entries
            for number, entries in _state.checked_mapping(call, "the parameters' state", given["state"]).items()
        }
        state = {}
        for group, own in zip(groups, self.param_groups, strict=True):
            for number, parameter in zip(group["params"], own["params"], strict=True):
                if (entries := stored.get(str(number))) is not None:
                    state[parameter] = self._restored_state(call, f"parameter {number}", entries, parameter)
            group["params"] = own["params"]
            self._check(call, group)

        def write() -> None:
            self.param_groups, self.state = groups, defaultdict(dict, state)
            self._has_loaded_rates, self._overwritten_rates = all("initial_lr" in group for group in groups), ()

        return write

    def _restored_group(self, call: str, stored: Any) -> Group:
        needed = [name for name in self.defaults if name not in self._implied_options]
        group = deepcopy(dict(_state.checked_mapping(call, "a parameter group", stored, "params", *needed)))
        group["params"] = items(call, "a group's params", group["params"])
        for name, value in self._implied_options.items():
            group.setdefault(name, value)
        for name, default in {**self.defaults, "initial_lr": self.defaults.get("lr")}.items():
            if name in group:
                group[name] = as_numbers(call, name, group[name], like=default)
        return {**group, **self._fixed_options}

    def _restored_state(self, call: str, owner: str, stored: Any, parameter: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for key, value in _state.checked_mapping(call, f"the state of {owner}", stored).items():
            name = f"{key} of {owner}"
            if key == "step":
                step = as_numbers(call, name, value, like=0)
                state[key] = int(step) if is_number(step) and float(step).is_integer() else step
            elif value is None or not (key in self._moment_keys or foreign.is_tensor(value)):
                state[key] = deepcopy(value)
            elif key in self._moment_keys or value.shape == parameter.shape:
                state[key] = _creation.empty_like(parameter).copy_(_state.fitted(call, name, value, parameter))
            elif type(self).step is Optimizer.step:
                raise ValueError(
                    f"{call}: {type(self).__name__} keeps no {name}, so another kind of optimiser saved it."
                )
            else:
                state[key] = _creation.tensor(_state.as_stored(call, name, value), device=parameter.device)
        if state:
            self._check_state(call, state)
        return state

    def __repr__(self) -> str:
        groups = [{key: value for key, value in group.items() if key != "params"} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(str, groups))})"
