"""The chains of nodes that lead from a product of queries and keys, through a Softmax, to a product with values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import Refusal, both_orders, describe, maker_of, need, op, operands, producer
from ...graph.ops import LAYOUT
from .sinks import Sink, read_sink

MAX_LINKS = 32  # nodes between the two products
_MAX_VISITS = 200


class Link(NamedTuple):
    """A node on the way, by the operand that carries the scores and by its result."""

    operand: ir.Value
    result: ir.Value
    sink: Sink | None = None  # the link is then a softmax with one more column, which is cut off after it

    @property
    def node(self) -> ir.Node:
        return self.sink.softmax if self.sink else maker_of(self.result)

    @property
    def other(self) -> ir.Value:
        """The second operand of an arithmetic node."""
        return next(other for scores, other in both_orders(self.node) if scores is self.operand)


def back_to_softmax(g: Builder, value: ir.Value, depth: int = MAX_LINKS) -> list[Link] | None:
    links: list[Link] = []
    while len(links) < depth and (node := producer(value, "Softmax", "Cast", "Where", "Mul", "Div", *LAYOUT)):
        operand = operands(node)[0]
        if op(node) == "Mul":
            return _through_factor(g, node, links, depth)
        if op(node) == "Where":
            operand = operands(node)[2 if facts.known_scalar(node.inputs[1]) == 0 else 1]
        links.insert(0, Link(operand, value))
        if op(node) == "Softmax":
            return links
        value = operand
    sink = read_sink(g, value)
    return None if sink is None else [Link(sink.scores, value, sink), *links]


def _through_factor(g: Builder, mul: ir.Node, after: list[Link], depth: int) -> list[Link] | None:
    """Either operand may hold the probabilities. The depth halves, so that a tree of products is not searched whole."""
    for operand in operands(mul):
        if (before := back_to_softmax(g, operand, (depth - len(after)) // 2)) is not None:
            return [*before, Link(operand, mul.outputs[0]), *after]
    return None


def _carriers(node: ir.Node) -> list[ir.Value]:
    """The operands that the scores may come through."""
    name = op(node)
    if name in LAYOUT or name in ("Cast", "Tanh", "Sub", "Div", "Clip", "Expand"):
        found = operands(node)[:1]
    elif name in ("Add", "Mul", "Max", "Where"):
        found = operands(node)[-2:]
    else:
        raise Refusal(f"its scores come from {describe(node)}")
    return [value for value in found if facts.is_float(value) and not facts.is_fixed(value)]


def ways_to_products(value: ir.Value) -> Iterator[list[Link]]:
    """Each chain from a product of two tensors to `value`, shortest first."""
    pending, reasons = [[Link(value, value)]], []
    for links in pending:
        node = links[0].operand.producer()
        if node is None or len(links) > MAX_LINKS or len(pending) > _MAX_VISITS:
            continue
        if op(node) == "MatMul":
            yield links
            continue
        try:
            pending += [[Link(operand, links[0].operand), *links] for operand in _carriers(node)]
        except Refusal as refusal:
            reasons.append(refusal)
    raise reasons[0] if reasons else Refusal("its scores are not a MatMul of queries and keys")


def _twins(weights: ir.Value, product: ir.Node) -> list[ir.Node]:
    """Products that weigh other values of the same shape, and so fuse too. Equal softmaxes have become one by now."""
    slot = product.inputs.index(weights)
    dims = facts.fact(product.inputs[1 - slot]).shape
    readers = [reader for reader, index in weights.uses() if op(reader) == "MatMul" and index == slot]
    return [reader for reader in readers if facts.fact(reader.inputs[1 - slot]).shape == dims]


def need_private(links: list[Link], product: ir.Node) -> None:
    """The fused operators do not give out their probabilities, so these would have to be computed twice."""
    ours = {product, *(link.node for link in links), *_twins(links[-1].result, product)}
    for link in links:
        need(not link.result.is_graph_output(), "its probabilities are an output of the model")
        for reader in link.result.consumers():
            guards = op(reader) == "IsNaN" and set(reader.outputs[0].consumers()) <= ours
            need(reader in ours or guards, f"its probabilities are also read by {describe(reader)}")
