"""`record` and `diff` find where two runs part."""

import codecs
import inspect
import json
import os
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convdrop.torch as bridge
from convdrop.__main__ import _main
from convdrop._records import Record, Writer
from torch_cases import assert_identical, normal, small_network


@torch.library.custom_op("convdrop_tests::drifting", mutates_args=())
def drifting(x: torch.Tensor) -> torch.Tensor:
    """An operation that convdrop does not route, and whose last bit depends on the machine."""
    return x.nextafter(x + 1) if os.environ.get("PLAYED_MACHINE") else x.clone()


def program(cause=None, memory_format=torch.contiguous_format):
    model = small_network(p=0.2).to(memory_format=memory_format)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02 if cause == "rate" else 0.01)
    images, labels = normal(8, 3, 8, 8, dtype=torch.float32), torch.arange(8) % 5
    if cause == "sample":
        images.numpy()[5, 1, 2, 3] += 1
    for step, first in enumerate([4, 0] if cause == "order" else [0, 4]):
        x = images[first : first + 4] * 2  # sample, order
        rng = np.random.default_rng(None if cause == "numpy" else 0)
        x = x + torch.from_numpy(rng.standard_normal(x.shape, np.float32))  # numpy
        x = drifting(x)  # unrouted
        if cause == "bit" and step:
            model[5].weight.detach().numpy().view(np.int32)[0, 0, 0, 0] ^= 1
        if cause == "seed":
            torch.manual_seed(1)
        if cause == "path":
            x = -x
        logits = model(x.contiguous(memory_format=memory_format))  # bit, seed, path
        optimizer.zero_grad()
        F.cross_entropy(logits, labels[:4]).backward()
        optimizer.step()  # rate
    return list(model.state_dict().values())


def line_of(cause):
    lines, first = inspect.getsourcelines(program)
    return f"{__file__}:{next(at for at, line in enumerate(lines, first) if cause in line.partition('#')[2])}"


def recorded(path, function, *arguments, routed=True):
    with bridge.enabled() if routed else nullcontext(), bridge.record(path):
        function(*arguments)
    return path


@pytest.fixture
def diff(capsys):
    def run(*paths):
        with pytest.raises(SystemExit) as exit:
            _main(["diff", *map(str, paths)])
        return exit.value.code, "".join(capsys.readouterr())

    return run


INPUTS, ITSELF = "inputs already differed", "the operation itself is the cause"


@pytest.mark.parametrize("routed", [True, False])
@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("numpy", [INPUTS, "from NumPy"]),
        ("unrouted", [ITSELF, "convdrop_tests.drifting"]),
        ("sample", [INPUTS, "aten.mul"]),
        ("bit", [INPUTS, "in 5 (Conv2d)", "  weight:"]),
        ("order", [INPUTS, "aten.mul"]),
        ("seed", [INPUTS, "in 4 (Dropout)", "  generator:"]),
        ("rate", [INPUTS, "0.9999", "0.9998"]),
        ("path", ["different paths", "aten.neg"]),
    ],
)
def test_diff_names_the_line_of_a_planted_cause(cause, words, routed, tmp_path, diff, monkeypatch):
    first = recorded(tmp_path / "a", program, routed=routed)
    monkeypatch.setenv("PLAYED_MACHINE", "1" * (cause == "unrouted"))
    status, text = diff(first, recorded(tmp_path / "b", program, cause, routed=routed))
    assert (status, text.splitlines()[2]) == (1, f"  at {line_of(cause)}")
    assert [each for each in words if each not in text] == []


@pytest.mark.parametrize("routed", [True, False])
def test_equal_runs_agree_and_recording_changes_no_bit(routed, tmp_path, diff):
    results = []
    paths = [recorded(tmp_path / name, lambda: results.append(program()), routed=routed) for name in "ab"]
    assert diff(*paths)[0] == 0
    with bridge.enabled() if routed else nullcontext():
        assert_identical(results[0], program())


def test_routed_runs_agree_in_another_layout(tmp_path, diff):
    assert diff(recorded(tmp_path / "a", program), recorded(tmp_path / "b", program, None, torch.channels_last))[0] == 0


