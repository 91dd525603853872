"""Runs `core.Experts` with ONNX Runtime's MoE.

That operator routes by itself: it takes the largest of its logits, and their softmax. So it is given logits that have
the graph's own choice and weights as their outcome.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.experts import FIRST, SECOND, SECOND_BIAS
from ...graph.nodes import attribute, need, operands, optional, producer
from ...graph.rule import Replacement, RuleSet
from ...targets.kernels import need_kernel
from ...targets.operators.experts import fits_cuda

rules = RuleSet()

_ACTIVATIONS = {"swish": "silu", "relu": "relu", "gelu-tanh": "gelu", "identity": "identity"}
_LEAST_WEIGHT = 1e-30  # has a logarithm, and counts for nothing


@rules.on("core.Experts", required=True)
def lower_experts(g: Builder, node: ir.Node) -> Replacement | None:
    """MoE takes the chosen experts as the only finite logits."""
    x, chosen, weights, first = operands(node)[: FIRST + 1]
    need_kernel(g.program, "ms.MoE", facts.dtype(x))
    widths = facts.width(x), facts.width(operands(node)[SECOND])
    need(not g.program.target.on_gpu or fits_cuda(widths), "MoE on CUDA needs widths from 16, in multiples of 8")
    activation = _activation(node)
    logits, total = _logits(g, weights)
    floor = g.expand(g.scalar(-math.inf, x), (facts.shape(chosen)[0], facts.shape(first)[0]))
    result = g.op(
        "ms.MoE",
        x,
        g.ScatterElements(floor, chosen, logits, axis=1),
        *(optional(node, index) for index in range(FIRST, SECOND_BIAS + 1)),
        k=facts.width(chosen),
        normalize_routing_weights=1,  # QMoE does so whatever it is told
        **activation,
    )
    return result if total is None else g.Mul(result, g.reshape(total, (*facts.shape(x)[:-1], 1)))


def _activation(node: ir.Node) -> dict[str, object]:
    name, alpha = attribute(node, "activation"), attribute(node, "alpha")
    if not attribute(node, "gated"):
        need(name in _ACTIVATIONS and alpha == 1, f"MoE has no such {name} activation")
        return {"activation_type": _ACTIVATIONS[name]}
    need(name == "swish", f"MoE has no {name} gate")
    return {
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        "activation_alpha": alpha,
        "activation_beta": attribute(node, "beta"),
        "swiglu_limit": attribute(node, "limit"),
    }


def _logits(g: Builder, weights: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Logits whose softmax is the weights over their sum; and that sum, unless it is 1."""
    if (softmax := producer(weights, "Softmax")) and facts.axis_of(softmax, -1) == 1:
        return operands(softmax)[0], None
    total: ir.Value | None = g.ReduceSum(weights, [1], keepdims=1)
    if (division := producer(weights, "Div")) and (summed := producer(division.inputs[1], "ReduceSum")):
        by_row = facts.reduced_axes(summed) == [1] and attribute(summed, "keepdims", 1)
        if (
            by_row
            and summed.inputs[0] is division.inputs[0]
            and facts.shape(operands(summed)[0]) == facts.shape(weights)
        ):
            total = None
    wide = g.cast(weights, ir.DataType.FLOAT)
    return g.cast(g.Log(g.Max(wide, g.scalar(_LEAST_WEIGHT, wide))), facts.dtype(weights)), total
