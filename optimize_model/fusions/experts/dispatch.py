"""Follows an element through the operators that bring tokens to their experts and back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.dims import Dim, product
from ...graph.nodes import Refusal, attribute, need, op, operands
from .arithmetic import counted
from .routers import fill_of
from .slots import Slots
from .terms import Read, Term, as_term, number_in, whole
from .trace import Trace, follows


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


def rank_among_hits(slots: Slots, node: ir.Node) -> Dim:
    """Where a NonZero lists the slot."""
    return slots.index(f"hit {id(node)}", facts.shape(node.outputs[0])[1])


def lists_expert(trace: Trace, node: ir.Node, expert: int) -> bool:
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
    if place is None or rank != rank_among_hits(trace.slots, node):
        raise Refusal("it does not list the rows of this expert")
    return as_term(place[facts.static(axis)])


@dataclass(frozen=True)
class RowScatter:
    """A scatter of whole rows."""

    node: ir.Node
    width: int

    @classmethod
    def of(cls, node: ir.Node) -> RowScatter:
        data, indices, _ = operands(node)
        row = facts.shape(data)[1:]
        if op(node) == "ScatterND":
            need(facts.shape(indices)[1:] == (1,), "it does not scatter whole rows")
        else:
            need(facts.axis_of(node, 0) == 0 and facts.shape(indices)[1:] == row, "it does not scatter whole rows")
        return cls(node, facts.static(product(row), "the width"))

    @property
    def reduction(self) -> str:
        return str(attribute(self.node, "reduction", "none"))

    def rows(self, trace: Trace) -> Dim:
        return trace.length(operands(self.node)[1], 0)

    def target(self, trace: Trace, row: Dim, column: Dim) -> Term:
        return trace.element(operands(self.node)[1], row if op(self.node) == "ScatterND" else row * self.width + column)

    def sends(self, trace: Trace, row: Dim, column: Dim, target: Dim) -> bool:
        return _is_at(self.target(trace, row, column), target)

    def update(self, trace: Trace, row: Dim, column: Dim) -> Term:
        return trace.element(operands(self.node)[2], row * self.width + column)


@follows("ScatterND", "ScatterElements")
def _scatter(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    data, reduction, slots = operands(node)[0], attribute(node, "reduction", "none"), trace.slots
    need(reduction == "none" or (reduction == "add" and fill_of(data) == 0), "it adds to other values")
    if op(node) == "ScatterElements" and facts.axis_of(node, 0) > 0:
        return _spread_over_experts(trace, node, offset)
    scatter = RowScatter.of(node)
    row, column = slots.split(offset, scatter.width)
    need(scatter.rows(trace) == slots.count, "it has no row for each slot")
    # The sort is a permutation, so each slot's row is written once.
    if row == slots.flat and scatter.sends(trace.anywhere, slots.place, column, row):
        return scatter.update(trace, slots.place, column)
    is_histogram = reduction == "add" and isinstance(row, int) and facts.dtype(value) not in facts.HALF_TYPES
    need(is_histogram, "it does not undo the sort")
    return _histogram(trace.anywhere, scatter, row, column)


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
