"""Ctrl-C leaves every mode and setting as it was, and no lock held."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
from cases import python
from convdrop import diagnostics, nn
from convdrop.autograd import Function, gradcheck
from convdrop.autograd.function import once_differentiable
from convdrop.func import functional_call
from devices import driver_count
from interrupts import at_every_point, require_whole_with_blocks
from programs import needs_posix


@pytest.fixture(autouse=True)
def _no_collections():
    """The finalisers of other tests' garbage would swallow an interrupt."""
    gc.disable()
    with cd.enable_grad():
        yield
    gc.enable()


class Twice(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return cotangent * 2


def leaf():
    return cd.ones(2, requires_grad=True)


def block():
    with cd.no_grad(), cd.enable_grad(), cd.no_grad():
        cd.is_grad_enabled()


def set_in_a_block():
    with cd.set_grad_enabled(False):
        cd.is_grad_enabled()


def write_to_a_view():
    out = cd.zeros(2, 2)
    row = out[0]
    out[1] = leaf()
    return row.grad_fn


PROGRAMS = {
    "block": block,
    "set_grad_enabled": set_in_a_block,
    "decorator": cd.no_grad()(cd.is_grad_enabled),
    "backward": lambda: Twice.apply(leaf()).backward(cd.ones(2)),
    "grad": lambda: cd.autograd.grad(leaf()[0], leaf(), allow_unused=True),
    "write to a view": write_to_a_view,
    "tensor": lambda: cd.tensor([1e300]),
    "draw": lambda: F.dropout(cd.rand(2)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_modes_are_restored_and_locks_released(name):
    errors = np.geterr()

    def check():
        assert cd.is_grad_enabled()
        # Before 2.0, NumPy keeps this in the thread, and only Python code can restore it.
        assert np.geterr() == errors or np.lib.NumpyVersion(np.__version__) < "2.0.0"

    try:
        assert at_every_point(PROGRAMS[name], check) > 2
    finally:
        np.seterr(**errors)
    # Nothing here releases a lock twice, so one that any of the runs had kept would still be held.
    other = ThreadPoolExecutor(1)
    other.submit(lambda: (cd.rand(1) * leaf()).sum().backward()).result(timeout=30)
    other.shutdown()


def test_grad_mode_objects_still_work_outside_a_with_statement():
    with ExitStack() as stack:
        stack.enter_context(cd.set_grad_enabled(False))
        assert not cd.is_grad_enabled()
    assert cd.is_grad_enabled()
    decorated = cd.set_grad_enabled(False)(cd.is_grad_enabled)
    assert (cd.is_grad_enabled(), decorated(), cd.is_grad_enabled()) == (True, False, True)
    cd.set_grad_enabled(False)
    assert not cd.is_grad_enabled()


def test_functional_call_puts_every_tensor_back():
    model = nn.Identity()
    model.first, model.second = own = nn.Parameter(leaf()), nn.Parameter(leaf())
    others = {"first": leaf(), "second": leaf()}

    def check():
        assert list(map(id, model.parameters())) == list(map(id, own))

    assert at_every_point(lambda: functional_call(model, others, 1), check) > 10


def test_gradcheck_puts_its_input_back():
    x = cd.ones((), dtype=cd.float64, requires_grad=True)

    def check():
        assert (x.item(), cd.is_grad_enabled()) == (1, True)

    assert at_every_point(lambda: gradcheck(cd.clone, x), check, step=5) > 10


def test_check_same_bits_puts_the_thread_count_back():
    cd.set_num_threads(2)
    x = np.ones(1, np.float32)

    def check():
        assert cd.get_num_threads() == 2

    assert at_every_point(lambda: diagnostics.check_same_bits(abs, x, batched=False, threads=[3]), check, step=3) > 10


@pytest.mark.parametrize(
    "write",
    [lambda x: x.mul_(5), lambda x: x.fill_(5), lambda x: x.__setitem__([0], 5)],
    ids=["mul_", "fill_", "index"],
)
def test_a_write_that_is_cut_short_still_counts(write):
    x, w = cd.ones(1), cd.ones(1, requires_grad=True)
    products = [w * x]

    def check():
        if x.item() != 1:
            with pytest.raises(RuntimeError, match="changed in place"):
                products[0].backward()
        products[0] = w * x.fill_(1)

    assert at_every_point(lambda: write(x), check) > 10


@pytest.mark.stand_in
def test_no_cuda_context_stays_pushed(cuda):
    x, pushed = cd.ones(2), driver_count("pushed contexts")

    def program():
        (x.to(cuda) * 2).cpu()
        cd.cuda.synchronize()

    def check():
        assert driver_count("pushed contexts") == pushed

    assert at_every_point(program, check) > 50


REAL_SIGNALS = """
import random, signal, sys, convdrop as cd
signal.signal(signal.SIGALRM, signal.default_int_handler)
x, moments, stuck = cd.ones(2, device=sys.argv[1], requires_grad=True), random.Random(0), 0
(-x).backward(x.detach()), (-x).backward(x.detach())
for _ in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 3e-4))
        for _ in range(100):
            (-x).backward(x.detach())
            for _ in range(20):
                with cd.no_grad(), cd.set_grad_enabled(False):
                    pass
    except KeyboardInterrupt:
        stuck += not cd.is_grad_enabled()
        cd.set_grad_enabled(True)
print(stuck)
"""


def assert_survives_real_signals(device):
    require_whole_with_blocks()
    result = python("-c", REAL_SIGNALS, device)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


@needs_posix
def test_real_signals_leave_grad_mode_on():
    assert_survives_real_signals("cpu")


def test_real_signals_leave_a_clean_exit_on_cuda(cuda):
    assert_survives_real_signals(cuda)
