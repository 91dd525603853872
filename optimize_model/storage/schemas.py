"""Checks standard nodes against their schemas, so that rules can rely on them."""

import functools
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from ..errors import InputError
from .structure import describe


class _Schema(NamedTuple):
    inputs: range
    outputs: range
    required_inputs: tuple[int, ...]
    attribute_types: dict[str, int]


def check_nodes(model: ir.Model) -> None:
    newest = onnx.defs.onnx_opset_version()
    opset = declared if 0 < (declared := model.opset_imports.get("", 0)) < newest else newest
    for node in model.graph.all_nodes():
        if node.domain == "" and (schema := _schema(node.op_type, opset)) and (fault := _fault(node, schema)):
            raise InputError(f"{describe(node)} {fault}; export the model again")


def _fault(node: ir.Node, schema: _Schema) -> str | None:
    if len(node.inputs) not in schema.inputs or len(node.outputs) not in schema.outputs:
        return f"has {len(node.inputs)} inputs and {len(node.outputs)} outputs, which {node.op_type} cannot have"
    if any(node.inputs[index] is None for index in schema.required_inputs):
        return f"lacks an input that {node.op_type} needs"
    for name, attribute in node.attributes.items():
        if schema.attribute_types.get(name, attribute.type) != attribute.type:
            return f"has the wrong type for its attribute {name!r}"
    return None


@functools.cache
def _schema(op_type: str, opset: int) -> _Schema | None:
    if not onnx.defs.has(op_type, opset):
        return None
    schema: Any = onnx.defs.get_schema(op_type, opset)
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    return _Schema(
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        tuple(index for index, formal in enumerate(schema.inputs) if formal.option == single),
        {name: int(attribute.type) for name, attribute in schema.attributes.items()},
    )
