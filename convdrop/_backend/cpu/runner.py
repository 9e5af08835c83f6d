"""From a plan to the step that runs it."""

from collections.abc import Callable

from convdrop._backend.cpu.finish import arrays_of, plan_finish
from convdrop._backend.cpu.planner import Plan
from convdrop._backend.protocol import Chain, Operand
from convdrop._native import runtime
from convdrop._native.chain_step import ChainStep
from convdrop._native.conv_step import ConvStep
from convdrop._native.finish import Finisher
from convdrop._native.program import Program
from convdrop._native.step import Step


def make_step(
    plan: Plan, out: Operand, bias_stride: int | None, finish: Chain, fallback: Callable[[Chain], Step] | None
) -> Step:
    """The step's operands are `out`, the two factors, the bias unless its stride is None, and the arrays of `finish`.

    `fallback(finish)` gives the same step from a plan that skips no padding. A packed plan needs none.
    """
    if plan.isa != runtime.get_isa():
        # Its tiles and scratch are sized for other vectors, so these kernels would write out of bounds.
        raise RuntimeError(
            f"make_step: the plan is for {plan.isa}, but {runtime.get_isa()} is in use. "
            "Plan with running_machine() to run on this one."
        )
    problem, arrays, finisher = plan.calls[0].problem, len(arrays_of(finish)), None
    if finish:
        # A call that broadcasts its bias has other axes than the output's.
        finishing = None if plan.calls[0].broadcasts_bias else plan_finish(finish, out, problem.axes)
        if finishing is None:
            own = 3 + (bias_stride is not None)
            first = make_step(plan, out, bias_stride, (), fallback), [(slot, 0) for slot in range(own)]
            return Program([first, (ChainStep(out, finish), [(slot, 0) for slot in (0, *range(own, own + arrays))])])
        finisher = Finisher(finishing, problem.out_channels, out.dtype)
    retry = None if fallback is None else lambda: fallback(finish)
    return ConvStep(plan.calls, bias_stride, problem.is_packed, finisher, arrays, retry)
