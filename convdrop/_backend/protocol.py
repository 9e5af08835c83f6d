"""What a device must provide. Callers validate and allocate; a backend computes what docs/numerics.md says."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from convdrop._core.dtypes import DType
from convdrop._core.geometry import Geometry
from convdrop._core.layout import Shape, Strides
from convdrop._core.windows import Span

# A reduction of more terms is not added up as one chain in float32. It is kLongestChain of include/contract.h.
LONGEST_CHAIN = 65536


class Device(str):
    """A device's name, such as "cpu", with PyTorch's `type` and `index`."""

    __slots__ = ()

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return int(self.partition(":")[2]) if ":" in self else None


class Memory(Protocol):
    """An allocation, which lasts as long as this object."""

    @property
    def address(self) -> int: ...


class Operand(Protocol):
    """Strided elements on the backend's device. `address` is that of the first, and need not be aligned."""

    @property
    def address(self) -> int: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def strides(self) -> Strides: ...

    @property
    def dtype(self) -> DType: ...


class Draw(NamedTuple):
    """One call's part of the Philox stream."""

    seed: int
    call: int


class Mask(NamedTuple):
    """All that dropout needs to draw the same mask again."""

    draw: Draw
    first: int  # the stream index of the first element
    threshold: int  # words below it are dropped
    scale: float


class Stencils(NamedTuple):
    """For each position along an axis, a sum of some sources times their weights, in order. The arrays are vectors.

    In an adjoint, the terms up to each one that `closes` are first added up by themselves, and every sum starts at +0.
    """

    ends: NDArray[Any]  # of each position's terms
    sources: NDArray[Any]
    weights: NDArray[Any]
    closes: NDArray[Any]
    is_adjoint: bool


class Value(NamedTuple):
    """In a chain, the result of an earlier link. Links count from 1, and 0 is the convolution that a chain finishes."""

    number: int


# An operator of include/elementwise.h from floats to floats of one dtype, and its operands.
Link = tuple[str, tuple["Operand | float | Value", ...]]
# Operators that are applied in one pass. The last gives the result, to whose shape the operands broadcast.
Chain = tuple[Link, ...]
# An array counts once for each place in which it stands. These are the limits of pyx/loops/chain.pxd.
MOST_LINKS = 16
MOST_CHAIN_OPERANDS = 11


class Column(NamedTuple):
    """In an update, an array of each row. A column past the row's end is a temporary."""

    number: int


# An operator of include/elementwise.h from floats to floats, the column that it writes, and its operands.
Statement = tuple[str, Column, tuple[Column | float, ...]]

PoolMode = Literal["sum", "max", "unmark"]
ConvPass = Literal["forward", "input_grad", "weight_grad"]


