"""The residual norms of a model whose products are integer ones, by our doing or the input's."""

from __future__ import annotations

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.driver import rewrite
from ..graph.nodes import op
from ..graph.program import Program
from ..graph.rule import Replacement, RuleSet

rules = RuleSet()

_INTEGER_OPERATORS = ("DynamicQuantizeLinear", "QuantizeLinear", "ms.DynamicQuantizeMatMul", "ms.MatMulNBits")


def keep_norms_plain(program: Program) -> None:
    if any(op(node) in _INTEGER_OPERATORS for node in program.graph.all_nodes()):
        rewrite(program, rules)


@rules.on("Add")
def plain_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """Beside integer products, the CPU's slow SkipLayerNormalization would cost more than all fusions gain."""
    # On AVX2 it takes five times as long as a sum and a LayerNormalization. The runtime would fuse an Add by itself.
    total = node.outputs[0]
    feeds_norm = any(op(reader) == "LayerNormalization" and slot == 0 for reader, slot in total.uses())
    is_residual = not any(map(facts.is_fixed, node.inputs))
    return g.Sum(*node.inputs) if feeds_norm and is_residual and facts.dtype(total) == ir.DataType.FLOAT else None
