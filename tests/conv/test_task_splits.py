"""The main kinds of layer split into enough even tasks for many threads. These are counts from plans, not times."""

import importlib.util
from pathlib import Path

import pytest

import convdrop as cd
import convdrop.nn.functional as F
import plan_cases
from convdrop._backend.cpu import planner
from convdrop._core import geometry
from convdrop._native import runtime

_source = importlib.util.spec_from_file_location("splits", Path(__file__).parents[2] / "tools/bench/suites/splits.py")
splits = importlib.util.module_from_spec(_source)
_source.loader.exec_module(splits)

THREADS = 32
# The input, the weight, the stride and the groups, from the six networks of the benchmarks.
KINDS = {
    "stem": ((4, 3, 224, 224), (64, 3, 7, 7), 2, 1),
    "3x3 on a large plane": ((1, 128, 128, 128), (128, 128, 3, 3), 1, 1),
    "3x3 on a small plane": ((4, 256, 14, 14), (256, 256, 3, 3), 1, 1),
    "1x1 on a large plane": ((4, 64, 56, 56), (256, 64, 1, 1), 1, 1),
    "1x1 on a small plane": ((4, 512, 7, 7), (2048, 512, 1, 1), 1, 1),
    "linear": ((784, 384, 1), (1536, 384, 1), 1, 1),
    "depthwise": ((4, 576, 14, 14), (576, 1, 3, 3), 1, 576),
    "1-D": ((1, 64, 4096), (64, 64, 11), 1, 1),
    "1-D, deep": ((1, 256, 256), (256, 256, 11), 1, 1),
    "3-D": ((1, 32, 48, 48, 48), (16, 32, 3, 3, 3), 1, 1),
    "3-D on a small volume": ((1, 64, 12, 12, 12), (32, 64, 3, 3, 3), 1, 1),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_a_layer_keeps_many_threads_busy(isa, kind):
    x, w, stride, groups = KINDS[kind]
    shape = geometry.forward("plan", len(x) - 2, x, w, stride, w[-1] // 2, 1, groups)
    machine = planner.Machine(isa, *plan_cases.INSTRUCTION_SETS[isa], planner.FAMILIES["generic"], THREADS)
    strides = plan_cases.case(kind, shape, ["default"] * 3).strides
    # The tasks of a depthwise weight gradient are whole vectors of channels, so they may just outnumber the threads.
    least = 0.5 if groups > 1 else 0.7
    for primitive in ("forward", "input_grad", "weight_grad"):
        plan = planner.plan_convolution(primitive, shape, strides, 4, machine)
        split = splits.Split(kind, [loop for call in plan.calls for loop in splits.loops_of(call)])
        assert split.cost / THREADS / split.span >= least, f"{primitive}\n{plan}"


@pytest.mark.skipif(not runtime.HAS_OPENMP, reason="one thread is all that such a build plans for")
def test_the_counts_are_those_of_the_loops_that_run(isa):
    """`splits_of` raises where a plan reads otherwise than its runner starts."""
    x = cd.ones(2, 32, 28, 28, requires_grad=True)
    weights = [cd.ones(*shape, requires_grad=True) for shape in ((32, 32, 3, 3), (32, 1, 3, 3), (32, 32, 1, 1))]

    def step():
        for each in x, x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2):
            for w in weights:
                F.conv2d(each, w, padding=w.shape[-1] // 2, groups=32 // w.shape[1]).sum().backward()

    convolutions = [each for each in splits.splits_of(step, THREADS) if each.name.startswith("conv_")]
    assert len(convolutions) == 18
    assert all(each.tasks > 1 and each.span < each.cost for each in convolutions)
