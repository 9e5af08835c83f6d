"""What `convert` and `enabled` keep working, what `coverage` reports, and what is refused."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import convdrop as cd
import convdrop.torch as bridge
from torch_cases import assert_identical, converted_copy, is_routed, leaf, normal, small_network, uncovered

# Dynamo reads .grad of what crosses a graph break, and counts on that warning not being an error.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")

X = normal(2, 3, 8, 8, dtype=torch.float32)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, scale=1):
        return self.function(x) * scale


class Gdn(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.eye(3) + 0.1), nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x * torch.rsqrt(F.conv2d(x**2, self.gamma[:, :, None, None], self.beta))


def test_the_public_surface_is_documented():
    assert sorted(name for name in vars(bridge) if not name.startswith("_")) == bridge.__all__
    assert all(getattr(bridge, name).__doc__ for name in bridge.__all__)


def test_parameters_keys_hooks_and_optimisers_are_kept():
    plain, model, seen = small_network(torch.float64), small_network(torch.float64), []
    optimizers = [torch.optim.Adam(each.parameters(), eps=1e-3) for each in (plain, model)]
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.grad_fn.name()))
    model[5].register_full_backward_hook(lambda module, inputs, outputs: seen.append("backward"))
    assert bridge.convert(model) is model
    assert repr(model) == repr(plain)
    for each, optimizer in zip((plain, model), optimizers, strict=True):
        each(X.double()).square().sum().backward()
        optimizer.step()
    assert seen == ["ConvdropBackward", "backward"]
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model._replicate_for_data_parallel(),
    ],
    ids=["deepcopy", "pickle", "DataParallel"],
)
def test_a_copy_is_converted_and_runs_on_its_own_parameters(duplicate):
    model = bridge.convert(nn.Linear(8, 2, bias=False))
    other = duplicate(model)
    other.weight, other.bias = nn.Parameter(model.weight * 2), None
    assert_identical(other(X), model(X) * 2)
    assert uncovered(other, X) == []


def test_every_way_into_a_model_is_routed():
    model = bridge.convert(bridge.convert(nn.Sequential(Gdn(), Calling(torch.exp))))
    assert [uncovered(entry, X) for entry in (model, model.forward, model[0], model[1].forward)] == [[]] * 4
    assert list(inspect.signature(model[1].forward).parameters) == ["x", "scale"]
    assert uncovered(Gdn(), X)[:3] == ["aten.pow", "aten.convolution", "aten.rsqrt"]


def test_a_forward_set_on_the_instance_is_kept():
    model = nn.Identity()
    model.forward = torch.exp
    assert_identical(bridge.convert(model)(X), bridge.enabled()(torch.exp)(X))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
    ],
)
def test_computed_weights_are_covered(wrap):
    def build():
        torch.manual_seed(0)
        return wrap(nn.Conv2d(3, 4, 3))

    model = bridge.convert(build())
    assert bridge.coverage(model, X) == []
    torch.testing.assert_close(model(X), build()(X))


def test_a_transformer_layer_is_covered():
    plain = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = converted_copy(plain)
    assert bridge.coverage(model, X[0]) == []
    with torch.no_grad():
        assert bridge.coverage(model.eval(), X[0]) == []
        torch.testing.assert_close(model(X[0]), plain.eval()(X[0]))


def test_an_optimiser_step_can_be_covered_too():
    model = converted_copy(small_network())
    model(X).sum().backward()
    for optimizer in (torch.optim.SGD(model.parameters(), momentum=0.9), torch.optim.AdamW(model.parameters())):
        assert uncovered(optimizer.step, ()) != []
        assert uncovered(bridge.enabled()(optimizer.step), ()) == []


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_routing_ends_with_the_call_and_stays_on_its_thread(error):
    def fail(x):
        with ThreadPoolExecutor(1) as pool:
            assert (is_routed(), pool.submit(is_routed).result()) == (True, False)
        raise error

    with pytest.raises(error):
        bridge.convert(Calling(fail), strict=True)(X)
    assert not is_routed()
    assert X.cumsum(0).shape == X.shape


def test_what_is_not_real_floats_in_plain_tensors_stays_in_pytorch():
    class Tagged(torch.Tensor):
        pass

    class Exponent:
        def __rpow__(self, base):
            return "reflected"

    with bridge.enabled():
        assert torch.arange(4).sum().dtype is torch.int64
        assert (X / 2j).dtype is torch.complex64
        assert F.relu(X.to("meta")).is_meta
        assert type(F.relu(X.as_subclass(Tagged))) is Tagged
        assert X ** Exponent() == "reflected"
    assert uncovered(bridge.enabled()(torch.exp), X * 1j) == ["aten.exp"]


def test_out_is_routed_if_it_fits_and_listed_if_not():
    exp, out = bridge.enabled()(torch.exp), torch.empty_like(X)
    assert exp(X, out=out) is out
    assert_identical(out, exp(X))
    assert uncovered(lambda out: exp(X, out=out), out) == []
    assert uncovered(lambda out: exp(X, out=out), torch.empty(0)) == ["aten.exp"]


def test_coverage_names_the_operation_the_module_and_the_line():
    model = bridge.convert(nn.Sequential(Gdn(), Calling(lambda x: x.digamma())))
    with torch.no_grad():
        (found,) = bridge.coverage(model, {"input": X})
    assert found.operation == "aten.digamma"
    assert __file__ in found.where


class SumsInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, cotangent: cotangent.cumsum(0))


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (torch.digamma, "aten.digamma"),
        (lambda x: torch.rsub(x.half(), 0.1), "aten.rsub"),
        (lambda x: torch.rsub(x, x, alpha=3), "aten.rsub"),
        (lambda x: x + torch.binomial(torch.full(x.shape, 5.0), torch.full(x.shape, 0.5)), "aten.binomial"),
        (lambda x: torch._standard_gamma(x.abs()), "aten._standard_gamma"),
        (lambda x: x.unfold(3, 3, 1), "aten.unfold"),
        (lambda x: x.detach().clone().__setitem__([0, 0], x.detach()[:2]) or x, "aten.index_put_"),
        (lambda x: x.masked_fill(x > 0, x[0, 0, 0, 0]), "aten.masked_fill"),
        (lambda x: x.detach().median(1), "aten.median"),
        (lambda x: x.detach().mT.as_strided((4, 4), (4, 1)), "aten.as_strided"),
        (lambda x: x.detach().clone().mT.resize_(7), "aten.resize_"),
        (lambda x: torch.randint(9, (3, 4), out=torch.empty(4, 3).t()), "aten.randint"),
        (lambda x: F.interpolate(x.detach().byte(), scale_factor=2, mode="bilinear"), "aten.upsample_bilinear2d"),
        (lambda x: torch.logspace(0, 3, 9, dtype=torch.int64), "aten.logspace"),
        (lambda x: torch.zeros_like(x).copy_(x[0]), "aten.copy_"),
        (lambda x: torch.inner(x[0, 0], x[0, 0]), "aten.mm"),
        (lambda x: torch.arange(5).sinc(), "aten.sinc"),
        (lambda x: torch.arange(5).kthvalue(2), "aten.kthvalue"),
    ],
)
def test_what_may_change_bits_is_listed_and_refused(function, operation):
    x = X.clone().requires_grad_()
    model = bridge.convert(Calling(function), strict=True)
    assert operation in uncovered(model, x)
    with pytest.raises(bridge.UncoveredError, match=operation):
        model(x)


def test_coverage_sees_a_custom_backward():
    (found,) = bridge.coverage(bridge.enabled()(SumsInBackward.apply), leaf(3))
    assert (found.operation, found.where.split()[0]) == ("aten.cumsum", "SumsInBackwardBackward")


def test_spreading_is_exact_where_no_gradient_follows():
    with bridge.enabled(strict=True):
        assert (X[[0, 0, 1]].repeat(1, 2, 1, 1) + X[0, 0]).shape == (3, 6, 8, 8)


def test_coverage_leaves_the_model_and_the_generator_alone():
    model = converted_copy(small_network(p=0.5))
    before = copy.deepcopy([*model.state_dict().values(), torch.get_rng_state()])
    assert bridge.coverage(model, X) == []
    assert_identical([*model.state_dict().values(), torch.get_rng_state()], before)
    assert all(parameter.grad is None for parameter in model.parameters())


def under(context):
    def call(model):
        with context():
            return model(forward_ad.make_dual(X, X) if context is forward_ad.dual_level else X)

    return call


def batched_backward(model):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(model(x), x, torch.ones(3, 2, 5), is_grads_batched=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported in Python)")
@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda model: model(X.to(torch.float8_e4m3fn)), TypeError, "conv2d: .* torch.float8_e4m3fn"),
        (lambda model: model(X.double()), TypeError, "input is float64, but weight is float32"),
        (under(forward_ad.dual_level), NotImplementedError, "forward-mode"),
        (lambda model: torch.func.jvp(model, (X,), (X,)), NotImplementedError, "transforms"),
        (lambda model: torch.vmap(model)(X[None]), NotImplementedError, "transforms"),
        (batched_backward, NotImplementedError, "is_grads_batched"),
        (lambda model: torch.jit.trace(model, X), NotImplementedError, "a trace cannot"),
        (lambda model: torch.fx.experimental.proxy_tensor.make_fx(model)(X), NotImplementedError, "a trace cannot"),
        (lambda model: bridge.convert(torch.jit.script(nn.Tanh())), TypeError, "TorchScript"),
        (lambda model: bridge.convert(cd.nn.ReLU()), TypeError, "not a torch.nn.Module"),
        (lambda model: bridge.convert(model, strict="no"), TypeError, "True or False"),
        (lambda model: bridge.enabled(sample_offset=-1), ValueError, "sample_offset=-1"),
        (lambda model: bridge.coverage(X, model), TypeError, "model is a Tensor"),
    ],
)
def test_what_is_unsupported_raises(use, error, message):
    with pytest.raises(error, match=message):
        use(converted_copy(small_network().eval()))
    assert not is_routed()


def check_compiled(prepare, backend):
    def step(compile):
        model = small_network(p=0.3)
        function = prepare(model)
        y = (torch.compile(function, backend=backend) if compile else function)(X)
        return [y, *torch.autograd.grad(y.sum(), [*model.parameters()]), *model.buffers()]

    torch.compiler.reset()
    assert_identical(step(True), step(False))
    assert not is_routed()


def in_a_function(model):
    bridge.convert(model)
    return lambda x: model(x * 2) + 1


def in_a_block(model):
    def function(x):
        with bridge.enabled():
            return model(x * 2).exp() + 1

    return function


def with_its_backward(model):
    bridge.convert(model)

    def function(x):
        y = model(x)
        return y + torch.autograd.grad(y, model[-1].bias, y, retain_graph=True)[0]

    return function


@pytest.mark.parametrize("prepare", [bridge.convert, in_a_function, in_a_block, with_its_backward])
def test_compiling_keeps_the_bits(prepare):
    check_compiled(prepare, "aot_eager")


def test_a_compiled_function_is_routed_inside_a_block_and_only_there():
    compiled = torch.compile(lambda x: (x * 2).exp().sum(1), backend="eager")
    x = leaf(4, 100, dtype=torch.float32)
    routed = [bridge.enabled()(compiled), compiled, bridge.enabled()(compiled)]
    assert ["Convdrop" in type(function(x).grad_fn).__name__ for function in routed] == [True, False, True]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inductor_keeps_the_bits():
    check_compiled(in_a_function, "inductor")
