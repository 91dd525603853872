"""Lays out the codes of a recipe as the target's operators read them."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from .recipes import Recipe
from .rounding import Codes
from .schemes import Scheme
from .weights import Matrix


class Packed(NamedTuple):
    """The codes are (channels, depth) or (channels, blocks, block), and the others lack the last axis.

    Unsigned codes are offset by half their range, and at 4 bits each byte holds two, the first in its low half. No
    operator rearranges the standard's int4 type, so codes of that type are (depth, channels).
    """

    scheme: Scheme
    depth: int
    codes: ir.Value
    scales: ir.Value
    zero_points: ir.Value | None


class Packer:
    """Stores each matrix once, however many nodes read it."""

    def __init__(self) -> None:
        self._made: dict[Matrix, Packed] = {}
        self._latest = functools.lru_cache(maxsize=1)(_codes)  # codes and scales are written one after another

    def __call__(self, g: Builder, matrix: Matrix, recipe: Recipe) -> Packed:
        if matrix not in self._made:
            self._made[matrix] = self._pack(g, matrix, recipe)
        return self._made[matrix]

    def _pack(self, g: Builder, matrix: Matrix, recipe: Recipe) -> Packed:
        scheme, channels, depth, name = recipe.scheme, matrix.channels, matrix.depth, matrix.stored.name
        rows = (channels, -(-depth // scheme.block)) if scheme.block else (channels,)
        size, bits = scheme.block or depth, scheme.bits
        is_unsigned = bool(scheme.block) and not g.program.target.standard_only
        dtype = ir.DataType.UINT8 if is_unsigned else ir.DataType.INT8 if bits == 8 else ir.DataType.INT4

        def stored(codes: np.ndarray) -> np.ndarray:
            return unsigned(codes, bits) if is_unsigned else codes

        def codes() -> np.ndarray:
            if dtype == ir.DataType.INT4:
                return self._latest(recipe).codes.T.astype(dtype.numpy())
            return stored(np.pad(self._latest(recipe).codes, [(0, 0), (0, -depth % size)]).reshape(*rows, size))

        def scales() -> np.ndarray:
            return self._latest(recipe).scales.reshape(rows).astype(scale_type)

        def zero_points() -> np.ndarray:
            return stored(np.reshape(self._latest(recipe).zero_points, rows))  # type: ignore[arg-type]

        # WebGPU needs an optional feature for any tensor in float16.
        scale_type = np.dtype(np.float32 if g.program.target.in_browser else recipe.scale_type)
        code_shape = (depth, channels) if dtype == ir.DataType.INT4 else (*rows, size * bits // 8)
        zero_shape = (*rows[:-1], -(-rows[-1] * bits // 8))
        return Packed(
            scheme,
            depth,
            g.lazy(codes, dtype, code_shape, f"{name}.int{bits}"),
            g.lazy(scales, ir.DataType.from_numpy(scale_type), rows, f"{name}.scales"),
            None if scheme.symmetric else g.lazy(zero_points, dtype, zero_shape, f"{name}.zero_points"),
        )


def unsigned(codes: np.ndarray, bits: int) -> np.ndarray:
    """int8 codes as ONNX Runtime's block operators store them, along the last axis."""
    offset = codes.view(np.uint8) + np.uint8(1 << bits - 1)
    if bits == 8:
        return offset
    even = np.pad(offset, [*[(0, 0)] * (codes.ndim - 1), (0, codes.shape[-1] % 2)])
    return even[..., ::2] | even[..., 1::2] << 4


def side_by_side(g: Builder, parts: list[Packed]) -> Packed:
    if len(parts) == 1:
        return parts[0]
    widest = max((facts.dtype(part.scales) for part in parts), key=lambda dtype: dtype.itemsize)
    return parts[0]._replace(
        codes=g.Concat(*(part.codes for part in parts), axis=0),
        scales=g.Concat(*(g.cast(part.scales, widest) for part in parts), axis=0),
        zero_points=parts[0].zero_points and g.Concat(*(part.zero_points for part in parts), axis=0),
    )


def _codes(recipe: Recipe) -> Codes:
    return recipe.codes()
