"""Biases that ONNX Runtime's operators add on their way through the data."""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.linear import split_bias
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, op, optional, private_producer
from ...graph.rule import Replacement, RuleSet
from ...targets.kernels import need_kernel

rules = RuleSet()


@rules.on("Gelu", "ms.Gelu", "ms.FastGelu", name="bias-gelu")
def fuse_bias_gelu(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses a bias and the GELU after it into BiasGelu or FastGelu."""
    if optional(node, 1) is not None or (parts := split_bias(g, private_producer(node.inputs[0], "Add"))) is None:
        return None
    name = "ms.FastGelu" if op(node) == "ms.FastGelu" or attribute(node, "approximate") == "tanh" else "ms.BiasGelu"
    need_kernel(g.program, name, facts.dtype(parts[0]))
    return g.op(name, *parts)
