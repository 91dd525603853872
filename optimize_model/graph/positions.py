"""Symbolic positions in a tensor, and what can be proved about them for all sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from . import facts
from .dims import Atom, Dim, Shape, as_atom, atoms_of, divide, substitute, without_units
from .nodes import Refusal, need
from .sizes import Sizes

if TYPE_CHECKING:
    from .builder import Builder

Index = tuple[Dim, ...]


class Place(NamedTuple):
    """One element of a tensor."""

    value: ir.Value
    at: Index


class Positions:
    """Stands for every position of a shape at once: `index` has one variable for each axis that is not 1."""

    def __init__(self, dims: Sequence[Dim], sizes: Sizes) -> None:
        self.dims: Shape = tuple(dims)
        self.sizes = sizes
        self.index: Index = tuple(0 if dim == 1 else Atom("index").dim for dim in dims)
        self._axes = {atom: axis for axis, entry in enumerate(self.index) if (atom := as_atom(entry))}
        self._stretched: dict[tuple[Dim, Dim], Dim] = {}

    def within(self, entry: Dim, size: Dim, full: Dim) -> Dim:
        """The position on an axis of `size` that is broadcast to `full`. Only the run may know whether `size` is 1."""
        if size in (1, full) or entry == 0:
            return 0 if size == 1 else entry
        return self._stretched.setdefault((entry, size), Atom("index").dim)

    def least(self, number: Dim) -> Dim | None:
        """The smallest that a number gets over all positions; None unless it is monotonic in each."""
        for atom in [atom for atom in atoms_of(number) if atom in self._axes]:
            slope = divide(number, atom.dim)[0]
            if any(other in self._axes for other in atoms_of(slope)):
                return None
            if self.sizes.at_most(0, slope):
                number = substitute(number, {atom: 0})
            elif self.sizes.at_most(slope, 0):
                number = substitute(number, {atom: self.dims[self._axes[atom]] - 1})
            else:
                return None
        return number

    def is_nonnegative(self, number: Dim) -> bool:
        least = self.least(number)
        return least is not None and self.sizes.at_most(0, self.sizes.resolve(least))

    def reshaped(self, index: Index, dims: Shape, source: Shape) -> Index:
        """The position in `source` of an element of its reshape to `dims`."""
        if without_units(dims) == without_units(source):
            entries = iter([entry for entry, dim in zip(index, dims) if dim != 1])
            return tuple(0 if dim == 1 else next(entries) for dim in source)
        flat: Dim = 0
        for entry, dim in zip(index, dims):
            flat = flat * dim + entry
        result: list[Dim] = []
        for dim in reversed(source[1:]):
            flat, entry = divmod(flat, dim) if isinstance(flat, int) and isinstance(dim, int) else divide(flat, dim)
            need(self.is_nonnegative(entry) and self.is_nonnegative(dim - 1 - entry), "a position straddles two axes")
            result.insert(0, entry)
        return (flat, *result)

    def gather(self, g: Builder, place: Place) -> ir.Value:
        """The tensor of all the elements that `place` stands for, with size 1 on the axes that it does not follow."""
        value = place.value
        need(len(place.at) == facts.rank(value), "the positions have another rank")
        followed: dict[int, int] = {}  # our axis: that of the tensor
        origins = {stretched: origin for origin, stretched in self._stretched.items()}
        for axis, entry in enumerate(place.at):
            dims = facts.shape(value)
            if entry in origins and origins[entry][0] in self.index and origins[entry][1] == dims[axis]:
                entry = origins[entry][0]
                value = g.expand(value, (*dims[:axis], self.dims[self.index.index(entry)], *dims[axis + 1 :]))
            variables = [atom for atom in atoms_of(entry) if atom in self._axes]
            start = entry - sum(atom.dim for atom in variables)
            if len(variables) > 1 or any(atom.kind == "index" for atom in atoms_of(start)):
                raise Refusal("the positions are no plain slice")
            count = self.dims[self._axes[variables[0]]] if variables else 1
            inside = self.sizes.at_most(0, start) and self.sizes.at_most(start + count, facts.shape(value)[axis])
            need(inside, "the positions may lie outside the tensor")
            value = g.slice(value, axis, start, start + count)
            if variables:
                need(followed.setdefault(self._axes[variables[0]], axis) == axis, "the positions are a diagonal")
        order = iter(followed[axis] for axis in sorted(followed))
        value = g.transpose(
            value, [next(order) if axis in followed.values() else axis for axis in range(len(place.at))]
        )
        return g.reshape(value, [dim if axis in followed else 1 for axis, dim in enumerate(self.dims)])
