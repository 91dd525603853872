"""Work that needs no input is done now."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import is_static
from ...graph.evaluate import FOLDABLE, MOVEMENT, evaluate
from ...graph.facts import fact
from ...graph.nodes import Refusal, attribute, is_private, is_used, need, op, operands
from ...graph.rule import Replacement, RuleSet
from ...storage import release

rules = RuleSet()

SMALL = 2048  # bytes: a constant this small may be copied or grown
LAZY = 1 << 16  # bytes: a larger one is computed when it is written
MAX_FOLDED = 1 << 31  # bytes
_EXACT_IN_NUMPY = frozenset({ir.DataType.BOOL, *facts.INTEGER_TYPES, *facts.FLOAT_TYPES})


@rules.on(*FOLDABLE)
def fold_constants(g: Builder, node: ir.Node) -> Replacement | None:
    """Computes a node of constants, unless that would store a weight twice or write out a broadcast."""
    inputs = [value for value in node.inputs if value is not None]
    if not all(map(facts.is_constant, inputs)) or op(node) == "Identity":
        return None
    need(all(facts.dtype(value) in _EXACT_IN_NUMPY for value in (*inputs, *node.outputs)), "an unusual type")
    dtype = facts.dtype(node.outputs[0])
    if op(node) == "Range":
        need(all(facts.array(value).size == 1 for value in inputs), "the node would fail")
        start, limit, step = (facts.array(value).item() for value in inputs)
        need(step != 0 and (limit - start) / step * dtype.itemsize <= SMALL, "the range is long")
        return _computed(g, node, dtype)
    size = sum(map(_bytes, node.outputs))
    freed = sum(_bytes(value) for value in set(inputs) if is_private(value))
    need(size <= min(freed + SMALL, MAX_FOLDED), "the result would be larger than what it frees")
    # An index out of range must fail now, not when the model is written.
    if size <= LAZY or op(node) in ("GatherElements", "ScatterND", "Div") or not _indices_in_range(node):
        return _computed(g, node, dtype)
    return [_deferred(g, node, index, dtype) for index in range(len(node.outputs))]


def _bytes(value: ir.Value) -> int:
    return math.prod(map(facts.static, facts.shape(value))) * int(facts.dtype(value).itemsize)


def _indices_in_range(node: ir.Node) -> bool:
    if op(node) != "Gather":
        return True
    size, indices = facts.static(facts.shape(operands(node)[0])[facts.axis_of(node, 0)]), facts.array(node.inputs[1])
    return bool(np.all((-size <= indices) & (indices < size)))


def _name(node: ir.Node) -> str | None:
    """That of the largest input, so that a weight can still be told by its name."""
    largest = max((value for value in node.inputs if value is not None), key=_bytes)
    return largest.name if _bytes(largest) > SMALL and op(node) in MOVEMENT else node.outputs[0].name


def _computed(g: Builder, node: ir.Node, dtype: ir.DataType) -> list[ir.Value]:
    try:
        results = evaluate(node, [None if v is None else facts.array(v) for v in node.inputs], dtype.numpy())
    except (ValueError, IndexError, TypeError) as error:
        raise Refusal("the node would fail") from error
    return [g.constant(result, name=_name(node)) for result in results]


def _deferred(g: Builder, node: ir.Node, index: int, dtype: ir.DataType) -> ir.Value:
    tensors = [fact(value).tensor for value in node.inputs]

    def compute() -> np.ndarray:
        arrays = [None if tensor is None else tensor.numpy() for tensor in tensors]
        result = evaluate(node, arrays, dtype.numpy())[index].copy()
        for tensor in tensors:
            if tensor is not None:
                release(tensor)
        return result

    dims = [facts.static(dim) for dim in facts.shape(node.outputs[index])]
    return g.lazy(compute, dtype, dims, _name(node) or "weight")


@rules.on(*FOLDABLE, "Shape", "Size")
def shape_arithmetic(g: Builder, node: ir.Node) -> Replacement | None:
    """Computes each size from the model's inputs in one fixed way, so that it is computed once."""
    result = node.outputs[0]
    entries = facts.known_contents(result)
    if entries is None or len(node.outputs) > 1 or op(node) == "Identity":
        return None
    dtype, dims = facts.dtype(result), facts.shape(result)
    if is_static(entries):
        return g.constant(np.reshape(np.array(entries, np.int64), [facts.static(dim) for dim in dims]), dtype)
    if dtype != ir.DataType.INT64 or len(dims) > 1 or not _leaves_shape_arithmetic(result):
        return None
    return g.shape_tensor(entries) if dims else g.size_scalar(entries[0])


def _leaves_shape_arithmetic(value: ir.Value) -> bool:
    """Only the end of a calculation is rebuilt; the steps before it then have no reader."""
    return value.is_graph_output() or any(
        fact(reader.outputs[0]).dtype != ir.DataType.INT64
        or facts.known_contents(reader.outputs[0]) is None
        or len(reader.outputs) > 1
        for reader, _ in value.uses()
    )


@rules.on("If")
def take_branch(g: Builder, node: ir.Node) -> Replacement | None:
    """An If on a constant is the branch that it takes."""
    condition = facts.known_scalar(node.inputs[0])
    if condition is None or not any(map(is_used, node.outputs)):
        return None
    return attribute(node, "then_branch" if condition else "else_branch")
