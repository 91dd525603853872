"""Conditions, and the selections made with them."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...analysis.operands import scaled, uniform
from ...graph import facts, opsets
from ...graph.builder import Builder
from ...graph.nodes import both_orders, need, op, operands, optional, private_producer, producer
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()
final = RuleSet()

_ABOVE, _BELOW = ("Greater", "GreaterOrEqual"), ("Less", "LessOrEqual")
_OPPOSITE = dict(zip((*_ABOVE, *_BELOW), reversed((*_ABOVE, *_BELOW))))


@rules.on("Not", "Neg")
def cancel_negations(g: Builder, node: ir.Node) -> Replacement | None:
    """Negating twice changes nothing."""
    inner = producer(node.inputs[0], op(node))
    return None if inner is None else inner.inputs[0]


@rules.on("Where")
def swap_branches(g: Builder, node: ir.Node) -> Replacement | None:
    """Selecting on a negated condition is selecting on the condition with the branches exchanged."""
    condition, chosen, other = operands(node)
    negation = producer(condition, "Not")
    return None if negation is None else g.Where(negation.inputs[0], other, chosen)


@rules.on("Where")
def settle_where(g: Builder, node: ir.Node) -> Replacement | None:
    """A Where with a constant condition, or with equal branches, selects nothing."""
    condition, chosen, other = operands(node)
    verdict = True if chosen is other else uniform(condition)
    return None if verdict is None else g.expand(chosen if verdict else other, facts.shape(node.outputs[0]))


@rules.on("And", "Or", "Mul")
def absorb_operand(g: Builder, node: ir.Node) -> Replacement | None:
    """False decides an And, true an Or, and 0 a product of integers."""
    result, decisive = node.outputs[0], op(node) == "Or"
    if any(uniform(value) == decisive for value in node.inputs) and not facts.dtype(result).is_floating_point():
        return g.expand(g.scalar(decisive, result), facts.shape(result))
    return None


@final.on("Not")
def negate_comparison(g: Builder, node: ir.Node) -> Replacement | None:
    """The negation of a comparison of integers is the opposite comparison."""
    comparison = private_producer(node.inputs[0], *_OPPOSITE)
    if comparison is None or facts.dtype(operands(comparison)[0]) not in (ir.DataType.INT32, ir.DataType.INT64):
        return None  # NaN fails every comparison
    need(g.program.opset >= opsets.INTRODUCED["LessOrEqual"], "the opset is too low")
    return g.op(_OPPOSITE[op(comparison)], *comparison.inputs)


@final.on("Where")
def leaky_relu(g: Builder, node: ir.Node) -> Replacement | None:
    """Keeping positive numbers and scaling the others is LeakyRelu."""
    condition, *branches = operands(node)
    if (comparison := producer(condition, *_ABOVE, *_BELOW)) is None:
        return None
    for x, zero in both_orders(comparison):
        kept, other = branches if (op(comparison) in _ABOVE) == (x is comparison.inputs[0]) else branches[::-1]
        if kept is x and facts.scalar_for(zero, x) == 0 and (slope := scaled(other)) is not None and slope[0] is x:
            need(facts.dtype(x) in (ir.DataType.FLOAT, ir.DataType.FLOAT16), "LeakyRelu's slope is a float32")
            return g.LeakyRelu(x, alpha=float(slope[1]))
    return None


def _bounds(node: ir.Node) -> tuple[ir.Value | None, ir.Value | None]:
    return optional(node, 1), optional(node, 2)


def _number(bound: ir.Value | None, default: float) -> float:
    return default if bound is None else facts.array(bound).item()


@final.on("Clip")
def merge_clips(g: Builder, node: ir.Node) -> Replacement | None:
    """Clipping twice is clipping once to the tighter bounds."""
    inner = private_producer(node.inputs[0], "Clip", "Relu")
    if inner is None:
        return None
    x = operands(inner)[0]
    first_low, first_high = (g.scalar(0, x), None) if op(inner) == "Relu" else _bounds(inner)
    low, high = _bounds(node)
    # Clip applies its lower bound first, so this order needs no look at the numbers.
    if first_high is None and low is None:
        return g.Clip(x, first_low, high)
    low = max(first_low, low, key=lambda bound: _number(bound, -math.inf))
    high = min(first_high, high, key=lambda bound: _number(bound, math.inf))
    need(_number(low, -math.inf) <= _number(high, math.inf), "the ranges do not overlap")
    return g.Clip(x, low, high)
