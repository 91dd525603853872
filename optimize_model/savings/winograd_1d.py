"""Winograd's F(4, 4) for the wide 1-D kernels of vocoders, with about half of the multiplications.

The kernel is cut into pieces of 4 taps. Piece j reads the input j tiles later, so at each of the 7 points the pieces
make one short convolution over the tiles. A dilation of d makes d interleaved signals, which lie side by side.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.nodes import attribute, need, operands, optional
from ..graph.rule import Replacement, RuleSet
from .conv_pads import conv_pads
from .toom_cook import transforms

rules = RuleSet()

TILE, SPAN = 4, 7
_MATRICES = transforms((0, 0.5, -0.5, 1, -1, 2), TILE)

_TRANSFORM_COST = 145  # in multiplications, for each element that is read or written; on one thread with AVX-512
_MIN_GAIN = 1.3
_MIN_TAPS = 7  # shorter kernels are mostly in text encoders, whose few tokens do not pay for the larger weights
_MIN_LENGTH = 256


@rules.on("Conv", name="winograd")
def winograd_1d(g: Builder, node: ir.Node) -> Replacement | None:
    """Computes a wide 1-D convolution by Winograd's method, with half of the multiplications."""
    signal, weight = operands(node)[:2]
    if not facts.is_constant(weight) or facts.rank(weight) != 3:
        return None
    need(facts.dtype(weight) == ir.DataType.FLOAT, "the transforms need float32")
    need(attribute(node, "group", 1) == 1 and list(attribute(node, "strides", [1])) == [1], "it is grouped or strided")
    need(node.graph is g.program.graph, "a body may not have its weights folded at load")
    outputs, inputs, taps = map(facts.static, facts.shape(weight))
    pieces, (dilation,) = -(-taps // TILE), attribute(node, "dilations", [1])
    cost = pieces * SPAN / TILE + _TRANSFORM_COST * (1 / inputs + 1 / outputs)
    need(taps >= max(_MIN_TAPS, _MIN_GAIN * cost), "the direct form is about as fast")
    (batch, _, samples), length = facts.shape(signal), facts.shape(node.outputs[0])[2]
    need(not isinstance(length, int) or length >= _MIN_LENGTH * dilation, "the signal is short")

    before, _ = conv_pads(node, [dilation * (taps - 1)])
    stride = TILE * dilation
    # Channels lie end to end, so the last tile of each reads into the next. Its results are cropped.
    kept = g.sizes.floor_divide(length + stride - 1, stride) + 1
    tiles = kept + pieces - 1
    padded = g.Pad(signal, g.shape_tensor([0, 0, before, 0, 0, tiles * stride - samples - before]))
    filters = _MATRICES.input.astype(np.float32)
    if dilation == 1:  # rows of one element would be slow
        rows = g.reshape(padded, [batch, 1, inputs, tiles * TILE])
        by_point = g.Conv(rows, filters.reshape(SPAN, 1, 1, SPAN), strides=[1, TILE], pads=[0, 0, 0, TILE - 1])
    else:
        rows = g.reshape(padded, [batch, 1, inputs * tiles * TILE, dilation])
        by_point = g.Conv(rows, filters.reshape(SPAN, 1, SPAN, 1), strides=[TILE, 1], pads=[0, 0, TILE - 1, 0])
    mixed = g.Conv(
        g.reshape(by_point, [batch, SPAN * inputs, 1, tiles * dilation]),
        _evaluated(g, weight, pieces),
        group=SPAN,
        dilations=[1, dilation],
    )
    interpolation = g.constant(_MATRICES.output.astype(np.float32), name="winograd_output")
    results = g.MatMul(interpolation, g.reshape(mixed, [batch, SPAN, outputs * kept * dilation]))
    in_order = g.transpose(g.reshape(results, [batch, TILE, outputs * kept, dilation]), [0, 2, 1, 3])
    whole = g.reshape(in_order, [batch, outputs, kept * stride])
    bias = optional(node, 2)
    return g.add_bias(g.slice(whole, 2, 0, length), None if bias is None else g.reshape(bias, [outputs, 1]))


def _evaluated(g: Builder, weight: ir.Value, pieces: int) -> ir.Value:
    """The runtime folds this at load, so the file does not grow."""
    outputs, inputs, taps = map(facts.static, facts.shape(weight))
    by_piece = np.stack([np.kron(np.eye(pieces), row[:, None])[:taps] for row in _MATRICES.weight])
    values = g.MatMul(g.reshape(weight, [outputs * inputs, taps]), by_piece.astype(np.float32))
    return g.reshape(values, [SPAN * outputs, inputs, 1, pieces])
