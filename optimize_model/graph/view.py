"""A chain of operators that only move data, read as one strided view of the tensor it starts from.

Each axis is a list of factors, outermost first; a factor steps through the source by its stride. A repeated
(broadcast) factor has stride 0, and an axis of size 1 has no factors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from . import facts
from .dims import Dim, Shape, exact_quotient, product
from .infer.movement import slice_position
from .nodes import Refusal, maker_of, op, operands
from .ops import LAYOUT, RESHAPES
from .sizes import Sizes

if TYPE_CHECKING:
    from .builder import Builder

SELECTIONS = frozenset({"Gather", "Slice", "Split"})
MAX_CHAIN = 16  # canonical chains are far shorter; this keeps raw ones from costing quadratic time


class Factor(NamedTuple):
    size: Dim
    stride: Dim


Axis = tuple[Factor, ...]


def coalesce(factors: Sequence[Factor]) -> Axis:
    merged: list[Factor] = []
    for factor in factors:
        if merged and merged[-1].stride == factor.size * factor.stride:
            merged[-1] = Factor(merged[-1].size * factor.size, factor.stride)
        else:
            merged.append(factor)
    return tuple(merged)


def size_of(axis: Sequence[Factor]) -> Dim:
    return product(factor.size for factor in axis)


def is_uniform(axis: Axis) -> bool:
    """Whether every position of the axis holds the same data."""
    return all(factor.stride == 0 for factor in axis)


def offsets(factors: Sequence[Factor], start: Dim = 0) -> list[Dim]:
    """Where each element lies in the source, in order. The sizes must be fixed."""
    found = [start]
    for size, stride in factors:
        found = [offset + step * stride for offset in found for step in range(facts.static(size))]
    return found


@dataclass(frozen=True)
class View:
    source: ir.Value
    axes: tuple[Axis, ...]
    offset: Dim = 0

    @staticmethod
    def of(value: ir.Value) -> View:
        dims = facts.shape(value)
        if 0 in dims:
            raise Refusal("a tensor is empty")
        axes = [() if dim == 1 else (Factor(dim, product(dims[axis + 1 :])),) for axis, dim in enumerate(dims)]
        return View(value, tuple(axes))

    @property
    def shape(self) -> Shape:
        return tuple(map(size_of, self.axes))

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def is_plain(self) -> bool:
        """Whether this is the source just as it is."""
        return self == View.of(self.source)

    def with_axes(self, axes: Sequence[Sequence[Factor]]) -> View:
        return replace(self, axes=tuple(map(coalesce, axes)))

    def transposed(self, perm: Sequence[int]) -> View:
        return replace(self, axes=tuple(self.axes[axis] for axis in perm))

    def reshaped(self, dims: Sequence[Dim]) -> View | None:
        """None where an axis would start in the middle of a factor."""
        rest, axes = list(coalesce(self.factors)), []
        for dim in reversed(dims):
            axis: list[Factor] = []
            while dim != 1:
                if not rest:
                    return None
                size, stride = rest.pop()
                if (left := exact_quotient(dim, size)) is not None:
                    axis.insert(0, Factor(size, stride))
                    dim = left
                elif (left := exact_quotient(size, dim)) is not None:
                    axis.insert(0, Factor(dim, stride))
                    rest.append(Factor(left, stride * dim))
                    dim = 1
                else:
                    return None
            axes.append(tuple(axis))
        return None if rest else replace(self, axes=tuple(reversed(axes)))

    def expanded(self, dims: Sequence[Dim]) -> View | None:
        """None where an axis is neither 1 nor surely the size asked for."""
        axes = [()] * (len(dims) - len(self.axes)) + list(self.axes)
        if len(axes) != len(dims) or any(axis and size_of(axis) != dim for axis, dim in zip(axes, dims)):
            return None
        return self.with_axes([axis or ([] if dim == 1 else [Factor(dim, 0)]) for axis, dim in zip(axes, dims)])

    def sliced(self, axis: int, start: Dim, count: Dim, step: int = 1) -> View | None:
        if count == size_of(self.axes[axis]) and step == 1:
            return self
        if not self.axes[axis]:
            return None
        outer, *inner = coalesce(self.axes[axis])
        first, length = (exact_quotient(dim, size_of(inner)) for dim in (start, count))
        if first is None or length is None or count == 0 or (inner and step != 1):
            return None
        kept = inner if length == 1 else [Factor(length, outer.stride * step), *inner]
        axes = (*self.axes[:axis], tuple(kept), *self.axes[axis + 1 :])
        return View(self.source, axes, self.offset + first * outer.stride)

    def without_repeats(self) -> View:
        """Axes that only repeat become 1, to be broadcast again by whoever reads them."""
        return self.with_axes([() if is_uniform(axis) else axis for axis in self.axes])

    def through(self, result: ir.Value, sizes: Sizes) -> View | None:
        """The view of `result`, given that this is the view of its producer's first input."""
        node = maker_of(result)
        name, dims = op(node), facts.shape(result)
        if name in RESHAPES:
            return self.reshaped(dims)
        if name == "Transpose":
            return self.transposed(facts.permutation(node))
        if name == "Expand":
            return self.expanded(dims)
        try:
            return self._selected(node, result, sizes)
        except Refusal:
            return None

    def _selected(self, node: ir.Node, result: ir.Value, sizes: Sizes) -> View | None:
        source, dims = self.shape, facts.shape(result)
        if op(node) == "Slice":
            view: View | None = self
            starts = facts.contents(node.inputs[1])
            for axis, start, step in zip(facts.sliced_axes(node), starts, facts.slice_steps(node), strict=True):
                if view is None or step < 1:
                    return None
                view = view.sliced(axis, slice_position(sizes, start, source[axis]), dims[axis], step)
            return view
        axis = facts.axis_of(node, 0)
        if op(node) == "Split":
            before = node.outputs[: result.index()]
            return self.sliced(axis, sum(facts.shape(part)[axis] for part in before), dims[axis])
        if (index := facts.known_scalar(node.inputs[1])) is None:
            return None
        picked = self.sliced(axis, int(index) + (source[axis] if index < 0 else 0), 1)
        return picked and picked.reshaped(dims)


