"""The numbers that masks are made of, and masks written out as tensors."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import Dim
from ..graph.nodes import op, operands, optional, producer
from ..graph.ops import LAYOUT
from ..graph.program import Program

HIDES = -1e4  # the mildest fill that exporters use for a mask
_PICKS = LAYOUT | {"Expand", "Gather", "Slice", "Tile"}  # each element of the result is one of the first input
_MAX_DEPTH = 8


def absolute_fill(dtype: ir.DataType) -> float:
    """The mildest fill that no score could outweigh."""
    return max(-1e9, floor_of(dtype))


def is_absolute(fill: float, dtype: ir.DataType) -> bool:
    return fill <= absolute_fill(dtype)


def floor_of(dtype: ir.DataType) -> float:
    """A fill with room to add to it. Kernels overflow on the lowest number, or treat it apart."""
    return -3e4 if dtype == ir.DataType.FLOAT16 else -1e30


def _sources(value: ir.Value) -> list[int]:
    """The inputs whose elements, or sums of them, make up the value."""
    node = value.producer()
    name = "" if node is None else op(node)
    if node is not None and name == "Concat":
        return list(range(len(node.inputs)))
    if node is not None and name == "Pad" and optional(node, 2) is not None:
        return [0, 2]
    return [0] if name in _PICKS else [1, 2] if name == "Where" else [0, 1] if name == "Add" else []


def lower_bound(value: ir.Value, depth: int = _MAX_DEPTH) -> float:
    if facts.is_constant(value):
        return float(facts.array(value).astype(np.float64).min(initial=math.inf))
    node = value.producer()
    if node is None or not depth or not _sources(value):
        return -math.inf
    bounds = [lower_bound(operands(node)[index], depth - 1) for index in _sources(value)]
    with np.errstate(over="ignore"):
        return float(np.array(sum(bounds) if op(node) == "Add" else min(bounds)).astype(facts.dtype(value).numpy()))


def floored(g: Builder, bias: ir.Value, floor: float, depth: int = _MAX_DEPTH) -> ir.Value:
    """The bias with no fill far below `floor`. Raising the fills themselves costs no node and keeps their order."""
    node, rounded = bias.producer(), g.scalar(floor, bias)
    if lower_bound(bias) >= facts.array(rounded):
        return bias
    if node is None or not depth or not _sources(bias):
        return g.Max(bias, rounded)
    if op(node) == "Add" and 4 * floor < float(facts.dtype(bias).min):  # a sum of floors could overflow
        return g.Max(bias, rounded)
    inputs = list(node.inputs)
    for index in _sources(bias):
        inputs[index] = floored(g, operands(node)[index], floor, depth - 1)
    return g.copy(node, *inputs)


def is_right_padded(program: Program, key_mask: ir.Value | None) -> bool:
    """The user's promise is about the masks that they feed, not about one that the graph derives."""
    while (node := producer(key_mask, "Cast", "Expand", "Slice")) is not None:
        steps = optional(node, 4)
        if steps is not None and facts.known_contents(steps) != [1] * facts.width(steps):
            return False
        key_mask = node.inputs[0]
    return program.right_padding and key_mask in program.bits


def band(g: Builder, queries: Dim, keys: Dim, past: Dim, window: int = 0) -> ir.Value:
    """(queries, keys), true where query i may see key j: up to key `past + i`, and no more than `window` keys."""
    newest, key = g.Unsqueeze(g.range(past, past + queries), [1]), g.range(0, keys)
    seen = g.Not(g.Greater(key, newest))
    return g.And(seen, g.Greater(key, g.Sub(newest, g.constant(window)))) if window else seen
