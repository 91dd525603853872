"""Operators that compute each row of their result from the same row of their inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ...analysis.operands import aligned, data_inputs
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import Refusal, attribute, attributes, only_first_output_used, op, operands
from ...graph.ops import ELEMENTWISE, NORMS, REDUCTIONS

# The default of each operator's `axis` attribute.
_AXIS_DEFAULTS = {"Concat": 0, "Split": 0, "Softmax": -1, "LogSoftmax": -1, **dict.fromkeys(NORMS, -1)}
ROW_WISE = ELEMENTWISE | REDUCTIONS | {"MatMul", "Slice", *_AXIS_DEFAULTS}


def row_inputs(node: ir.Node, axis: int) -> dict[int, int] | None:
    """For each input that has the rows along `axis` of the result, its own axis. All rows share the other inputs.

    None if the operator mixes rows, or is not known not to.
    """
    try:
        return _row_inputs(node, axis)
    except Refusal:
        return None


def _row_inputs(node: ir.Node, axis: int) -> dict[int, int] | None:
    name, dims = op(node), facts.shape(node.outputs[0])
    if name in ELEMENTWISE:
        sizes = [aligned(value, len(dims))[axis] for value in data_inputs(node)]
        found = [slot for slot, size in enumerate(sizes) if size == dims[axis]]
        shift = [facts.rank(value) - len(dims) for value in data_inputs(node)]
        return {slot: axis + shift[slot] for slot in found} if set(sizes) <= {1, dims[axis]} else None
    if name == "MatMul":
        return {0: axis} if facts.rank(operands(node)[1]) == 2 and axis < len(dims) - 1 else None
    axes = _worked_axes(node)
    if axes is None or axis in axes or (name != "Split" and not only_first_output_used(node)):
        return None
    if name in NORMS and any(weight and facts.rank(weight) > len(axes) for weight in node.inputs[1:]):
        return None
    return dict.fromkeys(range(len(node.inputs) if name == "Concat" else 1), axis)


def _worked_axes(node: ir.Node) -> list[int] | None:
    """The axes that an operator works along, if it keeps the others as they are."""
    name, rank = op(node), facts.rank(node.outputs[0])
    if name in _AXIS_DEFAULTS:
        first = facts.axis_of(node, _AXIS_DEFAULTS[name])
        return list(range(first, rank)) if name in NORMS else [first]
    if name in REDUCTIONS and attribute(node, "keepdims", 1):
        return facts.reduced_axes(node) or None
    return facts.sliced_axes(node) if name == "Slice" else None


def on_rows(g: Builder, node: ir.Node, data: Mapping[int, ir.Value]) -> Sequence[ir.Value]:
    """The same operator with some inputs exchanged. Its axes count from the end, so leading ones may have merged."""
    name, attrs = op(node), attributes(node)
    inputs = [data.get(slot, value) for slot, value in enumerate(node.inputs)]
    if (axes := _worked_axes(node)) is not None:
        axes = [axis - facts.rank(node.outputs[0]) for axis in axes]
        if name in _AXIS_DEFAULTS:
            attrs["axis"] = axes[0]
        else:
            slot, dtype = (3, facts.dtype(operands(node)[1])) if name == "Slice" else (1, None)
            inputs[slot : slot + 1] = [g.constant(axes, dtype)]
    return g.multi(name, len(node.outputs) if name == "Split" else 1, *inputs, **attrs)
