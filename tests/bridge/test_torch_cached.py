"""Routed calls that run as cached Programs give what they give without one."""

import copy
from concurrent.futures import ThreadPoolExecutor
from math import inf

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convdrop.torch as bridge
from convdrop._backend import cache
from convdrop._program import calls
from convdrop._program.calls import TRACED_AT
from convdrop.torch import _compat
from convdrop.torch._calls import autograd
from convdrop.torch._routing import mode as routing
from routed_calls import CASES, as_tuple
from torch_cases import assert_identical, converted_copy, leaf, normal


def stop_caching(monkeypatch):
    cache.clear()
    monkeypatch.setattr(calls, "TRACED_AT", inf)


def spy_on_routes(monkeypatch):
    """The names of the calls that go through the bridge's Python."""
    names, follow = [], routing.follow
    monkeypatch.setattr(routing, "follow", lambda name, *rest: names.append(name) or follow(name, *rest))
    return names


def network():
    torch.manual_seed(0)
    first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(inplace=True)
    second = nn.Conv2d(8, 8, 3, groups=8, bias=False), nn.BatchNorm2d(8, momentum=None), nn.ReLU()
    return nn.Sequential(*first, *second, nn.ConvTranspose2d(8, 2, 2, 2), nn.BatchNorm2d(2, affine=False))


def train(model, memory_format):
    """Steps of one shape come between others, with a frozen weight, a gradient penalty and evaluation."""
    results = []
    for step, size in enumerate([9] * 6 + [5, 9, 9, 9]):
        x = normal(2, 3, size, size, seed=step, dtype=torch.float32).contiguous(memory_format=memory_format)
        model[0].weight.requires_grad_(step != 7)
        y = model.train(step != 9)(x.requires_grad_())
        (slope,) = torch.autograd.grad(y, x, torch.ones_like(y).cumsum(-1), retain_graph=True, create_graph=step == 8)
        (y.square().sum() + slope.square().sum()).backward()
        with torch.no_grad():
            results += [y, slope, x.grad, model(x)]
    return [*results, *[each.grad for each in model.parameters()], *model.buffers()]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_programs_change_no_bit_and_no_stride(memory_format, monkeypatch):
    followed = spy_on_routes(monkeypatch)
    found = train(converted_copy(network()), memory_format)
    with_programs = len(followed)
    stop_caching(monkeypatch)
    expected = train(converted_copy(network()), memory_format)
    assert len(followed) > 2 * with_programs + 50
    assert_identical(found, expected)
    assert [each.stride() for each in found] == [each.stride() for each in expected]


def test_arguments_that_compare_equal_get_their_own_programs():
    with bridge.enabled():
        *_, low, negative_low = (F.hardtanh(-torch.ones(4), bound, 1.0) for bound in (0.0, -0.0) * (TRACED_AT + 1))
    assert not low.signbit().any()
    assert negative_low.signbit().all()


def test_a_programs_write_is_seen_by_what_saved_the_tensor():
    for _ in range(TRACED_AT + 1):
        x, weight = torch.randn(4), torch.randn(4, requires_grad=True)
        product = (x * weight).sum()
        with bridge.enabled():
            x.relu_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


def test_threads_run_the_same_call_on_their_own_memory():
    model = converted_copy(network()).eval()

    @torch.no_grad()
    def outputs(seed):
        mine, x = copy.deepcopy(model), normal(2, 3, 40, 40, seed=seed, dtype=torch.float32)
        return [mine(x) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for seed, found in enumerate(list(pool.map(outputs, range(4)))):
            assert_identical(found, outputs(seed))


@pytest.mark.parametrize("name", CASES)
def test_every_routed_function_follows_its_operands(name, monkeypatch):
    function, *shapes = CASES[name]

    def results(turn):
        inputs = [leaf(*shape, seed=turn * 10 + at) for at, shape in enumerate(shapes)]
        with bridge.enabled():
            with torch.no_grad():
                plain = as_tuple(function(*inputs))
            recorded = as_tuple(function(*inputs))
        outputs = [each for each in recorded if each.requires_grad]
        cotangents = [normal(*each.shape, seed=turn).to(each.dtype) for each in outputs]
        return [*plain, *recorded, *torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)]

    # A gradient is cached only after its function.
    *_, found = map(results, range(2 * TRACED_AT + 1))
    stop_caching(monkeypatch)
    expected = results(2 * TRACED_AT)
    assert_identical(found, expected)
    assert [each.stride() for each in found] == [each.stride() for each in expected]


def test_a_program_does_not_write_to_what_it_reads_by_another_name():
    def updated(mean, variance, x):
        F.batch_norm(x, mean, variance, training=True)
        return mean

    with bridge.enabled():
        x = normal(4, 3, 5)
        shared = torch.ones(3, dtype=x.dtype)
        expected = updated(shared, shared, x).clone()
        for _ in range(TRACED_AT + 1):
            updated(*torch.ones(2, 3, dtype=x.dtype).clone(), x)
        assert_identical(updated(shared.fill_(1), shared, x), expected)


