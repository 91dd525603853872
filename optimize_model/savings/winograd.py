"""Winograd's F(4x4, 3x3) as standard nodes: a 3x3 convolution with a quarter of the multiplications.

Each 6x6 tile of each channel is evaluated at 36 points, the channels are mixed by one product for each point, and 4x4
outputs are interpolated from the results. The weights are evaluated in the graph, where the runtime folds that at
load, so the file does not grow.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import Dim, as_atom, estimate
from ..graph.nodes import attribute, need, operands, optional
from ..graph.rule import Replacement, RuleSet
from .conv_pads import conv_pads
from .toom_cook import transforms

rules = RuleSet()

TILE, KERNEL = 4, 3
SPAN = TILE + KERNEL - 1
_MATRICES = transforms((0, 0.625, -0.625, 1.5, -1.5), KERNEL)  # these round less than the textbook's 0, ±1 and ±2.

# Times relative to one tile of the direct form, for one pair of channels; fitted on one thread with AVX-512.
_PRODUCT_COST = 0.29
_TRANSFORM_COST = 27.0  # for each channel that is read or written
_WEIGHT_COST = 4.7  # of reading the larger weights once
_MIN_GAIN = 1.4  # less is lost again to the runtime's blocked layout and its fused activations
_MOST_WORKSPACE = 1 << 23  # elements of the larger image at the usual size; each transform is 2.25 times that


@rules.on("Conv")
def winograd(g: Builder, node: ir.Node) -> Replacement | None:
    """Computes a wide 3x3 convolution by Winograd's method, with a quarter of the multiplications."""
    image, weight = operands(node)[:2]
    if not facts.is_constant(weight) or facts.shape(weight)[2:] != (KERNEL, KERNEL):
        return None
    need(facts.dtype(weight) == ir.DataType.FLOAT, "the transforms need float32")
    need(attribute(node, "group", 1) == 1, "the convolution is grouped")
    need({*attribute(node, "strides", [1]), *attribute(node, "dilations", [1])} == {1}, "it is strided or dilated")
    need(node.graph is g.program.graph, "a body may not have its weights folded at load")
    outputs, inputs = map(facts.static, facts.shape(weight)[:2])
    batch, _, height, width = facts.shape(node.outputs[0])
    _check_that_it_pays(g, inputs, outputs, height, width)

    top, left, bottom, right = conv_pads(node, [KERNEL - 1] * 2)
    by_channel = g.reshape(g.transpose(image, [1, 0, 2, 3]), [inputs * batch, 1, *facts.shape(image)[2:]])
    filters = _squared(_MATRICES.input).reshape(-1, 1, SPAN, SPAN)
    tiles = g.Conv(
        by_channel,
        g.constant(filters, name="winograd_input"),
        strides=[TILE, TILE],
        pads=[top, left, bottom + TILE - 1, right + TILE - 1],
    )
    rows, columns = facts.shape(tiles)[2:]
    # The runtime folds this Transpose into the product.
    by_point = g.transpose(g.reshape(tiles, [inputs, batch, SPAN**2, rows * columns]), [1, 2, 0, 3])
    mixed = g.MatMul(_evaluated(g, weight, outputs, inputs), by_point)
    interpolation = g.constant(_squared(_MATRICES.output), name="winograd_output")
    pixels = g.MatMul(interpolation, g.reshape(mixed, [batch, SPAN**2, outputs * rows * columns]))
    whole = g.DepthToSpace(g.reshape(pixels, [batch, TILE**2 * outputs, rows, columns]), blocksize=TILE)
    if facts.shape(whole)[2:] != (height, width):
        whole = g.Slice(whole, [0, 0], g.shape_tensor([height, width]), [2, 3])
    bias = optional(node, 2)
    return g.add_bias(whole, None if bias is None else g.reshape(bias, [outputs, 1, 1]))


def _check_that_it_pays(g: Builder, inputs: int, outputs: int, height: Dim, width: Dim) -> None:
    usual = {
        atom: side
        for value in g.program.graph.inputs
        if (side := g.program.usual_sides.get(value.name or ""))
        for dim in facts.shape(value)[-2:]
        if (atom := as_atom(dim))
    }
    sides = [estimate(g.sizes.resolve(dim), usual) or 0 for dim in (height, width)]
    need(min(sides) > 0, "the usual size of the image is unknown")
    pixels, tiles = sides[0] * sides[1], -(-sides[0] // TILE) * -(-sides[1] // TILE)
    cost = tiles * (_PRODUCT_COST + _TRANSFORM_COST * (1 / inputs + 1 / outputs)) + _WEIGHT_COST
    need(pixels / TILE**2 >= _MIN_GAIN * cost, "the direct form is about as fast")
    need(pixels * max(inputs, outputs) <= _MOST_WORKSPACE, "the transforms would take too much memory")


def _evaluated(g: Builder, weight: ir.Value, outputs: int, inputs: int) -> ir.Value:
    """One node makes the large tensor, since the runtime copies it again for each further one that it folds."""
    taps = g.reshape(g.transpose(weight, [2, 3, 0, 1]), [1, KERNEL**2, outputs, inputs])
    return g.Conv(taps, g.constant(_squared(_MATRICES.weight)[..., None, None], name="winograd_weight"))


def _squared(matrix: np.ndarray) -> np.ndarray:
    """The same map along both axes of a flattened square."""
    return np.kron(matrix, matrix).astype(np.float32)
