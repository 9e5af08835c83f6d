"""torch.compile(model, backend="convdrop") has the converted model's bits, frozen wherever that is possible."""

import copy
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convdrop.torch as bridge
from convdrop._freeze.prepared import Prepared
from convdrop.torch import _compat
from convdrop.torch._freeze import compiled
from frozen_cases import assert_same, eager, network, noise


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The programs that have run."""
    torch.compiler.reset()
    found, run = set(), Prepared.run
    monkeypatch.setattr(Prepared, "run", lambda self, *arguments: found.add(self) or run(self, *arguments))
    return found


def image(seed=0, size=8):
    return noise(torch, 2, 3, size, size, seed=seed)


def test_the_entry_point_leads_to_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["convdrop"]
    assert EntryPoint("convdrop", target, "torch_dynamo_backends").load() is compiled.backend


@torch.no_grad()
def test_inference_is_one_program_for_each_shape(programs):
    model = network(torch)
    fast = torch.compile(model, backend="convdrop", fullgraph=True)
    for seed, size in enumerate((8, 8, 10, 12, 10)):
        assert_same(fast(image(seed, size)), eager(torch, model, image(seed, size)))
    assert len(programs) == 3


CHANGES = {
    "a number": lambda model: setattr(model[1], "eps", model[1].eps * 1000),
    "in place": lambda model: model[0].weight.mul_(2),
    "through data": lambda model: model[4].weight.data.add_(1),
    "through NumPy": lambda model: model[9].weight.detach().numpy().fill(0.5),
    "a buffer": lambda model: model[1].running_var.add_(1),
    "new data": lambda model: setattr(model[0].weight, "data", model[0].weight * 3),
    "a new parameter": lambda model: setattr(model[4], "weight", nn.Parameter(-model[4].weight)),
}


@torch.no_grad()
def test_weights_that_change_between_calls_are_seen():
    model = network(torch)
    fast = torch.compile(model, backend="convdrop")
    for name, change in CHANGES.items():
        before = fast(image())
        change(model)
        assert not torch.equal(fast(image()), before), name
        assert_same(fast(image()), eager(torch, model, image()))


def test_a_call_that_needs_gradients_is_not_frozen(programs):
    model = network(torch).train()
    twin, outcomes = bridge.convert(copy.deepcopy(model)), []
    for call, module in ((torch.compile(model, backend="convdrop"), model), (twin, twin)):
        torch.manual_seed(0)
        for seed in (1, 2):
            result = call(image(seed))
            result.backward(torch.ones_like(result))
        outcomes.append((result, [each.grad for each in module.parameters()], list(module.buffers())))
    assert_same(*outcomes)
    assert not programs


@torch.no_grad()
def test_training_mode_without_gradients_draws_masks_and_updates_statistics():
    for dropout in (0.0, 0.5):
        model = network(torch).train()
        model[6].p, outcomes = dropout, []
        twin = bridge.convert(copy.deepcopy(model))
        for call, module in ((torch.compile(model, backend="convdrop"), model), (twin, twin)):
            torch.manual_seed(0)
            outcomes.append(([call(image(seed)) for seed in (1, 1, 2)], list(module.buffers()), torch.rand(1)))
        assert_same(*outcomes)


@torch.no_grad()
def test_a_branch_on_a_value_splits_the_graph(programs):
    model = network(torch)

    def function(x):
        y = model[0](x)
        return F.gelu(y) if x.mean() > 0 else F.softplus(y) * y.max().item()

    fast = torch.compile(function, backend="convdrop")
    for x in (image() + 1, image() - 1, image(1) + 1, image(1) - 1, image(2) - 1):
        assert_same(fast(x), eager(torch, function, x))
    assert len(programs) >= 3


class Looping(nn.Module):
    """Dynamo cannot split a loop, so it leaves all of `forward` to Python."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(3, 3, 3, padding=1) for _ in range(2)])

    def forward(self, x):
        for layer in self.layers:
            x = F.gelu(layer(x))
            if x.sum() > 0:
                x = x.softmax(-1)
        return x


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, bridge.enabled])
def test_code_between_the_graphs_is_routed(mode):
    model = Looping()
    fast = torch.compile(model, backend="convdrop")
    for seed in (1, 2):
        with mode():
            found = fast(image(seed))
        assert_same(found, eager(torch, model, image(seed)))
        assert not _compat.function_modes()


@torch.no_grad()
def test_another_backend_is_not_routed():
    model = Looping()
    assert_same(torch.compile(model, backend="eager")(image()), model(image()))


@torch.no_grad()
def test_a_shape_that_depends_on_values_is_not_baked_in():
    def function(x):
        return x[x > 0].exp().sum()

    fast = torch.compile(function, backend="convdrop")
    for seed in (1, 2):
        assert_same(fast(image(seed)), eager(torch, function, image(seed)))


@torch.no_grad()
def test_cond_and_checkpoint_are_routed():
    def function(x):
        y = torch.utils.checkpoint.checkpoint(F.gelu, x, use_reentrant=False)
        return torch.cond(x.sum() > 0, F.softplus, F.mish, (y,))

    fast = torch.compile(function, backend="convdrop")
    for x, last in ((image() + 1, F.softplus), (image() - 1, F.mish)):
        assert_same(fast(x), eager(torch, last, eager(torch, F.gelu, x)))


@torch.no_grad()
def test_a_mistake_is_an_error_and_the_model_stays_usable():
    model = network(torch)
    fast = torch.compile(model, backend="convdrop")
    fast(image())
    with pytest.raises(Exception, match="channel"):
        fast(image()[:, :2])
    assert_same(fast(image(1)), eager(torch, model, image(1)))


@torch.no_grad()
def test_strict_is_the_one_option():
    with pytest.raises(bridge.UncoveredError, match=r"aten\.digamma"):
        torch.compile(lambda x: x.digamma(), backend="convdrop", options={"strict": True})(image())
    with pytest.raises(Exception, match="has no mode='max-autotune'"):
        torch.compile(lambda x: x.cos(), backend="convdrop", mode="max-autotune")(image())


def test_a_frozen_model_may_be_called_from_compiled_code():
    model = network(torch)
    frozen = bridge.freeze(model)
    fast = torch.compile(lambda x: frozen(x) * 2, backend="convdrop")
    for seed in (1, 2):
        assert_same(fast(image(seed)), eager(torch, model, image(seed)) * 2)


def with_gradients(layer, x):
    with torch.enable_grad():
        return layer(x)


@pytest.mark.parametrize("function", [with_gradients, lambda layer, x: layer.weight.detach()])
@torch.no_grad()
def test_a_result_requires_a_gradient_if_the_eager_one_does(function):
    layer, x = nn.Linear(4, 4), noise(torch, 2, 4)
    found, expected = torch.compile(function, backend="convdrop")(layer, x), eager(torch, function, layer, x)
    assert found.requires_grad == expected.requires_grad
    assert_same(found, expected)
