"""Hadamard rotations of groups of channels. They spread a loud channel over its group, whichever one it is (QuaRot).

A product is unchanged if its input and its weight are rotated alike, and both then round with a smaller error.
"""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import op, operands
from ...graph.ops import LAYOUT

_ROWS_AT_ONCE = 256
GELUS = ("Gelu", "ms.Gelu", "ms.FastGelu", "ms.QuickGelu")
_MOVES = LAYOUT | {"Cast", "Gather", "Slice"}
# Attention averages its values, and a plain activation has no gain or gate that could make one channel loud.
_EVEN_CHANNELS = {"ConcatFromSequence", *GELUS, "Relu", "Sigmoid", "Tanh"}


@functools.cache
def hadamard(size: int) -> np.ndarray:
    """Orthogonal. The rows have Rudin-Shapiro signs, or a mean that all channels share would gather in one."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    flips = [[(-1) ** (row & row >> 1).bit_count()] for row in range(size)]
    return (np.multiply(signs, flips) / np.sqrt(size)).astype(np.float32)


def rotated(rows: np.ndarray, size: int | None) -> np.ndarray:
    """Each row. Signed sums in float64 are exact, so the bytes do not depend on the machine's BLAS."""
    if not size:
        return rows
    result, signs = np.empty(rows.shape, np.result_type(rows, np.float32)), np.sign(hadamard(size), dtype=np.float64)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE]
        result[start : start + _ROWS_AT_ONCE] = (part.reshape(-1, size) @ signs).reshape(part.shape) / np.sqrt(size)
    return result


def rotate(g: Builder, x: ir.Value, size: int | None, *, back: bool = False) -> ir.Value:
    if not size:
        return x
    *rows, _ = dims = facts.shape(x)
    matrix = g.constant(hadamard(size).T if back else hadamard(size), facts.dtype(x), "hadamard")
    return g.reshape(g.MatMul(g.reshape(x, (*rows, facts.width(x) // size, size)), matrix), dims)


def is_rotation(weight: ir.Value) -> bool:
    size = facts.width(weight)
    is_candidate = facts.is_constant(weight) and facts.shape(weight) == (size, size) and size <= 256
    return is_candidate and np.allclose(np.abs(facts.array(weight)), size**-0.5, rtol=1e-3, atol=0)


def may_have_loud_channels(x: ir.Value) -> bool:
    while (node := x.producer()) is not None and op(node) in _MOVES:
        x = operands(node)[0]
    return node is None or not (op(node) in _EVEN_CHANNELS or "Attention" in node.op_type)
