from typing import type_check_only

from convdrop._geometry import Geometry

_Ints = tuple[int, ...]

class Budget:
    def __init__(self, **sizes: object) -> None: ...

@type_check_only
class Plan:
    @property
    def workspace(self) -> int: ...
    def run(self, out: int, first: int, second: int, bias: int = ..., bias_stride: int = ..., /) -> bool: ...

def plan(
    primitive: str,
    geometry: Geometry,
    x: _Ints,
    w: _Ints,
    y: _Ints,
    itemsize: int,
    threads: int,
    budget: Budget,
    may_skip: bool,
) -> Plan: ...
