"""Writes products and lookups that read integer weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, attributes, op, operands, optional
from ...targets.operators import F32
from . import activations
from .packing import Packed
from .plan import PRODUCTS
from .rotation import rotate

BIAS_SLOTS = {"ms.DynamicQuantizeMatMul": 4, "ms.MatMulIntegerToFloat": 6, "ms.MatMulNBits": 5}
_INTEGER_ARITHMETIC = 4  # MatMulNBits' accuracy_level; at any other the CPU expands the whole weight in each run
_ATTENTION_SETTINGS = ("num_heads", "scale", "unidirectional", "mask_filter_value")
_HALVES = np.stack([np.arange(256) % 16, np.arange(256) // 16], axis=1)  # the two 4-bit codes of each byte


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
    rows = _joined_blocks(g, rows, table.depth) if table.scheme.block else rows
    return rotate(g, rows, table.scheme.rotation, back=True)


def multiply(g: Builder, product: Product) -> ir.Value:
    weight = product.weight
    x = rotate(g, product.x, weight.scheme.rotation)
    if weight.scheme.block:
        result = _block_product(g, x, weight)
    elif weight.scheme.activations == "float":
        result = _float_product(g, x, weight)
    else:
        result = _channel_product(g, x, product)
    return g.add_bias(result, product.bias)


def attend(g: Builder, node: ir.Node, product: Product) -> ir.Value:
    """QAttention where it computes the same; otherwise the projections come out, and the rest stays one operator."""
    weight, mask, score_bias = product.weight, optional(node, 3), optional(node, 5)
    settings = {name: found for name, found in attributes(node).items() if name in _ATTENTION_SETTINGS}
    channels = facts.width(operands(node)[1])
    widths = list(attribute(node, "qkv_hidden_sizes") or [channels // 3] * 3)
    if weight.scheme.activations == "batch" and score_bias is None and len(set(widths)) == 1:
        x = activations.by_batch(g, rotate(g, product.x, weight.scheme.rotation))
        bias = product.bias or np.zeros(channels, np.float32)
        inputs = (x.codes, g.transpose(weight.codes, [1, 0]), bias, x.scale, weight.scales)
        return g.op("ms.QAttention", *inputs, mask, x.zero_point, **settings)
    if weight.scheme.activations != "token" or g.program.target.in_browser:
        parts = g.multi("Split", 3, multiply(g, product), widths, axis=-1)
        return g.op("ms.MultiHeadAttention", *parts, None, mask, score_bias, **settings)
    # Three products need no copy to part them, and attention adds the bias as it sorts the heads.
    pieces = zip(*(g.multi("Split", 3, whole, widths, axis=0) for whole in (weight.codes, weight.scales)))
    parts = [
        multiply(g, product._replace(weight=weight._replace(codes=codes, scales=scales), bias=None))
        for codes, scales in pieces
    ]
    return g.op("ms.MultiHeadAttention", *parts, product.bias, mask, score_bias, **settings)


def takes_bias(g: Builder, node: ir.Node) -> bool:
    """A scale for each row would multiply the bias too, and JSEP refuses MatMulNBits with one."""
    if op(node) == "ms.MatMulIntegerToFloat":
        return facts.fact(node.inputs[2]).shape in ((), (1,))
    return op(node) != "ms.MatMulNBits" or not g.program.target.in_browser


def _joined_blocks(g: Builder, blocks: ir.Value, depth: int) -> ir.Value:
    """The last two axes as one, without the padding of the last block."""
    *rows, count, size = facts.shape(blocks)
    return g.slice(g.reshape(blocks, (*rows, count * size)), len(rows), 0, depth)


def _channel_product(g: Builder, x: ir.Value, product: Product) -> ir.Value:
    weight, is_fused = product.weight, g.program.target.has_integer_products
    codes, by_batch = g.transpose(weight.codes, [1, 0]), weight.scheme.activations == "batch"
    # In a browser the integers stay visible, for `lower.uploads`.
    if is_fused and by_batch and not product.is_shared and not g.program.target.in_browser:
        return g.op("ms.DynamicQuantizeMatMul", x, codes, weight.scales)
    integers, scale, zero_point, factor = (activations.by_batch if by_batch else activations.by_token)(g, x)
    scales = weight.scales if factor == 1 else g.Mul(weight.scales, np.float32(factor))
    if is_fused:
        return g.op("ms.MatMulIntegerToFloat", integers, codes, scale, scales, zero_point)
    sums = g.cast(g.MatMulInteger(integers, codes, zero_point), F32)
    # ONNX Runtime fuses the first spelling with the bias after it, which is wrong with a scale for each row.
    return g.Mul(sums, g.Mul(scale, scales)) if by_batch else g.Mul(g.Mul(sums, scales), scale)


def _float_product(g: Builder, x: ir.Value, weight: Packed) -> ir.Value:
    """The runtime expands the weight once, as it loads the model."""
    codes = g.cast(weight.codes, F32)
    codes = g.Sub(codes, g.Unsqueeze(g.cast(weight.zero_points, F32), [1])) if weight.zero_points else codes
    floats = g.Mul(codes, g.Unsqueeze(g.cast(weight.scales, F32), [1]))
    return g.MatMul(x, g.transpose(g.cast(floats, facts.dtype(x)), [1, 0]))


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
