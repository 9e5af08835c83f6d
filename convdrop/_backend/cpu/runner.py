"""From a plan to the native objects that run it."""

from collections.abc import Callable

from convdrop._backend.cpu.planner import KernelCall, Plan
from convdrop._native import runtime

ConvRun = Callable[..., bool]


def make_runnable(plan: Plan) -> ConvRun:
    if plan.isa != runtime.get_isa():
        # Its tiles and scratch are sized for other vectors, so these kernels would write out of bounds.
        raise RuntimeError(
            f"make_runnable: the plan is for {plan.isa}, but {runtime.get_isa()} is in use. "
            "Plan with running_machine() to run on this one."
        )
    runs = [_run_of(call) for call in plan.calls]
    return runs[0] if len(runs) == 1 else lambda *addresses: all(run(*addresses) for run in runs)


def _run_of(call: KernelCall) -> ConvRun:
    """The native method itself, unless the call needs other arguments than the plan's."""
    run, offset, swaps, broadcasts = call.runner(call).run, call.out_offset, call.swaps_operands, call.broadcasts_bias
    if not (offset or swaps or broadcasts):
        return run

    def adapted(out: int, first: int, second: int, *bias: int) -> bool:
        if swaps:
            first, second = second, first
        return run(out + offset, first, second, *(bias[:1] if broadcasts else bias))

    return adapted
