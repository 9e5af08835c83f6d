"""An optimiser's or a schedule's state, from any release of PyTorch or another class, and loaded in any order."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from fixtures.runs import Warmup

import convdrop as cd
from convdrop.optim.lr_scheduler import CosineAnnealingLR, LRScheduler


def start(m, name, **options):
    parameter = m.tensor([1.0, -2.0, 3.0], dtype=m.float64, requires_grad=True)
    return getattr(m.optim, name)([parameter], **{"lr": 0.1, "weight_decay": 0.2, **options})


def steps(optimizer, count, *schedules):
    (parameter,) = optimizer.param_groups[0]["params"]
    for _ in range(count):
        parameter.grad = parameter.detach() * parameter.detach() - 2
        for each in (optimizer, *schedules):
            each.step()
    return parameter.tolist()


def stepped_state(name, **options):
    source = start(torch, name, **options)
    steps(source, 2)
    return source.state_dict()


def assert_goes_on_as_pytorch(name, state, **options):
    ours, theirs = start(cd, name, **options), start(torch, name, **options)
    ours.load_state_dict(state)
    theirs.load_state_dict(copy.deepcopy(state))
    np.testing.assert_allclose(steps(ours, 3), steps(theirs, 3), rtol=1e-12)
    return ours


@pytest.mark.parametrize(("source", "target"), [("Adam", "AdamW"), ("AdamW", "Adam"), ("RAdam", "AdamW")])
def test_the_state_of_another_adam_goes_on_as_in_pytorch(source, target):
    optimizer = assert_goes_on_as_pytorch(target, stepped_state(source))
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


def test_adamw_stays_decoupled_through_restore(tmp_path):
    cd.save({"optimizer": start(cd, "Adam")}, tmp_path / "f")
    optimizer = start(cd, "AdamW")
    cd.restore(tmp_path / "f", optimizer=optimizer)
    assert steps(optimizer, 3) == steps(start(cd, "AdamW"), 3)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("SGD", "AdamW", "lacks betas, eps"),
        ("Adam", "SGD", "lacks momentum, dampening"),
        ("RMSprop", "SGD", "lacks dampening"),
        ("Adamax", "Adam", "lacks exp_avg_sq"),
        ("NAdam", "Adam", "Adam keeps no mu_product"),
    ],
)
def test_the_state_of_another_kind_of_optimiser_changes_nothing(source, target, message):
    optimizer = start(cd, target)
    with pytest.raises(ValueError, match=f"{message}.* another kind"):
        optimizer.load_state_dict(stepped_state(source))
    assert steps(optimizer, 2) == steps(start(cd, target), 2)


OLDEST_KEYS = {"params", "lr", "betas", "eps", "weight_decay", "momentum", "dampening"}


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("Adam", {}), ("SGD", {"momentum": 0.9})])
@pytest.mark.parametrize("later_keys", [(), ("amsgrad", "nesterov"), ("amsgrad", "nesterov", "maximize", "foreach")])
def test_an_option_that_an_older_pytorch_lacks_takes_its_default(name, options, later_keys):
    state = stepped_state(name, **options)
    state["param_groups"] = [{k: v for k, v in state["param_groups"][0].items() if k in {*OLDEST_KEYS, *later_keys}}]
    if name != "SGD":
        state["state"][0]["step"] = 2
    assert_goes_on_as_pytorch(name, state, maximize=True)


def test_an_unknown_option_and_an_empty_momentum_buffer_are_harmless():
    state = start(torch, "SGD", momentum=0.9).state_dict()
    state["param_groups"][0].update(param_names=["w"], of_a_later_release=None)
    state["state"][0] = {"momentum_buffer": None}
    assert_goes_on_as_pytorch("SGD", state)


def test_parameter_numbers_that_became_strings_keep_their_state():
    state = stepped_state("Adam")
    optimizer, expected = start(cd, "Adam"), start(cd, "Adam")
    optimizer.load_state_dict({**state, "state": {"0": state["state"][0]}})
    expected.load_state_dict(state)
    assert steps(optimizer, 2) == steps(expected, 2)


def test_moments_in_bfloat16_load():
    state = stepped_state("Adam")
    state["state"][0] = {key: value if key == "step" else value.bfloat16() for key, value in state["state"][0].items()}
    assert_goes_on_as_pytorch("Adam", state)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_rates_and_betas_that_are_tensors_become_numbers(through_a_file, tmp_path):
    rate, *betas = (torch.tensor(each, dtype=torch.float64) for each in (0.1, 0.75, 0.875))
    theirs, ours = start(torch, "AdamW", lr=rate, betas=tuple(betas)), start(cd, "AdamW")
    their_schedule, schedule = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 4), CosineAnnealingLR(ours, 9)
    ours.param_groups[0]["params"][0].data.copy_(np.array(steps(theirs, 2, their_schedule)))
    states = [theirs.state_dict(), their_schedule.state_dict()]
    if through_a_file:
        cd.save(states, tmp_path / "f")
        states = cd.load(tmp_path / "f")
    ours.load_state_dict(states[0])
    schedule.load_state_dict(states[1])
    group = ours.param_groups[0]
    assert {type(each) for each in (group["initial_lr"], *group["betas"], *schedule.base_lrs)} == {float}
    np.testing.assert_allclose(steps(ours, 5, schedule), steps(theirs, 5, their_schedule), rtol=1e-6)


def test_a_subclass_gets_back_state_of_any_shape(tmp_path):
    class Normalized(cd.optim.Optimizer):
        def step(self):
            (parameter,) = self.param_groups[0]["params"]
            state = self.state[parameter]
            state["total"] = state.get("total", 0) + parameter.grad.norm()
            parameter.data.sub_(parameter.grad / state["total"])

    first = Normalized([cd.ones(3)], {})
    second = Normalized([cd.tensor(steps(first, 2))], {})
    cd.save({"optimizer": first}, tmp_path / "f")
    cd.restore(tmp_path / "f", optimizer=second)
    assert steps(second, 2) == steps(first, 2)


class Halving(LRScheduler):
    """Each rate follows from an attribute that is first set in the third step."""

    def get_lr(self):
        if self.last_epoch >= 2:
            self.factor = getattr(self, "factor", 1) / 2
        return [base * getattr(self, "factor", 1) for base in self.base_lrs]


SCHEDULES = {
    "cosine": lambda optimizer: CosineAnnealingLR(optimizer, 20),
    "warmup": lambda optimizer: Warmup(optimizer, 30),
    "halving": Halving,
}


def rates(optimizer, *schedules):
    found = []
    for _ in range(8):
        found.append(optimizer.param_groups[0]["lr"])
        steps(optimizer, 1, *schedules)
    return found


@pytest.mark.parametrize("m", [cd, torch], ids=["ours", "pytorchs"])
def test_a_schedule_loaded_over_a_fresh_optimiser_goes_on_along_its_cosine(m):
    source, optimizer = start(m, "SGD"), start(cd, "SGD")
    saved, schedule = m.optim.lr_scheduler.CosineAnnealingLR(source, 20), CosineAnnealingLR(optimizer, 20)
    steps(source, 15, saved)
    schedule.load_state_dict(saved.state_dict())
    assert rates(optimizer, schedule) == pytest.approx([0.05 * (1 + math.cos(math.pi * k / 20)) for k in range(15, 23)])


ORDERS = ["make schedule", "make optimizer schedule", "make schedule optimizer", "optimizer make schedule"]


@pytest.mark.parametrize(("kind", "order"), list(itertools.product(SCHEDULES, ORDERS)))
def test_a_schedule_resumes_exactly_in_any_order_of_loading(kind, order):
    source, optimizer = start(cd, "SGD"), start(cd, "SGD", lr=0.5)
    saved = SCHEDULES[kind](source)
    steps(source, 15, saved)
    if "optimizer" in order:
        source.param_groups[0]["lr"] *= 3  # only the optimiser's state has this
    for action in order.split():
        if action == "make":
            schedule = SCHEDULES[kind](optimizer)
        elif action == "schedule":
            schedule.load_state_dict(saved.state_dict())
        else:
            optimizer.load_state_dict(source.state_dict())
    assert optimizer.param_groups[0]["initial_lr"] == 0.1
    assert rates(optimizer, schedule) == rates(source, saved)


@pytest.mark.parametrize("order", ["optimizer hand make", "optimizer make hand", "make optimizer hand"])
def test_a_rate_set_by_hand_after_the_optimiser_was_loaded_stays(order):
    source, optimizer = start(cd, "SGD"), start(cd, "SGD")
    saved = CosineAnnealingLR(source, 20)
    steps(source, 15, saved)
    for action in order.split():
        if action == "make":
            schedule = CosineAnnealingLR(optimizer, 20)
        elif action == "hand":
            optimizer.param_groups[0]["lr"] = 0.1
        else:
            optimizer.load_state_dict(source.state_dict())
    schedule.load_state_dict(saved.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_a_resumed_schedule_can_be_rolled_back_alone():
    optimizer = start(cd, "SGD")
    schedule = CosineAnnealingLR(optimizer, 20)
    optimizer.load_state_dict(optimizer.state_dict())
    steps(optimizer, 5, schedule)
    state, expected = schedule.state_dict(), rates(optimizer, schedule)
    schedule.load_state_dict(state)
    assert rates(optimizer, schedule) == expected


def test_an_optimiser_that_never_had_a_schedule_takes_the_schedules_rate():
    source, optimizer = start(cd, "SGD"), start(cd, "SGD")
    unscheduled, saved, schedule = source.state_dict(), CosineAnnealingLR(source, 20), CosineAnnealingLR(optimizer, 20)
    steps(source, 15, saved)
    optimizer.load_state_dict(unscheduled)
    schedule.load_state_dict(saved.state_dict())
    assert rates(optimizer, schedule) == rates(source, saved)


@pytest.mark.parametrize("extra", [{}, {"_step_count": 6}, {"verbose": False, "optimizer": None}], ids=str)
def test_a_schedule_of_an_early_pytorch_loads(extra):
    optimizer = start(cd, "SGD")
    schedule = CosineAnnealingLR(optimizer, 3)
    keys = schedule.state_dict().keys()
    schedule.load_state_dict({"T_max": 12.5, "eta_min": 0, "base_lrs": [0.2], "last_epoch": 5, **extra})
    assert schedule.state_dict().keys() == keys
    assert rates(optimizer, schedule) == pytest.approx([0.1 * (1 + math.cos(math.pi * k / 12.5)) for k in range(5, 13)])


def test_the_state_of_another_kind_of_schedule_changes_nothing():
    optimizer = start(cd, "SGD")
    schedule, other = CosineAnnealingLR(optimizer, 20), torch.optim.lr_scheduler.StepLR(start(torch, "SGD", lr=1), 2)
    with pytest.raises(ValueError, match="lacks T_max, eta_min, so it came from another kind"):
        schedule.load_state_dict(other.state_dict())
    assert (optimizer.param_groups[0]["lr"], schedule.base_lrs) == (0.1, [0.1])
