"""Optimisers and schedules."""

import copy

import numpy as np
import pytest
import torch

import convdrop as cd
from cases import LAYOUTS, assert_same_bits, laid_out, pick
from convdrop._native import runtime

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.9), "eps": 0.01, "weight_decay": 0.2, "amsgrad": True, "maximize": True}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3}),
]


class Run:
    """Two groups under a cosine schedule. One parameter has a gradient only now and then."""

    def __init__(self, m, name, options, dtype=np.float64, device="cpu", place=lambda array: array):
        self.m, self.dtype, self.device, self.place = m, dtype, device, place
        self.parameters = [self.random(shape, 99).requires_grad_() for shape in ((3, 20, 24, 25), (5,), ())]
        groups = [{"params": self.parameters[:2]}, {"params": self.parameters[2], "lr": 0.02}]
        self.optimizer = getattr(m.optim, name)(groups, **options)
        self.schedule = m.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 3, 1e-4)

    def random(self, shape, seed):
        values = np.asarray(np.random.default_rng(seed).standard_normal(shape), self.dtype)
        return self.m.from_numpy(self.place(values)).to(self.device)

    def steps(self, seeds):
        for seed in seeds:
            self.optimizer.zero_grad()
            for parameter in self.parameters[:: 1 + seed % 2]:
                parameter.grad = self.random(parameter.shape, seed)
            self.optimizer.step()
            self.schedule.step()
        return [parameter.detach().cpu().numpy() for parameter in self.parameters]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_steps_are_pytorchs_and_go_on_from_its_state(name, options):
    ours, theirs, heir = (Run(m, name, options) for m in (cd, torch, cd))
    ours.steps(range(4))
    for parameter, values in zip(heir.parameters, theirs.steps(range(4)), strict=True):
        parameter.data.copy_(values)
    heir.optimizer.load_state_dict(theirs.optimizer.state_dict())
    heir.schedule.load_state_dict(theirs.schedule.state_dict())
    for *found, expected in zip(*(run.steps(range(4, 9)) for run in (ours, heir, theirs)), strict=True):
        np.testing.assert_allclose(found, [expected] * 2, rtol=1e-12, atol=1e-13)
    np.testing.assert_allclose(ours.schedule.get_last_lr(), theirs.schedule.get_last_lr(), rtol=1e-12)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_no_layout_thread_count_or_device_changes_a_bit(name, options, device, threads):
    rng = np.random.default_rng(threads)
    found = Run(
        cd, name, options, np.float32, device, lambda array: laid_out(array, pick(rng, LAYOUTS[:-1]), rng)
    ).steps(range(3))
    runtime.set_isa("scalar")
    cd.set_num_threads(1)
    for pair in zip(found, Run(cd, name, options, np.float32).steps(range(3)), strict=True):
        assert_same_bits(*pair)


def test_a_copy_goes_on_by_itself():
    run = Run(cd, "Adam", {})
    run.steps(range(2))
    twin = copy.copy(run)
    twin.parameters, twin.optimizer, twin.schedule = copy.deepcopy((run.parameters, run.optimizer, run.schedule))
    for pair in zip(run.steps([2]), twin.steps([2]), strict=True):
        assert_same_bits(*pair)


def test_a_schedule_resumes_from_last_epoch():
    run = Run(cd, "SGD", {"lr": 0.1})
    run.steps(range(2))
    expected = run.schedule.get_last_lr()
    assert cd.optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 3, 1e-4, 1).get_last_lr() == pytest.approx(expected)


def test_a_step_between_forward_and_backward_is_noticed():
    x = cd.ones(2, requires_grad=True)
    optimizer, loss = cd.optim.SGD([x], 0.25), (x * x).sum()
    assert optimizer.step(lambda: loss.backward(retain_graph=True) or loss) is loss
    assert x.tolist() == [0.5, 0.5]
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_state_that_no_longer_fits_stops_the_step_before_any_write():
    model = cd.nn.Linear(2, 2)
    optimizer = cd.optim.Adam(model.parameters())
    model(cd.ones(2)).sum().backward()
    optimizer.step()
    model.bias.data, before = model.bias.data.double(), model.weight.tolist()
    model.bias.grad = cd.ones_like(model.bias)
    with pytest.raises(TypeError, match="a parameter is float64, but its exp_avg is float32"):
        optimizer.step()
    assert model.weight.tolist() == before
