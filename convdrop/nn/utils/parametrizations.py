"""Parameters that are computed from others at each use."""

from typing import Any, TypeVar

from convdrop._core.arguments import axis
from convdrop._tensor import Tensor
from convdrop.nn._functional import normalization
from convdrop.nn._module import Module
from convdrop.nn.parameter import Parameter

__all__ = ["weight_norm"]

_M = TypeVar("_M", bound=Module)


class _WeightNorm(Module):
    """`original0` is the length, and `original1` the direction."""

    def __init__(self, name: str, weight: Parameter, dim: int | None) -> None:
        super().__init__()
        # As in PyTorch, -1 means the whole tensor.
        self._name, self._dim = name, None if dim is None or dim == -1 else axis("weight_norm", dim, weight.ndim)
        self.original0 = Parameter(self._length(weight.detach()), weight.requires_grad)
        self.original1 = Parameter(weight, weight.requires_grad)

    def _length(self, weight: Tensor) -> Tensor:
        others = normalization.axes_of_one_norm(self._dim, weight.ndim)
        return weight.norm(2, others, keepdim=self._dim is not None) if others else weight.abs()

    def forward(self) -> Tensor:
        return normalization.weight_norm(self.original1, self.original0, self._dim)

    def _respell(self, state: dict[str, Any], prefix: str) -> None:
        older = prefix.removesuffix(f"parametrizations.{self._name}.") + self._name
        for suffix, name in (("_g", "original0"), ("_v", "original1")):
            if older + suffix in state and prefix + name not in state:
                state[prefix + name] = state.pop(older + suffix)


def weight_norm(module: _M, name: str = "weight", dim: int | None = 0) -> _M:
    """Makes a parameter `g * v / norm(v)`, with one norm for each index of `dim`, or with None one in all.

    The state's keys are `parametrizations.<name>.original0` and `original1`. `<name>_g` and `<name>_v` load too.
    """
    weight = module._parameters.get(name) if isinstance(module, Module) else None
    if weight is None:
        raise ValueError(
            f"weight_norm: this {type(module).__name__} has no parameter {name!r}, or it is normalised already."
        )
    computed = _WeightNorm(name, weight, dim)
    delattr(module, name)
    if "parametrizations" not in module._modules:
        module.add_module("parametrizations", Module())
    module.parametrizations.add_module(name, computed)
    return module
