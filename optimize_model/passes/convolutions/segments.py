"""Runs a stack of narrow 1-D convolutions as 2-D ones, on overlapping segments of the signal.

The runtime's direct kernel, which needs no im2col, is only for 2-D convolutions, and its threads share an image by
rows. So each segment becomes a row. Every layer pads a row with zeros as if the signal ended there, which spoils the
samples near its ends; the segments overlap by that much, and those samples are dropped.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.operands import aligned, data_inputs, need_free_rounding, on_data, scaled
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim
from ...graph.nodes import attribute, need, op, operands, optional, private_producer, producer
from ...graph.ops import ELEMENTWISE
from ...graph.rule import Replacement, RuleSet
from .conv_pads import conv_pads
from .tiling_1d import IM2COL_COST
from .usual_sizes import usual_length

rules = RuleSet()

_BLOCK = 16  # channels; the direct kernel takes whole blocks
_MOST_CHANNELS = 128  # on more, im2col costs little
_MIN_LENGTH = 1024
_FOLDING_COST = 300  # in multiplications, for each element that is cut into segments or put back
_SEGMENT_REACHES = 32  # the length of a segment, in overlaps
_MIN_REACH = 16
_MOST_PAIRS = 8  # of segments
_SWAP, _TO_FIRST, _TO_LAST = [0, 2, 1], [0, 3, 1, 2], [0, 2, 3, 1]


class _Reach(NamedTuple):
    """How many samples on either side a result depends on."""

    before: int = 0
    after: int = 0


@rules.on("Conv", *ELEMENTWISE)
def conv_segments(g: Builder, node: ir.Node) -> Replacement | None:
    """Computes a stack of narrow 1-D convolutions as 2-D ones, on overlapping segments of the signal."""
    result = node.outputs[0]
    if not _can_fold(node) or (result.uses() and not result.is_graph_output() and _continues(result)):
        return None
    stack = _stack(node)
    if not (convs := [inner for inner in stack if op(inner) == "Conv"]):
        return None
    length = facts.shape(result)[2]
    sources = dict.fromkeys(value for inner in stack for value in _data(inner) if value.producer() not in stack)
    signals = [value for value in sources if aligned(value, 3)[2] != 1]
    need(usual_length(g, result) >= _MIN_LENGTH, "the signal is short")
    need(all(aligned(value, 3)[2] == length for value in signals), "an operand may broadcast along the signal")
    weights = (facts.array(conv.inputs[1]).shape for conv in convs)
    saved = IM2COL_COST * sum(inputs * taps for _, inputs, taps in weights if taps > 1)
    moved = sum(facts.static(aligned(value, 3)[1]) for value in (*signals, result))
    need(saved >= _FOLDING_COST * moved, "cutting the signal would cost more than it saves")
    for conv in convs:
        need_free_rounding(conv.outputs[0])

    segments = _Segments(g, length, _reach(stack))
    folded = {
        value: segments.cut(value) if value in signals else g.reshape(value, (*aligned(value, 3), 1))
        for value in sources
    }
    for inner in stack:
        folded[inner.outputs[0]] = _on_rows(g, inner, folded)
    return segments.join(folded[result])


def _data(node: ir.Node) -> list[ir.Value]:
    return [operands(node)[0]] if op(node) == "Conv" else list(data_inputs(node))


def _can_fold(node: ir.Node) -> bool:
    known = facts.fact(node.outputs[0]) if op(node) == "Conv" or op(node) in ELEMENTWISE else facts.UNKNOWN
    if known.dtype != ir.DataType.FLOAT or known.fixed or known.shape is None or len(known.shape) != 3:
        return False
    _, channels, length = known.shape
    if not isinstance(channels, int) or channels > _MOST_CHANNELS:
        return False
    if op(node) != "Conv":
        return all(
            facts.fact(value).dtype == known.dtype and facts.fact(value).shape is not None for value in _data(node)
        )
    signal, weight = operands(node)[:2]
    if not facts.is_constant(weight) or attribute(node, "group", 1) != 1 or set(attribute(node, "strides", [1])) != {1}:
        return False
    inputs = facts.static(facts.shape(weight)[1])
    return inputs % _BLOCK == 0 and inputs <= _MOST_CHANNELS and (facts.fact(signal).shape or ())[2:] == (length,)


def _continues(value: ir.Value) -> bool:
    return all(_can_fold(reader) and _length(reader) == facts.shape(value)[2] for reader in value.consumers())


def _length(node: ir.Node) -> Dim:
    return facts.shape(node.outputs[0])[2]


def _stack(last: ir.Node) -> dict[ir.Node, None]:
    """The nodes that serve only this one and can work on segments, in their order."""
    found, pending = {last: None}, [last]
    for reader in pending:
        for value in _data(reader):
            node = value.producer()
            if node is None or node in found or node.graph is not last.graph or value.is_graph_output():
                continue
            serves = all(use.node in found and use.idx < len(_data(use.node)) for use in value.uses())
            if serves and _can_fold(node) and _length(node) == _length(last):
                found[node] = None
                pending.append(node)
    return dict.fromkeys(reversed(pending))


def _own_reach(node: ir.Node) -> _Reach:
    if op(node) != "Conv":
        return _Reach()
    taps, (dilation,) = facts.width(operands(node)[1]), attribute(node, "dilations", [1])
    return _Reach(*conv_pads(node, [dilation * (taps - 1)]))


def _reach(stack: dict[ir.Node, None]) -> _Reach:
    reaches: dict[ir.Value, _Reach] = {}
    for node in stack:
        earlier, own = [reaches.get(value, _Reach()) for value in _data(node)], _own_reach(node)
        total = _Reach(own.before + max(r.before for r in earlier), own.after + max(r.after for r in earlier))
        reaches[node.outputs[0]] = total
    return total


def _on_rows(g: Builder, node: ir.Node, folded: dict[ir.Value, ir.Value]) -> ir.Value:
    """Scales and LeakyRelu get a depthwise convolution: alone, they would make the runtime leave its blocked layout."""
    data = [folded[value] for value in _data(node)]
    if op(node) == "Conv":
        (before, after), (dilation,) = _own_reach(node), attribute(node, "dilations", [1])
        weight = g.Unsqueeze(node.inputs[1], [2])
        return g.Conv(data[0], weight, optional(node, 2), dilations=[1, dilation], pads=[0, before, 0, after])
    if (scale := scaled(node.outputs[0])) is not None:
        return _blocked(g, folded[scale[0]], scale[1])
    if op(node) == "LeakyRelu" and not (
        private_producer(node.inputs[0], "Conv", "Mul", "Div") and producer(data[0], "Conv")
    ):
        data = [_blocked(g, data[0], 1.0)]
    return on_data(g, node, data)


def _blocked(g: Builder, image: ir.Value, factor: float) -> ir.Value:
    channels = facts.static(facts.shape(image)[1])
    if channels % _BLOCK:
        return image if factor == 1 else g.Mul(image, g.scalar(factor, image))
    return g.Conv(image, g.constant(np.full((channels, 1, 1, 1), factor, np.float32), name="scale"), group=channels)


def _rows(g: Builder, signal: ir.Value) -> tuple[ir.Value, int]:
    """The signal with its channels last, and where it starts in that: a crop that came before is not copied."""
    turn = producer(signal, "Transpose")
    crop = producer(turn.inputs[0], "Slice") if turn and facts.permutation(turn) == _SWAP else None
    if crop is not None and facts.sliced_axes(crop) == [1] == facts.slice_steps(crop):
        start = facts.known_scalar(crop.inputs[1])
        if start is not None and start >= 0:
            return operands(crop)[0], int(start)
    return g.transpose(g.reshape(signal, aligned(signal, 3)), _SWAP), 0


class _Segments:
    """The first starts where the signal does and the last ends with it, so that their padding is the signal's own."""

    def __init__(self, g: Builder, length: Dim, reach: _Reach) -> None:
        self.g, self.length, self.reach = g, length, reach
        sizes, overlap = g.sizes, sum(reach)
        pairs = sizes.floor_divide(length, 2 * _SEGMENT_REACHES * max(overlap, _MIN_REACH)) + 1
        self.count = 2 * sizes.minimum(pairs, _MOST_PAIRS)
        self.step = sizes.floor_divide(sizes.maximum(length - overlap, 0), self.count) + 1
        self.size = sizes.minimum(self.step + overlap, length)
        steps = g.Mul(g.range(0, self.count), g.size_scalar(self.step))
        self.starts = g.Min(steps, g.size_scalar(length - self.size))

    def cut(self, signal: ir.Value) -> ir.Value:
        """(B, C, L) as (B, C, segments, size). The runtime merges the last Transpose with its own change of layout."""
        g = self.g
        positions = g.Add(g.Unsqueeze(self.starts, [1]), g.range(0, self.size))
        rows, offset = _rows(g, signal)
        positions = g.Add(positions, g.constant(offset)) if offset else positions
        image = g.transpose(g.Gather(rows, positions, axis=1), _TO_FIRST)
        return _blocked(g, image, 1.0) if len(signal.uses()) > 1 else image

    def join(self, image: ir.Value) -> ir.Value:
        g = self.g
        batch, channels, count, size = facts.shape(image)
        samples = g.range(0, self.length)
        segment = g.Div(g.Sub(samples, g.constant(self.reach.before)), g.size_scalar(self.step))
        segment = g.Clip(segment, g.constant(0), g.size_scalar(self.count - 1))
        shifts = g.Sub(g.Mul(g.range(0, self.count), g.size_scalar(self.size)), self.starts)
        rows = g.reshape(g.transpose(image, _TO_LAST), [batch, count * size, channels])
        return g.transpose(g.Gather(rows, g.Add(samples, g.Gather(shifts, segment)), axis=1), _SWAP)
