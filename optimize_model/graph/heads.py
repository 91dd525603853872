"""The two layouts of heads: (batch, heads, length, size), and side by side in (batch, length, heads * size)."""

from __future__ import annotations

import onnx_ir as ir

from . import facts
from .builder import Builder

HEADS_FIRST = [0, 2, 1, 3]


def separated(g: Builder, x: ir.Value, heads: int) -> ir.Value:
    if facts.rank(x) == 4:
        return x
    return g.transpose(g.reshape(x, (*facts.shape(x)[:2], heads, facts.width(x) // heads)), HEADS_FIRST)


def side_by_side(g: Builder, x: ir.Value) -> ir.Value:
    batch, heads, length, size = facts.shape(x)
    return g.reshape(g.transpose(x, HEADS_FIRST), (batch, length, heads * size))
