"""Follows an element through the operators that bring tokens to their experts and back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.dims import Dim, Shape, product
from ...graph.nodes import Refusal, attribute, describe, need, op, operands, producer
from ...graph.ops import RESHAPES
from .arithmetic import counted
from .routers import fill_of
from .slots import Slots
from .terms import Read, Term, as_term, number_in, whole
from .trace import Trace, follows

SCATTERS = ("ScatterND", "ScatterElements")


def _is_at(term: Term, position: Dim) -> bool:
    return number_in(term) == position if isinstance(term, np.ndarray) else term == position


@follows("TopK")
def _sort(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    """Sorts the slots by expert, or undoes that. Equal keys keep their order, so all such sorts agree."""
    keys, slots = operands(node)[0], trace.slots
    if node is trace.router.chosen.producer() or not trace.router.decides(keys):
        return Read(value, offset)
    axis, gives_indices = facts.axis_of(node, -1), value.index() == 1
    rises = not attribute(node, "largest", 1) and attribute(node, "sorted", 1)
    is_whole = trace.length(keys, axis) == trace.length(value, axis) == slots.count
    need(rises and is_whole and facts.shape(keys).count(1) >= facts.rank(keys) - 1, "it is no sort of all slots")
    if offset == slots.place and trace.is_choice(keys, slots.flat):
        return as_term(slots.flat if gives_indices else trace.experts)
    undoes = gives_indices and offset == slots.flat and _is_at(trace.anywhere.element(keys, slots.place), slots.flat)
    need(undoes, "it does not sort the slots by expert")
    return as_term(slots.place)


@follows("OneHot")
def _one_hot(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    (indices, _, levels), dims = operands(node), facts.shape(value)
    axis = attribute(node, "axis", -1) % len(dims)
    given = facts.shape(indices)
    index = trace.element(indices, trace.slots.moved(offset, dims, axis, (*given[:axis], 1, *given[axis:]), 0))
    need(isinstance(index, np.ndarray) and np.all(index >= 0), "its indices are not the chosen experts")
    is_hot = np.asarray(index).astype(np.int64) == facts.static(trace.slots.coordinate(offset, dims, axis))
    return as_term(facts.array(levels)[is_hot.astype(np.intp)])


def _rank_among_hits(slots: Slots, node: ir.Node) -> Dim:
    """Where a NonZero lists the slot."""
    return slots.index(f"hit {id(node)}", facts.shape(node.outputs[0])[1])


def _lists_expert(trace: Trace, node: ir.Node, expert: int) -> bool:
    """Whether a NonZero lists each slot of the expert, and nothing else."""
    mask, slots, router = operands(node)[0], trace.slots, trace.router
    layouts = [
        ((router.tokens, router.top_k), (slots.token, slots.slot), slots.flat),
        ((router.top_k, router.tokens), (slots.slot, slots.token), slots.slot * router.tokens + slots.token),
        ((slots.count,), (slots.flat,), slots.flat),
        ((router.tokens,), (slots.token,), slots.token),
    ]
    for dims, place, offset in layouts:
        if facts.shape(mask) == dims and number_in(trace.at(expert).element(mask, offset)):
            others = trace.apart_from(expert, whole_token=dims == (router.tokens,))
            if number_in(others.element(mask, offset)) == 0:
                slots.places_of_hits[node, expert] = place
                return True
    return False


@follows("NonZero")
def _nonzero(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    axis, rank = trace.slots.split(offset, facts.shape(value)[1])
    place = trace.slots.places_of_hits.get((node, trace.expert))
    if place is None or rank != _rank_among_hits(trace.slots, node):
        raise Refusal("it does not list the rows of this expert")
    return as_term(place[facts.static(axis)])


@dataclass(frozen=True)
class RowScatter:
    """A scatter of whole rows."""

    node: ir.Node
    indices: ir.Value
    width: int
    axis: int = 0  # of the indices, along which they list the rows

    @classmethod
    def of(cls, node: ir.Node) -> RowScatter:
        data, indices, _ = operands(node)
        row = facts.shape(data)[1:]
        width = facts.static(product(row), "the width")
        if op(node) == "ScatterND" and (listing := _listing_of_rows(indices, facts.shape(data))):
            return cls(node, listing, width, axis=1)
        along_rows = op(node) == "ScatterND" or facts.axis_of(node, 0) == 0
        is_whole = facts.shape(indices)[1:] == ((1,) if op(node) == "ScatterND" else row)
        need(along_rows and is_whole, "it does not scatter whole rows")
        return cls(node, indices, width)

    @property
    def reduction(self) -> str:
        return str(attribute(self.node, "reduction", "none"))

    def rows(self, trace: Trace) -> Dim:
        return trace.length(self.indices, self.axis)

    def owner(self, trace: Trace, candidates: Iterable[int]) -> tuple[int, Dim]:
        """The expert whose slots its rows are, and the row of such a slot."""
        slots, count = trace.slots, self.rows(trace)
        for expert in candidates:
            if count == slots.routed_to(expert):
                return expert, slots.place - slots.starts[expert]
            if count in slots.hits and _lists_expert(trace, slots.hits[count], expert):
                return expert, _rank_among_hits(slots, slots.hits[count])
        raise Refusal(f"the rows of {describe(self.node)} are not those that chose an expert")

    def target(self, trace: Trace, row: Dim, column: Dim) -> Term:
        return trace.element(self.indices, row if op(self.node) == "ScatterND" else row * self.width + column)

    def sends(self, trace: Trace, row: Dim, column: Dim, target: Dim) -> bool:
        return _is_at(self.target(trace, row, column), target)

    def update(self, trace: Trace, row: Dim, column: Dim) -> Term:
        return trace.element(operands(self.node)[2], row * self.width + column)


def _listing_of_rows(indices: ir.Value, dims: Shape) -> ir.Value | None:
    """`result[mask] = ...` lists every element of the masked rows, in the order in which a NonZero lists the rows."""
    turned = producer(indices, "Transpose")
    elements = turned and facts.permutation(turned) == [1, 0] and producer(turned.inputs[0], "NonZero")
    spread = elements and producer(elements.inputs[0], "Expand")
    if not spread or facts.shape(spread.outputs[0]) != dims or facts.shape(operands(spread)[0]) != (dims[0], 1):
        return None
    column = producer(spread.inputs[0], *RESHAPES)
    readers = operands(column)[0].consumers() if column and facts.rank(operands(column)[0]) == 1 else ()
    return next((reader.outputs[0] for reader in readers if op(reader) == "NonZero"), None)


@follows(*SCATTERS)
def _scatter(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    data, reduction, slots = operands(node)[0], attribute(node, "reduction", "none"), trace.slots
    need(reduction == "none" or (reduction == "add" and fill_of(data) == 0), "it adds to other values")
    if op(node) == "ScatterElements" and facts.axis_of(node, 0) > 0:
        return _spread_over_experts(trace, node, offset)
    scatter = RowScatter.of(node)
    row, column = slots.split(offset, scatter.width)
    if row == slots.flat and scatter.rows(trace) != slots.count:
        return _written_in_turn(trace, scatter, column)
    need(scatter.rows(trace) == slots.count, "it has no row for each slot")
    # The sort is a permutation, so each slot's row is written once.
    if row == slots.flat and scatter.sends(trace.anywhere, slots.place, column, row):
        return scatter.update(trace, slots.place, column)
    is_histogram = reduction == "add" and isinstance(row, int) and facts.dtype(value) not in facts.HALF_TYPES
    need(is_histogram, "it does not undo the sort")
    return _histogram(trace.anywhere, scatter, row, column)


def _written_in_turn(trace: Trace, scatter: RowScatter, column: Dim) -> Term:
    """Each of a chain of scatters writes the rows of one expert's slots."""
    slots = trace.slots
    need(trace.expert is not None, "it mixes several experts")
    while True:
        if (scatter.node, column) not in slots.owners:
            taken = {expert for expert, _ in slots.owners.values()}
            likeliest = sorted(range(trace.router.experts), key=lambda expert: (expert in taken, -expert))
            expert, row = scatter.owner(trace, likeliest)
            need(scatter.sends(trace.at(expert), row, column, slots.flat), "it may write another slot's row")
            slots.owners[scatter.node, column] = expert, row
        expert, row = slots.owners[scatter.node, column]
        if expert == trace.expert:
            return scatter.update(trace, row, column)
        earlier = producer(base := operands(scatter.node)[0], op(scatter.node))
        if earlier is None or attribute(earlier, "reduction", "none") != "none":
            return trace.element(base, slots.flat * scatter.width + column)
        slots.layers.add(earlier)
        scatter = RowScatter.of(earlier)


