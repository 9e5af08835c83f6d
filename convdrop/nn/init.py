"""Ways to fill a parameter. Each writes in place, records no graph, and returns its tensor."""

from math import prod, sqrt

from convdrop import _creation
from convdrop._core.arguments import choice, real
from convdrop._core.dtypes import float64
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import as_floats, as_tensor
from convdrop._host import in_standard_mode
from convdrop._random import Generator
from convdrop._tensor import Tensor

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_SQUARED_GAINS = {
    **dict.fromkeys(
        ["linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123")], (1, 1)
    ),
    "tanh": (25, 9),
    "relu": (2, 1),
    "selu": (9, 16),
}


@in_standard_mode
def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps a signal's variance through an activation. `param` is a leaky ReLU's slope."""
    if choice("calculate_gain", "nonlinearity", nonlinearity, [*_SQUARED_GAINS, "leaky_relu"]) != "leaky_relu":
        above, below = _SQUARED_GAINS[nonlinearity]
        return sqrt(above) / sqrt(below)
    slope = 0.01 if param is None else real("calculate_gain", "param", param)
    return sqrt(2 / (1 + slope * slope))


def constant_(tensor: Tensor, val: float) -> Tensor:
    """One value."""
    as_tensor("constant_", "tensor", tensor).detach().fill_(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    """Zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Ones."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    if as_tensor("eye_", "tensor", tensor).ndim != 2:
        raise ValueError(f"eye_: tensor {tensor.shape} must have 2 axes.")
    tensor.detach().copy_(_creation.eye(*tensor.shape))
    return tensor


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform numbers from `a` to `b`."""
    as_tensor("uniform_", "tensor", tensor).detach().uniform_(a, b, generator=generator)
    return tensor


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal numbers."""
    as_tensor("normal_", "tensor", tensor).detach().normal_(mean, std, generator=generator)
    return tensor


@in_standard_mode
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal numbers, given that they lie from `a` to `b`."""
    call, x = "trunc_normal_", as_floats("trunc_normal_", "tensor", tensor).detach()
    mean, std, a = real(call, "mean", mean), real(call, "std", std, 1e-300), real(call, "a", a)
    # Mirrored so that the range lies to the right, where erfc keeps its precision.
    side = 1 if a - mean >= mean - real(call, "b", b, a) else -1
    first, last = (min(max(bound, -38), 38) for bound in sorted(side * (bound - mean) / std for bound in (a, b)))
    z = _creation.randn(x.shape, generator=generator, dtype=float64, device=x.device)
    outside = (z < first) | (z > last)
    share = _creation.rand(int(outside.sum()), generator=generator, dtype=float64, device=x.device)
    # Those outside are drawn again, by inverting the distribution function with bisection.
    low, high = _creation.full_like(share, first), _creation.full_like(share, last)
    goal = (low * sqrt(0.5)).erfc().lerp((high * sqrt(0.5)).erfc(), share)
    for _ in range(60):
        middle = (low + high) / 2
        short = (middle * sqrt(0.5)).erfc() > goal
        low, high = where(short, middle, low), where(short, high, middle)
    z[outside] = low
    x.copy_((z * (side * std) + mean).clamp(a, b))
    return tensor


def _fans(call: str, tensor: Tensor) -> tuple[int, int]:
    if as_floats(call, "tensor", tensor).ndim < 2:
        raise ValueError(f"{call}: tensor {tensor.shape} has no fan-in and fan-out. Pass a weight of 2 axes or more.")
    taps = prod(tensor.shape[2:])
    return max(tensor.shape[1] * taps, 1), max(tensor.shape[0] * taps, 1)


@in_standard_mode
def _with_variance(tensor: Tensor, gain: float, fan: float, normal: bool, generator: Generator | None) -> Tensor:
    std = gain / sqrt(fan)
    return normal_(tensor, 0, std, generator) if normal else uniform_(tensor, -sqrt(3) * std, sqrt(3) * std, generator)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform numbers with variance `gain**2 * 2 / (fan_in + fan_out)`."""
    return _with_variance(
        tensor, real("xavier_uniform_", "gain", gain, 0), sum(_fans("xavier_uniform_", tensor)) / 2, False, generator
    )


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal numbers with variance `gain**2 * 2 / (fan_in + fan_out)`."""
    return _with_variance(
        tensor, real("xavier_normal_", "gain", gain, 0), sum(_fans("xavier_normal_", tensor)) / 2, True, generator
    )


def _fan(call: str, tensor: Tensor, mode: str) -> int:
    return _fans(call, tensor)[choice(call, "mode", mode, ["fan_in", "fan_out"]) == "fan_out"]


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform numbers with variance `calculate_gain(nonlinearity, a)**2 / fan`."""
    return _with_variance(
        tensor, calculate_gain(nonlinearity, a), _fan("kaiming_uniform_", tensor, mode), False, generator
    )


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal numbers with variance `calculate_gain(nonlinearity, a)**2 / fan`."""
    return _with_variance(
        tensor, calculate_gain(nonlinearity, a), _fan("kaiming_normal_", tensor, mode), True, generator
    )


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """`gain` times orthonormal rows of `tensor.flatten(1)`, or columns if there are fewer of those."""
    _fans("orthogonal_", tensor)
    gain, sides = real("orthogonal_", "gain", gain), tensor.flatten(1).shape
    basis = _creation.randn(sorted(sides), generator=generator, dtype=float64, device=tensor.device)
    for index, row in enumerate(basis):
        for _ in range(2):  # the second pass removes what rounding left
            row -= (basis[:index] @ row) @ basis[:index]
        row /= row.norm()
    tensor.detach().copy_(((basis if basis.shape == sides else basis.t()) * gain).reshape(tensor.shape))
    return tensor
