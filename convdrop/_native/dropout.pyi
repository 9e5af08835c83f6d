_Ints = tuple[int, ...]

def dropout(
    itemsize: int,
    shape: _Ints,
    out: int,
    out_strides: _Ints,
    source: int,
    source_strides: _Ints,
    seed: int,
    call: int,
    first: int,
    threshold: int,
    scale: float,
) -> None: ...
def draw(itemsize: int, out: int, count: int, normal: bool, seed: int, call: int) -> None: ...
