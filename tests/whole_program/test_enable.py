"""`enable` reaches every thread, worker and backward pass, and `python -m convdrop run` does so with no edit."""

import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import convdrop.torch as bridge
from cases import python
from convdrop.__main__ import _main
from convdrop.torch import _compat
from convdrop.torch._rewrites import updates
from ranks import CONTEXT
from torch_cases import assert_identical, converted_copy, is_routed, leaf, normal, small_network


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    bridge.disable()
    assert _compat.function_modes() == _compat.dispatch_modes() == []


def inexact():
    return torch.special.bessel_j0(torch.ones(2))


def test_after_disable_pytorch_gives_its_own_bits_on_every_thread():
    def work():
        return torch.conv2d(normal(2, 30, 9, 9), normal(4, 30, 3, 3))

    plain = work()
    bridge.enable(strict=True)
    with ThreadPoolExecutor(1) as pool:
        routed = work()
        assert not torch.equal(routed, plain)
        assert_identical(pool.submit(work).result(), routed)
        with pytest.raises(bridge.UncoveredError, match="bessel_j0"):
            pool.submit(inexact).result()
        bridge.disable()
        assert_identical([work(), pool.submit(work).result()], [plain, plain])
        pool.submit(inexact).result()
        assert_identical(pool.submit(bridge.enabled()(work)).result(), routed)
        with pytest.raises(bridge.UncoveredError):
            pool.submit(bridge.enabled(strict=True)(inexact)).result()


def test_tensors_can_be_printed_under_strict():
    source = (
        "import torch, convdrop.torch; convdrop.torch.enable(True); print({f'{torch.ones(2)}' for _ in range(200)})"
    )
    assert python("-c", source).stdout == "{'tensor([1., 1.])'}\n"


def test_a_subclass_of_thread_and_the_threads_that_it_starts():
    seen = []

    class Starter(threading.Thread):
        def run(self):
            with ThreadPoolExecutor(1) as pool:
                seen.extend([is_routed(), pool.submit(is_routed).result()])

    bridge.enable()
    thread = Starter()
    thread.start()
    thread.join()
    assert seen == [True, True]


class Probe(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        try:
            inexact()
        except bridge.UncoveredError:
            return is_routed(), torch.randn(3)
        return False, torch.zeros(3)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_workers_are_routed_and_strict_however_they_start():
    bridge.enable(strict=True)
    batches = []
    for context in ("fork", "spawn", CONTEXT):
        torch.manual_seed(0)
        ((flags, values),) = DataLoader(Probe(), 2, num_workers=1, multiprocessing_context=context)
        assert flags.all()
        batches.append(values)
    assert_identical(batches[1:], batches[:1] * 2)


def test_the_backward_of_a_custom_function_and_a_hook_are_routed():
    seen = []

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, cotangent):
            seen.append(is_routed())
            return cotangent

    bridge.enable()
    x = leaf(3)
    x.register_hook(lambda _: seen.append(is_routed()))
    Custom.apply(x.exp()).exp().sum().backward()
    torch.autograd.grad(Custom.apply(x).sum(), x)
    assert seen == [True] * 4
    assert is_routed()


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_has_the_gradients_of_a_converted_model_under_checkpointing(reentrant):
    def gradients(model):
        torch.manual_seed(1)
        x = torch.rand(2, 3, 8, 8, requires_grad=True)
        checkpoint(model, x, use_reentrant=reentrant).backward(torch.ones(2, 5))
        return [x.grad, *[each.grad for each in model.parameters()]]

    model = small_network(p=0.3)
    expected = gradients(converted_copy(model))
    bridge.enable(strict=True)
    assert_identical(gradients(model), expected)


def test_it_outlasts_the_blocks_around_it():
    with torch.device("cpu"), torch.utils.flop_counter.FlopCounterMode(display=False):
        bridge.enable(strict=True)
    with bridge.enabled():
        bridge.enable(strict=True)
    assert is_routed()
    with pytest.raises(bridge.UncoveredError):
        inexact()
    bridge.enable()
    inexact()


def test_it_lies_beside_a_default_device():
    torch.set_default_device("cpu")
    bridge.enable()
    torch.set_default_device(None)
    assert is_routed()


