"""Every product as a MatMul on (batch, length, width) tokens, which is how the fusions read it."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ...analysis.operands import data_inputs, on_data, times
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim, product
from ...graph.nodes import (
    attribute,
    both_orders,
    need,
    only_first_output_used,
    op,
    operands,
    optional,
    private_producer,
    producer,
)
from ...graph.ops import ELEMENTWISE, NORMS
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()

_HIDDEN = "0123456789"  # labels for the axes of an ellipsis
_SWAP = [1, 0, 2]


def _labels(term: str, rank: int) -> str:
    hidden = rank - len(term.replace("...", ""))
    need(0 <= hidden <= len(_HIDDEN) and (hidden == 0 or "..." in term), "the equation does not fit the ranks")
    return term.replace("...", _HIDDEN[:hidden][::-1])


def _grouped(g: Builder, value: ir.Value, labels: str, groups: Sequence[Sequence[str]]) -> ir.Value:
    size = dict(zip(labels, facts.shape(value)))
    moved = g.transpose(value, [labels.index(label) for group in groups for label in group])
    return g.reshape(moved, [product(size[label] for label in group) for group in groups])


@rules.on("Einsum")
def einsum_is_matmul(g: Builder, node: ir.Node) -> Replacement | None:
    """An Einsum that contracts two tensors is a MatMul between transposes."""
    terms, arrow, target = attribute(node, "equation").replace(" ", "").partition("->")
    if len(node.inputs) != 2 or not arrow or not facts.is_float(node.outputs[0]):
        return None
    pairs = [(value, _labels(term, facts.rank(value))) for value, term in zip(operands(node), terms.split(","))]
    (a, left), (b, right) = pairs[:: -1 if facts.is_fixed(pairs[0][0]) else 1]
    target = _labels(target, facts.rank(node.outputs[0]))
    need(all(len(set(labels)) == len(labels) for labels in (left, right, target)), "it takes a diagonal")
    need(set(left) ^ set(right) <= set(target), "it sums an axis of one operand")
    size: dict[str, Dim] = dict(zip(left, facts.shape(a)))
    summed = [label for label in left if label not in target]
    need(summed, "it sums nothing")
    need(all(size[label] == facts.shape(b)[right.index(label)] for label in summed), "a summed axis may broadcast")
    batch = [label for label in target if label in left and label in right]
    rows, columns = ([label for label in target if label not in other] for other in (right, left))
    leading = [*batch, rows] if batch or not rows else rows  # a matrix takes any number of leading axes
    result = g.MatMul(_grouped(g, a, left, [*leading, summed]), _grouped(g, b, right, [*batch, summed, columns]))
    size, made = dict(zip(target, facts.shape(node.outputs[0]))), batch + rows + columns
    return g.transpose(g.reshape(result, [size[label] for label in made]), [made.index(label) for label in target])


@rules.on("ms.FusedMatMul")
def expand_fused_matmul(g: Builder, node: ir.Node) -> Replacement | None:
    """Another optimizer's FusedMatMul is transposes, a scale and a MatMul, which the runtime joins again on loading."""
    factors = []
    for value, side in zip(operands(node), "AB"):
        need(facts.rank(value) >= 2, "it multiplies by a vector")
        *rest, last = range(facts.rank(value))
        *batch, rows = [*rest[1:], 0] if attribute(node, f"transBatch{side}", 0) else rest
        matrix = [last, rows] if attribute(node, f"trans{side}", 0) else [rows, last]
        factors.append(g.transpose(value, batch + matrix))
    alpha = attribute(node, "alpha", 1.0)
    # Scaling first keeps a half-precision product in range.
    return g.MatMul(factors[0] if alpha == 1 else times(g, factors[0], alpha), factors[1])


@rules.on("Sum")
def sum_is_add(g: Builder, node: ir.Node) -> Replacement | None:
    """A Sum of two tensors is an Add."""
    return g.Add(*node.inputs) if len(node.inputs) == 2 else None


