"""Puts operands on a device with the strides that they have, and watches the CUDA backend."""

import ctypes
from pathlib import Path

import numpy as np

import convdrop as cd
from convdrop import _backend
from convdrop._core import layout

HOSTCUDA = Path(__file__).resolve().parents[2] / "tools/hostcuda/run"


class Foreign:
    """Another library's array."""

    def __init__(self, owner, address, shape, dtype, strides=None, read_only=False, **fields):
        self.owner = owner
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (address, read_only),
            "shape": shape,
            "typestr": np.dtype(dtype).str,
            "strides": strides,
            **fields,
        }


def on(device, values):
    """A NumPy array as it is for "cpu", or else as a tensor with the same strides, gaps included.

    A GPU needs whole elements aligned, so a misaligned array starts one element off, which defeats its vector loads.
    """
    if device == "cpu" or values is None:
        return values
    size = values.itemsize
    low, high = layout.extent(values.shape, tuple(stride // size for stride in values.strides))
    lead = b"\xff" * size * (not values.flags.aligned)
    memory = lead + ctypes.string_at(values.ctypes.data + low * size, (high - low) * size)
    whole = cd.from_numpy(np.frombuffer(memory, np.uint8)).to(device)
    address = whole._array.address + len(lead) - low * size if values.size else 0
    return cd.as_tensor(Foreign(whole, address, values.shape, values.dtype, values.strides))


def tensor_on(device, values):
    return cd.from_numpy(values) if device == "cpu" else on(device, values)


def to_numpy(values):
    return values.detach().cpu().numpy() if isinstance(values, cd.Tensor) else np.asarray(values)


def queue_of(device):
    return _backend.backend_for("test", device).queue


def is_stand_in():
    return "stand-in" in cd.cuda.get_device_name()


def driver_count(name):
    """The stand-in's count of "launches", "synchronizations", "copies", "allocations" or "pushed contexts"."""
    count = ctypes.CDLL("libcuda.so.1").hostcudaCount(name.encode())
    assert count >= 0
    return count
