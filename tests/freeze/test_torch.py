"""What convdrop.torch.freeze does with the parts of a model that stay in PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convdrop.torch as bridge
from frozen_cases import assert_same, check, eager, network, noise, step_names


def image(seed=0):
    return noise(torch, 2, 8, 5, 6, seed=seed)


def one_image(seed):
    return (image(seed),)


def assigned(x):
    y = torch.zeros(2, 8, 7, 6)
    y[:, :, 1:6] = x
    y[0, ::2].mul_(3).clamp_(-1, 2)
    return y


NATIVE = {
    "arithmetic": lambda x: (2 - x) * x[:1] + 3 - x.abs() * x.sign() + (-x).floor() * x.ceil().round(),
    "integers": lambda x: ((x > 0).long() * 5 - 2, (x <= 0.5) & ~(x != x) | (x == 1) ^ x.isnan(), (x > 0).byte() - 1),
    "mixed dtypes": lambda x: x.double() * x + (x > 0),
    "clamps": lambda x: (x.clamp(-1, 1), x.clamp(min=0), x.clamp_max(0.5), x.clamp(1, -1)),
    "choices": lambda x: (torch.where(x > 0, x, -1.5), x.masked_fill(x[0] < 0, float("-inf"))),
    "joins": lambda x: (torch.cat([x, x[:, :0], x[:, 2:].exp()], -3), torch.stack([x, x + 1], -1)),
    "zero padding": lambda x: (F.pad(x, [1, 2, -1, 3]), F.pad(x, [1, 0], value=2.5)),
    "other padding": lambda x: [F.pad(x, [2, 1, 0, 3], mode) for mode in ("reflect", "replicate", "circular")],
    "reordering": lambda x: (x.flip(1, -1), x.roll((2, -7), (1, 3)), x.repeat(2, 1, 1, 3, 1), x.mT.contiguous()),
    "shuffles": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[:, :, :4], 2), F.channel_shuffle(x, 4)),
    "upsampling": lambda x: F.interpolate(x, scale_factor=(2, 3)),
    "assignment": assigned,
}


@pytest.mark.parametrize("name", NATIVE)
def test_an_exact_operation_becomes_native_steps(name):
    assert not [each for each in step_names(check(torch, NATIVE[name], one_image)) if each.startswith("aten.")]


def written_to_out(x):
    out = torch.empty(0)
    torch.cumsum(x, 1, out=out)
    return torch.sin(out, out=out).cos_()


IN_PYTORCH = {
    "sort": lambda x: x.exp().sort(1)[::-1],
    "topk": lambda x: x.topk(2),
    "index": lambda x: x[:, x[0, :, 0, 0].argsort()].relu(),
    "embedding": lambda x: F.embedding((x > 0).long(), torch.eye(2)).exp(),
    "scatter": lambda x: torch.zeros_like(x).scatter_(1, x.argmax(1, keepdim=True), 1.0),
    "special": lambda x: x.exp().digamma().tanh(),
    "complex": lambda x: torch.fft.irfft2(torch.fft.rfft2(x).conj() * 2).exp(),
    "half": lambda x: (x.half() * 2, x.int() + 1),
    "out": written_to_out,
    "product": lambda x: torch.inner(x, x.sin()),
}
ROUTED = {
    "bilinear": lambda x: F.interpolate(x.exp(), scale_factor=1.5, mode="bilinear").tanh(),
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcd", x, x.sin()),
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False),
    "scans": lambda x: (x.cumsum(1), x.asinh().prod(2)),
}


@pytest.mark.parametrize("name", ROUTED)
@torch.no_grad()
def test_a_composed_operation_leaves_nothing_to_pytorch(name):
    assert [each for each in step_names(check(torch, ROUTED[name], one_image)) if each.startswith("aten.")] == []


@pytest.mark.parametrize("name", IN_PYTORCH)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_operation_that_convdrop_lacks_runs_in_pytorch_on_each_call(name, mode):
    with mode():
        assert [each for each in step_names(check(torch, IN_PYTORCH[name], one_image)) if each.startswith("aten.")]


class Digamma(nn.Module):
    def forward(self, x):
        return x.digamma()


def test_explain_lists_what_may_change_bits_and_strict_refuses_it(capsys):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), Digamma()).eval()
    bridge.freeze(model).explain(image())
    assert "may change bits:\n  aten.digamma" in capsys.readouterr().out
    with pytest.raises(bridge.UncoveredError, match=r"aten.digamma.*Digamma"):
        bridge.freeze(model, strict=True)(image())
    bridge.freeze(model[0], strict=True)(image())


REFUSED = {
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "one_hot": lambda x: F.one_hot(x.argmax(1)),
    "tensor": lambda x: torch.tensor([x.sum(), x.max()]),
    "arange": lambda x: torch.arange(x.argmax()),
    "data_ptr": lambda x: x + x.data_ptr() % 2,
    "allclose": lambda x: x * torch.allclose(x, x.abs()),
    "to_sparse": lambda x: x.to_sparse().to_dense(),
    "grad": lambda x: torch.enable_grad()(lambda: torch.autograd.grad((y := x.requires_grad_()).sum(), y))(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_depends_on_values_is_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=rf'{name}.*test_torch.py:\d+.*backend="convdrop"'):
        bridge.freeze(REFUSED[name])(image())


def test_a_number_that_is_drawn_and_ignored_is_no_obstacle():
    """Layer drop draws one in each layer, and looks at it only in training."""
    check(torch, lambda x: (torch.rand([]), x + 1)[1], one_image)


def test_state_outside_the_model_is_refused_beside_an_inexact_operation():
    calls = []
    with pytest.raises(NotImplementedError, match="a second call's results are not the program's"):
        bridge.freeze(lambda x: calls.append(1) or x.sin() * len(calls))(image())


def test_a_model_may_take_only_some_values():
    def function(x):
        torch._assert_async((x == x.round()).all(), "whole numbers only")
        return x * 2

    frozen = check(torch, function, lambda seed: (torch.eye(2) * seed,))
    with pytest.raises(RuntimeError, match="whole numbers only"):
        frozen(torch.eye(2) / 2)


def test_a_tensor_may_stand_for_a_number_that_changes():
    def function(x, bound):
        return x.clamp(max=bound), x * bound, x ** bound.abs(), x.masked_fill(x > 0, bound), x.clone().fill_(bound)

    check(torch, function, lambda seed: (image().abs(), noise(torch, 1, seed=seed)[0]))


LAYERS = {
    "transformer": lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    "lstm": lambda: nn.LSTM(6, 4, batch_first=True),
    "gru": lambda: nn.GRU(6, 4, batch_first=True, bidirectional=True),
    "norms": lambda: nn.Sequential(nn.GroupNorm(1, 5), nn.InstanceNorm1d(5), nn.LayerNorm(6), nn.RMSNorm(6)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 8, 3)),
    "weight norm's hook": lambda: nn.utils.weight_norm(nn.ConvTranspose1d(5, 8, 3)),
    "spectral norm's hook": lambda: nn.utils.spectral_norm(nn.Linear(6, 4)),
    "converted": lambda: bridge.convert(nn.Linear(6, 4)),
    "graph module": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(6, 4), nn.SiLU())),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("name", LAYERS)
def test_pytorchs_layers(name):
    check(torch, LAYERS[name]().eval(), lambda seed: (noise(torch, 2, 5, 6, seed=seed),))


class Masked(nn.Conv2d):
    def __init__(self, in_place):
        super().__init__(8, 256, 3)
        self.in_place, self.mask = in_place, torch.ones(3, 3).tril()

    def forward(self, x):
        if self.in_place:
            self.weight.data *= self.mask
        else:
            self.weight.data = self.weight.data * self.mask
        return super().forward(x)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_may_mask_its_weights_on_each_call(in_place):
    model = Masked(in_place).eval()
    if in_place:
        with pytest.raises(NotImplementedError, match=r"aten\.mul_ changes the model's state"):
            bridge.freeze(model)(image())
        model(image())
    frozen = check(torch, model, one_image)
    assert_same(frozen(image()[:1]), eager(torch, model, image()[:1]))


@pytest.mark.filterwarnings("ignore:.*LeafSpec")
def test_an_exported_program_is_frozen_through_its_module():
    model, x = network(torch), noise(torch, 2, 3, 8, 8)
    exported = torch.export.export(model, (x,))
    with pytest.raises(TypeError, match=r"Pass its \.module\(\)"):
        bridge.freeze(exported)
    assert_same(bridge.freeze(exported.module())(x), eager(torch, model, x))


def test_a_hook_that_changes_the_result_runs_and_one_that_keeps_it_is_refused():
    model, kept = nn.Conv2d(8, 8, 1).eval(), []
    model.register_forward_hook(lambda module, inputs, result: result * module.bias[0])
    check(torch, model, one_image)
    model.register_forward_hook(lambda module, inputs, result: kept.append(result))
    with pytest.raises(NotImplementedError, match="keeps a tensor that depends on the input"):
        bridge.freeze(model)(image())


@pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore:Lazy modules")
def test_models_that_cannot_be_routed_are_refused():
    with pytest.raises(TypeError, match="TorchScript"):
        bridge.freeze(torch.jit.script(nn.Linear(2, 2)).eval())
    with pytest.raises(ValueError, match="lazy module"):
        bridge.freeze(nn.LazyLinear(2).eval())
    with pytest.raises(NotImplementedError, match="a weight is on meta"):
        bridge.freeze(nn.Linear(2, 2, device="meta").eval())


def test_the_callers_modes_are_respected_after_the_first_call_too():
    frozen, x = bridge.freeze(network(torch)), noise(torch, 1, 3, 8, 8)
    expected = frozen(x)
    for mode in (
        torch.inference_mode,
        bridge.enabled,
        lambda: bridge.enabled(strict=True),
        lambda: torch.device("meta"),
    ):
        with mode():
            found = frozen(x)
        assert_same(found, expected)
    with torch.autocast("cpu"), torch.no_grad():
        narrow = bridge.convert(network(torch))(x)
        assert_same([frozen(x).float() for _ in range(2)], [narrow.float(), narrow.float()])
    assert not torch.equal(narrow.float(), expected)
    with pytest.raises(NotImplementedError, match="cannot be traced"):
        torch.vmap(frozen)(x[None])
    with pytest.raises(NotImplementedError, match="sparse"):
        frozen(x.to_sparse())


def test_a_write_to_an_input_is_seen_by_autograd():
    frozen, x, weight = bridge.freeze(lambda x: x.add_(1)), image(), image().requires_grad_()
    frozen(x)
    loss = (weight * x).sum()
    frozen(x)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_result_may_feed_a_model_that_is_trained():
    backbone, head = bridge.freeze(network(torch)), nn.Linear(5, 1)
    for _ in range(2):
        head(backbone(noise(torch, 2, 3, 8, 8)).mul_(2)).sum().backward()
    assert head.weight.grad.any()


def test_a_write_reaches_an_input_that_is_conjugated_lazily():
    frozen, values = bridge.freeze(lambda z: z.mul_(2)), torch.tensor([1 + 2j, 3 - 4j])
    for _ in range(2):
        z = values.clone().conj()
        frozen(z)
        assert z.tolist() == [2 - 4j, 6 + 8j]
