"""Checks that several operands belong together."""

from convdrop._graph.variable import Variable


def check_same_device(call: str, name: str, a: Variable, other_name: str, b: Variable) -> None:
    first, second = a._array.storage.backend, b._array.storage.backend
    if first is not second and first.device != second.device:
        raise ValueError(
            f"{call}: {name} is on {first.device}, but {other_name} is on {second.device}. "
            f"Move one with .to({first.device!r})."
        )


def check_same_kind(call: str, name: str, a: Variable, other_name: str, b: Variable) -> None:
    check_same_device(call, name, a, other_name, b)
    if a._array.dtype is not b._array.dtype:
        raise TypeError(
            f"{call}: {name} is {a._array.dtype}, but {other_name} is {b._array.dtype}. "
            "Convert one with .float() or .double(), or with .astype() in NumPy."
        )
