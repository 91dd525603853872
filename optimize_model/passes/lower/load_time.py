"""ONNX Runtime rewrites a model as it loads it, and some of its fusions are wrong for patterns that rules can leave.

This runs last, whichever rule made the pattern, and hides it behind a node that changes nothing.
"""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import op, operands, producer
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()


def avoid_faulty_fusions(program: Program) -> None:
    rewrite(program, rules)


def _is_nonnegative(g: Builder, bound: ir.Value) -> bool:
    return (entries := facts.known_contents(bound)) is not None and all(g.sizes.at_most(0, entry) for entry in entries)


@rules.on("Gather", name="load-time-fusions")
def hide_negative_range(g: Builder, node: ir.Node) -> Replacement | None:
    """The runtime makes a Slice of a Gather at a Range, which is wrong for negative bounds; a Cast hides the Range."""
    data, indices = operands(node)
    steps = producer(indices, "Range")
    if steps is None or facts.is_fixed(indices) or all(_is_nonnegative(g, bound) for bound in operands(steps)):
        return None
    other = ir.DataType.INT32 if facts.dtype(indices) == ir.DataType.INT64 else ir.DataType.INT64
    return g.copy(node, data, g.cast(indices, other))


@rules.on("Add", name="load-time-fusions")
def hide_unusual_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """The runtime fuses an Add into any LayerNormalization as if that were over the last axis, but not a Sum."""
    total = node.outputs[0]
    for norm in (reader for reader, slot in total.uses() if slot == 0 and op(reader) == "LayerNormalization"):
        weights = (facts.shape(weight) for weight in norm.inputs[1:] if weight is not None)
        if facts.axis_of(norm, -1) != facts.rank(total) - 1 or any(dims != facts.shape(total)[-1:] for dims in weights):
            return g.Sum(*node.inputs) if facts.dtype(total) in (ir.DataType.FLOAT, ir.DataType.DOUBLE) else None
    return None
