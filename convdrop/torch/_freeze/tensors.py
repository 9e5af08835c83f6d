"""PyTorch's tensors as operands of a trace."""

import torch

from convdrop._backend.protocol import Operand
from convdrop._freeze.memory import Layout, operand_at
from convdrop.torch import _compat
from convdrop.torch._crossing import PLAIN


def is_dense_on_host(tensor: torch.Tensor) -> bool:
    """Whether it is strided elements in the host's memory, and no more."""
    is_special = tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided
    return type(tensor) in PLAIN and tensor.is_cpu and not is_special


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values."""
    return tensor.is_neg() or tensor.is_conj() or _compat.is_lazy_zero(tensor)


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if is_lazy(tensor) else tensor


def layout_of(tensor: torch.Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether a trace can take it as an operand."""
    return is_dense_on_host(tensor) and tensor.numel() > 0 and not _compat.is_lazy_zero(tensor)


def storage_of(tensor: torch.Tensor) -> tuple[torch.UntypedStorage, int, int]:
    """With its address and its size."""
    storage = tensor.untyped_storage()
    return storage, storage.data_ptr(), storage.nbytes()


def operand_of(tensor: torch.Tensor) -> Operand:
    return operand_at(tensor.data_ptr(), layout_of(tensor))
