"""Conditions, and the selections made with them."""

from __future__ import annotations

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import both_orders, op, operands, producer
from ..graph.rule import Replacement, RuleSet
from .operands import uniform

rules = RuleSet()
final = RuleSet()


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
    if (
        any(uniform(value) == decisive for value, _ in both_orders(node))
        and not facts.dtype(result).is_floating_point()
    ):
        return g.expand(g.scalar(decisive, result), facts.shape(result))
    return None
