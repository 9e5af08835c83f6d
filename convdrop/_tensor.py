"""The public Tensor: checks arguments, then calls the operations."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from convdrop import _arguments, _engine, _host, _layout
from convdrop._arguments import DType, axis, flag, float32, float64, is_number, star_integers
from convdrop._backend import backend_for
from convdrop._backend.protocol import Device
from convdrop._graph.variable import Variable
from convdrop._layout import Shape
from convdrop._ops import arithmetic, inplace, regions, views
from convdrop._ops.operands import check_same_kind

Number = builtins.float
Dims = int | Sequence[int] | None


class Tensor(Variable):
    """Strided float32 or float64 elements on a device, which can record how they were computed.

    Make one with `tensor`, `from_numpy`, `zeros`, `randn` and the like. Methods mean what they do in PyTorch.
    """

    __slots__ = ()
    __array_ufunc__ = None  # NumPy then leaves `array * tensor` to us, and the graph survives
    __hash__ = Variable.__hash__

    def __init__(self, *arguments: NoReturn) -> None:
        raise TypeError("Tensor: it has no constructor. Call convdrop.tensor(data) or convdrop.from_numpy(array).")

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
        """`convdrop.float32` or `convdrop.float64`, which are NumPy's dtypes."""
        return self._array.dtype

    @property
    def device(self) -> Device:
        """The device's name, a string that also has `type` and `index`."""
        return self._array.storage.backend.device

    def dim(self) -> int:
        """The number of axes."""
        return self.ndim

    def numel(self) -> int:
        """The number of elements."""
        return self._array.size

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one axis."""
        return self.shape if dim is None else self.shape[axis("size", dim, self.ndim)]

    def stride(self, dim: int | None = None) -> Any:
        """The strides in elements, or that of one axis. They may be negative or zero."""
        return self._array.strides if dim is None else self._array.strides[axis("stride", dim, self.ndim)]

    def is_contiguous(self) -> bool:
        """Whether the elements are dense and row-major."""
        return _layout.is_dense(self.shape, self._array.strides)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a 0-D tensor has no length. Call .item() for its value.")
        return self.shape[0]

    def __repr__(self) -> str:
        text = np.array2string(self.numpy(force=True), separator=", ", prefix="tensor(")
        history = f", grad_fn={self._node}" if self._node else ", requires_grad=True" if self._requires_grad else ""
        return f"tensor({text}{', dtype=float64' if self.dtype is float64 else ''}{history})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.shape else repr(self)

    # Autograd

    @property
    def requires_grad(self) -> bool:
        """Whether operations on this tensor are recorded."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Sets `requires_grad` on a leaf."""
        requires_grad = flag("requires_grad_", "requires_grad", requires_grad)
        if self._node is not None and not requires_grad:
            raise RuntimeError("requires_grad_: only a leaf can stop requiring a gradient. Call .detach().")
        if self._node is None and requires_grad:
            self._base = None
        self._requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded operation made this tensor."""
        return self._node is None

    @property
    def grad_fn(self) -> object | None:
        """An opaque record of the operation that made this tensor, or None for a leaf."""
        return self._node

    @property
    def grad(self) -> Self | None:
        """The sum of the gradients that `backward` has sent here. Set it to None to start again."""
        return self._grad

    @grad.setter
    def grad(self, value: Self | None) -> None:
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
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        """Adds this tensor's gradient to the `.grad` of every leaf behind it, or only of `inputs`."""
        receivers = None if inputs is None else tensors("backward", "inputs", inputs)
        _engine.backward("backward", [self], [gradient], receivers, retain_graph, create_graph)

    def detach(self) -> Tensor:
        """The same memory without a history."""
        return self._of(self._array)

    # Conversion

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        """A NumPy array on the same memory, with the same strides. `force` detaches first."""
        if self._requires_grad and not force:
            raise RuntimeError("numpy: the tensor requires a gradient, which NumPy would lose. Call .detach().numpy().")
        return _host.to_numpy(self._array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        if copy is False and dtype is not None and array.dtype != dtype:
            raise ValueError(f"asarray: {array.dtype} cannot become {dtype} without a copy. Leave out copy=False.")
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        if any(stride < 0 for stride in self._array.strides):
            # PyTorch aborts the process on one.
            raise BufferError(f"__dlpack__: strides {self._array.strides} include a negative one. Export a .clone().")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy(force=True).__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would copy an address without the memory behind it.
        if self._node is not None:
            raise RuntimeError("copy or pickle: a graph cannot be copied. Call .detach() or .clone().")
        return _rebuild, (self.numpy(force=True), self._requires_grad, self._grad)

    def item(self) -> Number:
        """The value of a tensor of one element."""
        if self.numel() != 1:
            raise ValueError(
                f"item: shape {self.shape} has {self.numel()} elements, not one. Index it, or call .tolist()."
            )
        return builtins.float(self.detach().double().numpy().item())

    def tolist(self) -> Any:
        """The values as nested lists."""
        return self.detach().double().numpy().tolist()

    def __float__(self) -> Number:
        return self.item()

    def __bool__(self) -> bool:
        return self.item() != 0

    def to(self, device: Any = None, dtype: Any = None) -> Tensor:
        """This tensor on a device, in a dtype, or both: `to("cpu")`, `to(float64)` or `to(other)`."""
        if isinstance(device, Tensor) and dtype is None:
            device, dtype = device.device, device.dtype
        elif dtype is None and not isinstance(device, str):
            device, dtype = None, device
        if device is not None:
            backend_for("to", device)
        return self if dtype is None else views.cast(self, _arguments.float_dtype("to", dtype))

    def cpu(self) -> Tensor:
        """This tensor on the CPU."""
        return self.to("cpu")

    def float(self) -> Tensor:
        """This tensor in float32."""
        return views.cast(self, float32)

    def double(self) -> Tensor:
        """This tensor in float64."""
        return views.cast(self, float64)

    def clone(self) -> Tensor:
        """A dense copy, with its axes in the same order in memory."""
        return views.clone(self)

    def contiguous(self) -> Tensor:
        """This tensor if it is dense and row-major, or else a copy that is."""
        return views.contiguous(self)

    # Views

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in another shape: a view where the strides allow one. One size may be -1."""
        return views.reshape(self, views.infer_shape("reshape", self.shape, star_integers("reshape", "shape", shape)))

    def view(self, *shape: int | Sequence[int]) -> Tensor:
        """Like `reshape`, but never copies."""
        target = views.infer_shape("view", self.shape, star_integers("view", "shape", shape))
        if _layout.reshaped_strides(self.shape, self._array.strides, target) is None:
            raise ValueError(
                f"view: shape {self.shape} with strides {self.stride()} has no view as {target}. Use reshape."
            )
        return views.reshape(self, target)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merges the axes from `start_dim` to `end_dim` into one."""
        start, end = axis("flatten", start_dim, self.ndim), axis("flatten", end_dim, self.ndim) + 1
        if start >= end:
            raise ValueError(f"flatten: start_dim={start_dim} comes after end_dim={end_dim}. Swap them.")
        return views.reshape(self, (*self.shape[:start], prod(self.shape[start:end]), *self.shape[end:]))

    def squeeze(self, dim: Dims = None) -> Tensor:
        """Removes the axes of size 1, or those of them that `dim` names."""
        axes = self._axes("squeeze", dim)
        return views.reshape(self, tuple(size for at, size in enumerate(self.shape) if size != 1 or at not in axes))

    def unsqueeze(self, dim: int) -> Tensor:
        """Inserts an axis of size 1."""
        at = axis("unsqueeze", dim, self.ndim + 1)
        _arguments.check_rank("unsqueeze", self.ndim + 1)
        return views.reshape(self, (*self.shape[:at], 1, *self.shape[at:]))

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        """A view with the axes in the given order."""
        given = star_integers("permute", "dims", dims)
        order = tuple(axis("permute", dim, self.ndim) for dim in given)
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"permute: dims {given} must name each axis of shape {self.shape} once.")
        return views.permute(self, order)

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        """A view with two axes swapped."""
        first, second = axis("transpose", dim0, self.ndim), axis("transpose", dim1, self.ndim)
        return views.permute(self, tuple({first: second, second: first}.get(at, at) for at in range(self.ndim)))

    def expand(self, *sizes: int | Sequence[int]) -> Tensor:
        """A view that repeats the axes of size 1, and may add leading ones. A size of -1 keeps its axis."""
        given = star_integers("expand", "sizes", sizes)
        added = len(given) - self.ndim
        pairs = list(zip((1,) * added + self.shape, given, strict=False))
        shape = tuple(old if new == -1 and at >= added else new for at, (old, new) in enumerate(pairs))
        if added < 0 or any(new < 0 or old not in (1, new) for (old, _), new in zip(pairs, shape, strict=True)):
            raise ValueError(f"expand: shape {self.shape} cannot become {given}. Only axes of size 1 can grow.")
        _arguments.check_elements("expand", shape)
        return views.expand(self, shape)

    def __getitem__(self, key: Any) -> Tensor:
        return regions.index(self, key)

    def __setitem__(self, key: Any, value: Tensor | Number) -> None:
        inplace.copy_into("index assignment", regions.index(self, key), self._operand("index assignment", value))

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    # Reductions

    def _axes(self, call: str, dim: Dims) -> Shape:
        if dim is None:
            return tuple(range(self.ndim))
        axes = [axis(call, item, self.ndim) for item in _arguments.integers(call, "dim", dim)]
        if len(set(axes)) < len(axes):
            raise ValueError(f"{call}: dim={dim} names an axis twice. Name each once.")
        return tuple(sorted(axes)) if self.shape else ()

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The sum over `dim`, or over everything."""
        axes = self._axes("sum", dim) or self._axes("sum", None)
        return views.sum_axes(self, axes, flag("sum", "keepdim", keepdim))

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """The mean over `dim`, or over everything."""
        axes = self._axes("mean", dim) or self._axes("mean", None)
        return views.sum_axes(self, axes, flag("mean", "keepdim", keepdim)) / prod(self.shape[at] for at in axes)

    # Arithmetic

    def _operand(self, call: str, other: object) -> Tensor:
        if isinstance(other, Tensor):
            return other
        if isinstance(other, np.ndarray):
            return self._of(_host.share(call, "the other operand", other))
        if not is_number(other):
            raise TypeError(
                f"{call}: the other operand is a {type(other).__name__}. Pass a Tensor, array or real number."
            )
        return arithmetic.constant(other, self)  # type: ignore[arg-type]

    def _binary(self, operation: Callable[[Tensor, Tensor], Tensor], other: object, swap: bool = False) -> Tensor:
        call = operation.__name__
        operands = self, self._operand(call, other)
        return operation(*arithmetic.promoted(call, *(operands[::-1] if swap else operands)))

    def __add__(self, other: Tensor | Number) -> Tensor:
        return self._binary(arithmetic.add, other)

    def __radd__(self, other: Number) -> Tensor:
        return self._binary(arithmetic.add, other, swap=True)

    def __sub__(self, other: Tensor | Number) -> Tensor:
        return self._binary(arithmetic.sub, other)

    def __rsub__(self, other: Number) -> Tensor:
        return self._binary(arithmetic.sub, other, swap=True)

    def __mul__(self, other: Tensor | Number) -> Tensor:
        return self._binary(arithmetic.mul, other)

    def __rmul__(self, other: Number) -> Tensor:
        return self._binary(arithmetic.mul, other, swap=True)

    def __truediv__(self, other: Tensor | Number) -> Tensor:
        return self._binary(arithmetic.div, other)

    def __rtruediv__(self, other: Number) -> Tensor:
        return self._binary(arithmetic.div, other, swap=True)

    def __neg__(self) -> Tensor:
        return arithmetic.neg(self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Tensor | np.ndarray) or is_number(other):
            raise TypeError("==: tensors have no elementwise comparison. Compare .numpy() or .item(), or use `is`.")
        return NotImplemented

    def pow(self, exponent: Number) -> Tensor:
        """This tensor to a whole power, or to the power 0.5."""
        if is_number(exponent) and exponent == 0.5:
            return self.sqrt()
        if not is_number(exponent) or not abs(exponent) < 2**63 or exponent != int(exponent):
            raise ValueError(f"pow: exponent {exponent!r} is not supported. Pass a whole number or 0.5.")
        return arithmetic.power(self, int(exponent))

    __pow__ = pow

    def sqrt(self) -> Tensor:
        """The square root of each element."""
        return arithmetic.sqrt(self)

    def relu(self) -> Tensor:
        """Each element that is positive or NaN, and 0 for the rest."""
        return arithmetic.relu(self)

    # In place

    def _update(self, operation: Callable[[Tensor, Tensor], Tensor], other: object, alpha: Number = 1) -> Tensor:
        name = operation.__name__
        operand = self._operand(f"{name}_", other)
        operand = operand if alpha == 1 else operand * alpha
        return inplace.update(f"{name}_", name, lambda a, b: a._binary(operation, b), self, operand)

    def add_(self, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
        """Adds `other * alpha` in place."""
        return self._update(arithmetic.add, other, alpha)

    def sub_(self, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
        """Subtracts `other * alpha` in place."""
        return self._update(arithmetic.sub, other, alpha)

    def mul_(self, other: Tensor | Number) -> Tensor:
        """Multiplies in place."""
        return self._update(arithmetic.mul, other)

    def div_(self, other: Tensor | Number) -> Tensor:
        """Divides in place."""
        return self._update(arithmetic.div, other)

    __iadd__, __isub__, __imul__, __itruediv__ = add_, sub_, mul_, div_

    def copy_(self, src: Tensor | Number) -> Tensor:
        """Overwrites this tensor with `src`, which is broadcast and converted."""
        return inplace.copy_into("copy_", self, self._operand("copy_", src))

    def fill_(self, value: Tensor | Number) -> Tensor:
        """Overwrites every element with `value`."""
        return inplace.copy_into("fill_", self, self._operand("fill_", value))

    def zero_(self) -> Tensor:
        """Overwrites every element with 0."""
        return self.fill_(0)


def _rebuild(values: NDArray[Any], requires_grad: bool, grad: Tensor | None) -> Tensor:
    tensor = Tensor._of(_host.share("unpickle", "the data", values)).requires_grad_(requires_grad)
    tensor.grad = grad
    return tensor


def tensors(call: str, name: str, value: Any) -> list[Tensor]:
    """One tensor or several, as a list."""
    items = list(value) if hasattr(value, "__iter__") and not isinstance(value, Tensor | np.ndarray) else [value]
    if not items or not all(isinstance(item, Tensor) for item in items):
        kinds = [type(item).__name__ for item in items]
        raise TypeError(f"{call}: {name} holds {kinds}. Pass a Tensor or a non-empty sequence of them.")
    return items
