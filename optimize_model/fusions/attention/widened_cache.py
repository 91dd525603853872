"""A float16 KV cache that the graph casts to float32 for its attention.

Appending inside the operator costs one more Cast of the cache, so it pays only on the way to a shared buffer.
"""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.operands import aligned
from ...graph import facts
from ...graph.attention import BIAS, KEY, KEY_MASK, PAST_KEY, QUERY, VALUE
from ...graph.builder import Builder
from ...graph.heads import side_by_side
from ...graph.nodes import attribute, attributes, operands, optional, producer
from ...graph.ops import RESHAPES
from ...graph.rule import Replacement, RuleSet
from .write import cheapest_mask

rules = RuleSet()


@rules.on("core.Attention", name="attention")
def append_to_widened_cache(g: Builder, node: ir.Node) -> Replacement | None:
    """Keys and values that are appended to a cache and then widened can as well be widened first."""
    query, dtype = operands(node)[QUERY], facts.dtype(node.outputs[0])
    batch, queries, _ = facts.shape(query)
    joins = [join for slot in (KEY, VALUE) if (join := _append_before(operands(node)[slot], queries))]
    if len(set(joins)) < 2 or optional(node, PAST_KEY) is not None:
        return None
    bias, key_mask, settings = optional(node, BIAS), optional(node, KEY_MASK), attributes(node)
    if bias is not None and key_mask is None and not attribute(node, "causal"):
        dims = (batch, attribute(node, "heads"), queries, facts.shape(joins[0].outputs[0])[2])
        bias, mask = cheapest_mask(g, bias, dims, cached=True, splits=not attribute(node, "guarded"))
        key_mask = mask.keys
        settings |= mask.attributes(dtype) | ({"guarded": 0} if bias is None else {})
    pasts = [g.cast(operands(join)[0], dtype) for join in joins]
    news = [g.cast(side_by_side(g, operands(join)[1]), dtype) for join in joins]
    inputs = (query, *news, bias and g.reshape(bias, aligned(bias, 4)), key_mask)
    result, *presents = g.multi("core.Attention", 3, *inputs, *pasts, **settings)
    narrowed = {join.outputs[0]: g.cast(new, facts.dtype(join.outputs[0])) for join, new in zip(joins, presents)}
    return {node.outputs[0]: result, **narrowed}


def _append_before(value: ir.Value, queries: object) -> ir.Node | None:
    """The Concat of (batch, heads, tokens, size) that adds an entry for each query, in a narrower type than `value`."""
    cast = producer(value, "Cast")
    narrow = operands(cast)[0] if cast else None
    reshape = producer(narrow, *RESHAPES)
    join = producer(reshape.inputs[0] if reshape else narrow, "Concat")
    if join is None or len(join.inputs) != 2 or facts.rank(join.outputs[0]) != 4 or facts.axis_of(join, 0) != 2:
        return None
    batch, heads, tokens, size = dims = facts.shape(join.outputs[0])
    if facts.shape(value) != dims and (heads, facts.shape(value)) != (1, (batch, tokens, size)):
        return None
    widens = facts.dtype(join.outputs[0]) in facts.HALF_TYPES and facts.dtype(value) == ir.DataType.FLOAT
    return join if widens and facts.shape(operands(join)[1])[2] == queries else None
