"""Reductions and softmaxes."""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, operands, private_producer, producer
from ...graph.ops import REDUCTIONS, RESHAPES
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()


@rules.on("GlobalAveragePool")
def pool_is_mean(g: Builder, node: ir.Node) -> Replacement | None:
    """A global pool of one axis is a mean. That of an image stays, since runtimes have faster layouts for it."""
    (x,) = operands(node)
    return g.ReduceMean(x, [-1]) if facts.rank(x) == 3 else None


@rules.on("Div")
def read_softmax(g: Builder, node: ir.Node) -> Replacement | None:
    """Exponentials divided by their sum are a softmax."""
    powers, total = producer(node.inputs[0], "Exp"), producer(node.inputs[1], "ReduceSum")
    if powers is None or total is None or total.inputs[0] is not node.inputs[0] or not attribute(total, "keepdims", 1):
        return None
    axes, last = facts.reduced_axes(total), facts.rank(node.outputs[0]) - 1
    if len(axes) != 1 or (axes[0] != last and g.program.opset < 13):
        return None
    return g.Softmax(powers.inputs[0], axis=-1 if axes[0] == last else axes[0])


@rules.on("Softmax", "LogSoftmax")
def drop_softmax_shift(g: Builder, node: ir.Node) -> Replacement | None:
    """A softmax subtracts the maximum by itself."""
    shift = producer(node.inputs[0], "Sub")
    peak = None if shift is None else producer(shift.inputs[1], "ReduceMax")
    if shift is None or peak is None or peak.inputs[0] is not shift.inputs[0] or not attribute(peak, "keepdims", 1):
        return None
    return g.copy(node, shift.inputs[0]) if facts.reduced_axes(peak) == [facts.axis_of(node, -1)] else None


@rules.on(*RESHAPES)
def reshape_by_keepdims(g: Builder, node: ir.Node) -> Replacement | None:
    """A reduction keeps or drops its axes by itself."""
    reduction = private_producer(operands(node)[0], *REDUCTIONS)
    if reduction is None:
        return None
    other = g.copy(reduction, *reduction.inputs, keepdims=1 - attribute(reduction, "keepdims", 1))
    return other if facts.shape(other) == facts.shape(node.outputs[0]) else None
