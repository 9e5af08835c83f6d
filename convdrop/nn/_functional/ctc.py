"""Connectionist temporal classification (Graves and others, 2006), in logarithms and in float64."""

from collections.abc import Sequence
from math import inf

import numpy as np

from convdrop._array import Array
from convdrop._core.dtypes import bool_, int64
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import uploaded
from convdrop._functions.scattering import scatter_add
from convdrop._functions.shapes import cat, stack
from convdrop._graph.mode import no_grad, state
from convdrop._graph.record import record
from convdrop._program.calls import cached, on_host
from convdrop._tensor import Tensor
from convdrop.nn._functional.aten_reduction import MEAN, reduced
from convdrop.nn._functional.padding import pad

# Log-sum-exp subtracts its largest term. Where that is -inf, subtracting this instead avoids a NaN.
_LEAST_SHIFT = -1e300


def _states(targets: Tensor, lengths: Sequence[int], blank: int, classes: int) -> np.ndarray:
    """Each target with blanks around its labels, and more of them up to the longest."""
    given, states = targets.long().cpu().numpy(), np.full((len(lengths), 2 * max(lengths) + 1), blank)
    rows = list(given) if given.ndim == 2 else np.split(given, np.cumsum(lengths))[:-1]
    fits = given.ndim == 2 or (given.ndim == 1 and len(given) == sum(lengths))
    if not fits or len(rows) != len(lengths) or any(len(row) < n for row, n in zip(rows, lengths, strict=True)):
        raise ValueError(
            f"ctc_loss: targets {targets.shape} do not hold the lengths {list(lengths)}. "
            "Pass a padded row for each sample, or all the labels end to end."
        )
    for into, row, length in zip(states, rows, lengths, strict=True):
        into[1 : 2 * length : 2] = row[:length]
    if states.min() < 0 or states.max() >= classes:
        raise ValueError(f"ctc_loss: a target or the blank lies outside the {classes} classes. Use 0 to {classes - 1}.")
    return states


@cached
def _advance(arrived: Tensor, scores: Tensor, skip_penalty: Tensor) -> Tensor:
    """One frame of the recursion. A path stays in its state, moves to the next, or skips a blank where it may."""
    before = pad(arrived + scores, (2, 0), value=-inf)
    stay, move, skip = before[:, 2:], before[:, 1:-1], before[:, :-2] + skip_penalty
    better = stay.maximum(move)
    best = better.maximum(skip)
    # Beside the best one's 1, only the other two need an exponential.
    shift = best.clamp(min=_LEAST_SHIFT)
    return ((stay.minimum(move) - shift).exp() + (better.minimum(skip) - shift).exp() + 1).log() + best


@no_grad()
def _arrivals(scores: Tensor, states: np.ndarray) -> Tensor:
    """For (T, N, S): the logarithm of the weight of the paths that reach a state, without its own score there."""
    scores, can_skip = on_host(scores), np.zeros(states.shape, bool)
    can_skip[:, 2:] = states[:, 2:] != states[:, :-2]
    skip_penalty = uploaded(np.where(can_skip, 0, -inf), scores)
    steps = [uploaded(np.where(np.indices(states.shape)[1] < 2, 0, -inf), scores)]
    for at in range(len(scores) - 1):
        steps.append(_advance(steps[-1], scores[at], skip_penalty))
    return cat(steps).reshape(scores.shape)


