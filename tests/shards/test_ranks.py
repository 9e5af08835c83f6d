"""`Shards` on several processes."""

import hashlib
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import nn

import convdrop as cd
import convdrop.torch as bridge
from convdrop._native import runtime
from convdrop.torch import Shards
from convdrop.torch._shards import exchange
from convdrop.torch._shards.tree import subtrees_by_rank
from ranks import on_ranks
from torch_cases import small_network


def hash_of(tensors):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()


def train(rank):
    isas = runtime.available_isas()
    runtime.set_isa(isas[rank % len(isas)])
    cd.set_num_threads(1 + rank % 3)
    torch.set_num_threads(1 + rank % 2)
    with bridge.enabled(strict=True), mock.patch.object(exchange, "_SMALLEST_BUCKET", 150):
        model = small_network(p=0.2)
        optimizer, shards, losses = torch.optim.AdamW(model.parameters(), 0.01), Shards(model, 12), []
        for _ in range(3):
            images, labels = torch.randn(12, 2, 3, 8, 8), torch.randint(5, (12, 2))
            optimizer.zero_grad()
            own = []
            for index in shards:
                own.append(F.cross_entropy(model(images[index] + 0.1 * torch.randn(2, 3, 8, 8)), labels[index]))
                own[-1].backward()
            losses.append(shards.mean(own))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    gradients = [each.grad for each in model.parameters()]
    return hash_of([*model.state_dict().values(), *gradients, *losses, torch.rand(4)])


HASH = "a45ea19610180241f4f0385daa0233b9d975fc5c6449f700823c7fc0a5287523"


def test_training_has_a_pinned_hash_without_a_process_group():
    assert train(0) == HASH


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 13])
def test_training_has_that_hash_on_any_number_of_ranks(size):
    assert on_ranks(size, train) == [HASH] * size


def adversarial(rank):
    """Two models that share a layer, one that only shard 3 uses, and one that none does."""
    torch.manual_seed(0)
    shared, rare, unused = nn.Linear(4, 4), nn.Linear(4, 4).double(), nn.Linear(1, 1)
    generator = nn.Sequential(shared, nn.BatchNorm1d(4), shared)
    critic = nn.ModuleList([nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1)), shared, rare, unused])
    # As many programs do. Only rank 0's state may count.
    torch.manual_seed(rank)
    shards, logged = Shards([generator, critic], 5), None
    with bridge.enabled():
        for index in shards:
            x = generator(torch.randn(3, 4))
            loss = critic[0](shared(rare(x.double()).float() if index == 3 else x)).square().mean()
            loss.backward()
            logged = shards.mean(loss)
    assert unused.weight.grad is None
    used = [each.grad for model in (generator, critic[:3]) for each in model.parameters()]
    return hash_of([*used, *generator.buffers(), *critic.buffers(), torch.rand(4)]), logged


@pytest.mark.parametrize("size", [3, 6])
def test_several_models_with_tied_and_unused_parameters(size):
    (expected, logged), found = adversarial(0), on_ranks(size, adversarial)
    assert found == [(expected, logged if rank < 5 else None) for rank in range(size)]


def disagreements(rank):
    """Each is an error on every rank, after which the group still works."""
    odd, messages = rank == 2, []

    def attempt(count=4, width=2, layers=1, seed=0, change=lambda model: None):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, width), *[nn.BatchNorm1d(2) for _ in range(layers)])
        change(model)
        with pytest.raises(ValueError, match="Shards: ") as caught:
            list(Shards(model, count))
        messages.append(str(caught.value))

    attempt(count=4 + odd)
    attempt(width=2 + odd)
    attempt(layers=1 + odd)
    attempt(seed=odd)
    attempt(change=lambda model: model[1].running_var.add_(odd))
    attempt(change=lambda model: odd and model[0].bias.sum().backward())
    return messages


