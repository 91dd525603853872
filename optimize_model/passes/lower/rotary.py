"""The operator that turns queries and keys."""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, attributes, operands, optional
from ...graph.rule import Replacement, RuleSet
from ...targets.kernels import has_kernel, need_kernel

rules = RuleSet()


@rules.on("core.Rotary", required=True)
def lower_rotary(g: Builder, node: ir.Node) -> Replacement | None:
    """The graph's own angles, computed once a run, are the table. So no position is ever out of its range."""
    x, *tables = operands(node)
    (batch, length, width), (table_batch, _, half) = facts.shape(x), facts.shape(tables[0])
    heads = attribute(node, "heads")
    settings = {
        "num_heads": heads,
        "interleaved": attribute(node, "interleaved"),
        "rotary_embedding_dim": None if 2 * half * heads == width else 2 * half,
    }
    # On CUDA the standard operator reads the tables as they are, with no positions to compute.
    if g.program.target.standard_only or (
        g.program.target.on_gpu and has_kernel(g.program, "RotaryEmbedding", facts.dtype(x))
    ):
        need_kernel(g.program, "RotaryEmbedding", facts.dtype(x))
        return g.RotaryEmbedding(x, *(g.expand(table, (batch, length, half)) for table in tables), **settings)
    need_kernel(g.program, "ms.RotaryEmbedding", facts.dtype(x))
    rows = g.constant([0]) if table_batch == 1 else g.reshape(g.range(0, batch * length), (batch, length))
    flat = (g.reshape(table, (table_batch * length, half)) for table in tables)
    return g.op("ms.RotaryEmbedding", x, rows, *flat, **settings)


@rules.on("RotaryEmbedding", required=True)
def contrib_rotary(g: Builder, node: ir.Node) -> Replacement | None:
    """Where the standard operator has no kernel, ONNX Runtime's own stands in."""
    x, dtype = operands(node)[0], facts.dtype(node.outputs[0])
    if has_kernel(g.program, "RotaryEmbedding", dtype) or not has_kernel(g.program, "ms.RotaryEmbedding", dtype):
        return None
    cos, sin = operands(node)[1:3]
    if (positions := optional(node, 3)) is None:
        batch, length, half = facts.shape(cos)
        positions = g.reshape(g.range(0, batch * length), (batch, length))
        cos, sin = (g.reshape(table, (batch * length, half)) for table in (cos, sin))
    heads = attribute(node, "num_heads") or facts.static(facts.shape(x)[1])
    return g.op("ms.RotaryEmbedding", x, positions, cos, sin, **attributes(node) | {"num_heads": heads})
