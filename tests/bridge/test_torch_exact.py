"""What `coverage` passes is exact: shown by running it, and not assumed."""

import json
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import convdrop.torch as bridge
import exact_operations
from cases import python
from convdrop.torch import _audit, _exact
from exact_operations import LAYOUTS, digests
from torch_cases import assert_identical, normal

# These only concern a GPU's streams and pinned memory.
NEED_A_GPU = {"record_stream", "is_pinned", "_pin_memory"}


def differing(found, expected):
    return [name for name in expected if found[name] != expected[name]]


@pytest.fixture(scope="module")
def expected():
    return digests("row-major")


def test_the_calls_pass_and_reach_every_operation_that_is_taken_for_exact(monkeypatch):
    reached, objection = set(), _audit.objection

    def watched(operation, *call):
        reached.add(operation.overloadpacket.__name__.removesuffix("_"))
        return objection(operation, *call)

    monkeypatch.setattr(_audit, "objection", watched)
    digests("channels-last", partial(bridge.enabled, strict=True))
    listed = (
        _exact._MOVES | _exact._CREATES | _exact._POINTWISE | _exact._DECIDES | _exact._SPREADS | _exact._CPU_STREAM
    )
    assert listed - reached - NEED_A_GPU == set()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_they_keep_their_bits_in_any_layout_and_on_any_threads(layout, count, expected):
    torch.set_num_threads(count)
    assert differing(digests(layout), expected) == []


def test_they_keep_their_bits_on_pytorchs_plainest_kernels(expected):
    result = python(exact_operations.__file__, ATEN_CPU_CAPABILITY="default")
    assert result.returncode == 0, result.stderr
    capability, by_layout = json.loads(result.stdout)
    assert capability in ("DEFAULT", "NO AVX")  # The second is PyTorch 2.8's name for it.
    assert [differing(each, expected) for each in by_layout] == [[]] * len(LAYOUTS)


def test_the_comparison_finds_what_moves_in_plain_pytorch():
    moved = differing(digests("channels-last", nullcontext), digests("row-major", nullcontext))
    assert any(name.startswith("random") for name in moved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gradient", [False, True])
def test_nearest_interpolation_takes_the_elements_that_pytorch_takes_from_a_row_major_input(gradient, dtype):
    for shape in [(8, 200), (8, 9), (5,), (333,), (3, 4, 7), (50, 71)]:
        x = normal(1, 4, *shape, dtype=dtype).requires_grad_(gradient)
        sizes = [{"size": [size * 7 // step + 1 for size in shape]} for step in (2, 3, 5, 9)]
        for options in sizes + [{"scale_factor": each} for each in (0.35, 0.7, 1.01, 1.1, 1.3, 1.7, 2.05, 2.9)]:
            assert_identical(bridge.enabled(strict=True)(F.interpolate)(x, **options), F.interpolate(x, **options))


def test_random_integers_are_those_of_a_row_major_tensor_in_the_layout_asked_for():
    x = normal(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    torch.manual_seed(0)
    found = bridge.enabled(strict=True)(torch.randint_like)(x, 2)
    torch.manual_seed(0)
    assert_identical(found, torch.randint_like(x.contiguous(), 2))
    assert found.stride() == x.stride()
