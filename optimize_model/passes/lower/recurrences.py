"""The operators that run a linear recurrence, its short convolution and its gated norm."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, need, op, operands, optional, sole_consumer
from ...graph.rule import Replacement, RuleSet
from ...targets.kernels import need_kernel
from ...targets.operators.recurrences import state_fits_cuda

rules = RuleSet()

_SWAPPED = (0, 1, 3, 2)


@rules.on("core.ShortConv", required=True)
def lower_short_convolution(g: Builder, node: ir.Node) -> Replacement | None:
    """On the CPU the kernel's own SiLU is scalar code, so the activation stays apart there."""
    y, present = node.outputs
    need_kernel(g.program, "ms.CausalConvWithState", facts.dtype(y))
    reader = sole_consumer(y) if g.program.target.on_gpu else None
    silu = reader if reader and op(reader) == "core.Swish" and attribute(reader, "alpha") == 1 else None
    fused = g.multi("ms.CausalConvWithState", 2, *node.inputs, activation="silu" if silu else None)
    return {silu.outputs[0] if silu else y: fused[0], present: fused[1]}


@rules.on("core.Recurrence", required=True)
def lower_recurrence(g: Builder, node: ir.Node) -> Replacement | None:
    """LinearAttention, as GatedDeltaNet takes four to six times as long on the CPU."""
    (query, key, value), (past, decay, rate) = operands(node)[:3], (optional(node, slot) for slot in (3, 4, 5))
    need_kernel(g.program, "ms.LinearAttention", facts.dtype(query))
    heads, swapped = attribute(node, "heads"), attribute(node, "value_major")
    if swapped and rate is None and facts.shape(query)[1] == 1 and decay is not None and facts.width(decay) == heads:
        return _value_major_step(g, node)
    past = g.transpose(past, _SWAPPED) if swapped and past is not None else past
    output, state = _linear_attention(
        g, (query, key, value, past, decay, rate), heads, attribute(node, "key_heads"), attribute(node, "scale")
    )
    return [output, g.transpose(state, _SWAPPED) if swapped else state]


def _linear_attention(
    g: Builder, inputs: Sequence[ir.Value | None], heads: int, key_heads: int, scale: float
) -> Sequence[ir.Value]:
    rule = "gated" if inputs[-1] is None else "gated_delta"
    output, state = g.multi(
        "ms.LinearAttention", 2, *inputs, q_num_heads=key_heads, kv_num_heads=heads, scale=scale, update_rule=rule
    )
    rows, columns = map(facts.static, facts.shape(state)[2:])
    fits = not g.program.target.on_gpu or state_fits_cuda(rows, columns)
    need(fits, f"a head's state of {rows} x {columns} is too large for LinearAttention on some GPUs")
    return output, state


def _value_major_step(g: Builder, node: ir.Node) -> Replacement:
    """Two transposes of the state would cost more than one token's work.

    With keys and values exchanged, the kernel updates the state as it is stored, and a MatMul reads it.
    """
    query, key, value, past, decay = operands(node)
    heads, groups, batch = attribute(node, "heads"), attribute(node, "key_heads"), facts.shape(query)[0]
    size, value_size = facts.width(key) // groups, facts.width(value) // heads
    repeated = g.expand(g.reshape(key, (batch, groups, 1, size)), (batch, groups, heads // groups, size))
    inputs = value, value, g.reshape(repeated, (batch, 1, heads * size)), past, decay, None
    state = _linear_attention(g, inputs, heads, heads, 1.0)[1]
    if (scale := attribute(node, "scale")) != 1:
        query = g.Mul(query, g.scalar(scale, query))
    rows = g.reshape(state, (batch, groups, heads // groups * value_size, size))
    output = g.MatMul(rows, g.reshape(query, (batch, groups, size, 1)))
    return [g.reshape(output, facts.shape(value)), state]
