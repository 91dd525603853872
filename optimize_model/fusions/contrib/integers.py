"""Fusions for the CPU in a model whose products are integer ones, by our doing or the input's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import (
    attributes,
    both_orders,
    need,
    only_first_output_used,
    operands,
    optional,
    private_producer,
    producer,
)
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from .. import plain_norms

rules = RuleSet()

_INTEGER_OPERATORS = ("DynamicQuantizeLinear", "QuantizeLinear", "ms.DynamicQuantizeMatMul", "ms.MatMulNBits")


def fuse_around_integers(program: Program) -> None:
    if program.has(*_INTEGER_OPERATORS):
        rewrite(program, RuleSet(plain_norms.rules, rules) if program.target.skip_norms_are_slow else rules)


class _IntegerProduct(NamedTuple):
    rounding: ir.Node  # the DynamicQuantizeLinear of its input
    codes: ir.Value
    scales: ir.Value
    zero_points: ir.Value


def _read_integer_product(g: Builder, value: ir.Value) -> _IntegerProduct | None:
    """`Cast(MatMulInteger(x, codes)) * (x's scale * scales)`, with a scale and a zero point for each column."""
    for sums, both in both_orders(scaling) if (scaling := private_producer(value, "Mul")) else ():
        cast = private_producer(sums, "Cast")
        product = private_producer(cast.inputs[0], "MatMulInteger") if cast else None
        rounding = producer(product.inputs[0], "DynamicQuantizeLinear") if product else None
        if product is None or rounding is None or (factors := producer(both, "Mul")) is None:
            continue
        _, scale, zero_point = rounding.outputs
        codes, scales = operands(product)[1], next((b for a, b in both_orders(factors) if a is scale), None)
        if scales is None or optional(product, 2) is not zero_point or facts.rank(codes) != 2:
            return None
        columns, zero_points = (facts.width(codes),), optional(product, 3) or g.constant(0, facts.dtype(codes))
        need(all(map(facts.is_constant, (codes, scales, zero_points))), "the weight is not a constant")
        need(all(facts.shape(part) in ((), (1,), columns) for part in (scales, zero_points)), "an unusual scale")
        spread = (g.constant(np.broadcast_to(facts.array(part), columns)) for part in (scales, zero_points))
        return _IntegerProduct(rounding, codes, *spread)
    return None


@rules.on("ms.MultiHeadAttention")
def integer_attention(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses the three int8 projections of a quantized model into QAttention."""
    if len(node.inputs) > 5 or not only_first_output_used(node):  # it takes no bias for the scores, and another cache
        return None
    parts = [found for value in node.inputs[:3] if value is not None and (found := _read_integer_product(g, value))]
    if len(parts) < 3 or len({(part.rounding, facts.width(part.codes), facts.dtype(part.codes)) for part in parts}) > 1:
        return None
    (rounding, *_), *weights = zip(*parts)
    codes, scales, zero_points = (g.Concat(*three, axis=-1) for three in weights)
    x, scale, zero_point = rounding.outputs
    bias = optional(node, 3) or np.zeros(facts.width(codes), np.float32)
    inputs = (x, codes, bias, scale, scales, optional(node, 4), zero_point, zero_points)
    return g.op("ms.QAttention", *inputs, **attributes(node))
