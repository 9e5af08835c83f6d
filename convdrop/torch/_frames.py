"""Finds the user's own line on the stack."""

import os
import site
import sysconfig
from functools import cache
from pathlib import Path
from types import FrameType

import torch

TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
BRIDGE_FOLDER = f"{Path(__file__).parent}{os.sep}"
_OURS = TORCH_FOLDER, f"{Path(__file__).parents[1]}{os.sep}"
_PACKAGES = tuple([f"{folder}{os.sep}" for folder in (*site.getsitepackages(), site.getusersitepackages())])
_USER, _PACKAGE, _NEITHER = range(3)


@cache
def _owner(file: str) -> int:
    if file.startswith(_OURS):
        return _NEITHER
    if file.startswith(_PACKAGES):
        return _PACKAGE
    return _NEITHER if file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen")) else _USER


def user_line(frame: FrameType | None) -> str:
    """The nearest outside installed packages. If it led into one other than PyTorch, that one's line follows."""
    in_package = ""
    while frame is not None:
        owner = _owner(frame.f_code.co_filename)
        if owner == _USER:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}{in_package and f', through {in_package}'}"
        if owner == _PACKAGE and not in_package:
            in_package = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return in_package or "PyTorch"
