"""Operations with a derivative rule of the user's own."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any

from convdrop._creation import zeros
from convdrop._graph.mode import is_grad_enabled, no_grad
from convdrop._graph.variable import Edge, Node, Saved, released
from convdrop._ops.inplace import check_writable, rebase
from convdrop._tensor import Tensor

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class FunctionCtx:
    """What `forward` leaves for `backward`. Save tensors with `save_for_backward`; set the rest as attributes."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: tuple[Tensor | None, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materialize = True
        self._node: weakref.ref[_Custom] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keeps tensors for `saved_tensors`. Changing one in place before the backward pass is then an error."""
        for value in tensors:
            if value is not None and not isinstance(value, Tensor):
                kind = type(value).__name__
                raise TypeError(f"save_for_backward: a {kind} is not a Tensor. Set it as an attribute of ctx.")
        self._to_save = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given."""
        node = None if self._node is None else self._node()
        if node is None:
            return self._to_save
        saved = node.saved  # once, since another thread's pass may release it
        if saved is None:
            raise released(node)
        return tuple(None if value is None else value.restore(node) for value in saved)

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declares the inputs that `forward` changed in place. It must also return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declares the outputs that have no gradient."""
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None rather than zeros for an output that nothing used."""
        self._materialize = value


class Function:
    """Subclass it with a static `forward(ctx, *args)` and `backward(ctx, *grad_outputs)`, then call `apply`.

    `backward` returns one gradient or None for each argument, with that argument's exact shape, dtype and device.
    If it is written with convdrop's operations, it can be differentiated in turn.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Computes the result. No graph is recorded inside."""
        raise NotImplementedError("Function: define a static forward(ctx, *args) in the subclass.")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        """If a subclass defines it, it fills `ctx`, and `forward` is called without one."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """Computes the arguments' gradients from the outputs'."""
        raise NotImplementedError("Function: define a static backward(ctx, *grad_outputs) in the subclass.")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Runs `forward`, and records `backward` as its derivative."""
        recording, takes_ctx = is_grad_enabled(), cls.setup_context is Function.setup_context
        edges = [
            Edge.to(value, _argument_name(cls.forward, takes_ctx, index))
            if recording and isinstance(value, Tensor) and value.requires_grad
            else None
            for index, value in enumerate(args)
        ]
        ctx = FunctionCtx(tuple(edge is not None for edge in edges))
        with no_grad():
            if takes_ctx:
                result = cls.forward(ctx, *args)
            else:
                result = cls.forward(*args)
                cls.setup_context(ctx, args, result)
        for tensor in ctx._dirty:
            tensor._array.storage.version += 1
        if not any(ctx.needs_input_grad):
            return result
        results = result if isinstance(result, tuple) else (result,)
        outputs = _Custom(cls, ctx, edges, len(results)).connect(args, results)
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a `backward` that records no graph. A second derivative through it is then an error, and not 0."""

    @wraps(backward)
    def guarded(ctx: Any, *grad_outputs: Any) -> Any:
        with no_grad():
            result = backward(ctx, *grad_outputs)
        node = ctx._node and ctx._node()
        if not is_grad_enabled() or node is None:
            return result
        gradients = list(result) if isinstance(result, tuple | list) else [result]
        edges = [Edge.to(each, "grad_output") for each in grad_outputs if each is not None and each.requires_grad]
        refusal = _Refusal(node.name, [*node.edges, *edges], len(gradients))
        return tuple(
            Tensor._of(each._array, refusal, at) if isinstance(each, Tensor) else each
            for at, each in enumerate(gradients)
        )

    return guarded


class _Refusal(Node):
    __slots__ = ()

    def backward(self, cotangents: Sequence[Any], wanted: Sequence[bool]) -> Sequence[object]:
        raise RuntimeError(
            f"backward of {self.name}: it is marked once_differentiable, so it cannot be differentiated twice. "
            "Write it with convdrop's operations, and remove the mark."
        )


@lru_cache(maxsize=1024)
def _argument_name(forward: Callable[..., Any], takes_ctx: bool, index: int) -> str:
    parameters = list(inspect.signature(forward).parameters.values())
    named = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    position = index + takes_ctx
    return f"argument {index} ({named[position]})" if position < len(named) else f"argument {index}"


def _among(tensor: object, tensors: Sequence[object]) -> bool:
    return any(tensor is other for other in tensors)


class _Custom(Node):
    __slots__ = ("ctx", "function", "is_tensor", "kinds", "saved")

    saved: list[Saved | None] | None

    def __init__(self, function: type[Function], ctx: FunctionCtx, edges: list[Edge | None], outputs: int) -> None:
        super().__init__(function.__name__, edges, outputs)
        self.function, self.ctx = function, ctx

    def connect(self, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """Makes this node the history of forward's results, and takes over what `ctx` saved."""
        ctx, outputs, own = self.ctx, list(results), {}
        self.is_tensor = [isinstance(value, Tensor) for value in args]
        self.kinds = [(y.shape, y.dtype, y.device) if isinstance(y, Tensor) else None for y in results]
        if not all(_among(tensor, args) and _among(tensor, results) for tensor in ctx._dirty):
            raise RuntimeError(
                f"{self.name}: a tensor given to mark_dirty must be both an argument and a result of forward."
            )
        for index, result in enumerate(results):
            if not isinstance(result, Tensor):
                continue
            if _among(result, ctx._constant) or not result.is_floating_point():
                outputs[index] = result.detach()
                continue
            outputs[index] = Tensor._of(result._array, self, index)
            if _among(result, ctx._dirty):
                check_writable(self.name, result, outputs[index])
                outputs[index] = rebase(result, outputs[index])
            else:
                for value in args:
                    if isinstance(value, Tensor) and value._array.storage is result._array.storage:
                        outputs[index]._become_view(value, tracked=False)
            if _among(result, ctx._dirty) or not _among(result, args):
                own[id(result)] = index
        self.saved = [None if value is None else Saved(value, own.get(id(value))) for value in ctx._to_save]
        ctx._to_save = ctx._dirty = ctx._constant = ()
        ctx._node = weakref.ref(self)
        return outputs

    def backward(self, cotangents: Sequence[Any], wanted: Sequence[bool]) -> Sequence[object]:
        given = [
            zeros(kind[0], dtype=kind[1], device=kind[2])
            if cotangent is None and kind and self.ctx._materialize
            else cotangent
            for cotangent, kind in zip(cotangents, self.kinds, strict=True)
        ]
        returned = self.function.backward(self.ctx, *given)
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        # As in PyTorch, spare Nones are allowed: they stand for optional arguments that this call left out.
        if all(gradient is None for gradient in gradients[len(self.edges) :]):
            del gradients[len(self.edges) :]
        if len(gradients) == len(self.edges):
            for index, (gradient, is_tensor) in enumerate(zip(gradients, self.is_tensor, strict=True)):
                if gradient is not None and not is_tensor:
                    raise RuntimeError(
                        f"backward of {self.name}: argument {index} is not a Tensor, so return None for it."
                    )
        return gradients

    def release(self) -> None:
        if self.saved:
            self.saved = None
