"""Casts that change nothing, or that one cast can do for several."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...analysis.operands import need_free_rounding
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attributes, is_private, need, op, operands, private_producer, producer
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()
final = RuleSet()

_T = ir.DataType
_WIDER_FLOATS = {_T.FLOAT16: (_T.FLOAT, _T.DOUBLE), _T.BFLOAT16: (_T.FLOAT, _T.DOUBLE), _T.FLOAT: (_T.DOUBLE,)}
# With more than twice the digits in the wide type, one of these steps and a cast round as the narrow step does.
_ROUNDED_ONCE = ("Add", "Sub", "Mul", "Div", "Sqrt", "Neg", "Abs", "Relu")
_NARROWED = {_T.FLOAT: _T.FLOAT16, _T.DOUBLE: _T.FLOAT}


def is_lossless(source: ir.DataType, target: ir.DataType) -> bool:
    if source == _T.BOOL:
        return target in facts.INTEGER_TYPES or target in facts.FLOAT_TYPES
    if source in facts.INTEGER_TYPES and target in facts.INTEGER_TYPES:
        return bool(np.can_cast(source.numpy(), target.numpy()))
    return target in _WIDER_FLOATS.get(source, ())


@rules.on("Cast", "CastLike")
def simplify_cast(g: Builder, node: ir.Node) -> Replacement | None:
    """A cast to the same type goes, and so does a step through a type that holds every value."""
    x, target = operands(node)[0], facts.dtype(node.outputs[0])
    if facts.fact(x).dtype == target:
        return x
    if node.op_type == "CastLike":
        return g.Cast(x, to=int(target), **attributes(node))
    if (earlier := producer(x, "Cast")) is not None and target in (*facts.INTEGER_TYPES, *facts.FLOAT_TYPES, _T.BOOL):
        source = operands(earlier)[0]
        if is_lossless(facts.dtype(source), facts.dtype(x)):
            return g.cast(source, target)
    return None


def _before_cast(value: ir.Value, dtype: ir.DataType) -> ir.Value | None:
    cast = producer(value, "Cast")
    return operands(cast)[0] if cast and facts.fact(cast.inputs[0]).dtype == dtype else None


@final.on("Cast")
def compute_narrow(g: Builder, node: ir.Node) -> Replacement | None:
    """One basic operation between a widening cast and its opposite gives the same bits without them."""
    step, narrow = private_producer(node.inputs[0], *_ROUNDED_ONCE), facts.dtype(node.outputs[0])
    if step is None or _NARROWED.get(facts.dtype(step.outputs[0])) != narrow:
        return None
    sources = [_before_cast(value, narrow) for value in operands(step)]
    if not any(sources):
        return None
    return g.copy(step, *(source or _narrowed(g, value, narrow) for source, value in zip(sources, operands(step))))


def _narrowed(g: Builder, constant: ir.Value, dtype: ir.DataType) -> ir.Value:
    number = facts.known_scalar(constant)
    fits = number is not None and abs(number) <= float(dtype.max) and float(dtype.numpy().type(number)) == number
    need(fits, "an operand needs the wide type")
    return g.cast(constant, dtype)


@final.on("Add", "Sub", "Mul", "Div")
def cast_once(g: Builder, node: ir.Node) -> Replacement | None:
    """Arithmetic on two floats that were just narrowed is done before one cast."""
    result = node.outputs[0]
    for wide in _WIDER_FLOATS.get(facts.dtype(result), ()):
        sources = [_before_cast(value, wide) if is_private(value) else None for value in operands(node)]
        if all(sources) and len(set(sources)) == 2 and facts.shape(result) in map(facts.shape, operands(node)):
            need(not any(map(facts.is_fixed, sources)), "a runtime casts a weight only once")
            need_free_rounding(result)
            return g.cast(g.op(op(node), *sources), facts.dtype(result))
    return None
