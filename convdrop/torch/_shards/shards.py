"""The loop over one step's shards."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from weakref import ref

import torch

from convdrop._core import arguments
from convdrop.torch._compat import unwatched
from convdrop.torch._shards import logged
from convdrop.torch._shards.agreement import agree
from convdrop.torch._shards.exchange import Sums, means
from convdrop.torch._shards.group import Group, LostRank
from convdrop.torch._shards.seeds import Generators, draw_step_seed
from convdrop.torch._shards.state import State
from convdrop.torch._shards.tree import Subtree, Tree, share, turns

_OWN_REDUCTIONS = torch.nn.parallel.DistributedDataParallel, torch.nn.SyncBatchNorm


def _added(left: Sums, right: Sums) -> Sums:
    while right:
        place, values = right.popitem()
        left[place] = left[place].add_(values) if place in left else values
    return left


class _Step:
    """One pass of the loop, on this rank."""

    def __init__(self, models: Sequence[torch.nn.Module], count: int, group: Group) -> None:
        self._count, self._group, self._state = count, group, State(models)
        self._generators = Generators([each.tensor.device for each in self._state.entries])
        start = agree(group, count, self._state.description()) if group.size > 1 else torch.get_rng_state()
        self._seed, self._generator_after = draw_step_seed(start)
        self._trees: dict[Subtree, Tree[Sums]] = {}
        self._logs: dict[int, list[logged.Plain]] = {}
        self._log: list[logged.Plain] = []
        self._pending: list[logged.Pending] = []
        self._has_reported = False

    def begin_shard(self, index: int) -> None:
        self._state.clear_gradients()
        self._generators.seed(self._seed, index)
        self._log = self._logs[index] = []

    def end_shard(self, subtree: Subtree, index: int) -> None:
        tree = self._trees.setdefault(subtree, Tree(self._count, _added))
        # A right child is added straight onto its sibling, and enters the tree as nothing.
        if index % 2 and tree.values:
            self._state.take(tree.values[-1])
            tree.push(Subtree(index, 1), {})
        else:
            tree.push(Subtree(index, 1), self._state.take({}))

    def log(self, value: logged.Plain) -> torch.Tensor:
        self._log.append(value)
        if len(self._pending) < len(self._log):
            self._pending.append(torch.empty(0, device="cpu").as_subclass(logged.Pending))
        return self._pending[len(self._log) - 1]

    def finish(self) -> None:
        partials = [self._trees.pop(subtree).values[0] for subtree in sorted(self._trees)]
        used = sum([1 << place for place in {place for sums in partials for place in sums}])
        self._has_reported = True
        reports = self._group.gather([f"{used:x}", [self._logs[index] for index in sorted(self._logs)]])
        if None in reports:
            raise RuntimeError(
                f"Shards: rank {reports.index(None)} left the loop by a break or an exception, so the step is undone "
                "on every rank. See that rank's error, or leave the loop on all."
            )
        for places, _ in reports:
            used |= int(places, 16)
        logs = [log for _, of_rank in reports for log in of_rank]
        if uneven := [index for index, log in enumerate(logs) if len(log) != len(logs[0])]:
            raise RuntimeError(
                f"Shards.mean: shard 0 called it {len(logs[0])} times, and shard {uneven[0]} {len(logs[uneven[0]])} "
                "times. Call it alike in every shard."
            )
        values = [logged.mean_of(each) for each in zip(*logs, strict=True)]
        kinds = {place: each.kind for place, each in enumerate(self._state.entries) if used >> place & 1}
        found = means(self._group, self._count, partials, kinds)
        partials.clear()
        self._state.update(found)
        self._generators.restore()
        torch.set_rng_state(self._generator_after)
        for pending, value in zip(self._pending, values, strict=False):
            pending.fill(value)

    def undo(self) -> None:
        self._state.restore()
        self._generators.restore()
        if not self._has_reported:
            # The others must not wait for this rank. If they are gone, the error that ended the loop matters more.
            with suppress(LostRank, ValueError):
                self._group.gather(None)


class Shards:
    """Cuts each step of training into `count` shards, whose mean gradient has the same bits on any number of ranks.

    `model` is a module, or several. Iterating gives this rank's share of `range(count)`: call `backward` for each.
    When the loop ends, each `.grad` has gained the mean over all shards. `group` defaults to PyTorch's default
    process group. If there is none, this process runs every shard.
    """

    def __init__(self, model: torch.nn.Module | Iterable[torch.nn.Module], count: int, *, group: Any = None) -> None:
        is_several = isinstance(model, Iterable) and not isinstance(model, torch.nn.Module)
        self._models: list[Any] = list(model) if is_several else [model]  # type: ignore[arg-type]
        if not self._models or not all(isinstance(each, torch.nn.Module) for each in self._models):
            kinds = ", ".join(dict.fromkeys([type(each).__name__ for each in self._models])) or "nothing"
            raise TypeError(f"Shards: model holds {kinds}. Pass a torch.nn.Module, or a list of them.")
        for module in [module for each in self._models for module in each.modules()]:
            if isinstance(module, _OWN_REDUCTIONS):
                raise TypeError(
                    f"Shards: the model has a {type(module).__name__}, whose sums depend on the number of ranks. "
                    "Pass the plain model."
                )
        self._count, self._group = arguments.count("Shards", "count", count, 1), group
        self._step: _Step | None = None
        self._loop: ref[Generator[int, None, None]] | None = None

    def __len__(self) -> int:
        """The number of shards that this rank runs."""
        group = Group(self._group)
        return len(share(self._count, group.rank, group.size))

    def __iter__(self) -> Iterator[int]:
        # Only the `for` holds the generator, so a break or an exception closes it at once.
        if self._loop is not None and (unfinished := self._loop()) is not None:
            unfinished.close()
        loop = self._run()
        self._loop = ref(loop)
        return loop

    def _run(self) -> Generator[int, None, None]:
        group = Group(self._group)
        step = self._step = unwatched(_Step, self._models, self._count, group)
        try:
            for subtree, indices in turns(self._count, group.rank, group.size):
                for index in indices:
                    unwatched(step.begin_shard, index)
                    yield index
                    unwatched(step.end_shard, subtree, index)
            unwatched(step.finish)
        except BaseException:
            unwatched(step.undo)
            raise
        finally:
            self._step = None

    def mean(self, value: torch.Tensor | float | Sequence[torch.Tensor | float]) -> torch.Tensor:
        """The mean over all shards of a value to log, on the CPU and without a graph.

        Inside the loop, pass the shard's value, and read the result after the loop. Or call it on every rank after the
        loop, with a list of the values of that rank's shards.
        """
        if self._step is not None:
            return unwatched(self._step.log, unwatched(logged.plain, value))
        group, given = Group(self._group), value if isinstance(value, list | tuple) else [value]
        gathered = unwatched(lambda: group.gather([logged.plain(each) for each in given]))
        for rank, values in enumerate(gathered):
            if len(values) != (own := len(share(self._count, rank, group.size))):
                raise ValueError(
                    f"Shards.mean: rank {rank} passed {len(values)} values for its {own} shards. Pass a list with one "
                    "for each, or call mean(value) inside the loop."
                )
        return unwatched(logged.mean_of, [each for values in gathered for each in values])
