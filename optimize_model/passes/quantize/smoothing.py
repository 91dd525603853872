"""Applies a recipe's smoothing to a product's input, inside the norm or the product before it if possible."""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import both_orders, op, operands, optional, private_producer, producer
from ...graph.ops import NORMS
from .plan import PRODUCTS
from .products import BIAS_SLOTS
from .recipes import Smoothing

_SCALE_SLOTS = {"ms.DynamicQuantizeMatMul": 2, "ms.MatMulIntegerToFloat": 3}


def smoothed(g: Builder, x: ir.Value, smoothing: Smoothing) -> ir.Value:
    dtype, is_centred = facts.dtype(x), smoothing.centre is not None
    factors = g.constant(smoothing.factors, dtype)
    if not is_centred and (gated := _through_gate(g, x, factors)) is not None:
        return gated
    if (norm := _absorbing_norm(x, is_centred)) is None:
        return g.Mul(g.Sub(x, g.constant(smoothing.centre, dtype)) if is_centred else x, factors)
    (data, gain, *_), bias = operands(norm), optional(norm, 2)
    shift = (0 if bias is None else facts.array(bias)) - (0 if smoothing.centre is None else smoothing.centre)
    bias = g.constant(shift * smoothing.factors, dtype) if bias or is_centred else None
    return g.copy(norm, data, g.constant(facts.array(gain) * smoothing.factors, dtype), bias)


def extra_passes(x: ir.Value, *, is_centred: bool) -> int:
    """Over the input, for smoothing it."""
    gate = private_producer(x, "Mul")
    if gate and not is_centred and any(private_producer(factor, "MatMul") for factor in gate.inputs):
        return 0
    return 0 if _absorbing_norm(x, is_centred) else 1 + is_centred


def _through_gate(g: Builder, x: ir.Value, factors: ir.Value) -> ir.Value | None:
    """In a gated MLP, the factors go into the scales of the up projection, which is quantized by now."""
    for scaled, other in both_orders(gate) if (gate := private_producer(x, "Mul")) else ():
        product = private_producer(scaled, *_SCALE_SLOTS)
        if product and facts.shape(scaled)[-1:] == facts.shape(factors):
            inputs, slot = list(product.inputs), _SCALE_SLOTS[op(product)]
            if len(inputs) <= BIAS_SLOTS[op(product)]:
                inputs[slot] = g.Mul(inputs[slot], factors)
                return g.Mul(g.copy(product, *inputs), other)
        elif (inner := _through_gate(g, scaled, factors)) is not None:
            return g.Mul(inner, other)
    return None


def _absorbing_norm(x: ir.Value, is_centred: bool) -> ir.Node | None:
    norm = producer(x, *(("LayerNormalization",) if is_centred else NORMS))
    if norm is None or x is not norm.outputs[0] or not _feeds_only_products(x):
        return None
    if (dims := facts.fact(x).shape) is None:
        return None
    weights = [value for value in norm.inputs[1:] if value is not None]
    by_channel = all(facts.is_constant(value) and facts.shape(value) == dims[-1:] for value in weights)
    return norm if by_channel and facts.axis_of(norm, -1) == len(dims) - 1 else None


def _feeds_only_products(x: ir.Value) -> bool:
    return not x.is_graph_output() and all(op(reader) in PRODUCTS and slot == 0 for reader, slot in x.uses())
