"""Factors on the probabilities: one for each row, like a head mask, scales the result; one for each key, its value."""

from __future__ import annotations

from collections.abc import Iterable

from ...graph import facts
from ...graph.builder import Builder
from ...graph.view import View, build, is_uniform
from .block import Adjustment


def is_separable(term: View) -> bool:
    """Whether a factor (rows..., keys) is the same for all keys, or for all rows that share their values."""
    return is_uniform(term.axes[-1]) or is_uniform(term.axes[-2])


def weigh_values(g: Builder, values: View, factors: Iterable[Adjustment]) -> View:
    """`values` are (..., keys, size)."""
    for step in factors:
        if step.operand and not is_uniform(step.operand.axes[-1]):
            *outer, rows, keys = step.operand.axes
            values = _applied(g, values, step.kind, step.operand.with_axes([*outer, keys, rows]))
    return values


def weigh_result(g: Builder, result: View, factors: Iterable[Adjustment]) -> View:
    """`result` is (rows..., size)."""
    for step in factors:
        if step.operand and is_uniform(step.operand.axes[-1]):
            result = _applied(g, result, step.kind, step.operand)
    return result


def _applied(g: Builder, data: View, kind: str, term: View) -> View:
    x, factor = build(g, data), build(g, term.without_repeats())
    if kind in ("keep", "drop"):
        return View.of(g.Where(factor, *[x, g.constant(0, facts.dtype(x))][:: 1 if kind == "keep" else -1]))
    return View.of(g.op(kind, x, g.cast(factor, facts.dtype(x))))
