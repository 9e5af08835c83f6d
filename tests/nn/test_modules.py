"""Modules and layers. Each program is written once, for whichever of convdrop and PyTorch is passed as `m`."""

import copy
import inspect
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch

import convdrop as cd
from convdrop import nn

# The layer's name, its input's shape, and its arguments.
LAYERS = [
    *[
        (f"Conv{rank}d", (2, 4, *[7] * rank), (4, 6, 3, 2, 2, 1, 2, True, mode))
        for rank in (1, 2, 3)
        for mode in ("zeros", "reflect", "replicate", "circular")
    ],
    ("Conv2d", (4, 7, 8), (4, 2, (2, 3), 1, "same", (1, 2), 1, False, "reflect")),
    *[(f"ConvTranspose{rank}d", (2, 4, *[4] * rank), (4, 6, 3, 2, 1, 1, 2, True, 2)) for rank in (1, 2, 3)],
    *[(f"BatchNorm{rank}d", (3, 4, *[3] * rank), (4, 1e-3, 0.4)) for rank in (1, 2, 3)],
    ("BatchNorm1d", (5, 4), (4, 1e-5, None, False)),
    ("BatchNorm1d", (5, 4), (4, 1e-5, 0.1, True, False)),
    *[(f"MaxPool{rank}d", (2, 3, *[8] * rank), (3, 2, 1, 2, False, True)) for rank in (1, 2, 3)],
    *[(f"AvgPool{rank}d", (2, 3, *[8] * rank), (3, 2, 1, True, False)) for rank in (1, 2, 3)],
    *[(f"AdaptiveAvgPool{rank}d", (2, 3, *[5] * rank), (3,)) for rank in (1, 2, 3)],
    *[
        (f"{kind}Pad{rank}d", (2, 3, *[5] * rank), (2, 0.5)[: 1 + (kind == "Constant")])
        for rank in (1, 2, 3)
        for kind in ("Zero", "Constant", "Reflection", "Replication", "Circular")
    ],
    *[
        (f"Dropout{suffix}", (2, 3, 4, 5, 2)[:rank], (0.0,))
        for suffix, rank in (("", 2), ("1d", 3), ("2d", 4), ("3d", 5))
    ],
    *[(name, (2, 4, 5), ()) for name in ("ReLU", "GELU", "Sigmoid", "Tanh", "Flatten", "Identity", "PReLU")],
    *[(name, (2, 4, 5), (2,)) for name in ("LeakyReLU", "ELU", "Softplus", "Softmax", "LogSoftmax")],
    ("PReLU", (2, 4, 5), (4, 0.1)),
    ("GroupNorm", (2, 4, 5), (2, 4)),
    ("Linear", (2, 4, 5), (5, 3)),
]
NEED_THEIR_DIM = {"Softmax", "LogSoftmax", "softmax", "log_softmax"}  # PyTorch would guess it
LOSSES = {"MSELoss": "floats", "BCEWithLogitsLoss": "floats", "CrossEntropyLoss": "labels", "NLLLoss": "labels"}


def assert_close(ours, theirs):
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        np.testing.assert_allclose(
            ours[key].numpy(force=True), value.detach().numpy(), 1e-10, 1e-12, err_msg=key, strict=True
        )


def twins(build, device="cpu"):
    torch.manual_seed(0)
    ours, theirs = build(cd).double().to(device), build(torch).double()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def exercised(m, model, shape, device="cpu"):
    """Two training steps and one in evaluation: outputs, gradients and state."""
    results = {}
    for step in range(3):
        x = m.from_numpy(np.random.default_rng(step).standard_normal(shape)).to(device).requires_grad_()
        results[f"output {step}"] = model.train(step < 2)(x * 1)
        results[f"output {step}"].tanh().sum().backward()
        results[f"slope {step}"] = x.grad
    return results | {f"{name}.grad": each.grad for name, each in model.named_parameters()} | model.state_dict()


@pytest.mark.parametrize(("name", "shape", "arguments"), LAYERS, ids=[name for name, _, _ in LAYERS])
def test_layer_is_pytorchs(name, shape, arguments, device):
    ours, theirs = twins(lambda m: getattr(m.nn, name)(*arguments), device)
    assert_close(exercised(cd, ours, shape, device), exercised(torch, theirs, shape))
    assert repr(ours).startswith(f"{name}(")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", LOSSES)
def test_loss_is_pytorchs(name, reduction):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((4, 3)), rng.random((4, 3)) if LOSSES[name] == "floats" else np.array([2, 0, -100, 1])
    weights = [] if name == "MSELoss" else [rng.random(3)]
    found = [
        {name: getattr(m.nn, name)(*map(m.from_numpy, weights), reduction=reduction)(m.from_numpy(x), m.from_numpy(y))}
        for m in (cd, torch)
    ]
    assert_close(*found)


