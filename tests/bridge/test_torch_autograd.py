"""convdrop's calls inside PyTorch's autograd: saved tensors, writes in place, checkpoints and dropout."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import convdrop as cd
import convdrop.torch as bridge
from cases import assert_same_bits
from convdrop._backend import HOST, cache
from convdrop.torch import _compat, _crossing
from convdrop.torch._crossing import TorchAllocated
from torch_cases import assert_identical, converted_copy, leaf, normal, small_network, uncovered


def critic():
    torch.manual_seed(0)
    first = nn.Conv2d(1, 2, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)
    second = nn.Conv2d(2, 2, 3, 2, 1), nn.GroupNorm(1, 2), nn.LeakyReLU(0.2, inplace=True)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(8, 1)).double()


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return ((slope.flatten(1).norm(2, dim=1) - 1) ** 2).mean()


def test_critic_passes_gradgradcheck():
    model = converted_copy(critic())
    names = [name for name, _ in model.named_parameters()]

    def scores(x, *parameters):
        return torch.func.functional_call(model, dict(zip(names, parameters, strict=True)), x)

    inputs = leaf(1, 1, 6, 6), *[each.detach().requires_grad_() for each in model.parameters()]
    assert uncovered(scores, inputs) == []
    assert torch.autograd.gradgradcheck(scores, inputs)


def test_gradient_penalty_is_pytorchs_and_wholly_covered():
    plain, x = critic(), leaf(3, 1, 6, 6)
    model = converted_copy(plain)
    found, expected = (
        torch.autograd.grad(penalty(m, x), [*m.parameters()][:-1], materialize_grads=True) for m in (model, plain)
    )
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
    assert uncovered(bridge.enabled()(lambda x: penalty(model, x)), x) == []


def test_third_derivatives_are_right():
    routed = bridge.enabled()(
        lambda x, w: F.batch_norm(F.conv1d(x, w), None, None, training=True).softmax(2).square().sum()
    )
    assert torch.autograd.gradgradcheck(
        lambda *xs: torch.autograd.grad(routed(*xs), xs, create_graph=True),
        (leaf(2, 1, 4), leaf(2, 1, 2, seed=1)),
        fast_mode=True,
    )


def test_only_the_gradients_asked_for_are_computed():
    x = leaf(3, 1, 6, 6)
    with mock.patch.object(HOST, "conv_weight_grad", wraps=HOST.conv_weight_grad) as weight_grad:
        loss = penalty(converted_copy(critic()), x)
        assert weight_grad.call_count == 0
        loss.backward()
        assert weight_grad.call_count


def test_gradients_have_the_bits_of_the_native_library():
    def loss(functional, x, w, scale, shift, matrix):
        y = functional.batch_norm(functional.conv2d(x, w, padding=1), None, None, scale, shift, True)
        y = functional.max_pool2d(functional.gelu(y) + x, 2).flatten(1)
        return functional.linear(y, matrix).log_softmax(1).mean()

    shapes = (6, 4, 8, 8), (4, 4, 3, 3), (4,), (4,), (5, 64)
    theirs = [leaf(*shape, seed=seed, dtype=torch.float32) for seed, shape in enumerate(shapes)]
    ours = [cd.from_numpy(each.detach().numpy()).requires_grad_() for each in theirs]
    bridge.enabled()(loss)(F, *theirs).backward()
    loss(cd.nn.functional, *ours).backward()
    for a, b in zip(theirs, ours, strict=True):
        assert_same_bits(a.grad.numpy(), b.grad.numpy())


@pytest.mark.parametrize("changed", ["input", "weight", "result"])
def test_changing_a_saved_tensor_in_place_is_caught(changed):
    tensors = {"input": leaf(2, 3, 4) * 1, "weight": leaf(5, 4) * 1}
    with bridge.enabled():
        tensors["result"] = F.linear(tensors["input"], tensors["weight"]).sigmoid()
    tensors[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tensors["result"].sum().backward()


@pytest.mark.parametrize("write", [torch.relu_, lambda x: F.batch_norm(normal(4, 3), x, x.clone(), training=True)])
def test_a_write_by_convdrop_is_caught_by_pytorchs_own_saved_tensors(write):
    x = normal(3)
    product = leaf(3) * x
    bridge.enabled()(write)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_refused_write_changes_nothing():
    x = leaf(8)
    with torch.inference_mode():
        frozen = normal(8)
    for target, message in ((x, "leaf Variable"), (x[2:], "view of a leaf")):
        with pytest.raises(RuntimeError, match=message), bridge.enabled():
            target.relu_()
    assert_identical(x, normal(8))
    with pytest.raises(RuntimeError, match="inference tensor"), bridge.enabled():
        frozen.relu_()
    with pytest.raises(ValueError, match=r"shape \(2, 8\), but the tensor has \(8,\)"), bridge.enabled():
        normal(8).div_(normal(2, 8))


def test_the_graph_is_freed_unless_retained():
    x = leaf(2, 3, 8, 8, dtype=torch.float32)
    loss = converted_copy(small_network())(x).sum()
    assert_identical(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_threads_can_share_a_graph():
    x = leaf(2, 3, 8, 8, dtype=torch.float32)
    loss = converted_copy(small_network())(x).sum()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: torch.autograd.grad(loss, x, retain_graph=True)[0], range(12)))
    assert_identical(found[1:], found[:-1])


def test_gradients_that_share_memory_are_accumulated_apart():
    a, b, c = leaf(1, 3), leaf(3), leaf(3)
    with bridge.enabled():
        total = torch.add(a, b) + a.sum(0) + torch.lerp(a, a, 0.5).add(c)
    seed = torch.ones(1, 3, dtype=torch.float64)
    for _ in range(2):
        total.backward(seed, retain_graph=True)
    assert [each.unique().item() for each in (a.grad, b.grad, c.grad, seed)] == [6, 2, 2, 1]


def test_saved_tensors_may_come_back_in_another_layout():
    model, x = converted_copy(small_network()), leaf(2, 8, 8, 3, dtype=torch.float32)
    expected = torch.autograd.grad(model(x.permute(0, 3, 1, 2)).sum(), [x, *model.parameters()])
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().numpy().copy(order="F"), torch.from_numpy):
        loss = model(x.permute(0, 3, 1, 2)).sum()
    assert_identical(torch.autograd.grad(loss, [x, *model.parameters()]), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_a_graph_give_the_same_bits(mode):
    model, x = converted_copy(small_network().eval(), strict=True), normal(2, 3, 8, 8, dtype=torch.float32)
    with mode():
        y = model(x)
    assert (y.requires_grad, y.is_inference()) == (False, mode is torch.inference_mode)
    assert_identical(y, model(x))


@pytest.fixture
def live_bytes(monkeypatch):
    """Gives a function that counts the bytes that convdrop has allocated, and that are still held."""

    def watched(backend, size):
        block = allocate(backend, size)
        blocks.append((StorageWeakRef(block.storage), size))
        return block

    def counted(*layout):
        tensor = empty(*layout)
        if all(tensor.stride()):
            blocks.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
        return tensor

    allocate, empty, blocks = TorchAllocated.allocate, _compat.empty_strided, []
    cache.clear()
    monkeypatch.setattr(_compat, "empty_strided", counted)
    monkeypatch.setattr(TorchAllocated, "allocate", watched)
    monkeypatch.setattr(_crossing, "backend_of", lambda tensor, lasting, of=_crossing.backend_of: of(tensor, True))
    gc.disable()
    yield lambda: sum(size for storage, size in blocks if not storage.expired())
    cache.clear()
    gc.enable()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_frees_the_activations(reentrant, live_bytes):
    layers = [each for _ in range(4) for each in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Softmax(1))]
    model, x = bridge.convert(nn.Sequential(*layers)), leaf(2, 4, 16, 16, dtype=torch.float32)
    y = model(x)
    assert live_bytes() > 12 * x.nbytes
    torch.autograd.grad(y.sum(), x)
    assert live_bytes() == x.nbytes
    y = checkpoint(model, x, use_reentrant=reentrant)
    assert live_bytes() == x.nbytes


class Recomputed(nn.Module):
    """Its checkpointed closure makes functional calls, and holds a checkpoint of its own."""

    def __init__(self, reentrant):
        super().__init__()
        self.body, self.weight, self.reentrant = small_network(p=0.3), nn.Parameter(normal(5, 5).float()), reentrant

    def run(self, function, x):
        return function(x) if self.reentrant is None else checkpoint(function, x, use_reentrant=self.reentrant)

    def forward(self, x):
        def head(y):
            return F.dropout(F.linear(F.dropout(y, 0.4), self.weight).tanh(), 0.2).exp()

        return self.run(lambda x: self.run(head, self.body(x)), x)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # of any nested reentrant checkpoint
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_masks_and_the_bits(reentrant):
    def gradients(reentrant):
        model, x = bridge.convert(Recomputed(reentrant)), leaf(4, 3, 8, 8, dtype=torch.float32)
        with bridge.enabled(sample_offset=3):
            loss = model(x).sum()
        loss.backward()
        assert uncovered(model, x) == []
        return [x.grad, *[each.grad for each in model.parameters()], torch.get_rng_state()]

    assert_identical(gradients(reentrant), gradients(None))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_converted_model_routes_only_the_model(reentrant):
    def gradient(run):
        x = leaf(4, 3, 8, 8, dtype=torch.float32)
        run(
            nn.Sequential(nn.Dropout(), converted_copy(small_network(p=0.3)), nn.Dropout(), nn.Tanh()), x
        ).sum().backward()
        return x.grad

    found = gradient(lambda model, x: checkpoint_sequential(model, 2, x, use_reentrant=reentrant))
    assert_identical(found, gradient(lambda model, x: model(x)))


@pytest.mark.parametrize("in_lstm", [False, True], ids=["alone", "between an LSTM's layers"])
def test_dropout_in_an_unknown_recomputation_is_refused_until_it_is_decorated(in_lstm):
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, x):
            ctx.function, ctx.x, ctx.state = function, x.detach().requires_grad_(), torch.get_rng_state()
            return function(x)

        @staticmethod
        def backward(ctx, cotangent):
            torch.set_rng_state(ctx.state)
            with torch.enable_grad():
                return None, *torch.autograd.grad(ctx.function(ctx.x), ctx.x, cotangent)

    def drop(x):
        return lstm(x)[0] if in_lstm else F.dropout(x)

    def outcome(run):
        torch.manual_seed(0)
        y = run(bridge.enabled()(drop), x)
        return y, *torch.autograd.grad(y.sum(), x)

    lstm, x = nn.LSTM(8, 8, 2, dropout=0.5), torch.ones(8, 8, requires_grad=True)
    with bridge.enabled():
        with pytest.raises(NotImplementedError, match=r"another mask.*enabled\(\)"):
            Recompute.apply(drop, x)
        y, gradient = outcome(Recompute.apply)
        assert_identical([y, gradient], outcome(lambda function, x: function(x)))
    if not in_lstm:
        assert_identical(gradient, y)


DROPOUTS = {
    "elements": (nn.Dropout(0.3), (6, 5, 7)),
    "in place": (nn.Dropout(0.3, inplace=True), (6, 5, 7)),
    "1-D": (nn.Dropout1d(0.3), (6, 9, 2)),
    "2-D": (nn.Dropout2d(0.3, inplace=True), (6, 9, 2, 2)),
    "3-D": (nn.Dropout3d(0.3), (6, 9, 2, 1, 2)),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_follows_the_seed_and_the_sample_offset(name):
    layer, shape = DROPOUTS[name]
    layer, x = converted_copy(layer, strict=True), torch.ones(shape, requires_grad=True)

    def twice(seed, first=0, end=6):
        torch.manual_seed(seed)
        with bridge.enabled(sample_offset=first):
            return torch.stack([layer(x[first:end].clone()) for _ in range(2)], 1)

    whole = twice(1)
    assert_identical(twice(1), whole)
    assert_identical(torch.cat([twice(1, 0, 1), twice(1, 1, 6)]), whole)
    assert not torch.equal(whole[:, 0], whole[:, 1])
    assert not torch.equal(twice(2), whole)
    assert whole.unique().tolist() == [0, pytest.approx(1 / 0.7)]
    assert (whole.flatten(3).std(3).max() == 0) == name.endswith("-D")
    assert_identical(torch.autograd.grad(whole.sum(), x)[0], whole.sum(1))
    assert layer.eval()(x) is x


def test_dropout_draws_the_native_stream_from_the_documented_seed():
    torch.manual_seed(5)
    seed = int(torch.empty((), dtype=torch.int64).random_())
    torch.manual_seed(5)
    x = normal(4, 50)
    expected = cd.nn.functional.dropout(x.numpy(), 0.25, generator=cd.Generator(seed))
    assert_same_bits(bridge.enabled()(F.dropout)(x, 0.25).numpy(), expected)


def test_attention_drops_its_weights():
    query, value = normal(4, 2, 8, 3), torch.eye(8, dtype=torch.float64).expand(4, 2, 8, 8)
    with bridge.enabled(strict=True):
        kept = F.scaled_dot_product_attention(query, query, value)
        torch.manual_seed(0)
        found = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
        torch.manual_seed(0)
        assert_identical(found, F.dropout(kept, 0.5))
