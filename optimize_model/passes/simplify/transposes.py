"""Transposes with element-wise work, cuts or joins between them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ...analysis.operands import aligned, data_inputs, on_data
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Shape
from ...graph.heads import HEADS_FIRST
from ...graph.nodes import (
    attribute,
    attributes,
    is_private,
    only_first_output_used,
    op,
    operands,
    private_producer,
    producer,
)
from ...graph.ops import ELEMENTWISE, NORMS
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()
final = RuleSet()

_MAX_REGION = 24  # nodes


def _data(node: ir.Node) -> Sequence[ir.Value]:
    return operands(node) if op(node) == "Concat" else data_inputs(node)


def _commutes(node: ir.Node, perm: list[int]) -> bool:
    last = len(perm) - 1
    if facts.known_rank(node.outputs[0]) != len(perm):
        return False
    if op(node) in NORMS:
        per_column = all(value is None or facts.rank(value) <= 1 for value in node.inputs[1:])
        return perm[-1] == last == facts.axis_of(node, -1) and per_column and only_first_output_used(node)
    return op(node) in ELEMENTWISE or op(node) == "Concat"


def _region(transpose: ir.Node, perm: list[int]) -> list[ir.Node]:
    """The nodes that commute with a Transpose and serve only it, last first."""
    region = [transpose]
    for reader in region:
        for value in _data(reader):
            node = value.producer()
            if node is None or node in region or node.graph is not transpose.graph or len(region) > _MAX_REGION:
                continue
            serves = all(use.node in region and use.idx < len(_data(use.node)) for use in value.uses())
            if serves and not value.is_graph_output() and _commutes(node, perm):
                region.append(node)
    return region[1:]


def _undone(value: ir.Value, perm: list[int]) -> ir.Value | None:
    """What the value is a Transpose of, if `perm` takes it back there."""
    node = producer(value, "Transpose")
    if node is None or facts.rank(value) != len(perm):
        return None
    return operands(node)[0] if [facts.permutation(node)[axis] for axis in perm] == sorted(perm) else None


def _moves_nothing(dims: Shape, perm: list[int]) -> bool:
    long = [axis for axis in perm if dims[axis] != 1]
    return long == sorted(long)


def _transposed(g: Builder, value: ir.Value, perm: list[int]) -> ir.Value:
    """An operand of a broadcast, for a result that is transposed."""
    if (source := _undone(value, perm)) is not None:
        return source
    dims = aligned(value, len(perm))
    if not _moves_nothing(dims, perm):
        return g.transpose(g.reshape(value, dims), perm)
    wanted = [dims[axis] for axis in perm]
    while wanted and wanted[0] == 1 and tuple(wanted) != facts.shape(value):
        wanted.pop(0)
    return g.reshape(value, wanted)


@rules.on("Transpose")
def cancel_transposes(g: Builder, node: ir.Node) -> Replacement | None:
    """Opposite Transposes cancel across element-wise operators and Concat, and across norms whose axis stays last."""
    perm = facts.permutation(node)
    region = _region(node, perm)
    leaves = dict.fromkeys(value for inner in region for value in _data(inner) if value.producer() not in region)
    others = [value for value in leaves if _undone(value, perm) is None]
    if len(others) == len(leaves):
        return None
    if not all(facts.is_constant(value) or _moves_nothing(aligned(value, len(perm)), perm) for value in others):
        return None
    moved = {value: _transposed(g, value, perm) for value in leaves}
    for inner in reversed(region):
        data = [moved[value] for value in _data(inner)]
        if op(inner) == "Concat":
            parts = [g.reshape(part, aligned(part, len(perm))) for part in data]
            moved[inner.outputs[0]] = g.Concat(*parts, axis=perm.index(facts.axis_of(inner, 0)))
        else:
            moved[inner.outputs[0]] = on_data(g, inner, data)
    return g.reshape(moved[operands(node)[0]], facts.shape(node.outputs[0]))


@final.on("Gather")
def gather_before_transpose(g: Builder, node: ir.Node) -> Replacement | None:
    """Picking one position before a Transpose leaves less to move, or nothing."""
    x, index = operands(node)
    transpose = producer(x, "Transpose")
    if transpose is None or facts.rank(index) != 0:
        return None
    perm = facts.permutation(transpose)
    axis = perm.pop(facts.axis_of(node, 0))
    if perm != sorted(perm) and not is_private(x):
        return None
    return g.transpose(g.Gather(transpose.inputs[0], index, axis=axis), [rest - (rest > axis) for rest in perm])


@final.on("Split")
def split_before_transpose(g: Builder, node: ir.Node) -> Replacement | None:
    """A Transpose moves past a Split if it then meets its inverse on one of the pieces."""
    if (transpose := private_producer(node.inputs[0], "Transpose")) is None:
        return None
    perm, source = facts.permutation(transpose), operands(transpose)[0]
    readers = [reader for piece in node.outputs for reader in piece.consumers() if op(reader) == "Transpose"]
    if not any(_undone(transpose.outputs[0], facts.permutation(reader)) for reader in readers):
        return None
    settings = attributes(node) | {"axis": perm[facts.axis_of(node, 0)]}
    pieces = g.multi("Split", len(node.outputs), source, *node.inputs[1:], **settings)
    return [g.transpose(piece, perm) for piece in pieces]


@final.on("Transpose")
def rotate_heads_first(g: Builder, node: ir.Node) -> Replacement | None:
    """The standard RotaryEmbedding takes its heads before the positions as well as after them."""
    split = private_producer(node.inputs[0], "Reshape")
    rotary = private_producer(split.inputs[0], "RotaryEmbedding") if split else None
    merge = producer(rotary.inputs[0], "Reshape") if rotary else None
    if rotary is None or merge is None or facts.permutation(node) != HEADS_FIRST:
        return None
    x, dims = _undone(operands(merge)[0], HEADS_FIRST), facts.shape(node.outputs[0])
    (batch, heads, length, width), tokens = dims, facts.shape(merge.outputs[0])
    if x is None or facts.shape(x) != dims or tokens != (batch, length, heads * width):
        return None
    return g.copy(rotary, x, *rotary.inputs[1:], num_heads=None) if attribute(rotary, "num_heads") == heads else None
