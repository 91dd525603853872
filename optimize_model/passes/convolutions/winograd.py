"""Winograd's F(4x4, 3x3) as standard nodes: a 3x3 convolution with a quarter of the multiplications.

Each 6x6 tile of each channel is evaluated at 36 points, the channels are mixed by one product for each point, and 4x4
outputs are interpolated from the results. The weights are evaluated in the graph, where the runtime folds that at
load, so the file does not grow. Small images take tiles of 2x2, whose weights are smaller, and large ones 6x4.

The transforms are over twice as large as the image. So the largest layers work on one band of rows after another, and
the model's peak memory stays near the original's at any size.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim, exact_quotient
from ...graph.nodes import attribute, need, operands, optional, producer
from ...graph.rule import Replacement, RuleSet
from .conv_pads import conv_pads
from .replaceable import need_replaceable
from .transforms import Transforms, of_pairs, toom_cook
from .upsampling import repeats
from .usual_sizes import usual_side

rules = RuleSet()
after_resize = RuleSet()

KERNEL = 3


class _Tile(NamedTuple):
    down: Transforms
    across: Transforms

    @property
    def size(self) -> list[int]:
        return [len(axis.output) for axis in self]

    @property
    def span(self) -> list[int]:
        """Of the input that it reads."""
        return [axis.input.shape[1] for axis in self]

    @property
    def steps(self) -> list[int]:
        """From one tile of the input to the next."""
        return [span - KERNEL + 1 for span in self.span]

    @property
    def points(self) -> int:
        return len(self.down.input) * len(self.across.input)

    def needed(self, height: int, width: int) -> int:
        return -(-height // self.size[0]) * -(-width // self.size[1])

    def flattened(self) -> Transforms:
        return Transforms(*(np.kron(*matrices).astype(np.float32) for matrices in zip(*self)))


_TWO = toom_cook((0, 1, -1), KERNEL)
_FOUR = toom_cook((0, 0.625, -0.625, 1.5, -1.5), KERNEL)  # these round less than the textbook's 0, ±1 and ±2.
_SIX = toom_cook((0, 0.5, -0.5, 1, -1, 2, -2), KERNEL)
_FOUR_OF_PAIRS = of_pairs(toom_cook((0, 1, -1, 0.625, -0.625), KERNEL))
_SMALL, _USUAL, _TALL = _Tile(_TWO, _TWO), _Tile(_FOUR, _FOUR), _Tile(_SIX, _FOUR)
_ENLARGING = _Tile(_FOUR_OF_PAIRS, _FOUR_OF_PAIRS)

# In multiplications of the direct form; fitted on two threads with AVX-512.
_PRODUCT_COST = 1.3
_WEIGHT_COST = 22  # a product with few tiles still has to read its weights
_READ_COST, _WRITE_COST = 60, 140  # for each pixel of each channel
_EVALUATION_COST, _INTERPOLATION_COST = 32, 55  # for each point of each channel
_BLOCK = 16  # the runtime evaluates whole blocks of points, and then drops the rest
_NODES_COST = 1e7
_OVERLAP_COST = 500  # of a ConvTranspose and its box filter, for each pixel of each channel
_MIN_CHANNELS = 64
_MIN_GAIN = 1.3  # less is lost again to the runtime's blocked layout and its fused activations
_BAND = 1 << 21  # elements of the larger image at the usual size; each transform is 2.25 times that
_MOST_BANDS, _LEAST_ROWS = 8, 32
_MOST_UNBANDED = 1 << 23


@rules.on("Conv")
def winograd(g: Builder, node: ir.Node) -> Replacement | None:
    """Computes a wide convolution by Winograd's method, with as little as a quarter of the multiplications."""
    if not _is_plain_3x3(g, node):
        return None
    outputs, inputs, height, width = _usual_sizes(g, node)
    is_large = _TALL.needed(height, width) >= max(inputs, outputs)  # the larger weights are then not the most memory
    best = min([_USUAL, _SMALL, *[_TALL] * is_large], key=lambda tile: _cost(tile, outputs, inputs, height, width))
    direct = KERNEL**2 * inputs * outputs * height * width
    need(direct >= _MIN_GAIN * _cost(best, outputs, inputs, height, width), "the direct form is about as fast")
    return _convolved(g, node, operands(node)[0], best)


@after_resize.on("Conv", name="upsample-conv")
def winograd_of_enlarged(g: Builder, node: ir.Node) -> Replacement | None:
    """Convolves an image before its pixels are repeated, and so multiplies each of them once."""
    if (resize := producer(node.inputs[0], "Resize")) is None or not _is_plain_3x3(g, node):
        return None
    need(repeats(resize) == [2, 2] and conv_pads(node, [2, 2]) == [1] * 4, "the pairs of pixels do not fit the tiles")
    outputs, inputs, height, width = _usual_sizes(g, node)
    need(min(inputs, outputs) >= _MIN_CHANNELS, "the products would be thin")
    transposed = outputs * height * width * (KERNEL**2 * inputs / 4 + _OVERLAP_COST)
    need(transposed >= _cost(_ENLARGING, outputs, inputs, height, width), "a ConvTranspose is as fast")
    return _convolved(g, node, operands(resize)[0], _ENLARGING)


def _is_plain_3x3(g: Builder, node: ir.Node) -> bool:
    weight = operands(node)[1]
    if not facts.is_constant(weight) or facts.shape(weight)[2:] != (KERNEL, KERNEL):
        return False
    need_replaceable(g, node)
    need(attribute(node, "group", 1) == 1, "the convolution is grouped")
    need({*attribute(node, "strides", [1]), *attribute(node, "dilations", [1])} == {1}, "it is strided or dilated")
    return True


