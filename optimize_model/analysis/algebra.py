"""Reads a few element-wise nodes as a polynomial, so that the order and grouping of their steps do not matter."""

from __future__ import annotations

import functools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import TypeAlias

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import need, op, operands, producer

ARITHMETIC = ("Add", "Sub", "Neg", "Mul", "Div", "Pow", "Sqrt", "Reciprocal")
_FIXED_POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0}
_MAX_DEPTH = 8  # nodes
_MAX_TERMS = 8
_MAX_POWER = 4
# Published models write constants such as the root of 2 with as few as six digits.
_SIX_DIGITS = 4e-6

Term: TypeAlias = frozenset[tuple[ir.Value, float]]  # factors with their exponents
Polynomial: TypeAlias = dict[Term, float]  # terms with their coefficients
ONE: Term = frozenset()


def power_of(value: ir.Value, exponent: float = 1) -> Term:
    return frozenset({(value, exponent)})


def multiplied(*terms: Term) -> Term:
    exponents: dict[ir.Value, float] = defaultdict(int)
    for term in terms:
        for value, exponent in term:
            exponents[value] += exponent
    return frozenset(item for item in exponents.items() if item[1])


def mentions(term: Term, values: Collection[ir.Value]) -> bool:
    return any(value in values for value, _ in term)


def agree(found: float, wanted: float, like: ir.Value) -> bool:
    """Whether two coefficients are equal at the precision of a value's type."""
    dtype = facts.dtype(like)
    return math.isclose(found, wanted, rel_tol=max(2 * float(dtype.eps), _SIX_DIGITS * (dtype != ir.DataType.DOUBLE)))


def upstream(value: ir.Value, depth: int = _MAX_DEPTH) -> Iterator[ir.Value]:
    """The value and those that it is computed from by arithmetic, nearest first."""
    pending, seen = deque([(value, depth)]), {value}
    while pending:
        value, depth = pending.popleft()
        yield value
        if depth and (node := producer(value, *ARITHMETIC)) is not None:
            fresh = [item for item in dict.fromkeys(operands(node)) if item not in seen]
            seen.update(fresh)
            pending.extend((item, depth - 1) for item in fresh)


def polynomial(value: ir.Value, *variables: ir.Value, positive: ir.Value | None = None) -> Polynomial:
    """`value` in terms of the variables. Whatever does not depend on them stays whole, as one more factor.

    Roots and quotients are taken of the `positive` variable only: of any other they would lose a sign or a NaN.
    """

    @functools.cache
    def read(value: ir.Value, depth: int) -> Polynomial:
        if (number := facts.scalar_for(value, variables[0])) is not None and math.isfinite(number):
            return {ONE: number} if number else {}
        node = producer(value, *ARITHMETIC) if depth and value not in variables else None
        parts = [read(item, depth - 1) for item in operands(node)] if node else []
        relevant = any(mentions(term, variables) for part in parts for term in part)
        result = _apply(op(node), parts, positive) if node and relevant else None
        return {power_of(value): 1} if result is None or len(result) > _MAX_TERMS else result

    return read(value, _MAX_DEPTH)


def _apply(name: str, parts: list[Polynomial], positive: ir.Value | None) -> Polynomial | None:
    first, last = parts[0], parts[-1]
    if name == "Add":
        return _collect([*first.items(), *last.items()])
    if name in ("Sub", "Neg"):
        return _collect([*(first.items() if name == "Sub" else ()), *_times(last, {ONE: -1}).items()])
    if name == "Mul":
        return _times(first, last)
    if name == "Div":
        inverse = _power(last, -1, positive)
        return None if inverse is None else _times(first, inverse)
    if name == "Pow":
        return _power(first, last[ONE], positive) if set(last) == {ONE} else None
    return _power(first, _FIXED_POWERS[name], positive)


def _collect(terms: list[tuple[Term, float]]) -> Polynomial:
    total: Polynomial = {}
    for term, coefficient in terms:
        total[term] = total.get(term, 0) + coefficient
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    return _collect([(multiplied(s, t), a * b) for s, a in left.items() for t, b in right.items()])


def _power(base: Polynomial, exponent: float, positive: ir.Value | None) -> Polynomial | None:
    if exponent in range(1, _MAX_POWER + 1):
        return functools.reduce(_times, [base] * int(exponent))
    if len(base) != 1 or abs(exponent) > _MAX_POWER:
        return None
    ((term, coefficient),) = base.items()
    if any(value is not positive for value, _ in term) or (coefficient < 0 and exponent % 1):
        return None
    return {frozenset((value, power * exponent) for value, power in term): coefficient**exponent}


def times_term(g: Builder, value: ir.Value | None, term: Term, coefficient: float, root: ir.Value) -> ir.Value:
    """Multiplies by what is left of a term of `root` once a fused operator has taken its share. None stands for 1."""
    order = list(upstream(root))  # a set has no order, and the output must be the same in every run
    factors = [] if value is None else [value]
    for factor, exponent in sorted(term, key=lambda item: order.index(item[0])):
        need(exponent in range(1, _MAX_POWER + 1), "a factor is left over that cannot be multiplied in")
        factors += [factor] * int(exponent)
    if not factors or not agree(coefficient, 1, root):
        dtype = facts.dtype(root)
        need(dtype.tiny <= abs(coefficient) <= float(dtype.max), "the factor that is left over does not fit the type")
        factors.append(g.scalar(coefficient, root))
    return functools.reduce(g.Mul, factors)
