"""Rounds weights to 8 bits without calibration, one at a time while the model is written."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...storage import release

_CHUNK = 1 << 20  # elements rounded at a time


@dataclass(frozen=True)
class Grid:
    """The integers that weights are rounded to, and how many weights of a channel share a scale."""

    dtype: ir.DataType
    low: int
    high: int
    block: int | None = None  # None for all of them
    symmetric: bool = False  # the zero point is the middle of the range, as kernels assume where they are given none


# Without VNNI, x86 adds two products of an activation (up to 255) and a weight in 16 bits, and saturates.
CHANNELS = Grid(ir.DataType.INT8, -64, 64)
ROWS = Grid(ir.DataType.UINT8, 0, 255)
# The CPU rounds activations in the same blocks. At 32, SmolLM2 keeps 95.4% of its next tokens; at 16, 96.9%.
BLOCKS = Grid(ir.DataType.UINT8, 0, 255, block=16)
# CUDA has a fast GEMM for this form alone. For any other, a prompt dequantizes the whole weight in each run.
GPU_BLOCKS = Grid(ir.DataType.UINT8, 1, 255, block=32, symmetric=True)


@dataclass(frozen=True)
class Matrix:
    """A stored weight, read as channels: the columns of a product's result, or the rows of a table."""

    stored: ir.Value
    channel_axis: int

    @property
    def channels(self) -> int:
        return facts.static(facts.shape(self.stored)[self.channel_axis])

    @property
    def depth(self) -> int:
        return math.prod(map(facts.static, facts.shape(self.stored))) // self.channels

    def read(self) -> np.ndarray:
        """(channels, depth). A convolution's input channels come last, as its kernel multiplies them."""
        tensor = facts.fact(self.stored).tensor
        assert tensor is not None
        weights = np.moveaxis(np.moveaxis(tensor.numpy(), self.channel_axis, 0), 1, -1).astype(np.float32)
        release(tensor)
        return weights.reshape(self.channels, -1)

    def as_stored(self, weights: np.ndarray) -> np.ndarray:
        """The inverse of `read`."""
        dims = list(map(facts.static, facts.shape(self.stored)))
        dims.insert(0, dims.pop(self.channel_axis))
        turned = np.moveaxis(weights.reshape(dims[0], *dims[2:], dims[1]), -1, 1)
        return np.ascontiguousarray(np.moveaxis(turned, 0, self.channel_axis))


class Rounded(NamedTuple):
    """`(codes - zero_points) * scales`. The codes are (channels, depth) or (channels, blocks, block), and the others
    lack the last axis. Without zero points, int8 codes are centred on 0, and uint8 codes on their middle."""

    codes: ir.Value
    scales: ir.Value
    zero_points: ir.Value | None
    bits: int = 8
    """At 4, each byte holds two codes, the first in its low half."""
    int4_block: int | None = None
    """Set where the codes have the standard's int4 type. No operator rearranges that, so they are (depth, channels)."""


class Rounder:
    """Gives each matrix one rounded form, however many nodes read it."""

    def __init__(self) -> None:
        self._made: dict[Matrix, Rounded] = {}
        self._latest = functools.lru_cache(maxsize=1)(_round)  # the three parts are written one after another

    def __call__(self, g: Builder, matrix: Matrix, grid: Grid) -> Rounded:
        if matrix not in self._made:
            dims = _code_shape(matrix, grid)
            parts = [
                ("int8", grid.dtype, dims),
                ("scales", facts.dtype(matrix.stored), dims[:-1]),
                ("zero_points", grid.dtype, dims[:-1]),
            ]
            codes, scales, zero_points = (
                g.lazy(functools.partial(self._part, matrix, grid, index), dtype, shape, f"{matrix.stored.name}.{name}")
                for index, (name, dtype, shape) in enumerate(parts)
            )
            self._made[matrix] = Rounded(codes, scales, zero_points)
        return self._made[matrix]

    def _part(self, matrix: Matrix, grid: Grid, index: int) -> np.ndarray:
        return self._latest(matrix, grid)[index]


def _code_shape(matrix: Matrix, grid: Grid) -> tuple[int, ...]:
    if grid.block is None:
        return matrix.channels, matrix.depth
    return matrix.channels, -(-matrix.depth // grid.block), grid.block


def _round(matrix: Matrix, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    tensor, dims = facts.fact(matrix.stored).tensor, _code_shape(matrix, grid)
    assert tensor is not None
    weights = np.moveaxis(tensor.numpy(), matrix.channel_axis, -1)
    codes, zero_points = np.empty(dims, grid.dtype.numpy()), np.empty(dims[:-1], grid.dtype.numpy())
    scales = np.empty(dims[:-1], weights.dtype)
    step = max(_CHUNK // matrix.depth, 1)
    for start in range(0, matrix.channels, step):
        chunk = slice(start, start + step)
        for whole, part in zip((codes, scales, zero_points), _round_columns(weights[:, chunk], grid)):
            whole[chunk] = np.moveaxis(part, -1, 0).reshape(whole[chunk].shape)
    release(tensor)
    return codes, scales, zero_points


def _round_columns(weights: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The channels come last here, where NumPy is fastest. Each range includes 0, so that zeros stay zeros."""
    depth, channels = weights.shape
    block = grid.block or depth
    blocks = np.zeros((-(-depth // block), block, channels), np.float32)
    blocks.reshape(-1, channels)[:depth] = weights
    least, most = blocks.min(1, keepdims=True, initial=0), blocks.max(1, keepdims=True, initial=0)
    if grid.symmetric:
        most = np.maximum(most, -least)
        least = -most
    with np.errstate(all="ignore"):  # a weight that is not finite gives a scale that is not
        spans = np.where(most == least, 1, most - least)
        # Rounded up in the weight's own type: a scale is never 0, and never too small for its range.
        scales = (spans / (grid.high - grid.low)).astype(weights.dtype)
        scales = np.nextafter(scales, np.array(np.inf, weights.dtype))
        steps = scales.astype(np.float32)
        zero_points = (
            np.full_like(steps, (grid.low + grid.high) / 2) if grid.symmetric else np.rint(grid.low - least / steps)
        )
        codes = np.clip(np.rint(blocks / steps) + zero_points, grid.low, grid.high)
        return codes.astype(grid.dtype.numpy()), scales, zero_points.astype(grid.dtype.numpy())
