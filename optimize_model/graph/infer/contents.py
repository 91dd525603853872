"""The symbolic elements of small integer tensors: the arithmetic that exporters do on shapes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from .. import facts
from ..dims import Dim, is_static, product
from ..evaluate import MOVEMENT, evaluate
from ..facts import Fact
from ..nodes import both_orders, need, operands, producer
from ..sizes import Sizes
from .call import NodeCall

_OBJECT = np.dtype(object)


def compare(sizes: Sizes, small: Dim, large: Dim) -> int | None:
    """1 if `small <= large` always, 0 if never."""
    return 1 if sizes.at_most(small, large) else 0 if sizes.at_most(large + 1, small) else None


def _equal(sizes: Sizes, a: Dim, b: Dim) -> int | None:
    return 1 if a == b else 0 if sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a) else None


def _are_sizes(sizes: Sizes, *dims: Dim) -> bool:
    """Division rounds differently below zero, and atoms are never negative."""
    return all(sizes.at_most(0, dim) for dim in dims)


_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: -a,
    "Abs": lambda sizes, a: a if sizes.at_most(0, a) else -a if sizes.at_most(a, 0) else None,
    "Div": lambda sizes, a, b: sizes.floor_divide(a, b) if b != 0 and _are_sizes(sizes, a, b) else None,
    "Mod": lambda sizes, a, b: sizes.modulo(a, b) if b != 0 and _are_sizes(sizes, a, b) else None,
    "Min": lambda sizes, a, b: sizes.minimum(a, b) if _are_sizes(sizes, a, b) else None,
    "Max": lambda sizes, a, b: sizes.maximum(a, b) if sizes.at_most(0, a) or sizes.at_most(0, b) else None,
    "Equal": _equal,
    "LessOrEqual": compare,
    "Less": lambda sizes, a, b: compare(sizes, a + 1, b),
    "GreaterOrEqual": lambda sizes, a, b: compare(sizes, b, a),
    "Greater": lambda sizes, a, b: compare(sizes, b + 1, a),
    "Not": lambda _, a: 1 - a,
    "And": lambda _, a, b: a * b,
    "Or": lambda _, a, b: a + b - a * b,
}


def infer_contents(call: NodeCall, name: str, outputs: list[Fact]) -> None:
    """Fills in the contents of the outputs, whose types and shapes are known by now."""
    first = outputs[0]
    if first.dtype not in facts.SIZE_TYPES:
        return
    for output in outputs:
        if output.shape is None or not is_static(output.shape):
            return
        if facts.static(product(output.shape)) > facts.CONTENTS_LIMIT:
            return
    for output, elements in zip(outputs, _elements(call, name, first) or ()):
        if first.dtype != ir.DataType.INT32 or all(_fits_int32(entry) for entry in elements.flat):
            output.contents = elements.reshape([facts.static(dim) for dim in output.shape or ()])


def _fits_int32(entry: Dim | None) -> bool:
    return not isinstance(entry, int) or -(2**31) <= entry < 2**31


def _elements(call: NodeCall, name: str, result: Fact) -> list[np.ndarray] | None:
    node, sizes = call.node, call.sizes
    if name == "Shape":
        return [np.array(call.shape()[call.attribute("start", 0) : call.attribute("end")], _OBJECT)]
    if name == "Size":
        return [np.array(product(call.shape()), _OBJECT)]
    if name == "ConstantOfShape":
        return [np.full(call.integers(0), int(call.attribute("value").numpy().item()), _OBJECT)]
    if name == "And" and any(_corrects_quotient(sizes, *pair) for pair in both_orders(node)):
        return [np.zeros([facts.static(dim) for dim in result.shape or ()], _OBJECT)]
    data = range(len(node.inputs) if name == "Concat" or name not in MOVEMENT else 1)
    if all(call.fact(index).contents is None for index in data):
        return None
    arrays = [_entries(call, index) for index in data]
    if name in MOVEMENT:
        rest = [_integers(value) for value in node.inputs[len(arrays) :]]
        return evaluate(node, arrays + rest, _OBJECT)
    if name == "Cast" and result.dtype != ir.DataType.BOOL:
        return arrays
    if name == "Cast":
        return _each(lambda a: None if (zero := _equal(sizes, a, 0)) is None else 1 - zero, arrays)
    if name == "Where":
        choose = np.frompyfunc(lambda c, a, b: a if c == 1 or a == b else b if c == 0 else None, 3, 1)
        return [np.asarray(choose(*arrays), _OBJECT)]
    if name == "ReduceProd" and result.shape in ((), (1,)):
        return [np.array(product(facts.contents(node.inputs[0])), _OBJECT)]
    if name in _ARITHMETIC:
        return _each(lambda *entries: _ARITHMETIC[name](sizes, *entries), arrays)
    return None


def _corrects_quotient(sizes: Sizes, unequal: ir.Value, inexact: ir.Value) -> bool:
    """Floor division corrects a quotient that has a remainder and operands of unequal signs. Sizes never have both."""
    negation, cast = producer(unequal, "Not"), producer(inexact, "Cast")
    signs = producer(negation.inputs[0] if negation else None, "Equal")
    if signs is None or (remainder := producer(cast.inputs[0] if cast else None, "Mod")) is None:
        return False
    divided = [facts.contents(x) for x in operands(remainder)]
    signed = [producer(sign, "Sign") for sign in operands(signs) if facts.known_scalar(sign) != 1]
    are_operands = all(sign is not None and facts.contents(sign.inputs[0]) in divided for sign in signed)
    return are_operands and all(_are_sizes(sizes, *entries) for entries in divided)


def _each(function: Callable[..., Dim | None], arrays: list[np.ndarray]) -> list[np.ndarray]:
    apply = np.frompyfunc(lambda *entries: None if None in entries else function(*entries), len(arrays), 1)
    return [np.asarray(apply(*arrays), _OBJECT)]


def _entries(call: NodeCall, index: int) -> np.ndarray:
    dims = [facts.static(dim) for dim in call.shape(index)]
    if call.fact(index).contents is None:
        need(np.prod(dims) <= facts.CONTENTS_LIMIT, "too large to follow")
        return np.full(dims, None, _OBJECT)
    return np.array(call.entries(index), _OBJECT).reshape(dims)


def _integers(value: ir.Value | None) -> np.ndarray | None:
    if value is None:
        return None
    return np.array(facts.integers(value), np.int64).reshape([facts.static(dim) for dim in facts.shape(value)])
