"""The planner of each primitive."""

from collections.abc import Callable

from convdrop._backend.cuda.conv import convolution, weight_grad
from convdrop._backend.cuda.ops import chain, dropout, extreme, indexing, normalize, pool, reduce, softmax, sort, update

# By the primitive's name. Each takes a Plan and then the primitive's arguments, and may give False to decline.
PLANNERS: dict[str, Callable[..., bool | None]] = {
    "elementwise": chain.operator,
    "chain": chain.chain,
    "update": update.update,
    "sum": reduce.sum_term,
    "extreme": extreme.extreme,
    "softmax": softmax.softmax,
    "softmax_with_parts": softmax.softmax,
    "layer_norm": normalize.layer_norm,
    "layer_norm_backward": normalize.layer_norm_backward,
    "group_norm": normalize.group_norm,
    "group_norm_backward": normalize.group_norm_backward,
    "batch_norm": normalize.batch_norm,
    "batch_norm_backward": normalize.batch_norm_backward,
    "normalize_backward": normalize.normalize_backward,
    "pool": pool.pool,
    "gather": indexing.gather,
    "scatter": indexing.scatter,
    "argsort": sort.argsort,
    "conv_forward": convolution.forward,
    "conv_input_grad": convolution.input_grad,
    "conv_weight_grad": weight_grad.weight_grad,
    "dropout": dropout.dropout,
    "draw": dropout.draw,
}