def test_every_layer_is_compared():
    layers = {name for name in nn.__all__ if name[0].isupper()} - {"Module", "ModuleList", "Parameter", "Sequential"}
    assert layers == {name for name, _, _ in LAYERS} | set(LOSSES)


@pytest.mark.parametrize(
    "owner",
    ["nn", "nn.functional", "nn.init", "optim", "optim.lr_scheduler", "nn.utils", "nn.utils.parametrizations", "func"],
)
def test_positional_arguments_and_defaults_are_pytorchs(owner):
    ours, theirs = (eval(f"m.{owner}", {"m": m}) for m in (cd, torch))
    compared = 0
    for name in ours.__all__:
        try:
            own, peer = (inspect.signature(getattr(each, name)).parameters for each in (ours, theirs))
        except (TypeError, ValueError):
            continue
        if any(each.kind is each.VAR_POSITIONAL for each in peer.values()) or name in NEED_THEIR_DIM:
            continue
        for mine, other in zip(own.values(), peer.values(), strict=False):
            if mine.kind is mine.POSITIONAL_OR_KEYWORD:
                assert (mine.name, mine.default) == (other.name, other.default), name
                compared += 1
    assert compared


def tree(m):
    class Net(m.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = m.nn.Parameter(m.ones(3))
            self.register_buffer("shift", m.zeros(3))
            self.register_buffer("scratch", m.zeros(3), persistent=False)
            self.register_parameter("absent", None)
            shared = m.nn.Linear(3, 3)
            self.body = m.nn.Sequential(OrderedDict(first=shared, norm=m.nn.BatchNorm1d(3), again=shared))
            self.heads = m.nn.ModuleList([m.nn.Linear(3, 3, bias=False)])
            # With a dim, PyTorch's second derivative takes the norms for constants.
            self.heads += [m.nn.utils.parametrizations.weight_norm(m.nn.Linear(3, 2), dim=None)]
            self.heads.insert(1, m.nn.Tanh())
            self.heads[0].weight = shared.weight

        def forward(self, x):
            x = self.body[:2](self.body(x * self.scale + self.shift))
            for head in self.heads:
                x = head(x)
            return x

    return Net()


def test_a_tree_has_pytorchs_names_in_its_order():
    ours, theirs = twins(tree)
    for listing in ("named_parameters", "named_buffers", "named_children"):
        assert [name for name, _ in getattr(ours, listing)()] == [name for name, _ in getattr(theirs, listing)()]
    assert_close(exercised(cd, ours, (5, 3)), exercised(torch, theirs, (5, 3)))
    visited = []
    ours.body.apply(lambda module: visited.append(type(module).__name__))
    assert visited == ["Linear", "BatchNorm1d", "Sequential"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_parameters_and_keeps_their_ties(duplicate):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    model[1].weight = model[0].weight
    twin, expected = duplicate(model), model(cd.ones(2)).tolist()
    model.apply(lambda module: [nn.init.zeros_(each) for each in module.parameters()])
    assert twin(cd.ones(2)).tolist() == expected
    assert twin[0].weight is twin[1].weight
    assert type(twin[0].weight) is nn.Parameter
    assert type(twin[0].weight * 2) is cd.Tensor


def test_conversion_keeps_parameters_their_gradients_and_integer_buffers(device):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    model(cd.randn(2, 2, 3, 3)).sum().backward()
    weight = model[0].weight
    model.to(device, cd.float64, memory_format=cd.channels_last)
    assert model[0].weight is weight
    assert (weight.stride(), weight.grad.dtype, weight.grad.device) == ((8, 1, 4, 2), cd.float64, device)
    assert [each.dtype for each in model.buffers()] == [cd.float64, cd.float64, cd.int64]


@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm_is_pytorchs_and_loads_the_older_keys(dim):
    ours, theirs = twins(lambda m: m.nn.utils.parametrizations.weight_norm(m.nn.Conv1d(2, 3, 2), dim=dim))
    assert_close(exercised(cd, ours, (2, 2, 5)), exercised(torch, theirs, (2, 2, 5)))
    bias, length, direction = theirs.state_dict().values()
    ours.load_state_dict({"bias": bias, "weight_g": length * 2, "weight_v": direction})
    assert_close({"weight": ours.weight}, {"weight": theirs.weight * 2})


def test_weight_norm_has_a_second_derivative():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2).double())
    names, values = zip(*layer.named_parameters(), strict=True)
    x = cd.randn(2, 3, dtype=cd.float64)
    assert cd.autograd.gradgradcheck(
        lambda *each: cd.func.functional_call(layer, dict(zip(names, each, strict=True)), x), values
    )


