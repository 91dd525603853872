"""Packed QKV and KV: projections interleaved by head, which CUDA's fused attention kernels read without a copy."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...analysis.linear import read_projection
from ...analysis.operands import uniform
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, attributes, is_private, only_first_output_used, operands, optional
from ...graph.rule import Replacement, RuleSet
from ...targets.kernels import need_kernel

rules = RuleSet()

_HEAD_MULTIPLE, _LARGEST_HEAD = 8, 256  # of the kernels that take packed inputs


@rules.on("ms.Attention", name="packed-qkv")
def packed_qkv(g: Builder, node: ir.Node) -> Replacement | None:
    """Gives self-attention packed QKV from one MatMul, on CUDA."""
    x, weight = operands(node)[:2]
    unbiased = optional(node, 2) is None or uniform(node.inputs[2]) == 0
    if not unbiased or not _is_plain(node) or not facts.is_fixed(weight):
        return None
    return _attend(g, node, [], x, weight, 3)


@rules.on("ms.MultiHeadAttention", name="packed-kv")
def packed_kv(g: Builder, node: ir.Node) -> Replacement | None:
    """Gives cross-attention without biases or masks packed KV from one MatMul, on CUDA."""
    if len(node.inputs) != 3 or not _is_plain(node) or not all(map(is_private, operands(node)[1:])):
        return None
    key, value = map(read_projection, operands(node)[1:])
    if key is None or value is None or key.x is not value.x or key.weight is value.weight or key.bias or value.bias:
        return None
    if facts.rank(key.x) != 3 or facts.shape(key.weight) != facts.shape(value.weight):
        return None
    return _attend(g, node, [operands(node)[0]], key.x, g.Concat(key.weight, value.weight, axis=1), 2)


def columns_by_head(g: Builder, weight: ir.Value, parts: int, heads: int) -> ir.Value:
    """Reorders the last axis from (part, head, size) to (head, part, size)."""
    order = np.arange(facts.width(weight)).reshape(parts, heads, -1).swapaxes(0, 1)
    return g.Gather(weight, order.ravel(), axis=facts.rank(weight) - 1)


def _is_plain(node: ir.Node) -> bool:
    settings = {name for name in node.attributes if attribute(node, name)}
    return settings <= {"num_heads", "scale"} and not any(node.inputs[3:]) and only_first_output_used(node)


def _attend(
    g: Builder, node: ir.Node, query: list[ir.Value], x: ir.Value, weight: ir.Value, parts: int
) -> ir.Value | None:
    heads = attribute(node, "num_heads")
    size = facts.width(weight) // (parts * heads)
    if size % _HEAD_MULTIPLE or size > _LARGEST_HEAD:
        return None
    need_kernel(g.program, "ms.MultiHeadAttention", facts.dtype(x))
    product = g.MatMul(x, columns_by_head(g, weight, parts, heads))
    packed = g.reshape(product, (*facts.shape(x)[:2], heads, parts, size))
    settings = {name: found for name, found in attributes(node).items() if name in ("num_heads", "scale")}
    return g.op("ms.MultiHeadAttention", *query, packed, **settings)