def known(function, *inputs):
    """Has the bridge learn the call, and its gradient."""
    for _ in range(2 * TRACED_AT + 1):
        with bridge.enabled():
            result = function(*inputs)
        if result.requires_grad:
            result.backward(torch.ones_like(result))
    return result


KNOWN = {
    "relu6": lambda x, w: F.relu6(x),
    "batch norm": lambda x, w: F.batch_norm(x, STATISTICS[0], STATISTICS[1], w, None, training=True),
    "batch norm in eval": lambda x, w: F.batch_norm(x, STATISTICS[0], STATISTICS[1], w),
    "group norm": lambda x, w: F.group_norm(x, 2, w),
    "leaky_relu_": lambda x, w: F.leaky_relu(x.clone(), 0.1, inplace=True),
    "an addition that is PyTorch's": lambda x, w: x + x.detach(),
    "a padding that is PyTorch's": lambda x, w: F.pad(x, (1, 1)),
}
STATISTICS = torch.zeros(4, dtype=torch.float64), torch.ones(4, dtype=torch.float64)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", KNOWN)
def test_a_known_call_and_its_gradient_skip_the_bridges_python(name, grad_mode, strict, monkeypatch):
    cache.clear()
    inputs = leaf(2, 4, 5, 5), leaf(4)
    with grad_mode(), bridge.enabled(strict=strict):
        known(KNOWN[name], *inputs)
        followed = spy_on_routes(monkeypatch)
        monkeypatch.setattr(autograd, "to_array", None)
        known(KNOWN[name], *inputs)
    assert followed == []


def test_a_known_call_still_refuses_to_overwrite_a_leaf():
    known(lambda x: F.relu(x * 1, inplace=True), leaf(3))
    x = leaf(3)
    with bridge.enabled(), pytest.raises(RuntimeError, match="leaf Variable"):
        F.relu(x, inplace=True)
    assert_identical(x, leaf(3))


def test_a_known_call_tells_tensors_of_the_same_shape_apart():
    class Counted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "the subclass's"

    x = normal(3, 3)
    expected = known(torch.tanh, x)
    with bridge.enabled():
        assert_identical(torch.tanh(_compat.negated_view(-x)), expected)
        assert torch.tanh(x.as_subclass(Counted)) == "the subclass's"
        assert torch.tanh(x.to_sparse()).is_sparse
        assert torch.tanh(x.to("meta")).is_meta
        with pytest.raises(NotImplementedError, match=r"torch\.func"):
            torch.vmap(torch.tanh)(x.expand(2, 3, 3))
    known(F.linear, x.float(), x.float() + 1)
    with bridge.enabled(), torch.autocast("cpu"):
        assert F.linear(x.float(), x.float() + 1).dtype is torch.bfloat16


def test_a_tensor_that_stands_for_a_number_is_read_on_each_call():
    x = normal(4, 4)
    known(lambda p: torch.dropout(x, p, True), torch.tensor(0.0))
    known(lambda slope: F.leaky_relu(x, slope), torch.tensor(0.5))
    with bridge.enabled():
        assert_identical(F.leaky_relu(x, torch.tensor(0.25)), F.leaky_relu(x, 0.25))
        masks = [(torch.manual_seed(0), torch.dropout(x, p, True))[1] for p in (torch.tensor(0.5), 0.5)]
    assert_identical(*masks)


def test_a_constant_that_was_uploaded_can_be_a_programs_result():
    def counts(x):
        with bridge.enabled():
            return torch.autograd.grad(F.avg_pool1d(x, 3, 1, 1, count_include_pad=False).sum(), x)[0]

    first, *_, last = (counts(leaf(1, 1, 4)) for _ in range(2 * TRACED_AT + 1))
    assert_identical(last, first)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
def test_an_optimisers_changing_numbers_skip_the_bridges_python(kind, foreach, monkeypatch):
    def weights(steps):
        parameters = [leaf(3, 4, seed=1), leaf(3, 4, seed=2), leaf(5, dtype=torch.float32)]
        optimizer = kind(parameters, 0.1, weight_decay=0.1, foreach=foreach)
        for step in range(steps):
            followed.clear()
            for each in parameters:
                each.grad = normal(*each.shape, seed=step, dtype=each.dtype)
            optimizer.param_groups[0]["lr"] *= 0.9
            with bridge.enabled():
                optimizer.step()
        return parameters

    cache.clear()
    followed = spy_on_routes(monkeypatch)
    found = weights(3 * TRACED_AT)
    assert not {"addcdiv_", "div_", "div", "mul_", "addcmul_"} & set(followed)
    stop_caching(monkeypatch)
    assert_identical(found, weights(3 * TRACED_AT))


def test_special_numbers_are_not_taken_for_changing_ones():
    x, y = normal(6), normal(6, seed=1)
    numbers = [0.3, 0.7, 1.5, 2.5, 3.5, 1.0, -1.0, 0.0, -0.0, inf, 1e-320, 0.1]
    calls_of = [lambda n: x / n, lambda n: torch.add(x, y, alpha=n), lambda n: x.clone().addcmul_(x, y, value=n)]
    with bridge.enabled():
        found = [call(each) for call in calls_of for each in numbers]
        expected = [(cache.clear(), call(each))[1] for call in calls_of for each in numbers]
    assert_identical(found, expected)
