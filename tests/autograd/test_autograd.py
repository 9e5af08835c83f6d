"""The engine: what it computes, what it refuses, and what it frees."""

import gc
import threading
import weakref

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
from convdrop._backend import HOST
from convdrop._graph.record import record
from convdrop.autograd import Function, grad, gradcheck, gradgradcheck


def leaf(*shape):
    return cd.ones(shape, dtype=cd.float64, requires_grad=True)


def returning(make_gradients):
    class Affine(Function):
        @staticmethod
        def forward(ctx, x, bias, factor):
            return x * factor + bias

        @staticmethod
        def backward(ctx, cotangent):
            return make_gradients(cotangent)

    return Affine


@pytest.mark.parametrize(
    ("make_gradients", "message"),
    [
        (lambda c: (c, c, None), r"Affine: the gradient for argument 1 \(bias\) has shape \(2, 5\), but .* \(5,\)"),
        (lambda c: (c, c.sum(0, keepdim=True), None), r"Affine: .*\(bias\) has shape \(1, 5\), but .* \(5,\)"),
        (lambda c: (c.float(), None, None), r"Affine: .*argument 0 \(x\) has dtype float32, but .* float64"),
        (lambda c: (c, c.sum(0)), "Affine: it returned 2 gradients for 3 arguments"),
        (lambda c: (c, None, None, c), "Affine: it returned 4 gradients for 3 arguments"),
        (lambda c: (c, None, c), "Affine: argument 2 is not a Tensor"),
        (lambda c: (c.numpy(), None, None), r"Affine: .*\(x\) is a ndarray"),
    ],
)
def test_a_bad_custom_gradient_is_refused_and_nothing_is_written(make_gradients, message):
    x, bias, other = leaf(2, 5), leaf(5), leaf(1)
    with pytest.raises((RuntimeError, TypeError), match=message):
        (returning(make_gradients).apply(x, bias, 2) * other).sum().backward()
    assert x.grad is bias.grad is other.grad is None


def test_a_gradient_on_another_device_is_refused(on_other_device):
    function = returning(lambda c: (on_other_device(c), None, None))
    with pytest.raises(RuntimeError, match=r"argument 0 \(x\) is on other:1, but .* is on cpu"):
        function.apply(leaf(5), leaf(5), 2).sum().backward()


def test_built_in_rules_are_checked_too():
    x = leaf(2, 3)
    y = record("faulty", x._array, ("input", x, lambda c: c.sum(0)))
    with pytest.raises(RuntimeError, match=r"faulty: the gradient for input has shape \(3,\), but input .* \(2, 3\)"):
        y.sum().backward()


@pytest.mark.parametrize(
    "change", [lambda x: x.add_(1), lambda x: x[0].zero_(), lambda x: F.dropout(x.detach(), inplace=True)]
)
@pytest.mark.parametrize("use", [lambda x: F.conv1d(x, leaf(1, 2, 2)), lambda x: x * x, lambda x: Root.apply(x, x)[0]])
def test_changing_a_saved_tensor_is_an_error(use, change):
    x = leaf(1, 2, 3) * 2
    y = use(x)
    change(x)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def test_changing_a_tensor_that_was_not_needed_is_fine():
    x = leaf(2)
    y = x * 3
    z = y * 2
    y.add_(1)
    assert grad((y + z).sum(), x)[0].tolist() == [9, 9]


def test_a_leaf_changes_in_place_only_under_no_grad():
    x = leaf(2)
    for target in (x, x[0]):
        with pytest.raises(RuntimeError, match="no_grad"):
            target.add_(1)
    with cd.no_grad():
        x -= 3
    assert (x.tolist(), x.is_leaf, x.requires_grad) == ([-2, -2], True, True)


def test_a_view_from_no_grad_cannot_carry_a_gradient_to_its_base():
    base = cd.zeros(2, dtype=cd.float64)
    with cd.no_grad():
        view = base[:1]
    with pytest.raises(RuntimeError, match="made under no_grad"):
        view.add_(leaf(1))


