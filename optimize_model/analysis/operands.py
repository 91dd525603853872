"""Questions about operands that rules of several themes ask."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import Shape
from ..graph.evaluate import MOVEMENT
from ..graph.nodes import attribute, both_orders, need, op, operands, producer
from ..graph.ops import BROADCASTING, COMPARISONS, ELEMENTWISE

_SCAN_LIMIT = 1 << 16  # elements; a larger constant is a weight
_STEPS = COMPARISONS | {"Ceil", "Floor", "Mod", "Range", "Resize", "Round", "Sign"}
_STEP_DISTANCE = 4  # nodes


def data_inputs(node: ir.Node) -> Sequence[ir.Value]:
    """The inputs that an element-wise operator works through; any others are its parameters."""
    return operands(node)[: len(node.inputs) if op(node) in BROADCASTING else 1]


def on_data(g: Builder, node: ir.Node, data: Sequence[ir.Value]) -> ir.Value:
    """The same operator with the same parameters on other data."""
    return g.copy(node, *data, *node.inputs[len(data) :])


def aligned(value: ir.Value, rank: int) -> Shape:
    """The shape as broadcasting to `rank` sees it."""
    return (1,) * (rank - facts.rank(value)) + facts.shape(value)


def uniform(value: ir.Value | None) -> float | None:
    """The one number in a constant whose elements are all equal."""
    tensor = facts.fact(value).tensor
    if tensor is None or not 0 < tensor.size <= _SCAN_LIMIT or tensor.dtype == ir.DataType.STRING:
        return None
    elements = tensor.numpy().ravel()
    return elements[0].item() if np.all(elements == elements[0]) else None


def need_free_rounding(value: ir.Value, distance: int = _STEP_DISTANCE) -> None:
    """Refuses a number that is about to become a bucket, a size or a decision: there the last bit counts."""
    for reader, slot in value.uses():
        name, result = op(reader), reader.outputs[0]
        if name == "Resize" and slot == 0:  # the image, and not its sizes
            continue
        need(name not in _STEPS and (name != "Cast" or facts.is_float(result)), "its last bit decides a later step")
        if distance > 1 and (name in ELEMENTWISE or name in MOVEMENT) and facts.is_float(result):
            need_free_rounding(result, distance - 1)


def need_full_precision(value: ir.Value) -> None:
    """In half precision the order of the steps is often chosen to keep a number in range."""
    need(facts.dtype(value) in (ir.DataType.FLOAT, ir.DataType.DOUBLE), "it is not in full precision")


def is_single(value: ir.Value) -> bool:
    """Whether the tensor has one element, which broadcasts alike against any layout."""
    return all(dim == 1 for dim in facts.shape(value))


def scaled(value: ir.Value) -> tuple[ir.Value, float] | None:
    """`x` and `factor`, if the value is a float `x` multiplied or divided by a constant scalar."""
    node = producer(value, "Mul", "Div")
    if node is None or not facts.is_float(value):
        return None
    for x, other in both_orders(node)[: 2 if op(node) == "Mul" else 1]:
        if number := facts.scalar_for(other, x):
            return x, number if op(node) == "Mul" else 1 / number
    return None


def times(g: Builder, x: ir.Value, factor: float) -> ir.Value:
    dtype = facts.dtype(x)
    need(float(dtype.tiny) <= abs(factor) <= float(dtype.max), "the joint factor does not fit the type")
    return g.Mul(x, g.scalar(factor, x))


def unexpanded(g: Builder, value: ir.Value) -> ir.Value:
    """The small tensor that `value` repeats, or else `value`."""
    if (node := producer(value, "Expand")) is not None:
        return operands(node)[0]
    if (node := producer(value, "ConstantOfShape")) is not None:
        fill = attribute(node, "value")
        return g.constant(0 if fill is None else fill.numpy().reshape(()), facts.dtype(value))
    return value


def need_product_in_range(a: ir.Value, b: ir.Value) -> None:
    """Two constants that are applied in turn may each fit their type while their product does not."""
    if facts.is_constant(a) and facts.is_constant(b):
        need_in_range(facts.array(a), facts.array(b), facts.dtype(a))


def need_in_range(a: np.ndarray, b: np.ndarray, dtype: ir.DataType) -> None:
    """By their largest magnitudes: an element far below those counts for nothing in any sum that it joins."""
    largest = math.prod(max(float(part.max(initial=0)), -float(part.min(initial=0))) for part in (a, b))
    margin = 1 if dtype in facts.HALF_TYPES else 1 / float(dtype.eps)
    fits = float(dtype.tiny) * margin <= largest <= float(dtype.max) or not (a.any() and b.any())
    need(fits, "the joint factor does not fit the type")
