"""The patches to PyTorch. Each is checked with a spy, and only then gets its real hook, which so sees no check."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from convdrop.torch._compat.checks import NAMES_EXIST, assuming, checking, expect, leaf

with assuming(NAMES_EXIST):
    import torch.fx
    import torch.utils.checkpoint
    from torch.fx.experimental.proxy_tensor import PythonKeyTracer
    from torch.nn.utils.spectral_norm import SpectralNorm
    from torch.nn.utils.weight_norm import WeightNorm


@contextmanager
def _patching(assumption: str, hooks: list[Any], hook: object, spy: object) -> Iterator[None]:
    hooks[:] = [spy]
    try:
        with checking(assumption):
            yield
    finally:
        hooks[:] = [hook]


def wrap_recomputations(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Has `wrap` called in a checkpoint's forward pass, with the function that will run in the backward pass.

    Checkpointing carries the generator and autocast into the backward pass, but no mode, and it has no hook for one.
    """
    hooks, events = list[Any](), list[str]()

    def spy(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: (events.append("wrapper"), function(*arguments))[1]  # type: ignore[func-returns-value]

    def checkpointed(x: torch.Tensor) -> torch.Tensor:
        events.append("function")
        return x.exp()

    with _patching("a checkpoint recomputes the function that it is handed", hooks, wrap, spy):
        module: Any = torch.utils.checkpoint
        apply, initialise = module.CheckpointFunction.apply, module._CheckpointFrame.__init__

        def reentrant(function: Callable[..., Any], /, *arguments: Any) -> Any:
            return apply(hooks[0](function), *arguments)

        def frame(self: object, recompute_fn: Callable[..., Any], *arguments: Any, **options: Any) -> None:
            initialise(self, hooks[0](recompute_fn), *arguments, **options)

        module.CheckpointFunction.apply, module._CheckpointFrame.__init__ = staticmethod(reentrant), frame
        module.checkpoint(checkpointed, leaf(), use_reentrant=True, preserve_rng_state=False)
        result = module.checkpoint(checkpointed, leaf(), use_reentrant=False, preserve_rng_state=False)
        expect(result.grad_fn._saved_result.shape, ())
        expect(events, ["wrapper", "function", "function", "wrapper", "function"])


def wrap_weight_hooks(run: Callable[..., Any]) -> None:
    """Has `run(module, function, *arguments)` compute the weights of weight norm's and spectral norm's hooks.

    Removing such a hook computes the weight once more, outside any method of the module.
    """
    hooks, modules = list[Any](), list[Any]()

    def spy(module: object, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        modules.append(module)
        return function(*arguments, **options)

    def patched(compute: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(compute)
        def compute_weight(self: object, module: object, *arguments: Any, **options: Any) -> Any:
            return hooks[0](module, compute, self, module, *arguments, **options)

        return compute_weight

    with _patching("weight norm and spectral norm compute their weights in compute_weight", hooks, run, spy):
        for kind in (WeightNorm, SpectralNorm):
            kind.compute_weight = patched(kind.compute_weight)  # type: ignore[method-assign]
            module = torch.nn.Module()
            module.weight = torch.nn.Parameter(leaf(1, 1))
            with torch.random.fork_rng([]), torch.device("cpu"):
                hook = kind.apply(module, "weight", *([0] if kind is WeightNorm else [1, 0, 1e-12]))
            modules.clear()
            hook.remove(module)
            expect(modules, [module])


def wrap_graph_building(trace: Callable[..., Any], built: Callable[[Any, Any], None]) -> None:
    """Has `trace(root, function, *arguments)` run fx's symbolic traces, and tells `built(graph_module, root)` of each
    graph module that is made.
    """
    hooks, events = list[Any](), list[Any]()

    def spy(root: object, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        events.append(root)
        return function(*arguments, **options)

    spies = spy, lambda *pair: events.append(pair)
    with _patching("fx traces in Tracer.trace, and builds in GraphModule.__init__", hooks, (trace, built), spies):
        original_trace, initialise = torch.fx.Tracer.trace, torch.fx.GraphModule.__init__

        @wraps(original_trace)
        def traced(self: Any, root: Any, *arguments: Any, **options: Any) -> Any:
            # That tracer runs real calls, and `is_tracing` sees it.
            if isinstance(self, PythonKeyTracer):
                return original_trace(self, root, *arguments, **options)
            return hooks[0][0](root, original_trace, self, root, *arguments, **options)

        @wraps(initialise)
        def initialised(self: Any, root: Any, *arguments: Any, **options: Any) -> None:
            initialise(self, root, *arguments, **options)
            hooks[0][1](self, root)

        torch.fx.Tracer.trace, torch.fx.GraphModule.__init__ = traced, initialised  # type: ignore[method-assign]
        module = torch.nn.Identity()
        graph_module = torch.fx.symbolic_trace(module)
        shallow = copy.copy(graph_module)
        expect(events, [module, (graph_module, module), (shallow, graph_module)])
