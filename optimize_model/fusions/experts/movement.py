"""Follows an element through the operators that only move data."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from ...graph import facts
from ...graph.dims import Dim, Shape
from ...graph.nodes import Refusal, attribute, need, operands, producer
from ...graph.ops import LAYOUT, RESHAPES
from .routers import fill_of
from .slots import strides_of
from .terms import Term, as_term
from .trace import Trace, follows


@follows(*RESHAPES, "Identity")
def _reshape(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    return trace.element(operands(node)[0], offset)


@follows("Transpose")
def _transpose(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    strides = strides_of(facts.shape(data := operands(node)[0]))
    turned = [strides[axis] for axis in facts.permutation(node)]
    return trace.element(data, trace.slots.restride(offset, facts.shape(value), turned))


@follows("Expand", "ConstantOfShape")
def _expand(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    return trace.broadcast(operands(node)[0], value, offset) if (fill := fill_of(value)) is None else as_term(fill)


@follows("Tile")
def _tile(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    data, repeats = operands(node)
    dims = tuple(itertools.chain(*zip(facts.contents(repeats), facts.shape(data))))
    strides = [step for stride in strides_of(facts.shape(data)) for step in (0, stride)]
    return trace.element(data, trace.slots.restride(offset, dims, strides))


@follows("Range")
def _range(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    return as_term(trace.position(operands(node)[0]) + offset * trace.position(operands(node)[2]))


@follows("Shape")
def _shape(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    axes = range(facts.rank(data := operands(node)[0]))[attribute(node, "start", 0) : attribute(node, "end")]
    return as_term(trace.length(data, axes[facts.static(offset)]))


@follows("Slice")
def _slice(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    data, starts = operands(node)[:2]
    dims = facts.shape(data)
    strides, skipped = strides_of(dims), []
    for entry, (axis, step) in enumerate(zip(facts.sliced_axes(node), facts.slice_steps(node))):
        start = trace.position(starts, entry)
        if isinstance(start, int) and start < 0:
            start = max(start + facts.static(dims[axis]), 0)
        need(step > 0 and (isinstance(start, int) or start in trace.slots.starts), "it cuts no expert's rows")
        skipped.append(start * strides[axis])
        strides[axis] *= step
    return trace.element(data, sum(skipped) + trace.slots.restride(offset, facts.shape(value), strides))


def _starts(trace: Trace, parts: tuple[ir.Value, ...], axis: int) -> list[Dim]:
    if (parts, axis) not in trace.slots.starts_of_parts:
        lengths = (trace.length(part, axis) for part in parts)
        trace.slots.starts_of_parts[parts, axis] = list(itertools.accumulate(lengths, initial=0))
    return trace.slots.starts_of_parts[parts, axis]


@follows("Split")
def _split(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    data, axis, dims = operands(node)[0], facts.axis_of(node, 0), facts.shape(value)
    starts = _starts(trace, tuple(node.outputs), axis)
    position = trace.slots.coordinate(offset, dims, axis) + starts[value.index() or 0]
    if _lists_all_of(data) == (starts[-1],) and facts.shape(data).count(1) == len(dims) - 1:
        return as_term(position)
    return trace.element(data, trace.slots.moved(offset, dims, axis, facts.shape(data), position))


def _lists_all_of(value: ir.Value) -> Shape | None:
    """The shape of the mask that a NonZero reads. A traced loop over the experts in use runs only if that is all."""
    while node := producer(value, *LAYOUT):
        value = operands(node)[0]
    return None if (node := producer(value, "NonZero")) is None else facts.shape(operands(node)[0])


@follows("Concat")
def _concat(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    slots, parts, axis, dims = trace.slots, tuple(operands(node)), facts.axis_of(node, 0), facts.shape(value)
    position = slots.coordinate(offset, dims, axis)
    starts = _starts(trace, parts, axis)
    likeliest = (trace.expert or 0) % len(parts)
    for index in (likeliest, *range(len(parts))):
        if slots.fits(inside := position - starts[index], starts[index + 1] - starts[index], trace.expert):
            return trace.element(parts[index], slots.moved(offset, dims, axis, facts.shape(parts[index]), inside))
    raise Refusal("its parts are not the experts' rows")


def _index(trace: Trace, indices: ir.Value, offset: Dim, size: Dim) -> Dim:
    """The model accepts no index beyond the end, but one may count from there."""
    index = trace.position(indices, offset)
    if isinstance(index, int) and isinstance(size, int):
        need(-size <= index < size, "an index is out of range")
        return index % size
    need(trace.slots.is_position(index, trace.expert), "an index may count from the end")
    return index


@follows("Gather", "GatherND")
def _gather(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    (data, indices), dims, is_plain = operands(node), facts.shape(value), node.op_type == "Gather"
    need(not attribute(node, "batch_dims", 0), "batch axes are not followed")
    axis, width = (facts.axis_of(node, 0), 1) if is_plain else (0, facts.width(indices))
    strides, listed = strides_of(facts.shape(data)), strides_of(facts.shape(indices))[: None if is_plain else -1]
    before, after = strides[:axis], strides[axis + width :]
    row = trace.slots.restride(offset, dims, [*[0] * len(before), *listed, *[0] * len(after)])
    moved = trace.slots.restride(offset, dims, [*before, *[0] * len(listed), *after])
    for entry in range(width):
        moved += _index(trace, indices, row + entry, facts.shape(data)[axis + entry]) * strides[axis + entry]
    return trace.element(data, moved)


@follows("GatherElements")
def _gather_elements(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    (data, indices), axis = operands(node), facts.axis_of(node, 0)
    index = _index(trace, indices, offset, facts.shape(data)[axis])
    return trace.element(data, trace.slots.moved(offset, facts.shape(value), axis, facts.shape(data), index))
