"""`Shards` in one process."""

import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convdrop as cd
import convdrop.torch as bridge
from convdrop.torch import Shards
from convdrop.torch._shards.tree import Subtree, Tree, share, subtrees_by_rank, turns
from torch_cases import assert_identical, normal, small_network


def merge(values, add):
    """As docs/numerics.md has it."""
    while len(values) > 1:
        values = [add(*values[at : at + 2]) if at + 1 < len(values) else values[at] for at in range(0, len(values), 2)]
    return values[0]


@pytest.mark.parametrize("count", [*range(1, 20), 97, 130, 255, 682])
def test_any_number_of_ranks_adds_the_same_pairs_and_holds_few_sums(count):
    for ranks in (1, 2, 3, 4, 5, 7, 13, 21):
        whole = Tree(count, lambda *pair: pair)
        for rank in range(ranks):
            finished = {}
            for subtree, indices in turns(count, rank, ranks):
                tree = Tree(count, lambda *pair: pair)
                for index in indices:
                    tree.push(Subtree(index, 1), index)
                    assert len(finished) + len(tree.values) <= math.log2(count) + 2
                (finished[subtree],) = tree.values
            assert sorted(finished) == subtrees_by_rank(count, ranks)[rank]
            order = [index for _, indices in turns(count, rank, ranks) for index in indices]
            assert (sorted(order) if count > 20 else order) == list(share(count, rank, ranks))
            for subtree in sorted(finished):
                whole.push(subtree, finished[subtree])
        assert whole.values == [merge(list(range(count)), lambda *pair: pair)]


def gradients(model):
    return [each.grad for each in model.parameters()]


def test_the_gradient_is_the_merge_of_the_shards_over_their_count():
    model, x = small_network(), normal(7, 2, 3, 8, 8, dtype=torch.float32)
    alone = []
    for each in x:
        twin = copy.deepcopy(model)
        twin(each).square().mean().backward()
        alone.append(gradients(twin))
    for index in Shards(model, 7):
        model(x[index]).square().mean().backward()
    assert_identical(gradients(model), [merge(list(each), torch.add) / 7 for each in zip(*alone, strict=True)])


def test_without_batch_norm_it_is_the_whole_batchs_gradient_within_rounding():
    model, x, labels = small_network().eval(), normal(12, 2, 3, 8, 8, dtype=torch.float32), torch.arange(24) % 5
    expected = torch.autograd.grad(F.cross_entropy(model(x.flatten(0, 1)), labels), list(model.parameters()))
    for index in Shards(model, 12):
        F.cross_entropy(model(x[index]), labels.view(12, 2)[index]).backward()
    torch.testing.assert_close(gradients(model), list(expected), rtol=1e-5, atol=1e-7)


def test_a_gradient_gains_the_mean_and_keeps_its_object_and_layout():
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    held = model.bias.grad = torch.ones(4)
    for index in Shards(model, 4):
        assert gradients(model) == [None, None]
        ((model.weight.sum() + model.bias.sum()) * index).backward()
    assert model.bias.grad is held
    assert held.tolist() == [2.5] * 4
    assert (model.weight.grad == 1.5).all()
    assert model.weight.grad.stride() == model.weight.stride()


@pytest.mark.parametrize("keep", [lambda gradient: gradient, lambda gradient: gradient[0], torch.Tensor.numpy])
def test_a_gradient_that_the_caller_keeps_is_not_written_to(keep):
    model, kept = nn.Linear(1, 1, bias=False), []
    for index in Shards(model, 4):
        (model.weight.sum() * (index + 1)).backward()
        kept.append(keep(model.weight.grad))
    assert (model.weight.grad.item(), [each.item() for each in kept]) == (2.5, [1, 2, 3, 4])


