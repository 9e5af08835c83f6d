"""`__cuda_array_interface__` and the primary context, with PyCUDA's own arrays as the other library."""

import gc
import itertools
import weakref

import numpy as np
import pytest

import convdrop as cd
from cases import assert_same_bits
from convdrop._backend.cuda.driver import keep_for_good, wait_for_stream
from devices import Foreign, driver_count, queue_of

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)
NON_BLOCKING = 1


@pytest.fixture
def pycuda(cuda):
    """`pycuda.driver`, with the last device's primary context current, as another library would retain it."""
    context = queue_of(f"cuda:{cd.cuda.device_count() - 1}").context
    handle = context.pycuda.Device(context.device.index)
    own = handle.retain_primary_context()
    own.push()
    yield context.pycuda
    gc.collect()
    assert context.pycuda.Context.get_current() == own
    own.pop()
    keep_for_good(own)


def to_gpu(values):
    from pycuda import gpuarray

    return gpuarray.to_gpu(values)


def test_import_shares_memory_and_finds_its_device(pycuda):
    theirs = to_gpu(VALUES)
    view = Foreign(theirs, theirs.ptr + 4 * 23, (3, 4), np.float32, (-8, -24))
    ours = cd.as_tensor(view)
    assert (ours.device, ours.stride()) == (f"cuda:{cd.cuda.device_count() - 1}", (-2, -6))
    assert_same_bits(ours * 1, VALUES.T[::-2, ::-1])
    cd.as_tensor(theirs).mul_(2)
    assert_same_bits(theirs.get(), 2 * VALUES)
    alive = weakref.ref(view)
    del view
    assert alive() is not None
    del ours
    assert alive() is None


def test_export_shares_memory_with_its_strides(pycuda):
    from pycuda import gpuarray

    ours = cd.from_numpy(VALUES).to(f"cuda:{cd.cuda.device_count() - 1}")
    fields = ours.t()[1:].__cuda_array_interface__
    address = ours.__cuda_array_interface__["data"][0]
    assert fields == {
        "version": 3,
        "data": (address + 4, False),
        "shape": (5, 4),
        "strides": (4, 24),
        "typestr": "<f4",
        "stream": 1,
    }
    gpuarray.GPUArray(ours.shape, np.float32, gpudata=address).set(-VALUES)
    assert_same_bits(ours, -VALUES)
    assert not hasattr(cd.ones(2), "__cuda_array_interface__")


def test_import_waits_for_the_producers_stream(pycuda):
    theirs, stream = to_gpu(VALUES), pycuda.Stream(NON_BLOCKING)
    pycuda.Context.synchronize()
    pycuda.memset_d32_async(theirs.ptr, 0, VALUES.size, stream)
    assert not cd.as_tensor(Foreign(theirs, theirs.ptr, VALUES.shape, np.float32, stream=stream.handle)).any().item()


@pytest.mark.stand_in
def test_the_host_waits_only_when_it_lets_go_of_another_streams_array(pycuda):
    theirs, stream = to_gpu(VALUES), pycuda.Stream(NON_BLOCKING)
    pycuda.memset_d32_async(theirs.ptr, 0, VALUES.size, stream)
    assert_same_bits(cd.as_tensor(Foreign(theirs, theirs.ptr, VALUES.shape, np.float32)), VALUES, "not yet cleared")
    gc.collect()
    before = driver_count("synchronizations"), driver_count("copies")
    ours = cd.as_tensor(Foreign(theirs, theirs.ptr, VALUES.shape, np.float32, stream=stream.handle))
    assert (driver_count("synchronizations"), driver_count("copies")) == before
    del ours
    assert driver_count("synchronizations") == before[0] + 1


def test_read_only_and_empty_arrays(pycuda):
    theirs = to_gpu(VALUES)
    with pytest.raises((ValueError, RuntimeError), match="read-only"):
        cd.as_tensor(Foreign(theirs, theirs.ptr, VALUES.shape, np.float32, read_only=True)).mul_(2)
    assert cd.as_tensor(Foreign(None, 0, (0, 3), np.float32)).device == "cuda:0"


