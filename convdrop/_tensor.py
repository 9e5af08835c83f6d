"""The public Tensor: its description, history and conversions, and the functions of `_functions` as its methods."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from enum import Enum
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from convdrop import _cuda_interface, _dlpack, _engine, _host
from convdrop._array import Array, Storage
from convdrop._backend import HOST, backend_for
from convdrop._backend.protocol import Backend, Device
from convdrop._core import dtypes, layout
from convdrop._core.arguments import axis, check_elements, flag, is_number, number, representable, star_integers
from convdrop._core.dtypes import DType, bool_, float32, float64, int64, uint8
from convdrop._core.layout import Shape
from convdrop._functions import arithmetic, extremes, indexing, inplace, logic, products, reductions, shapes, unary
from convdrop._functions.numpy_protocol import array_function
from convdrop._functions.operands import as_tensor, as_tensors
from convdrop._graph.variable import Variable
from convdrop._ops import views
from convdrop._ops.arithmetic import bitwise_and, bitwise_or, bitwise_xor
from convdrop._ops.checks import check_same_kind

# The class has methods called `float` and `bool`.
Number = builtins.float
Bool = builtins.bool


class MemoryFormat(Enum):
    """An order of the axes in memory. The value is the rank that it needs."""

    contiguous_format = None
    channels_last = 4
    channels_last_3d = 5


def _axis_order(call: str, memory_format: object, shape: Shape) -> Shape | None:
    if not isinstance(memory_format, MemoryFormat):
        raise TypeError(f"{call}: memory_format is {memory_format!r}. Pass convdrop.channels_last or one of its kind.")
    if memory_format.value not in (None, len(shape)):
        raise ValueError(f"{call}: {memory_format.name} needs {memory_format.value} axes, but the shape is {shape}.")
    return None if memory_format.value is None else (0, *range(2, len(shape)), 1)


def filled(call: str, backend: Backend, dtype: DType, shape: Shape, value: Number) -> Array:
    check_elements(call, shape)
    element = representable(call, number(call, "fill_value", value), dtype)
    return Array.empty(backend, dtype, shape).fill(element)


def cuda_name(device: int | str | None) -> str:
    return "cuda" if device is None else device if isinstance(device, str) else f"cuda:{device}"


def destination(call: str, arguments: tuple[Any, ...], device: Any, dtype: Any) -> tuple[Any, DType | None]:
    """The device and dtype that the arguments of a `to` name. Either may be None."""
    for argument in arguments:
        if isinstance(argument, Tensor) and device is None and dtype is None:
            device, dtype = argument.device, argument.dtype
        elif isinstance(argument, str) and device is None:
            device = argument
        elif dtype is None:
            dtype = argument
        else:
            raise TypeError(f"{call}: {arguments} names two devices or dtypes. Pass a device, a dtype, or one of each.")
    name = None if device is None else backend_for(call, device).device
    return name, None if dtype is None else dtypes.checked(call, dtype)


class Tensor(Variable, unary.UnaryMethods):
    """Strided elements on a device, which can record how they were computed.

    Make one with `tensor`, `from_numpy`, `zeros`, `randn` and the like. As in PyTorch, `Tensor(2, 3)` and
    `Tensor([1, 2])` also give one in float32, and methods mean what they do there.
    """

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then leaves `array * tensor` to us, and the graph survives
    __array_function__ = array_function
    __hash__ = Variable.__hash__

    def __init__(self, *arguments: Any) -> None:
        if all(isinstance(each, Integral) for each in arguments):
            self._start(filled("Tensor", HOST, float32, star_integers("Tensor", "size", arguments or (0,)), 0))
        elif len(arguments) == 1 and isinstance(arguments[0], list | np.ndarray):
            self._start(_host.upload("Tensor", arguments[0], float32, HOST))
        else:
            raise TypeError("Tensor: pass sizes, or one list or array. Better, call convdrop.zeros or convdrop.tensor.")

    # Description

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._array.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._array.shape)

    @property
    def dtype(self) -> DType:
        """`convdrop.float32`, `float64`, `int64`, `uint8` or `bool`, which are NumPy's dtypes."""
        return self._array.dtype

    @property
    def device(self) -> Device:
        """The device's name, a string that also has `type` and `index`."""
        return self._array.storage.backend.device

    @property
    def is_cuda(self) -> Bool:
        """Whether the tensor is on a GPU."""
        return self.device.type == "cuda"

    def dim(self) -> int:
        """The number of axes."""
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one axis."""
        return self.shape if dim is None else self.shape[self._own_axis("size", dim)]

    def stride(self, dim: int | None = None) -> Any:
        """The strides in elements, or that of one axis. They may be negative or zero."""
        return self._array.strides if dim is None else self._array.strides[self._own_axis("stride", dim)]

    def _own_axis(self, call: str, dim: int) -> int:
        if not self.shape:
            raise IndexError(f"{call}: a 0-D tensor has no dim {dim}. Call {call}() without one.")
        return axis(call, dim, self.ndim)

    def is_contiguous(self, memory_format: MemoryFormat = MemoryFormat.contiguous_format) -> Bool:
        """Whether the elements are dense, in row-major order or that of `memory_format`."""
        if isinstance(memory_format, MemoryFormat) and memory_format.value not in (None, self.ndim):
            return False
        return layout.is_dense(self.shape, self.stride(), _axis_order("is_contiguous", memory_format, self.shape))

    def is_floating_point(self) -> Bool:
        """Whether the dtype is float32 or float64."""
        return self.dtype.kind == "f"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a 0-D tensor has no length. Call .item() for its value.")
        return self.shape[0]

    def __repr__(self) -> str:
        notes = [
            np.array2string(self.numpy(force=True), separator=", ", prefix="tensor("),
            f"device={self.device!r}" * (self.device != HOST.device),
            f"dtype={self.dtype}" * (self.dtype in (float64, uint8)),
            f"grad_fn={self._node}" if self._node else "requires_grad=True" * self._requires_grad,
        ]
        return f"tensor({', '.join(filter(None, notes))})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.shape else repr(self)

    # Autograd

    @property
    def requires_grad(self) -> Bool:
        """Whether operations on this tensor are recorded."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: Bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: Bool = True) -> Self:
        """Sets `requires_grad` on a leaf."""
        requires_grad = flag("requires_grad_", "requires_grad", requires_grad)
        if self._history is not None and not requires_grad:
            raise RuntimeError("requires_grad_: only a leaf can stop requiring a gradient. Call .detach().")
        if self._history is None and requires_grad:
            dtypes.check_float("requires_grad_", "the tensor", self.dtype)
            self._base = None
        self._requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> Bool:
        """Whether no recorded operation made this tensor."""
        return self._history is None

    @property
    def grad_fn(self) -> object | None:
        """An opaque record of the operation that made this tensor, or None for a leaf."""
        return self._node

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that `backward` has sent here. Set it to None to start again."""
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is not None:
            if not isinstance(value, Tensor):
                raise TypeError(f"grad: a {type(value).__name__} cannot be a gradient. Assign a Tensor or None.")
            check_same_kind("grad", "the tensor", self, "the gradient", value)
            if value.shape != self.shape:
                raise ValueError(
                    f"grad: the gradient has shape {value.shape}, but must have the tensor's {self.shape}."
                )
        self._grad = value

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: Bool | None = None,
        create_graph: Bool = False,
        inputs: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        """Adds this tensor's gradient to the `.grad` of every leaf behind it, or only of `inputs`."""
        receivers = None if inputs is None else as_tensors("backward", "inputs", inputs)
        _engine.backward("backward", [self], [gradient], receivers, retain_graph, create_graph)

    def detach(self) -> Tensor:
        """The same memory without a history."""
        return self._of(self._array)

    @property
    def data(self) -> Tensor:
        """Like `detach()`, but a backward pass does not notice what is written to it. Assigning replaces a leaf's."""
        array, own = self._array, self._array.storage
        own.exposed = True  # the new storage may be handed to NumPy
        storage = Storage(own.backend, own.owner, own.writable)
        return self._of(Array(storage, array.address, array.shape, array.strides, array.dtype))

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"data: a {type(value).__name__} cannot be a tensor's data. Assign a Tensor.")
        own, new = self._array, value._array
        is_same_view = (new.address, new.shape, new.strides) == (own.address, own.shape, own.strides)
        if is_same_view and new.storage.owner is own.storage.owner:
            return
        if self._history is not None:
            raise RuntimeError(
                "data: only a leaf's can be replaced. Write to it with .data.copy_(), or detach() first."
            )
        if self._requires_grad:
            dtypes.check_float("data", "the new data", new.dtype)
        if (new.shape, new.dtype, value.device) != (own.shape, own.dtype, self.device):
            self._grad = None
        for view in self._live_views():
            view._base = None
        self._array, self._base, self._views = new, None, None

    # Conversion

    def numpy(self, *, force: Bool = False) -> NDArray[Any]:
        """A NumPy array on the same memory, with the same strides. `force` detaches first, and copies from a GPU."""
        if self._requires_grad and not force:
            raise RuntimeError("numpy: the tensor requires a gradient, which NumPy would lose. Call .detach().numpy().")
        if self._array.storage.backend is not HOST and not force:
            raise TypeError(f"numpy: the tensor is on {self.device}, which NumPy cannot read. Call .cpu().numpy().")
        self._array.storage.exposed = True
        return _host.to_numpy(self._array)

    def __array__(self, dtype: Any = None, copy: Bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        if copy is False and dtype is not None and array.dtype != dtype:
            raise ValueError(f"asarray: {array.dtype} cannot become {dtype} without a copy. Leave out copy=False.")
        return array.astype(array.dtype if dtype is None else dtype, copy=builtins.bool(copy))

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Bool | None = None
    ) -> Any:
        if self._requires_grad:
            raise RuntimeError("__dlpack__: the tensor requires a gradient, which would be lost. Call .detach() first.")
        return _dlpack.export(self._array, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.device_of(self._array)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self.is_cuda:
            raise AttributeError(f"__cuda_array_interface__: the tensor is on {self.device}. Call .cuda() first.")
        if self._requires_grad:
            raise RuntimeError("__cuda_array_interface__: the tensor requires a gradient. Call .detach() first.")
        return _cuda_interface.describe(self._array)

    def _check_copyable(self) -> None:
        if self._history is not None:
            raise RuntimeError("copy or pickle: a graph cannot be copied. Call .detach() or .clone().")

    def __copy__(self) -> Self:
        """Another leaf on the same memory, with the same `.grad`."""
        self._check_copyable()
        twin = object.__new__(type(self))._start(self._array)
        twin._requires_grad, twin._grad = self._requires_grad, self._grad
        getattr(twin, "__dict__", {}).update(getattr(self, "__dict__", {}))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would copy an address without the memory behind it.
        self._check_copyable()
        state = self.numpy(force=True), str(self.device), self._requires_grad, self._grad
        return _rebuild, (type(self), *state), getattr(self, "__dict__", None) or None

    def item(self) -> Any:
        """The value of a tensor of one element, as a Python float, int or bool."""
        if self.numel() != 1:
            raise ValueError(
                f"item: shape {self.shape} has {self.numel()} elements, not one. Index it, or call .tolist()."
            )
        return _host.to_python(self._array.view((), ()))

    def tolist(self) -> Any:
        """The values as nested lists."""
        return _host.to_python(self._array)

    def __float__(self) -> Number:
        return builtins.float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError(f"index: a {self.dtype} tensor of shape {self.shape} is not an integer.")
        return int(self.item())

    def __bool__(self) -> Bool:
        return builtins.bool(self.item())

    def to(
        self,
        *arguments: Any,
        device: Any = None,
        dtype: Any = None,
        non_blocking: Bool = False,
        copy: Bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Tensor:
        """This tensor on a device, in a dtype, or both: `to("cuda")`, `to(float64)` or `to(other)`.

        `non_blocking` only permits a transfer to return early, and none does.
        """
        device, dtype = destination("to", arguments, device, dtype)
        result: Tensor = (
            self if memory_format is None else views.contiguous(self, _axis_order("to", memory_format, self.shape))
        )
        result = result if dtype is None else views.cast(result, dtype)
        result = result if device is None else views.move(result, backend_for("to", device))
        return views.clone(self) if copy and result is self else result

    def cpu(self) -> Tensor:
        """This tensor on the CPU."""
        return views.move(self, HOST)

    def cuda(self, device: int | str | None = None, non_blocking: Bool = False) -> Tensor:
        """This tensor on a GPU."""
        if device is None and self.is_cuda:
            return self
        return self.to(cuda_name(device))

    def float(self) -> Tensor:
        """This tensor in float32."""
        return views.cast(self, float32)

    def double(self) -> Tensor:
        """This tensor in float64."""
        return views.cast(self, float64)

    def long(self) -> Tensor:
        """This tensor in int64. Floats are rounded towards zero; they saturate, and NaN gives 0."""
        return views.cast(self, int64)

    def byte(self) -> Tensor:
        """This tensor in uint8: the low byte of `long()`."""
        return views.cast(self, uint8)

    def bool(self) -> Tensor:
        """Whether each element is not zero."""
        return views.cast(self, bool_)

    def type_as(self, other: Tensor) -> Tensor:
        """This tensor in another's dtype, and on its device."""
        return self.to(as_tensor("type_as", "other", other))

    def _new(self, call: str, size: tuple[Any, ...], value: Number, dtype: Any, device: Any) -> Tensor:
        backend = self._array.storage.backend if device is None else backend_for(call, device)
        chosen = self.dtype if dtype is None else dtypes.checked(call, dtype)
        return self._of(filled(call, backend, chosen, star_integers(call, "size", size), value))

    def new_zeros(self, *size: shapes.Size, dtype: Any = None, device: Any = None) -> Tensor:
        """Zeros, by default in this tensor's dtype and on its device."""
        return self._new("new_zeros", size, 0, dtype, device)

    def new_ones(self, *size: shapes.Size, dtype: Any = None, device: Any = None) -> Tensor:
        """Like `new_zeros`, with ones."""
        return self._new("new_ones", size, 1, dtype, device)

    def new_full(self, size: shapes.Size, fill_value: Number, *, dtype: Any = None, device: Any = None) -> Tensor:
        """Like `new_zeros`, with `fill_value`."""
        return self._new("new_full", (size,), fill_value, dtype, device)

    def contiguous(self, memory_format: MemoryFormat = MemoryFormat.contiguous_format) -> Tensor:
        """This tensor if it is dense in row-major order or that of `memory_format`, or else a copy that is."""
        return views.contiguous(self, _axis_order("contiguous", memory_format, self.shape))

    # Shape

    reshape, view, flatten = shapes.reshape, shapes.view, shapes.flatten
    squeeze, unsqueeze = shapes.squeeze, shapes.unsqueeze
    permute, transpose, t, flip = shapes.permute, shapes.transpose, shapes.t, shapes.flip
    expand, repeat, chunk, split = shapes.expand, shapes.repeat, shapes.chunk, shapes.split
    numel, clone = shapes.numel, shapes.clone
    gather, __getitem__, __setitem__ = indexing.gather, indexing.get, indexing.assign

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
        return views.permute(self, tuple(reversed(range(self.ndim))))

    def view_as(self, other: Tensor) -> Tensor:
        """`view(other.shape)`."""
        return shapes.view(self, as_tensor("view_as", "other", other).shape)

    def expand_as(self, other: Tensor) -> Tensor:
        """`expand(other.shape)`."""
        return shapes.expand(self, as_tensor("expand_as", "other", other).shape)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    # Elementwise

    add, sub, mul, div, pow = arithmetic.add, arithmetic.sub, arithmetic.mul, arithmetic.div, arithmetic.pow
    floor_divide, remainder, lerp = arithmetic.floor_divide, arithmetic.remainder, arithmetic.lerp
    maximum, minimum, clamp = arithmetic.maximum, arithmetic.minimum, arithmetic.clamp
    clamp_min, clamp_max = arithmetic.clamp_min, arithmetic.clamp_max
    addcmul, addcdiv, masked_fill = arithmetic.addcmul, arithmetic.addcdiv, arithmetic.masked_fill
    eq, ne, lt, le, gt, ge = logic.eq, logic.ne, logic.lt, logic.le, logic.gt, logic.ge
    isnan, isfinite, equal, allclose = logic.isnan, logic.isfinite, logic.equal, logic.allclose

    def where(self, condition: Tensor, other: Tensor | Number) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere."""
        return arithmetic.where(condition, self, other)

    # Reductions and products

    sum, mean, var, std, norm = reductions.sum, reductions.mean, reductions.var, reductions.std, reductions.norm
    any, all, softmax, log_softmax = reductions.any, reductions.all, reductions.softmax, reductions.log_softmax
    max, min, amax, amin = extremes.max, extremes.min, extremes.amax, extremes.amin
    argmax, argmin, topk = extremes.argmax, extremes.argmin, extremes.topk
    matmul, mm, bmm, addmm = products.matmul, products.mm, products.bmm, products.addmm

    # In place

    add_, sub_, mul_, div_, relu_ = inplace.add_, inplace.sub_, inplace.mul_, inplace.div_, inplace.relu_
    copy_, fill_, zero_ = inplace.copy_, inplace.fill_, inplace.zero_
    uniform_, normal_ = inplace.uniform_, inplace.normal_
    pow_, clamp_, lerp_ = inplace.of(pow), inplace.of(clamp), inplace.lerp_
    addcmul_, addcdiv_, masked_fill_ = inplace.addcmul_, inplace.addcdiv_, inplace.of(masked_fill)
    neg_, abs_ = inplace.of(unary.neg), inplace.of(unary.abs)
    round_, floor_ = inplace.of(unary.round), inplace.of(unary.floor)
    sqrt_, rsqrt_ = inplace.of(unary.sqrt), inplace.of(unary.rsqrt)
    exp_, log_ = inplace.of(unary.exp), inplace.of(unary.log)
    erf_, erfc_ = inplace.of(unary.erf), inplace.of(unary.erfc)
    tanh_, sigmoid_ = inplace.of(unary.tanh), inplace.of(unary.sigmoid)

    # Operators

    __add__, __sub__, __mul__, __truediv__, __pow__, __matmul__ = add, sub, mul, div, pow, matmul
    __floordiv__, __mod__, __neg__, __abs__, __invert__ = floor_divide, remainder, unary.neg, unary.abs, logic.invert
    __lt__, __le__, __gt__, __ge__ = lt, le, gt, ge
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = add_, sub_, mul_, div_, pow_
    __ifloordiv__, __imod__ = inplace.of(floor_divide), inplace.of(remainder)

    def __pos__(self) -> Tensor:
        return self

    def __radd__(self, other: Number) -> Tensor:
        return arithmetic.add(other, self)

    def __rsub__(self, other: Number) -> Tensor:
        return arithmetic.sub(other, self)

    def __rmul__(self, other: Number) -> Tensor:
        return arithmetic.mul(other, self)

    def __rtruediv__(self, other: Number) -> Tensor:
        return arithmetic.div(other, self)

    def __rfloordiv__(self, other: Number) -> Tensor:
        return arithmetic.floor_divide(other, self)

    def __rmod__(self, other: Number) -> Tensor:
        return arithmetic.remainder(other, self)

    def __rpow__(self, other: Number) -> Tensor:
        return arithmetic.pow(other, self)

    def __rmatmul__(self, other: Any) -> Tensor:
        return products.matmul(other, self)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return logic.eq(self, other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return logic.ne(self, other) if _is_operand(other) else NotImplemented

    def __contains__(self, value: Tensor | Number) -> Bool:
        return builtins.bool(logic.eq(self, value).any())

    def __and__(self, other: Tensor | int) -> Tensor:
        return logic.bitwise(bitwise_and, self, other)

    def __or__(self, other: Tensor | int) -> Tensor:
        return logic.bitwise(bitwise_or, self, other)

    def __xor__(self, other: Tensor | int) -> Tensor:
        return logic.bitwise(bitwise_xor, self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __iand__, __ior__, __ixor__ = inplace.of(__and__), inplace.of(__or__), inplace.of(__xor__)


Variable._result_class = Tensor


def _is_operand(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) or is_number(value)


def _rebuild(kind: type[Tensor], values: NDArray[Any], device: str, requires_grad: bool, grad: Tensor | None) -> Tensor:
    array = _host.moved(_host.share("unpickle", "the data", values), backend_for("unpickle", device))
    if array.storage.owner is values and not (values.flags.owndata and values.flags.writeable):
        # Protocol 5 keeps the read-only flag, and out of band it keeps the original's very memory.
        array = array.copy()
    tensor = object.__new__(kind)._start(array).requires_grad_(requires_grad)
    tensor.grad = grad
    return tensor