def test_a_gradient_that_the_caller_assigns_and_reuses_is_not_written_to():
    model, reused = nn.Linear(1, 1, bias=False), torch.zeros(1, 1)
    for index in Shards(model, 5):
        model.weight.grad = reused.fill_(index)
    assert (model.weight.grad.item(), reused.item()) == (2, 4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_other_dtypes(dtype):
    model = nn.ParameterList([torch.ones(3, dtype=dtype)])
    for index in Shards(model, 3):
        model[0].grad = torch.full((3,), [256, 1, 1][index] * (1 + 1j if dtype.is_complex else 1), dtype=dtype)
    assert model[0].grad.tolist() == [86 + 86j if dtype.is_complex else 86] * 3


def test_batch_norm_sees_one_shard_and_moves_once_a_step():
    model, x = nn.BatchNorm1d(3), normal(6, 4, 3, dtype=torch.float32)
    for index in Shards(model, 6):
        assert not model.running_mean.any()
        model(x[index]).sum().backward()
    torch.testing.assert_close(model.running_mean, 0.1 * x.mean((0, 1)))
    torch.testing.assert_close(model.running_var, 0.9 + 0.1 * x.var(1).mean(0))
    assert model.num_batches_tracked == 1


def test_buffers_that_are_constant_replaced_infinite_or_a_cache():
    model = nn.Module()
    for name, value in {"mask": [-math.inf, -0.0, math.nan], "least": [math.inf], "scale": [0.1]}.items():
        model.register_buffer(name, torch.tensor(value))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    mask, scale = model.mask.clone(), model.scale
    for index in Shards(model, 3):
        assert model.cache.shape == (1,)
        model.least.clamp_(max=index)
        model.scale, model.cache = model.scale * 3, torch.zeros(index + 2)
    assert model.scale is scale
    assert_identical([model.mask, model.least, model.scale], [mask, torch.ones(1), torch.tensor([0.1]) * 3])


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random(), cd.rand(1).item()


def test_draws_depend_on_the_step_and_the_shard_alone():
    def two_steps(count, extra):
        torch.manual_seed(3)
        shards = Shards(nn.Linear(1, 1), count)
        steps = [[[draws() for _ in range(1 + extra)] for _ in shards] for _ in range(2)]
        return [[each[0] for each in step] for step in steps], torch.get_rng_state()

    others = np.random.get_state()[1].tolist(), random.getstate(), cd.get_rng_state().tolist()
    (few, state), (many, other_state) = two_steps(2, 0), two_steps(4, 3)
    assert few == [step[:2] for step in many]
    assert len({value for step in many for shard in step for value in shard}) == 32
    assert torch.equal(state, other_state)
    assert others == (np.random.get_state()[1].tolist(), random.getstate(), cd.get_rng_state().tolist())


def by_break(shards, run):
    for index in shards:
        run()
        if index == 2:
            break


def by_exception(shards, run):
    # The traceback is kept, and with it the frame of the loop.
    with pytest.raises(ZeroDivisionError) as caught:  # noqa: PT012
        for index in shards:
            run()
            1 / (2 - index)
    return caught


@pytest.mark.parametrize("leave", [by_break, by_exception])
def test_leaving_the_loop_undoes_the_step(leave):
    model, x = small_network(p=0.5), normal(2, 3, 8, 8, dtype=torch.float32)
    model[0].bias.grad = held = torch.ones(8)
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    kept = leave(Shards(model, 3), lambda: model(x).sum().backward())
    assert [each for each in gradients(model) if each is not None] == [held]
    assert_identical([held, *model.buffers(), torch.get_rng_state()], [torch.ones(8), *before.buffers(), generator])
    del kept


def test_an_iterator_that_is_left_unfinished_is_undone_by_the_next():
    model = nn.Linear(1, 1, bias=False)
    shards = Shards(model, 2)
    unfinished = iter(shards)
    next(unfinished)
    (model.weight.sum() * 100).backward()
    for _ in shards:
        model.weight.sum().backward()
    assert (model.weight.grad.item(), list(unfinished)) == (1, [])
    assert len(shards) == 2


def test_mean_inside_the_loop_and_after_it():
    shards, values = Shards(nn.Linear(1, 1), 5), normal(5, 2, dtype=torch.float32)
    for index in shards:
        inside, counted = shards.mean(values[index]), shards.mean(index)
        with pytest.raises(RuntimeError, match="only once the loop has run"):
            inside.tolist()
    assert type(inside) is torch.Tensor
    assert_identical([inside, shards.mean(list(values))], [merge(list(values), torch.add) / 5] * 2)
    assert counted.item() == 2
    with pytest.raises(ValueError, match="passed 1 values for its 5 shards"):
        shards.mean(values[0])


def grow_buffer(model, shards, index):
    model[1].running_mean = torch.zeros(7)


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (lambda model, shards, index: model[0].weight.detach().add_(1), RuntimeError, "0.weight was written to"),
        (lambda model, shards, index: model[0](torch.tensor([0])).sum().backward(), NotImplementedError, "sparse"),
        (grow_buffer, RuntimeError, "1.running_mean got another shape"),
        (lambda model, shards, index: model.register_buffer("new", torch.ones(1)), RuntimeError, "buffer new"),
        (lambda model, shards, index: index and shards.mean(1), RuntimeError, "shard 1 1 times"),
        (lambda model, shards, index: shards.mean(torch.ones(index)), ValueError, r"shard 1 one of \(1,\)"),
        (lambda model, shards, index: shards.mean("loss"), TypeError, "type str"),
    ],
)
def test_what_would_depend_on_the_ranks_is_refused(body, error, words):
    model = nn.Sequential(nn.Embedding(2, 2, sparse=True), nn.BatchNorm1d(2))
    shards = Shards(model, 2)
    with pytest.raises(error, match=words):  # noqa: PT012
        for index in shards:
            body(model, shards, index)
    assert gradients(model) == [None] * 3
    assert [tuple(each.shape) for each in model.buffers()] == [(2,), (2,), ()]


@pytest.mark.parametrize(
    ("model", "count", "error", "words"),
    [
        (nn.Linear(1, 1), 0, ValueError, "count"),
        (nn.Linear(1, 1), 1.5, TypeError, "count"),
        (list(nn.Linear(1, 1).parameters()), 2, TypeError, "holds Parameter"),
        ([], 2, TypeError, "holds nothing"),
        (nn.Sequential(nn.SyncBatchNorm(2)), 2, TypeError, "SyncBatchNorm"),
        (nn.LazyLinear(2), 2, ValueError, "weight has no values yet"),
    ],
)
def test_bad_arguments(model, count, error, words):
    with pytest.raises(error, match=words):
        list(Shards(model, count))


def test_strict_routing_sees_none_of_its_own_work():
    model, x = small_network(p=0.5), normal(3, 2, 3, 8, 8, dtype=torch.float32)
    with bridge.enabled(strict=True):
        shards = Shards(model, 3)
        for index in shards:
            loss = model(x[index]).square().mean()
            loss.backward()
            mean = shards.mean(loss)
        assert mean > 0


def test_a_buffer_may_have_any_strides_or_be_conjugated():
    model = nn.Module()
    model.register_buffer("corner", torch.ones(3, 3)[1:2, 0])
    model.register_buffer("expanded", torch.ones(()).expand(1))
    model.register_buffer("empty", torch.from_numpy(np.zeros(0)))
    model.register_buffer("conjugate", torch.tensor([1 + 2j]).conj())
    for index in Shards(model, 3):
        model.corner += index
    assert (model.corner.item(), model.conjugate.item()) == (2, 1 - 2j)