def _histogram(trace: Trace, scatter: RowScatter, row: Dim, column: Dim) -> Term:
    tables = []
    for order in (trace.slots.flat, trace.slots.place):
        if isinstance(bins := scatter.target(trace, order, column), np.ndarray) and np.all(bins >= 0):
            tables.append((bins == row) * facts.static(whole(scatter.update(trace, order, column))))
    return counted(trace, *map(np.asarray, tables))


def _spread_over_experts(trace: Trace, node: ir.Node, offset: Dim) -> Term:
    """From a number for each slot to one for each expert."""
    (data, indices, updates), slots = operands(node), trace.slots
    axis, dims, given = facts.axis_of(node, 0), facts.shape(data), facts.shape(indices)
    covers = all(dim == given[other] for other, dim in enumerate(dims) if other != axis)
    need(covers and given[axis] in (1, trace.router.top_k), "it does not spread the slots over the experts")
    expert = facts.static(slots.coordinate(offset, dims, axis))
    source = slots.moved(offset, dims, axis, given, 0 if given[axis] == 1 else slots.slot)
    need(trace.is_choice(indices, source), "its indices are not the chosen experts")
    if expert == trace.expert:
        return trace.element(updates, source)
    if expert == trace.lacking or (given[axis] == 1 and expert not in trace.experts):
        return trace.element(data, offset)
    cold, hot = trace.element(data, offset), trace.element(updates, source)
    need(given[axis] == 1 and isinstance(cold, np.ndarray) and isinstance(hot, np.ndarray), "it mixes several experts")
    return as_term(np.where(trace.experts == expert, hot, cold))  # type: ignore[arg-type]
