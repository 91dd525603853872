"""ScatterND, which is how exporters write `x[a:b, c:d] = 1`."""

from __future__ import annotations

import functools

import onnx_ir as ir

from ...analysis.operands import is_single, unexpanded
from ...graph import facts, opsets
from ...graph.builder import Builder
from ...graph.dims import Dim, atoms_of
from ...graph.elements import addressed
from ...graph.nodes import attribute, need, op, operands, producer
from ...graph.ops import RESHAPES
from ...graph.positions import Positions
from ...graph.rule import Replacement, RuleSet

final = RuleSet()


@final.on("ScatterND")
def drop_overwritten_scatter(g: Builder, node: ir.Node) -> Replacement | None:
    """What a scatter wrote is lost when the next one writes the same positions."""
    earlier = producer(node.inputs[0], "ScatterND")
    if earlier is None or earlier.inputs[1] is not node.inputs[1] or attribute(node, "reduction", "none") != "none":
        return None
    return g.copy(node, earlier.inputs[0], *node.inputs[1:])


def _is_drawn(g: Builder, value: ir.Value) -> bool:
    """Whether the tensor started as one repeated number. On activations a small scatter beats a whole Where."""
    while (node := producer(value, "ScatterND", "Where", "Expand", *RESHAPES)) is not None:
        value = operands(node)[-1 if op(node) == "Where" else 0]
    return is_single(unexpanded(g, value))


def _between(g: Builder, size: Dim, start: Dim, end: Dim, trailing: int) -> list[ir.Value]:
    """The conditions on one axis, which `trailing` others follow."""
    steps = g.reshape(g.range(0, size), (size, *[1] * trailing))
    above = [] if start == 0 else [g.GreaterOrEqual(steps, g.shape_tensor([start]))]
    return above if end == size else [*above, g.Less(steps, g.shape_tensor([end]))]


@final.on("ScatterND")
def fill_box(g: Builder, node: ir.Node) -> Replacement | None:
    """Scattering one number over a box is a selection by position, with no list of indices."""
    data, indices, updates = operands(node)
    if attribute(node, "reduction", "none") != "none" or not producer(indices, "Concat") or not _is_drawn(g, data):
        return None
    fill, dims, box = unexpanded(g, updates), facts.shape(data), facts.shape(indices)[:-1]
    need(is_single(fill) and len(box) == facts.width(indices), "it is not one number over a box")
    need(facts.dtype(data) in (ir.DataType.FLOAT, ir.DataType.INT64), "Where has no kernel for the type")
    need(g.program.opset >= opsets.INTRODUCED["GreaterOrEqual"], "the opset is too low")
    positions, inside = Positions(box, g.sizes), []
    for axis, entry in enumerate(addressed(indices, positions)):
        start = entry - positions.index[axis]
        need(all(atom.kind != "index" for atom in atoms_of(start)), "the indices do not count along the axes")
        need(g.sizes.at_most(0, start), "the indices may count from the end")
        if conditions := _between(g, dims[axis], start, start + box[axis], len(dims) - axis - 1):
            inside.append(functools.reduce(g.And, conditions))
    fill = g.reshape(fill, ())
    return g.Where(functools.reduce(g.And, inside), fill, data) if inside else g.expand(fill, dims)
