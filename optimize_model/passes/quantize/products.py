"""Writes products and lookups that read integer weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, attributes, op, operands, optional
from .plan import PRODUCTS
from .weights import Rounded

BIAS_SLOTS = {"ms.DynamicQuantizeMatMul": 4, "ms.MatMulIntegerToFloat": 6, "ms.MatMulNBits": 5}
_INTEGER_ARITHMETIC = 4  # MatMulNBits' accuracy_level; at any other the CPU expands the whole weight in each run
_ATTENTION_SETTINGS = ("num_heads", "scale", "unidirectional", "mask_filter_value")
_HALVES = np.stack([np.arange(256) % 16, np.arange(256) // 16], axis=1) - 8  # the two 4-bit codes of each byte
_TINY = 1e-20


class Product(NamedTuple):
    x: ir.Value
    weight: Rounded
    depth: int
    bias: ir.Value | None
    per_token: bool
    is_shared: bool
    """Other products read the same input, and round it together."""


def is_shared(x: ir.Value) -> bool:
    return sum(op(reader) in (*PRODUCTS, "DynamicQuantizeLinear") for reader in x.consumers()) > 1


def lookup(g: Builder, ids: ir.Value, table: Rounded, depth: int, dtype: ir.DataType) -> ir.Value:
    """Standard operators, which read every grid and, unlike GatherBlockQuantized, reject an id out of range."""
    codes = g.Gather(table.codes, ids)
    if table.bits == 4:
        *blocks, size = facts.shape(codes)
        halves = g.Gather(g.constant(_HALVES, dtype), g.cast(codes, ir.DataType.INT32))
        codes = g.reshape(halves, (*blocks, 2 * size))
    codes, scales = g.cast(codes, dtype), g.cast(g.Gather(table.scales, ids), dtype)
    last = [facts.rank(scales)]
    if table.zero_points is not None:
        codes = g.Sub(codes, g.Unsqueeze(g.cast(g.Gather(table.zero_points, ids), dtype), last))
    elif table.bits == 8 and facts.dtype(table.codes) == ir.DataType.UINT8:
        codes = g.Sub(codes, g.scalar(128, codes))
    rows = g.Mul(codes, g.Unsqueeze(scales, last))
    return _joined_blocks(g, rows, depth) if _is_blocked(table) else rows


def multiply(g: Builder, product: Product) -> ir.Value:
    x = product.x
    if _is_blocked(product.weight):
        result = _block_product(g, x, product.weight, product.depth)
    elif product.per_token:  # Once every row peaks at 1, one range suits them all.
        peaks = g.Max(g.ReduceMax(g.Abs(x), [-1]), g.scalar(_TINY, x))
        result = g.Mul(_channel_product(g, g.Div(x, peaks), product), peaks)
    else:
        result = _channel_product(g, x, product)
    return g.add_bias(result, product.bias)


def attend(g: Builder, node: ir.Node, product: Product) -> ir.Value:
    """QAttention where it computes the same; otherwise the projection comes out, and the rest stays one operator."""
    weight, mask, score_bias = product.weight, optional(node, 3), optional(node, 5)
    settings = {name: found for name, found in attributes(node).items() if name in _ATTENTION_SETTINGS}
    channels = facts.width(operands(node)[1])
    widths = list(attribute(node, "qkv_hidden_sizes") or [channels // 3] * 3)
    if _is_blocked(weight) or product.per_token or score_bias is not None or len(set(widths)) > 1:
        parts = g.multi("Split", 3, multiply(g, product), widths, axis=-1)
        return g.op("ms.MultiHeadAttention", *parts, None, mask, score_bias, **settings)
    integers, scale, zero_point = g.multi("DynamicQuantizeLinear", 3, product.x)
    bias = product.bias or np.zeros(channels, np.float32)
    inputs = (integers, g.transpose(weight.codes, [1, 0]), bias, scale, weight.scales)
    return g.op("ms.QAttention", *inputs, mask, zero_point, weight.zero_points, **settings)


def _is_blocked(weight: Rounded) -> bool:
    return facts.rank(weight.scales) == 2


def _joined_blocks(g: Builder, blocks: ir.Value, depth: int) -> ir.Value:
    """The last two axes as one, without the padding of the last block."""
    *rows, count, size = facts.shape(blocks)
    return g.slice(g.reshape(blocks, (*rows, count * size)), len(rows), 0, depth)


def _channel_product(g: Builder, x: ir.Value, product: Product) -> ir.Value:
    weight = product.weight
    codes = g.transpose(weight.codes, [1, 0])
    if g.program.target.has_integer_products and not product.is_shared:
        return g.op("ms.DynamicQuantizeMatMul", x, codes, weight.scales, weight.zero_points)
    integers, scale, zero_point = g.multi("DynamicQuantizeLinear", 3, x)
    if g.program.target.has_integer_products:
        return g.op("ms.MatMulIntegerToFloat", integers, codes, scale, weight.scales, zero_point, weight.zero_points)
    sums = g.MatMulInteger(integers, codes, zero_point, weight.zero_points)
    return g.Mul(g.cast(sums, facts.dtype(x)), g.Mul(scale, weight.scales))


def _block_product(g: Builder, x: ir.Value, weight: Rounded, depth: int) -> ir.Value:
    scales = g.cast(weight.scales, facts.dtype(x))
    if weight.int4_block:
        floats = g.DequantizeLinear(weight.codes, g.transpose(scales, [1, 0]), axis=0, block_size=weight.int4_block)
        return g.MatMul(x, floats)
    channels, _, size = facts.shape(weight.codes)
    block = facts.static(size) * 8 // weight.bits
    if g.program.target.standard_only:  # in the layout that runtimes turn into their own operator
        parts = (_joined_blocks(g, weight.codes, depth), scales, weight.zero_points)
        turned = (part and g.transpose(part, [1, 0]) for part in parts)
        return g.MatMul(x, g.DequantizeLinear(*turned, axis=0, block_size=block))
    settings = {"K": depth, "N": channels, "bits": weight.bits, "block_size": block}
    zero_points = None if g.program.target.on_gpu else weight.zero_points
    return g.op("ms.MatMulNBits", x, weight.codes, scales, zero_points, accuracy_level=_INTEGER_ARITHMETIC, **settings)
