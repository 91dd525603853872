"""Reads a product with a weight, and its bias, for the fusions and kernels that take them in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import both_orders, is_private, operands, private_producer, producer


@dataclass(frozen=True)
class Projection:
    """`x @ weight + bias`, with a fixed matrix and a fixed vector."""

    x: ir.Value
    weight: ir.Value
    bias: ir.Value | None


def read_bias(addition: ir.Node | None) -> tuple[ir.Value, ir.Value] | None:
    """The data and the bias of an Add that adds one weight to each column. The bias may have leading axes of 1."""
    for x, bias in both_orders(addition) if addition else ():
        dims, given = facts.fact(x).shape, facts.fact(bias).shape
        is_weight = facts.is_fixed(bias) or (bias.is_graph_input() and not facts.is_fixed(x))
        if is_weight and dims and given and len(given) <= len(dims) and given == (1,) * (len(given) - 1) + dims[-1:]:
            return x, bias
    return None


def split_bias(g: Builder, addition: ir.Node | None) -> tuple[ir.Value, ir.Value] | None:
    """The same with a 1-D bias, as fused operators take it."""
    found = read_bias(addition)
    return found and (found[0], g.reshape(found[1], facts.shape(found[1])[-1:]))


def without_bias(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """The tensor and the fixed vector that `value` adds to each of its rows; or `value` and None."""
    found = read_bias(producer(value, "Add"))
    return found if found and facts.is_fixed(found[1]) and facts.rank(found[1]) == 1 else (value, None)


def read_projection(value: ir.Value) -> Projection | None:
    unbiased, bias = without_bias(value)
    node = producer(unbiased, "MatMul") if bias is None else private_producer(unbiased, "MatMul")
    if node is None:
        return None
    x, weight = operands(node)
    # The runtime computes with integers where it finds a dequantized weight in place.
    is_matrix = facts.is_fixed(weight) and facts.rank(weight) == 2 and not producer(weight, "DequantizeLinear")
    return Projection(x, weight, bias) if is_matrix else None


def joined_projection(g: Builder, parts: Sequence[ir.Value]) -> Projection | None:
    """One projection whose columns are the parts side by side, if nothing else needs them."""
    if len(set(parts)) < len(parts) or not all(map(is_private, parts)):
        return None
    if (split := producer(parts[0], "Split")) is not None:
        whole = operands(split)[0]
        in_order = list(split.outputs) == list(parts) and facts.axis_of(split, 0) == facts.rank(whole) - 1
        return read_projection(whole) if in_order and is_private(whole) else None
    found = [projection for part in parts if (projection := read_projection(part))]
    if len({projection.weight for projection in found}) < len(parts) or len({projection.x for projection in found}) > 1:
        return None
    weight = g.Concat(*(projection.weight for projection in found), axis=1)
    return Projection(found[0].x, weight, joined_biases(g, parts, [projection.bias for projection in found]))


def joined_biases(g: Builder, parts: Sequence[ir.Value], biases: Sequence[ir.Value | None]) -> ir.Value | None:
    if all(bias is None for bias in biases):
        return None
    zeros = [g.constant([0] * facts.width(part), facts.dtype(part)) for part in parts]
    return g.Concat(*(bias or zero for bias, zero in zip(biases, zeros)), axis=0)
