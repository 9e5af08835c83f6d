"""PyTorch's own samples of its `nn.functional` and core operators, from the installed package."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import convdrop.torch as bridge

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db


def _is_core(operator):
    packet = getattr(torch.ops.aten, operator.aten_name or operator.name, None)
    return packet is not None and any(torch.Tag.core in getattr(packet, each).tags for each in packet.overloads())


OPERATORS = {
    each.full_name: each
    for each in op_db
    if (each.name.startswith("nn.functional") or _is_core(each)) and torch.float32 in each.supported_dtypes("cpu")
}
# Their values are random, or uninitialised.
UNREPEATABLE = ("dropout", "rrelu", "randn", "empty", "resize_", "multi_head_attention")


def samples(operator, most=None):
    torch.manual_seed(0)
    found = list(operator.sample_inputs("cpu", torch.float32, requires_grad=operator.supports_autograd))
    return found[:: -(-len(found) // most)] if most and found else found


def reversed_in_memory(tensor):
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def run(operator, sample, arrange=lambda tensor: tensor):
    """The results, and then the gradients of the operands."""

    def fresh(value):
        if not isinstance(value, torch.Tensor):
            return value
        return arrange(value.detach().clone() if "strided" not in operator.name else value.detach()).requires_grad_(
            value.requires_grad
        )

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        operands = input, arguments, options = tree_map(fresh, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(1)
    results = [each for each in tree_leaves(operator(input, *arguments, **options)) if isinstance(each, torch.Tensor)]
    if operator.name.startswith("native_") or "_native_" in operator.name:
        results = results[:1]
    outputs = [each for each in results if each.requires_grad]
    leaves = [each for each in tree_leaves(operands) if getattr(each, "requires_grad", False)]
    if not outputs:
        return results
    cotangents = [((torch.arange(each.numel()) % 7 - 2) * 0.25).view(each.shape).to(each.dtype) for each in outputs]
    return [*results, *torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)]


def uncovered(operator, sample):
    return {each.operation for each in bridge.coverage(bridge.enabled()(lambda: run(operator, sample) and None), ())}
