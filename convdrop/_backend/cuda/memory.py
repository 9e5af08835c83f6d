"""Device memory, through a pool: allocating is slow, and freeing waits for the device.

All work is on one stream, so a block can be handed out again while kernels that use it are still queued.
"""

import os
from collections import defaultdict
from typing import Any

from convdrop._backend.cuda import driver
from convdrop._backend.cuda.context import Context


def size_class(size: int) -> int:
    """Rounds up by at most an eighth, so that sizes that vary a little share blocks."""
    unit = max(512, 1 << size.bit_length() >> 4)
    return -(-size // unit) * unit


class Allocation:
    __slots__ = ("_pool", "_size", "address")

    def __init__(self, pool: "Pool", address: int, size: int) -> None:
        self._pool, self.address, self._size = pool, address, size

    def __del__(self) -> None:
        if self._size:
            self._pool.give_back(self.address, self._size)


class Pool:
    """It takes no lock: an allocation may be collected in the middle of any call, and each step here is atomic."""

    def __init__(self, context: Context) -> None:
        setting = os.environ.get("CONVDROP_CUDA_POOL", "").strip() or "1"
        if setting not in ("0", "1"):
            raise RuntimeError(f"CONVDROP_CUDA_POOL={setting} is unknown. Set it to 0 to turn the pool off, or to 1.")
        self._context, self._enabled = context, setting == "1"
        self._blocks: dict[int, tuple[Any, int]] = {}  # PyCUDA's allocation and its size, by address
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        driver.keep_for_good(self._blocks)

    def allocate(self, size: int) -> Allocation:
        if not size:
            return Allocation(self, 0, 0)
        size = size_class(size) if self._enabled else size
        try:
            address = self._idle[size].pop()
        except IndexError:
            address = self._new_block(size)
        return Allocation(self, address, size)

    def give_back(self, address: int, size: int) -> None:
        if self._enabled:
            self._idle[size].append(address)
        elif driver.can_clean_up():
            self._free(address)

    def release_idle(self) -> None:
        for addresses in list(self._idle.values()):
            while True:
                try:
                    address = addresses.pop()
                except IndexError:
                    break
                self._free(address)

    def reserved(self) -> int:
        return sum(size for _, size in list(self._blocks.values()))

    def in_use(self) -> int:
        return self.reserved() - sum(size * len(addresses) for size, addresses in list(self._idle.items()))

    def _free(self, address: int) -> None:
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
