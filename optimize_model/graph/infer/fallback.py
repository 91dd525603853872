"""Facts for operators without a rule of ours: ONNX's own inference, then what the file declares."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from ...storage import subgraphs
from .. import facts
from ..dims import Dim
from ..facts import Fact
from .call import NodeCall

_SMALL = 64  # elements of a constant input that ONNX's inference may want to read


def infer_by_schema(call: NodeCall, opset: int) -> list[Fact]:
    node = call.node
    if node.domain or any(subgraphs(node)):
        return _as_declared(call)
    proto = onnx.helper.make_node(
        node.op_type,
        ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)],
        [f"out{index}" for index in range(len(node.outputs))],
    )
    proto.attribute.extend(ir.to_proto(found) for found in node.attributes.values())
    symbols: dict[str, Dim] = {}
    types, data = {}, {}
    for name, value in zip(proto.input, node.inputs):
        known = facts.fact(value)
        if value is None:
            continue
        if known.dtype is None:
            return _as_declared(call)
        dims = None if known.shape is None else [_spell(dim, symbols) for dim in known.shape]
        types[name] = onnx.helper.make_tensor_type_proto(known.dtype, dims)
        if known.tensor is not None and known.tensor.size <= _SMALL:
            data[name] = ir.serde.serialize_tensor(known.tensor)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset), proto, types, data
        )
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return _as_declared(call)
    return [_read(call, index, inferred.get(name), symbols) for index, name in enumerate(proto.output)]


def _spell(dim: Dim, symbols: dict[str, Dim]) -> int | str:
    if isinstance(dim, int):
        return dim
    name = f"size{len(symbols)}"
    symbols[name] = dim
    return name


def _read(call: NodeCall, output: int, proto: onnx.TypeProto | None, symbols: dict[str, Dim]) -> Fact:
    if proto is None or not proto.tensor_type.elem_type:
        return Fact()
    tensor = proto.tensor_type
    dims = [d.dim_value if d.HasField("dim_value") else symbols.get(d.dim_param) for d in tensor.shape.dim]
    return Fact(ir.DataType(tensor.elem_type), call.filled(dims, output) if tensor.HasField("shape") else None)


def _as_declared(call: NodeCall) -> list[Fact]:
    """Declared sizes go stale when people edit a model's inputs, so only the rank and the width are believed."""
    result = []
    for output, value in enumerate(call.node.outputs):
        known = Fact(declared_type(value))
        if known.dtype is not None and value.shape is not None:
            last = len(value.shape) - 1
            dims = [dim if axis == last and isinstance(dim, int) else None for axis, dim in enumerate(value.shape)]
            known.shape = call.filled(dims, output)
        result.append(known)
    return result


def declared_type(value: ir.Value) -> ir.DataType | None:
    return value.type.dtype if isinstance(value.type, ir.TensorType) and value.type.dtype else None
