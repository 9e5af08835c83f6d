from collections.abc import Iterable, Sequence

from convdrop._native.step import Step

ABSOLUTE: int
ARENA: int

class Program(Step):
    def __init__(
        self, instructions: Iterable[tuple[Step, Sequence[tuple[int, int]]]], arena_bytes: int = 0, kept: object = None
    ) -> None: ...
    @property
    def steps(self) -> tuple[Step, ...]: ...
    def timed(self, *addresses: int) -> list[int]: ...

class ParallelProgram(Program):
    def __init__(self, instructions: Iterable[tuple[Step, Sequence[tuple[int, int]]]]) -> None: ...
