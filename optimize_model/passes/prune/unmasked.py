"""The CPU's flash attention takes no mask, not even one of all ones. So a batch without padding gets its own branch."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, attributes, need, only_first_output_used, operands, optional
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()

_MASK = 4


@rules.on("ms.MultiHeadAttention")
def skip_full_mask(g: Builder, node: ir.Node) -> Replacement | None:
    """Attention takes its flash path whenever the batch has no padding."""
    if (mask := optional(node, _MASK)) is None or node.graph is not g.program.graph:
        return None
    need(len(node.inputs) == _MASK + 1 and only_first_output_used(node), "it has a bias or a KV cache")
    need(not attribute(node, "unidirectional", 0) and facts.rank(operands(node)[1]) == 3, "it has no flash path")
    need(facts.rank(mask) > 1, "its mask holds lengths")
    # Flattened, since a reduction over the batch would keep one row of the mask from serving a whole batch.
    is_full = g.Greater(g.ReduceMin(g.Reshape(mask, [-1]), keepdims=0), g.constant(0, facts.dtype(mask)))

    def attend(inputs: int, inner: Builder) -> list[ir.Value]:
        return [inner.op("ms.MultiHeadAttention", *node.inputs[:inputs], **attributes(node))]

    return g.choose(is_full, partial(attend, _MASK), partial(attend, _MASK + 1))[0]
