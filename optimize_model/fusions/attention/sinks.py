"""A sink: one more score in the softmax, which takes its share of the probability and weighs no value."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.pieces import Piece, read_piece
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import describe, need, operands, private_producer
from ...graph.view import View, offsets


class Sink(NamedTuple):
    softmax: ir.Node
    scores: ir.Value
    logits: ir.Value  # shaped like the scores, with one key


def read_sink(g: Builder, probabilities: ir.Value) -> Sink | None:
    """The softmax that these are cut from, if they lack just a column that was joined to its scores."""
    piece = read_piece(g, probabilities)
    softmax = private_producer(piece.source, "Softmax") if piece else None
    concat = private_producer(softmax.inputs[0], "Concat") if softmax else None
    if piece is None or softmax is None or concat is None or len(concat.inputs) != 2:
        return None
    axis, (first, second) = facts.axis_of(softmax, -1), operands(concat)
    for scores, logits, start in ((first, second, 0), (second, first, 1)):
        is_rest = piece == Piece(piece.source, axis, start, facts.shape(scores)[axis])
        if is_rest and facts.axis_of(concat, 0) == axis and facts.shape(logits)[axis] == 1:
            return Sink(softmax, scores, logits) if facts.shape(probabilities) == facts.shape(scores) else None
    return None


def by_head(logits: View, heads: int) -> list[float]:
    """The number of each head, in a view of (batch, heads, queries, keys)."""
    reason = f"its sink {describe(logits.source)} is not one stored number for each head"
    need(facts.is_constant(logits.source) and logits.factors == list(logits.axes[1]), reason)
    places = [facts.static(place) for place in offsets(logits.factors, logits.offset)]
    numbers = facts.array(logits.source).ravel()[places].astype(float)
    need(np.isfinite(numbers).all(), reason)
    return np.broadcast_to(numbers, heads).tolist()
