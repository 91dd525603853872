"""The coordinates of any one slot of a router, as polynomials. A position in a tensor is its offset from the start."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ...graph.dims import Atom, Dim, Shape, as_atom, atoms_of, divide, product, substitute, terms_of
from ...graph.nodes import need
from .routers import Router

# The channel of an expert's result, of its hidden layer, and of its input.
LEVELS = OUTPUT, HIDDEN, INPUT = "output", "hidden", "input"


def strides_of(dims: Shape) -> list[Dim]:
    return [product(dims[axis + 1 :]) for axis in range(len(dims))]


def _is_nonnegative(dim: Dim) -> bool:
    return all(factor >= 0 for factor in terms_of(dim).values())


def channels_in(offset: Dim) -> frozenset[Atom]:
    return frozenset(atom for atom in atoms_of(offset) if atom.kind == "index" and atom.name in LEVELS)


class Slots:
    def __init__(self, router: Router) -> None:
        self.router = router
        self._ranges: dict[Atom, Dim] = {}
        self._indices: dict[tuple[str, Dim], Dim] = {}
        self._splits: dict[tuple[Dim, Dim], tuple[Dim, Dim]] = {}
        self.count = router.tokens * router.top_k
        self.token = 0 if router.tokens == 1 else self.index("token", router.tokens)
        self.slot = 0 if router.top_k == 1 else self.index("slot", router.top_k)
        self.flat = self.token * router.top_k + self.slot
        # Where the slot is when all are sorted by expert, and where each expert's slots start.
        self.place = self.index("place", self.count)
        self.starts: list[Dim] = [0, *(Atom("start").dim for _ in range(router.experts - 1)), self.count]
        self.lengths: dict[tuple[ir.Value, int], Dim] = {}
        self.starts_of_parts: dict[tuple[tuple[ir.Value, ...], int], list[Dim]] = {}
        self.hits: dict[Dim, ir.Node] = {}  # each NonZero, by its number of results
        # Where the slot is in the mask of a NonZero, once that is proved to list an expert.
        self.places_of_hits: dict[tuple[ir.Node, int | None], tuple[Dim, ...]] = {}
        self.owners: dict[tuple[ir.Node, Dim], tuple[int, Dim]] = {}  # of scatters, with the slot's row in each
        self.layers: set[ir.Node] = set()  # the nodes that were followed into the experts

    def index(self, name: str, size: Dim) -> Dim:
        """Stands for every number below `size`."""
        if (name, size) not in self._indices:
            self._ranges[atom := Atom("index", name)] = size
            self._indices[name, size] = atom.dim
        return self._indices[name, size]

    def size_of(self, index: Atom) -> Dim:
        return self._ranges[index]

    def indices_in(self, offset: Dim) -> set[Atom]:
        return {atom for atom in atoms_of(offset) if atom in self._ranges}

    def routed_to(self, expert: int) -> Dim:
        return self.starts[expert + 1] - self.starts[expert]

    def is_known(self, dim: Dim) -> bool:
        """Whether a size does not depend on the routing."""
        own = atoms_of(self.router.tokens)
        return all(
            atom in own or (atom.kind not in ("unknown", "broadcast") and all(map(self.is_known, atom.args)))
            for atom in atoms_of(dim)
        )

    def is_one(self, dim: Dim) -> bool:
        """As long as there is a token."""
        atom = as_atom(dim)
        return dim == 1 or (atom is not None and atom.kind == "min" and set(atom.args) == {1, self.router.tokens})

    def _extremes(self, position: Dim, expert: int | None) -> tuple[Dim, Dim]:
        """Over all slots, or over those of one expert."""
        rises = (factor > 0 for atoms, factor in terms_of(position).items() if any(a in self._ranges for a in atoms))
        need(all(rises), "its positions run backwards")
        indices = self.indices_in(position)
        low: dict[Atom, Dim] = dict.fromkeys(indices, 0)
        high = {atom: self._ranges[atom] - 1 for atom in indices}
        if expert is not None and (place := as_atom(self.place)) in low:
            low[place], high[place] = self.starts[expert], self.starts[expert + 1] - 1
        return substitute(position, low), substitute(position, high)

    def is_position(self, position: Dim, expert: int | None = None) -> bool:
        """Whether it is never negative."""
        return _is_nonnegative(self._extremes(position, expert)[0])

    def fits(self, position: Dim, size: Dim, expert: int | None = None) -> bool:
        """Whether 0 <= position < size."""
        ranges = (self._extremes(position, which) for which in {expert, None})
        return any(_is_nonnegative(low) and _is_nonnegative(size - 1 - high) for low, high in ranges)

    def split(self, offset: Dim, size: Dim) -> tuple[Dim, Dim]:
        """The quotient and the remainder."""
        if (offset, size) not in self._splits:
            carry = terms_of(offset).get((), 0) // size if isinstance(size, int) and size else 0
            quotient, remainder = divide(offset - carry * size, size)
            need(size == 1 or self.fits(remainder, size), "its positions have no simple form")
            self._splits[offset, size] = quotient + carry, remainder
        return self._splits[offset, size]

    def restride(self, offset: Dim, dims: Shape, strides: Sequence[Dim]) -> Dim:
        """The same element of a tensor of `dims`, in one whose axes have these strides."""
        runs: list[tuple[Dim, Dim]] = []
        for dim, stride in zip(dims, strides, strict=True):
            if dim != 1:
                # Axes that stay together are not told apart: a token has no row and column of its own.
                runs.append((runs.pop()[0] * dim if runs and runs[-1][1] == dim * stride else dim, stride))
        moved: Dim = 0
        for size, stride in runs[:0:-1]:
            offset, coordinate = self.split(offset, size)
            moved += coordinate * stride
        return moved + offset * runs[0][1] if runs else 0

    def coordinate(self, offset: Dim, dims: Shape, axis: int) -> Dim:
        return self.restride(offset, dims, [int(other == axis) for other in range(len(dims))])

    def moved(self, offset: Dim, dims: Shape, axis: int, other: Shape, coordinate: Dim) -> Dim:
        """The offset in a tensor that differs only along one axis, with a new coordinate there."""
        strides = strides_of(other)
        return self.restride(offset, dims, [*strides[:axis], 0, *strides[axis + 1 :]]) + coordinate * strides[axis]
