"""Keeps JSEP, the older WebGPU provider, from overwriting masks and indices.

It computes with int64 tensors on the host and uploads the results at once, ahead of the work that is queued. The
runtime gives tensors of one inferred shape the same buffer, so a second upload can replace the first before it is read.
"""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.nodes import op, operands
from ...graph.program import Program

_LEAVING_INT64 = ("Cast", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def give_uploads_own_buffers(program: Program) -> None:
    """Hides their shapes from the runtime. The rules would take these nodes for no-ops, so none runs after this."""
    for node in list(program.graph.all_nodes()):
        result = facts.fact(node.outputs[0])
        if op(node) in _LEAVING_INT64:
            full = [slot for slot, value in enumerate(operands(node)) if facts.fact(value).shape == result.shape]
            is_inner = result.dtype != ir.DataType.INT64 and not node.outputs[0].is_graph_output()
            if is_inner and full and _hide_shape(node, full[0]):
                facts.set_fact(node.outputs[0], facts.Fact(result.dtype))
        elif facts.is_float(node.outputs[0]):
            for slot, value in enumerate(node.inputs):
                if value is not None and value.producer() is not None:
                    _hide_shape(node, slot)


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
