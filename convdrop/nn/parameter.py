"""The tensors that a module learns."""

from convdrop._creation import empty
from convdrop._functions.operands import as_tensor
from convdrop._tensor import Tensor

__all__ = ["Parameter"]


class Parameter(Tensor):
    """A leaf on the memory of `data`. A module registers one that is assigned to its attribute."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        self._start((empty(0) if data is None else as_tensor("Parameter", "data", data))._array)
        self.requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
