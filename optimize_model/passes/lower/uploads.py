"""Keeps JSEP, the older WebGPU provider, from overwriting masks, indices and the results of integer products.

It computes with int64 and 8-bit tensors on the host and uploads the results at once, ahead of the queued work. The
runtime gives tensors of one inferred shape the same buffer, so a second upload can replace the first before it is read.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.dims import is_static
from ...graph.nodes import op, operands, optional
from ...graph.program import Program

_LEAVING_INT64 = ("Cast", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_INTEGER_PRODUCTS = ("ms.MatMulIntegerToFloat", "ms.QAttention")
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


def give_uploads_own_buffers(program: Program) -> None:
    """Hides their shapes from the runtime. The rules would take these nodes for no-ops, so none runs after this."""
    for node in list(program.graph.all_nodes()):
        result = facts.fact(node.outputs[0])
        if _leaves_bytes(node):
            _hide_size_of_bytes(program, node)
            facts.set_fact(node.outputs[0], facts.Fact(result.dtype))
        elif op(node) in _LEAVING_INT64:
            full = [slot for slot, value in enumerate(operands(node)) if facts.fact(value).shape == result.shape]
            is_inner = result.dtype != ir.DataType.INT64 and not node.outputs[0].is_graph_output()
            if is_inner and full and _hide_shape(node, full[0]):
                facts.set_fact(node.outputs[0], facts.Fact(result.dtype))
        elif facts.is_float(node.outputs[0]):
            for slot, value in enumerate(node.inputs):
                if value is not None and value.producer() is not None:
                    _hide_shape(node, slot)


def _leaves_bytes(node: ir.Node) -> bool:
    first, result = facts.fact(optional(node, 0)), node.outputs[0]
    is_computed = first.dtype in _BYTES and not first.fixed and (op(node) == "Cast" or op(node) in _INTEGER_PRODUCTS)
    return is_computed and facts.fact(result).dtype not in _BYTES and not result.is_graph_output()


def _hide_size_of_bytes(program: Program, reader: ir.Node) -> None:
    """The runtime would fold a fixed shape, so that one gets the sum of none of the elements added to it."""
    value, added = operands(reader)[0], list[ir.Node]()

    def add(name: str, *inputs: ir.Value | list[int], **attributes: int) -> ir.Value:
        values = [program.constants.of_array(np.array(v, np.int64)) if isinstance(v, list) else v for v in inputs]
        added.append(ir.node(name, values, attributes))
        return added[-1].outputs[0]

    sizes, dims = add("Shape", value), facts.fact(value).shape
    if dims is not None and is_static(dims):
        nothing = add("Cast", add("Slice", add("Reshape", value, [-1]), [0], [0]), to=int(ir.DataType.INT64))
        sizes = add("Add", sizes, add("ReduceSum", nothing))
    reader.replace_input_with(0, add("Reshape", value, add("Abs", sizes)))
    reader.prepend(added)


def _holds_sizes(known: facts.Fact) -> bool:
    """Kernels read those on the host."""
    return known.contents is not None and known.contents.ndim < 2


def _hide_shape(reader: ir.Node, slot: int) -> bool:
    value = reader.inputs[slot]
    assert value is not None
    known = facts.fact(value)
    if known.dtype != ir.DataType.INT64 or known.shape == () or known.fixed or _holds_sizes(known):
        return False
    sizes = ir.node("Shape", [value])
    unknown = ir.node("Abs", sizes.outputs)
    hidden = ir.node("Reshape", [value, *unknown.outputs])
    for added in (sizes, unknown, hidden):
        facts.set_fact(added.outputs[0], facts.Fact(ir.DataType.INT64))
    reader.prepend([sizes, unknown, hidden])
    reader.replace_input_with(slot, hidden.outputs[0])
    return True
