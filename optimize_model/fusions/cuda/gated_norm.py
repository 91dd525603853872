"""The norm after a recurrence. The CPU has a kernel too, but it takes up to 20 times as long as the plain nodes."""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, both_orders, operands, private_producer
from ...graph.ops import RESHAPES
from ...graph.rule import Replacement, RuleSet
from ...targets.kernels import need_kernel

rules = RuleSet()


@rules.on("Mul", name="gated-rms-norm")
def gated_rms_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses an RMS norm and the SiLU gate that multiplies it into GatedRMSNorm."""
    for normalized, gate in both_orders(node):
        silu = private_producer(gate, "ms.QuickGelu")
        if silu is None or attribute(silu, "alpha") != 1 or facts.shape(normalized) != facts.shape(gate):
            continue
        while (reshape := private_producer(normalized, *RESHAPES)) is not None:
            normalized = operands(reshape)[0]
        if (norm := private_producer(normalized, "RMSNormalization")) is None:
            continue
        x, gain = operands(norm)
        by_row = facts.axis_of(norm, -1) == facts.rank(x) - 1 and facts.shape(gain) == (facts.width(x),)
        if by_row and facts.width(gate) % facts.width(x) == 0 and facts.dtype(x) == facts.dtype(gain):
            need_kernel(g.program, "ms.GatedRMSNorm", facts.dtype(x))
            inputs = g.reshape(x, facts.shape(gate)), gain, operands(silu)[0]
            return g.op("ms.GatedRMSNorm", *inputs, activation="silu", epsilon=attribute(norm, "epsilon", 1e-5))
    return None
