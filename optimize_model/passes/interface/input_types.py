"""Narrows the model's int64 inputs."""

from __future__ import annotations

import onnx_ir as ir

from ...graph.facts import fact
from ...graph.nodes import op
from ...graph.program import Program

# The operator and the input that take int32 just as well.
_TAKES_INT32 = frozenset({("Cast", 0), ("Gather", 1), ("GatherElements", 1), ("Shape", 0), ("Size", 0)})


def narrow_inputs(program: Program) -> None:
    """An input with a default keeps its type, and so does one that is an output too."""
    graph = program.graph
    for value in graph.inputs:
        if fact(value).dtype != ir.DataType.INT64 or value.is_initializer() or value.is_graph_output():
            continue
        uses = [use for use in value.uses() if (op(use.node), use.idx) not in _TAKES_INT32]
        value.type = ir.TensorType(ir.DataType.INT32)
        if uses:
            graph.insert_before(graph[0], cast := ir.node("Cast", [value], {"to": int(ir.DataType.INT64)}))
            for reader, index in uses:
                reader.replace_input_with(index, cast.outputs[0])
