import pytest

import convdrop as cd
from convdrop._backend import HOST
from convdrop._backend.cpu import CpuBackend
from convdrop._backend.protocol import Device
from convdrop._native import runtime


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=1, help="run this many times more cases in the property tests")


@pytest.fixture
def seeds(request):
    """seeds(n) is the range of seeds for a property test of n cases."""
    return lambda count: range(count * request.config.getoption("--rounds"))


@pytest.fixture(autouse=True)
def _restore_settings():
    isa, threads, budget = runtime.get_isa(), cd.get_num_threads(), HOST.budget
    yield
    runtime.set_isa(isa)
    cd.set_num_threads(threads)
    HOST.budget = budget


@pytest.fixture(params=runtime.available_isas())
def isa(request):
    runtime.set_isa(request.param)
    return request.param


@pytest.fixture(params=runtime.available_isas())
def device(request):
    """Each instruction set of the CPU, and each other device. Gives the name to pass to `to`."""
    runtime.set_isa(request.param)
    return "cpu"


@pytest.fixture(params=[1, 2, 7], ids=lambda count: f"{count}threads")
def threads(request):
    cd.set_num_threads(request.param)
    return request.param


@pytest.fixture
def on_other_device():
    """Gives a tensor's values a second backend, as a GPU's would have."""
    backend = CpuBackend()
    backend.device = Device("other:1")

    def move(tensor):
        moved = tensor.detach().clone()
        moved._array.storage.backend = backend
        return moved

    return move
