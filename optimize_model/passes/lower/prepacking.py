"""MatMulNBits on the CPU packs a constant weight together with its scales, and gives zeros if those are not constant.

Scales that are stored in float16 become constant only through the runtime's constant folding. Behind an Identity, the
weight is constant exactly when they are, so the model is right with graph optimizations turned off too.
"""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import operands
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()


@rules.on("ms.MatMulNBits", required=True)
def pack_weight_with_scales(g: Builder, node: ir.Node) -> Replacement | None:
    """Keeps a weight from being prepacked without its scales."""
    x, codes, scales, *others = operands(node)
    if not facts.is_constant(codes) or facts.is_constant(scales) or not facts.is_fixed(scales):
        return None
    return g.copy(node, x, g.Identity(codes), scales, *others)
