"""Digests of tensors' values, whatever their layout and device. The caller hides this work from PyTorch's modes."""

import ctypes

import torch
import xxhash

from convdrop.torch._crossing import materialized


def digest(tensor: torch.Tensor) -> str:
    """XXH3's 64 bits, of the elements in row-major order."""
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    dense = materialized(tensor.detach()).resolve_conj().cpu().contiguous()
    size = dense.numel() * dense.element_size()
    return xxhash.xxh3_64_hexdigest(memoryview((ctypes.c_char * size).from_address(dense.data_ptr() if size else 1)))


def described(tensor: torch.Tensor) -> str:
    """Such as "float32 (8, 3) 2d06800538d394c2"."""
    kind = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_meta or tensor.is_nested or type(tensor.data) is not torch.Tensor:
        return f"{kind} {type(tensor).__name__} unread"
    return f"{kind} {tuple(tensor.shape)} {digest(tensor)}"