def test_gradients_accumulate_in_memory_of_their_own():
    a, b, cotangent = leaf(2), leaf(2), cd.ones(2, dtype=cd.float64)
    (a + b).backward(cotangent)
    (a + a).backward(cotangent)
    assert (a.grad.tolist(), b.grad.tolist(), cotangent.tolist()) == ([3, 3], [1, 1], [1, 1])


def test_backward_to_some_inputs_and_grad_of_an_intermediate():
    a, b = leaf(), leaf()
    middle = a * 2
    y = middle * middle * b
    assert [g.item() for g in grad(y, [middle, a], retain_graph=True)] == [4, 8]
    y.backward(inputs=b)
    assert (a.grad, b.grad.item()) == (None, 4)


def test_only_the_gradients_asked_for_are_computed(monkeypatch):
    x, w = leaf(1, 2, 5), leaf(3, 2, 2)
    monkeypatch.setattr(HOST, "conv_weight_grad", None)
    assert grad(F.conv1d(x, w).sum(), x)[0][0, 0].tolist() == [3, 6, 6, 6, 3]


def test_a_gradient_known_to_be_zero_runs_no_kernel_and_is_not_unused(monkeypatch):
    x, w, bias = leaf(1, 2, 5), leaf(3, 2, 2), leaf(3)
    (slope,) = grad(F.relu(F.conv1d(x, w, bias)).sum(), x, create_graph=True)
    for kernel in ("conv_input_grad", "conv_weight_grad"):
        monkeypatch.setattr(HOST, kernel, None)
    by_x, by_bias = grad(slope.sum(), [x, bias])
    assert (by_x.tolist(), by_bias.tolist()) == ([[[0] * 5] * 2], [0] * 3)


def test_a_second_pass_needs_retain_graph():
    x = leaf()
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()
    assert x.grad.item() == 4


def test_unused_inputs():
    x, unused = leaf(), leaf(2)
    with pytest.raises(RuntimeError, match="do not depend on input 1"):
        grad(x * 2, [x, unused])
    assert grad(x * 2, [x, unused], allow_unused=True)[1] is None
    assert grad(x * 2, unused, materialize_grads=True)[0].tolist() == [0, 0]


def test_grad_mode_nests_decorates_and_belongs_to_its_thread():
    x, seen = leaf(), []
    with cd.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append(cd.enable_grad()(lambda: x * 2)().requires_grad)
        seen.append((x * 2).requires_grad)
    assert seen == [True, True, False]
    assert cd.is_grad_enabled()


def test_a_deep_graph_differentiates_and_is_freed():
    x = y = leaf()
    for _ in range(20_000):
        y = -y + x * 0
    y.backward()
    first = weakref.ref(x)
    assert x.grad.item() == 1
    del x, y
    assert first() is None


class Root(Function):
    """Saves an input and an output, and has outputs of every kind."""

    @staticmethod
    def forward(a, b):
        return a.sqrt() * b, a.sqrt(), a * 0, "label"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1], output[1], None)
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx, first, second, _constant, _label):
        b, root, _ = ctx.saved_tensors
        return (first * b + second) / (2 * root), first * root


def test_a_custom_function_with_several_outputs():
    inputs = [(cd.rand(3, dtype=cd.float64) + 1).requires_grad_() for _ in range(2)]
    outputs = Root.apply(*inputs)
    assert [output.requires_grad for output in outputs[:3]] == [True, True, False]
    assert outputs[3] == "label"
    assert gradcheck(Root.apply, inputs)
    assert gradgradcheck(Root.apply, inputs)


class Double(Function):
    @staticmethod
    def forward(ctx, x, in_place):
        if in_place:
            ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * 2, None


def test_a_custom_function_may_work_in_place():
    def function(x):
        y = x * x
        Double.apply(y[1:], True)
        return y

    assert gradcheck(function, leaf(3))


def test_returning_an_input_leaves_its_history_alone():
    x = leaf()
    assert grad(Double.apply(x, False) + x, x)[0].item() == 3
    assert x.is_leaf
    y = x * 1
    alias = Double.apply(y, False)
    y.mul_(5)
    with pytest.raises(RuntimeError, match="returned a view of its input"):
        alias.backward()


