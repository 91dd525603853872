"""Reads the standard Attention operator, so that the transposes and repeats around it go as well."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...analysis.masks import band
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import exact_quotient
from ...graph.heads import HEADS_FIRST, separated
from ...graph.nodes import attribute, is_used, need, operands, optional, producer
from ...graph.ops import LAYOUT
from ...graph.rule import Replacement, RuleSet
from ...graph.view import build
from ...targets.kernels import has_kernel
from ...targets.operators.attention_forms import STANDARD
from .block import Adjustment, Block, broadcast, for_each_query, read_operand, reshaped
from .guards import read_guard
from .write import write

rules = RuleSet()


@rules.on("Attention", name="attention")
def lift_attention(g: Builder, node: ir.Node) -> Replacement | None:
    """The standard operator is read as a block, to be written like any other."""
    heads, kv_heads = attribute(node, "q_num_heads"), attribute(node, "kv_num_heads")
    softcap, merged = attribute(node, "softcap", 0.0), facts.rank(operands(node)[0]) == 3
    uneven_cache = optional(node, 4) is not None and len({facts.shape(x)[-1] for x in operands(node)[1:3]}) > 1
    gpu_bias = g.program.target.on_gpu and (bias := optional(node, 3)) is not None and facts.is_float(bias)
    is_written = has_kernel(g.program, "Attention", facts.dtype(node.outputs[0])) and all(
        g.program.target.computes(form) or not form.holds(node) for form in STANDARD
    )
    if (
        is_written
        and merged
        and (g.program.target.standard_only or softcap or heads != kv_heads or uneven_cache or gpu_bias)
    ):
        return None  # as we would write it
    stays_standard = g.program.target.standard_only or (not merged and _is_grouped_across(node))
    stays_standard |= gpu_bias and producer(node.inputs[1], "Pad") is not None
    if is_written and stays_standard and not any(producer(x, *LAYOUT, "Expand", "Concat") for x in node.inputs[1:3]):
        return None  # keys and values that come separated leave nothing to gain
    known = {"q_num_heads", "kv_num_heads", "softcap", "scale", "is_causal", "qk_matmul_output_mode"}
    need(set(node.attributes) <= known | {"softmax_precision"} and len(node.inputs) <= 6, "it has unknown options")
    need(not any(map(is_used, node.outputs[3:])), "its scores are read")
    query, *new = (separated(g, x, count) for x, count in zip(operands(node), (heads, kv_heads, kv_heads)))
    pasts = [optional(node, 4), optional(node, 5)]
    key, value = (x if past is None else g.Concat(past, x, axis=2) for past, x in zip(pasts, new))
    (batch, heads, length, size), (_, kv_heads, keys, _) = facts.shape(query), facts.shape(key)
    rows = (batch, kv_heads, exact_quotient(heads, kv_heads) or 0, length)
    (q, q_scale), (k, k_scale) = read_operand(g, query), read_operand(g, key)
    k, v = (
        for_each_query(g, view.with_axes([*view.axes[:2], (), *view.axes[2:]]), rows)
        for view in (k, read_operand(g, value, scalable=False)[0])
    )
    scale = attribute(node, "scale", facts.static(size) ** -0.5) * q_scale * k_scale
    block = Block(reshaped(q, (*rows, size)), k, v, facts.dtype(query), scale, softcap, guarded=True)
    masks = [optional(node, 3)]
    if attribute(node, "is_causal", 0):
        masks.append(band(g, length, keys, 0 if pasts[0] is None else facts.shape(pasts[0])[2]))
    for mask in filter(None, masks):
        need(facts.dtype(mask) in (ir.DataType.BOOL, facts.dtype(query)), "its mask has an unusual type")
        need(facts.shape(mask)[-1] == keys or not isinstance(facts.shape(mask)[-1], int), "its mask is too short")
        view = broadcast(g, read_operand(g, mask, scalable=False)[0], (batch, heads, length, keys))
        kind = "Add" if facts.is_float(mask) else "keep"
        block.adjustments.append(Adjustment(kind, reshaped(view, (*rows, keys)), -math.inf))
    guard = None
    if not merged and masks[0] is not None and facts.is_float(masks[0]):
        guard = read_guard(g, node.outputs[0], masks[0])
    if guard is not None:
        seen = broadcast(g, read_operand(g, guard.seen, scalable=False)[0], (batch, heads, length, keys))
        block.seen = reshaped(seen, (*rows, keys))
    attended, presents = write(g, block, block.dtype)
    by_head = reshaped(attended, (batch, heads, length, attended.shape[-1]))
    result = reshaped(by_head.transposed(HEADS_FIRST), facts.shape(node.outputs[0])) if merged else by_head
    outputs = [build(g, result), presents.get(key, key), presents.get(value, value)]
    return {**presents, **dict(zip(node.outputs, outputs)), **({guard.result: outputs[0]} if guard else {})}


def _is_grouped_across(node: ir.Node) -> bool:
    """Grouped heads with no cache and without a key for each query, which only the standard operator takes."""
    query, key = map(facts.shape, operands(node)[:2])
    return query[1] != key[1] and query[2] != key[2] and optional(node, 4) is None
