"""Dimensions as normalized integer polynomials, so that equal sizes compare equal however they were computed."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

_serials = itertools.count()
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "min": min,
    "max": max,
    "broadcast": max,
    "div": operator.floordiv,
    "mod": operator.mod,
}


class Atom:
    """A non-negative integer that is known only at run time. It equals itself and nothing else."""

    __slots__ = ("args", "kind", "name", "serial")

    def __init__(self, kind: str, name: str = "", args: tuple[Dim, ...] = ()) -> None:
        self.kind = kind  # "input", "unknown", "index", or a function of `args` such as "min"
        self.name = name
        self.args = args
        self.serial = next(_serials)

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial

    def __repr__(self) -> str:
        return f"{self.kind}{self.args}" if self.args else self.name or f"?{self.serial}"

    @property
    def dim(self) -> Poly:
        return Poly({(self,): 1})


Monomial: TypeAlias = tuple[Atom, ...]


class Poly:
    """A polynomial over atoms that is not a constant. Arithmetic gives a plain `int` when the atoms cancel."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        return _collect([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        if isinstance(other, int):
            return Poly({monomial: factor * other for monomial, factor in self.terms.items()}) if other else 0
        pairs = itertools.product(self.terms.items(), terms_of(other).items())
        return _collect((tuple(sorted(m + n)), a * b) for (m, a), (n, b) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        return " + ".join(
            "*".join(map(str, monomial if factor == 1 and monomial else (factor, *monomial)))
            for monomial, factor in sorted(self.terms.items())
        )


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Poly) else {(): dim} if dim else {}


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    total = {monomial: factor for monomial, factor in total.items() if factor}
    return Poly(total) if any(total) else total.get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def atoms_of(dim: Dim) -> list[Atom]:
    return sorted({atom for monomial in terms_of(dim) for atom in monomial})


def as_atom(dim: Dim) -> Atom | None:
    """The atom, if the dimension is exactly one."""
    if isinstance(dim, Poly) and len(dim.terms) == 1:
        ((monomial, factor),) = dim.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    if isinstance(dim, int) or not any(atom in values for monomial in dim.terms for atom in monomial):
        return dim
    return sum(f * product(values.get(atom, atom.dim) for atom in monomial) for monomial, f in dim.terms.items())


def estimate(dim: Dim, values: Mapping[Atom, int]) -> int | None:
    """The size where the inputs have these sizes; None if it depends on anything else."""
    known: dict[Atom, Dim] = {}
    for atom in atoms_of(dim):
        args = [size for arg in atom.args if (size := estimate(arg, values)) is not None]
        if atom in values:
            known[atom] = values[atom]
        elif atom.kind in _FUNCTIONS and len(args) == len(atom.args) and args[-1] > 0:
            known[atom] = _FUNCTIONS[atom.kind](*args)
    found = substitute(dim, known)
    return found if isinstance(found, int) else None


def divide(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Long division: a quotient, and the terms that the divisor does not go into."""
    if divisor == 0:
        return 0, dividend
    if divisor == 1:
        return dividend, 0
    if dividend == divisor:
        return 1, 0
    if isinstance(divisor, int):
        terms = terms_of(dividend).items()
        whole = _collect((monomial, factor // divisor) for monomial, factor in terms if not factor % divisor)
        return whole, _collect(term for term in terms if term[1] % divisor)
    lead, lead_factor = _leading_term(divisor)
    quotient: Dim = 0
    remainder: Dim = 0
    while dividend != 0:
        monomial, factor = _leading_term(dividend)
        rest = list(monomial)
        for atom in lead:
            if atom in rest:
                rest.remove(atom)
        if factor % lead_factor or len(rest) + len(lead) != len(monomial):
            term = _collect([(monomial, factor)])
            remainder, dividend = remainder + term, dividend - term
        else:
            term = _collect([(tuple(rest), factor // lead_factor)])
            quotient, dividend = quotient + term, dividend - term * divisor
    return quotient, remainder


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    quotient, remainder = divide(dividend, divisor)
    return quotient if remainder == 0 and divisor != 0 else None


def _leading_term(dim: Dim) -> tuple[Monomial, int]:
    return max(terms_of(dim).items(), key=lambda term: (len(term[0]), term[0]))


def is_static(dims: Iterable[Dim | None]) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def without_units(dims: Iterable[Dim]) -> Shape:
    return tuple(dim for dim in dims if dim != 1)
