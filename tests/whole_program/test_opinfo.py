"""PyTorch's own samples, routed. `--rounds 100` takes all of them, where one round takes up to 12 of an operator."""

import pytest
import torch

import convdrop as cd
import convdrop.torch as bridge
from convdrop._native import runtime
from left_to_pytorch import LEFT
from opinfos import OPERATORS, UNREPEATABLE, reversed_in_memory, run, samples, uncovered
from torch_cases import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")


def test_at_least_92_percent_are_covered():
    assert len(LEFT.keys() & OPERATORS.keys()) <= 0.08 * len(OPERATORS)


@pytest.mark.parametrize("name", OPERATORS)
def test_values_and_gradients_are_right_and_repeat(name, seeds):
    operator, left = OPERATORS[name], set()
    for sample in samples(operator, len(seeds(40 if name in LEFT else 12))):
        runtime.set_isa(runtime.available_isas()[0])
        cd.set_num_threads(1)
        with bridge.enabled():
            found = run(operator, sample)
        if not (any(word in name for word in UNREPEATABLE) or sample.kwargs.get("dropout_p")):
            expected = run(operator, sample)
            sizes = [
                each.detach().nan_to_num(0, 0, 0).abs().max()
                for each in expected
                if each.numel() and each.is_floating_point()
            ]
            # Of one element, a normalisation's gradient is 0 here. PyTorch's is its rounding error times 1 / sqrt(eps).
            tolerance = (1e-4 if "norm" in name else 2e-5) * float(max([1, *sizes]))
            torch.testing.assert_close(found, expected, rtol=2e-4, atol=tolerance, equal_nan=True)
        if here := uncovered(operator, sample):
            left |= here
        elif found and not any(word in name for word in ("empty", "resize_", "strided", "view")):
            runtime.set_isa("scalar")
            cd.set_num_threads(3)
            with bridge.enabled():
                assert_identical(run(operator, sample, reversed_in_memory), found)
    assert bool(left) == (name in LEFT), left
