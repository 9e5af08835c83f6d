"""Imports PyTorch, and turns a broken assumption about it into an error that names its version."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")

OLDEST, NEWEST = (2, 8), (2, 14)
_WAY_OUT = f"Install a PyTorch from {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        'convdrop.torch needs PyTorch. Install it, or run pip install ".[torch]" in a checkout of convdrop.',
        name="torch",
    ) from None

if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST:
    raise ImportError(f"convdrop.torch cannot run on PyTorch {torch.__version__}, which is too old. {_WAY_OUT}.")

NAMES_EXIST = "its private names exist"
# PyTorch's stubs lack much of what these two hold.
torch_C: Any = torch._C
aten: Any = torch.ops.aten


@contextmanager
def assuming(assumption: str, kind: type[Exception] = ImportError) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise kind(
            f"convdrop.torch cannot run on PyTorch {torch.__version__}: it assumes that {assumption}, "
            f"and found {error!r}. {_WAY_OUT}, or a newer convdrop."
        ) from error


@contextmanager
def checking(assumption: str, kind: type[Exception] = ImportError) -> Iterator[None]:
    """The caller may be in any mode, and must not notice the check."""
    with assuming(assumption, kind), torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def expect(found: object, expected: object) -> None:
    if found != expected:
        raise ValueError(f"{found} in place of {expected}")


def leaf(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.float32, device="cpu", requires_grad=True)
