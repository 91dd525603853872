"""Tells batch, heads and queries apart among the rows of a block.

Rows that share their keys and values are queries, or heads of one group; the others are batch entries or groups. Any
such reading gives the right numbers. The one taken here is that in which the queries already lie, so nothing is copied.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...graph.dims import Dim, Shape, exact_quotient, product, terms_of
from ...graph.facts import static
from ...graph.sizes import Sizes
from ...graph.view import Axis, Factor, View
from .block import Block, reshaped


@dataclass(frozen=True)
class Heads:
    rows: Shape  # as the block has them
    dims: Shape  # the same, split until every operand steps through each axis with one stride
    batch: list[int]  # each of these lists axes of `dims`
    groups: list[int]
    repeats: list[int]
    queries: list[int]

    @property
    def count(self) -> int:
        return static(product(self.dims[axis] for axis in self.groups + self.repeats))

    @property
    def kv_count(self) -> int:
        return static(product(self.dims[axis] for axis in self.groups))

    def _joined(self, view: View, *parts: Sequence[int]) -> list[list[Factor]]:
        axes = _split(view, len(self.rows), self.dims)
        return [[factor for axis in part for factor in axes[axis]] for part in parts]

    def query(self, view: View) -> View:
        """(batch, queries, heads * size)"""
        batch, queries, heads = self._joined(view, self.batch, self.queries, self.groups + self.repeats)
        return view.with_axes([batch, queries, [*heads, *view.axes[-1]]])

    def keys(self, view: View) -> View:
        """(batch, groups, keys, size)"""
        return view.with_axes([*self._joined(view, self.batch, self.groups), *view.axes[-2:]])

    def scores(self, view: View) -> View:
        """(batch, heads, queries, keys), with 1 where the view only repeats."""
        axes = self._joined(view, self.batch, self.groups + self.repeats, self.queries)
        return view.with_axes([*axes, view.axes[-1]]).without_repeats()

    def result(self, view: View, size: Dim) -> View:
        """(rows..., size), of a result that is laid out like `query`."""
        order = self.batch + self.queries + self.groups + self.repeats
        split = reshaped(view, [*(self.dims[axis] for axis in order), size])
        return reshaped(split.transposed([*map(order.index, range(len(order))), -1]), (*self.rows, size))


def _split(view: View, rank: int, dims: Sequence[Dim]) -> tuple[Axis, ...]:
    return reshaped(view.with_axes(view.axes[:rank]), dims).axes


def read_heads(block: Block, sizes: Sizes) -> Heads:
    rank, size = len(block.rows), block.query.shape[-1]
    dims: Sequence[Dim] = block.rows
    for view in (block.query, block.key, block.value, *(step.operand for step in block.adjustments if step.operand)):
        dims = [factor.size for axis in _split(view, rank, dims) for factor in axis]

    def strides(view: View) -> list[Dim]:
        return [factor.stride for (factor,) in _split(view, rank, dims)]

    def is_shared() -> list[bool]:
        return [key == 0 and value == 0 for key, value in zip(strides(block.key), strides(block.value))]

    # Heads that are folded into the batch show only as a factor of its size.
    folded = [stride == size and not shared for stride, shared in zip(strides(block.query), is_shared())]
    dims = [part for dim, split in zip(dims, folded) for part in (_factored(dim) if split else [dim])]
    steps, shared, axes = strides(block.query), is_shared(), range(len(dims))
    last = [axis for axis in axes if exact_quotient(block.rows[-1], product(dims[axis:])) is not None]
    first = [axis for axis in axes if rank > 1 and exact_quotient(block.rows[0], product(dims[: axis + 1])) is not None]
    fixed = [axis for axis in axes if isinstance(dims[axis], int) and steps[axis] != 0]
    if all(axis in fixed for axis in last):
        fixed = [axis for axis in fixed if axis not in last]  # the sides of a picture are no heads
    queries = [steps[axis] for axis in last if shared[axis]]
    heads = [a for a in fixed if any(sizes.at_most(steps[a] * dims[a], step) for step in queries)]
    heads = heads or [axis for axis in fixed if axis not in first and axis not in last]
    return Heads(
        block.rows,
        tuple(dims),
        batch=[axis for axis in axes if axis not in heads and not shared[axis]],
        groups=[axis for axis in heads if not shared[axis]],
        repeats=[axis for axis in heads if shared[axis]],
        queries=[axis for axis in axes if axis not in heads and shared[axis]],
    )


def _factored(dim: Dim) -> list[Dim]:
    factor = math.gcd(*terms_of(dim).values())
    return [part for part in (exact_quotient(dim, factor), factor) if part is not None and part != 1]
