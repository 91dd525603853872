"""Reads a node that takes a few positions of one axis, so that the same can be taken of other tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim
from ...graph.elements import cases
from ...graph.nodes import attribute, need, op, operands
from ...graph.positions import Place, Positions
from ...graph.program import Program
from ...graph.view import View, build, is_uniform, read_view

_FEW = 8  # positions; so many are taken to be a small part of a length that only the run decides
_BATCH_AXES_OPSET = 12


class Selection(NamedTuple):
    axis: int
    take: Callable[[ir.Value, int], ir.Value]
    """The same positions of a value, along the given axis, which stays."""
    by_sequence: bool = False
    """Whether each row of the batch has a position of its own, as the last real token is."""


def read_selection(g: Builder, node: ir.Node) -> Selection | None:
    if op(node) == "Slice":
        return _sliced(g, node)
    if (positions := _one_for_each_sequence(g, node)) is not None:
        return Selection(1, lambda value, along: _take_by_sequence(g, value, along, positions), by_sequence=True)
    source, indices = operands(node)
    if op(node) == "Gather" and facts.rank(indices) <= 1:
        axis = facts.axis_of(node, 0)
    elif op(node) == "GatherND" and facts.shape(indices)[1:] == (1,) and not attribute(node, "batch_dims", 0):
        axis = 0
    else:
        return None
    if not _is_few(g, count := (*facts.shape(indices), 1)[0], facts.shape(source)[axis]):
        return None

    def take(value: ir.Value, along: int) -> ir.Value:
        if facts.is_constant(value) and facts.is_constant(indices):
            return _of_weight(g, value, along, facts.integers(indices))
        return g.Gather(value, g.reshape(indices, [count]), axis=along)

    return Selection(axis, take)


def _sliced(g: Builder, node: ir.Node) -> Selection | None:
    dims, kept = facts.shape(operands(node)[0]), facts.shape(node.outputs[0])
    axes, steps = facts.sliced_axes(node), facts.slice_steps(node)
    cut = [index for index, axis in enumerate(axes) if kept[axis] != dims[axis]]
    if len(cut) != 1 or not _is_few(g, kept[axes[cut[0]]], dims[axes[cut[0]]]) or min(steps) < 0:
        return None

    def take(value: ir.Value, along: int) -> ir.Value:
        if facts.is_constant(value) and all(map(facts.is_constant, node.inputs[1:3])):
            first, stop = (facts.integers(bound)[cut[0]] for bound in node.inputs[1:3])
            return _of_weight(
                g, value, along, range(facts.static(facts.shape(value)[along]))[first : stop : steps[cut[0]]]
            )
        start, end = (bound if len(axes) == 1 else g.Gather(bound, cut) for bound in operands(node)[1:3])
        rest = (g.constant([number], facts.dtype(start)) for number in (along, steps[cut[0]]))
        return g.Slice(value, start, end, *rest)

    return Selection(axes[cut[0]], take)


def _of_weight(g: Builder, weight: ir.Value, axis: int, indices: Sequence[int]) -> ir.Value:
    """Constant folding would not copy from a weight that others read too, as a tied embedding is."""
    size = facts.static(facts.shape(weight)[axis])
    need(indices and all(-size <= index < size for index in indices), "the selection is empty or out of range")
    return g.constant(facts.array(weight).take(indices, axis))


def _is_few(g: Builder, count: Dim, length: Dim) -> bool:
    return g.sizes.at_most(2 * count, length) if isinstance(length, int) else g.sizes.at_most(count, _FEW)


def _one_for_each_sequence(g: Builder, node: ir.Node) -> ir.Value | None:
    """(batch, 1, 1), if the node reads one position in each row of a (batch, length, ...) tensor."""
    source, indices = operands(node)
    if op(node) == "Gather" or facts.rank(source) < 3 or g.program.opset < _BATCH_AXES_OPSET:
        return None
    batch, _, *widths = facts.shape(source)
    if op(node) == "GatherElements" and facts.axis_of(node, 0) == 1 and facts.shape(indices) == (batch, 1, *widths):
        view = read_view(indices, g.sizes, frozenset({"Expand", "Tile", "Reshape", "Unsqueeze"}))[0]
        if all(map(is_uniform, view.axes[1:])):
            return g.cast(build(g, view.with_axes([view.axes[0], (), ()])), ir.DataType.INT64)
    if op(node) == "GatherND" and facts.shape(indices) == (batch, 2) and not attribute(node, "batch_dims", 0):
        rows = Positions([batch], g.sizes)
        if all(found == rows.index[0] for _, found in cases(Place(indices, (*rows.index, 0)), rows)):
            return g.Unsqueeze(g.slice(indices, 1, 1, 2), [2])
    return positions_read(node)


def _take_by_sequence(g: Builder, value: ir.Value, along: int, positions: ir.Value) -> ir.Value:
    need(along == 1 and facts.shape(value)[0] == facts.shape(positions)[0], "an operand has no batch")
    return g.GatherND(value, positions, batch_dims=1)


def positions_read(node: ir.Node) -> ir.Value | None:
    """(batch, 1, 1), if the node takes a position for each sequence in the way that a `Selection` does."""
    is_by_sequence = op(node) == "GatherND" and attribute(node, "batch_dims", 0) == 1
    return operands(node)[1] if is_by_sequence and facts.shape(operands(node)[1])[1:] == (1, 1) else None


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
