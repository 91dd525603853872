"""Concat, and what undoes it."""

from __future__ import annotations

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import op, operands, producer
from ..graph.ops import ELEMENTWISE
from ..graph.rule import Replacement, RuleSet
from .operands import aligned, data_inputs, on_data

rules = RuleSet()
final = RuleSet()


@rules.on(*ELEMENTWISE)
def duplicate_late(g: Builder, node: ir.Node) -> Replacement | None:
    """An element-wise operator on a tensor joined to itself is computed once, before the Concat."""
    data = data_inputs(node)
    for value in data if op(node) != "Identity" else ():
        concat = producer(value, "Concat")
        if concat is None or len(set(concat.inputs)) > 1:
            continue
        axis, rank = facts.axis_of(concat, 0) - facts.rank(value), facts.rank(node.outputs[0])
        if all(other is value or aligned(other, rank)[axis] == 1 for other in data):
            once = on_data(g, node, [operands(concat)[0] if other is value else other for other in data])
            return g.Concat(*[once] * len(concat.inputs), axis=axis)
    return None
