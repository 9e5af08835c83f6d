"""Device memory, through a pool: allocating is slow, and freeing waits for the device.

All work is on one stream, so a block can be handed out again while kernels that use it are still queued.
"""

import os
from collections import defaultdict
from typing import Any
from weakref import ref

from convdrop._backend.cuda import driver
from convdrop._backend.cuda.context import Context


def size_class(size: int) -> int:
    """Rounds up by at most an eighth, so that sizes that vary a little share blocks."""
    unit = max(512, 1 << size.bit_length() >> 4)
    return -(-size // unit) * unit


class Allocation:
    __slots__ = ("__weakref__", "address")

    def __init__(self, address: int) -> None:
        self.address = address


class _Lease(ref[Allocation]):
    """Its callback hands the block back. That runs no Python, where a `__del__` would swallow Ctrl-C."""

    __slots__ = ("address",)

    address: int


class DevicePool:
    """It takes no lock: an allocation may be collected in the middle of any call, and each step here is atomic."""

    def __init__(self, context: Context) -> None:
        setting = os.environ.get("CONVDROP_CUDA_POOL", "").strip() or "1"
        if setting not in ("0", "1"):
            raise RuntimeError(f"CONVDROP_CUDA_POOL={setting} is unknown. Set it to 0 to turn the pool off, or to 1.")
        self._context, self._enabled = context, setting == "1"
        self._blocks: dict[int, tuple[Any, int]] = {}  # PyCUDA's allocation and its size, by address
        self._idle: defaultdict[int, list[_Lease]] = defaultdict(list)
        self._leases: dict[int, _Lease] = {}  # by address; only a live weak reference calls back
        driver.keep_for_good(self._blocks)

    def allocate(self, size: int) -> Allocation:
        if not size:
            return Allocation(0)
        size = size_class(size) if self._enabled else size
        try:
            address = self._idle[size].pop().address
        except IndexError:
            address = self._new_block(size)
        allocation = Allocation(address)
        lease = _Lease(allocation, self._idle[size].append if self._enabled else self._free_at_once)
        lease.address, self._leases[address] = address, lease
        return allocation

    def _free_at_once(self, lease: _Lease) -> None:
        if driver.can_clean_up():
            self._free(lease.address)

    def release_idle(self) -> None:
        for leases in list(self._idle.values()):
            while True:
                try:
                    lease = leases.pop()
                except IndexError:
                    break
                self._free(lease.address)

    def reserved(self) -> int:
        return sum(size for _, size in list(self._blocks.values()))

    def in_use(self) -> int:
        return self.reserved() - sum(size * len(leases) for size, leases in list(self._idle.items()))

    def _free(self, address: int) -> None:
        self._leases.pop(address, None)
        with self._context:
            self._blocks.pop(address)[0].free()

    def _new_block(self, size: int) -> int:
        pycuda = self._context.pycuda
        with self._context:
            for _ in range(2):
                try:
                    block = pycuda.mem_alloc(size)  # collects garbage before it gives up
                except pycuda.MemoryError:
                    self.release_idle()
                else:
                    self._blocks[int(block)] = block, size
                    return int(block)
            free, total = pycuda.mem_get_info()
        raise MemoryError(
            f"{self._context.device} is out of memory: {size:,} bytes are needed, {free:,} of {total:,} are free, and "
            f"convdrop's tensors hold {self.in_use():,}. Use a smaller batch, or delete tensors that are not needed."
        )
