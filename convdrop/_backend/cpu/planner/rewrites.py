"""Strategies that have no kernel of their own: they hand the micro-kernel an equal problem that suits it better."""

from convdrop._backend.cpu.planner.gemm import Gemm
from convdrop._backend.cpu.planner.igemm import forward, weight_grad
from convdrop._backend.cpu.planner.plans import PREFERRED, KernelCall, Strategy, cheapest
from convdrop._backend.cpu.planner.problem import Axis, AxisStrides, ChannelStrides, Problem


class SwappedActivations(Strategy):
    """A 1x1 weight gradient with its activations exchanged. They play the same part in the sum, but not in the kernel.

    The one with more channels should cost less to read: a planar source is not packed at all, and a channels-last
    gradient is packed without a transpose.
    """

    name = "swapped_activations"

    @classmethod
    def fits(cls, problem: Problem) -> bool:
        surplus = problem.out_channels - problem.in_channels
        return (surplus > 0 if problem.planar_output else surplus < 0) and all(axis.pointwise for axis in problem.axes)

    def cost(self) -> float:
        return PREFERRED

    def plan(self) -> tuple[KernelCall, ...]:
        problem, old = self.problem, self.problem.channel_strides
        axes = [Axis.plain(axis.size, axis.strides.output, axis.strides.source) for axis in problem.axes]
        strides = ChannelStrides(
            source_group=old.output_group,
            source_channel=old.output_channel,
            output_group=old.source_group,
            output_channel=old.source_channel,
            weight_group=old.weight_group,
            weight_out_channel=old.weight_in_channel,
            weight_in_channel=old.weight_out_channel,
        )
        swapped = problem.rewritten(axes, problem.groups, problem.out_channels, problem.in_channels, strides)
        (call,) = cheapest(weight_grad.STRATEGIES, swapped).plan()
        return (call._replace(swaps_operands=True),)


class PhasesAsChannels(Strategy):
    """A transposed convolution to one channel: audio, mostly.

    One output channel would use each loaded value once. But all the phases of a step read the same inputs, so they
    can be output channels instead. The outputs before the first whole step are a step of their own with fewer
    channels, and so are those after the last. If the stride does not divide the kernel, the first phases have one
    more tap than the others, and are calls of their own.
    """

    name = "phases_as_channels"

    @classmethod
    def fits(cls, problem: Problem) -> bool:
        width = problem.width
        has_even_taps = width.taps % width.phases == 0
        return (
            problem.groups == problem.out_channels == width.dilation == 1
            and 1 < width.phases <= min(width.size // 2, width.taps)
            and (has_even_taps or width.phases >= problem.tuning.least_uneven_phases)
        )

    def cost(self) -> float:
        return PREFERRED

    def plan(self) -> tuple[KernelCall, ...]:
        width = self.problem.width
        phases = width.phases
        start = -width.padding % phases
        steps, padding = (width.size - start) // phases, (width.padding + start) // phases
        end = start + steps * phases
        head, tail = (padding - 1, 1, phases - start, phases), (padding + steps, 1, 0, width.size - end)
        calls, longer = [], width.taps % phases
        for first_step, count, low, high in (padding, steps, 0, phases), head, tail:
            for first, stop in (low, min(high, longer)), (max(low, longer), high):
                if first < stop:
                    calls.append(self._call(first_step, count, first, stop - first))
        return tuple(calls)

    def _call(self, first_step: int, steps: int, first_phase: int, phases: int) -> KernelCall:
        problem, width = self.problem, self.problem.width
        along = width.strides
        step_strides = AxisStrides(along.source, along.output * width.phases, along.weight * width.phases)
        taps = len(range(first_phase, width.taps, width.phases))
        first_column = first_step * width.phases + first_phase - width.padding
        axis = Axis(steps, width.source_size, taps, 1, 1, first_step, True, step_strides)
        strides = problem.channel_strides._replace(
            output_group=0, output_channel=along.output, weight_group=0, weight_out_channel=along.weight
        )
        part = problem.rewritten([*problem.axes[:-1], axis], 1, problem.in_channels, phases, strides)
        (call,) = cheapest((Gemm, *forward.STRATEGIES), part).plan()
        out, weight = first_column * along.output, first_phase * along.weight
        return call._replace(out_offset=out, weight_offset=weight, broadcasts_bias=True, packing=None)