def read_view(value: ir.Value, sizes: Sizes, ops: frozenset[str] = LAYOUT) -> tuple[View, list[ir.Node]]:
    """The longest view that ends in `value`, and the nodes that it stands for, first to last."""
    chain = [value]
    while len(chain) <= MAX_CHAIN and (node := chain[0].producer()) is not None and op(node) in ops:
        if facts.fact(operands(node)[0]).shape is None:
            break
        chain.insert(0, operands(node)[0])
    for start in range(len(chain)):
        view: View | None = View.of(chain[start])
        for step in chain[start + 1 :]:
            view = view and view.through(step, sizes)
        if view is not None:
            return view, [node for step in chain[start + 1 :] if (node := step.producer())]
    raise AssertionError("a value is always a view of itself")


@dataclass(frozen=True)
class Plan:
    """Reshape to `before`, transpose by `perm`, reshape to `after`: enough for any view that keeps each element."""

    source: ir.Value
    before: Shape
    perm: tuple[int, ...]
    after: Shape

    @property
    def cost(self) -> tuple[int, int]:
        """Transposes, which copy, then nodes."""
        moves = int(list(self.perm) != sorted(self.perm))
        between = tuple(self.before[axis] for axis in self.perm)
        return moves, moves + (self.before != facts.shape(self.source)) + (between != self.after)

    @property
    def measured(self) -> int:
        """How many run-time sizes its reshapes cannot copy from the same axis, and so may have to compute."""
        between = tuple(self.before[axis] for axis in self.perm)
        return sum(
            not isinstance(dim, int) and old[axis : axis + 1] != (dim,)
            for old, new in ((facts.shape(self.source), self.before), (between, self.after))
            for axis, dim in enumerate(new)
        )

    def build(self, g: Builder) -> ir.Value:
        return g.reshape(g.transpose(g.reshape(self.source, self.before), self.perm), self.after)


def plan(view: View) -> Plan:
    runs = coalesce(view.factors)
    if view.offset != 0 or size_of(runs) != product(facts.shape(view.source)):
        raise Refusal("a view leaves out or repeats elements")
    if len(runs) <= 1:
        return Plan(view.source, view.shape, tuple(range(len(view.axes))), view.shape)
    plans = [_from_source_axes(view, runs)]
    if all(len(axis) <= 1 for axis in view.axes):
        plans.append(_from_pieces(view, view.axes))
    plans.append(_from_pieces(view, [(run,) for run in runs]))
    return min((found for found in plans if found), key=lambda found: (found.cost, found.measured))


def _in_source_order(factors: Sequence[Factor]) -> list[Factor]:
    by_stride, ordered = {factor.stride: factor for factor in factors}, []
    stride: Dim = 1
    for _ in factors:
        if stride not in by_stride:
            raise Refusal("a view leaves out or repeats elements")
        ordered.append(by_stride[stride])
        stride = stride * ordered[-1].size
    return ordered[::-1]


def _from_pieces(view: View, pieces: Sequence[Axis]) -> Plan:
    """Reshapes the source so that each piece is an axis. Unit axes stay where they are."""
    ordered = iter(_in_source_order([piece[0] for piece in pieces if piece]))
    slots: list[Axis] = [(next(ordered),) if piece else () for piece in pieces]
    perm = tuple(slots.index(piece) if piece else axis for axis, piece in enumerate(pieces))
    return Plan(view.source, tuple(map(size_of, slots)), perm, view.shape)


def _from_source_axes(view: View, runs: Axis) -> Plan | None:
    """Transposes the source as it is, if no run cuts through one of its axes."""
    axes = View.of(view.source).axes
    by_stride = {axis[0].stride: index for index, axis in enumerate(axes) if axis}
    perm: list[int] = []
    for size, stride in reversed(runs):
        covered: Dim = 1
        while covered != size:
            if (index := by_stride.pop(stride * covered, None)) is None:
                return None
            perm.insert(0, index)
            covered = covered * size_of(axes[index])
    units = [index for index, axis in enumerate(axes) if not axis]
    places = [index for index, axis in enumerate(view.axes) if not axis]
    for unit, place in zip(units, places if len(places) == len(units) else units):
        perm.insert(place, unit)
    return Plan(view.source, facts.shape(view.source), tuple(perm), view.shape)


def build(g: Builder, view: View) -> ir.Value:
    """Nodes that compute a view, which may repeat elements but leaves none out."""
    if all(factor.stride != 0 for factor in view.factors):
        return plan(view).build(g)
    pieces = [axis[index : index + 1] for axis in view.axes for index in range(len(axis) or 1)]
    spread = replace(view, axes=tuple(pieces))
    return g.reshape(g.expand(plan(spread.without_repeats()).build(g), spread.shape), view.shape)
