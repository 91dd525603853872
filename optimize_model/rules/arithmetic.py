"""Sums and products with fewer or smaller steps."""

from __future__ import annotations

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import both_orders, is_private, need, op, producer
from ..graph.rule import Replacement, RuleSet
from .operands import need_free_rounding

rules = RuleSet()
final = RuleSet()


def scaled(value: ir.Value) -> tuple[ir.Value, float] | None:
    """`x` and `factor`, if the value is a float `x` multiplied or divided by a constant scalar."""
    node = producer(value, "Mul", "Div")
    if node is None or not facts.is_float(value):
        return None
    for x, other in both_orders(node)[: 2 if op(node) == "Mul" else 1]:
        if number := facts.scalar_for(other, x):
            return x, number if op(node) == "Mul" else 1 / number
    return None


def times(g: Builder, x: ir.Value, factor: float) -> ir.Value:
    dtype = facts.dtype(x)
    need(dtype.tiny <= abs(factor) <= float(dtype.max), "the joint factor does not fit the type")
    return g.Mul(x, g.scalar(factor, x))


@rules.on("Mul", "Div")
def merge_factors(g: Builder, node: ir.Node) -> Replacement | None:
    """Scaling twice is scaling once by the product."""
    outer = scaled(node.outputs[0])
    if outer is None or not is_private(outer[0]) or (inner := scaled(outer[0])) is None:
        return None
    need_free_rounding(node.outputs[0])
    return times(g, inner[0], inner[1] * outer[1])
