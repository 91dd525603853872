"""Converts a QDQ model to CUDA's QOrdered operators.

They take symmetric int8, per-tensor for activations and per-tensor or per-channel for weights. Every rule
starts at the QuantizeLinear that ends a layer.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.linear import without_bias
from ...analysis.operands import scaled
from ...errors import OptionError
from ...fusions.attention.links import MAX_LINKS
from ...fusions.attention.scores import read_attention
from ...graph import facts
from ...graph.attention import BIAS, KEY_MASK, PAST_KEY, is_plain
from ...graph.builder import Builder, Operand
from ...graph.driver import rewrite
from ...graph.nodes import (
    REFUSAL,
    Refusal,
    attribute,
    both_orders,
    describe,
    maker_of,
    need,
    only_first_output_used,
    op,
    operands,
    optional,
    private_producer,
    producer,
)
from ...graph.ops import LAYOUT
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...graph.tags import Tag
from ...graph.view import View, build, read_view
from ...targets.kernels import need_limits
from ...targets.operators import F32
from ..simplify import CANONICAL

attention = RuleSet()
layers = RuleSet()

_INT8 = ir.DataType.INT8
_COLUMN_MAJOR, _ROW_MAJOR = 0, 1
_TRIED = Tag[bool]("ends an int8 attention")
_TRANSPOSED = Tag[tuple[ir.Value, np.ndarray]]("column-major")  # so that layers that share a weight go on sharing it
_ALIGNMENT = 4  # of the dimensions of an int8 MatMul


class _Quantized(NamedTuple):
    data: ir.Value
    scale: float


class _Linear(NamedTuple):
    x: _Quantized
    weight: ir.Value  # declared (K, N), and stored column by column
    weight_scale: np.ndarray
    bias: ir.Value | None


def fuse_qordered(program: Program) -> None:
    """Attention goes first, since it takes its projections with it."""
    if not program.target.has("ms.QOrderedMatMul"):
        raise OptionError(f"the QOrdered operators have no kernels for {program.target}; pass --target cuda")
    rewrite(program, attention)
    left = [REFUSAL.get(node) or "it is malformed" for node in program.graph.all_nodes() if _TRIED.get(node)]
    for reason in left:
        program.note("no-qordered-attention", f"QOrderedAttention was not written: {reason}")
    rewrite(program, RuleSet(CANONICAL, layers))
    if not any(op(node).startswith("ms.QOrdered") for node in program.graph.all_nodes()):
        program.note(
            "no-qordered", "no QOrdered operator was written: no layer lies between symmetric int8 Q and DQ nodes"
        )


def _scales(node: ir.Node) -> np.ndarray:
    """Those of a QuantizeLinear or DequantizeLinear that the kernels can stand in for."""
    data, zero = operands(node)[0] if op(node) == "DequantizeLinear" else node.outputs[0], optional(node, 2)
    symmetric = facts.dtype(data) == _INT8 and (zero is None or not facts.array(zero).any())
    need(symmetric and not attribute(node, "block_size"), f"{describe(node)} is not symmetric int8")
    scales = facts.array(node.inputs[1])
    need(scales.dtype == np.float32 and np.all(scales > 0), f"{describe(node)} has no positive float32 scale")
    return scales


def _scale(node: ir.Node) -> float:
    need((scales := _scales(node)).size == 1, f"{describe(node)} is not quantized per-tensor")
    return scales.item()


def _quantized(value: ir.Value) -> _Quantized:
    if (node := producer(value, "DequantizeLinear")) is None:
        raise Refusal(f"{describe(value)} is not quantized")
    return _Quantized(operands(node)[0], _scale(node))


def _rounded_from(value: ir.Value) -> ir.Value | None:
    """The activation that `value` is the quantized and dequantized form of."""
    back = producer(value, "DequantizeLinear")
    forth = None if back is None else producer(back.inputs[0], "QuantizeLinear")
    return None if forth is None or facts.is_constant(forth.inputs[0]) else forth.inputs[0]


def _linear(g: Builder, value: ir.Value) -> _Linear:
    unbiased, bias = without_bias(value)
    product = producer((bias and _rounded_from(unbiased)) or unbiased, "MatMul")
    if product is None:
        raise Refusal(f"{describe(value)} is not a MatMul with a weight")
    x, weight = operands(product)
    need(facts.rank(x) in (2, 3) and facts.rank(weight) == 2, f"{describe(product)} has too many axes")
    stored, scales = _TRANSPOSED.get(weight) or _TRANSPOSED.set(weight, _column_major(g, weight))
    return _Linear(_quantized(x), stored, scales, bias and g.constant(_numbers(bias)))


def _column_major(g: Builder, weight: ir.Value) -> tuple[ir.Value, np.ndarray]:
    turn = producer(weight, "Transpose")
    back = producer(weight if turn is None else turn.inputs[0], "DequantizeLinear")
    if back is None:
        raise Refusal(f"{describe(weight)} is not quantized")
    scales, dims = _scales(back), [facts.static(dim) for dim in facts.shape(weight)]
    need(
        scales.size == 1 or facts.axis_of(back, 1) == (turn is None),
        f"{describe(back)} is quantized per input channel",
    )
    need(all(dim % _ALIGNMENT == 0 for dim in dims), f"a weight's dimensions are not multiples of {_ALIGNMENT}")
    # Quantization-aware training leaves the weight in float, behind a QuantizeLinear.
    forth = producer(back.inputs[0], "QuantizeLinear")
    stored = operands(forth or back)[0]
    need(facts.is_constant(stored), f"{describe(stored)} is not a constant")
    if forth is not None:
        same_axis = attribute(forth, "axis") == attribute(back, "axis")
        need(np.array_equal(_scales(forth), scales) and same_axis, "a weight's Q and DQ scales differ")

    def compute() -> np.ndarray:
        columns = facts.array(stored) if turn else facts.array(stored).T
        if forth is not None:
            columns = np.clip(np.rint(columns / scales.reshape(-1, 1)), -128, 127).astype(np.int8)
        return columns.reshape(dims)

    return g.lazy(compute, _INT8, dims, stored.name or "weight"), scales.reshape(-1 if scales.size > 1 else ())


def _numbers(bias: ir.Value) -> np.ndarray:
    if (back := producer(bias, "DequantizeLinear")) is None:
        return facts.array(bias).astype(np.float32)
    zero = 0 if optional(back, 2) is None else facts.array(back.inputs[2])
    return ((facts.array(back.inputs[0]).astype(np.int64) - zero) * facts.array(back.inputs[1])).astype(np.float32)


@layers.on("QuantizeLinear", name="qordered")
def qordered_layer(g: Builder, node: ir.Node) -> Replacement | None:
    """With --qordered, fuses a QDQ MatMul, GELU, LayerNorm or attention into its QOrdered operator."""
    value = operands(node)[0]
    view, chain = read_view(value, g.sizes)
    if (back := producer(view.source, "DequantizeLinear")) is not None and _scale(back) == _scale(node):
        return build(g, View(operands(back)[0], view.axes, view.offset))
    if (layer := private_producer(value, "Add", "Gelu", "LayerNormalization", "MatMul")) is None or chain:
        return None
    scale = np.float32(_scale(node))
    if op(layer) in ("Add", "MatMul"):
        return _product(g, layer, scale)
    x = _quantized(operands(layer)[0])
    orders = {"order_X": _ROW_MAJOR, "order_Y": _ROW_MAJOR}
    if op(layer) == "Gelu":
        need(attribute(layer, "approximate", "none") == "none", "QOrderedGelu has no tanh approximation")
        return g.op("ms.QOrderedGelu", x.data, np.float32(x.scale), scale, **orders)
    gain, shift, columns = operands(layer)[1], optional(layer, 2), (facts.width(value),)
    need(facts.rank(value) == 3 and facts.axis_of(layer, -1) == 2, "the norm is not over the last of three axes")
    need(
        only_first_output_used(layer) and {facts.shape(gain), facts.shape(shift or gain)} == {columns},
        "the norm's statistics are read, or its weights are not per-channel",
    )
    inputs = (x.data, np.float32(x.scale), gain, shift or np.zeros(facts.width(value), np.float32), scale)
    return g.op("ms.QOrderedLayerNormalization", *inputs, axis=-1, epsilon=attribute(layer, "epsilon", 1e-5), **orders)


def _product(g: Builder, layer: ir.Node, scale: np.float32) -> ir.Value:
    value, residual = layer.outputs[0], list[Operand]()
    for term, other in both_orders(layer) if op(layer) == "Add" else ():
        if (
            producer(other, "DequantizeLinear")
            and not facts.is_fixed(other)
            and private_producer(term, "Add", "MatMul")
        ):
            need(facts.shape(other) == facts.shape(term), "the residual broadcasts")
            value, residual = term, [_quantized(other).data, np.float32(_quantized(other).scale)]
    x, weight, weight_scale, bias = _linear(g, value)
    inputs = (x.data, np.float32(x.scale), weight, weight_scale, scale, bias, *residual)
    return g.op("ms.QOrderedMatMul", *inputs, order_A=_ROW_MAJOR, order_B=_COLUMN_MAJOR, order_Y=_ROW_MAJOR)


class _Unrounded:
    """Rebuilds an attention block without its Q and DQ nodes, for the attention reader, and notes their scales."""

    def __init__(self, g: Builder) -> None:
        self.g = g
        self.products: list[ir.Value] = []
        self.scales: dict[ir.Value, float] = {}  # of a rebuilt product, Softmax or projection, before any factor

    def rebuilt(self, value: ir.Value, depth: int = MAX_LINKS) -> tuple[ir.Value, ir.Value, float]:
        """The value, the layer that it comes from, and the factor since."""
        g, node = self.g, value.producer()
        if node is None or not depth or not facts.is_float(value):
            return value, value, 1
        if (source := _rounded_from(value)) is not None:
            found, origin, factor = self.rebuilt(source, depth - 1)
            self.scales.setdefault(origin, _scale(node) / abs(factor))
            return found, origin, factor
        if (scaling := scaled(value)) is not None:
            found, origin, factor = self.rebuilt(scaling[0], depth - 1)
            return g.Mul(found, g.scalar(scaling[1], found)), origin, factor * scaling[1]
        if op(node) in LAYOUT:
            found, origin, factor = self.rebuilt(operands(node)[0], depth - 1)
            return g.copy(node, found, *node.inputs[1:]), origin, factor
        is_product = op(node) == "MatMul" and facts.rank(operands(node)[1]) > 2
        if is_product or op(node) == "Softmax" or (op(node) == "Add" and facts.rank(value) == 4):
            parts = [self.rebuilt(item, depth - 1) for item in operands(node)]
            found = g.copy(node, *(part[0] for part in parts))
            self.products += [found] if is_product else []
            return found, found, math.prod(part[2] for part in parts) if is_product else 1
        return value, value, 1

    def scale_of(self, value: ir.Value, what: str) -> np.float32:
        need(value in self.scales, f"its {what} are not quantized")
        return np.float32(self.scales[value])


@attention.on("QuantizeLinear", name="qordered")
def qordered_attention(g: Builder, node: ir.Node) -> Replacement | None:
    """An attention block between int8 tensors is one operator, with its projections."""
    outer, _ = read_view(operands(node)[0], g.sizes)
    weighing = private_producer(outer.source, "MatMul")
    softmax = weighing and producer(_rounded_from(operands(weighing)[0]), "Softmax")
    if softmax is None:
        return None
    _TRIED.set(node, True)
    block = _Unrounded(g)
    block.rebuilt(outer.source)
    need(len(block.products) == 2, "its scores are not a MatMul of queries and keys")
    scores, weighed = block.products
    product = maker_of(weighed)
    attended = (read_attention(g, product) or {}).get(weighed)
    inner = None if attended is None else read_view(attended, g.sizes)[0]
    if inner is None or (core := producer(inner.source, "core.Attention")) is None:
        raise Refusal("it is not scaled dot-product attention")
    fused = _attention(g, core, block, scores, operands(product)[0], np.float32(_scale(node)))
    return build(g, View(build(g, View(fused, inner.axes)), outer.axes))


def _attention(
    g: Builder, core: ir.Node, block: _Unrounded, scores: ir.Value, weights: ir.Value, scale: np.float32
) -> ir.Value:
    parts, heads, mask = operands(core)[:3], attribute(core, "heads"), optional(core, KEY_MASK)
    width = facts.width(parts[0])
    need(is_plain(core) and not (optional(core, BIAS) or optional(core, PAST_KEY)), "it has more than a padding mask")
    need(
        math.isclose(attribute(core, "scale"), (width / heads) ** -0.5, rel_tol=1e-5),
        "its scale is not 1/sqrt(head size)",
    )
    q, k, v = linears = [_linear(g, part) for part in parts]
    need(
        q.x == k.x == v.x and {facts.shape(part) for part in parts} == {(*facts.shape(q.x.data)[:2], width)},
        "it is not self-attention",
    )
    present = g.expand(g.constant(1, ir.DataType.INT32), facts.shape(q.x.data)[:2])
    inputs: list[Operand] = [
        q.x.data,
        np.float32(q.x.scale),
        *(block.scale_of(part, "queries, keys and values") for part in parts),
        *(linear.weight for linear in linears),
        *(linear.weight_scale for linear in linears),
        *(linear.bias or g.constant(np.zeros(width), F32) for linear in linears),
        block.scale_of(scores, "scores"),
        block.scale_of(weights, "probabilities"),
        scale,
        present if mask is None else g.cast(mask, ir.DataType.INT32),
    ]
    orders = {"order_input": _ROW_MAJOR, "order_weight": _COLUMN_MAJOR, "order_output": _ROW_MAJOR}
    return need_limits(g.op("ms.QOrderedAttention", *inputs, num_heads=heads, qkv_hidden_sizes=[width] * 3, **orders))
