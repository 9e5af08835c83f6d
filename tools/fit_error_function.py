"""Prints the coefficients of convdrop/include/error_function.h, lowest power first. Needs mpmath."""

import mpmath

mpmath.mp.dps = 60
PIVOT = 3


def near_zero(square: mpmath.mpf) -> mpmath.mpf:
    x = mpmath.sqrt(square)
    return mpmath.erf(x) / x - 1


def tail(t: mpmath.mpf) -> mpmath.mpf:
    x = PIVOT * (1 + t) / (1 - t)
    return (1 + 2 * x) * mpmath.exp(x * x) * mpmath.erfc(x) - 1


for name, largest, terms in (("float", 11, (7, 11)), ("double", 28, (13, 24))):
    ranges = (0, 1), (-1, mpmath.mpf(largest - PIVOT) / (largest + PIVOT))
    for function, interval, count in zip((near_zero, tail), ranges, terms, strict=True):
        coefficients, error = mpmath.chebyfit(function, interval, count, error=True)
        digits = 9 if name == "float" else 17
        print(f"{function.__name__}, {name}, error {float(error):.1e}:")
        print(", ".join(f"{float(value):.{digits}g}" for value in reversed(coefficients)))
