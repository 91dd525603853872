"""Reshape, Transpose and their kin: any chain of them is one view."""

from __future__ import annotations

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import is_private, op, operands, producer
from ..graph.ops import LAYOUT, RESHAPES
from ..graph.rule import Replacement, RuleSet
from ..graph.view import plan, read_view

rules = RuleSet()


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
