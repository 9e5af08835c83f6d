"""PyTorch's tensors and modes, as freezing sees them."""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from convdrop._backend import HOST
from convdrop._backend.protocol import Backend
from convdrop._freeze.memory import Layout
from convdrop._freeze.watch import Refusal, Watch
from convdrop.torch import _compat
from convdrop.torch._crossing import PLAIN
from convdrop.torch._frames import TORCH_FOLDER
from convdrop.torch._freeze.operations import watched
from convdrop.torch._freeze.tensors import is_dense_on_host, layout_of, resolved, storage_of
from convdrop.torch._scope import run_in_scope

_CPU = torch.device("cpu")


class Torch:
    call = "freeze"
    tensor: type = torch.Tensor
    module: type = torch.nn.Module
    folders: tuple[str, ...] = (TORCH_FOLDER,)
    way_out = 'Use torch.compile(model, backend="convdrop"), which splits the model there, or convdrop.torch.convert.'
    # Whether the caller's grad mode and random numbers must go on as after an eager call.
    is_transparent = False

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict

    def is_input(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def check_module(self, module: object) -> None:
        if isinstance(module, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            raise TypeError(
                "freeze: the model holds TorchScript, whose calls cannot be routed. "
                "Pass the Python module that it was made from."
            )

    def is_training(self, module: torch.nn.Module) -> bool:
        """A graph has its mode written into it. An exported one refuses `eval()`, for its parts too."""
        is_part = type(module) is torch.nn.Module or type(module).__module__.startswith("torch.export")
        return module.training and not is_part and not isinstance(module, torch.fx.GraphModule)

    def _check_device(self, name: str, tensor: torch.Tensor) -> None:
        if not tensor.is_cpu:
            raise Refusal(
                f"freeze: {name} is on {tensor.device}, and PyTorch's models are frozen on the CPU alone. "
                "Call .cpu() on it, use convdrop.torch.convert, or export the model and run it with convdrop.onnx."
            )

    def accepted(self, inputs: Sequence[torch.Tensor]) -> tuple[Sequence[Any], Hashable]:
        if _compat.is_transforming() or _compat.is_tracing() or _compat.is_in_dual_level():
            raise Refusal(
                "freeze: a frozen model cannot be traced, exported, transformed by torch.func or differentiated. "
                "Use the model as it is."
            )
        tensors, is_recording = [], torch.is_grad_enabled()
        for tensor in inputs:
            if not is_dense_on_host(tensor):
                self._check_device("an input", tensor)
                kind = f"a {type(tensor).__name__}" if type(tensor) not in PLAIN else "sparse, nested or quantised"
                raise Refusal(f"freeze: an input is {kind}. Pass a plain, dense torch.Tensor.")
            if is_recording and tensor.requires_grad:
                raise Refusal(
                    f"freeze: the input of shape {tuple(tensor.shape)} requires a gradient, which a frozen model "
                    "cannot give. Pass its .detach(), call under torch.no_grad(), or use convdrop.torch.convert."
                )
            tensors.append(resolved(tensor))
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        return tensors, (torch.get_default_dtype(), autocast, self.is_transparent and is_recording)

    layout = staticmethod(layout_of)
    address = staticmethod(torch.Tensor.data_ptr)

    def memory(self, tensor: torch.Tensor) -> tuple[object, int, int] | None:
        return storage_of(tensor) if is_dense_on_host(tensor) else None

    def backend(self, tensor: torch.Tensor) -> Backend:
        return HOST

    def empty(self, layout: Layout, backend: Backend = HOST) -> torch.Tensor:
        return torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=_CPU)

    def view(self, base: torch.Tensor, offset: int, layout: Layout) -> torch.Tensor:
        shape, strides, dtype = layout
        first = (int(base.storage_offset()) * base.itemsize + offset) // dtype.itemsize
        if dtype is base.dtype:
            return base.as_strided(shape, strides, first)
        return torch.empty(0, dtype=dtype, device=_CPU).set_(base.untyped_storage(), first, shape, strides)

    def note_write(self, tensor: torch.Tensor) -> None:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
        elif not torch.is_inference_mode_enabled():
            raise RuntimeError(
                "freeze: the model writes to an inference tensor, outside inference mode. Pass its .clone()."
            )

    def copy_weights(self, tensors: Sequence[torch.Tensor], memo: dict[int, Any]) -> None:
        for tensor in tensors:
            self._check_device("a weight", tensor)
            if torch.nn.parameter.is_lazy(tensor):
                raise ValueError("freeze: a lazy module has no weights yet. Call the model once, and then freeze it.")
        for tensor in tensors:
            # Weight norm's hook leaves a weight that has a history, which `deepcopy` refuses.
            twin = copy.deepcopy(tensor if tensor.is_leaf else tensor.detach(), memo)
            # ATen's matmul chooses its kernel, and so its bits, by `requires_grad`, even under no_grad.
            twin.grad, memo[id(tensor)] = None, twin.requires_grad_(tensor.requires_grad)

    def run(self, function: Callable[[], Any], watch: Watch | None) -> Any:
        is_recording = self.is_transparent and torch.is_grad_enabled()
        with torch.set_grad_enabled(is_recording):
            if watch is None:
                return run_in_scope(False, None, function)
            autocast = torch.is_autocast_enabled("cpu")
            # In a list, so that a generator is refused as it is.
            (result,) = run_in_scope(
                False, None, lambda: [watched(function, watch, self.strict, not self.is_transparent)]
            )
            if autocast != torch.is_autocast_enabled("cpu") or (
                self.is_transparent and is_recording != torch.is_grad_enabled()
            ):
                torch.set_autocast_enabled("cpu", autocast)
                watch.reject_whole("the call leaves autocast or the grad mode changed")
            return result

    def result(self, tensor: torch.Tensor, watch: Watch) -> torch.Tensor:
        is_differentiable = tensor.requires_grad if self.is_transparent else tensor.grad_fn is not None
        if not is_dense_on_host(tensor) or is_differentiable:
            watch.reject_whole("the model returns a tensor that requires a gradient, or is not a plain one on the CPU")
        result: torch.Tensor = watched(lambda: resolved(tensor), watch, False, False)
        return result
