"""What any convolution must satisfy before transforms take its place."""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.operands import need_free_rounding
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import need, operands


def need_replaceable(g: Builder, conv: ir.Node) -> None:
    need(facts.dtype(operands(conv)[1]) == ir.DataType.FLOAT, "the transforms need float32")
    need(conv.graph is g.program.graph, "the runtime may not fold the weights of a subgraph at load")
    need_free_rounding(conv.outputs[0])
