"""A convolution of an enlarged image multiplies each pixel by each weight several times. Once is enough.

To repeat pixels is to spread them out with zeros between, and then to sum over a box. Convolutions commute, so the
box can come last, and convolving the spread image is a ConvTranspose of the small one.

For a factor of 2 and a 3x3 kernel that is 1/4 of the multiplications, with the same weights. Four 2x2 convolutions
and a DepthToSpace need 4/9 and larger weights: at 256 and 512 channels they run 2.0x as fast as the original, and
this form 3.0x.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, need, operands, optional, producer
from ...graph.rule import Replacement, RuleSet
from .conv_pads import conv_pads

rules = RuleSet()

# Multiplications saved for each output element. Fewer do not pay for the passes over the large image.
MIN_SAVING = 96
_BEFORE_THE_START = -(2**63)

# Where in the input an output position lies. The other modes depend on the image's size or on a region.
_SOURCE: dict[str, Callable[[int, int], float]] = {
    "asymmetric": lambda position, factor: position / factor,
    "tf_half_pixel_for_nn": lambda position, factor: (position + 0.5) / factor,
    **dict.fromkeys(
        ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"),
        lambda position, factor: (position + 0.5) / factor - 0.5,
    ),
}
_NEAREST: dict[str, Callable[[float], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda source: math.ceil(source - 0.5),
    "round_prefer_ceil": lambda source: math.floor(source + 0.5),
}


@rules.on("Conv")
def upsample_conv(g: Builder, node: ir.Node) -> Replacement | None:
    """Convolves an image before its pixels are repeated, and so multiplies each of them once."""
    enlarged, weight = operands(node)[:2]
    resize = producer(enlarged, "Resize")
    # cuDNN has Winograd and channels-last kernels for the plain form, and no gain over those has been measured.
    if resize is None or not g.program.target.is_tuned_for_cpu:
        return None
    need(facts.is_constant(weight) and facts.rank(weight) == 4, "the weight is not a constant 2-D kernel")
    need(facts.dtype(weight) == ir.DataType.FLOAT, "the partial sums would be rounded to less than float32")
    need(attribute(node, "group", 1) == 1, "a grouped ConvTranspose is slow")
    need(set(attribute(node, "strides", [1])) == {1}, "a strided convolution already skips the repeated pixels")
    factors = repeats(resize)
    outputs, inputs, *kernel = map(facts.static, facts.shape(weight))
    products, box = inputs * math.prod(kernel), math.prod(factors)
    need(products - products / box - box >= MIN_SAVING, "too few multiplications would be saved")

    dilations = list(attribute(node, "dilations", [1, 1]))
    reach = [dilation * (size - 1) for dilation, size in zip(dilations, kernel, strict=True)]
    pads = conv_pads(node, reach)
    need(all(pad <= most for pad, most in zip(pads, reach * 2, strict=True)), "the padding is wider than the kernel")
    # On each side, what the box needs beyond the ConvTranspose's whole result; below 0, what it does not read.
    margins = [pad - most + factor - 1 for pad, most, factor in zip(pads, reach * 2, factors * 2)]
    mirrored = g.Slice(weight, [-1, -1], [_BEFORE_THE_START] * 2, [2, 3], [-1, -1])
    spread = g.ConvTranspose(
        operands(resize)[0],
        g.transpose(mirrored, [1, 0, 2, 3]),
        strides=factors,
        dilations=dilations,
        pads=[max(-margin, 0) for margin in margins],
    )
    ones = g.constant(np.ones((outputs, 1, *factors), np.float32), name="box")
    return g.Conv(spread, ones, optional(node, 2), group=outputs, pads=[max(margin, 0) for margin in margins])


def repeats(resize: ir.Node) -> list[int]:
    """How often the Resize repeats each row and each column. Refuses one that does anything else."""
    need(attribute(resize, "mode", "nearest") == "nearest", "the Resize interpolates")
    scales = _scales(resize)
    need(scales[:2] == [1, 1], "the Resize changes the batch or the channels")
    need(all(scale >= 1 and scale == int(scale) for scale in scales), "the Resize's factors are not whole numbers")
    factors = [int(scale) for scale in scales]
    source = _SOURCE.get(attribute(resize, "coordinate_transformation_mode", "half_pixel"))
    nearest = _NEAREST[attribute(resize, "nearest_mode", "round_prefer_floor")]
    ends = [(position, factor) for factor in factors for position in (0, factor - 1)]
    need(source and all(nearest(source(*end)) == 0 for end in ends), "the Resize shifts the image")
    return factors[2:]


def _scales(resize: ir.Node) -> list[float]:
    given = optional(resize, 2)
    if given is not None and facts.shape(given) != (0,):
        axes = [axis % 4 for axis in attribute(resize, "axes", range(4))]
        by_axis = dict(zip(axes, facts.array(given).tolist(), strict=True))
        return [by_axis.get(axis, 1) for axis in range(4)]
    need(attribute(resize, "keep_aspect_ratio_policy", "stretch") == "stretch", "the Resize chooses its own sizes")
    sizes = zip(facts.shape(operands(resize)[0]), facts.shape(resize.outputs[0]), strict=True)
    return [next((factor for factor in range(1, 9) if old * factor == new), 0) for old, new in sizes]
