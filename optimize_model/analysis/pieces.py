"""Slice, Split and Gather as consecutive positions along one axis."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import Dim
from ..graph.infer.movement import slice_position
from ..graph.nodes import Refusal, need, op, operands, producer
from ..graph.view import SELECTIONS


@dataclass(frozen=True)
class Piece:
    """Consecutive positions along one axis of `source`."""

    source: ir.Value
    axis: int
    start: Dim
    length: Dim


def read_piece(g: Builder, value: ir.Value) -> Piece | None:
    node = producer(value, *SELECTIONS)
    try:
        return None if node is None else piece_of(g, node, value)
    except Refusal:
        return None


def piece_of(g: Builder, node: ir.Node, value: ir.Value) -> Piece:
    source = operands(node)[0]
    if op(node) == "Slice":
        need(facts.slice_steps(node) == [1], "it has steps or several axes")
        (axis,), (start,) = facts.sliced_axes(node), facts.contents(node.inputs[1])
        return Piece(source, axis, slice_position(g.sizes, start, facts.shape(source)[axis]), facts.shape(value)[axis])
    axis = facts.axis_of(node, 0)
    if op(node) == "Split":
        start = sum(facts.shape(part)[axis] for part in node.outputs[: value.index()])
        return Piece(source, axis, start, facts.shape(value)[axis])
    need(facts.shape(operands(node)[1]) in ((), (1,)), "it picks several positions")
    (index,) = facts.integers(node.inputs[1])
    return Piece(source, axis, index + (facts.shape(source)[axis] if index < 0 else 0), 1)
