"""This machine's limits, as convdrop's own kernels reach them with the current instruction set and thread count."""

from collections.abc import Callable
from functools import cache, partial

from convdrop._array import Array
from convdrop._backend import HOST, Tracing, get_isa
from convdrop._backend.settings import get_num_threads
from convdrop._core.dtypes import DType, float32
from convdrop._core.layout import dense_strides
from convdrop._freeze.watch import Watch
from convdrop._program.build import build
from convdrop._program.constants import Constants
from convdrop._program.passes import optimize
from convdrop._tensor import Tensor
from convdrop.nn.functional import conv2d

_RUNS = 12
# Below the first size, a copy takes only the time of its call. Beyond the second, no cache matters.
_SMALLEST_COPY, _LARGEST_COPY = 4096, 128 << 20


def _fastest(function: Callable[[Tensor], Tensor], x: Array) -> int:
    """The nanoseconds of the function's slowest step, at its best."""
    constants = Constants()
    watch = Watch(constants, "profile", (), "")
    watch.add_input(x)
    with Tracing(watch):
        result = function(Tensor._of(x))._array
    watch.add_output(result)
    executable = build(optimize(watch.graph, constants))
    memory = HOST.allocate(executable.allocations[0])
    return min([max(executable.program.timed(x.address, memory.address)) for _ in range(_RUNS)])


@cache
def _flops(dtype: DType, isa: str, threads: int) -> float:
    """Dense 3x3 convolutions without padding, whose operands stay in L2 and whose tiles are full."""
    rates = []
    for channels, rows, columns in ((64, 12 * threads, 48), (128, 8 * threads, 24)):
        shape = 1, channels, rows + 2, columns + 2
        x = Array.empty(HOST, dtype, shape, dense_strides(shape, (0, 2, 3, 1))).fill(1)
        weight = Tensor._of(Array.empty(HOST, dtype, (channels, channels, 3, 3)).fill(1))
        time = _fastest(partial(conv2d, weight=weight), x)
        rates.append(2 * 9 * channels**2 * rows * columns / time)
    return max(rates)


@cache
def _bandwidth(size: int, isa: str, threads: int) -> float:
    x = Array.empty(HOST, float32, (size // 8,)).fill(1)
    return size / _fastest(lambda x: x._of(x._array.copy()), x)


def flops(dtype: DType) -> float:
    """Floating-point operations in a nanosecond."""
    return _flops(dtype, get_isa(), get_num_threads())


def bandwidth(size: int) -> float:
    """The bytes that a copy reads and writes in a nanosecond, when it moves about `size` in all."""
    return _bandwidth(min(max(1 << size.bit_length() - 1, _SMALLEST_COPY), _LARGEST_COPY), get_isa(), get_num_threads())
