"""What the CPU's planner chooses for a call."""

from collections.abc import Callable
from textwrap import indent

from convdrop._backend.cpu import requests


def explain(function: Callable[..., object], /, *arguments: object, **options: object) -> None:
    """Calls `function(*arguments, **options)`, and prints the kernel, tiles and scratch of each convolution in it.

    That includes gradients and matrix products. One that comes again with the same shapes and strides is shown once.
    """
    if not callable(function):
        raise TypeError(
            f"explain: it got a {type(function).__name__}, which cannot be called. "
            "Pass the function and then its arguments, as in explain(F.conv2d, x, weight, padding=1)."
        )
    with requests.watching() as seen:
        function(*arguments, **options)
    for primitive, geometry, plan in seen:
        print(
            f"{primitive} on {plan.isa}: input {geometry.input_shape}, weight {geometry.weight_shape}, "
            f"output {geometry.output_shape}\n{indent(str(plan), '  ')}"
        )
    if not seen:
        print("The call planned no convolution on the CPU.")
