"""Padding."""

from collections.abc import Sequence

from convdrop._core.arguments import check_elements, choice, integers, number, representable
from convdrop._functions.operands import as_tensor
from convdrop._functions.shapes import repeat
from convdrop._ops.regions import concatenate, narrow, surround
from convdrop._ops.views import clone, expand
from convdrop._program.calls import cached
from convdrop._tensor import Tensor
from convdrop.nn._functional.tensor_like import Same, returned

MODES = ["constant", "reflect", "replicate", "circular"]


def _margins(x: Tensor, axis: int, before: int, after: int, mode: str) -> tuple[Tensor, Tensor]:
    size = x.shape[axis]
    if mode == "reflect":
        return narrow(x, axis, slice(before, 0, -1)), narrow(x, axis, slice(-2, -2 - after, -1))
    if mode == "replicate":
        first, last = (
            expand(narrow(x, axis, slice(at, at + 1)), (*x.shape[:axis], width, *x.shape[axis + 1 :]))
            for at, width in ((0, before), (size - 1, after))
        )
        return first, last
    turns = -(-max(before, after) // size)
    tiled = repeat(x, [turns if at == axis else 1 for at in range(x.ndim)]) if turns > 1 else x
    return narrow(tiled, axis, slice(tiled.shape[axis] - before, None)), narrow(tiled, axis, slice(after))


@cached
def pad(input: Same, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Same:
    """Pads the last axes by (before, after) each, starting from the very last. A negative width crops.

    `mode` is "constant", "reflect", "replicate" or "circular", which wraps as often as it needs to.
    """
    x, given, mode = as_tensor("pad", "input", input), integers("pad", "pad", pad), choice("pad", "mode", mode, MODES)
    if len(given) % 2 or len(given) > 2 * x.ndim:
        raise ValueError(
            f"pad: pad={given} does not fit input {x.shape}. Pass two widths each for at most {x.ndim} axes."
        )
    value = 0 if value is None else number("pad", "value", value)
    if value and mode != "constant":
        raise ValueError(f"pad: value={value} has no meaning with mode={mode!r}. Leave it out.")
    filler = representable("pad", value, x.dtype)
    widths = [(0, 0)] * (x.ndim - len(given) // 2) + list(zip(given[-2::-2], given[::-2], strict=True))
    grown = [(max(before, 0), max(after, 0)) for before, after in widths]
    check_elements("pad", tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)))

    def cropped(x: Tensor) -> Tensor:
        for axis, (before, after) in enumerate(widths):
            x = narrow(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0))) if min(before, after) < 0 else x
        return x

    if mode == "constant":
        return returned(cropped(surround(x, grown, filler)), input)
    # As in PyTorch, only circular padding crops first.
    result = source = cropped(x) if mode == "circular" else x
    for axis, (before, after) in enumerate(grown):
        if not (before or after):
            continue
        if source.shape[axis] <= (max(before, after) if mode == "reflect" else 0):
            raise ValueError(f"pad: axis {axis} of input {x.shape} is too short to {mode} by {given}. Pad it less.")
        front, back = _margins(result, axis, before, after, mode)
        result = concatenate([front, result, back], axis, model=1)
    result = clone(result) if result is source else result
    return returned(result if mode == "circular" else cropped(result), input)
