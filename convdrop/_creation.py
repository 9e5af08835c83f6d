"""The functions that make tensors. Floats are float32 unless `dtype` says otherwise."""

from math import ceil, isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convdrop import _cuda_interface, _dlpack, _host, _random, _sharing
from convdrop._array import Array, elementwise
from convdrop._backend import StandardFloatMode, backend_for
from convdrop._backend.protocol import Backend, Device
from convdrop._core import dtypes, foreign
from convdrop._core.arguments import (
    check_elements,
    count,
    flag,
    integer,
    integers,
    number,
    representable,
    star_integers,
)
from convdrop._core.dtypes import DType, float32, float64, int64
from convdrop._core.layout import Shape, strides_like
from convdrop._functions.operands import as_tensor as checked_tensor
from convdrop._functions.shapes import Size
from convdrop._ops import sorting
from convdrop._random import Generator
from convdrop._tensor import Tensor, filled


def device(type: str, index: int | None = None) -> Device:
    """The name of a device that is available, such as "cpu" or "cuda:0". A plain string serves as well."""
    return backend_for("device", type if index is None else f"{type}:{index}").device


def _backend_and_dtype(
    call: str, dtype: Any, device: Any, requires_grad: bool, default: DType = float32
) -> tuple[Backend, DType]:
    chosen = default if dtype is None else dtypes.checked(call, dtype)
    if flag(call, "requires_grad", requires_grad):
        dtypes.check_float(call, "a tensor that requires a gradient", chosen)
    return backend_for(call, device), chosen


def _leaf(array: Array, requires_grad: bool) -> Tensor:
    return Tensor._of(array).requires_grad_(requires_grad)


def _on_host(data: Any) -> Any:
    if isinstance(data, Tensor):
        return data.numpy(force=True)
    nested = isinstance(data, list | tuple) and len(data) and isinstance(data[0], list | tuple | Tensor)
    return [_on_host(item) for item in data] if nested else data


def _with_sign_resolved(data: Any) -> Any:
    # PyTorch negates lazily, and neither protocol would carry the sign.
    return data.resolve_neg() if hasattr(data, "resolve_neg") else data


