"""Reshape, Transpose and their kin: any chain of them is one view."""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.operands import data_inputs, is_single, on_data
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Shape
from ...graph.nodes import is_private, op, operands, private_producer, producer
from ...graph.ops import ELEMENTWISE, LAYOUT, RESHAPES
from ...graph.rule import Replacement, RuleSet
from ...graph.view import plan, read_view

rules = RuleSet()
final = RuleSet()


@rules.on(*LAYOUT)
def compose_layout(g: Builder, node: ir.Node) -> Replacement | None:
    """A chain of reshapes and transposes needs at most one transpose, with a reshape on either side."""
    view, chain = read_view(node.outputs[0], g.sizes)
    if not chain:
        return None
    best, dying = plan(view), [node]
    for earlier in reversed(chain[:-1]):
        if not is_private(earlier.outputs[0]):
            break
        dying.append(earlier)
    return best.build(g) if best.cost < _cost(chain) and best.cost <= _cost(dying) else None


def _cost(nodes: list[ir.Node]) -> tuple[int, int]:
    return sum(op(node) == "Transpose" for node in nodes), len(nodes)


@rules.on(*RESHAPES)
def spell_reshape(g: Builder, node: ir.Node) -> Replacement | None:
    """A reshape is written from its result's shape: with a constant target where one will do."""
    x = operands(node)[0]
    while (earlier := producer(x, *RESHAPES)) is not None:
        x = operands(earlier)[0]
    dims = facts.shape(node.outputs[0])
    if x is operands(node)[0] and op(node) == "Flatten" and facts.fact(x).shape != dims:
        return None  # it has no target to compute
    return g.reshape(x, dims)


def _same_move(one: ir.Node, other: ir.Node) -> bool:
    """Whether two layout nodes take the same shape to the same shape in the same way."""
    ends = [(facts.fact(node.inputs[0]).shape, facts.fact(node.outputs[0]).shape) for node in (one, other)]
    perms = [facts.permutation(node) if op(node) == "Transpose" else None for node in (one, other)]
    return op(other) in LAYOUT and None not in ends[0] and ends[0] == ends[1] and perms[0] == perms[1]


def _moved_elsewhere(value: ir.Value, move: ir.Node) -> bool:
    return any(
        other is not move and other.inputs[0] is value and _same_move(move, other) for other in value.consumers()
    )


def _on_layout(g: Builder, node: ir.Node, data: dict[ir.Value, ir.Value]) -> ir.Value:
    """An element-wise node on other data. Its remaining operands have one element and must not raise the rank."""
    rank = facts.rank(next(iter(data.values())))
    singles = {v: g.reshape(v, ()) for v in data_inputs(node) if v not in data and facts.rank(v) > rank}
    return on_data(g, node, [data.get(value) or singles.get(value) or value for value in data_inputs(node)])


def _laid_out(node: ir.Node) -> list[ir.Value]:
    """The operands whose layout matters to an element-wise node."""
    data = list(dict.fromkeys(data_inputs(node)))
    return [value for value in data if not is_single(value)] or [v for v in data if producer(v, *LAYOUT)]


@final.on(*ELEMENTWISE)
def layout_late(g: Builder, node: ir.Node) -> Replacement | None:
    """Element-wise work comes before a reshape or transpose, so that operands share one and chains of them meet."""
    result = node.outputs[0]
    if op(node) == "Identity" or facts.known_contents(result) or facts.is_fixed(result):
        return None
    data = _laid_out(node)
    moves = [move for value in data if (move := private_producer(value, *LAYOUT))]
    if not moves or len(moves) < len(data) or not all(_same_move(moves[0], move) for move in moves):
        return None
    first = moves[0]
    if facts.shape(result) != facts.shape(data[0]) or any(_moved_elsewhere(operands(m)[0], m) for m in moves):
        return None
    if op(first) == "Transpose" and facts.dtype(result).itemsize > facts.dtype(data[0]).itemsize:
        return None  # there would be more bytes to move
    early = _on_layout(g, node, {move.outputs[0]: operands(move)[0] for move in moves})
    return g.copy(first, early, *first.inputs[1:])


@final.on(*LAYOUT)
def layout_early(g: Builder, node: ir.Node) -> Replacement | None:
    """A reshape of an element-wise result moves to the operands, where it cancels or exists already."""
    result = node.outputs[0]
    step = private_producer(node.inputs[0], *ELEMENTWISE)
    if step is None or facts.known_contents(result):
        return None
    data = _laid_out(step)
    if not data or any(facts.shape(value) != facts.shape(step.outputs[0]) for value in data):
        return None
    undone = [value for value in data if op(node) in RESHAPES and _is_reshape_of(value, facts.shape(result))]
    # Flattening is kept late even where it could be shared: the fusions read unflattened tokens.
    shared = [v for v in data if _moved_elsewhere(v, node) and facts.rank(result) >= facts.rank(v)]
    added = [value for value in data if value not in undone + shared]
    if len(added) > len(undone):
        return None
    return _on_layout(g, step, {value: g.copy(node, value, *node.inputs[1:]) for value in data})


def _is_reshape_of(value: ir.Value, dims: Shape) -> bool:
    node = private_producer(value, *RESHAPES)
    return node is not None and facts.fact(node.inputs[0]).shape == dims
