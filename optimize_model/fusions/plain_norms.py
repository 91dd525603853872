"""Keeps a residual sum and its LayerNormalization apart on the CPU.

In ONNX Runtime 1.32 on AVX2, SkipLayerNormalization takes five times as long as the two. That is a few percent of a
float32 layer, but beside integer products it would cost more than all fusions gain.
"""

from __future__ import annotations

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import op
from ..graph.rule import Replacement, RuleSet

rules = RuleSet()


@rules.on("Add", required=True)
def plain_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """A residual that is to stay apart from its norm is a Sum, since the runtime would fuse an Add on loading."""
    if "skip-layer-norm" in g.program.enabled:
        return None
    total = node.outputs[0]
    feeds_norm = any(op(reader) == "LayerNormalization" and slot == 0 for reader, slot in total.uses())
    is_residual = not any(map(facts.is_fixed, node.inputs))
    return g.Sum(*node.inputs) if feeds_norm and is_residual and facts.dtype(total) == ir.DataType.FLOAT else None
