"""The versions of ONNX's own operators that convdrop knows, and their schemas."""

from collections.abc import Iterable
from functools import lru_cache

from onnx import OperatorSetIdProto, defs

OLDEST_OPSET, NEWEST_OPSET = 9, 29
OWN_DOMAIN = ("", "ai.onnx")


def opset_of(imports: Iterable[OperatorSetIdProto], otherwise: int = 0) -> int:
    return next((each.version for each in imports if each.domain in OWN_DOMAIN), otherwise)


@lru_cache(maxsize=1024)
def schema_of(operator: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(operator, opset) if 0 < opset < 2**31 and defs.has(operator, opset) else None


# The onnx package builds all its schemas when first asked for one. As in ONNX Runtime, that is part of the import.
schema_of("Identity", OLDEST_OPSET)
