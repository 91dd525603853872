"""Keeps JSEP, the older WebGPU provider, from overwriting the indices of an embedding.

It computes int64 tensors on the host and uploads them at once, ahead of the work that is queued. The runtime gives
tensors of one inferred shape the same buffer, so a second upload can replace the first before it is read.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph import facts
from ..graph.nodes import op
from ..graph.program import Program


def give_indices_own_buffers(program: Program) -> None:
    """Hides their shape from the runtime. The rules would take these nodes for no-ops, so none runs after this."""
    for node in [node for node in program.graph.all_nodes() if _reads_uploaded_indices(node)]:
        indices = node.inputs[1]
        sizes = ir.node("Shape", [indices])
        unknown = ir.node("Abs", sizes.outputs)
        hidden = ir.node("Reshape", [indices, *unknown.outputs])
        for added in (sizes, unknown, hidden):
            facts.set_fact(added.outputs[0], facts.Fact(ir.DataType.INT64))
        node.prepend([sizes, unknown, hidden])
        node.replace_input_with(1, hidden.outputs[0])


def _reads_uploaded_indices(node: ir.Node) -> bool:
    if op(node) != "Gather" or (table := node.inputs[0]) is None or (indices := node.inputs[1]) is None:
        return False
    is_computed = indices.producer() is not None and facts.known_rank(indices) != 0
    return is_computed and facts.is_float(table) and facts.fact(indices).dtype == ir.DataType.INT64
