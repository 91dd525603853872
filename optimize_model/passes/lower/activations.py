"""The operator that each target runs an activation with."""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts, opsets
from ...graph.builder import Builder
from ...graph.nodes import attribute, operands
from ...graph.rule import Replacement, RuleSet
from ...targets.kernels import has_kernel

rules = RuleSet()


@rules.on("core.Swish", required=True)
def lower_swish(g: Builder, node: ir.Node) -> Replacement | None:
    """QuickGelu is x * sigmoid(alpha * x) for any alpha."""
    (x,), alpha = operands(node), attribute(node, "alpha")
    if has_kernel(g.program, "ms.QuickGelu", facts.dtype(x)):
        return g.op("ms.QuickGelu", x, alpha=alpha)
    return g.Mul(x, g.Sigmoid(x if alpha == 1 else g.Mul(x, g.scalar(alpha, x))))


@rules.on("Gelu", required=True)
def lower_gelu(g: Builder, node: ir.Node) -> Replacement | None:
    """ONNX Runtime's own GELU operators need no newer opset."""
    name = "ms.FastGelu" if attribute(node, "approximate") == "tanh" else "ms.Gelu"
    if g.program.opset >= opsets.INTRODUCED["Gelu"] or not has_kernel(g.program, name, facts.dtype(node.outputs[0])):
        return None
    return g.op(name, *node.inputs)