def _reversals(
    frames: int, frame_counts: np.ndarray, label_counts: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's frames, as (T, N, 1), and states, as (N, S), from its last. Those beyond it are negative."""
    return (frame_counts - 1 - np.arange(frames)[:, None])[..., None], 2 * label_counts[:, None] - np.arange(width)


def _paths(
    x: Tensor, states: np.ndarray, frame_counts: np.ndarray, label_counts: np.ndarray, both_ways: bool
) -> list[Tensor]:
    """The forward recursion with each state's own score, and the backward one without it."""
    backend, shape = x._array.storage.backend, (len(x), *states.shape)
    found = [Array.empty(backend, x.dtype, shape) for _ in range(1 + both_ways)]
    if backend.ctc_paths(found, x._array, states, np.stack([frame_counts, 2 * label_counts + 1], 1)):
        return [x._of(each) for each in found]
    del found
    scores = x.gather(2, uploaded(states, x, int64).expand(shape))
    paths = [_arrivals(scores, states) + scores]
    if both_ways:
        # The backward recursion is the forward one, on each sample's own frames and states reversed.
        frames, places = (each.clip(min=0) for each in _reversals(len(x), frame_counts, label_counts, shape[2]))
        reversal = tuple([uploaded(each, x, int64) for each in (frames, np.arange(len(frame_counts))[:, None], places)])
        paths.append(_arrivals(scores[reversal], np.take_along_axis(states, places, 1))[reversal])
    return paths


def _log_likelihoods(forward: Tensor, frame_counts: np.ndarray, label_counts: np.ndarray) -> Tensor:
    """Of each sample's target. At the last frame, a path is on the last label or on the blank after it."""
    batch, final_blank = np.arange(len(frame_counts)), 2 * label_counts
    last = forward[np.maximum(frame_counts - 1, 0), batch]
    has_labels = uploaded(label_counts > 0, forward, bool_)
    ends = stack([last[batch, final_blank], where(has_labels, last[batch, final_blank - 1], -inf)])
    shift = ends.amax(0).clamp(min=_LEAST_SHIFT)
    without_frames = uploaded(np.where(label_counts, -inf, 0), forward)
    return where(uploaded(frame_counts > 0, forward, bool_), (ends - shift).exp().sum(0).log() + shift, without_frames)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Sequence[int],
    target_lengths: Sequence[int],
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """As in PyTorch, the gradient is the one through `log_softmax`, and there is no second derivative."""
    x = log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs
    frame_counts, label_counts = np.array(input_lengths, int).reshape(-1), np.array(target_lengths, int).reshape(-1)
    fits = x.ndim == 3 and x.numel() and len(frame_counts) == len(label_counts) == x.shape[1]
    if not fits or min(*frame_counts, *label_counts) < 0 or max(frame_counts) > len(x):
        raise ValueError(
            f"ctc_loss: log_probs {log_probs.shape} do not fit input lengths {frame_counts.tolist()} and target "
            f"lengths {label_counts.tolist()}. Pass (T, N, C), and N of each, with no input longer than T."
        )
    states = _states(targets, label_counts.tolist(), blank, x.shape[2])
    scores, is_recorded = x.detach().double(), state.recording and x.requires_grad
    forward, *backward = _paths(scores, states, frame_counts, label_counts, is_recorded)
    total = _log_likelihoods(forward, frame_counts, label_counts)
    is_dropped = (total == -inf) & zero_infinity

    slope = None
    if is_recorded:
        frames, places = _reversals(len(x), frame_counts, label_counts, states.shape[1])
        labels = uploaded(states, x, int64).expand(len(x), -1, -1)
        shares = where(uploaded(places >= 0, x, bool_), (forward + backward[0] - total.unsqueeze(1)).exp(), 0)
        slope = scatter_add(scores.exp(), 2, labels, -shares)
        slope = where(uploaded(frames >= 0, x, bool_) & ~is_dropped.unsqueeze(1), slope, 0).to(x.dtype)

    losses = record("ctc_loss", where(is_dropped, 0, -total).to(x.dtype)._array, ("log_probs", x, _gradient, slope, x))
    if reduction == MEAN:
        losses = losses / uploaded(np.maximum(label_counts, 1), x)
    return reduced(losses if log_probs.ndim == 3 else losses[0], reduction)


def _gradient(cotangent: Tensor, slope: Tensor, x: Tensor) -> Tensor:
    return record("ctc_loss backward", (cotangent.unsqueeze(1) * slope)._array, ("log_probs", x, _refuse))


def _refuse(cotangent: Tensor) -> Tensor:
    raise NotImplementedError("ctc_loss has no second derivative. Detach its gradient.")
