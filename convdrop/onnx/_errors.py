"""What a session raises."""

from collections import Counter


class InvalidModel(ValueError):
    """The file is not a valid ONNX model."""


class UnsupportedModel(NotImplementedError):
    """The model needs operators or types that convdrop lacks, or is past one of its limits."""


class InvalidArgument(ValueError):
    """The feeds or the output names do not fit the model."""


# What the native library raises for operands that do not fit.
MISFITS = (ValueError, TypeError, IndexError, ArithmeticError, MemoryError)


def invalid(reason: str) -> InvalidModel:
    return InvalidModel(f"InferenceSession: {reason}. Export the model again.")


def past_limit(reason: str) -> UnsupportedModel:
    return UnsupportedModel(f"InferenceSession: {reason}, which is the limit. Export a simpler model, or one in parts.")


def refuse(missing: Counter[str]) -> None:
    if missing:
        listed = "; ".join(f"{name}{f' ({count} times)' * (count > 1)}" for name, count in sorted(missing.items()))
        raise UnsupportedModel(
            f"InferenceSession: the model needs what convdrop lacks: {listed}. Export it without those, and without "
            "quantisation. docs/onnx.md lists the operators."
        )