def test_functional_call_differentiates_through_a_step_and_restores_the_module():
    def meta_gradient(m, model):
        x, fast = m.from_numpy(np.random.default_rng(0).standard_normal((4, 3))), dict(model.named_parameters())
        own = dict(fast)
        slopes = m.autograd.grad(model(x).square().sum(), list(fast.values()), create_graph=True)
        fast = {name: value - 0.1 * slope for (name, value), slope in zip(fast.items(), slopes, strict=True)}
        m.func.functional_call(model, fast, x).square().sum().backward()
        return {name: each.grad for name, each in own.items()}

    ours, theirs = twins(tree)
    assert_close(meta_gradient(cd, ours), meta_gradient(torch, theirs))
    with pytest.raises(ValueError, match="do not broadcast"):
        cd.func.functional_call(ours, {"scale": cd.ones(7)}, (cd.ones(2, 3),))
    assert ours.scale.shape == (3,)


@pytest.mark.parametrize("options", [(0.5,), (1e3,), (0.1, "inf"), (2, 1)])
def test_clipping_is_pytorchs(options):
    results = []
    for m, model in zip((cd, torch), twins(tree), strict=True):
        exercised(m, model, (5, 3))
        total = m.nn.utils.clip_grad_norm_(model.parameters(), *options)
        results.append({"total": total} | {name: each.grad for name, each in model.named_parameters()})
    assert_close(*results)


def test_transposed_convolution_reaches_an_output_size():
    layer = nn.ConvTranspose2d(2, 2, 3, 2, 1)
    assert layer(cd.ones(1, 2, 4, 4), output_size=(1, 2, 8, 7)).shape == (1, 2, 8, 7)
    with pytest.raises(ValueError, match=r"out of reach. Pass \(7, 7\)"):
        layer(cd.ones(1, 2, 4, 4), output_size=(9, 7))


FILLS = [
    lambda m, w: m.nn.init.kaiming_normal_(w, mode="fan_out", nonlinearity="relu"),
    lambda m, w: m.nn.init.kaiming_uniform_(w, 0.7),
    lambda m, w: m.nn.init.xavier_normal_(w, m.nn.init.calculate_gain("tanh")),
    lambda m, w: m.nn.init.xavier_uniform_(w, m.nn.init.calculate_gain("selu")),
    lambda m, w: m.nn.init.trunc_normal_(w, 1, 2, -2, 1.5),
    lambda m, w: m.nn.init.trunc_normal_(w, 0, 1, 1.5, 4),
    lambda m, w: m.nn.init.orthogonal_(w, 2),
    lambda m, w: m.nn.init.normal_(w, 1, 2),
    lambda m, w: w,
    lambda m, w: m.nn.ConvTranspose1d(40, 100, 5).weight,
    lambda m, w: m.nn.Linear(7, 20_000).bias,
]


@pytest.mark.parametrize("fill", FILLS)
def test_initial_values_have_pytorchs_distribution(fill):
    quantiles = []
    for m in (cd, torch):
        m.manual_seed(0)
        quantiles.append(
            np.quantile(fill(m, m.nn.Conv1d(100, 40, 5).weight).detach().numpy(), [0.02, 0.25, 0.5, 0.75, 0.98])
        )
    np.testing.assert_allclose(*quantiles, atol=0.025 * np.ptp(quantiles[1]))


@pytest.mark.parametrize("shape", [(5, 2, 4), (8, 5)])
def test_orthogonal_rows_or_columns(shape):
    w = nn.init.orthogonal_(cd.empty(shape, dtype=cd.float64)).flatten(1)
    assert cd.allclose(w @ w.t() if shape[0] == 5 else w.t() @ w, cd.eye(5).double(), atol=1e-14)


def test_dropout_layer_drops_only_in_training():
    layer, x = nn.Dropout2d(0.5), cd.ones(4, 8, 2, 2)
    cd.manual_seed(3)
    assert cd.equal(layer(x), nn.functional.dropout2d(x, generator=cd.Generator(3)))
    assert layer.eval()(x) is x


def test_data_is_written_and_replaced_as_in_pytorch():
    weight = nn.Parameter(cd.ones(2))
    loss = (weight * weight).sum()
    weight.data *= 3
    loss.backward()
    weight.data = cd.tensor([5.0, 6])
    assert (weight.grad.tolist(), weight.tolist(), weight.requires_grad) == ([6, 6], [5, 6], True)
