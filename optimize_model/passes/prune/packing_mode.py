"""Packing mode: padding removal on CUDA, whose attention kernels take the packed tokens too. They need right padding.

`padding` decides which nodes may skip the padded positions. Only packing, restoring and attention differ here.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx_ir as ir

from ...analysis.linear import joined_projection
from ...analysis.masks import floor_of, floored, is_right_padded
from ...errors import OptionError
from ...fusions.cuda.packed_heads import columns_by_head
from ...graph import facts
from ...graph.attention import BIAS, KEY_MASK, PAST_KEY, is_plain
from ...graph.builder import Builder
from ...graph.nodes import attribute, need, op, operands, optional
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...targets.kernels import need_kernel
from ...targets.operators import F32
from .padding import NAME, Packing, as_packed, mark_restored, on_tokens, packing_of, plan_packing
from .rowwise import ROW_WISE

rules = RuleSet()


def plan(program: Program) -> None:
    if not program.right_padding:
        raise OptionError("on cuda, --remove-padding works only with right padding; pass --assume-right-padding too")
    plan_packing(program, zero_outputs=True)


def _removal(g: Builder, packing: Packing, x: ir.Value) -> ir.Node:
    """The model's one RemovePadding, made for `x` if there is none yet. Each would make the host wait for the GPU."""
    need(is_right_padded(g.program, packing.mask), "the mask is not a model input, so it may not be right-padded")
    counts = g.ReduceSum(g.cast(packing.mask, ir.DataType.INT32), [1], keepdims=0)
    lengths = g.Max(counts, g.scalar(1, counts))  # a batch without a real token would be a launch of no threads
    if not any(op(reader) == "ms.RemovePadding" for reader in lengths.consumers()):
        need_kernel(g.program, "ms.RemovePadding", facts.dtype(x))
        g.multi("ms.RemovePadding", 4, x, lengths)
    return next(reader for reader in lengths.consumers() if op(reader) == "ms.RemovePadding")


def _pack(g: Builder, packing: Packing, x: ir.Value) -> ir.Value:
    removal = _removal(g, packing, x)
    tokens, offsets = removal.outputs[:2]
    if removal.inputs[0] is x:
        return tokens
    batch, length = facts.shape(offsets)
    g.sizes.learn_at_most(facts.shape(tokens)[0], batch * length)
    kept = g.Slice(g.reshape(offsets, [batch * length]), [0], g.Gather(g.Shape(tokens), [0]))
    return g.Gather(g.Flatten(x, axis=2), kept)


def _restore(g: Builder, packing: Packing, tokens: ir.Value) -> ir.Value:
    need_kernel(g.program, "ms.RestorePadding", facts.dtype(tokens))
    return g.op("ms.RestorePadding", tokens, _removal(g, packing, tokens).outputs[1])


@rules.on(*ROW_WISE, name=NAME)
def skip_padding_on_cuda(g: Builder, node: ir.Node) -> Replacement | None:
    """Per-token operators run between RemovePadding and RestorePadding."""
    if (packing := packing_of(node)) is None:
        return None
    return on_tokens(g, node, partial(_pack, g, packing), partial(_restore, g, packing))


@rules.on("core.Attention", name=NAME)
def attend_packed(g: Builder, node: ir.Node) -> Replacement | None:
    """Self-attention takes the packed tokens as they are."""
    packing, parts, heads = packing_of(node), operands(node)[:3], attribute(node, "heads")
    if packing is None or optional(node, KEY_MASK) is not packing.mask or not any(map(as_packed, parts)):
        return None
    batch, length = facts.shape(packing.mask)
    need(all(facts.shape(part)[:-1] == (batch, length) for part in parts), "it is not self-attention")
    need(
        is_plain(node) and not any(node.inputs[PAST_KEY:]),
        "packed attention takes no causal mask, soft-capping, GQA or KV cache",
    )
    need_kernel(g.program, "ms.PackedMultiHeadAttention", facts.dtype(parts[0]))
    if (bias := optional(node, BIAS)) is not None:
        bias = g.expand(floored(g, bias, floor_of(facts.dtype(bias))), (*facts.shape(bias)[:2], length, length))
    tokens = [as_packed(part) or _pack(g, packing, part) for part in parts]
    _, offsets, cumulative, _ = _removal(g, packing, parts[0]).outputs
    inputs = (*tokens, None, offsets, cumulative, bias)
    result = g.op("ms.PackedMultiHeadAttention", *inputs, num_heads=heads, scale=attribute(node, "scale"))
    return mark_restored(_restore(g, packing, result))


@rules.on("ms.PackedMultiHeadAttention", name="packed-qkv")
def project_once(g: Builder, node: ir.Node) -> Replacement | None:
    """Gives packed attention its Q, K and V from one MatMul."""
    parts = operands(node)[:3]
    if None in parts or optional(node, 3) is not None or (found := joined_projection(g, parts)) is None:
        return None
    widths, heads, dtype = [facts.width(part) for part in parts], attribute(node, "num_heads"), facts.dtype(found.x)
    settings = {"num_heads": heads, "scale": attribute(node, "scale")}
    # Flash attention is for half precision without a bias, and only PackedMultiHeadAttention reaches it.
    if dtype == F32 or optional(node, 6) is not None or len(set(widths)) > 1:
        bias = found.bias or g.constant(np.zeros(sum(widths)), dtype)
        return g.op(
            "ms.PackedAttention", found.x, found.weight, bias, *node.inputs[4:], qkv_hidden_sizes=widths, **settings
        )
    packed = g.MatMul(found.x, columns_by_head(g, found.weight, 3, heads))
    packed = g.add_bias(packed, found.bias and columns_by_head(g, found.bias, 3, heads))
    packed = g.reshape(packed, (facts.shape(packed)[0], heads, 3, widths[0] // heads))
    return g.op("ms.PackedMultiHeadAttention", packed, None, None, None, *node.inputs[4:], **settings)
