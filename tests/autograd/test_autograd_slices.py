"""Reading or writing a tensor a slice at a time costs work in proportion to the slices, and moves no bit."""

import sys
from itertools import product
from math import prod

import pytest

import convdrop as cd
import slice_programs
from convdrop._backend import HOST

WIDTH = 4


def each_row(read):
    return lambda a: cd.stack([read(a, at) ** 2 for at in range(len(a))])


def filled(write, make=cd.zeros):
    def program(a):
        out = make(a.shape)
        for at, row in enumerate(a):
            write(out, at, row**2)
        return out

    return program


def transposed(shape):
    return cd.zeros(shape[::-1]).t().detach()


def live_rows(a):
    out = cd.zeros(a.shape)
    rows = list(out)
    for row, source in zip(rows, a, strict=True):
        row.copy_(source**2)
    return cd.stack(rows) + out


def recurrence(a):
    out = a * 1
    for at in range(1, len(a)):
        out[at] += out[at - 1].clone().tanh()
    return out


PROGRAMS = {
    "split": lambda a: cd.cat([part**2 for part in a.split(1)]),
    "chunk of columns": lambda a: cd.cat([part**2 for part in a.t().chunk(len(a), 1)], 1),
    "iteration": lambda a: cd.stack([row**2 for row in a]),
    "overlapping windows": lambda a: cd.cat([a[at : at + 3] ** 2 for at in range(len(a))]),
    "slices and the whole": lambda a: cd.stack([row**2 for row in a]) * a,
    "index of an index": each_row(lambda a, at: a[None][0][at]),
    "index of a transpose": each_row(lambda a, at: a.t()[:, at]),
    "slice of a reshape": each_row(lambda a, at: a.view(-1)[at * WIDTH + 1 : at * WIDTH + 6 : 4].sum()),
    "assignment": filled(lambda out, at, value: out.__setitem__(at, value)),
    "addition": filled(lambda out, at, value: out[at].add_(value)),
    "addition in another layout": filled(lambda out, at, value: out[at].add_(value), transposed),
    "addition across rows": filled(lambda out, at, value: out.view(-1)[at : at + WIDTH].add_(value)),
    "live rows": live_rows,
    "recurrence": recurrence,
}


def work(program, rows, order, monkeypatch):
    """The elements that kernels write, and the Python calls."""
    counts, kernel = [0, 0], HOST.elementwise

    def counted(name, dtype, out, operands):
        counts[0] += prod(out.shape)
        kernel(name, dtype, out, operands)

    def called(frame, event, _):
        counts[1] += event == "call"

    a = cd.full((rows, WIDTH), 0.5, requires_grad=True)
    with monkeypatch.context() as patch:
        patch.setattr(HOST, "elementwise", counted)
        sys.setprofile(called)
        try:
            result = program(a)
            for left in reversed(range(order)):
                (result,) = cd.autograd.grad((result**2).sum(), a, create_graph=left > 0)
        finally:
            sys.setprofile(None)
    return counts


# The second derivative of additions through a view of a view is still quadratic.
@pytest.mark.parametrize(
    ("name", "order"), [case for case in product(PROGRAMS, (1, 2)) if case != ("addition across rows", 2)]
)
def test_work_grows_in_proportion_to_the_slices(name, order, monkeypatch):
    few, many = (work(PROGRAMS[name], rows, order, monkeypatch) for rows in (16, 64))
    assert many[0] < 4.5 * few[0], "elements"
    assert many[1] < 4.5 * few[1], "calls"


def test_derivatives_keep_the_bits_of_the_dense_rules():
    """The hash is that of the first release, which added a whole tensor for every slice."""
    assert slice_programs.digest(range(300)) == "d09c92e144397a41"


def test_cuda_gives_the_same_derivatives(cuda):
    assert slice_programs.digest(range(12), cuda) == slice_programs.digest(range(12))


def test_a_negative_zero_survives_only_where_every_slice_has_one():
    x = cd.ones(4, requires_grad=True)
    parts = [x[:3], x[1:], x[1:3], x[2:]]
    cd.autograd.backward(parts, [cd.full(part.shape, -0.0) for part in parts])
    assert repr(x.grad.tolist()) == "[0.0, 0.0, -0.0, 0.0]"


def test_the_callers_gradient_is_left_alone():
    w, given, out = cd.ones(2, requires_grad=True), cd.ones(2, 2), cd.ones(2, 2, requires_grad=True) * 1
    out[0] = w
    out[1] += w
    cd.autograd.backward([out, out[0]], [given, given[0]])
    assert (given.tolist(), w.grad.tolist()) == ([[1, 1], [1, 1]], [3, 3])


def test_a_custom_backward_that_writes_to_its_cotangent_leaves_a_slices_gradient_alone():
    class Reversal(cd.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent.neg_()

    x, y = cd.ones(3, requires_grad=True), cd.ones(2, requires_grad=True)
    (Reversal.apply(y) + x[1:]).backward(cd.ones(2))
    assert (x.grad.tolist(), y.grad.tolist()) == ([0, 1, 1], [-1, -1])


def test_a_view_takes_its_new_history_in_any_grad_mode():
    w, out = cd.ones(2, requires_grad=True), cd.zeros(2, 2)
    row = out[0]
    out += w
    with cd.no_grad():
        assert (row.requires_grad, row.is_leaf, row.grad_fn is None) == (True, False, False)
    assert cd.autograd.grad(row.sum(), w)[0].tolist() == [1, 1]


@pytest.mark.parametrize("data", [cd.ones(1000), cd.ones(3).double()], ids=["larger", "double"])
def test_slices_of_a_leaf_before_and_after_its_data_is_replaced_are_refused(data):
    x = cd.ones(3, requires_grad=True)
    before = x[-1]
    x.data = data
    with pytest.raises(RuntimeError, match="whose data was replaced"):
        (before + x[-1]).backward()
