"""Writes products and lookups that read integer weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, attributes, op, operands, optional
from .packing import Packed
from .plan import PRODUCTS

BIAS_SLOTS = {"ms.DynamicQuantizeMatMul": 4, "ms.MatMulIntegerToFloat": 6, "ms.MatMulNBits": 5}
_INTEGER_ARITHMETIC = 4  # MatMulNBits' accuracy_level; at any other the CPU expands the whole weight in each run
_ATTENTION_SETTINGS = ("num_heads", "scale", "unidirectional", "mask_filter_value")
_HALVES = np.stack([np.arange(256) % 16, np.arange(256) // 16], axis=1)  # the two 4-bit codes of each byte
_TINY = 1e-20


class Product(NamedTuple):
    x: ir.Value
    weight: Packed
    bias: ir.Value | None
    is_shared: bool
    """Other products read the same input, and round it together."""


def is_shared(x: ir.Value) -> bool:
    return sum(op(reader) in (*PRODUCTS, "DynamicQuantizeLinear") for reader in x.consumers()) > 1


def lookup(g: Builder, ids: ir.Value, table: Packed, dtype: ir.DataType) -> ir.Value:
    """Standard operators, which read every scheme and, unlike GatherBlockQuantized, reject an id out of range."""

    def numbers(stored: ir.Value) -> ir.Value:
        found = g.Gather(stored, ids)
        if table.scheme.bits == 8:
            return g.cast(found, dtype)
        *blocks, size = facts.shape(found)
        return g.reshape(g.Gather(g.constant(_HALVES, dtype), g.cast(found, ir.DataType.INT32)), (*blocks, 2 * size))

    codes, scales = numbers(table.codes), g.cast(g.Gather(table.scales, ids), dtype)
    last = [facts.rank(scales)]
    if table.zero_points is not None:
        zeros = numbers(table.zero_points)
        zeros = g.slice(zeros, -1, 0, facts.width(scales)) if table.scheme.bits == 4 else zeros
        codes = g.Sub(codes, g.Unsqueeze(zeros, last))
    elif facts.dtype(table.codes) == ir.DataType.UINT8:
        codes = g.Sub(codes, g.scalar(1 << table.scheme.bits - 1, codes))
    rows = g.Mul(codes, g.Unsqueeze(scales, last))
    return _joined_blocks(g, rows, table.depth) if table.scheme.block else rows


def multiply(g: Builder, product: Product) -> ir.Value:
    x = product.x
    if product.weight.scheme.block:
        result = _block_product(g, x, product.weight)
    elif product.weight.scheme.activations == "token":  # Once every row peaks at 1, one range suits them all.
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
    if weight.scheme.activations != "batch" or score_bias is not None or len(set(widths)) > 1:
        parts = g.multi("Split", 3, multiply(g, product), widths, axis=-1)
        return g.op("ms.MultiHeadAttention", *parts, None, mask, score_bias, **settings)
    integers, scale, zero_point = g.multi("DynamicQuantizeLinear", 3, product.x)
    bias = product.bias or np.zeros(channels, np.float32)
    inputs = (integers, g.transpose(weight.codes, [1, 0]), bias, scale, weight.scales)
    return g.op("ms.QAttention", *inputs, mask, zero_point, weight.zero_points, **settings)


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


def _block_product(g: Builder, x: ir.Value, weight: Packed) -> ir.Value:
    scales, scheme = g.cast(weight.scales, facts.dtype(x)), weight.scheme
    if not g.program.target.standard_only:
        settings = {"K": weight.depth, "N": facts.shape(scales)[0], "bits": scheme.bits, "block_size": scheme.block}
        inputs = (x, weight.codes, scales, weight.zero_points)
        return g.op("ms.MatMulNBits", *inputs, accuracy_level=_INTEGER_ARITHMETIC, **settings)
    # In the layout that runtimes turn into their own operator.
    codes = weight.codes if scheme.bits == 4 else g.transpose(_joined_blocks(g, weight.codes, weight.depth), [1, 0])
    turned = (part and g.transpose(part, [1, 0]) for part in (scales, weight.zero_points))
    return g.MatMul(x, g.DequantizeLinear(codes, *turned, axis=0, block_size=scheme.block))
