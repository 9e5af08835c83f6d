import os
import sys

import pytest

import convdrop as cd
from convdrop._backend import HOST
from convdrop._backend.cpu import CpuBackend
from convdrop._backend.cuda import devices as cuda_devices
from convdrop._backend.cuda.launch import Budget
from convdrop._backend.protocol import Device
from convdrop._native import runtime
from devices import is_stand_in

# Otherwise `from_pretrained` of transformers wants to fetch kernels of its own.
os.environ["USE_HUB_KERNELS"] = "0"

MARKERS = {
    "cuda": "needs a CUDA device, real or the stand-in; set on every test that gets one from a fixture",
    "stand_in": "needs the stand-in of tools/hostcuda",
    "nvcc": "needs nvcc, and no device",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The CPU's thread count means nothing to a GPU.
    items[:] = [
        item for item in items if parameter(item, "device") != "cuda" or parameter(item, "threads") in (None, 1)
    ]
    for item in items:
        if "cuda" in item.fixturenames or parameter(item, "device") == "cuda":
            item.add_marker("cuda")
    items.sort(key=lambda item: item.get_closest_marker("early") is None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Under CONVDROP_REQUIRE_CUDA=1 a skip is a failure. Only a real GPU may skip what does not fit it."""
    report = yield
    required = os.environ.get("CONVDROP_REQUIRE_CUDA") == "1" and any(map(item.get_closest_marker, MARKERS))
    if required and report.skipped and (not cd.cuda.is_available() or is_stand_in()):
        report.outcome, report.longrepr = "failed", f"CONVDROP_REQUIRE_CUDA=1, but: {report.longrepr[2]}"
    return report


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=1, help="run this many times more cases in the property tests")


@pytest.fixture
def seeds(request):
    """seeds(n) is the range of seeds for a property test of n cases."""
    return lambda count: range(count * request.config.getoption("--rounds"))


@pytest.fixture(autouse=True)
def _restore_settings():
    isa, threads, tuning = runtime.get_isa(), cd.get_num_threads(), HOST.tuning
    torch = sys.modules.get("torch")  # Only the tests that need it import it.
    torch_threads = torch and torch.get_num_threads()
    yield
    if torch and torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)
    runtime.set_isa(isa)
    cd.set_num_threads(threads)
    HOST.tuning = tuning


@pytest.fixture(params=runtime.available_isas())
def isa(request):
    runtime.set_isa(request.param)
    return request.param


@pytest.fixture
def cuda(request):
    """The name of the first CUDA device."""
    if reason := cuda_devices.why_unavailable():
        pytest.skip(f"CUDA is not available: {reason} With nvcc, tools/hostcuda/run needs no GPU.")
    if request.node.get_closest_marker("stand_in") and not is_stand_in():
        pytest.skip("this is a real GPU, not the stand-in")
    yield "cuda:0"
    for backend in cuda_devices.started.values():
        backend.queue.budget = Budget()


@pytest.fixture(params=[*runtime.available_isas(), "cuda"])
def device(request):
    """Each instruction set of the CPU, and each other device. Gives the name to pass to `to`."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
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
