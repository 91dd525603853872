"""Every product as a MatMul on unflattened tokens, which is how the fusions read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import Dim, product
from ..graph.nodes import attribute, both_orders, need, only_first_output_used, op, operands, optional, producer
from ..graph.nodes import private_producer as private
from ..graph.ops import ELEMENTWISE, NORMS
from ..graph.rule import Replacement, RuleSet
from .operands import data_inputs, on_data

rules = RuleSet()

_HIDDEN = "0123456789"  # labels for the axes of an ellipsis


@dataclass(frozen=True)
class Projection:
    """`x @ weight + bias`, with a fixed matrix and a fixed vector."""

    x: ir.Value
    weight: ir.Value
    bias: ir.Value | None


def without_bias(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """The tensor and the fixed vector that `value` adds to each of its rows; or `value` and None."""
    for x, bias in both_orders(add) if (add := producer(value, "Add")) is not None else ():
        dims = facts.fact(x).shape
        if dims and facts.is_fixed(bias) and facts.fact(bias).shape == dims[-1:]:
            return x, bias
    return value, None


def read_projection(value: ir.Value) -> Projection | None:
    unbiased, bias = without_bias(value)
    node = producer(unbiased, "MatMul") if bias is None else private(unbiased, "MatMul")
    if node is None:
        return None
    x, weight = operands(node)
    # The runtime computes with integers where it finds a dequantized weight in place.
    is_matrix = facts.is_fixed(weight) and facts.rank(weight) == 2 and not producer(weight, "DequantizeLinear")
    return Projection(x, weight, bias) if is_matrix else None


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


def _tokens(value: ir.Value) -> ir.Value | None:
    """The (batch, length, width) tensor that a matrix of rows was flattened from."""
    node = producer(value, "Reshape", "Flatten", "Squeeze")
    if node is None or facts.rank(value) != 2:
        return None
    dims = facts.shape(operands(node)[0])
    return operands(node)[0] if len(dims) == 3 and dims[1] != 1 and dims[2] == facts.shape(value)[1] else None


def _is_per_column(value: ir.Value | None) -> bool:
    return value is None or (facts.is_fixed(value) and facts.rank(value) <= 1)


@rules.on("Gemm", "MatMul", *NORMS, *ELEMENTWISE)
def flatten_late(g: Builder, node: ir.Node) -> Replacement | None:
    """Row-wise work needs no flattened tokens, so the reshape moves on until it meets its inverse."""
    data = data_inputs(node)
    sources = [_tokens(value) for value in data]
    rows = {facts.shape(source)[:2] for source in sources if source is not None}
    if len(rows) != 1 or op(node) == "Identity" or not facts.is_float(node.outputs[0]):
        return None
    if not all(source is not None or _is_per_column(value) for source, value in zip(sources, data)):
        return None
    unflattened = [source or value for source, value in zip(sources, data)]
    if op(node) in ("Gemm", "MatMul"):
        result = _project(g, node, unflattened[0])
    elif op(node) in NORMS:
        need(facts.axis_of(node, -1) == 1 and only_first_output_used(node), "the norm is not row-wise")
        need(all(map(_is_per_column, node.inputs[1:])), "the norm is not row-wise")
        result = g.copy(node, *unflattened, *node.inputs[1:], axis=-1)
    else:
        result = on_data(g, node, unflattened)
    return g.reshape(result, facts.shape(node.outputs[0]))


def _project(g: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    weight, bias = operands(node)[1], optional(node, 2)
    need(facts.is_fixed(weight) and facts.rank(weight) == 2 and _is_per_column(bias), "it is no projection")
    need(not attribute(node, "transA", 0), "it is no projection")
    need(attribute(node, "alpha", 1) == 1 and attribute(node, "beta", 1) == 1, "it is scaled")
    if attribute(node, "transB", 0):
        need(facts.is_constant(weight), "the weight is dequantized as it is")
        weight = g.Transpose(weight, perm=[1, 0])
    result = g.MatMul(x, weight)
    return result if bias is None else g.Add(result, bias)
