"""Sums and products with fewer or smaller steps."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...analysis.operands import (
    aligned,
    is_single,
    need_free_rounding,
    need_full_precision,
    need_product_in_range,
    scaled,
    times,
)
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import without_units
from ...graph.nodes import both_orders, is_private, need, op, operands, private_producer
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()
final = RuleSet()


@rules.on("Mul", "Div")
def merge_factors(g: Builder, node: ir.Node) -> Replacement | None:
    """Scaling twice is scaling once by the product."""
    outer = scaled(node.outputs[0])
    if outer is None or not is_private(outer[0]) or (inner := scaled(outer[0])) is None:
        return None
    need_free_rounding(node.outputs[0])
    return times(g, inner[0], inner[1] * outer[1])


@final.on("Mul", "Div")
def collect_factors(g: Builder, node: ir.Node) -> Replacement | None:
    """The scales of both operands of a product or quotient are one scale."""
    left, right = (scaled(value) if is_private(value) else None for value in operands(node))
    if left is None or right is None or left[0] is right[0]:
        return None
    need_full_precision(node.outputs[0])
    need_free_rounding(node.outputs[0])
    factor = left[1] * right[1] if op(node) == "Mul" else left[1] / right[1]
    if _long_axes(right[0]) < _long_axes(left[0]):
        return g.copy(node, left[0], times(g, right[0], factor if op(node) == "Mul" else 1 / factor))
    return g.copy(node, times(g, left[0], factor), right[0])


def _long_axes(value: ir.Value) -> int:
    return len(without_units(facts.shape(value)))


@final.on("Add", "Mul")
def small_operands_first(g: Builder, node: ir.Node) -> Replacement | None:
    """Two small operands meet each other before they meet a large one."""
    result = node.outputs[0]
    for value, last in both_orders(node):
        inner = private_producer(value, op(node))
        for large, first in both_orders(inner) if inner else ():
            dims = facts.shape(result)
            pairs = zip(aligned(first, len(dims)), aligned(last, len(dims)), dims)
            if facts.shape(large) != dims or not any(a == b == 1 != dim for a, b, dim in pairs):
                continue
            need(not facts.known_contents(result), "sizes are computed in one fixed way")
            need(not _would_copy_a_weight(first, last), "it would store a weight twice")
            if facts.dtype(result).is_floating_point():
                need_full_precision(result)
                need_free_rounding(result)
                _need_range(node, first, last)
                # Adding a large number and taking it away again is a way to round.
                need((facts.known_scalar(first) or 0) * (facts.known_scalar(last) or 0) >= 0, "the constants cancel")
            return g.copy(node, large, g.copy(node, first, last))
    return None


def _need_range(node: ir.Node, a: ir.Value, b: ir.Value) -> None:
    if op(node) == "Mul":
        need_product_in_range(a, b)
    elif facts.is_constant(a) and facts.is_constant(b):
        with np.errstate(all="ignore"):
            need(np.isfinite(facts.array(a) + facts.array(b)).all(), "the joint term does not fit the type")


def _would_copy_a_weight(a: ir.Value, b: ir.Value) -> bool:
    """A runtime folds work on constants as it loads, whoever else reads them."""
    return facts.is_fixed(a) and facts.is_fixed(b) and not all(is_single(v) or is_private(v) for v in (a, b))


@final.on("Add")
def shift_range(g: Builder, node: ir.Node) -> Replacement | None:
    """A Range plus a number is a Range with other bounds."""
    for value, offset in both_orders(node):
        steps = private_producer(value, "Range")
        if steps is not None and facts.dtype(value) == ir.DataType.INT64 and facts.shape(offset) in ((), (1,)):
            (shift,), (start,), (limit,) = (facts.contents(bound) for bound in (offset, *steps.inputs[:2]))
            return g.Range(g.size_scalar(start + shift), g.size_scalar(limit + shift), steps.inputs[2])
    return None
