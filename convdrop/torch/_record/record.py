"""`convdrop.torch.record`."""

import os
import platform
from contextlib import ExitStack
from typing import Self

import torch

import convdrop as cd
from convdrop._backend import get_isa
from convdrop._records import Writer
from convdrop.torch import _compat
from convdrop.torch._record.recorder import Recorder, recorder


class record:
    """A `with` block in which a digest of each of this thread's operations, routed or not, is written to `path`.

    `python -m convdrop diff` compares two such files. With several ranks, each writes to `path` followed by `.RANK`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"record: path is a {type(path).__name__}. Pass a file's name.")
        self._path, self._leaving = os.fspath(path), ExitStack()

    def __enter__(self) -> Self:
        if (outer := recorder()) is not None and outer.process == os.getpid():
            raise RuntimeError(f"record: this thread is already being recorded. Leave out the block for {self._path}.")
        about = {
            "convdrop": cd.__version__,
            "numerics version": cd.NUMERICS_VERSION,
            "PyTorch": torch.__version__,
            "machine": platform.machine(),
            "convdrop's instruction set": get_isa(),
            "PyTorch's instruction set": torch.backends.cpu.get_cpu_capability(),
            "PyTorch's threads": torch.get_num_threads(),
        }
        writer = Writer(self._path + _rank_suffix(), about)
        mode = Recorder(writer)
        self._leaving.callback(lambda: writer.close() if mode.process == os.getpid() else None)
        self._leaving.callback(_compat.leave_dispatch_mode, mode)
        _compat.enter_dispatch_mode(mode)
        return self

    def __exit__(self, *exception: object) -> None:
        self._leaving.close()


def _rank_suffix() -> str:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return f".{torch.distributed.get_rank()}" if torch.distributed.get_world_size() > 1 else ""
    return f".{os.environ.get('RANK', '0')}" if os.environ.get("WORLD_SIZE", "1") != "1" else ""
