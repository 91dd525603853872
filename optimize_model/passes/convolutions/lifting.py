"""Wide 1-D convolutions as 2-D ones of a single row, for the runtime's kernel without im2col.

Its threads can share one row only by groups of 64 channels, so this loses on many threads and is left to `--tune`.
"""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, need, operands, optional
from ...graph.rule import Replacement, RuleSet
from .replaceable import need_replaceable

rules = RuleSet()

_BLOCK = 16  # channels
_MIN_OUTPUTS = 192


@rules.on("Conv")
def lift_conv(g: Builder, node: ir.Node) -> Replacement | None:
    """Wide 1-D convolutions run as 2-D ones of a single row."""
    signal, weight = operands(node)[:2]
    if not facts.is_constant(weight) or facts.rank(weight) != 3:
        return None
    need_replaceable(g, node)
    outputs, inputs, taps = map(facts.static, facts.shape(weight))
    need(attribute(node, "group", 1) == 1 and inputs % _BLOCK == 0, "it is grouped, or has a partial block")
    need(taps > 1 and outputs >= _MIN_OUTPUTS, "im2col costs it little, or too few threads could share it")
    settings = {
        name: [1, *given] for name in ("kernel_shape", "strides", "dilations") if (given := attribute(node, name))
    }
    if pads := attribute(node, "pads"):
        settings["pads"] = [0, pads[0], 0, pads[1]]
    lifted = g.copy(node, g.Unsqueeze(signal, [2]), g.Unsqueeze(weight, [2]), optional(node, 2), **settings)
    return g.Squeeze(lifted, [2])
