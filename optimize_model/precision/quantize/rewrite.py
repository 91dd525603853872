"""`--quantize int8`: products with weights, and vocabulary lookups, on 8-bit integers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import attribute, attributes, describe, op, operands, optional, private_producer
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...readers.linear import without_bias
from .plan import PRODUCTS, Plan, make_plan
from .weights import BLOCKS, CHANNELS, GPU_BLOCKS, ROWS, Matrix, Rounded, Rounder

_INTEGER_ARITHMETIC = 4  # MatMulNBits' accuracy_level; at any other the CPU expands the whole weight in each run
_ATTENTION_SETTINGS = ("num_heads", "scale", "unidirectional", "mask_filter_value")
_BIAS_SLOTS = {"ms.DynamicQuantizeMatMul": 4, "ms.MatMulIntegerToFloat": 6, "ms.MatMulNBits": 5}
_DESCRIPTIONS = {
    CHANNELS: "by column",
    BLOCKS: f"in blocks of {BLOCKS.block}",
    GPU_BLOCKS: f"in symmetric blocks of {GPU_BLOCKS.block}",
    ROWS: "by embedding row",
}


def quantize(program: Program, *, causal: bool, ids: Collection[str]) -> None:
    """`causal` says that the model is a decoder, and `ids` names its inputs that hold tokens."""
    plan = make_plan(program, causal=causal, ids=ids)
    program.notes += _notes(plan)
    rules = RuleSet()
    rules.on(*PRODUCTS, "Gather", name="quantize")(_Quantizer(plan).replace)
    rules.on("Add", name="quantize")(_add_bias)
    rewrite(program, rules)  # no folding yet: a weight looks private until its last reader is rewritten


def _notes(plan: Plan) -> list[str]:
    counts = Counter(plan.grids.values())
    done = ", ".join(f"{counts[grid]} {text}" for grid, text in _DESCRIPTIONS.items() if counts[grid])
    notes = [f"int8 weights: {done}" if done else "int8: no weight to quantize"]
    if counts[GPU_BLOCKS]:
        notes.append("int8: set ORT_FPA_INTB_GEMM=1 where the model runs, for CUDA's fast float16 x int8 GEMM")
    if plan.left:
        node, reason = next(iter(plan.left.items()))
        others = f" ({len(plan.left)} products are left in all)" if len(plan.left) > 1 else ""
        notes.append(f"int8: {describe(node)} is not quantized: {reason}{others}")
    return notes


class _Quantizer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.rounder = Rounder()

    def replace(self, g: Builder, node: ir.Node) -> Replacement | None:
        """Reads the weight as 8-bit integers."""
        if (matrices := self.plan.readers.get(node)) is None:
            return None
        parts = [self.rounder(g, matrix, self.plan.grids[matrix]) for matrix in matrices]
        weight = parts[0] if len(parts) == 1 else Rounded._make(g.Concat(*values, axis=0) for values in zip(*parts))
        if op(node) == "Gather":
            return _lookup(g, operands(node)[1], weight, matrices[0])
        if op(node) == "ms.Attention":
            return _attention(g, node, weight, matrices[0].depth)
        return _product(g, operands(node)[0], weight, matrices[0].depth, optional(node, 2))


def _add_bias(g: Builder, node: ir.Node) -> Replacement | None:
    """On the CPU, a product adds its bias while it turns its sums into floats."""
    x, bias = without_bias(node.outputs[0])
    if (
        bias is None
        or not g.program.target.has_integer_products
        or (product := private_producer(x, *_BIAS_SLOTS)) is None
    ):
        return None
    *inputs, old_bias = (optional(product, index) for index in range(_BIAS_SLOTS[op(product)] + 1))
    return g.copy(product, *inputs, bias) if old_bias is None else None


def _is_blocked(weight: Rounded) -> bool:
    return facts.rank(weight.codes) == 3


def _joined_blocks(g: Builder, blocks: ir.Value, depth: int) -> ir.Value:
    """The last two axes as one, without the padding of the last block."""
    *rows, count, size = facts.shape(blocks)
    return g.slice(g.reshape(blocks, (*rows, count * size)), len(rows), 0, depth)


def _lookup(g: Builder, ids: ir.Value, table: Rounded, matrix: Matrix) -> ir.Value:
    """Standard operators, which read every grid and, unlike GatherBlockQuantized, reject an id out of range."""
    codes, scales, zero_points = (g.cast(g.Gather(part, ids), facts.dtype(table.scales)) for part in table)
    last = [facts.rank(scales)]
    rows = g.Mul(g.Sub(codes, g.Unsqueeze(zero_points, last)), g.Unsqueeze(scales, last))
    return _joined_blocks(g, rows, matrix.depth) if _is_blocked(table) else rows


def _product(g: Builder, x: ir.Value, weight: Rounded, depth: int, bias: ir.Value | None) -> ir.Value:
    result = _block_product(g, x, weight, depth) if _is_blocked(weight) else _channel_product(g, x, weight)
    return g.add_bias(result, bias)


def _channel_product(g: Builder, x: ir.Value, weight: Rounded) -> ir.Value:
    codes = g.transpose(weight.codes, [1, 0])
    is_shared = sum(op(reader) in (*PRODUCTS, "DynamicQuantizeLinear") for reader in x.consumers()) > 1
    if g.program.target.has_integer_products and not is_shared:
        return g.op("ms.DynamicQuantizeMatMul", x, codes, weight.scales, weight.zero_points)
    integers, scale, zero_point = g.multi("DynamicQuantizeLinear", 3, x)
    if g.program.target.has_integer_products:  # query, key and value round their input once
        return g.op("ms.MatMulIntegerToFloat", integers, codes, scale, weight.scales, zero_point, weight.zero_points)
    sums = g.MatMulInteger(integers, codes, zero_point, weight.zero_points)
    return g.Mul(g.cast(sums, facts.dtype(x)), g.Mul(scale, weight.scales))


def _block_product(g: Builder, x: ir.Value, weight: Rounded, depth: int) -> ir.Value:
    channels, _, block = facts.shape(weight.codes)
    if g.program.target.standard_only:  # in the layout that runtimes turn into their own operator
        parts = (_joined_blocks(g, weight.codes, depth), weight.scales, weight.zero_points)
        return g.MatMul(x, g.DequantizeLinear(*(g.transpose(part, [1, 0]) for part in parts), axis=0, block_size=block))
    settings = {"K": depth, "N": channels, "bits": 8, "block_size": block, "accuracy_level": _INTEGER_ARITHMETIC}
    zero_points = None if g.program.target.on_gpu else weight.zero_points
    return g.op("ms.MatMulNBits", x, weight.codes, weight.scales, zero_points, **settings)


def _attention(g: Builder, node: ir.Node, weight: Rounded, depth: int) -> ir.Value:
    """QAttention where it computes the same; otherwise the projection comes out, and the rest stays one operator."""
    x, (bias, mask, _, score_bias) = operands(node)[0], (optional(node, index) for index in range(2, 6))
    settings = {name: found for name, found in attributes(node).items() if name in _ATTENTION_SETTINGS}
    channels = facts.static(facts.shape(weight.codes)[0])
    widths = list(attribute(node, "qkv_hidden_sizes") or [channels // 3] * 3)
    if _is_blocked(weight) or score_bias is not None or len(set(widths)) > 1:
        parts = g.multi("Split", 3, _product(g, x, weight, depth, bias), widths, axis=-1)
        return g.op("ms.MultiHeadAttention", *parts, None, mask, score_bias, **settings)
    integers, scale, zero_point = g.multi("DynamicQuantizeLinear", 3, x)
    inputs = (integers, g.transpose(weight.codes, [1, 0]), bias or np.zeros(channels, np.float32), scale, weight.scales)
    return g.op("ms.QAttention", *inputs, mask, zero_point, weight.zero_points, **settings)
