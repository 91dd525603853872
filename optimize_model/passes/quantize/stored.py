"""Weights that no integer kernel reads. They are stored in 8 bits, and the runtime expands them once, as it loads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, attributes, op, operands
from ...graph.program import Program
from ...graph.rule import Replacement
from ...storage import release
from ...targets.operators import F16, F32
from .exemptions import KEPT_FLOAT
from .plan import MIN_SIDE
from .rotation import is_rotation
from .rounding import Codes, round_weights
from .schemes import PER_BATCH, WEIGHTS_ONLY, Scheme

READERS = ("MatMul", "Gemm", "LSTM", "GRU", "RNN", "Conv", "ConvTranspose")
Axes = tuple[int, ...]


def find_stored(program: Program) -> dict[ir.Value, Axes]:
    """Each weight with the axes that its readers sum over. Those of the plain products are the plan's."""
    found: dict[ir.Value, dict[tuple[ir.Node, int], Axes]] = {}
    for node in program.graph.all_nodes():
        for slot, axes in _weights_of(program, node) if op(node) in READERS and not KEPT_FLOAT.get(node) else ():
            found.setdefault(operands(node)[slot], {})[node, slot] = axes
    return {
        weight: axes
        for weight, uses in found.items()
        if set(uses) == set(weight.uses()) and len(kinds := set(uses.values())) == 1
        for axes in kinds
        if _is_worthwhile(weight, axes)
    }


def _weights_of(program: Program, node: ir.Node) -> Iterator[tuple[int, Axes]]:
    name = op(node)
    for slot, weight in enumerate(node.inputs[:3]):
        if weight is None or not facts.is_constant(weight) or (rank := facts.rank(weight)) < 2:
            continue
        if name in ("LSTM", "GRU", "RNN"):
            yield slot, (2,)
        elif name == "MatMul" and (slot == 0 or rank > 2):
            yield slot, (rank - 1 - slot,)
        elif name == "Gemm" and slot == 0:
            yield slot, (1 - attribute(node, "transA", 0),)
        # Elsewhere the passes that follow rearrange a convolution's weight, and calibration gives it a faster kernel.
        elif name.startswith("Conv") and slot == 1 and program.target.in_browser:
            yield slot, (int(name == "Conv"), *range(2, rank))


def _is_worthwhile(weight: ir.Value, axes: Axes) -> bool:
    *_, rows, columns = dims = list(map(facts.static, facts.shape(weight)))
    depth = math.prod(dims[axis] for axis in axes)
    sides = (depth, math.prod(dims) // max(depth, 1)) if len(axes) > 1 else (rows, columns)
    return facts.dtype(weight) in (F32, F16) and min(sides) >= MIN_SIDE and not is_rotation(weight)


@dataclass
class StoredWeights:
    weights: dict[ir.Value, Axes]
    scheme: Scheme
    """Of the products."""
    used: dict[ir.Value, Scheme] = field(default_factory=dict)
    _made: dict[ir.Value, tuple[ir.Value, ir.Value]] = field(default_factory=dict)

    def replace(self, g: Builder, node: ir.Node) -> Replacement | None:
        """Reads a weight that is stored as integers."""
        if not any(value in self.weights for value in node.inputs):
            return None
        wanted = [value.name != "" for value in node.outputs]
        if self._has_integer_kernel(g, node):
            return g.multi("ms.DynamicQuantizeLSTM", wanted, *self._lstm_inputs(g, node), **_lstm_settings(node))
        inputs = [self._expanded(g, value) if value in self.weights else value for value in node.inputs]
        return g.multi(op(node), wanted, *inputs, **attributes(node))

    def _has_integer_kernel(self, g: Builder, node: ir.Node) -> bool:
        """DynamicQuantizeLSTM has one range for the whole batch, so it is for the scheme that allows that."""
        target, weights = g.program.target, operands(node)[1:3]
        if op(node) != "LSTM" or self.scheme.activations != "batch" or attribute(node, "layout", 0):
            return False
        is_own = all(w in self.weights and facts.dtype(w) == F32 and len(w.uses()) == 1 for w in weights)
        return is_own and target.has("ms.DynamicQuantizeLSTM")

    def _lstm_inputs(self, g: Builder, node: ir.Node) -> list[ir.Value | None]:
        inputs, settings = [*node.inputs, *[None] * (8 - len(node.inputs))], []
        for slot in (1, 2):
            codes, scales = self._rounded(g, operands(node)[slot], PER_BATCH)
            inputs[slot], scales = g.transpose(codes, [0, 2, 1]), g.Squeeze(scales, [2])
            settings += [scales, g.constant(np.zeros(tuple(map(facts.static, facts.shape(scales))), np.int8))]
        return [*inputs, *settings]

    def _expanded(self, g: Builder, weight: ir.Value) -> ir.Value:
        codes, scales = self._rounded(g, weight, WEIGHTS_ONLY)
        return g.cast(g.Mul(g.cast(codes, F32), scales), facts.dtype(weight))

    def _rounded(self, g: Builder, weight: ir.Value, scheme: Scheme) -> tuple[ir.Value, ir.Value]:
        """In the weight's own layout."""
        if weight not in self._made:
            axes, dims = self.weights[weight], list(map(facts.static, facts.shape(weight)))
            scale_dims = [1 if axis in axes else dim for axis, dim in enumerate(dims)]
            codes = g.lazy(lambda: _round(weight, axes, scheme).codes, ir.DataType.INT8, dims, f"{weight.name}.int8")
            scales = g.lazy(lambda: _round(weight, axes, scheme).scales, F32, scale_dims, f"{weight.name}.scales")
            self._made[weight], self.used[weight] = (codes, scales), scheme
        return self._made[weight]


def _lstm_settings(node: ir.Node) -> dict[str, object]:
    return {name: found for name, found in attributes(node).items() if name != "layout"}


def _round(weight: ir.Value, axes: Axes, scheme: Scheme) -> Codes:
    tensor, last = facts.fact(weight).tensor, range(-len(axes), 0)
    assert tensor is not None
    moved = np.moveaxis(tensor.numpy(), axes, last)
    channels = moved.shape[: -len(axes)]
    codes, scales, _ = round_weights(moved.reshape(math.prod(channels), -1), scheme, np.float32)
    release(tensor)
    return Codes(np.moveaxis(codes.reshape(moved.shape), last, axes), np.expand_dims(scales.reshape(channels), axes))
