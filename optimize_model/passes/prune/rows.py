"""Rows that nobody reads: a selection of positions moves ahead of the work that was done for all of them."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from ...graph import facts
from ...graph.attention import BIAS, PAST_KEY, is_grouped
from ...graph.builder import Builder
from ...graph.dims import Dim
from ...graph.nodes import attribute, only_first_output_used, op, operands, optional, producer
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...graph.view import View
from .rowwise import on_rows, row_inputs

rules = RuleSet()

_FEW = 8  # positions; so many are taken to be a small part of a length that only the run decides
_NOTE = "the last MatMuls are computed only for the positions that are read"

Selector = Callable[[ir.Value, int], ir.Value]  # takes the selected rows of a value, along the given axis


@rules.on("Gather", "Slice", name="unread-rows")
def select_rows_early(g: Builder, node: ir.Node) -> Replacement | None:
    """Where only a few positions are read, the row-wise work before that is done for those alone."""
    source = operands(node)[0]
    if source.producer() is None or not facts.is_float(source) or (found := _read_selection(g, node)) is None:
        return None
    axis, select = found
    if (attention := producer(source, "core.Attention")) is not None:
        picked = _select_queries(g, node, attention, select) if axis == 1 else None
    else:
        picked = _select_in_region(g, node, axis, select)
    return picked and g.reshape(picked, facts.shape(node.outputs[0]))


def _read_selection(g: Builder, node: ir.Node) -> tuple[int, Selector] | None:
    """The axis along which the node takes a few rows, and a way to take them of other values that keeps the axis."""
    dims = facts.shape(operands(node)[0])
    if op(node) == "Gather":
        axis, indices = facts.axis_of(node, 0), operands(node)[1]
        if facts.rank(indices) > 1 or not _is_few(g, count := (*facts.shape(indices), 1)[0], dims[axis]):
            return None
        return axis, lambda value, along: g.Gather(value, g.reshape(indices, [count]), axis=along)
    axes, kept = facts.sliced_axes(node), facts.shape(node.outputs[0])
    cut = [index for index, axis in enumerate(axes) if kept[axis] != dims[axis]]
    if len(cut) != 1 or not _is_few(g, kept[axes[cut[0]]], dims[axes[cut[0]]]):
        return None
    steps = facts.slice_steps(node)
    if min(steps) < 0:
        return None

    def select(value: ir.Value, along: int) -> ir.Value:
        start, end = (bound if len(axes) == 1 else g.Gather(bound, cut) for bound in operands(node)[1:3])
        rest = (g.constant([number], facts.dtype(start)) for number in (along, steps[cut[0]]))
        return g.Slice(value, start, end, *rest)

    return axes[cut[0]], select


def _is_few(g: Builder, count: Dim, length: Dim) -> bool:
    return g.sizes.at_most(2 * count, length) if isinstance(length, int) else g.sizes.at_most(count, _FEW)


def _select_in_region(g: Builder, selection: ir.Node, axis: int, select: Selector) -> ir.Value | None:
    # A node joins after all its readers, so the region is in reverse order.
    region: dict[ir.Node, dict[int, int]] = {selection: {0: axis}}
    pending = [selection]
    for reader in pending:
        for slot in region[reader]:
            maker = operands(reader)[slot].producer()
            if maker is None or maker in region or maker.graph is not selection.graph:
                continue
            along = _axis_read(maker, region)
            if along is not None and (slots := row_inputs(maker, along)) is not None:
                region[maker] = slots
                pending.append(maker)
    if not any(op(node) == "MatMul" for node in region):
        return None
    picked: dict[ir.Value, ir.Value] = {}
    for node in reversed(pending[1:]):
        data = {slot: picked.get(value) or select(value, along) for slot, value, along in _row_data(node, region)}
        picked.update(zip(node.outputs, on_rows(g, node, data)))
    g.program.note("unread-rows", _NOTE)
    return picked[operands(selection)[0]]


def _row_data(node: ir.Node, region: dict[ir.Node, dict[int, int]]) -> list[tuple[int, ir.Value, int]]:
    return [(slot, operands(node)[slot], along) for slot, along in region[node].items()]


def _axis_read(node: ir.Node, region: dict[ir.Node, dict[int, int]]) -> int | None:
    """The axis of the selected rows, if they are all that anyone reads of the node."""
    if any(value.is_graph_output() for value in node.outputs):
        return None
    axes = {region.get(reader, {}).get(slot) for value in node.outputs for reader, slot in value.uses()}
    return axes.pop() if len(axes) == 1 else None


def _select_queries(g: Builder, selection: ir.Node, attention: ir.Node, select: Selector) -> ir.Value | None:
    """A step of its own, so that a target that cannot run the result loses only this one."""
    if _axis_read(attention, {selection: {0: 1}}) is None or not only_first_output_used(attention):
        return None
    # The kernels for a cache or for grouped heads want a query for each new key.
    if is_grouped(attention) or optional(attention, PAST_KEY) is not None or attribute(attention, "window", 0) > 0:
        return None
    if attribute(attention, "causal", 0) and not _is_last_position(g, selection, attention):
        return None
    inputs = [select(operands(attention)[0], 1), *attention.inputs[1:]]
    if (bias := optional(attention, BIAS)) is not None and facts.shape(bias)[2] != 1:
        if facts.shape(bias)[2] != facts.shape(attention.outputs[0])[1]:
            return None
        inputs[BIAS] = select(bias, 2)
    return g.copy(attention, *inputs, causal=0)


def _is_last_position(g: Builder, selection: ir.Node, attention: ir.Node) -> bool:
    """Causality hides nothing from the last of as many queries as keys."""
    query, key = (facts.shape(value) for value in operands(attention)[:2])
    return key[-2] == query[1] and position_read(g.program, selection) == -1


def position_read(program: Program, selection: ir.Node) -> int | None:
    """The one position of a (batch, length, ...) tensor that a Gather or Slice reads; the last is -1."""
    source = operands(selection)[0]
    whole = View.of(source)
    view = whole.through(selection.outputs[0], program.sizes(selection.graph or program.graph))
    if view is None or len(whole.axes) < 2 or not whole.axes[1]:
        return None
    length, stride = whole.axes[1][0]
    if view.factors != [factor for axis in (whole.axes[0], *whole.axes[2:]) for factor in axis]:
        return None
    return 0 if view.offset == 0 else -1 if view.offset == (length - 1) * stride else None
