"""Autograd's graph, its engine, and what it counts and saves."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.autograd import forward_ad

from convdrop.torch._compat.checks import NAMES_EXIST, assuming, checking, expect, leaf, torch_C
from convdrop.torch._compat.torch_dispatch import without_dispatch_modes

with assuming(NAMES_EXIST):
    is_outside_function = torch_C._is_fwd_grad_enabled
    is_transforming = torch_C._are_functorch_transforms_active
    is_view, is_lazy_zero = torch.Tensor._is_view, torch.Tensor._is_zerotensor
    current_backward_node, _will_execute = torch_C._current_autograd_node, torch_C._will_engine_execute_node
    _pass_number, _next_node_number = torch_C._current_graph_task_id, torch_C._autograd._get_sequence_nr
    _set_creation_meta, _ORDINARY_VIEW = torch_C._autograd._set_creation_meta, torch_C._autograd.CreationMeta.DEFAULT
    # It takes a shape, strides and a dtype, and no mode sees it.
    empty_strided = torch_C._dynamo.guards._empty_strided_cpu
    note_writes = torch_C._increment_version


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write."""
    return 0 if tensor.is_inference() else tensor._version


def holders_of_memory(tensor: torch.Tensor) -> int:
    """The tensors on its storage, this one among them."""
    storage = tensor.untyped_storage()
    return torch_C._storage_Use_Count(storage._cdata) - 1  # type: ignore[no-any-return]


def number_of(node: Any) -> int:
    """A thread numbers its nodes as it makes them."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def latest_node_number() -> int:
    return _next_node_number() - 1  # type: ignore[no-any-return]


with checking("PyTorch counts nodes, writes and the tensors on a storage"):
    _x = (leaf() * 2).mul_(2)
    expect((number_of(_x.grad_fn), version_of(_x)), (latest_node_number(), 1))
    with without_dispatch_modes():
        _x = leaf(2)
        expect((holders_of_memory(_x), holders_of_memory(_x.detach())), (1, 2))


with checking("a tensor can be allocated, and its writes counted, without the dispatcher"):
    note_writes([_x := empty_strided((2, 3), (1, 2), torch.float64)])
    expect((_x.shape, _x.stride(), _x.dtype, _x.is_cpu, version_of(_x)), ((2, 3), (1, 2), torch.float64, True, 1))


def apply_of(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, without the Python that prepares for torch.func's transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return, misc]


def are_saved_tensors_hooked() -> bool:
    """As in a checkpoint, or under `save_on_cpu`."""
    return torch_C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_graph_retained() -> bool:
    """Whether the running backward pass leaves its graph for another."""
    return torch_C._autograd._get_current_graph_task_keep_graph()  # type: ignore[no-any-return]


def are_writes_watched() -> bool:
    """Whether a dispatch mode copies each saved tensor before a write, and so must see every write."""
    return torch.autograd.graph._allow_mutation_on_saved_tensors_enabled


def view_of_function(apply: Callable[[], torch.Tensor]) -> torch.Tensor:
    """A view that an autograd.Function returns, made to follow writes to its base as PyTorch's own views do.

    After such a write, PyTorch runs the view's operation again to get its gradient, in sight of the dispatch modes.
    """
    with torch.autograd._force_original_view_tracking(True):  # type: ignore[attr-defined]
        view = apply()
    if is_view(view) and view.requires_grad:
        _set_creation_meta(view, _ORDINARY_VIEW)
    return view


def keep_a_copy(node: Any, place: int) -> None:
    """Replaces one of a Function's saved tensors by a copy, so that the tensor itself may be written to."""
    # It is refused where hooks for saved tensors are in force. Those then decide what is kept.
    with suppress(RuntimeError), without_dispatch_modes():
        node._raw_saved_tensors[place].register_hooks(lambda tensor: tensor.detach().clone(), lambda kept: kept)


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return x.clone()


with checking("a saved tensor can be replaced by a copy that keeps its place in the graph"):
    _x = leaf() * 2
    _result, _node = _Saving.apply(_x), _x.grad_fn  # type: ignore[no-untyped-call]
    keep_a_copy(_result.grad_fn, 0)
    _x.mul_(2)
    expect([(each.item(), each.grad_fn) for each in _result.grad_fn.saved_tensors], [(2, _node)])


class _Viewing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, seen: list[bool]) -> torch.Tensor:
        seen.append(is_outside_function())
        return x.as_strided((2, 1), (0, 1))


with checking("autograd's state can be read, and a Function's view can follow its base"):
    _x, _seen = leaf(1) * 2, [is_outside_function()]
    _view = view_of_function(lambda: _Viewing.apply(_x, _seen))  # type: ignore[no-untyped-call]
    _x.mul_(2)
    expect((_seen, is_view(_view), is_view(_x), bool(_view.grad_fn)), ([True, False], True, False, True))
    expect([is_lazy_zero(_x), is_lazy_zero(torch._efficientzerotensor(1, device="cpu"))], [False, True])
    torch.vmap(lambda row: expect(is_transforming(), True) or row)(_x)  # type: ignore[func-returns-value]
    if not are_writes_watched():
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            expect(are_writes_watched(), True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
        expect(are_saved_tensors_hooked(), True)
    if not is_in_dual_level():
        with forward_ad.dual_level():
            expect(is_in_dual_level(), True)


# The number of the latest backward pass in which the engine declined to answer. -1 would mean outside any.
_declined = [-2]


def needed(edges: Sequence[tuple[Any, int]]) -> list[int]:
    """The places of those of a node's `next_functions` that the running backward pass goes on to, or may.

    The engine declines to answer for a leaf whose gradient `torch.autograd.grad` returns, with an exception that takes
    as long as a small layer. So it is not asked about the one edge that is left. Once it has declined, it is not asked
    about vectors either, whose gradients are cheap.
    """
    _check_the_engine()
    if len(edges) == 1:
        return [0]
    places, found = [at for at, (node, _) in enumerate(edges) if node is not None], list[int]()
    for at in places:
        node = edges[at][0]
        is_vector = _declined[0] == _pass_number() and hasattr(node, "variable") and node.variable.dim() < 2
        try:
            if is_vector or (at == places[-1] and not found) or _will_execute(node):
                found.append(at)
        except RuntimeError:
            _declined[0] = _pass_number()
            found.append(at)
    return found


@cache
def _check_the_engine() -> None:
    """Not on import: once a backward pass has run, a child process may be unable to run one."""
    with checking("the backward pass tells which nodes it will run", RuntimeError), without_dispatch_modes():
        wanted, seen = leaf(), list[Any]()
        first, second = wanted + 1, leaf() + 1
        total: Any = first + second
        nodes = first.grad_fn, second.grad_fn
        total.grad_fn.register_prehook(lambda _: seen.extend([*map(_will_execute, nodes), current_backward_node()]))
        total.grad_fn.register_prehook(lambda _: seen.append(is_graph_retained()))
        torch.autograd.grad(total, wanted)
        expect(seen, [True, False, total.grad_fn, False])
