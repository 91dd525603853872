"""Slice, Split and Gather as pieces of one axis, and the Concat that puts pieces together."""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.pieces import Piece, piece_of, read_piece
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim
from ...graph.nodes import need, op, operands, private_producer, producer, sole_consumer
from ...graph.ops import RESHAPES
from ...graph.rule import Replacement, RuleSet
from ...graph.view import SELECTIONS
from .sequences import MAX_PIECES

rules = RuleSet()
final = RuleSet()


@rules.on(*SELECTIONS)
def select_from_concat(g: Builder, node: ir.Node) -> Replacement | None:
    """A piece of a Concat that is one of its operands is that operand."""
    concat = producer(node.inputs[0], "Concat")
    if concat is None:
        return None
    axis = facts.axis_of(concat, 0)
    parts: dict[Piece | None, ir.Value] = {}
    start: Dim = 0
    for part in operands(concat):
        parts[Piece(concat.outputs[0], axis, start, facts.shape(part)[axis])] = part
        start += facts.shape(part)[axis]
    found = [parts.get(read_piece(g, value)) for value in node.outputs]
    return [None if part is None else g.reshape(part, facts.shape(old)) for part, old in zip(found, node.outputs)]


@rules.on("Concat")
def rejoin_pieces(g: Builder, node: ir.Node) -> Replacement | None:
    """Joining the pieces of a tensor in their order gives the tensor."""
    first = read_piece(g, operands(node)[0])
    if first is None or facts.shape(first.source) != facts.shape(node.outputs[0]):
        return None
    axis = facts.axis_of(node, 0)
    start: Dim = 0
    for part in operands(node):
        if read_piece(g, part) != Piece(first.source, axis, start, facts.shape(part)[axis]):
            return None
        start += facts.shape(part)[axis]
    return first.source


@final.on("Gather")
def gather_only_position(g: Builder, node: ir.Node) -> Replacement | None:
    """Picking the one position of an axis is a reshape, which copies nothing."""
    piece = read_piece(g, node.outputs[0])
    if piece is None or piece.start != 0 or facts.shape(piece.source)[piece.axis] != 1:
        return None
    return None if facts.known_contents(piece.source) else g.reshape(piece.source, facts.shape(node.outputs[0]))


@final.on("Slice")
def merge_slices(g: Builder, node: ir.Node) -> Replacement | None:
    """One Slice cuts several axes, or one axis twice."""
    inner = private_producer(node.inputs[0], "Slice")
    if inner is None:
        return None
    axes = facts.sliced_axes(inner) + facts.sliced_axes(node)
    if len(set(axes)) == len(axes):
        starts, ends = (facts.integers(inner.inputs[i]) + facts.integers(node.inputs[i]) for i in (1, 2))
        return g.Slice(inner.inputs[0], starts, ends, axes, facts.slice_steps(inner) + facts.slice_steps(node))
    first, second = piece_of(g, inner, inner.outputs[0]), piece_of(g, node, node.outputs[0])
    start = facts.static(first.start + second.start)
    return g.slice(first.source, first.axis, start, start + facts.static(second.length))


@final.on("Slice", "Gather")
def split_once(g: Builder, node: ir.Node) -> Replacement | None:
    """Slices or Gathers that share out a whole axis are one Split."""
    own = read_piece(g, node.outputs[0])
    if own is None or facts.known_contents(own.source) or facts.is_fixed(own.source):
        return None
    need(len(own.source.uses()) <= MAX_PIECES, "there are too many pieces")
    siblings = {}
    for reader in own.source.consumers():
        result = reader.outputs[0]
        piece = read_piece(g, result) if op(reader) != "Split" and g.scope.is_ahead(reader) else None
        if piece and (piece.source, piece.axis) == (own.source, own.axis) and _needs_no_squeeze(result, own.source):
            siblings[piece.start] = result, facts.static(piece.length)
    results: list[ir.Value] = []
    lengths: list[int] = []
    while (found := siblings.pop(sum(lengths), None)) is not None:
        results.append(found[0])
        lengths.append(found[1])
    if len(results) < 2 or node.outputs[0] not in results or sum(lengths) != facts.shape(own.source)[own.axis]:
        return None
    parts = g.multi("Split", len(lengths), own.source, lengths, axis=own.axis)
    return {old: g.reshape(part, facts.shape(old)) for old, part in zip(results, parts)}


def _needs_no_squeeze(piece: ir.Value, source: ir.Value) -> bool:
    """A scalar index drops its axis and Split does not, which is free only where a reshape follows."""
    reader = sole_consumer(piece)
    return facts.rank(piece) == facts.rank(source) or (reader is not None and op(reader) in RESHAPES)