class Backend(Protocol):
    """No operand is empty. `out` overlaps no other operand, except that it may be an elementwise input itself.

    A method that returns a bool may decline, by returning False. Its caller then composes the same bits from the
    others. One that returns False here may be left out altogether.
    """

    device: Device
    # Whether each primitive costs a launch. Callers then ask for as few as they can.
    is_launch_bound: bool = False

    def allocate(self, size: int) -> Memory:
        """`size` uninitialised bytes."""

    def upload(self, address: int, host_address: int, size: int) -> None:
        """Copies bytes from the host. They may change as soon as this returns."""

    def download(self, host_address: int, address: int, size: int) -> None:
        """Copies bytes to the host, once all earlier work is done."""

    def elementwise(self, name: str, dtype: DType, out: Operand, operands: Sequence[Operand | float]) -> None:
        """An operator of include/elementwise.h with T = `dtype`, where bool stands for uint8.

        Operands broadcast to the shape of `out`, as in NumPy. A number is a T: rounded to nearest, or wrapped.
        """

    def update(self, statements: tuple[Statement, ...], rows: Sequence[tuple[Operand, ...]]) -> bool:
        """Runs the statements on one row after another, or gives False to leave that to `elementwise`.

        All arrays have one float dtype, and those of a row have one shape. They may overlap in any way.
        """

    def sum(self, term: str, out: Operand, shape: Shape, operands: Sequence[Operand]) -> None:
        """Sums one of CONVDROP_TERMS over the axes on which the dense `out` has size 1.

        Operands broadcast to `shape`. All are float32, all float64 or, for "copy", all int64.

        Other terms are those of include/moments.h, on floats. "mean" takes `x`. "rescale_squares", "rescale_cubes" and
        "rescale_powers" take `x`, its center or 0, the plain sum of squares about that, and eps or the exponent. They
        give the scale, and the first two replace that sum wherever the scale is not 1.
        """

    def extreme(self, largest: bool, out: Operand, x: Operand) -> bool:
        """`amax` or `amin` over the axes on which `out` has size 1, or False to leave it to `pool` and `gather`."""

    def softmax(self, out: Operand, x: Operand, axis: int, logarithm: bool) -> bool:
        """The operators of `softmax` or `log_softmax` at once, on floats, or False if that would be no faster here."""

    def softmax_with_parts(
        self, out: Operand, x: Operand, axis: int, logarithm: bool, parts: Sequence[Operand]
    ) -> bool:
        """`softmax`, and what a gradient needs: the exponentials, with the strides of `out`, and their sums."""
        return False

    def layer_norm(
        self, out: Operand, x: Operand, weight: Operand | float, bias: Operand | float, first_axis: int, eps: float
    ) -> bool:
        """The operators of _ops/normalize.py over the axes from `first_axis` on. `weight` and `bias` broadcast."""

    def batch_norm(
        self,
        out: Operand,
        x: Operand,
        moments: Sequence[Operand],
        affine: Sequence[Operand | None],
        eps: float,
        measures: bool,
    ) -> bool:
        """The operators of _ops/normalize.py on (N, C, ...) at once, or False if that would be no faster here.

        `affine` is the weight and bias. `moments` is the mean and variance or, if it `measures` them, takes the mean,
        the sum of squares about it and the scale of "rescale_cubes". All of those are (C,).
        """

    def batch_norm_backward(
        self,
        gradients: Sequence[Operand | None],
        cotangent: Operand,
        x: Operand,
        moments: Sequence[Operand],
        weight: Operand | None,
        eps: float,
    ) -> bool:
        """The gradients of input, weight and bias, from the `moments` that `batch_norm` measured."""

    def normalize_backward(
        self, gradients: Sequence[Operand | None], cotangent: Operand, x: Operand, mean: Operand, scale: Operand
    ) -> bool:
        """The gradients of `x`, `scale` and `shift` in the operator "normalize". All but `x` are (C,)."""
        return False

    def group_norm(
        self, out: Operand, x: Operand, moments: Sequence[Operand], affine: Sequence[Operand | None], eps: float
    ) -> bool:
        """As `batch_norm` that measures, on (N, G, C, P) over the last two. Moments are (N, G), and `affine` (G, C)."""
        return False

    def group_norm_backward(
        self,
        gradients: Sequence[Operand | None],
        cotangent: Operand,
        x: Operand,
        moments: Sequence[Operand],
        weight: Operand | None,
        is_affine: bool,
        eps: float,
    ) -> bool:
        """The gradients of the weight and bias are (N, G, C): they are yet to be summed over the samples.

        A backend that `is_launch_bound` is given (1, G, C), and takes those sums too.
        """
        return False

    def layer_norm_backward(
        self, gradients: Sequence[Operand | None], cotangent: Operand, x: Operand, weight: Operand | None, eps: float
    ) -> bool:
        """The gradients of input, weight and bias, for the rows of a matrix. It measures the moments again."""
        return False

    def pool(self, mode: PoolMode, out: Operand, x: Operand, marks: Operand | None, spans: Sequence[Span]) -> None:
        """See include/pooling.h. Operands are (N, C, D, H, W), in float32, float64 or, for "max", int64.

        `marks` has their dtype, but holds the bits of integers. "max" writes it if given, and "unmark" reads it.
        """

    def resample(self, out: Operand, x: Operand, axis: int, stencils: Stencils) -> bool:
        """The stencils' sums along `axis`, on floats. It must decline all calls or none: a gradient cannot compose."""
        return False

    def ctc_paths(self, paths: Sequence[Operand], scores: Operand, states: NDArray[Any], lengths: NDArray[Any]) -> bool:
        """The forward recursion of nn/_functional/ctc.py, and perhaps the backward one, into row-major (T, N, S).

        All are float64. `scores` is (T, N, C), and `states` (N, S) of its classes. `lengths` is (N, 2): each sample's
        frames and states, beyond which the results are -inf.
        """
        return False

    def gather(self, out: Operand, source: Operand, offsets: Operand) -> None:
        """out[i] = the element that lies offsets[i] elements past source[i]. Shapes are equal; offsets are int64."""

    def scatter(self, target: Operand, values: Operand, offsets: Operand, add: bool) -> None:
        """The reverse of `gather`, as if one i at a time in row-major order. Only floats are added.

        A target that over LONGEST_CHAIN values reach adds them in float64.
        """

    def argsort(self, out: Operand, keys: Operand) -> None:
        """Sorts each row stably, with NaN last. Both are 2-D and row-major; keys are floats or int64."""

    def conv_forward(self, y: Operand, x: Operand, w: Operand, bias: Operand | None, geometry: Geometry) -> None: ...

    def conv_input_grad(self, x: Operand, y: Operand, w: Operand, bias: Operand | None, geometry: Geometry) -> None: ...

    def conv_weight_grad(self, w: Operand, x: Operand, y: Operand, geometry: Geometry) -> None:
        """Any number of zeros may follow an axis, unless it has one tap and none before it."""

    def batched_product(self, out: Operand, a: Operand, b: Operand, chunked: bool) -> bool:
        """(B, M, K) times (B, K, N) in any layouts, or False to leave every such product to a grouped convolution.

        Each sum is one chain, or with `chunked` that of a weight gradient.
        """
        return False

    def dropout(self, out: Operand, x: Operand, mask: Mask) -> None: ...

    def draw(self, out: Operand, draw: Draw, normal: bool) -> None:
        """Fills a row-major `out` with `randn` or `rand`."""