@pytest.mark.parametrize("routed", [True, False])
def test_a_gradient_is_traced_to_its_line_in_the_forward_pass(routed, tmp_path):
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.Linear(3, 2), nn.Tanh()))
    with bridge.enabled() if routed else nullcontext(), bridge.record(tmp_path / "a"):
        y, line = model(torch.ones(3, 3)), inspect.currentframe().f_lineno
        y.backward(torch.ones(3, 2))
    sites = [tuple(json.loads(each)[3:]) for each in (tmp_path / "a").read_text().splitlines()[1:-1]]
    tanh = f"the gradient of {'convdrop' if routed else 'aten'}.tanh in 1.1 (Tanh)"
    assert (tanh, f"{__file__}:{line}") in sites


def with_uninitialised_memory():
    torch.manual_seed(0)
    x = torch.empty(4000).index_fill_(0, torch.arange(2000), 1)
    x[2000:] = 2
    output, _ = nn.LSTM(4, 5)(x[:24].view(3, 2, 4))
    F.ctc_loss(output.log_softmax(2), torch.ones(2, 1, dtype=torch.long), [3, 2], [1, 1]).backward()
    list(torch.utils.data.DataLoader(x.view(8, 500), 2, shuffle=True, num_workers=2))


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_uninitialised_memory_and_workers_make_no_difference(tmp_path, diff):
    first = recorded(tmp_path / "a", with_uninitialised_memory, routed=False)
    junk = [torch.rand(size) for size in range(1, 5000, 7)]
    del junk
    assert diff(first, recorded(tmp_path / "b", with_uninitialised_memory, routed=False))[0] == 0


def test_a_file_that_was_cut_off_reads_up_to_its_last_whole_record(tmp_path, diff):
    whole, cut = recorded(tmp_path / "a", lambda: torch.ones(2).exp().sum()), tmp_path / "cut"
    text = whole.read_bytes()
    for length in range(text.index(b"\n") + 1, len(text) - 1):
        cut.write_bytes(text[:length])
        status, said = diff(whole, cut)
        count = min(text[:length].count(b"\n") - 1, 3)
        assert (status, "was cut off" in said, f" {count} operations" in said) == (count < 3, True, True)


def test_a_file_that_an_editor_has_saved_is_the_same_record(tmp_path, diff):
    first = recorded(tmp_path / "a", lambda: torch.ones(2).exp())
    (tmp_path / "b").write_bytes(codecs.BOM_UTF8 + first.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert diff(first, tmp_path / "b") == (0, "The runs agree in all 2 operations.\n")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: b"", "does not start as a record does"),
        (lambda text: codecs.encode(text, "zlib"), "does not start as a record does"),
        (lambda text: text.replace(b'"version": 1', b'"version": 2'), "version 2 of the format"),
        (lambda text: text.replace(b'"aten.ones"', b"7"), "line 2 of"),
        (lambda text: text.replace(b"\n[", b"\n\0["), "line 2 of"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_trouble(spoil, words, tmp_path, diff):
    first = recorded(tmp_path / "a", lambda: torch.ones(2).exp())
    if spoil:
        (tmp_path / "b").write_bytes(spoil(first.read_bytes()))
    status, text = diff(first, tmp_path / "b")
    assert (status, words in text) == (2, True)


@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_comparing_takes_constant_memory(count, tmp_path, diff):
    for name in "ab":
        writer = Writer(tmp_path / name, {})
        for at in range(count):
            result = name if at == count - 1 else str(at)
            writer.write(Record("aten.neg", {"self": f"float32 (8,) {at:016x}"}, [result], "", f"/{name}/train.py:7"))
        writer.close()
    diff(tmp_path / "a", tmp_path / "missing")
    tracemalloc.start()
    status, text = diff(tmp_path / "a", tmp_path / "b")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"\n{count:,} records: a peak of {peak:,} bytes")
    assert (status, f"operation {count:,}:" in text) == (1, True)
    assert peak < 400_000


def test_each_rank_has_a_file_and_a_thread_has_one_record(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with bridge.record(tmp_path / "a"), pytest.raises(RuntimeError, match="already being recorded"):
        bridge.record(tmp_path / "b").__enter__()
    assert os.listdir(tmp_path) == ["a.1"]
