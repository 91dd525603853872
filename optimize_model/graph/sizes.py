"""What is known about the run-time sizes of one graph, given that the original model accepts the input.

A node that always runs teaches us something: a MatMul that its inner sizes agree, an Add of S positions to a
slice of a 512-row table that S is at most 512. What a branch teaches holds inside that branch only.
"""

from __future__ import annotations

import math

from .dims import Atom, Dim, Poly, Shape, as_atom, atoms_of, divide, exact_quotient, product, substitute, terms_of


class Sizes:
    def __init__(self, outer: Sizes | None = None) -> None:
        self._outer = outer
        self._functions: dict[tuple[str, tuple[Dim, ...]], Atom] = outer._functions if outer else {}
        self._equal: dict[Atom, Dim] = {}
        self._positive: set[Atom] = set()
        self._nonnegative: list[Dim] = []
        self._lessons = 0
        self.learns_caps: bool = outer.learns_caps if outer else True  # that n <= 64; a rewrite may lift the cap

    @property
    def version(self) -> int:
        """Grows with each lesson, so that facts inferred earlier can be inferred again."""
        return self._lessons + (self._outer.version if self._outer else 0)

    def resolve(self, dim: Dim) -> Dim:
        """The dimension with every learnt equality applied."""
        if isinstance(dim, int):
            return dim
        if self._outer:
            dim = self._outer.resolve(dim)
        resolved = substitute(dim, self._equal) if self._equal else dim
        return dim if resolved is dim else self.resolve(resolved)

    def at_most(self, small: Dim, large: Dim) -> bool:
        """Whether `small <= large` is proved."""
        return self._is_nonnegative(large - small, depth=3)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        """Of two non-negative sizes."""
        return a if self.at_most(a, b) else b if self.at_most(b, a) else self._apply_symmetric("min", a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        """Of two numbers, at least one of them non-negative."""
        return b if self.at_most(a, b) else a if self.at_most(b, a) else self._apply_symmetric("max", a, b)

    def floor_divide(self, a: Dim, b: Dim) -> Dim:
        """Of a non-negative size by a positive one."""
        quotient, remainder = divide(a, b)
        if isinstance(remainder, int) and isinstance(b, int):
            return quotient + remainder // b
        return quotient if remainder == 0 else self._apply("div", a, b)

    def modulo(self, a: Dim, b: Dim) -> Dim:
        """Of a non-negative size by a positive one."""
        remainder = divide(a, b)[1]
        if isinstance(remainder, int) and isinstance(b, int):
            return remainder % b
        return 0 if remainder == 0 else self._apply("mod", a, b)

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        for one, other in ((a, b), (b, a)):
            if isinstance(one, int) or _broadcast_sizes(other) <= _broadcast_sizes(one):
                return one
        for one, other in ((a, b), (b, a)):
            if self.at_most(2, one) or _cap_on(one, other) is not None:
                return one
        if self.at_most(1, a) and self.at_most(1, b):
            return self.maximum(a, b)
        return self._apply_symmetric("broadcast", a, b)

    def learn_broadcast(self, a: Dim, b: Dim) -> None:
        """Two sizes broadcast, so they are equal unless one is 1."""
        for one, other in ((a, b), (b, a)):
            if self.learns_caps and (cap := _cap_on(one, other)) is not None:
                self.learn_at_most(one, cap)
        if a != b and self.at_most(2, a) and self.at_most(2, b):
            self.learn_equal(a, b)

    def learn_at_most(self, small: Dim, large: Dim) -> None:
        if isinstance(large - small, Poly) and not self.at_most(small, large):
            self._nonnegative.append(large - small)
            self._lessons += 1

    def learn_positive(self, dim: Dim) -> None:
        if isinstance(dim, Poly) and len(dim.terms) == 1:
            for atom in atoms_of(dim):
                if self._atom_bounds(atom)[0] < 1:
                    self._positive.add(atom)
                    self._lessons += 1
                    for size in atom.args if atom.kind == "broadcast" else ():
                        self.learn_positive(self.resolve(size))
        else:
            self.learn_at_most(1, dim)

    def learn_equal(self, a: Dim, b: Dim) -> None:
        if a == b:
            return
        zero = self.resolve(a - b)
        for atom in atoms_of(zero):
            while self._atom_bounds(atom)[0] >= 1 and (reduced := exact_quotient(zero, atom.dim)) is not None:
                zero = reduced
        # The youngest atom is explained by the older ones. An input's size is shared by all branches, so only
        # the main graph may redefine it.
        sides = ([atoms for atoms, factor in terms_of(zero).items() if factor * sign > 0] for sign in (1, -1))
        alone = [side[0] for side in sides if len(side) == 1]  # only such a term is a sum of the others
        for atom in (atom for atom in reversed(atoms_of(zero)) if (atom,) in alone):
            factor, rest = divide(zero, atom.dim)
            solution = exact_quotient(-rest, factor) if isinstance(factor, int) else None
            if atom.kind == "min" and not self.learns_caps:
                continue
            if solution is None or (atom.kind == "input" and self._outer) or _depends_on(solution, atom):
                continue
            if all(coefficient > 0 for coefficient in terms_of(solution).values()):
                if self._atom_bounds(atom)[0] >= 1:
                    self.learn_positive(solution)
                self._equal[atom] = solution
                self._lessons += 1
                return

    def learn_same_count(self, before: Shape, after: Shape) -> None:
        """Two shapes have as many elements. If no factor of one is below its partner in the other, all pairs are equal.

        So a Reshape to the sizes of one operand shows that another, such as a mask, has not widened it.
        """
        self.learn_equal(product(before), product(after))
        counts = [terms_of(self.resolve(product(dims))) for dims in (before, after)]
        if any(len(terms) != 1 for terms in counts) or list(counts[0].values()) != list(counts[1].values()):
            return
        (larger,), (smaller,) = counts
        if len(larger) != len(smaller) or not all(self.at_most(1, atom.dim) for atom in smaller):
            return
        for atom in larger:
            self.learn_positive(atom.dim)
        left, pairs = list(smaller), []
        for atom in sorted(larger, key=lambda atom: atom not in smaller):
            partners = [atom] if atom in left else [other for other in left if self.at_most(other.dim, atom.dim)]
            if not partners:
                return
            left.remove(partners[0])
            pairs.append((atom, partners[0]))
        for atom, partner in pairs:
            self.learn_equal(atom.dim, partner.dim)

    def _apply(self, kind: str, *args: Dim) -> Dim:
        if (kind, args) not in self._functions:
            self._functions[kind, args] = Atom(kind, args=args)
        return self.resolve(self._functions[kind, args].dim)

    def _apply_symmetric(self, kind: str, a: Dim, b: Dim) -> Dim:
        return self._apply(kind, b, a) if (kind, (b, a)) in self._functions else self._apply(kind, a, b)

    def _is_nonnegative(self, dim: Dim, depth: int) -> bool:
        if isinstance(dim, int):
            return dim >= 0
        if self._lower_bound(dim) >= 0 or any(self._lower_bound(dim - known) >= 0 for known in self._known()):
            return True
        for atom in atoms_of(dim) if depth else ():
            factor = divide(dim, atom.dim)[0]
            if atom.kind in ("min", "max") and isinstance(factor, int):
                # The atom is one of its arguments; where it works in our favour, either of them will do.
                enough = any if (atom.kind == "max") == (factor > 0) else all
                if enough(self._is_nonnegative(substitute(dim, {atom: arg}), depth - 1) for arg in atom.args):
                    return True
        return False

    def _known(self) -> list[Dim]:
        return self._nonnegative + self._outer._known() if self._outer else self._nonnegative

    def _lower_bound(self, dim: Dim) -> float:
        return sum(
            factor * math.prod(self._atom_bounds(atom)[factor < 0] for atom in monomial)
            for monomial, factor in terms_of(dim).items()
        )

    def _atom_bounds(self, atom: Atom) -> tuple[float, float]:
        low, high = self._outer._atom_bounds(atom) if self._outer else (0, math.inf)
        if atom.kind == "mod" and isinstance(atom.args[1], int):
            high = atom.args[1] - 1
        if atom.kind == "max":
            low = max(low, *map(self._lower_bound, atom.args))
        return (max(low, 1) if atom in self._positive else low), high


def _broadcast_sizes(dim: Dim) -> set[Dim]:
    """The sizes that were broadcast together to give this one."""
    atom = as_atom(dim)
    return set().union(*map(_broadcast_sizes, atom.args)) if atom and atom.kind == "broadcast" else {dim}


def _cap_on(size: Dim, capped: Dim) -> int | None:
    """The table length `n`, if `capped` is `min(size, n)`. It is then 1 only where `size` is."""
    atom = as_atom(capped)
    if atom and atom.kind == "min" and size in atom.args:
        cap = atom.args[1 - atom.args.index(size)]
        if isinstance(cap, int) and cap > 1:
            return cap
    return None


def _depends_on(dim: Dim, atom: Atom) -> bool:
    return any(other is atom or any(_depends_on(arg, atom) for arg in other.args) for other in atoms_of(dim))
