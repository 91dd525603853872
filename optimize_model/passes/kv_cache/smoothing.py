"""Rescales each channel of the keys and values so that its integer step is 1. The queries and the result undo it.

Loud channels then cost the quiet ones no precision, and the kernel can use its faster form with one scale.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.linear import without_bias
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, is_private, maker_of, op, operands, optional, private_producer, producer
from ...graph.ops import RESHAPES

_LARGEST_CODE = 127
_HEADROOM = 1.1  # over the largest value that calibration saw
_QUIETEST = 1 / 8  # of a head's median; a channel that was silent in calibration may not stay so
_COSINES = {"RotaryEmbedding": 1, "ms.RotaryEmbedding": 2}
# The inputs of each quantized product that hold its columns' scales and their bias.
_PRODUCTS = {"ms.DynamicQuantizeMatMul": (2, 4), "ms.MatMulIntegerToFloat": (3, 6), "ms.MatMulNBits": (2, 5)}


class Steps(NamedTuple):
    """Each is (KV heads, head size)."""

    key: np.ndarray
    value: np.ndarray


def steps_of(node: ir.Node, key_peaks: np.ndarray, value_peaks: np.ndarray) -> Steps:
    """`node` is a GroupQueryAttention, whose heads may have been padded since the peaks were measured."""
    size = facts.width(operands(node)[3])
    keys, values = (np.pad(peaks, [(0, 0), (0, size - peaks.shape[1])]) for peaks in (key_peaks, value_peaks))
    # RoPE turns a pair's length into either channel at some position, and commutes only with one factor for both.
    first, second = _rotated_pairs(node)
    keys[:, first] = keys[:, second] = np.hypot(keys[:, first], keys[:, second]) / _HEADROOM
    return Steps(_steps(keys), _steps(values))


def _steps(peaks: np.ndarray) -> np.ndarray:
    floored = np.maximum(peaks, _QUIETEST * np.median(peaks, axis=1, keepdims=True))
    return np.where(floored > 0, floored, 1).astype(np.float64) * _HEADROOM / _LARGEST_CODE


def _rotated_pairs(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    pairs, interleaved, keys = 0, 0, optional(node, 1)
    while (step := producer(keys, "Pad", *RESHAPES)) is not None:
        keys = step.inputs[0]
    if attribute(node, "do_rotary"):
        pairs, interleaved = facts.width(operands(node)[7]), attribute(node, "rotary_interleaved")
    elif (turn := producer(keys, *_COSINES)) is not None:
        pairs, interleaved = facts.width(operands(turn)[_COSINES[op(turn)]]), attribute(turn, "interleaved")
    index = np.arange(pairs)
    return (2 * index, 2 * index + 1) if interleaved else (index, index + pairs)


def _for_each_query_head(node: ir.Node, steps: np.ndarray) -> np.ndarray:
    return np.repeat(steps, attribute(node, "num_heads") // len(steps), axis=0).ravel()


def in_steps(g: Builder, node: ir.Node, steps: Steps) -> list[ir.Value | None]:
    """The node's queries, keys and values, which may be packed."""
    factors = [_for_each_query_head(node, steps.key), 1 / steps.key.ravel(), 1 / steps.value.ravel()]
    if optional(node, 1) is None:
        return [_scaled(g, operands(node)[0], np.concatenate(factors)), None, None]
    return [_scaled(g, value, factor) for value, factor in zip(operands(node), factors)]


def from_steps(g: Builder, node: ir.Node, steps: Steps, result: ir.Value) -> ir.Value:
    return g.Mul(result, g.constant(_for_each_query_head(node, steps.value), ir.DataType.FLOAT))


def _scaled(g: Builder, value: ir.Value, factors: np.ndarray) -> ir.Value:
    """A quantized product takes the factors into its scales. A float one gets them from the tidying rules."""
    by_column, (unbiased, bias) = g.constant(factors, facts.dtype(value)), without_bias(value)
    if bias is not None and is_private(value):
        return g.Add(_scaled(g, unbiased, factors), g.Mul(bias, by_column))
    if (by_row := private_producer(value, "Mul")) is not None and facts.shape(operands(by_row)[1])[-1:] == (1,):
        return g.Mul(_scaled(g, operands(by_row)[0], factors), operands(by_row)[1])
    if private_producer(value, *_PRODUCTS) is None:
        return g.Mul(value, by_column)
    product = maker_of(value)
    inputs = list(product.inputs)
    for slot in _PRODUCTS[op(product)]:
        if (old := optional(product, slot)) is not None:
            dims = facts.shape(old)
            if dims[:1] != factors.shape:
                return g.Mul(value, by_column)
            inputs[slot] = g.Mul(old, g.constant(factors.reshape(-1, *[1] * (len(dims) - 1)), facts.dtype(old)))
    return g.copy(product, *inputs)
