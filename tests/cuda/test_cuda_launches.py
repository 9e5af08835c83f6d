"""How many launches whole models and their parts make, as the stand-in counts them."""

import sys
from pathlib import Path

import pytest

import convdrop as cd
import convdrop.nn.functional as F
from convdrop._backend.cuda.conv import igemm
from convdrop._backend.cuda.conv.micro_kernel import THIN_TILES
from convdrop._backend.cuda.conv.panels import WeightPacking
from convdrop._backend.cuda.conv.problem import OperandStrides
from convdrop._backend.cuda.conv.window import GatherWindow
from convdrop._backend.cuda.plan import Plan
from convdrop._core import geometry, layout
from convdrop._native import cache
from convdrop.nn._functional import activation
from convdrop.nn._functional.normalization import layer_norm

sys.path.append(str(Path(__file__).parents[2] / "tools/gpu_host"))
import launches

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("cuda")]
ACTIVATIONS = "relu relu6 leaky_relu elu selu gelu silu mish hardswish hardsigmoid hardtanh softplus"


def count(call):
    return launches.cost_of(call, 0).launches


def test_a_resnet18_training_step():
    assert 150 < count(launches.training_step(width=32, batch=8)) <= launches.MOST_IN_TRAINING


def test_a_frozen_resnet50():
    assert 54 < count(launches.frozen_call(width=16)) <= launches.MOST_WHEN_FROZEN


def counts_both_ways(function, *operands):
    with launches.skipping_kernels():
        y = function(*operands)
    cotangent = cd.empty_like(y)
    return count(lambda: function(*operands)), count(
        lambda: cd.autograd.grad(y, operands, cotangent, retain_graph=True)
    )


def leaves(*shapes):
    return [cd.ones(shape).to("cuda").requires_grad_() for shape in shapes]


def test_batch_norm():
    running = cd.ones(2, 4, device="cuda")
    assert counts_both_ways(
        lambda x, *affine: F.batch_norm(x, *running, *affine, True), *leaves((2, 4, 3, 3), 4, 4)
    ) == (2, 1)


@pytest.mark.parametrize(
    ("shape", "order", "training", "by_running_moments"),
    [
        ((2, 4, 3, 3), (0, 3, 1, 2), (2, 1), (4, 2)),
        ((32, 64, 112, 112), (0, 1, 2, 3), (2, 1), (4, 2)),
        ((8, 56, 56, 64), (0, 3, 1, 2), (9, 3), (4, 4)),
        ((32, 112, 112, 64), (0, 3, 1, 2), (11, 3), (4, 4)),
    ],
)
def test_batch_norm_by_size_and_layout(shape, order, training, by_running_moments):
    x = cd.empty(shape, device="cuda").permute(order).requires_grad_()
    running, affine = cd.ones(2, x.shape[1], device="cuda"), leaves(x.shape[1], x.shape[1])
    assert counts_both_ways(lambda x, *affine: F.batch_norm(x, *running, *affine, True), x, *affine) == training
    assert counts_both_ways(lambda x, *affine: F.batch_norm(x, *running, *affine), x, *affine) == by_running_moments


@pytest.mark.parametrize(("batch", "backward"), [(1, 1), (3, 2), (4096, 2), (4097, 3), (300_000, 3)])
def test_group_and_layer_norm_sum_over_the_batch_for_weight_and_bias_at_once(batch, backward):
    for function in (lambda x, *affine: F.group_norm(x, 2, *affine), lambda x, *affine: layer_norm(x, (4,), *affine)):
        assert counts_both_ways(function, *leaves((batch, 4), 4, 4)) == (1, backward)
        assert counts_both_ways(function, *leaves((batch, 4))) == (1, 1)


def test_layer_norms_gradients_take_scratch_for_the_terms_of_the_weight_alone(monkeypatch):
    x, weight, bias = leaves((7, 11), 11, 11)
    y, sizes, scratch = layer_norm(x, (11,), weight, bias), [], Plan.scratch
    monkeypatch.setattr(Plan, "scratch", lambda plan, size: sizes.append(size) or scratch(plan, size))
    cache.clear()
    y.backward(cd.ones_like(y))
    assert sizes == [4 * x.numel()]


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_an_activations_gradient(name):
    assert counts_both_ways(getattr(activation, name), *leaves((3, 5)))[1] <= 2


@pytest.mark.parametrize("kind", [cd.optim.SGD, cd.optim.Adam, cd.optim.AdamW])
def test_an_optimizers_step(kind):
    parameters = leaves(*[(3, size) for size in range(1, 63)])
    sum([each.sum() for each in parameters]).backward()
    assert count(kind(parameters, weight_decay=0.1, **{"momentum": 0.9} if kind is cd.optim.SGD else {}).step) == 1


def launch_at_batch_one(channels, size, kernel, tile=None):
    x, w = (1, channels, size, size), (min(channels, 512), channels, kernel, kernel)
    layer = geometry.forward("test", 2, x, w, 1, kernel // 2, 1, 1)
    window = GatherWindow(True, layer, OperandStrides(*map(layout.dense_strides, (x, w, layer.output_shape))))
    return igemm.plan(window, WeightPacking(window), 4, True, 132, tile)


@pytest.mark.parametrize("layer", [(512, 7, 3), (256, 14, 3), (2048, 7, 1), (128, 28, 3)])
def test_a_deep_layer_at_batch_one_fills_132_multiprocessors(layer):
    assert launch_at_batch_one(*layer).blocks >= 0.95 * 132


def test_the_thinnest_tile_would_only_split_the_same_warps_among_more_blocks():
    chosen, thinnest = (launch_at_batch_one(512, 7, 3, tile) for tile in (None, THIN_TILES[4][-1].name))
    assert (chosen.blocks, thinnest.blocks) == (128, 256)
    assert chosen.blocks * chosen.threads == thinnest.blocks * thinnest.threads
