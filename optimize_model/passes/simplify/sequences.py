"""Sequences whose length is plain to see are just tensors."""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import Refusal, attribute, describe, need, op, operands, optional, producer
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()

MAX_PIECES = 64  # a Split or Concat of more is no simpler, and building it piece by piece takes quadratic time


def _elements(g: Builder, sequence: ir.Value) -> list[ir.Value]:
    inserts = []
    while (insert := producer(sequence, "SequenceInsert")) is not None:
        inserts.append(insert)
        sequence = operands(insert)[0]
    node = producer(sequence, "SequenceConstruct", "SequenceEmpty", "SplitToSequence")
    if node is None:
        raise Refusal(f"the elements of {describe(sequence)} are unknown")
    elements = _pieces(g, node) if op(node) == "SplitToSequence" else list(operands(node))
    for insert in reversed(inserts):
        (position,) = [len(elements)] if optional(insert, 2) is None else facts.integers(insert.inputs[2])
        elements.insert(position, operands(insert)[1])
    return elements


def _pieces(g: Builder, node: ir.Node) -> list[ir.Value]:
    x, split, axis = operands(node)[0], optional(node, 1), facts.axis_of(node, 0)
    if split is not None and facts.rank(split) == 1:
        count, lengths = facts.width(split), g.cast(split, ir.DataType.INT64)
    else:
        size, chunk = facts.static(facts.shape(x)[axis]), 1 if split is None else facts.integers(split)[0]
        need(chunk > 0, "the pieces have no length")
        count, lengths = -(-size // chunk), g.constant([min(chunk, size - start) for start in range(0, size, chunk)])
    need(0 < count <= MAX_PIECES, "there are too many pieces, or none")
    need(facts.is_constant(lengths) or g.program.opset >= 13, "Split takes computed lengths from opset 13 on")
    pieces = g.multi("Split", count, x, lengths, axis=axis)
    squeezed = split is None and not attribute(node, "keepdims", 1)
    return [g.Squeeze(piece, [axis]) if squeezed else piece for piece in pieces]


@rules.on("SequenceAt", "SequenceLength", "ConcatFromSequence")
def bypass_sequence(g: Builder, node: ir.Node) -> Replacement | None:
    """What is read from a sequence of known tensors is read from the tensors."""
    elements = _elements(g, operands(node)[0])
    if op(node) == "SequenceLength":
        return g.constant(len(elements))
    if op(node) == "SequenceAt":
        (position,) = facts.integers(node.inputs[1])
        need(-len(elements) <= position < len(elements), "the position is out of range")
        return elements[position]
    need(elements, "the sequence is empty")
    axis = attribute(node, "axis")
    return g.Concat(*(g.Unsqueeze(x, [axis]) if attribute(node, "new_axis", 0) else x for x in elements), axis=axis)
