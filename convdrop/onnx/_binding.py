"""Checks a node against its schema, and binds its attributes to its operator's rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import IR_VERSION, AttributeProto, NodeProto, TensorProto, checker, defs, helper

from convdrop._tensor import Tensor
from convdrop.onnx._errors import invalid
from convdrop.onnx._operators import RULES, Rule
from convdrop.onnx._opsets import schema_of
from convdrop.onnx._types import HELD_IN, NARROW, NUMBERS, name_of, wrapped

# The attributes that choose the type of a result.
_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type")


class Operation(NamedTuple):
    rule: Rule
    options: dict[str, Any]
    elem_types: list[int]  # of the results
    # What convdrop lacks to run it.
    missing: list[str]

    def bound(self) -> Callable[..., Sequence[Tensor]]:
        """Its results have the dtypes that hold their types."""
        function, options = self.rule.function, self.options
        if self.rule.is_random:
            options = {**options, "node": object()}
        finishes = [
            (HELD_IN[elem_type], elem_type if elem_type in NARROW and not self.rule.only_moves else 0)
            for elem_type in self.elem_types
        ]

        def compute(*arguments: Any) -> Sequence[Tensor]:
            found, results = function(*arguments, **options), []
            for (dtype, narrow), each in zip(finishes, (found,) if isinstance(found, Tensor) else found, strict=False):
                each = each if each._array.dtype is dtype else each.to(dtype)
                results.append(wrapped(each, narrow) if narrow else each)
            return results

        return compute


def _python_value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [each.decode(errors="replace") for each in value]
    return value.decode(errors="replace") if attribute.type == AttributeProto.STRING else value


def _check(node: NodeProto, attributes: Sequence[AttributeProto], opset: int, label: str) -> None:
    inputs, outputs = (["x" * bool(name) for name in names] for names in (node.input, node.output))
    plain = NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=attributes)
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = IR_VERSION, {"": opset}
    try:
        checker.check_node(plain, context)
    except (checker.ValidationError, UnicodeError) as error:
        raise invalid(f"{label} does not fit its operator in opset {opset}: {str(error).rstrip('. ')}") from None


def _result_types(
    schema: defs.OpSchema, elem_types: Sequence[int | None], count: int, values: Mapping[str, Any], label: str
) -> list[int]:
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    inputs, outputs, chosen = schema.inputs, schema.outputs, dict[str, int]()

    def choose(formal: defs.OpSchema.FormalParameter, elem_type: int) -> int:
        options = allowed.get(formal.type_str, [formal.type_str])
        if name_of(elem_type) not in options:
            raise invalid(f"{label} cannot have {name_of(elem_type)} as its {formal.name}, only {', '.join(options)}")
        if chosen.setdefault(formal.type_str, elem_type) != elem_type:
            raise invalid(
                f"{label} needs one type, but has {name_of(chosen[formal.type_str])} and {name_of(elem_type)}"
            )
        return elem_type

    for at, elem_type in enumerate(elem_types):
        formal = inputs[min(at, len(inputs) - 1)]
        if elem_type is not None:
            choose(formal, elem_type)
        elif formal.option != defs.OpSchema.FormalParameterOption.Optional:
            raise invalid(f"{label} has no name for its input {at}")
    named = [values[name] for name in _TYPE_ATTRIBUTES if name in values]
    if schema.name == "ConstantOfShape":
        named = [values["value"].data_type if "value" in values else TensorProto.FLOAT]
    results = []
    for at in range(count):
        formal = outputs[min(at, len(outputs) - 1)]
        options = allowed.get(formal.type_str, [formal.type_str])
        if formal.type_str not in chosen:
            # The schema may allow one type only. Otherwise an attribute names it, or it is the first input's.
            only = [NUMBERS[options[0]]] if len(options) == 1 else []
            choose(formal, next(iter([*only, *named, *elem_types]), None) or TensorProto.UNDEFINED)
        results.append(chosen[formal.type_str])
    return results


def operation_of(
    node: NodeProto,
    attributes: Sequence[AttributeProto],
    elem_types: Sequence[int | None],
    opset: int,
    label: str,
    tensor_of: Callable[[TensorProto], Tensor | None],
) -> Operation:
    name, rule, schema = node.op_type, RULES[node.op_type], schema_of(node.op_type, opset)
    assert schema is not None, "the survey has found it"
    _check(node, attributes, opset, label)
    given = {each.name: _python_value(each) for each in attributes}
    defaults = {
        key: _python_value(each.default_value) for key, each in schema.attributes.items() if each.default_value.type
    }
    values = defaults | given
    results = _result_types(schema, elem_types, len(node.output), values, label)

    missing = [f"{name} with {key}" for key in given if key not in rule.parameters and key not in rule.ignored]
    for elem_type in {*elem_types, *results} - {None}:
        if elem_type not in HELD_IN or (rule.only_floats and HELD_IN[elem_type].kind != "f"):
            missing.append(f"{name} of {name_of(elem_type or 0)}")
    context = {
        "opset": opset,
        "outputs": len(results),
        "input_type": next(iter(elem_types), None),
        "output_type": next(iter(results), None),
    }
    options = {
        key: tensor_of(value) if isinstance(value, TensorProto) else value
        for key, value in (values | context).items()
        if key in rule.parameters
    }
    return Operation(rule, options, results, missing)
