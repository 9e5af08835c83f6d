"""ATen's operators, and what their schemas say."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from convdrop.torch._compat.checks import NAMES_EXIST, assuming, aten, checking, expect, leaf, torch_C

with assuming(NAMES_EXIST):
    # The native functions behind torch.nn.functional.
    native_nn, native_functions = torch_C._nn, torch_C._VariableFunctions
    ATEN_TYPES = torch._ops.OpOverload, torch._ops.OpOverloadPacket
    READ_NUMBER = aten._local_scalar_dense.default
    without_autocast, negated_view = torch_C._DisableAutocast, torch._neg_view


# The functions on lists of tensors, each with the name of its function on one.
FOREACH_NAMES = {name: name.removeprefix("_foreach_") for name in dir(torch) if name.startswith("_foreach_")}


class Parameter(NamedTuple):
    name: str
    takes_tensor: bool
    is_keyword_only: bool
    is_required: bool
    default: Any


def name_of(operation: Any) -> str:
    """Of an operator or one of its overloads, such as "aten::add"."""
    name: str = getattr(operation, "overloadpacket", operation)._qualified_op_name
    return name


@cache
def signatures(name: str) -> list[list[Parameter]]:
    """One for each overload of the ATen operator that takes tensors, apart from those that write to an `out`."""
    found = []
    for schema in torch_C._jit_get_schemas_for_operator(f"aten::{name}"):
        parameters = [
            Parameter(
                each.name, "Tensor" in str(each.type), each.kwarg_only, not each.has_default_value(), each.default_value
            )
            for each in schema.arguments
        ]
        if any(each.takes_tensor for each in parameters) and not any(each.is_out for each in schema.arguments):
            found.append(parameters)
    return found


with checking("ATen describes its operators' parameters"):
    _expected = [Parameter("self", True, False, True, None), Parameter("approximate", False, True, False, "none")]
    expect(signatures("gelu"), [_expected])
    expect([name_of(aten.add), name_of(aten.add_.Tensor)], ["aten::add", "aten::add_"])


def named_arguments(operation: Any, arguments: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    """Those of one overload, with its defaults."""
    parameters = operation._schema.arguments
    defaults = {each.name: each.default_value for each in parameters if each.has_default_value()}
    return {**defaults, **dict(zip([each.name for each in parameters], arguments, strict=False)), **options}


@cache
def _written_names(operation: Any) -> list[str]:
    return [each.name for each in operation._schema.arguments if each.alias_info and each.alias_info.is_write]


def written_arguments(operation: Any, arguments: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    names = _written_names(operation)
    return [named_arguments(operation, arguments, options).get(name) for name in names]


@cache
def out_names(operation: Any) -> list[str]:
    return [each.name for each in operation._schema.arguments if each.is_out]


@cache
def works_in_place(operation: Any) -> bool:
    """Whether it writes to operands, none of which is an `out`, and returns nothing new."""
    schema = operation._schema
    has_out = any(each.is_out for each in schema.arguments)
    return bool(_written_names(operation)) and not has_out and all(each.alias_info for each in schema.returns)


with checking("ATen says which operands an operator writes to"):
    expect(named_arguments(aten.add.Tensor, [1, 2], {}), {"self": 1, "other": 2, "alpha": 1})
    expect([written_arguments(each, [1, 2], {"out": 3}) for each in (aten.add_.Tensor, aten.add.out)], [[1], [3]])
    expect(list(map(works_in_place, [aten.add_.Tensor, aten.add.out, aten.add.Tensor])), [True, False, False])
    with torch.autocast("cpu"), without_autocast():
        expect((leaf(1, 1) @ negated_view(leaf(1, 1))).dtype, torch.float32)
