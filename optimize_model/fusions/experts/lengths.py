"""The sizes that depend on the routing, which shape inference leaves unknown, in terms of each expert's share."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from ...analysis.operands import aligned
from ...graph import facts
from ...graph.dims import Dim, exact_quotient, product
from ...graph.nodes import Refusal, describe, need, op, operands, optional
from ...graph.ops import BROADCASTING, RESHAPES

if TYPE_CHECKING:
    from .trace import Trace

_FOREVER = 10**9  # no axis is longer


def length(trace: Trace, value: ir.Value, axis: int) -> Dim:
    slots, dim = trace.slots, facts.shape(value)[axis]
    if slots.is_known(dim):
        return dim
    if (value, axis) not in slots.lengths:
        node = value.producer()
        found = None if node is None else _made_by(trace, node, value, axis)
        if found is None:
            raise Refusal(f"the size of {describe(value)} does not follow from the routing")
        slots.lengths[value, axis] = found
    return slots.lengths[value, axis]


def _made_by(trace: Trace, node: ir.Node, value: ir.Value, axis: int) -> Dim | None:
    name, dims, first = op(node), facts.shape(value), operands(node)[0]
    if name == "NonZero":
        trace.slots.hits[dims[axis]] = node
        return dims[axis]
    # The last one first: the size of a scatter's blank is a sum with a node for each expert.
    for source in filter(None, reversed(node.inputs)):
        if dims[axis] in (given := facts.fact(source).shape or ()):
            return length(trace, source, given.index(dims[axis]))
    if name == "Range" and facts.known_scalar(node.inputs[2]) == 1:
        return _between(trace, trace.position(first), trace.position(operands(node)[1]))
    if name == "Slice" and set(facts.slice_steps(node)) == {1} and axis in facts.sliced_axes(node):
        start, end = (trace.position(bounds, facts.sliced_axes(node).index(axis)) for bounds in operands(node)[1:3])
        if length(trace, first, axis) != trace.slots.count:
            return None
        return _between(trace, start, trace.slots.count if isinstance(end, int) and end >= _FOREVER else end)
    if name == "Split" and (sizes := optional(node, 1)) is not None and axis == facts.axis_of(node, 0):
        return trace.position(sizes, value.index() or 0)
    if name == "TopK" and axis == facts.axis_of(node, -1):
        return trace.position(operands(node)[1])
    if name == "Concat" and axis == facts.axis_of(node, 0):
        return sum(length(trace, part, axis) for part in operands(node))
    if name == "ConstantOfShape":
        return trace.position(first, axis)
    if name in RESHAPES:
        size = product(length(trace, first, other) for other in range(facts.rank(first)))
        return exact_quotient(size, product(dims[:axis] + dims[axis + 1 :]))
    if name not in BROADCASTING and name not in ("Expand", "MatMul"):
        return None
    sources = [first] if name == "Expand" else operands(node)
    back = axis - len(dims)
    if name == "MatMul" and back >= -2:
        return length(trace, sources[back], facts.rank(sources[back]) + back)
    found = [length(trace, v, facts.rank(v) + back) for v in sources if aligned(v, len(dims))[axis] != 1]
    if name == "Expand" and (entry := facts.width(operands(node)[1]) + back) >= 0:
        found.append(trace.position(operands(node)[1], entry))
    sizes_found = {size for size in found if not trace.slots.is_one(size)}
    return sizes_found.pop() if len(sizes_found) == 1 else None


def _between(trace: Trace, start: Dim, end: Dim) -> Dim:
    starts = trace.slots.starts
    need(start in starts and end in starts and starts.index(start) <= starts.index(end), "it cuts no expert's rows")
    return end - start
