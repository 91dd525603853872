"""Mamba2's one-token form repeats each head's constants over its whole state, and then takes their exponential."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import both_orders, op
from ...graph.ops import ELEMENTWISE, RESHAPES
from ...graph.rule import Replacement, RuleSet
from .region import is_decay

rules = RuleSet()

_DISTANCE = 6  # nodes from a bias, through Softplus, to the Exp


def without_repeats(data: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to this one."""
    for axis in range(data.ndim):
        first = data[(slice(None),) * axis + (slice(1),)]
        data = first if np.all(data == first) else data
    return data


def _feeds_decay(value: ir.Value, distance: int = _DISTANCE) -> bool:
    near = [reader for reader in value.consumers() if op(reader) in ELEMENTWISE or op(reader) in RESHAPES]
    return distance > 0 and any(is_decay(node) or _feeds_decay(node.outputs[0], distance - 1) for node in near)


@rules.on("Add", "Mul")
def decay_by_head(g: Builder, node: ir.Node) -> Replacement | None:
    """A decay is computed once for each head, and then repeated."""
    result = node.outputs[0]
    for x, constant in both_orders(node):
        widens = facts.is_constant(constant) and not facts.is_fixed(x) and facts.fact(x).shape != facts.shape(result)
        if widens and _feeds_decay(result):
            small = without_repeats(facts.array(constant))
            if small.shape != facts.shape(constant):
                return g.expand(g.copy(node, x, g.constant(small)), facts.shape(result))
    return None
