"""The functions that make tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop import _host, _random
from convdrop._arguments import check_elements, flag, float32, float_dtype, star_integers
from convdrop._array import Array
from convdrop._backend import backend_for
from convdrop._random import Generator
from convdrop._tensor import Tensor

Size = int | Sequence[int]


def tensor(data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A copy of `data`. Python floats become float32, and arrays keep their dtype, unless `dtype` says otherwise."""
    backend = backend_for("tensor", device)
    values = data.numpy(force=True) if isinstance(data, Tensor) else np.asarray(data)
    if values.dtype.kind not in "fiub":
        raise TypeError(f"tensor: the data has dtype {values.dtype}. Pass real numbers.")
    if dtype is None:
        if values.dtype.kind != "f":
            raise TypeError(
                f"tensor: the data is {values.dtype}, and tensors hold floats. Pass dtype=convdrop.float32."
            )
        dtype = values.dtype.newbyteorder("=") if hasattr(data, "dtype") else float32
    array = _host.upload("tensor", _host.rounded(values, float_dtype("tensor", dtype)), backend)
    return Tensor._of(array).requires_grad_(requires_grad)


def from_numpy(ndarray: NDArray[Any], /) -> Tensor:
    """A tensor on the array's own memory, with its strides, negative and zero ones too."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: a {type(ndarray).__name__} is not a NumPy array. Call convdrop.tensor(data).")
    return Tensor._of(_host.share("from_numpy", "the array", ndarray))


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor on the CPU memory of any object that has `__dlpack__`."""
    if not hasattr(ext_tensor, "__dlpack__"):
        raise TypeError(f"from_dlpack: a {type(ext_tensor).__name__} has no __dlpack__. Pass the array, not a capsule.")
    if hasattr(ext_tensor, "resolve_neg"):
        # PyTorch negates lazily, and DLPack would lose the sign.
        ext_tensor = ext_tensor.resolve_neg()
    return Tensor._of(_host.share("from_dlpack", "the array", np.from_dlpack(ext_tensor)))


def _empty(call: str, size: tuple[Size, ...], dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    shape = star_integers(call, "size", size)
    check_elements(call, shape)
    array = Array.empty(backend_for(call, device), float32 if dtype is None else float_dtype(call, dtype), shape)
    return Tensor._of(array).requires_grad_(flag(call, "requires_grad", requires_grad))


def _filled(result: Tensor, value: float) -> Tensor:
    _host.fill(result._array, value)
    return result


def _drawn(call: str, result: Tensor, generator: Generator | None) -> Tensor:
    draw = _random.next_draw(_random.resolve(call, generator))
    if result.numel():
        result._array.storage.backend.draw(result._array, draw, normal=call == "randn")
    return result


def zeros(*size: Size, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A tensor of zeros, in float32 unless `dtype` says otherwise."""
    return _filled(_empty("zeros", size, dtype, device, requires_grad), 0)


def ones(*size: Size, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A tensor of ones, in float32 unless `dtype` says otherwise."""
    return _filled(_empty("ones", size, dtype, device, requires_grad), 1)


def rand(
    *size: Size, generator: Generator | None = None, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Uniform numbers in [0, 1)."""
    return _drawn("rand", _empty("rand", size, dtype, device, requires_grad), generator)


def randn(
    *size: Size, generator: Generator | None = None, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Normal numbers with mean 0 and variance 1."""
    return _drawn("randn", _empty("randn", size, dtype, device, requires_grad), generator)
