"""Rotary position embeddings, read column by column: each pair of columns must turn by one angle."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..analysis.operands import aligned, scaled
from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import Atom, Dim, Shape, as_atom, atoms_of, divide, without_units
from ..graph.evaluate import evaluate
from ..graph.heads import separated, side_by_side
from ..graph.nodes import Refusal, attribute, need, op, operands, optional, producer, sole_consumer
from ..graph.ops import LAYOUT, RESHAPES, UNARY
from ..graph.rule import Replacement, RuleSet
from ..graph.sizes import Sizes
from ..graph.view import offsets, read_view
from . import rotary_streams

rules = RuleSet(rotary_streams.rules)

_MAX_WIDTH = 1024
_MAX_DEPTH = 16
_OBJECT = np.dtype(object)


class _Leaf(NamedTuple):
    """A tensor that is not taken apart, seen as rows of `width` columns."""

    value: ir.Value
    rows: Shape
    width: int

    def take(self, g: Builder, columns: list[int]) -> ir.Value:
        whole = g.reshape(self.value, (*self.rows, self.width))
        if columns == list(range(columns[0], columns[-1] + 1)):
            return g.slice(whole, -1, columns[0], columns[-1] + 1)
        return g.Gather(whole, columns, axis=-1)


class _Columns:
    """Reads the trailing axes of a tensor as polynomials in the columns of its leaves."""

    def __init__(self) -> None:
        self.origin: dict[Atom, tuple[_Leaf, int]] = {}
        self.of_leaf: dict[_Leaf, list[Dim]] = {}

    def read(self, value: ir.Value, rows: Shape, dims: Shape, sums: bool, depth: int = 0) -> np.ndarray:
        """`dims` are the trailing axes. Without `sums`, the result only picks columns and flips signs."""
        need(depth < _MAX_DEPTH, "the columns are too far away")
        sizes = [facts.static(dim) for dim in dims]
        need(math.prod(sizes) <= _MAX_WIDTH, "there are too many columns")
        found = self._through(value, rows, sizes, sums, depth + 1)
        if found is None:
            leaf = _Leaf(value, rows, math.prod(sizes))
            if leaf not in self.of_leaf:
                atoms = [Atom("column") for _ in range(leaf.width)]
                self.origin.update({atom: (leaf, column) for column, atom in enumerate(atoms)})
                self.of_leaf[leaf] = [atom.dim for atom in atoms]
            found = np.array(self.of_leaf[leaf], _OBJECT)
        return found.reshape(sizes)

    def _through(self, value: ir.Value, rows: Shape, sizes: list[int], sums: bool, depth: int) -> np.ndarray | None:
        node, count = value.producer(), len(sizes)
        if node is None or facts.rank(value) < count:
            return None
        name, inputs = op(node), operands(node)
        factor = (inputs[0], -1) if name == "Neg" else scaled(value)
        if factor is not None and factor[1] == -1:
            return -self.read(factor[0], rows, tuple(sizes), sums, depth)
        if sums and name in ("Add", "Sub", "Mul"):
            need(facts.rank(value) == len(rows) + count, "the rows were reshaped")
            shapes = [aligned(operand, facts.rank(value)) for operand in inputs]
            a, b = (self.read(x, s[:-count], s[-count:], name != "Mul", depth) for x, s in zip(inputs, shapes))
            need(
                all(1 in pair or pair[0] == pair[1] for pair in zip(a.shape, b.shape)), "the operands do not broadcast"
            )
            return a * b if name == "Mul" else a + b if name == "Add" else a - b
        if name in RESHAPES:
            source = facts.shape(inputs[0])
            for cut in reversed(range(len(source))):
                if without_units(source[:cut]) == without_units(rows):
                    return self.read(inputs[0], rows, source[cut:], sums, depth)
            return None
        if name not in ("Concat", "Expand", "Gather", "Slice", "Split", "Tile"):
            return None
        lead, data = facts.rank(value) - count, inputs if name == "Concat" else inputs[:1]
        if any(facts.shape(x)[:lead] != facts.shape(value)[:lead] or facts.rank(x) < lead + count for x in data):
            return None
        if not all(x is None or facts.is_constant(x) for x in node.inputs[len(data) :]) or _touches_rows(node, lead):
            return None
        parts = [self.read(x, rows, facts.shape(x)[lead:], sums and name == "Concat", depth) for x in data]
        parameters = [None if x is None else facts.array(x) for x in node.inputs[len(data) :]]
        try:
            moved = evaluate(node, [part[(None,) * lead] for part in parts] + parameters, _OBJECT)[value.index() or 0]
        except (ValueError, IndexError, TypeError):  # the node itself would fail
            return None
        return moved if moved.size == math.prod(sizes) else None


def _touches_rows(node: ir.Node, lead: int) -> bool:
    if op(node) == "Slice":
        return any(axis < lead for axis in facts.sliced_axes(node))
    return op(node) in ("Concat", "Gather", "Split") and facts.axis_of(node, 0) < lead


@dataclass(frozen=True)
class _Table:
    parts: list[tuple[_Leaf, list[int]]]  # several where each axis of a picture turns some of the columns
    negated: bool

    def build(self, g: Builder) -> ir.Value:
        parts = [leaf.take(g, columns) for leaf, columns in self.parts]
        taken = parts[0] if len(parts) == 1 else g.Concat(*parts, axis=-1)
        return g.Neg(taken) if self.negated else taken


@dataclass(frozen=True)
class _Rotation:
    x: _Leaf
    start: int  # the column of `x` where the head starts
    cos: _Table
    sin: _Table
    interleaved: bool


def _may_rotate(value: ir.Value, depth: int = 4) -> bool:
    """A glance for a sum of two products, since most nodes are of no interest."""
    node = value.producer()
    if node is None or depth < 0:
        return False
    if op(node) in ("Add", "Sub"):
        return all(producer(operand, "Mul") is not None for operand in node.inputs)
    return (op(node) == "Concat" or op(node) in RESHAPES) and _may_rotate(operands(node)[0], depth - 1)


def _read(value: ir.Value) -> _Rotation | None:
    if not _may_rotate(value) or facts.rank(value) not in (3, 4) or facts.width(value) < 2:
        return None
    reader, rows = _Columns(), facts.shape(value)[:-1]
    result = reader.read(value, rows, (facts.width(value),), sums=True).tolist()
    turned = sum(as_atom(column) is None for column in result)
    for x in [leaf for leaf in reader.of_leaf if leaf.rows == rows and turned and turned % 2 == 0]:
        used = [reader.origin[atom][1] for atom in atoms_of(result[0]) if reader.origin[atom][0] == x]
        if len(used) != 2:
            continue
        start, interleaved = used[0], used[1] - used[0] == 1 and turned > 2
        head = reader.of_leaf[x][start : start + len(result)]
        if len(head) == len(result) and head[turned:] == result[turned:]:
            tables = _turns(reader, head, result[:turned], interleaved)
            if tables is not None:
                return _Rotation(x, start, *tables, interleaved)
    return None


def _turns(reader: _Columns, x: list[Dim], result: list[Dim], interleaved: bool) -> tuple[_Table, _Table] | None:
    """The cosines and sines, if each pair (a, b) becomes (a cos - b sin, b cos + a sin)."""
    half = len(result) // 2
    pairs = [(2 * pair, 2 * pair + 1) if interleaved else (pair, pair + half) for pair in range(half)]
    factors: list[list[Dim]] = [[], [], [], []]  # the cosines and sines of the first columns, then of the second
    for first, second in pairs:
        for offset, own, other in ((0, first, -x[second]), (2, second, x[first])):
            cos, rest = divide(result[own], x[own])
            sin, rest = divide(rest, other)
            if rest != 0:
                return None
            factors[offset].append(cos)
            factors[offset + 1].append(sin)
    cos_a, sin_a, cos_b, sin_b = (_table(reader, found) for found in factors)
    if cos_a and sin_a and _are_equal(cos_a, cos_b) and _are_equal(sin_a, sin_b):
        return cos_a, sin_a
    return None


def _table(reader: _Columns, factors: list[Dim]) -> _Table | None:
    for sign in (1, -1):
        origins = [reader.origin[atom] for factor in factors if (atom := as_atom(factor * sign))]
        if len(origins) == len(factors) and len({leaf.rows for leaf, _ in origins}) == 1:
            runs = itertools.groupby(origins, key=lambda origin: origin[0])
            return _Table([(leaf, [column for _, column in run]) for leaf, run in runs], sign < 0)
    return None


def _are_equal(a: _Table, b: _Table | None) -> bool:
    return (
        b is not None
        and (a.negated, len(a.parts)) == (b.negated, len(b.parts))
        and all(
            leaf == other and (own == theirs or _repeats(leaf.value, leaf.width, own, theirs))
            for (leaf, own), (other, theirs) in zip(a.parts, b.parts)
        )
    )


def _repeats(value: ir.Value, width: int, a: list[int], b: list[int], depth: int = 0) -> bool:
    """Whether columns `a` equal columns `b`, because they come row by row from a table that repeats itself."""
    dims, node = facts.shape(value), value.producer()
    if not dims or dims[-1] == 1:
        return depth > 0
    if dims[-1] != width or depth > _MAX_DEPTH:
        return False
    if facts.is_constant(value):
        return bool(np.array_equal(facts.array(value)[..., a], facts.array(value)[..., b]))
    if node is None:
        return False
    name, inputs = op(node), operands(node)
    columns = _Columns().read(value, dims[:-1], (width,), sums=False)
    places = np.array(offsets(read_view(value, Sizes(), LAYOUT | {"Expand"})[0].axes[-1]), _OBJECT)
    if any(np.array_equal(found[a], found[b]) for found in (columns, places)):
        return True
    if name in ("Add", "Sub", "Mul", "Div"):
        return all(_repeats(operand, width, a, b, depth + 1) for operand in inputs)
    rows_only = name in UNARY or name in RESHAPES or name == "Expand" or _keeps_columns(node)
    return rows_only and facts.shape(inputs[0])[-1:] == (width,) and _repeats(inputs[0], width, a, b, depth + 1)


def _keeps_columns(node: ir.Node) -> bool:
    if op(node) == "Slice":
        return optional(node, 4) is None or min(facts.integers(node.inputs[4])) > 0
    return op(node) == "Gather" and facts.axis_of(node, 0) < facts.rank(operands(node)[0]) - 1


@rules.on("Add", "Sub", "Concat", *RESHAPES, name="rotary")
def fuse_rotation(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses rotary position embeddings (RoPE)."""
    result = node.outputs[0]
    if not facts.is_float(result) or (rotation := _read(result)) is None:
        return None
    wider = sole_consumer(result)
    if wider is not None and op(wider) == "Concat" and _read_ahead(wider.outputs[0]):
        return None  # the columns that are not turned join in
    x = rotation.x.take(g, list(range(rotation.start, rotation.start + facts.width(result))))
    rows = rotation.x.rows
    tables = [table.build(g) for table in (rotation.cos, rotation.sin)]
    if len(rows) == 2 and isinstance(rows[1], int) and all(facts.shape(table)[1] == 1 for table in tables):
        rows, tables = (rows[0], 1, rows[1]), [g.Unsqueeze(table, [1]) for table in tables]  # the heads of one token
    shared = [axis for axis in (2, 1) if len(rows) == 3 and all(facts.shape(t)[axis] == 1 for t in tables)]
    # In a step, the one token is an axis that the angles seem to share too.
    head_axis = min(
        (axis for axis in shared if isinstance(rows[axis], int)), key=lambda axis: rows[axis] == 1, default=None
    )
    need(len(rows) == 2 or head_axis, "the angles differ from head to head")
    tokens = [axis for axis in range(len(rows)) if axis != head_axis]
    batch = 1 if all(facts.shape(table)[0] == 1 for table in tables) else rows[0]
    for index, table in enumerate(tables):
        dims = facts.shape(table)
        need(all(dim in (1, full) for dim, full in zip(dims, rows)), "the angles may broadcast")
        flat = g.reshape(table, [*(dims[axis] for axis in tokens), dims[-1]])
        tables[index] = g.expand(flat, (batch, rows[tokens[1]], dims[-1]))
    heads = 1 if head_axis is None else facts.static(rows[head_axis])
    need(heads, "it has no heads")
    merged = side_by_side(g, x) if head_axis == 1 else g.reshape(x, (*rows[:2], heads * facts.width(x)))
    turned = g.op("core.Rotary", merged, *tables, heads=heads, interleaved=int(rotation.interleaved))
    return separated(g, turned, heads) if head_axis == 1 else g.reshape(turned, facts.shape(x))


def _read_ahead(value: ir.Value) -> bool:
    try:
        return _read(value) is not None
    except Refusal:
        return False


@rules.on("RotaryEmbedding", "ms.RotaryEmbedding", name="rotary")
def rotate_merged_heads(g: Builder, node: ir.Node) -> Replacement | None:
    """A rotary operator takes the heads side by side, as the attention after it does."""
    x = operands(node)[0]
    if facts.rank(x) != 4 or attribute(node, "is_packed_batching", 0):
        return None
    heads = facts.static(facts.shape(x)[1])
    return separated(g, g.copy(node, side_by_side(g, x), *node.inputs[1:], num_heads=heads), heads)
