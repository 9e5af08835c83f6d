"""Ctrl-C leaves PyTorch's modes as they were, inside a routed scope and outside it."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convdrop as cd
import convdrop.torch as bridge
from convdrop.torch import _compat
from interrupts import at_every_point
from torch_cases import is_routed

X = torch.ones(2, 2)
LAYER = bridge.convert(nn.Softsign())


def in_a_block(function, **options):
    def run():
        with bridge.enabled(**options):
            function()

    return run


PROGRAMS = {
    "block": (in_a_block(lambda: F.softsign(X)), 1),
    "strict block": (in_a_block(lambda: X.reshape(4), strict=True, sample_offset=3), 1),
    "decorator": (bridge.enabled(strict=True)(lambda: F.relu(X)), 3),
    "converted model": (lambda: LAYER(X), 3),
    "gradient": (in_a_block(lambda: torch.ones(2, requires_grad=True).exp()), 7),
}


def state():
    modes = _compat.function_modes()
    settings = [mode.settings for mode in modes]
    return modes, settings, _compat.dispatch_modes(), _compat.dispatch_flags(), cd.is_grad_enabled(), is_routed()


@pytest.mark.parametrize("outer", [nullcontext, bridge.enabled])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_modes_are_restored(name, outer, request):
    request.addfinalizer(gc.enable)
    gc.disable()  # The finalisers of other tests' garbage would swallow an interrupt.
    program, step = PROGRAMS[name]
    with outer():
        before = state()

        def check():
            assert state() == before

        assert at_every_point(program, check, step) > 10


def test_threads_share_one_block():
    block, barrier = bridge.enabled(), Barrier(2, timeout=60)

    def work(first):
        if not first:
            barrier.wait()
        with block:
            if first:
                barrier.wait()
            barrier.wait()
            if not first:
                barrier.wait()
            inside = is_routed()
        if first:
            barrier.wait()
        return inside, is_routed()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [True, False])) == [(True, False)] * 2


def test_strict_blocks_that_overlap_on_two_threads_leave_the_compiler_on():
    before, block = state(), bridge.enabled(strict=True)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for pool in (first, second):
            pool.submit(block.__enter__).result()
        first.submit(block.__exit__, None, None, None).result()
        assert all(_compat.dispatch_flags().values())
        second.submit(block.__exit__, None, None, None).result()
    assert state() == before


def test_coverage_of_a_composite_operation_leaves_the_compiler_on():
    before = state()
    bridge.coverage(torch.inference_mode()(lambda x: x.reshape(4)), X)
    assert state() == before


def test_a_composite_operation_leaves_the_compiler_off_for_the_rest_of_a_capture():
    @torch.inference_mode()
    def function(x):
        flat = x.reshape(4)
        return flat * (2 if all(_compat.dispatch_flags().values()) else 3)

    before = state()
    assert torch.equal(bridge.freeze(function)(X), X.reshape(4) * 2)
    assert state() == before
