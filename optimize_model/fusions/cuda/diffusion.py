"""Fusions into CUDA's operators for diffusion models: SkipGroupNorm, BiasSplitGelu and BiasAdd."""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.linear import split_bias
from ...analysis.operands import aligned
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import (
    attribute,
    attributes,
    both_orders,
    op,
    operands,
    optional,
    private_producer,
    producer,
    sole_consumer,
)
from ...graph.rule import Replacement, RuleSet
from ...graph.view import SELECTIONS, View, read_view
from ...targets.kernels import need_kernel, need_limits

rules = RuleSet()


@rules.on("Add", name="skip-group-norm")
def skip_group_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses a residual or a time embedding, a convolution's bias and a GroupNorm into SkipGroupNorm."""
    total = node.outputs[0]
    norm = next((reader for reader, index in total.uses() if index == 0 and op(reader) == "ms.GroupNorm"), None)
    if norm is None or norm.graph is not node.graph or not all(map(facts.is_constant, norm.inputs[1:])):
        return None
    need_kernel(g.program, "ms.SkipGroupNorm", facts.dtype(total))
    batch, _, _, channels = dims = facts.shape(total)
    # Only the first operand gives up its bias, so a convolution is tried there first.
    for x, skip in sorted(both_orders(node), key=lambda pair: private_producer(pair[0], "ms.NhwcConv") is None):
        if facts.shape(x) != dims or aligned(skip, 4) not in (dims, (batch, 1, 1, channels)):
            continue
        conv, bias = private_producer(x, "ms.NhwcConv"), None
        if conv is not None and x is not skip and (bias := optional(conv, 2)) is not None:
            x = g.copy(conv, *conv.inputs[:2])
        inputs = (x, *norm.inputs[1:], g.reshape(skip, aligned(skip, 4)), bias)
        results = g.multi("ms.SkipGroupNorm", [True, sole_consumer(total) is not norm], *inputs, **attributes(norm))
        return dict(zip((norm.outputs[0], total), results))
    return None


@rules.on("Mul", name="bias-split-gelu")
def bias_split_gelu(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses GEGLU and its bias into BiasSplitGelu."""
    for left, gate in both_orders(node):
        gelu = private_producer(gate, "Gelu", "ms.Gelu")
        if gelu is None or attribute(gelu, "approximate", "none") != "none":
            continue
        first, second = (read_view(half, g.sizes, SELECTIONS)[0] for half in (left, operands(gelu)[0]))
        whole, width = View.of(first.source), facts.width(left)
        if whole.shape[2:] != (2 * width,) or (parts := split_bias(g, producer(first.source, "Add"))) is None:
            continue
        if (first, second) == (whole.sliced(2, 0, width), whole.sliced(2, width, width)):
            need_kernel(g.program, "ms.BiasSplitGelu", facts.dtype(left))
            return need_limits(g.op("ms.BiasSplitGelu", *parts))
    return None


@rules.on("Add", name="bias-add")
def bias_add(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses a projection's bias and the residual Add into BiasAdd."""
    for value, skip in both_orders(node):
        parts = split_bias(g, private_producer(value, "Add"))
        if parts and skip is not value and facts.rank(skip) == 3 and facts.shape(skip) == facts.shape(value):
            need_kernel(g.program, "ms.BiasAdd", facts.dtype(value))
            return g.op("ms.BiasAdd", *parts, skip)
    return None
