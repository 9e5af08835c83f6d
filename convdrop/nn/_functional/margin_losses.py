"""The hinge, ranking and embedding losses, with ATen's arguments."""

from convdrop._core.dtypes import int64
from convdrop._functions.arithmetic import where
from convdrop._functions.operands import uploaded
from convdrop._ops import activation
from convdrop._tensor import Tensor
from convdrop.nn._functional.aten_reduction import MEAN, reduced
from convdrop.nn._functional.distance import pairwise_distance
from convdrop.nn._functional.loss import check_fits_input


def soft_margin_loss(input: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    check_fits_input("soft_margin_loss", "target", target, input)
    losses = reduced(-activation.logsigmoid(input * target), reduction)
    return losses.to(input.dtype) if input.is_floating_point() else losses


def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, reduction: int = MEAN
) -> Tensor:
    if not input1.ndim == input2.ndim == target.ndim:
        raise ValueError(
            f"margin_ranking_loss: {input1.shape}, {input2.shape} and {target.shape} must have equal ranks."
        )
    return reduced((margin - target * (input1 - input2)).clamp(min=0), reduction)


def hinge_embedding_loss(input: Tensor, target: Tensor, margin: float = 1, reduction: int = MEAN) -> Tensor:
    return reduced(where(target != 1, (margin - input).clamp(min=0), 0) + where(target != -1, input, 0), reduction)


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, reduction: int = MEAN
) -> Tensor:
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise ValueError(
            f"cosine_embedding_loss: {input1.shape}, {input2.shape} and {target.shape} do not fit. Pass (N, D) twice, "
            "and (N,)."
        )
    first, second = (x.square().sum(-1) + 1e-12 for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    return reduced(where(target == 1, 1 - cosine, where(target == -1, (cosine - margin).clamp(min=0), 0)), reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = MEAN,
) -> Tensor:
    far = pairwise_distance(anchor, negative, p, eps)
    far = far.minimum(pairwise_distance(positive, negative, p, eps)) if swap else far
    return reduced((margin + pairwise_distance(anchor, positive, p, eps) - far).clamp(min=0), reduction)


def multi_margin_loss(
    input: Tensor, target: Tensor, p: int = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    scores, labels = input if input.ndim == 2 else input.reshape(1, -1), target.reshape(-1, 1)
    if input.ndim > 2 or len(labels) != len(scores):
        raise ValueError(f"multi_margin_loss: input {input.shape} and target {target.shape} must be (N, C) and (N,).")
    others = labels != uploaded(range(scores.shape[1]), scores, int64)
    losses = where(others, (margin - scores.gather(1, labels) + scores).relu() ** int(p), 0).mean(1)
    losses = losses if weight is None else losses * weight.flatten()[labels[:, 0]]
    return reduced(losses.reshape(target.shape), reduction)


def multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    """A row of `target` lists classes, up to its first negative number."""
    if input.ndim > 2 or input.flatten().shape != target.flatten().shape:
        raise ValueError(f"multilabel_margin_loss: input {input.shape} and target {target.shape} must both be (N, C).")
    scores, labels = (x if input.ndim == 2 else x.reshape(1, -1) for x in (input, target))
    classes = uploaded(range(scores.shape[1]), scores, int64)
    labels = where(classes < where(labels < 0, classes, len(classes)).amin(1, True), labels, -1)
    counted = (labels >= 0).unsqueeze(2) & ~(labels.unsqueeze(2) == classes).any(1, True)
    gaps = 1 - scores.gather(1, labels.clamp(min=0)).unsqueeze(2) + scores.unsqueeze(1)
    return reduced((where(counted, gaps.relu(), 0).sum((1, 2)) / len(classes)).reshape(input.shape[:-1]), reduction)
