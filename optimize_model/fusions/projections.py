"""One projection that is cut into query, key and value, in whatever order its columns lie."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from ..analysis.linear import read_projection
from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import exact_quotient, product
from ..graph.nodes import Refusal, is_used, need, op, operands
from ..graph.ops import LAYOUT
from ..graph.rule import Replacement, RuleSet
from ..graph.view import SELECTIONS, Factor, View, offsets, plan

rules = RuleSet()

_MAX_NODES = 64


def _pieces(g: Builder, value: ir.Value) -> tuple[dict[ir.Value, View], set[ir.Node]]:
    """The views of a tensor that something computes with, and the nodes that make them."""
    pending, pieces = [(value, View.of(value))], {}
    nodes: set[ir.Node] = set()
    while pending:
        value, view = pending.pop(0)
        need(len(nodes) < _MAX_NODES, "it is cut too often")
        further = {
            result: view.through(result, g.sizes)
            if op(reader) in LAYOUT | SELECTIONS and index == 0 and reader.graph is g.scope.graph
            else None
            for reader, index in value.uses()
            for result in filter(is_used, reader.outputs)
        }
        if value.is_graph_output() or None in further.values():
            pieces[value] = view
        else:
            pending += [(result, found) for result, found in further.items() if found]
            nodes.update(value.consumers())
    return pieces, nodes


def _columns(view: View, width: int) -> list[int]:
    """The columns that a view takes from each row, in the order that it takes them."""
    within_row = [factor for factor in view.factors if exact_quotient(factor.stride, width) is None]
    columns = [facts.static(column) for column in offsets(within_row, view.offset)]
    need(max(columns) < width, "the rows are cut too")
    return columns


def _on_piece(view: View, width: int, piece: ir.Value) -> View:
    """The same view, of a tensor that holds just its columns."""
    left = facts.width(piece)

    def moved(factor: Factor) -> Factor:
        nonlocal left
        if (rows := exact_quotient(factor.stride, width)) is not None:
            return Factor(factor.size, rows * facts.width(piece))
        left //= facts.static(factor.size)
        return Factor(factor.size, left)

    return replace(view.with_axes([list(map(moved, axis)) for axis in view.axes]), source=piece, offset=0)


@rules.on(*LAYOUT, *SELECTIONS)
def pack_projections(g: Builder, node: ir.Node) -> Replacement | None:
    """Packs the Q, K and V projections into one weight matrix, in the order that attention reads."""
    packed = operands(node)[0]
    if (projection := read_projection(packed)) is None:
        return None
    pieces, nodes = _pieces(g, packed)
    if len(pieces) < 2 or node not in nodes:
        return None
    width = facts.width(packed)
    columns = {value: _columns(view, width) for value, view in pieces.items()}
    ordered = sorted(pieces, key=lambda value: columns[value][0])
    order = [column for value in ordered for column in columns[value]]
    if sorted(order) != list(range(width)):
        raise Refusal("the pieces overlap, or leave columns out")
    if order != sorted(order):
        packed = g.MatMul(projection.x, g.Gather(projection.weight, order, axis=1))
        packed = g.add_bias(packed, projection.bias and g.Gather(projection.bias, order, axis=0))
    lengths = [len(columns[value]) for value in ordered]
    parts = g.multi("Split", len(lengths), packed, lengths, axis=-1)
    plans = {value: plan(_on_piece(pieces[value], width, part)) for value, part in zip(ordered, parts)}
    # Columns that are transposed, then nodes.
    rows = product(facts.shape(packed)[:-1])
    moved = [product(facts.shape(other.outputs[0])) for other in nodes if op(other) == "Transpose"]
    before = sum(facts.static(exact_quotient(size, rows) or 0) for size in moved), len(nodes)
    costs = [plans[value].cost for value in ordered]
    after = sum(length * cost[0] for length, cost in zip(lengths, costs)), 1 + sum(cost[1] for cost in costs)
    is_cut_late = any(op(other) in SELECTIONS and other.inputs[0] is not node.inputs[0] for other in nodes)
    if after >= before and not (is_cut_late and after[0] == before[0]):
        return None
    return {value: found.build(g) for value, found in plans.items()}