def test_ranks_that_disagree_are_all_told_how():
    first, *others = on_ranks(3, disagreements)
    assert others == [first] * 2
    expected = [
        "rank 0 has a count of 4, and rank 2 of 5",
        "0.weight is float32 (2, 2) on rank 0, and float32 (3, 2) on rank 2",
        "rank 2 has the parameter 2.weight",
        "0.weight holds other values on rank 2",
        "1.running_var holds other values on rank 2",
        "the gradient of 0.bias before the loop is None on rank 0",
    ]
    assert [words for words, message in zip(expected, first, strict=True) if words not in message] == []


def step_that_one_rank_leaves(rank, how, folder=None):
    model, x = small_network(), torch.randn(2, 3, 8, 8)
    before, error = hash_of(model.buffers()), None
    try:
        for _ in Shards(model, 6):
            model(x).sum().backward()
            if rank != 1:
                continue
            if how == "break":
                break
            if how == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            while how == "stall" and len(os.listdir(folder)) < 2:
                time.sleep(0.05)
            1 / (how != "raise")
    except (RuntimeError, ZeroDivisionError) as caught:
        error = str(caught)
    if folder:
        (folder / str(rank)).touch()
    assert hash_of(model.buffers()) == before
    assert all(each.grad is None for each in model.parameters())
    return error, len(list(Shards(model, 6))) if how in ("break", "raise") else None


@pytest.mark.parametrize(("how", "own_error"), [("break", None), ("raise", "division by zero")])
def test_a_rank_that_leaves_the_loop_undoes_the_step_on_all_and_the_next_step_works(how, own_error):
    first, second, third = on_ranks(3, step_that_one_rank_leaves, how)
    assert (second, third, first[1]) == ((own_error, 2), first, 2)
    assert "rank 1 left the loop" in first[0]


@pytest.mark.parametrize("how", ["die", "stall"])
def test_a_dead_or_stalled_rank_is_an_error_on_the_others(how, tmp_path):
    first, _, third = on_ranks(3, step_that_one_rank_leaves, how, tmp_path, timeout=5 if how == "stall" else 300)
    assert "rank 0 of 3 has lost touch" in first[0]
    assert "rank 2 of 3 has lost touch" in third[0]


def in_two_groups(rank):
    groups = [distributed.new_group(members) for members in ([0, 2], [1])]
    model = nn.ParameterList([torch.ones(1)])
    for index in Shards(model, 2 + rank % 2, group=groups[rank % 2]):
        (model[0] * index).backward()
    with pytest.raises(ValueError, match="not in the group"):
        list(Shards(model, 2, group=groups[1 - rank % 2]))
    return model[0].grad.item()


def test_a_group_of_some_ranks():
    assert on_ranks(3, in_two_groups) == [0.5, 1, 0.5]


def copies_sent(rank, count):
    model = nn.ParameterList([torch.ones(300_000)])
    size, sent = distributed.get_world_size(), []

    def counted(name, bytes_of):
        def collective(*arguments, original=getattr(distributed, name), **options):  # noqa: B008
            sent.append(bytes_of(arguments[1]))
            return original(*arguments, **options)

        return mock.patch.object(distributed, name, collective)

    with (
        counted("all_to_all_single", lambda rows: rows.nbytes * (size - 1) / size),
        counted("all_gather", lambda part: part.nbytes * (size - 1)),
    ):
        for _ in Shards(model, count):
            model[0].sum().backward()
    return sum(sent) / model[0].nbytes


@pytest.mark.parametrize(("count", "size"), [(8, 2), (12, 4), (12, 5)])
def test_the_bytes_that_a_rank_sends_follow_the_manuals_formula(count, size):
    found = on_ranks(size, copies_sent, count)
    print(f"\n{count} shards on {size} ranks send {found} copies of the gradients")
    formula = [(len(subtrees) + 1) * (size - 1) / size for subtrees in subtrees_by_rank(count, size)]
    assert found == pytest.approx(formula, rel=0.002)
