"""Casts that change nothing."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import attributes, operands, producer
from ..graph.rule import Replacement, RuleSet

rules = RuleSet()

_T = ir.DataType
_WIDER_FLOATS = {_T.FLOAT16: (_T.FLOAT, _T.DOUBLE), _T.BFLOAT16: (_T.FLOAT, _T.DOUBLE), _T.FLOAT: (_T.DOUBLE,)}
_INTEGERS = (_T.INT8, _T.INT16, _T.INT32, _T.INT64, _T.UINT8, _T.UINT16, _T.UINT32, _T.UINT64)


def is_lossless(source: ir.DataType, target: ir.DataType) -> bool:
    if source == _T.BOOL:
        return target in _INTEGERS or target in facts.FLOAT_TYPES
    if source in _INTEGERS and target in _INTEGERS:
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
    if (earlier := producer(x, "Cast")) is not None and target in (*_INTEGERS, *facts.FLOAT_TYPES, _T.BOOL):
        source = operands(earlier)[0]
        if is_lossless(facts.dtype(source), facts.dtype(x)):
            return g.cast(source, target)
    return None
