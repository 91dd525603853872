"""Matrix products, and the layout and scales around them."""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.operands import need_free_rounding, need_full_precision, scaled, times
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import product
from ...graph.nodes import (
    attribute,
    both_orders,
    is_private,
    need,
    op,
    operands,
    optional,
    private_producer,
    producer,
    sole_consumer,
)
from ...graph.ops import RESHAPES
from ...graph.rule import Replacement, RuleSet

final = RuleSet()

_GEMM_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_FLAGS = ("transA", "transB")


def _need_gemm(node: ir.Node) -> None:
    factors = operands(node)[:2]
    need(facts.dtype(factors[0]) in _GEMM_TYPES, "Gemm has no kernel for the type")
    need(all(facts.rank(value) == 2 for value in factors), "Gemm takes only matrices")
    need(not any(producer(value, "DequantizeLinear") for value in factors), "runtimes look for a quantized MatMul")


def _as_gemm(g: Builder, node: ir.Node, *inputs: ir.Value | None, **changes: object) -> ir.Value:
    return g.copy(node, *inputs, **changes) if op(node) == "Gemm" else g.Gemm(*inputs, **changes)


@final.on("Add")
def add_in_gemm(g: Builder, node: ir.Node) -> Replacement | None:
    """Gemm multiplies two matrices and adds a third."""
    for value, bias in both_orders(node):
        maker = private_producer(value, "MatMul", "Gemm")
        if maker is not None and optional(maker, 2) is None and facts.shape(value) == facts.shape(node.outputs[0]):
            _need_gemm(maker)
            return _as_gemm(g, maker, *maker.inputs[:2], bias, beta=None)
    return None


def _swapped(value: ir.Value) -> ir.Value | None:
    """What the value is a Transpose of, if that exchanges the last two axes and no others."""
    node = producer(value, "Transpose")
    return operands(node)[0] if node and facts.permutation(node) == _swap(facts.rank(value)) else None


def _swap(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


@final.on("MatMul", "Gemm")
def transpose_in_gemm(g: Builder, node: ir.Node) -> Replacement | None:
    """Gemm reads a matrix transposed by itself."""
    for index, flag in enumerate(_FLAGS):
        if (source := _swapped(operands(node)[index])) is not None:
            _need_gemm(node)
            inputs = [source if position == index else value for position, value in enumerate(node.inputs)]
            return _as_gemm(g, node, *inputs, **{flag: 1 - attribute(node, flag, 0)})
    return None


def _rebatched(value: ir.Value) -> ir.Value | None:
    """What the value is a private reshape of, if that changes only the batch axes."""
    node = private_producer(value, *RESHAPES)
    source = None if node is None else operands(node)[0]
    matrices = source is not None and min(facts.rank(source), facts.rank(value)) >= 2
    return source if source and matrices and facts.shape(source)[-2:] == facts.shape(value)[-2:] else None


@final.on("MatMul")
def transpose_next_to_product(g: Builder, node: ir.Node) -> Replacement | None:
    """Runtimes skip a Transpose of the matrix axes only if it comes right before the MatMul."""
    for index, value in enumerate(operands(node)):
        turned = _rebatched(value)
        if turned is not None and is_private(turned) and (source := _swapped(turned)) is not None:
            dims = (*facts.shape(value)[:-2], *facts.shape(source)[-2:])
            moved = g.transpose(g.reshape(source, dims), _swap(len(dims)))
            return g.MatMul(*(moved if position == index else old for position, old in enumerate(node.inputs)))
    return None


@final.on("MatMul")
def keep_batch_axes(g: Builder, node: ir.Node) -> Replacement | None:
    """MatMul takes any batch axes, so it works in the layout that needs the fewest reshapes."""
    factors, result = operands(node), node.outputs[0]
    sources = [_rebatched(value) for value in factors]
    if not any(sources) or facts.shape(factors[0])[:-2] != facts.shape(factors[1])[:-2]:
        return None
    batches = [facts.shape(source)[:-2] for source in sources if source is not None]
    end = result
    while (reader := sole_consumer(end)) is not None and op(reader) in RESHAPES:
        end = reader.outputs[0]
    if facts.shape(end) != facts.shape(result) and facts.shape(end)[-2:] == facts.shape(result)[-2:]:
        batches.append(facts.shape(end)[:-2])
    batch = next((batch for batch in batches if batches.count(batch) > 1), None)
    if batch is None or product(batch) != product(facts.shape(result)[:-2]):
        return None
    moved = [g.reshape(source or value, batch + facts.shape(value)[-2:]) for source, value in zip(sources, factors)]
    return g.reshape(g.MatMul(*moved), facts.shape(result))


@final.on("MatMul")
def scale_product_once(g: Builder, node: ir.Node) -> Replacement | None:
    """The scales of both factors of a matrix product are one scale."""
    left, right = (scaled(value) if is_private(value) else None for value in operands(node))
    if left is None or right is None:
        return None
    need_full_precision(node.outputs[0])
    need_free_rounding(node.outputs[0])
    return g.MatMul(times(g, left[0], left[1] * right[1]), right[0])


def is_outer_product(node: ir.Node) -> bool:
    return min(map(facts.rank, operands(node))) >= 2 and facts.shape(operands(node)[0])[-1] == 1


@final.on("Transpose")
def swap_outer_product(g: Builder, node: ir.Node) -> Replacement | None:
    """The transpose of a column times a row is the row, as a column, times the column."""
    maker = private_producer(_swapped(node.outputs[0]), "MatMul")
    if maker is None or not is_outer_product(maker):
        return None
    column, row = operands(maker)
    return g.MatMul(*(_turned(g, vector) for vector in (row, column)))


def _turned(g: Builder, vector: ir.Value) -> ir.Value:
    dims = facts.shape(vector)
    return g.reshape(vector, [dims[axis] for axis in _swap(len(dims))])
