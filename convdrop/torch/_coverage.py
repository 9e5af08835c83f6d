"""Lists what a model leaves to PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from convdrop.torch._audit import Audit, Uncovered
from convdrop.torch._compat import buffers_of, under_dispatch_mode


def coverage(model: Callable[..., Any], example: Any) -> list[Uncovered]:
    """The operations of `model(example)` that run in PyTorch and may change bits, each once and in order.

    A tuple is taken as the positional arguments, and a mapping as the keyword ones. If a result requires a gradient,
    the backward pass is included. A module's buffers and gradients and PyTorch's generators are left as they were.
    """
    if not callable(model):
        raise TypeError(f"coverage: model is a {type(model).__name__}. Pass a torch.nn.Module or a function.")
    options = example if isinstance(example, Mapping) else {}
    arguments = () if isinstance(example, Mapping) else example if isinstance(example, tuple) else (example,)
    module = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
    found: list[Uncovered] = []

    def run() -> None:
        results = [tensor for tensor in _tensors(model(*arguments, **options)) if tensor.requires_grad]
        if results:
            _differentiate(results, module)

    with _undone(module):
        under_dispatch_mode(Audit(found.append), run)
    return list(dict.fromkeys(found))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors([getattr(value, name) for name in value.__dataclass_fields__])


@contextmanager
def _undone(module: torch.nn.Module) -> Iterator[None]:
    """The module works on copies of its buffers."""
    originals = [(buffers_of(each), dict(buffers_of(each))) for each in module.modules()]
    for buffers, held in originals:
        buffers.update(
            {
                name: buffer.clone()
                for name, buffer in held.items()
                if buffer is not None and not torch.nn.parameter.is_lazy(buffer)
            }
        )
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):  # type: ignore[no-untyped-call]
            yield
    finally:
        for buffers, held in originals:
            buffers.update(held)


def _differentiate(results: list[torch.Tensor], module: torch.nn.Module) -> None:
    nodes: set[Any] = set()
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(result).node for result in results]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [below for below, _ in node.next_functions]
    leaves = [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]
    ones = [torch.ones_like(result) for result in results]
    if not any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        torch.autograd.grad(results, leaves, ones, retain_graph=True, allow_unused=True)
        return
    # A reentrant checkpoint hides its parameters from the graph, and refuses autograd.grad.
    held = {leaf: leaf.grad for leaf in [*leaves, *module.parameters()]}
    try:
        for leaf in held:
            leaf.grad = None
        torch.autograd.backward(results, ones, retain_graph=True)
    finally:
        for leaf, gradient in held.items():
            leaf.grad = gradient
