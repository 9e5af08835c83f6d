from convdrop._backend.protocol import Operand
from convdrop._core.windows import Span

def pool(mode: str, out: Operand, source: Operand, marks: Operand | None, spans: tuple[Span, ...]) -> None: ...
