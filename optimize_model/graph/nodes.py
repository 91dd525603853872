"""Small questions about nodes and values. Operators outside the standard domain are spelt `ms.Name` or `core.Name`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import onnx_ir as ir

from .tags import Tag

MICROSOFT = "com.microsoft"
CORE = "optimize_model.core"  # our neutral descriptions, which every target lowers
DOMAINS = {"": "", "ms": MICROSOFT, "core": CORE}
_PREFIXES = {domain: prefix for prefix, domain in DOMAINS.items()}


class Refusal(Exception):
    """A rewrite does not apply. The message is a sentence for the report."""


# Why the last rule that nearly applied to the node did not.
REFUSAL = Tag[str]("refusal")


def need(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def op(node: ir.Node) -> str:
    domain = node.domain
    return f"{_PREFIXES.get(domain, '?' + domain)}.{node.op_type}" if domain else node.op_type


def describe(item: ir.Node | ir.Value) -> str:
    node = item if isinstance(item, ir.Node) else item.producer()
    return f"{node.op_type} '{node.name or node.outputs[0].name}'" if node else f"'{item.name}'"


def producer(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that makes the value, if it is one of the given operators."""
    node = value.producer() if value is not None else None
    return node if node is not None and op(node) in ops else None


def maker_of(value: ir.Value) -> ir.Node:
    """The node that makes a value which is known to be no input or constant."""
    node = value.producer()
    assert node is not None
    return node


def operands(node: ir.Node) -> Sequence[ir.Value]:
    """The inputs, for operators whose inputs are all required."""
    return cast("Sequence[ir.Value]", node.inputs)


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def both_orders(node: ir.Node) -> tuple[tuple[ir.Value, ir.Value], ...]:
    a, b = operands(node)
    return (a, b), (b, a)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    """All attributes, in a form that the builder takes back."""
    return dict(node.attributes)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def only_first_output_used(node: ir.Node) -> bool:
    return not any(is_used(value) for value in node.outputs[1:])


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value, if it is no graph output."""
    uses = iter(value.uses())
    first = next(uses, None)
    if first is None or value.is_graph_output() or any(use.node is not first.node for use in uses):
        return None
    return first.node


def is_private(value: ir.Value) -> bool:
    """Whether the value dies with its one consumer. One that a loop body reads is computed once, so it is not."""
    consumer, maker = sole_consumer(value), value.producer()
    return consumer is not None and (maker is None or maker.graph is consumer.graph)


def private_producer(value: ir.Value | None, *ops: str) -> ir.Node | None:
    node = producer(value, *ops)
    return node if node is not None and value is not None and is_private(value) else None


def replace_output(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    """A graph may list one value as several outputs."""
    for index in [index for index, value in enumerate(graph.outputs) if value is old]:
        graph.outputs[index] = new
