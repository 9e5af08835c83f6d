"""PyTorch's tensors as arrays and back, on the same memory."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from numpy.typing import NDArray

from convdrop import _host
from convdrop._array import Array, Storage
from convdrop._backend import HOST, active_trace, backend_for
from convdrop._backend.cuda.devices import on_stream
from convdrop._backend.protocol import Backend
from convdrop._core import dtypes
from convdrop._core.arguments import check_rank
from convdrop.torch import _compat

PLAIN = (torch.Tensor, torch.nn.Parameter)
DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.DTYPES}
TORCH_DTYPES = {dtype: theirs for theirs, dtype in DTYPES.items()}
_UNORDERED = nullcontext()
# From this many bytes, fresh pages cost enough for a result to come from convdrop's pool. PyTorch cannot resize those.
SMALLEST_POOLED = 1 << 20
_POOLED = "_is_from_convdrop_pool"


class _Block(NamedTuple):
    storage: torch.UntypedStorage
    address: int


class TorchAllocated:
    """A backend whose results live in PyTorch's allocator."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._backend, self.torch_device = backend, device

    def allocate(self, size: int) -> _Block:
        # Not torch.empty: under use_deterministic_algorithms it fills the block, on a stream that races with ours.
        storage = torch.UntypedStorage(size, device=self.torch_device)  # type: ignore[no-untyped-call]
        if trace := active_trace():
            trace.allocated(storage, storage.data_ptr(), size)
        return _Block(storage, storage.data_ptr())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


class _PooledIfLarge(TorchAllocated):
    def allocate(self, size: int) -> Any:
        return super().allocate(size) if size < SMALLEST_POOLED else HOST.allocate(size)


@cache
def _cuda_backend(device: torch.device) -> Backend:
    return cast(Backend, TorchAllocated(backend_for("convdrop.torch", str(device)), device))


_LASTING = cast(Backend, TorchAllocated(HOST, torch.device("cpu")))
_PASSING = cast(Backend, _PooledIfLarge(HOST, torch.device("cpu")))


def backend_of(tensor: torch.Tensor, lasting: bool) -> Backend:
    """`lasting` results wait for a backward pass. A large network's would overflow convdrop's pool at every step.

    On a GPU, only PyTorch's allocator knows which streams still use a block.
    """
    if tensor.is_cpu:
        return _LASTING if lasting else _PASSING
    return _cuda_backend(tensor.device)


def in_stream_order(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """In this block, convdrop works on PyTorch's current stream."""
    if tensor.is_cpu:
        return _UNORDERED
    if torch.cuda.is_current_stream_capturing():
        # A replay would write to scratch that has since gone back to convdrop's pool.
        raise NotImplementedError("convdrop.torch: a CUDA graph cannot capture its kernels. Run the model uncaptured.")
    return on_stream("convdrop.torch", str(tensor.device), torch.cuda.current_stream(tensor.device).cuda_stream)


def has_values(tensor: torch.Tensor) -> bool:
    """Whether it is a plain one in the host's memory. A sparse one has no address, nor has a cotangent under vmap."""
    try:
        return type(tensor) in PLAIN and tensor.is_cpu and tensor.data_ptr() > 0
    except RuntimeError:
        return False


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy where its memory does not hold its values: PyTorch negates and zeroes lazily."""
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.clone() if tensor.is_neg() or _compat.is_lazy_zero(tensor) else tensor


def to_array(tensor: torch.Tensor, lasting: bool) -> Array:
    """`tensor` is materialized."""
    shape = tuple(tensor.shape)
    check_rank("convdrop.torch", len(shape))
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and 0 not in shape:
        raise NotImplementedError(
            f"convdrop.torch: a tensor of shape {shape} has no memory of its own, as under vmap or "
            "is_grads_batched=True. Loop over the batch instead."
        )
    return Array(Storage(backend_of(tensor, lasting), tensor), address, shape, tensor.stride(), DTYPES[tensor.dtype])


def to_tensor(array: Array) -> torch.Tensor:
    """Only an array on a tensor's own memory becomes a view, since PyTorch limits writes to a Function's views."""
    if array.strides and min(array.strides) < 0:
        array = array.copy()
    owner, dtype = array.storage.owner, array.dtype
    if isinstance(owner, torch.Tensor):
        if is_its_owner(array):
            return owner
        offset = (array.address - owner.data_ptr()) // dtype.itemsize
        return owner.as_strided(array.shape, array.strides, cast(int, owner.storage_offset()) + offset)
    if isinstance(owner, _Block):
        blank = torch.empty(0, dtype=TORCH_DTYPES[dtype], device=owner.storage.device)
        return blank.set_(owner.storage, (array.address - owner.address) // dtype.itemsize, array.shape, array.strides)
    on_host = Array(Storage(HOST, owner), array.address, array.shape, array.strides, dtype)
    return pooled_tensor(_host.handed_over(on_host))


def pooled_tensor(values: NDArray[Any]) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    setattr(tensor.untyped_storage(), _POOLED, True)
    return tensor


def is_pooled(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _POOLED)


def make_resizable(tensor: torch.Tensor) -> None:
    """Moves a tensor that lies in convdrop's pool to PyTorch's allocator."""
    if type(tensor) is torch.Tensor and tensor.layout is torch.strided and is_pooled(tensor):
        if trace := active_trace():
            trace.note_escape(to_array(tensor, False), "resizing a tensor")
        with torch.no_grad(), _compat.without_dispatch_modes():
            tensor.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[no-untyped-call]


def is_borrowed(array: Array) -> bool:
    """Whether the array is `to_array`'s, or a view of that."""
    return isinstance(array.storage.owner, torch.Tensor)


def is_its_owner(borrowed: Array) -> bool:
    owner: Any = borrowed.storage.owner
    return (borrowed.address, borrowed.shape, borrowed.strides) == (owner.data_ptr(), owner.shape, owner.stride())
