"""Concat: fewer operands, less work after it, and other spellings of it."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ...analysis.operands import aligned, data_inputs, on_data, unexpanded, uniform
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim
from ...graph.nodes import attribute, need, op, operands, optional, private_producer, producer
from ...graph.ops import ELEMENTWISE
from ...graph.rule import Replacement, RuleSet
from .sequences import MAX_PIECES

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


@rules.on("Concat")
def drop_empty_operands(g: Builder, node: ir.Node) -> Replacement | None:
    """An empty operand adds nothing to a Concat."""
    axis, shapes = attribute(node, "axis", 0), [facts.fact(value).shape or () for value in node.inputs]
    kept = [
        value for value, dims in zip(operands(node), shapes) if not -len(dims) <= axis < len(dims) or dims[axis] != 0
    ]
    return g.copy(node, *kept) if 0 < len(kept) < len(node.inputs) else None


@final.on("Concat")
def merge_concats(g: Builder, node: ir.Node) -> Replacement | None:
    """A Concat of Concats along the same axis copies once."""
    parts: list[ir.Value] = []
    for value in operands(node):
        inner = private_producer(value, "Concat")
        parts += operands(inner) if inner and facts.axis_of(inner, 0) == facts.axis_of(node, 0) else [value]
    return g.copy(node, *parts) if len(node.inputs) < len(parts) <= MAX_PIECES else None


class _Padded(NamedTuple):
    """A tensor with zeros before and after it on one axis."""

    core: ir.Value
    axis: int
    before: Dim
    after: Dim


def _read_padded(g: Builder, value: ir.Value) -> _Padded | None:
    if (node := private_producer(value, "Concat", "Pad")) is None:
        return None
    if op(node) == "Concat":
        axis, parts = facts.axis_of(node, 0), operands(node)
        solid = [index for index, part in enumerate(parts) if uniform(unexpanded(g, part)) != 0]
        if len(solid) != 1:
            return None
        lengths = [facts.shape(part)[axis] for part in parts]
        return _Padded(parts[solid[0]], axis, sum(lengths[: solid[0]]), sum(lengths[solid[0] + 1 :]))
    need(attribute(node, "mode", "constant") == "constant", "the padding is not zero")
    need(optional(node, 2) is None or uniform(node.inputs[2]) == 0, "the padding is not zero")
    pads, rank = facts.integers(node.inputs[1]), facts.rank(value)
    axes = range(rank) if optional(node, 3) is None else facts.integers(node.inputs[3])
    padded = [(axis % rank, *widths) for axis, *widths in zip(axes, pads, pads[len(axes) :]) if any(widths)]
    return _Padded(operands(node)[0], *padded[0]) if len(padded) == 1 and min(pads) >= 0 else None


@rules.on("Add")
def join_padded(g: Builder, node: ir.Node) -> Replacement | None:
    """The sum of two tensors, each padded with zeros where the other lies, is their Concat."""
    one, other = (_read_padded(g, value) for value in operands(node))
    if one is None or other is None or facts.shape(operands(node)[0]) != facts.shape(operands(node)[1]):
        return None
    head, tail = (one, other) if one.before == 0 else (other, one)
    if (head.axis, head.before, tail.after) != (tail.axis, 0, 0) or tail.before != facts.shape(head.core)[head.axis]:
        return None
    return g.Concat(head.core, tail.core, axis=head.axis)
