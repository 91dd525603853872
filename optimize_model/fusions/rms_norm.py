"""RMSNormalization where the target has none, as below opset 23. The Skip operators take theirs first."""

from __future__ import annotations

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import attribute, operands
from ..graph.program import Program
from ..graph.rule import Replacement, RuleSet
from ..targets.kernels import has_kernel

rules = RuleSet()


def has_rms_norm(program: Program, dtype: ir.DataType) -> bool:
    """Whether an RMSNormalization will be of use: as it is, or for the norms that follow a residual sum."""
    return any(has_kernel(program, name, dtype) for name in ("RMSNormalization", "ms.SkipSimplifiedLayerNormalization"))


def decomposed(g: Builder, node: ir.Node) -> ir.Value:
    """In the order of steps that the runtime fuses as it loads the model."""
    x, scale = operands(node)
    wide = g.cast(x, ir.DataType.FLOAT) if facts.dtype(x) in facts.HALF_TYPES else x
    axes = [axis - facts.rank(x) for axis in range(facts.axis_of(node, -1), facts.rank(x))]
    square = g.ReduceMean(g.Pow(wide, g.scalar(2, wide)), axes)
    normalized = g.Div(wide, g.Sqrt(g.Add(square, g.scalar(attribute(node, "epsilon", 1e-5), wide))))
    return g.Mul(g.cast(normalized, facts.dtype(scale)), scale)


@rules.on("RMSNormalization", required=True)
def lower_rms_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """Without the operator, an RMS norm is written out."""
    return None if has_kernel(g.program, "RMSNormalization", facts.dtype(operands(node)[0])) else decomposed(g, node)
