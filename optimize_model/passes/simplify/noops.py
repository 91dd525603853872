"""Nodes that return their input."""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.operands import uniform
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import both_orders, only_first_output_used, op, operands, optional
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": 0, "Xor": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}


@rules.on("Identity")
def drop_identity(g: Builder, node: ir.Node) -> Replacement | None:
    """Identity returns its input."""
    return node.inputs[0]


@rules.on("Dropout")
def drop_dropout(g: Builder, node: ir.Node) -> Replacement | None:
    """Dropout does nothing outside training."""
    training = optional(node, 2)
    inactive = training is None or facts.known_scalar(training) == 0
    return node.inputs[0] if inactive and only_first_output_used(node) else None


@rules.on("Concat", "Sum", "Mean", "Min", "Max", "Split")
def drop_single_operand(g: Builder, node: ir.Node) -> Replacement | None:
    """Joining one tensor, or splitting it into one piece, gives that tensor."""
    return node.inputs[0] if len(node.outputs if op(node) == "Split" else node.inputs) == 1 else None


@rules.on("Expand", "Slice", "Tile")
def drop_same_shape(g: Builder, node: ir.Node) -> Replacement | None:
    """Expanding, tiling or slicing forwards to the same shape keeps every element in place."""
    x, steps = operands(node)[0], optional(node, 4)
    forwards = steps is None or min(facts.integers(steps), default=1) > 0
    return x if forwards and facts.shape(x) == facts.shape(node.outputs[0]) else None


@rules.on("Slice")
def drop_whole_axes(g: Builder, node: ir.Node) -> Replacement | None:
    """A Slice need not name an axis that it takes whole."""
    x, axes, steps = operands(node)[0], facts.sliced_axes(node), facts.slice_steps(node)
    before, after = facts.shape(x), facts.shape(node.outputs[0])
    cuts = [index for index, axis in enumerate(axes) if steps[index] < 0 or before[axis] != after[axis]]
    if not 0 < len(cuts) < len(axes):
        return None
    starts, ends = (facts.integers(bounds) for bounds in node.inputs[1:3])
    return g.Slice(x, *([numbers[index] for index in cuts] for numbers in (starts, ends, axes, steps)))


@rules.on("Pad")
def drop_empty_padding(g: Builder, node: ir.Node) -> Replacement | None:
    """Padding by nothing changes nothing."""
    return None if any(facts.integers(node.inputs[1])) else node.inputs[0]


@rules.on(*_NEUTRAL)
def drop_neutral_operand(g: Builder, node: ir.Node) -> Replacement | None:
    """Adding 0 or multiplying by 1 changes nothing but, through broadcasting, perhaps the shape."""
    for x, other in both_orders(node)[: 1 if op(node) in ("Sub", "Div", "Pow") else 2]:
        if uniform(other) == _NEUTRAL[op(node)]:
            if facts.shape(other) == ():
                return x
            return g.expand(x, facts.shape(node.outputs[0]))
    return None