def tensor(data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A copy of `data`. Python floats become float32 and ints int64. Arrays keep their dtype."""
    foreign.refuse_masked("tensor", "the data", data)
    if not isinstance(data, Tensor) and hasattr(data, "__cuda_array_interface__"):
        data = Tensor._of(_cuda_interface.share("tensor", _with_sign_resolved(data)))
    values = np.asarray(_on_host(data))
    if values.dtype.kind not in "fiub":
        raise TypeError(f"tensor: the data has dtype {values.dtype}. Pass real numbers of at most 64 bits.")
    own = values.dtype.newbyteorder("=") if hasattr(data, "dtype") or values.dtype.kind != "f" else float32
    if dtype is None and dtypes.supported(own) is None:
        raise TypeError(
            f"tensor: the data is {own}, which tensors cannot hold. Pass dtype=convdrop.{dtypes.nearest(own)}."
        )
    device = data.device if device is None and isinstance(data, Tensor) else device
    backend, chosen = _backend_and_dtype("tensor", own if dtype is None else dtype, device, requires_grad)
    # NumPy leaves a float that is out of an integer's range to the processor.
    staged = float64 if values.dtype.kind == "f" != chosen.kind else chosen
    array = _host.upload("tensor", values, staged, backend)
    return _leaf(array if staged is chosen else array.copy(chosen), requires_grad)


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """Shares the memory of a tensor, a NumPy array or an object with `__cuda_array_interface__`, where it can."""
    if isinstance(data, np.ndarray) and dtypes.supported(data.dtype):
        data = from_numpy(data)
    elif not isinstance(data, Tensor):
        if not hasattr(data, "__cuda_array_interface__"):
            return tensor(data, dtype=dtype, device=device)
        data = Tensor._of(_cuda_interface.share("as_tensor", _with_sign_resolved(data)))
    result: Tensor = data.to(device=device, dtype=dtype)
    return result


def from_numpy(ndarray: NDArray[Any], /) -> Tensor:
    """A tensor on the array's own memory, with its strides, negative and zero ones too."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: a {type(ndarray).__name__} is not a NumPy array. Call convdrop.tensor(data).")
    return Tensor._of(_sharing.imported(_host.share("from_numpy", "the array", ndarray)))


def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of any object that has `__dlpack__`, on the CPU or on a GPU.

    It is a copy if `copy` is True, or if `device` is another than the object's. With `copy=False`, that is an error.
    """
    call = "from_dlpack"
    if not hasattr(ext_tensor, "__dlpack__"):
        raise TypeError(f"{call}: a {type(ext_tensor).__name__} has no __dlpack__. Pass the array, not a capsule.")
    copy, source = None if copy is None else flag(call, "copy", copy), _with_sign_resolved(ext_tensor)
    if isinstance(source, Tensor):
        if source.requires_grad:
            raise RuntimeError(f"{call}: the tensor requires a gradient, which would be lost. Call .detach() first.")
        array = source._array
    elif hasattr(source, "__cuda_array_interface__") and not _dlpack.is_on_gpu(source):
        array = _cuda_interface.share(call, source)
    else:
        array = _dlpack.share(call, source)
    own = array.storage.backend
    backend = own if device is None else backend_for(call, device)
    if copy is False and (backend is not own or source is not ext_tensor):
        reason = "is negated lazily" if backend is own else f"is on {own.device}, not {backend.device}"
        raise ValueError(f"{call}: the array {reason}, so it needs a copy. Leave out copy=False.")
    return Tensor._of(array.copy() if copy and backend is own else _host.moved(array, backend))


def _filled(call: str, shape: Shape, value: float, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    return _leaf(filled(call, *_backend_and_dtype(call, dtype, device, requires_grad), shape, value), requires_grad)


def zeros(
    *sizes: Size, size: Size | None = None, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of zeros."""
    return _filled("zeros", star_integers("zeros", "size", sizes, size), 0, dtype, device, requires_grad)


def ones(
    *sizes: Size, size: Size | None = None, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of ones."""
    return _filled("ones", star_integers("ones", "size", sizes, size), 1, dtype, device, requires_grad)


def empty(
    *sizes: Size, size: Size | None = None, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """A tensor to be filled. It holds zeros, so that even a forgotten one gives the same bits everywhere."""
    return _filled("empty", star_integers("empty", "size", sizes, size), 0, dtype, device, requires_grad)


def full(
    size: Size, fill_value: float, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of one value, which also decides the default dtype."""
    value = number("full", "fill_value", fill_value)
    dtype = dtypes.of_number(value) if dtype is None else dtype
    return _filled("full", star_integers("full", "size", (size,)), value, dtype, device, requires_grad)


def eye(n: int, m: int | None = None, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """A matrix with ones on its diagonal and zeros elsewhere."""
    result = _filled("eye", integers("eye", "n and m", (n, n if m is None else m)), 0, dtype, device, requires_grad)
    result._array.view((min(result.shape),), (sum(result.stride()),)).fill(1)
    return result


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """`start + i * step`, short of `end`; `arange(n)` counts from 0. It is int64 if all three are integers."""
    first, last, step = (
        number("arange", "each argument", each) for each in ((0, start, step) if end is None else (start, end, step))
    )
    whole = not any(type(each) is float for each in (first, last, step))
    backend, chosen = _backend_and_dtype("arange", dtype, device, requires_grad, int64 if whole else float32)
    with StandardFloatMode():
        if not (step and isfinite(steps := (last - first) / step) and steps >= 0):
            raise ValueError(f"arange: steps of {step} do not lead from {first} to {last}. Check the step's sign.")
        length = count("arange", "the length", -((first - last) // step) if whole else ceil(steps))
    positions = _host.upload("arange", np.arange(length), int64 if whole else float64, backend)
    return _leaf(elementwise("add_scaled", first, positions, step).copy(chosen), requires_grad)


def _drawn(
    call: str, shape: Shape, generator: object, dtype: Any, device: Any, requires_grad: bool, normal: bool = False
) -> Tensor:
    backend, chosen = _backend_and_dtype(call, dtype, device, requires_grad)
    dtypes.check_float(call, "the result", chosen)
    check_elements(call, shape)
    array = _random.drawn(_random.resolve(call, generator), backend, chosen, shape, normal)
    return _leaf(array, requires_grad)


def rand(
    *sizes: Size,
    size: Size | None = None,
    generator: Generator | None = None,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform numbers in [0, 1)."""
    return _drawn("rand", star_integers("rand", "size", sizes, size), generator, dtype, device, requires_grad)


def randn(
    *sizes: Size,
    size: Size | None = None,
    generator: Generator | None = None,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Normal numbers with mean 0 and variance 1."""
    shape = star_integers("randn", "size", sizes, size)
    return _drawn("randn", shape, generator, dtype, device, requires_grad, normal=True)


def randperm(n: int, *, generator: Generator | None = None, dtype: Any = None, device: Any = None) -> Tensor:
    """The integers below `n` in a random order."""
    _, chosen = _backend_and_dtype("randperm", dtype, device, False, int64)
    keys = _drawn("randperm", (count("randperm", "n", n),), generator, float64, device, False)
    return Tensor._of(sorting.argsort(keys._array, 0, descending=False)).to(chosen)


def randint(
    low: int = 0,
    high: Any = None,
    size: Size | None = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    """Uniform integers from `low` and short of `high`. `randint(high, size)` starts from 0."""
    if size is None or high is None:
        low, high, size = 0, low, high if size is None else size
    low, high = integer("randint", "low", low), integer("randint", "high", high)
    _, chosen = _backend_and_dtype("randint", dtype, device, False, int64)
    if not 0 < high - low <= 2**32 or isinstance(size, int):
        raise ValueError(
            f"randint: low={low}, high={high}, size={size}. Pass a range of 1 to 2**32 values, and a tuple."
        )
    for bound in (low, high - 1):
        representable("randint", number("randint", "each bound", bound), chosen)
    shape = star_integers("randint", "size", (size,))
    scaled: Tensor = _drawn("randint", shape, generator, float64, device, False) * (high - low)
    return scaled.long().add(low).to(chosen)


def _like(call: str, input: Tensor, dtype: Any, device: Any, requires_grad: bool) -> Array:
    """With its axes in the input's order."""
    x = checked_tensor(call, "input", input)
    backend, chosen = _backend_and_dtype(call, dtype, x.device if device is None else device, requires_grad, x.dtype)
    return Array.empty(backend, chosen, x.shape, strides_like(x.shape, x.shape, x.stride()))


def zeros_like(input: Tensor, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """Zeros with the input's shape and layout, and by default its dtype and device."""
    return _leaf(_like("zeros_like", input, dtype, device, requires_grad).fill(0), requires_grad)


def ones_like(input: Tensor, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """Like `zeros_like`, with ones."""
    return _leaf(_like("ones_like", input, dtype, device, requires_grad).fill(1), requires_grad)


def empty_like(input: Tensor, *, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Tensor:
    """Like `zeros_like`, for a tensor that is to be filled."""
    return _leaf(_like("empty_like", input, dtype, device, requires_grad).fill(0), requires_grad)


def full_like(
    input: Tensor, fill_value: float, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Like `zeros_like`, with `fill_value`."""
    out = _like("full_like", input, dtype, device, requires_grad)
    element = representable("full_like", number("full_like", "fill_value", fill_value), out.dtype)
    return _leaf(out.fill(element), requires_grad)


def _drawn_like(
    call: str, input: Tensor, generator: object, dtype: Any, device: Any, requires_grad: bool, normal: bool = False
) -> Tensor:
    out = _like(call, input, dtype, device, requires_grad)
    drawn = _drawn(call, out.shape, generator, out.dtype, out.storage.backend.device, False, normal)._array
    return _leaf(drawn if drawn.strides == out.strides else out.fill(drawn), requires_grad)


def rand_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `zeros_like`, with the numbers of `rand`."""
    return _drawn_like("rand_like", input, generator, dtype, device, requires_grad)


def randn_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `zeros_like`, with the numbers of `randn`."""
    return _drawn_like("randn_like", input, generator, dtype, device, requires_grad, normal=True)