def test_inside_a_scope_that_would_undo_it_it_is_refused():
    with bridge.enabled(), pytest.raises(RuntimeError, match="start of the program"):
        bridge.enable()
    with pytest.raises(TypeError, match="strict"):
        bridge.enable("yes")


OPTIMISERS = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Adagrad",
    "Adadelta",
    "ASGD",
    "Adafactor",
]


FUSED = [
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {}),
    ("Adagrad", {"lr_decay": 0.1}),
]


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"foreach": foreach}) for name in OPTIMISERS for foreach in (False, True)]
    + [(name, {"fused": True, **options}) for name, options in FUSED],
    ids=str,
)
def test_optimisers_clipping_and_averaging_pass_strict_and_agree_with_pytorch(name, options):
    def trained():
        model = models.pop()
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn())
        for _ in range(7):
            optimizer.zero_grad()
            sum((each**3).sum() for each in model).backward()
            nn.utils.clip_grad_value_(model.parameters(), 2.0)
            nn.utils.clip_grad_norm_(model.parameters(), 3.0)
            optimizer.step()
            average.update_parameters(model)
        return [*model, *average.parameters()]

    models = [nn.ParameterList([normal(5, 7), normal(9, seed=1)]) for _ in range(2)]
    expected = trained()
    bridge.enable(strict=True)
    found = trained()
    bridge.disable()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("name", "options"), FUSED, ids=str)
@pytest.mark.parametrize("form", ["fused", "foreach"])
def test_one_update_of_all_parameters_has_the_bits_of_a_call_on_each(name, options, form, monkeypatch):
    def trained():
        weights = [normal(*shape).requires_grad_() for shape in [(5, 70), (9,), (3, 4, 5)]]
        optimizer = getattr(torch.optim, name)(weights, lr=0.01, **options, **{form: True})
        for step in range(4):
            for weight in weights[step == 1 :]:
                weight.grad = normal(*weight.shape, seed=step + 1)
            with bridge.enabled():
                optimizer.step()
        return [each.detach().view(torch.int32) for each in weights]

    calls, update = [], updates.update_rows
    monkeypatch.setattr(updates, "update_rows", lambda *arguments: calls.append(update(*arguments)))
    found = trained()
    assert len(calls) >= 4
    monkeypatch.setattr(updates, "_suits_an_update", lambda rows: False)
    assert all(map(torch.equal, found, trained()))


SCRIPT = """
    import sys, torch
    import beside

    def sample(index):
        return torch.special.bessel_j1(torch.ones(1))

    if __name__ == "__main__":
        print(sys.argv[1:], type(torch.ones(1, requires_grad=True).exp().grad_fn).__name__)
        for _ in range(3):
            torch.special.bessel_j0(torch.ones(1))
        list(torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=sample))
        sys.exit(7)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "beside.py").touch()
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    return tmp_path / "train.py"


def test_run_passes_arguments_and_status_on_and_lists_what_stayed_in_pytorch(script):
    result = python("-m", "convdrop", "run", "--record", f"{script}.record", script, "--strict", "-m", "x")
    assert (result.returncode, result.stdout) == (7, "['--strict', '-m', 'x'] ConvdropBackward\n")
    counted = [line.split()[:5] for line in result.stderr.partition("stayed in PyTorch")[2].splitlines()[1:]]
    assert counted == [
        ["3", "aten.special_bessel_j0", "in", "<module>", f"({script}:11):"],
        ["2", "aten.special_bessel_j1", "in", "sample", f"({script}:6):"],
    ]
    assert script.with_suffix(".py.record").read_text().count("bessel") == 3


def test_run_strict_stops_a_module_at_the_first(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr("sys.argv", [])
    with pytest.raises(bridge.UncoveredError, match=r"bessel_j0 .*train\.py:11"):
        _main(["run", "--strict", "-m", "train", "--record"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["missing.py"], "no file missing.py"),
        (["-m", "missing"], "no module missing"),
        (["--strict", "--no-routing", __file__], "--strict needs routing"),
        (["--record", "missing/a", __file__], "a folder that exists"),
        (["--record", "train.py", "train.py"], "overwrite the script"),
    ],
)
def test_run_refuses_bad_arguments(arguments, words, capsys, script, monkeypatch):
    monkeypatch.chdir(script.parent)
    with pytest.raises(SystemExit, match="2"):
        _main(["run", *arguments])
    assert words in capsys.readouterr().err
