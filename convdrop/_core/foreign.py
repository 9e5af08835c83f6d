"""Other libraries' tensors and dtypes, as NumPy arrays. PyTorch is never imported here."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop._core import dtypes
from convdrop._core.dtypes import DType


def _is_narrow_float(name: str) -> bool:
    return name.startswith(("bfloat16", "float8_"))


def dtype_named(name: str) -> DType:
    """NumPy's dtype of that name, or for bfloat16 and the float8 types that of ml_dtypes."""
    if not _is_narrow_float(name):
        return np.dtype(name)
    import ml_dtypes

    scalar_type: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar_type)


def is_tensor(value: object) -> bool:
    return hasattr(type(value), "__dlpack__")


def refuse_masked(call: str, name: str, value: object) -> None:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{call}: {name} is a masked array, and its mask would be ignored. Pass .filled(0).")


def to_numpy(call: str, name: str, tensor: Any) -> NDArray[Any]:
    """The values of a PyTorch tensor of any layout and device, or of a DLPack one, in their own dtype."""
    torch = sys.modules.get("torch")
    try:
        if torch is None or not isinstance(tensor, torch.Tensor):
            return np.from_dlpack(tensor)
        # A copy, since PyTorch refuses ever after to resize memory that it has shown to NumPy.
        dense = tensor.detach().to_dense().to("cpu", copy=True)
        dtype = str(dense.dtype).removeprefix("torch.")
        if _is_narrow_float(dtype):
            dense = dense.view(torch.int16 if dtype == "bfloat16" else torch.uint8)
        values: NDArray[Any] = dense.numpy(force=True)
        return values.view(dtype_named(dtype))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0][:200].rstrip(".")
        raise TypeError(
            f"{call}: the values of {name} cannot be read ({reason}). "
            "Pass a plain tensor that has its data, not a meta, lazy, quantized, nested or distributed one."
        ) from error


def widened(call: str, name: str, values: NDArray[Any]) -> NDArray[Any]:
    """The same numbers in a dtype that tensors hold. Only a long double is left to be rounded."""
    if _is_narrow_float(values.dtype.name) or values.dtype.name == "float16":
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return values.astype(dtypes.float32)
    if values.dtype.kind not in "biuf" or (values.dtype.name == "uint64" and (values >= 2**63).any()):
        raise TypeError(
            f"{call}: {name} has {values.dtype} values that no tensor can hold. Convert it to floats or int64 first."
        )
    return values if values.dtype.kind == "f" else values.astype(dtypes.nearest(values.dtype), copy=False)
