"""Rows and columns that nobody reads: a selection moves ahead of the work that was done for all of them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.attention import BIAS, PAST_KEY, is_grouped
from ...graph.builder import Builder
from ...graph.nodes import attribute, only_first_output_used, op, operands, optional, producer
from ...graph.rule import Replacement, RuleSet
from .rowwise import on_rows, row_inputs
from .selections import Selection, position_read, read_selection

rules = RuleSet()

_SPARSE = 8  # of so many columns, at most one is read


@rules.on("Gather", "GatherND", "GatherElements", "Slice", name="unread-rows")
def select_rows_early(g: Builder, node: ir.Node) -> Replacement | None:
    """Where only a few positions or vocabulary columns are read, the work before that is done for those alone."""
    source = operands(node)[0]
    if source.producer() is None or not facts.is_float(source) or (selection := read_selection(g, node)) is None:
        return None
    if (attention := producer(source, "core.Attention")) is not None:
        picked = _select_queries(g, node, attention, selection) if selection.axis == 1 else None
    else:
        picked = _select_in_region(g, node, selection)
    return picked and g.reshape(picked, facts.shape(node.outputs[0]))


@rules.on("Gather", name="unread-rows")
def gather_columns_once(g: Builder, node: ir.Node) -> Replacement | None:
    """Columns that are read one by one, as those of "yes" and "no" are, become one selection."""
    source = operands(node)[0]
    readers, last = list(source.consumers()), facts.rank(source) - 1
    if len(readers) < 2 or source.producer() is None or source.is_graph_output() or not facts.is_float(source):
        return None
    if not all(
        op(reader) == "Gather"
        and facts.axis_of(reader, 0) == last
        and facts.is_constant(reader.inputs[1])
        and (reader is node or g.scope.is_ahead(reader))
        for reader in readers
    ):
        return None
    wanted = {reader.outputs[0]: facts.array(reader.inputs[1]).astype(np.int64) for reader in readers}
    columns = np.concatenate([indices.ravel() for indices in wanted.values()])
    if len(columns) * _SPARSE > facts.width(source):
        return None
    joint = g.Gather(source, columns, axis=last)
    parts = g.multi("Split", len(wanted), joint, [indices.size for indices in wanted.values()], axis=last)
    return {old: g.reshape(part, facts.shape(old)) for old, part in zip(wanted, parts)}


def _select_in_region(g: Builder, first: ir.Node, selection: Selection) -> ir.Value | None:
    # A node joins after all its readers, so the region is in reverse order.
    region: dict[ir.Node, dict[int, int]] = {first: {0: selection.axis}}
    pending = [first]
    for reader in pending:
        for slot in region[reader]:
            maker = operands(reader)[slot].producer()
            if maker is None or maker in region or maker.graph is not first.graph:
                continue
            along = _axis_read(maker, region)
            if along is not None and (slots := _inputs_along(maker, along, selection)) is not None:
                region[maker] = slots
                pending.append(maker)
    if not (products := [slots for node, slots in region.items() if op(node) == "MatMul"]):
        return None
    picked: dict[ir.Value, ir.Value] = {}
    for node in reversed(pending[1:]):
        data = {slot: picked.get(x) or selection.take(x, along) for slot, x, along in _row_data(node, region)}
        picked.update(zip(node.outputs, on_rows(g, node, data)))
    if 0 in products[0]:
        g.program.note("unread-rows", "the last MatMuls are computed only for the positions that are read")
    else:
        g.program.note("unread-columns", "the last MatMul is computed only for the columns that are read")
    return picked[operands(first)[0]]


def _inputs_along(node: ir.Node, axis: int, selection: Selection) -> dict[int, int] | None:
    """As `row_inputs`, and also through the operators that only move the axis, and into a weight's columns."""
    if selection.by_sequence:
        return row_inputs(node, axis) if row_inputs(node, 0) is not None else None
    rank = facts.rank(node.outputs[0])
    if op(node) == "Transpose":
        return {0: facts.permutation(node)[axis]}
    if op(node) == "Squeeze" and (dropped := optional(node, 1)) is not None:
        gone = {at % facts.rank(operands(node)[0]) for at in facts.integers(dropped)}
        return {0: [at for at in range(rank + len(gone)) if at not in gone][axis]}
    if op(node) == "MatMul" and axis == rank - 1 and facts.rank(weight := operands(node)[1]) == 2:
        tied = producer(weight, "Transpose")
        return {1: 1} if facts.is_constant(tied.inputs[0] if tied else weight) else None
    return row_inputs(node, axis)


def _row_data(node: ir.Node, region: dict[ir.Node, dict[int, int]]) -> list[tuple[int, ir.Value, int]]:
    return [(slot, operands(node)[slot], along) for slot, along in region[node].items()]


def _axis_read(node: ir.Node, region: dict[ir.Node, dict[int, int]]) -> int | None:
    """The axis of the selected rows, if they are all that anyone reads of the node."""
    if any(value.is_graph_output() for value in node.outputs):
        return None
    axes = {region.get(reader, {}).get(slot) for value in node.outputs for reader, slot in value.uses()}
    return axes.pop() if len(axes) == 1 else None


def _select_queries(g: Builder, reader: ir.Node, attention: ir.Node, selection: Selection) -> ir.Value | None:
    """A step of its own, so that a target that cannot run the result loses only this one."""
    if _axis_read(attention, {reader: {0: 1}}) is None or not only_first_output_used(attention):
        return None
    # The kernels for a cache or for grouped heads want a query for each new key.
    if is_grouped(attention) or optional(attention, PAST_KEY) is not None or attribute(attention, "window", 0) > 0:
        return None
    if attribute(attention, "causal", 0) and not _is_last_position(g, reader, attention):
        return None
    inputs = [selection.take(operands(attention)[0], 1), *attention.inputs[1:]]
    if (bias := optional(attention, BIAS)) is not None and facts.shape(bias)[2] != 1:
        if facts.shape(bias)[2] != facts.shape(attention.outputs[0])[1]:
            return None
        inputs[BIAS] = selection.take(bias, 2)
    return g.copy(attention, *inputs, causal=0)


def _is_last_position(g: Builder, reader: ir.Node, attention: ir.Node) -> bool:
    """Causality hides nothing from the last of as many queries as keys."""
    query, key = (facts.shape(value) for value in operands(attention)[:2])
    return key[-2] == query[1] and position_read(g.program, reader) == -1
