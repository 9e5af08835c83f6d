"""Plain matrix products equal the reference bit for bit, and a batch of them equals its grouped convolution."""

from unittest import mock

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
from cases import DTYPES, LAYOUTS, assert_primitives_match_reference, assert_same_bits, laid_out, pick, special_operands
from convdrop._backend import HOST, cache
from convdrop._backend.cpu import requests
from convdrop._backend.cpu.planner import running_family
from kernel_cases import SIDES, pointwise_layer, small_gemm_tuning


def test_no_blocking_changes_a_bit(isa, seeds):
    traits = set()
    for seed in seeds(300):
        rng = np.random.default_rng([seed, 1100])
        layer, dtype = pointwise_layer(rng), pick(rng, DTYPES)
        cd.set_num_threads(pick(rng, [1, 2, 7]))
        HOST.tuning = small_gemm_tuning(rng)
        operands = special_operands(layer, rng, dtype) if seed % 5 == 0 else layer.operands(rng, dtype)
        layouts = [pick(rng, ["default", "channels_last", pick(rng, LAYOUTS)]) for _ in operands]
        with requests.watching() as seen:
            assert_primitives_match_reference(layer, *map(laid_out, operands, layouts, [rng] * 3), rng, f"seed {seed}")
        traits.update(*[call.traits for each in seen for call in each.plan.calls if call.kernel == "gemm"])
    expected = {
        "source on the left",
        "source on the right",
        "packs left",
        "packs right",
        "transposes right",
        "prefetches",
    }
    assert traits == (set() if isa == "scalar" else expected)


def derivatives(a, b, weights):
    """Of the first three orders. Each factor is used twice, so the grouping of its terms shows."""
    a, b = (cd.from_numpy(each).requires_grad_() for each in (a, b))
    found = [value := a @ b]
    loss = (value * value * cd.from_numpy(weights)).sum() + (a * a).sum() * b.sum()
    for _ in range(3):
        slopes = cd.autograd.grad(loss, [a, b], create_graph=True)
        found += slopes
        loss = sum((each * each).mean() for each in slopes)
    return [each.detach().numpy() for each in found]


def test_a_batch_has_the_bits_of_its_grouped_convolution(isa, seeds):
    for seed in seeds(30):
        rng = np.random.default_rng([seed, 1200])
        batch, rows = pick(rng, [1, 2, 5, 16]), pick(rng, [*SIDES, 520, 1100])
        depth, columns, dtype = pick(rng, SIDES), pick(rng, [*SIDES[:10], 600 if rows < 100 else 9]), pick(rng, DTYPES)
        shapes = (batch, rows, depth), (batch, depth, columns), (batch, rows, columns)
        operands = [
            laid_out((rng.standard_normal(shape) / 8).astype(dtype), pick(rng, LAYOUTS), rng) for shape in shapes
        ]
        HOST.tuning = pick(rng, [running_family(), small_gemm_tuning(rng)])
        with mock.patch.object(HOST, "batched_product", return_value=False) as declined:
            expected = derivatives(*operands)
        assert declined.called
        for order, pair in enumerate(zip(derivatives(*operands), expected, strict=True)):
            assert_same_bits(*pair, f"seed {seed}, result {order}")


def test_a_batch_is_multiplied_where_it_lies():
    a, b = cd.ones(6, 20, 8, requires_grad=True), cd.ones(6, 8, 30, requires_grad=True)
    # A recorded product saves copies of its operands, which may then change.
    recorded = a @ b
    cotangent = cd.ones(*recorded.shape)
    with mock.patch.object(HOST, "elementwise", side_effect=AssertionError("a copy")):
        product, (by_a, by_b) = a.detach() @ b.detach(), cd.autograd.grad(recorded, (a, b), cotangent)
    assert product.is_contiguous()
    assert [set(each.numpy().flat) for each in (product, by_a, by_b)] == [{8}, {30}, {20}]


@pytest.mark.parametrize("planar", [False, True])
def test_a_chain_finishes_each_block(isa, planar):
    rng = np.random.default_rng(0)
    HOST.tuning = small_gemm_tuning(rng)._replace(gemm_right_bytes=64, gemm_scatter_cycles=100)
    cd.set_num_threads(2)
    x, w = cd.randn(3, 24, 50), cd.randn(2 * 21, 12, 1)
    x = x if planar else x.transpose(1, 2).contiguous().transpose(1, 2)
    bias, scale = cd.randn(42), cd.randn(3, 42, 50)

    def layer(x, w, scale):
        return F.relu(F.conv1d(x, w, bias, groups=2)) * scale

    assert_same_bits(cd.freeze(layer)(x, w, scale).numpy(), layer(x, w, scale).numpy(), "frozen")


@pytest.mark.parametrize(("batch", "side"), [(3, 9), (1, 9), (3, 1)])
def test_the_bridge_groups_a_batchs_higher_derivatives_as_those_of_its_convolution(batch, side):
    torch, bridge = pytest.importorskip("torch"), pytest.importorskip("convdrop.torch")

    def derivatives():
        rng = np.random.default_rng(0)
        a, b, c, k = (torch.from_numpy(rng.standard_normal((batch, side, side))).requires_grad_() for _ in range(4))
        found = []
        with bridge.enabled():
            z = a * 1
            loss = (z * z * k).sum() + (torch.bmm(z, b) * c).sum() + (z * k).sum()
            for _ in range(3):
                slopes = torch.autograd.grad(loss, [a, b, c], create_graph=True)
                found += slopes
                loss = loss + sum((each * each * k).sum() for each in slopes)
        return torch.stack(found).detach().numpy()

    with mock.patch.object(type(HOST), "batched_product", return_value=False) as declined:
        cache.clear()
        expected = derivatives()
    assert declined.called
    cache.clear()
    assert_same_bits(derivatives(), expected, "bmm")
