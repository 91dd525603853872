"""The static ranges of the tensors around convolutions, and what they cost each convolution."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, operands, producer
from ...passes.quantize.convolutions import rectified
from ...passes.quantize.plan import connected
from ...passes.quantize.recipes import Range
from ...passes.quantize.schemes import STATIC
from .estimates import PASS, floored, rounding_variances
from .layers import Choice, Kind, Weight
from .statistics import Statistics

# How much of a channel's size its scale follows. The rest is headroom for quiet channels, and spares the next weight.
_INPUT_STRENGTH, _OUTPUT_STRENGTH = 0.7, 0.85
_HEADROOM = 1.2  # Clipping a value that calibration did not see costs far more than coarser steps.
_CONVERSION_PASSES = 6  # to or from integers, with the change of layout


def ends(node: ir.Node) -> tuple[ir.Value, ir.Value]:
    return operands(node)[0], rectified(node.outputs[0])


class Ranges:
    def __init__(self, convolutions: Iterable[ir.Node], statistics: Mapping[ir.Value, Statistics]) -> None:
        self._statistics, self._ranges = statistics, dict[ir.Value, Range]()
        inputs, self._outputs = (set(side) for side in zip(*map(ends, convolutions)))
        self._sources = {value: self._integer_sources(value) for value in statistics if value in inputs}
        self._needed = inputs | {source for sources in self._sources.values() for source in sources}
        # The terms of a sum need proportional scales, to be added as integers.
        for group in connected([value, *self._sources.get(value, ())] for value in statistics):
            spans = [floored(np.maximum(statistics[value].most, -statistics[value].least)) for value in group]
            shares = np.max([span / span.max() for span in spans], axis=0)
            pattern = shares ** (_OUTPUT_STRENGTH if inputs.isdisjoint(group) else _INPUT_STRENGTH)
            self._ranges |= {value: _fitted(statistics[value], pattern) for value in group}
        for value, sources in self._sources.items():
            if len(sources) == 1:  # pooling keeps the range
                self._ranges[value] = self._ranges[sources[0]]

    def _integer_sources(self, value: ir.Value) -> list[ir.Value]:
        relu = producer(value, "Relu")
        maker = producer(value, "MaxPool") or producer(relu.inputs[0] if relu else value, "Add")
        sources = list(operands(maker)) if maker else []
        channels = {self._statistics[item].most.shape for item in (value, *sources) if item in self._statistics}
        return sources if len(channels) == 1 and all(source in self._statistics for source in sources) else []

    def choose(self, weight: Weight) -> None:
        (node,), (matrix,) = weight.products, weight.matrices
        x, y = ends(node)
        before, after, inputs = self._ranges[x], self._ranges[y], self._statistics[x]
        weights, scales = matrix.read(), by_weight(node, before.scales, matrix.channels, matrix.depth)
        energy = by_weight(node, inputs.energy(), matrix.channels, matrix.depth)
        weight.rows, weight.energy = self._statistics[y].rows, inputs.energy()
        levels = (energy / np.square(scales)).mean(axis=0)
        error = rounding_variances((weights * scales).T, STATIC) @ levels / 2
        errors: dict[Kind, float] = {
            "weights": float(error + np.square(after.scales).sum() / 12),
            # The convolution that wrote the integers has paid for them.
            "activations": 0.0 if x in self._outputs else float(np.square(weights * scales).sum() / 12),
        }
        converted = 0 if x in self._outputs or self._sources[x] else inputs.rows * len(before.scales)
        converted += 0 if y in self._needed else weight.rows * matrix.channels
        time = STATIC.time + PASS * _CONVERSION_PASSES * converted / (weight.rows * weight.size)
        weight.choices = [Choice(STATIC, time, errors, ranges=(before, after))]


def by_weight(node: ir.Node, by_input: np.ndarray, channels: int, depth: int) -> np.ndarray:
    """A figure of each input channel, spread to broadcast against a convolution's (channels, depth)."""
    groups = attribute(node, "group", 1)
    spread = np.tile(by_input.reshape(groups, -1), depth * groups // len(by_input))
    return spread if groups == 1 else spread.repeat(channels // groups, axis=0)


def _fitted(statistics: Statistics, pattern: np.ndarray) -> Range:
    low, high = (statistics.least / pattern).min(initial=0), (statistics.most / pattern).max(initial=1e-12)
    step = _HEADROOM * (high - low) / (254 if low else 255)
    return Range((pattern * step).astype(np.float32), int(np.ceil(-_HEADROOM * low / step)))
