"""Convolutions on 8-bit integers, with calibrated ranges. Tensors stay integers through ReLU, MaxPool and residuals.

Each channel of a tensor has its own scale. QLinearConv takes only one, so the others go into its weight.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import (
    Refusal,
    is_private,
    only_first_output_used,
    op,
    operands,
    optional,
    private_producer,
    producer,
    sole_consumer,
)
from ...graph.opsets import PER_AXIS_OPSET
from ...graph.program import Program
from ...graph.rule import Replacement
from ...targets.operators import F32
from ..convolutions.upsampling import repeats
from .exemptions import KEPT_FLOAT
from .recipes import Range, Recipe
from .weights import Matrix

_FEWEST_WEIGHTS = 64
_ONE = np.float32(1)


def find_convolutions(program: Program) -> dict[ir.Node, Matrix]:
    """CUDA has no QLinearConv, and JSEP computes the DequantizeLinear after it in unsigned arithmetic."""
    return {
        node: Matrix(weight, 0)
        for node in (program.graph if program.target.is_tuned_for_cpu else ())
        if op(node) == "Conv"
        and not KEPT_FLOAT.get(node)
        and (tensor := facts.fact(weight := operands(node)[1]).tensor) is not None
        and tensor.dtype == F32
        and tensor.size >= _FEWEST_WEIGHTS
        and is_private(weight)
        and not facts.is_fixed(node.inputs[0])
        and (optional(node, 2) is None or facts.is_constant(node.inputs[2]))
    }


def rectified(value: ir.Value) -> ir.Value:
    """After its ReLU, if nothing else reads it. A range that starts at 0 does the ReLU's work."""
    reader = sole_consumer(value)
    return reader.outputs[0] if reader and op(reader) == "Relu" and reader.graph is value.graph else value


class Convolutions:
    def __init__(self, recipes: dict[ir.Node, Recipe]) -> None:
        self._recipes = recipes
        self._wanted = {operands(node)[0]: recipe.ranges[0] for node, recipe in recipes.items() if recipe.ranges}
        self._stored: dict[ir.Value, tuple[ir.Value, Range]] = {}  # for each dequantized value, its integers

    def convolve(self, g: Builder, node: ir.Node) -> Replacement | None:
        """Convolves 8-bit integers."""
        if (recipe := self._recipes.get(node)) is None or recipe.ranges is None:
            return None
        (x, weight, *_), bias, (before, after) = operands(node), optional(node, 2), recipe.ranges
        result = rectified(node.outputs[0])
        if result is not node.outputs[0] and after.zero_point:
            result = node.outputs[0]
        channels, depth, *taps = map(facts.static, facts.shape(weight))
        steps = recipe.codes().scales[:, 0]
        codes = g.lazy(
            lambda: np.moveaxis(recipe.codes().codes.reshape(channels, *taps, depth), -1, 1),
            ir.DataType.INT8,
            (channels, depth, *taps),
            f"{weight.name}.int8",
        )
        integers = g.op(
            "QLinearConv",
            *(self._integers(g, x, before), _ONE, np.uint8(before.zero_point)),
            *(codes, steps / after.scales, np.int8(0)),
            *(_ONE, np.uint8(after.zero_point)),
            bias and np.rint(facts.array(bias) / steps).astype(np.int32),
            **node.attributes,
        )
        return {result: self._floats(g, integers, after)}

    def pool(self, g: Builder, node: ir.Node) -> Replacement | None:
        """The largest value has the largest code."""
        if (stored := self._stored.get(operands(node)[0])) is None or not only_first_output_used(node):
            return None
        return self._floats(g, g.copy(node, stored[0]), stored[1]) if node.outputs[0] in self._wanted else None

    def add(self, g: Builder, node: ir.Node) -> Replacement | None:
        """In the form that the runtime fuses into QLinearAdd, which takes one scale for each operand."""
        result = rectified(node.outputs[0])
        terms = [self._stored[value] for value in operands(node) if value in self._stored]
        if len(terms) < 2 or (total := self._wanted.get(result)) is None:
            return None
        if any(term.scales.shape != total.scales.shape for _, term in terms):
            return None
        ratios = [term.scales / total.scales for _, term in terms]
        is_proportional = all(np.allclose(ratio, ratio[0], rtol=1e-5, atol=0) for ratio in ratios)
        same_rank = len({facts.known_rank(value) for value in (*operands(node), result)} - {None}) == 1
        if not is_proportional or not same_rank or (producer(result, "Relu") and total.zero_point):
            return None
        floats = (
            g.DequantizeLinear(integers, ratio[0], np.uint8(term.zero_point))
            for (integers, term), ratio in zip(terms, ratios)
        )
        return {result: self._floats(g, g.QuantizeLinear(g.Add(*floats), _ONE, np.uint8(total.zero_point)), total)}

    def _integers(self, g: Builder, x: ir.Value, wanted: Range) -> ir.Value:
        if (stored := self._stored.get(x)) is not None and stored[1] is wanted:
            return stored[0]
        if (resize := private_producer(x, "Resize")) and _only_repeats(resize):
            return g.copy(resize, self._integers(g, operands(resize)[0], wanted), *resize.inputs[1:])
        return _by_channel(g, "QuantizeLinear", x, wanted)

    def _floats(self, g: Builder, integers: ir.Value, stored: Range) -> ir.Value:
        floats = _by_channel(g, "DequantizeLinear", integers, stored)
        self._stored[floats] = integers, stored
        return floats


def _by_channel(g: Builder, name: str, x: ir.Value, stored: Range) -> ir.Value:
    """The runtime may put the channels last here, where a scale for each is 15 times as slow. Reshapes prevent that."""
    # With three axes no Reshape would remain, so the scales get a node of their own.
    if facts.known_rank(x) == 3 or g.program.ceiling < PER_AXIS_OPSET:
        settings, scales = (_ONE, np.uint8(stored.zero_point)), stored.scales.reshape(-1, *[1] * (facts.rank(x) - 2))
        return g.op(name, g.Div(x, scales), *settings) if facts.is_float(x) else g.Mul(g.op(name, x, *settings), scales)
    flat = g.Reshape(x, [0, 0, -1])
    zero_points = np.full(len(stored.scales), stored.zero_point, np.uint8)
    return g.Reshape(g.op(name, flat, stored.scales, zero_points, axis=1), g.Shape(x))


def _only_repeats(resize: ir.Node) -> bool:
    try:
        return facts.rank(resize.outputs[0]) == 4 and bool(repeats(resize))
    except Refusal:
        return False