def _usual_sizes(g: Builder, node: ir.Node) -> tuple[int, int, int, int]:
    outputs, inputs = map(facts.static, facts.shape(operands(node)[1])[:2])
    height, width = (usual_side(g, side) for side in facts.shape(node.outputs[0])[2:])
    need(min(outputs, inputs, height, width) > 0, "the usual size of the image is unknown")
    return outputs, inputs, height, width


def _cost(tile: _Tile, outputs: int, inputs: int, height: int, width: int) -> float:
    tiles, points = tile.needed(height, width), tile.points
    products = points * inputs * outputs * max(_PRODUCT_COST * tiles, _WEIGHT_COST)
    reading = _READ_COST * math.prod(tile.steps) + _EVALUATION_COST * (points + -(-points // _BLOCK) * _BLOCK)
    writing = _WRITE_COST * math.prod(tile.size) + _INTERPOLATION_COST * points
    return _NODES_COST + products + tiles * (inputs * reading + outputs * writing)


def _convolved(g: Builder, node: ir.Node, image: ir.Value, tile: _Tile) -> ir.Value:
    outputs, inputs, *sides = _usual_sizes(g, node)
    elements, (_, _, height, _) = math.prod(sides) * max(inputs, outputs), facts.shape(image)
    keeps_height = conv_pads(node, [KERNEL - 1] * 2)[::2] == [1, 1]
    bands = min(-(-elements // _BAND), _MOST_BANDS, -(-sides[0] // _LEAST_ROWS)) if keeps_height else 1
    need(elements <= bands * _MOST_UNBANDED, "the transforms would take too much memory")
    if bands == 1:
        result = _rows(g, node, image, tile, 0, facts.shape(node.outputs[0])[2])
    else:
        g.sizes.learn_positive(height)
        cuts = [0, *(1 + g.sizes.floor_divide(band * (height - 1), bands) for band in range(1, bands)), height]
        result = g.Concat(*(_band(g, node, image, tile, *rows) for rows in itertools.pairwise(cuts)), axis=2)
    if exact_quotient(width := facts.shape(node.outputs[0])[3], tile.size[1]) is None:
        result = g.slice(result, 3, 0, width)
    bias = optional(node, 2)
    return g.add_bias(result, None if bias is None else g.reshape(bias, [outputs, 1, 1]))


def _band(g: Builder, node: ir.Node, image: ir.Value, tile: _Tile, start: Dim, end: Dim) -> ir.Value:
    """The result for these rows of the image. It reads one more row on each side, so it never reads none."""
    above, scale = int(start != 0), tile.size[0] // tile.steps[0]
    g.sizes.learn_at_most(scale * start, scale * end)
    rows = g.slice(image, 2, start - above, end + 1)
    g.sizes.learn_positive(facts.shape(rows)[2])
    return _rows(g, node, rows, tile, scale * above, scale * (above + end - start))


def _rows(g: Builder, node: ir.Node, image: ir.Value, tile: _Tile, start: Dim, end: Dim) -> ir.Value:
    """Those rows of the convolved image, each as wide as its tiles."""
    (batch, inputs, *sides), outputs = facts.shape(image), facts.shape(node.outputs[0])[1]
    evaluation, of_weight, interpolation = tile.flattened()
    top, left, bottom, right = conv_pads(node, [KERNEL - 1] * 2)
    tiles = g.Conv(
        g.reshape(g.transpose(image, [1, 0, 2, 3]), [inputs * batch, 1, *sides]),
        g.constant(evaluation.reshape(-1, 1, *tile.span), name="winograd_input"),
        strides=tile.steps,
        pads=[top, left, bottom + tile.steps[0] - 1, right + tile.steps[1] - 1],
    )
    rows, columns = facts.shape(tiles)[2:]
    # The runtime folds this Transpose into the product.
    by_point = g.transpose(g.reshape(tiles, [inputs, batch, tile.points, rows * columns]), [1, 2, 0, 3])
    mixed = g.MatMul(_evaluated(g, operands(node)[1], of_weight), by_point)
    flat = g.reshape(mixed, [batch, tile.points, outputs * rows * columns])
    pixels = g.MatMul(g.constant(interpolation, name="winograd_output"), flat)

    # A Transpose puts each row in order, and a Gather the rows. DepthToSpace would do both at half the speed.
    down, across = tile.size
    whole_rows = g.transpose(g.reshape(pixels, [batch * down, across, outputs * rows * columns]), [0, 2, 1])
    y, channel = g.range(start, end), g.Unsqueeze(g.range(0, outputs), [1])
    in_channel = g.Add(g.Mul(g.Mod(y, g.constant(down)), g.size_scalar(outputs * rows)), g.Div(y, g.constant(down)))
    order = g.Add(g.Mul(channel, g.size_scalar(rows)), in_channel)
    return g.Gather(g.reshape(whole_rows, [batch, down * outputs * rows, columns * across]), order, axis=1)


def _evaluated(g: Builder, weight: ir.Value, transform: np.ndarray) -> ir.Value:
    """One node makes the large tensor, since the runtime copies it again for each further one that it folds."""
    taps = g.reshape(g.transpose(weight, [2, 3, 0, 1]), [1, KERNEL**2, *facts.shape(weight)[:2]])
    return g.Conv(taps, g.constant(transform[..., None, None], name="winograd_weight"))
