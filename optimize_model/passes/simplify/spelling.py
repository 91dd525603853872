"""What an old opset means, said in the way that every opset reads alike."""

from __future__ import annotations

import onnx_ir as ir

from ...graph.builder import Builder
from ...graph.facts import fact
from ...graph.nodes import attribute, operands
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()


@rules.on("Softmax", "LogSoftmax", "Hardmax", required=True)
def softmax_axis(g: Builder, node: ir.Node) -> Replacement | None:
    """Before opset 13 a softmax spans every axis from `axis` on."""
    (x,), axis = operands(node), attribute(node, "axis")
    if g.program.opset >= 13 or axis == -1:
        return None
    if axis == len(fact(x).shape or ()) - 1:
        return g.copy(node, x, axis=-1)
    return g.Reshape(g.copy(node, g.Flatten(x, axis=axis), axis=-1), g.Shape(x))
