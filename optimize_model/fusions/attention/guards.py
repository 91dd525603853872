"""Reads the `Where` that zeroes the result of each query whose keys are all masked."""

from __future__ import annotations

import operator
from typing import NamedTuple

import onnx_ir as ir

from ...analysis.masks import absolute_fill, is_absolute
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import Refusal, attribute, op, operands, producer, sole_consumer
from ...graph.view import View
from .block import read_operand
from .masks import hides_zeros

_TESTS = {
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Equal": operator.eq,
    "GreaterOrEqual": operator.ge,
    "Greater": operator.gt,
}


class Guard(NamedTuple):
    result: ir.Value  # of the Where
    seen: ir.Value  # (..., queries, keys), 1, or 0 where the bias hides the key


def read_guard(g: Builder, attended: ir.Value, bias: ir.Value) -> Guard | None:
    """`attended` is (..., queries, size), and `bias` the last thing that was added to its scores."""
    node = sole_consumer(attended)
    if node is None or op(node) != "Where" or not g.scope.is_ahead(node):
        return None
    condition, chosen, other = operands(node)
    keeps = chosen is attended
    if facts.known_scalar(other if keeps else chosen) != 0 or facts.shape(node.outputs[0]) != facts.shape(attended):
        return None
    seen = _counted(condition, when_none=not keeps)
    # A mask that is made after the attention could not be an operand of it.
    if seen is None or ((maker := seen.producer()) is not None and g.scope.is_ahead(maker)):
        return None
    return Guard(node.outputs[0], seen) if _hides_the_rest(g, seen, bias) else None


def _counted(condition: ir.Value, when_none: bool) -> ir.Value | None:
    """The bits, if the condition is `when_none` in the rows that have no 1, and the opposite in all others."""
    if (test := producer(condition, "Cast", *_TESTS)) is None:
        return None
    limit = 0 if op(test) == "Cast" else facts.known_scalar(test.inputs[1])
    holds = _TESTS.get(op(test), operator.ne)
    if limit is None or limit > 1 or [holds(count, limit) for count in range(3)] != [when_none, *[not when_none] * 2]:
        return None
    count = producer(test.inputs[0], "ReduceSum", "ReduceMax")
    if count is None or not attribute(count, "keepdims", 1):
        return None
    seen = operands(count)[0]
    cannot_wrap = facts.is_float(seen) or facts.dtype(seen).itemsize >= 4
    return seen if cannot_wrap and facts.reduced_axes(count) == [facts.rank(seen) - 1] else None


def _hides_the_rest(g: Builder, seen: ir.Value, bias: ir.Value) -> bool:
    """Whether `seen` is 1, except where it is 0 and no score could outweigh the bias."""
    dtype = facts.dtype(bias)
    counted, added = (read_operand(g, value, scalable=False)[0] for value in (seen, bias))
    cast = producer(counted.source, "Cast")
    test = producer(cast.inputs[0] if cast else None, "Greater")
    # A learnt bias has no form that could be evaluated, but it may be the very thing that is tested.
    if test is not None and test.inputs[0] is added.source and (limit := facts.known_scalar(test.inputs[1])):
        dims = facts.shape(g.Add(g.cast(seen, dtype), bias))
        tested = View(added.source, counted.axes, counted.offset).expanded(dims)
        return is_absolute(limit, dtype) and tested is not None and tested == added.expanded(dims)
    try:
        return hides_zeros(g, g.cast(seen, dtype), bias, absolute_fill(dtype))
    except Refusal:
        return False
