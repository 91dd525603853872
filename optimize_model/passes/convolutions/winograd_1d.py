"""1-D convolutions in a transform domain: Winograd's for short kernels, and Fourier's for long ones.

With the channels last, a Gather cuts the signal into overlapping tiles. One MatMul evaluates them at each point, a
batched one mixes the channels, a third interpolates, and a Gather puts the results in order. A dilation of d makes d
interleaved signals, whose tiles lie side by side.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim
from ...graph.nodes import attribute, need, operands, optional
from ...graph.rule import Replacement, RuleSet
from .conv_pads import conv_pads
from .replaceable import need_replaceable
from .tiling_1d import ConvLayer, cheapest_transforms
from .transforms import Transforms
from .usual_sizes import usual_length

rules = RuleSet()


@rules.on("Conv", name="winograd")
def winograd_1d(g: Builder, node: ir.Node) -> Replacement | None:
    """Computes a wide 1-D convolution tile by tile in a transform domain, with fewer multiplications."""
    signal, weight = operands(node)[:2]
    if not facts.is_fixed(weight) or facts.rank(weight) != 3:
        return None
    need_replaceable(g, node)
    groups, (stride,) = attribute(node, "group", 1), attribute(node, "strides", [1])
    (dilation,) = attribute(node, "dilations", [1])
    has_own_pads = attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    need(stride == 1 or (dilation == 1 and has_own_pads), "a stride comes with a dilation or automatic padding")
    outputs, inputs, taps = map(facts.static, facts.shape(weight))
    length = facts.shape(node.outputs[0])[2]
    layer = ConvLayer(groups, inputs, outputs // groups, taps, stride, dilation, usual_length(g, node.outputs[0]))
    transforms = cheapest_transforms(layer)

    by_tap = g.transpose(g.reshape(weight, [groups, layer.outputs, inputs, taps]), [0, 3, 2, 1])
    tiles = _convolved(g, signal, by_tap, layer, transforms, conv_pads(node, [dilation * (taps - 1)]), length)
    return _in_order(g, node, tiles, dilation)


def _convolved(
    g: Builder,
    signal: ir.Value,
    by_tap: ir.Value,
    layer: ConvLayer,
    transforms: Transforms,
    pads: list[int],
    length: Dim,
) -> ir.Value:
    """The results, as (batch, group, place in the tile, tile x interleaved signal x channel)."""
    groups, inputs, outputs, taps, stride, dilation, _ = layer
    (tile, points), span = transforms.output.shape, transforms.input.shape[1]
    evaluation, of_weight, interpolation = (g.constant(m.astype(np.float32), name="winograd") for m in transforms)
    batch, _, samples = facts.shape(signal)
    count = g.sizes.floor_divide(length + tile * dilation - 1, tile * dilation)

    rows = g.transpose(g.reshape(signal, [batch, groups, inputs, samples]), [0, 1, 3, 2])
    # Positions past the end all read the last row, which is zeros wherever a result depends on it.
    before, after = pads[0], min(pads[1], 1)
    if before or after:
        rows = g.Pad(rows, [0, 0, before, 0, 0, 0, after, 0])
    starts = g.Mul(g.Unsqueeze(g.range(0, count), [1]), g.constant(tile * stride * dilation))
    positions = g.Add(starts, np.arange(span * dilation, dtype=np.int64).reshape(span, 1, dilation))
    tiles = g.Gather(rows, g.Min(positions, g.size_scalar(before + samples + after - 1)), axis=2)

    evaluated = g.MatMul(evaluation, g.reshape(tiles, [batch, groups, span, count * dilation * inputs]))
    # The runtime folds this product at load, so the file does not grow.
    kernels = g.MatMul(of_weight, g.reshape(by_tap, [groups, taps, inputs * outputs]))
    mixed = g.MatMul(
        g.reshape(evaluated, [batch, groups, points, count * dilation, inputs]),
        g.reshape(kernels, [groups, points, inputs, outputs]),
    )
    return g.MatMul(interpolation, g.reshape(mixed, [batch, groups, points, count * dilation * outputs]))


def _in_order(g: Builder, node: ir.Node, tiles: ir.Value, run: int) -> ir.Value:
    """The node's result, where each place in a tile holds a run of consecutive samples."""
    batch, channels, length = facts.shape(node.outputs[0])
    _, groups, tile, elements = facts.shape(tiles)
    outputs = facts.static(channels) // facts.static(groups)
    per_place = g.sizes.floor_divide(elements, outputs)
    samples = g.range(0, length)
    runs = g.Div(samples, g.constant(run))
    index = g.Mul(g.Mod(runs, g.constant(tile)), g.size_scalar(per_place))
    index = g.Add(index, g.Mul(g.Div(runs, g.constant(tile)), g.constant(run)))
    if run > 1:
        index = g.Add(index, g.Mod(samples, g.constant(run)))
    rows = g.Gather(g.reshape(tiles, [batch, groups, tile * per_place, outputs]), index, axis=2)
    result, bias = g.reshape(g.transpose(rows, [0, 1, 3, 2]), [batch, channels, length]), optional(node, 2)
    return g.add_bias(result, None if bias is None else g.reshape(bias, [channels, 1]))
