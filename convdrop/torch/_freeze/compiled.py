"""The backend that `torch.compile(model, backend="convdrop")` finds.

Dynamo splits the model wherever it reads a value, and hands over graphs whose inputs include the weights.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint

from convdrop._backend import active_trace
from convdrop._freeze.frozen import Call, Frozen
from convdrop._freeze.model_copy import ModelCopy
from convdrop._freeze.nested import Opaque
from convdrop._freeze.prepared import Prepared
from convdrop._freeze.store import MOST_PROGRAMS
from convdrop._freeze.watch import Refusal
from convdrop.torch import _compat
from convdrop.torch._convert import convert
from convdrop.torch._freeze.between import inside_graph, routed_between_graphs
from convdrop.torch._freeze.library import Torch
from convdrop.torch._scope import run_in_scope
from convdrop.torch._training.graph import TrainedGraph


class _Transparent(Torch):
    call = "torch.compile"
    is_transparent = True


class _FrozenGraph(Frozen):
    """A graph has no state of its own, so it needs no copy."""

    def __init__(self, graph: Callable[..., Any], strict: bool) -> None:
        super().__init__(_Transparent(strict), graph)
        self._refused: dict[Hashable, None] = {}

    def _copied(self, model: Callable[..., Any]) -> ModelCopy:
        return ModelCopy(model, [])

    def _prepare(self, call: Call) -> tuple[Prepared, list[Any]]:
        if call.key in self._refused:
            raise Refusal
        try:
            return super()._prepare(call)
        except Refusal:
            self._refused = dict.fromkeys([*self._refused, call.key][-MOST_PROGRAMS:])
            raise


def _is_number(node: torch.fx.Node) -> bool:
    """A float that may change comes as a 0-D tensor, from which the graph only takes the item."""
    return bool(node.users) and all((user.op, user.target) == ("call_method", "item") for user in node.users)


def _changes_requires_grad(graph: torch.fx.Graph) -> bool:
    """Whether a result, made under `no_grad`, differs from a program's in whether it requires a gradient.

    A program's does just if it is a view of an input that does. A graph may also use `enable_grad`, or `detach`.
    """

    def examples(nodes: Iterable[torch.fx.Node]) -> list[torch.Tensor]:
        values = [node.meta.get("example_value") for node in nodes]
        return [each for each in values if isinstance(each, torch.Tensor) and each.layout is torch.strided]

    storages = [each.untyped_storage() for each in examples(graph.find_nodes(op="placeholder")) if each.requires_grad]
    (output,) = graph.find_nodes(op="output")
    return any(each.requires_grad != (each.untyped_storage() in storages) for each in examples(output.all_input_nodes))


def _route_subgraphs(module: torch.fx.GraphModule) -> None:
    """PyTorch hides the routing mode from the graphs that an operator such as `cond` is given."""
    for graph_module in [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]:
        checkpoints = [node for node in graph_module.graph.nodes if _compat.is_checkpoint(node.target)]
        for node in checkpoints:
            # That operator would interpret the graph, and never call its `forward`.
            node.target, node.kwargs = _checkpoint, {"preserve_rng_state": node.kwargs.get("preserve_rng_state", True)}
        if checkpoints:
            graph_module.recompile()
    for child in module.children():
        if isinstance(child, torch.fx.GraphModule):
            convert(child)


def _checkpoint(function: Callable[..., Any], *arguments: Any, preserve_rng_state: bool) -> Any:
    return torch.utils.checkpoint.checkpoint(
        function, *arguments, use_reentrant=False, preserve_rng_state=preserve_rng_state
    )


class _Compiled:
    def __init__(self, module: torch.fx.GraphModule, strict: bool) -> None:
        _route_subgraphs(module)
        self._routed = partial(run_in_scope, strict, None, module)
        self._numbers = [at for at, node in enumerate(module.graph.find_nodes(op="placeholder")) if _is_number(node)]
        # Weights that are not among the inputs could change unseen.
        stays_routed = module.state_dict() or (not torch.is_grad_enabled() and _changes_requires_grad(module.graph))
        self.frozen = None if stays_routed else _FrozenGraph(module, strict)
        self.trained = TrainedGraph(module, strict)

    def __call__(self, *arguments: Any) -> Any:
        with inside_graph():
            return self._run(arguments)

    def _run(self, arguments: Sequence[Any]) -> Any:
        if self.frozen is not None and active_trace() is None:
            values = list(arguments)
            for at in self._numbers:
                if type(values[at]) is torch.Tensor and values[at].dtype is torch.float64 and not values[at].dim():
                    values[at] = np.float64(values[at].item())
            if _is_recorded(values):
                return self.trained(values)
            try:
                return self.frozen(*values)
            except (Refusal, Opaque):
                pass
        return self._routed(*arguments)


def _is_recorded(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(each, torch.Tensor) and each.requires_grad for each in arguments)


def _strictness(mode: str | None = None, options: Any = None) -> bool:
    settings = dict(options or {})
    strict = settings.pop("strict", False)
    if settings or mode not in (None, "default") or type(strict) is not bool:
        raise ValueError(
            f'torch.compile: backend="convdrop" has no mode={mode!r} or options={options}. '
            'Its one option is {"strict": True}.'
        )
    return strict


def backend(module: torch.fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """A graph that cannot be made into programs runs routed."""
    return _Compiled(module, _strictness(**settings))


def _around_call(**settings: Any) -> AbstractContextManager[None]:
    return routed_between_graphs(_strictness(**settings))


_compat.register_backend("convdrop", backend)
_compat.wrap_compiled_calls(backend, _around_call)
