"""Rounds a product's input to uint8 as the model runs. Products of one input ask for the same nodes, and share them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import producer
from ...graph.opsets import BLOCKED_OPSET
from .rotation import GELUS


class Integers(NamedTuple):
    """The input is `(codes - zero_point) * scale * factor`."""

    codes: ir.Value
    scale: ir.Value
    """A scalar, or one for each row."""
    zero_point: ir.Value
    factor: float = 1


def by_batch(g: Builder, x: ir.Value) -> Integers:
    codes, scale, zero_point = g.multi("DynamicQuantizeLinear", 3, x)
    return Integers(codes, scale, zero_point)


def by_token(g: Builder, x: ir.Value) -> Integers:
    """No row affects another. A row of zeros gets arbitrary codes, which its scale of 0 cancels."""
    target, rank = g.program.target, facts.known_rank(x) or 0
    is_gelu = producer(x, *GELUS) and not target.in_browser  # JSEP has no Max
    zero = 0 if producer(x, "Relu") else 64 if is_gelu else 128
    step, zero_point = np.float32(1 / (255 - zero)), g.constant(np.uint8(zero))
    peaks = g.ReduceMax(g.Abs(x) if zero == 128 else x, [-1])
    if zero == 64:  # A GELU is seldom far below 0, and on its wide rows a second reduction is faster than Abs.
        peaks = g.Max(peaks, g.Mul(g.ReduceMin(x, [-1]), np.float32((zero - 255) / zero)))
    if rank < 2 or g.program.ceiling < BLOCKED_OPSET or target.standard_only or target.in_browser:
        return Integers(g.QuantizeLinear(g.Div(x, peaks), step, zero_point), peaks, zero_point, float(step))
    # With each row as one block, there is no pass for the division. All layers share the zero points.
    scales = g.Mul(peaks, step)
    zero_points = g.expand(zero_point, facts.shape(scales)) if zero else None
    codes = g.QuantizeLinear(x, scales, zero_points, axis=rank - 1, block_size=facts.width(x))
    return Integers(codes, scales, zero_point)