def test_bad_descriptions_are_refused(cuda):
    ours = cd.ones(8, device=cuda)
    address = ours.__cuda_array_interface__["data"][0]
    for array, message in [
        (Foreign(VALUES, VALUES.ctypes.data, (4,), np.float32), "is on no CUDA device"),
        (Foreign(None, 0, (4,), np.float32), "is on no CUDA device"),
        (Foreign(ours, address + 2, (4,), np.float32), "multiples of 4 bytes"),
        (Foreign(ours, address, (4,), np.float32, stream=0), "stream is 0"),
        (Foreign(ours, address, (2, 2), np.float32, (4,)), "one for each axis"),
        (Foreign(ours, address, (4,), np.float16), "float16 is not supported"),
        (Foreign(ours, address, (4,), np.float32, mask=ours), "has a mask"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            cd.as_tensor(array)


class WithoutStream(Foreign):
    """As PyTorch's, its interface is version 2 and does not name the stream that has work pending."""

    def __init__(self, pycuda):
        self.pycuda, self.stream, theirs = pycuda, pycuda.Stream(NON_BLOCKING), to_gpu(VALUES)
        super().__init__(theirs, theirs.ptr, VALUES.shape, np.float32, version=2)
        pycuda.Context.synchronize()
        pycuda.memset_d32_async(theirs.ptr, 0, VALUES.size, self.stream)


class LikePyTorch(WithoutStream):
    def __dlpack__(self, *, stream=None):
        assert stream == 1
        with_ours = self.pycuda.Context.get_device() == self.pycuda.Device(cd.cuda.device_count() - 1)
        assert with_ours, "PyTorch exports only from the current device"
        wait_for_stream(self.stream.handle)


class Declining(WithoutStream):
    def __dlpack__(self, *, stream=None):
        raise BufferError("cannot export")


@pytest.mark.parametrize(
    ("kind", "share"),
    [
        *itertools.product([LikePyTorch, Declining], [cd.from_dlpack, cd.as_tensor, cd.tensor]),
        (LikePyTorch, lambda array: cd.from_dlpack(array, copy=True)),
        (LikePyTorch, lambda array: cd.from_dlpack(array, device="cpu")),
        (LikePyTorch, lambda array: cd.as_tensor(array, cd.float64, "cuda:0")),
        (WithoutStream, cd.as_tensor),
    ],
)
def test_import_waits_for_a_stream_that_the_interface_does_not_name(pycuda, kind, share):
    theirs = kind(pycuda)
    assert not share(theirs).any().item()


@pytest.mark.stand_in
def test_dlpack_orders_the_import_without_making_the_host_wait(pycuda):
    theirs = LikePyTorch(pycuda)
    gc.collect()
    before = driver_count("synchronizations")
    with queue_of("cuda:0").context:
        ours = cd.from_dlpack(theirs)
    assert driver_count("synchronizations") == before
    del ours
    assert driver_count("synchronizations") == before + 1


def test_a_write_through_a_round_trip_is_noticed(cuda):
    x = cd.ones(3, device=cuda)
    for share in (
        cd.from_dlpack,
        lambda x: cd.as_tensor(Foreign(x, x.__cuda_array_interface__["data"][0], (3,), "f4")),
    ):
        y = (cd.ones(3, device=cuda, requires_grad=True) * x).sum()
        share(x).mul_(5)
        with pytest.raises(RuntimeError, match="changed in place"):
            y.backward()


def test_dlpack_makes_no_copy_between_devices_that_is_forbidden(cuda):
    with pytest.raises(ValueError, match="is on cuda:0, not cpu, so it needs a copy"):
        cd.from_dlpack(cd.ones(1, device=cuda), device="cpu", copy=False)
    with pytest.raises(BufferError, match="the CPU needs a copy"):
        cd.ones(1, device=cuda).__dlpack__(dl_device=(1, 0), copy=False)