@rules.on("Add", "Gemm")
def bias_is_vector(g: Builder, node: ir.Node) -> Replacement | None:
    """A bias of one row needs no leading axes."""
    inputs = list(node.inputs)
    for slot in (0, 1) if op(node) == "Add" else (2,):
        row, x = optional(node, slot), operands(node)[slot == 0]
        if row is not None and facts.is_constant(row) and facts.is_float(row) and not facts.is_fixed(x):
            *leading, width = facts.shape(row) or (1,)
            if leading and product(leading) == 1 and len(leading) < facts.rank(x):
                inputs[slot] = g.reshape(row, (width,))
                return g.copy(node, *inputs)
    return None


@rules.on("Add")
def add_bias_before_reshape(g: Builder, node: ir.Node) -> Replacement | None:
    """A bias for each head belongs to its projection, before the heads are separated."""
    for value, bias in both_orders(node):
        reshape = private_producer(value, "Reshape")
        if reshape is not None and private_producer(flat := operands(reshape)[0], "MatMul") and facts.is_constant(bias):
            dims, count = facts.shape(value), facts.rank(flat) - 1
            if dims[:count] == facts.shape(flat)[:-1] and facts.shape(bias) == dims[count:] and len(dims) > count + 1:
                return g.reshape(g.Add(flat, g.reshape(bias, facts.shape(flat)[-1:])), dims)
    return None


def _rearranged_rows(value: ir.Value) -> ir.Value | None:
    """The (batch, length, width) tensor that the value only flattens to rows, or turns to (length, batch, width)."""
    node = producer(value, "Reshape", "Flatten", "Squeeze", "Transpose")
    if node is None or len(dims := facts.fact(node.inputs[0]).shape or ()) != 3:
        return None
    if op(node) == "Transpose":
        return operands(node)[0] if facts.permutation(node) == _SWAP else None
    return operands(node)[0] if dims[1] != 1 and facts.shape(value) == (dims[0] * dims[1], dims[2]) else None


def _is_per_column(value: ir.Value | None) -> bool:
    return value is None or (facts.is_fixed(value) and facts.rank(value) <= 1)


@rules.on("Gemm", "MatMul", *NORMS, *ELEMENTWISE)
def arrange_rows_late(g: Builder, node: ir.Node) -> Replacement | None:
    """Row-wise work takes its rows in any layout, so a change of layout moves on until it meets its inverse."""
    data, result = data_inputs(node), node.outputs[0]
    sources = [_rearranged_rows(value) for value in data]
    layouts = {(facts.shape(source)[:2], facts.rank(value)) for source, value in zip(sources, data) if source}
    if len(layouts) != 1 or op(node) == "Identity" or not facts.is_float(result):
        return None
    if not all(source is not None or _is_per_column(value) for source, value in zip(sources, data)):
        return None
    tokens = [source or value for source, value in zip(sources, data)]
    if op(node) in ("Gemm", "MatMul"):
        computed = _project(g, node, tokens[0])
    elif op(node) in NORMS:
        row_wise = facts.axis_of(node, -1) == facts.rank(result) - 1 and all(map(_is_per_column, node.inputs[1:]))
        need(row_wise and only_first_output_used(node), "the norm is not row-wise")
        computed = g.copy(node, *tokens, *node.inputs[1:], axis=-1)
    else:
        computed = on_data(g, node, tokens)
    return g.transpose(computed, _SWAP) if facts.rank(result) == 3 else g.reshape(computed, facts.shape(result))


def _project(g: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    weight, bias = operands(node)[1], optional(node, 2)
    need(facts.is_fixed(weight) and facts.rank(weight) == 2 and _is_per_column(bias), "it is no projection")
    need(not attribute(node, "transA", 0), "it is no projection")
    need(attribute(node, "alpha", 1) == 1 and (bias is None or attribute(node, "beta", 1) == 1), "it is scaled")
    if attribute(node, "transB", 0):
        need(facts.is_constant(weight), "the weight is dequantized as it is")
        weight = g.Transpose(weight, perm=[1, 0])
    return g.add_bias(g.MatMul(x, weight), bias)
