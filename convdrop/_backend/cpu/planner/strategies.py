"""The lists of strategies, and the planner's entries."""

from convdrop._backend.cpu.planner.depthwise import Depthwise3x3, DepthwiseNhwc
from convdrop._backend.cpu.planner.depthwise_weight_grad import DepthwiseWeightGrad
from convdrop._backend.cpu.planner.direct import Direct
from convdrop._backend.cpu.planner.gemm import Gemm, GemmWeightGrad
from convdrop._backend.cpu.planner.igemm import forward, weight_grad
from convdrop._backend.cpu.planner.igemm.packed import PackedChannelLanes
from convdrop._backend.cpu.planner.machine import Machine
from convdrop._backend.cpu.planner.plans import Plan, Strategy, cheapest
from convdrop._backend.cpu.planner.problem import describe, describe_products
from convdrop._backend.cpu.planner.rewrites import PhasesAsChannels, SwappedActivations
from convdrop._backend.protocol import ConvPass
from convdrop._core.geometry import Geometry
from convdrop._core.layout import Strides

# The input gradient is a forward pass over transposed axes, so one list serves both.
FORWARD: tuple[type[Strategy], ...] = (
    Gemm,
    Depthwise3x3,
    DepthwiseNhwc,
    Direct,
    PhasesAsChannels,
    PackedChannelLanes,
    *forward.STRATEGIES,
)
WEIGHT_GRAD: tuple[type[Strategy], ...] = (
    GemmWeightGrad,
    SwappedActivations,
    DepthwiseWeightGrad,
    *weight_grad.STRATEGIES,
)
# In a batch of products, the groups need not follow on from their channels, as those of the depthwise kernels must.
PRODUCTS: tuple[type[Strategy], ...] = (Gemm, *forward.STRATEGIES)
CHUNKED_PRODUCTS: tuple[type[Strategy], ...] = (GemmWeightGrad, SwappedActivations, *weight_grad.STRATEGIES)


def plan_convolution(
    primitive: ConvPass,
    geometry: Geometry,
    strides: tuple[Strides, Strides, Strides],
    itemsize: int,
    machine: Machine,
    may_skip: bool = True,
    is_packed: bool = False,
) -> Plan:
    """`strides` are in elements, of the arrays that are shaped like the forward pass's input, weight and output."""
    problem = describe(geometry, primitive == "input_grad", strides, itemsize, machine, may_skip, is_packed)
    strategy = cheapest(WEIGHT_GRAD if primitive == "weight_grad" else FORWARD, problem)
    return Plan(strategy.name, machine.isa, strategy.plan())


def plan_products(
    sizes: tuple[int, int, int, int],
    strides: tuple[Strides, Strides, Strides],
    chunked: bool,
    itemsize: int,
    machine: Machine,
) -> Plan:
    """See `describe_products`."""
    problem = describe_products(sizes, strides, chunked, itemsize, machine)
    strategy = cheapest(CHUNKED_PRODUCTS if chunked else PRODUCTS, problem)
    return Plan(strategy.name, machine.isa, strategy.plan())