@pytest.mark.parametrize("order", [0, 1, 2])
def test_a_graph_frees_its_buffers_without_the_cycle_collector(order, monkeypatch):
    live = weakref.WeakSet()

    class Watched:
        def __init__(self, size, allocate=HOST.allocate):
            self.memory = allocate(size)
            self.address = self.memory.address
            live.add(self)

    def compute():
        x, w = leaf(1, 2, 6), leaf(2, 2, 3)
        y = F.dropout(F.relu(F.conv1d(x, w))[..., 1:], 0.1) + 1
        y[0].mul_(2)
        result = Root.apply(y.sqrt(), y)[0].sum()
        for _ in range(order):
            result = (grad(result, x, create_graph=True)[0] ** 2).sum()
        return result

    monkeypatch.setattr(HOST, "allocate", Watched)
    gc.disable()
    try:
        result = compute()
        assert len(live) > 3
        del result
        assert not live
    finally:
        gc.enable()


def test_backward_frees_saved_tensors_while_the_result_lives():
    values = np.ones(4)
    watcher, loss = weakref.ref(values), (leaf(4) * values).sum()
    del values
    assert watcher() is not None
    loss.backward()
    assert watcher() is None


@pytest.mark.parametrize("data", [cd.ones(1000), cd.ones(1), cd.ones(3).double()], ids=["larger", "smaller", "double"])
@pytest.mark.parametrize("use", [lambda x: x * x, lambda x: x + 1], ids=["saved", "not saved"])
def test_replacing_a_leafs_data_before_the_backward_pass_is_an_error(use, data):
    x = cd.ones(3, requires_grad=True)
    loss = use(x).sum()
    x.data = data
    with pytest.raises(RuntimeError, match=r"has since been given data|whose data was replaced"):
        loss.backward()
    assert x.grad is None


def test_a_leafs_own_grad_may_be_the_gradient():
    a, b = cd.ones(2, requires_grad=True), cd.ones(2, requires_grad=True)
    a.grad, b.grad = cd.ones(2), cd.zeros(2)
    (a + b).backward(a.grad)
    assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [1, 1])


@pytest.mark.parametrize("name", ["add_", "sub_", "mul_", "div_"])
def test_a_recorded_write_in_place_checks_its_other_operand_too(name):
    y = cd.ones(3, requires_grad=True) * 1
    with pytest.raises(ValueError, match=r"\(2, 3\) does not broadcast to \(3,\)"):
        getattr(y, name)(cd.full((2, 3), 5.0))
    assert y.tolist() == [1, 1, 1]


@pytest.mark.parametrize("shapes", [((2, 3, 4, 5), (2, 3, 5, 6)), ((4, 5), (3, 5, 6))])
def test_a_batched_products_operands_may_change_before_its_backward_pass(shapes):
    def gradients(changes):
        cd.manual_seed(0)
        leaves = [cd.randn(*shape, requires_grad=True) for shape in shapes]
        a, b = (each * 1 for each in leaves)
        total = (a @ b).square().sum()
        if changes:
            a.mul_(2), b.mul_(3)
        return cd.autograd.grad(total, leaves)

    assert all(map(cd.equal, gradients(True), gradients(False)))


def test_once_differentiable_refuses_a_second_derivative():
    class Cube(cd.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        @cd.autograd.function.once_differentiable
        def backward(ctx, grad):
            return grad * 3 * ctx.saved_tensors[0] ** 2

    x = cd.tensor(2.0, requires_grad=True)
    (slope,) = cd.autograd.grad(Cube.apply(x), x, create_graph=True)
    assert slope.item() == 12
    with pytest.raises(RuntimeError, match="Cube: it is marked once_differentiable"):
        cd.autograd.grad(slope + x, x)


def test_set_grad_enabled_is_a_call_a_block_and_a_decorator():
    inside = cd.set_grad_enabled(False)(cd.is_grad_enabled)
    assert (inside(), cd.is_grad_enabled()) == (False, True)
    with cd.set_grad_enabled(False):
        assert not cd.is_grad_enabled()
        cd.set_grad_enabled(True)
        assert cd.is_grad_enabled()
    assert cd.is_grad_enabled()
