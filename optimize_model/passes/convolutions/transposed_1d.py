"""A 1-D ConvTranspose of stride s as one matrix product, each row of which is s consecutive samples of the result.

The runtime's own kernel writes every tap's share apart and then adds them up, on one thread.
"""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, need, operands, optional
from ...graph.rule import Replacement, RuleSet
from .replaceable import need_replaceable
from .usual_sizes import usual_length

rules = RuleSet()

_MIN_COLUMNS = 64  # of the product
_MIN_ELEMENTS = 1 << 16  # of the result, to pay for the additional nodes


@rules.on("ConvTranspose")
def conv_transpose_product(g: Builder, node: ir.Node) -> Replacement | None:
    """Computes a strided 1-D ConvTranspose as one matrix product, with no overlaps to add up."""
    (signal, weight), result = operands(node)[:2], node.outputs[0]
    if not facts.is_constant(weight) or facts.rank(weight) != 3:
        return None
    need_replaceable(g, node)
    (stride,), (dilation,) = attribute(node, "strides", [1]), attribute(node, "dilations", [1])
    need(attribute(node, "group", 1) == dilation == 1, "it is grouped or dilated")
    need(attribute(node, "auto_pad", "NOTSET") == "NOTSET" and not attribute(node, "output_shape"), "it pads by itself")
    inputs, outputs, width = facts.array(weight).shape
    taps, start = width // stride, attribute(node, "pads", [0, 0])[0]
    need(width % stride == 0 and taps > 1, "its kernel is not several whole strides long")
    need(stride * outputs >= max(_MIN_COLUMNS, inputs), "unfolding its input would cost more than adding up")
    need(outputs * usual_length(g, result) >= _MIN_ELEMENTS, "the result is small")

    (batch, _, frames), length = facts.shape(signal), facts.shape(result)[2]
    count = frames + taps - 1 + bool(attribute(node, "output_padding", [0])[0])
    rows = g.Pad(g.transpose(signal, [0, 2, 1]), [0, taps - 1, 0, 0, taps, 0])
    positions = g.Sub(g.Unsqueeze(g.range(taps - 1, count + taps - 1), [1]), list(range(taps)))
    windows = g.reshape(g.Gather(rows, positions, axis=1), [batch, count, taps * inputs])
    by_tap = g.transpose(g.reshape(weight, [inputs, outputs, taps, stride]), [2, 0, 3, 1])
    runs = g.MatMul(windows, g.reshape(by_tap, [taps * inputs, stride * outputs]))
    if (bias := optional(node, 2)) is not None:
        runs = g.Add(runs, g.Tile(bias, [stride]))
    samples = g.reshape(runs, [batch, count * stride, outputs])
    return g.transpose(g.slice(samples, 1, start, start + length), [0, 2, 1])
