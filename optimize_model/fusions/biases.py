"""Biases that ONNX Runtime's operators add on their way through the data."""

from __future__ import annotations

import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import without_units
from ..graph.nodes import attribute, both_orders, op, optional, private_producer
from ..graph.rule import Replacement, RuleSet
from ..targets.kernels import need_kernel

rules = RuleSet()


def split_bias(g: Builder, addition: ir.Node | None) -> tuple[ir.Value, ir.Value] | None:
    """The data and the 1-D bias of an Add that adds one weight to each column."""
    for x, bias in both_orders(addition) if addition else ():
        dims, given = facts.fact(x).shape, facts.fact(bias).shape
        is_weight = facts.is_fixed(bias) or bias.is_graph_input()
        if is_weight and dims and given and len(given) <= len(dims) and given[-1:] == dims[-1:] == without_units(given):
            return x, g.reshape(bias, given[-1:])
    return None


@rules.on("Gelu", "ms.Gelu", "ms.FastGelu", name="bias-gelu")
def fuse_bias_gelu(g: Builder, node: ir.Node) -> Replacement | None:
    """A GELU adds the bias before it by itself."""
    if optional(node, 1) is not None or (parts := split_bias(g, private_producer(node.inputs[0], "Add"))) is None:
        return None
    name = "ms.FastGelu" if op(node) == "ms.FastGelu" or attribute(node, "approximate") == "tanh" else "ms.BiasGelu"
    need_kernel(g.program, name, facts.dtype(parts[0]))
    return g.op(name, *parts)
