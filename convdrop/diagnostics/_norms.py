"""The gradient-norm table."""

from collections.abc import Iterable, Mapping
from typing import Any

from convdrop import _creation


class GradientNorms(dict[str, float | None]):
    """Each parameter's gradient norm by name, or None where it has no gradient. It prints as a table."""

    def __str__(self) -> str:
        width = max(map(len, ["parameter", *self]))
        rows = [(name, "none" if norm is None else f"{norm:.4g}") for name, norm in self.items()]
        return "\n".join(f"{name:{width}}  {norm:>13}" for name, norm in [("parameter", "gradient norm"), *rows])


def gradient_norms(parameters: Any) -> GradientNorms:
    """The 2-norm of each `.grad`, computed in float64. Call it after `backward`.

    `parameters` is a module, a dict of tensors, or pairs of a name and a tensor: convdrop's or PyTorch's.
    """
    if hasattr(parameters, "named_parameters"):
        parameters = parameters.named_parameters()
    pairs = parameters.items() if isinstance(parameters, Mapping) else parameters
    norms = GradientNorms()
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        if not (isinstance(pair, tuple) and len(pair) == 2 and hasattr(pair[1], "grad")):
            raise TypeError(
                f"gradient_norms: it found a {type(pair).__name__}. Pass a module, or its named_parameters()."
            )
        grad = pair[1].grad
        norms[str(pair[0])] = (
            None if grad is None else _creation.from_dlpack(grad.detach().double().cpu().clone()).norm().item()
        )
    return norms
