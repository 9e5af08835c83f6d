_Ints = tuple[int, ...]

def apply(
    name: str,
    itemsize: int,
    shape: _Ints,
    out: int,
    out_strides: _Ints,
    a: int,
    a_strides: _Ints,
    b: int,
    b_strides: _Ints,
) -> None: ...
