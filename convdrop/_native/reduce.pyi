_Ints = tuple[int, ...]

def sum(
    itemsize: int,
    kept_shape: _Ints,
    out: int,
    out_strides: _Ints,
    source: int,
    kept_strides: _Ints,
    summed_shape: _Ints,
    summed_strides: _Ints,
) -> None: ...
