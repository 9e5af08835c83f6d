"""Arrays as users have them, sizes at and past the limits, and processes."""

import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import convdrop as cd
import convdrop.nn.functional as F
import training
from cases import assert_same_bits, python
from convdrop._backend import settings

X = np.random.default_rng(0).standard_normal((2, 3, 6, 20)).astype(np.float32)
W = X.reshape(-1)[:54].reshape(2, 3, 3, 3).copy()
USES = {
    "conv2d": lambda x: F.conv2d(x, W, stride=[np.int64(1), 2], padding=np.uint8(1)),
    "dropout": lambda x: F.dropout(x, np.float32(0.25), np.True_, generator=cd.Generator(np.int32(1))),
    "max_pool2d": lambda x: F.max_pool2d(x, np.array([2, 3])),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "linear": lambda x: F.linear(x, X[0, 0]),
    "gelu": F.gelu,
}


def mapped(path):
    X.tofile(path)
    return np.memmap(path, X.dtype, "r", shape=X.shape)


@pytest.mark.parametrize("name", USES)
def test_read_only_mapped_unaligned_and_fortran_arrays_work(name, tmp_path):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)
    for array in (np.broadcast_to(X, X.shape), mapped(tmp_path / "x"), unaligned, np.asfortranarray(X)):
        assert_same_bits(USES[name](array), USES[name](X))


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(
    ("dtype", "cause"),
    [
        (">f4", r">f4 \(byte-swapped\).*np.float32"),
        ("f2", "float16.*np.float32"),
        ("u1", r"uint8.*\.float\(\)"),
        ("u2", "uint16"),
        ("c8", "complex64"),
    ],
)
def test_other_dtypes_get_their_cause_and_cure(name, dtype, cause):
    with pytest.raises(TypeError, match=f"{name}: input has dtype {cause}"):
        USES[name](np.abs(X).astype(dtype))


def test_tensor_converts_them_all():
    for dtype in (">f4", "f2", "u1", ">i2"):
        assert cd.tensor(np.arange(3).astype(dtype), dtype=cd.float32).tolist() == [0, 1, 2]


def test_the_most_axes():
    x = cd.arange(2.0**12).view(*[2] * 12, *[1] * 20).permute(*range(31, -1, -1))
    assert (x + x[..., :1]).sum(list(range(0, 32, 2))).sum().item() == 2 * sum(range(2**12)) - 2**22


HUGE = [
    "cd.zeros(2**33)",
    "cd.randn(2**20, 2**20)",
    "cd.ones(2**59)",
    "cd.zeros(2**40, 2**40)",
    "cd.arange(10**12)",
    "cd.eye(2**31)",
    "cd.randperm(2**40)",
    "one.expand(1, 1, 2**25, 2**25) + 1",
    "one.repeat(2**20, 2**20, 2**20, 2**20)",
    "F.pad(one, (2**40, 0), 'circular')",
    "F.pad(one, (2**62, 2**62))",
    "F.conv2d(one, one, padding=2**20)",
    "F.conv_transpose2d(one.expand(1, 1, 9, 9), one, stride=2**31 - 1)",
    "F.adaptive_avg_pool2d(one, 2**30)",
    "F.avg_pool2d(one.expand(1, 1, 2**29, 2**29), 3, 1, 1, count_include_pad=False)",
    "one[0, 0].expand(2**20, 1) @ one[0, 0].expand(1, 2**20)",
    "cd.nn.Linear(2**30, 2**30)",
]
UNDER_A_CAP = """
import resource, sys
import convdrop as cd, convdrop.nn.functional as F
one = cd.ones(1, 1, 1, 1)
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**30, -1))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for expression in sys.argv[1:]:
    try:
        eval(expression)
    except (MemoryError, ValueError) as error:
        print(error)
    assert F.conv2d(cd.ones(2, 8, 64, 64), cd.ones(8, 8, 3, 3)).mean().item() == 72
kept = []
try:
    while True:
        kept.append(cd.ones(2**22))
except MemoryError:
    del kept
print(cd.ones(2**27 + 2**26).sum().item())
"""


def test_a_size_that_cannot_be_held_is_a_quick_error_and_the_library_goes_on():
    result = python("-c", UNDER_A_CAP, *HUGE, OMP_NUM_THREADS="2")
    *messages, last = result.stdout.splitlines()
    assert (result.returncode, len(messages), last) == (0, len(HUGE), f"{2.0**27 + 2**26}"), result.stderr
    assert [text for text in messages if " allocate " not in text and "out of range" not in text] == []


@pytest.mark.slow
def test_a_tensor_of_over_2_to_the_31_elements():
    rows, length = 2**11 + 1, 2**20
    x = cd.ones(rows, 1, length)
    assert x.numel() > 2**31
    x[-1, 0, -1] = 3
    assert (x.sum(2)[-1].item(), x.argmax().item()) == (length + 2, x.numel() - 1)
    F.dropout(x, 0.5, inplace=True, generator=cd.Generator(0))
    tail = cd.ones(1, 1, length)
    tail[0, 0, -1] = 3
    F.dropout(tail, 0.5, inplace=True, generator=cd.Generator(0), sample_offset=rows - 1)
    assert cd.equal(x[-1:], tail)
    signal, w = x.view(1, 1, -1), cd.randn(1, 1, 16)
    for function in (lambda x: F.conv1d(x, w, stride=16), lambda x: F.max_pool1d(x, 16)):
        assert cd.equal(function(signal)[..., -length // 16 :], function(tail))
    assert cd.equal(x.mul_(0.3)[[rows - 1]], tail * 0.3)


def short_run(steps):
    cd.set_num_threads(2)
    return training.train(training.start(), steps), F.conv2d(np.tile(X, (20, 1, 9, 1)), W).tobytes()


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_worker_processes_get_the_same_bits(method):
    expected = short_run(2)
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(short_run, [2]).get(120) == expected
        assert pool.apply_async(cd.neg, [cd.arange(3)]).get(120).tolist() == [0, -1, -2]


@pytest.mark.parametrize(
    ("variable", "cpus", "quota", "expected"),
    [("", 6, None, 6), ("", 6, 2, 2), ("", 1, 4, 1), ("9", 6, 2, 9), ("many", 6, None, 6), ("0", 6, 3, 3)],
)
def test_the_default_thread_count(variable, cpus, quota, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(cpus))
    monkeypatch.setattr(settings.machine, "count_cores", len)
    monkeypatch.setattr(settings.machine, "cpu_quota", lambda: quota)
    assert settings.default_threads() == expected


def test_a_real_affinity_mask_is_respected():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert (
        python("-c", f"{pin}; import convdrop; print(convdrop.get_num_threads())", OMP_NUM_THREADS="").stdout == "1\n"
    )


LOOP = """
import signal, convdrop as cd
signal.signal(signal.SIGINT, signal.default_int_handler)
model = cd.nn.Conv2d(32, 32, 3)
optimizer, x = cd.optim.Adam(model.parameters()), cd.randn(8, 32, 56, 56)
try:
    print("training", flush=True)
    for step in range(10**9):
        model(x).square().mean().backward()
        optimizer.step()
except KeyboardInterrupt:
    print(cd.is_grad_enabled(), model(x).isfinite().all().item())
"""


def test_ctrl_c_stops_a_training_loop():
    with subprocess.Popen([sys.executable, "-c", LOOP], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "training\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "True True\n"
        finally:
            process.kill()
