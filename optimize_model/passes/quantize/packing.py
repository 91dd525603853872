"""Lays out the codes of a recipe as the target's operators read them."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ...graph.builder import Builder
from .recipes import Recipe
from .rounding import Codes
from .weights import Matrix, Rounded


class Packer:
    """Stores each matrix once, however many nodes read it."""

    def __init__(self) -> None:
        self._made: dict[Matrix, Rounded] = {}
        self._latest = functools.lru_cache(maxsize=1)(_codes)  # codes and scales are written one after another

    def __call__(self, g: Builder, matrix: Matrix, recipe: Recipe) -> Rounded:
        if matrix not in self._made:
            self._made[matrix] = self._pack(g, matrix, recipe)
        return self._made[matrix]

    def _pack(self, g: Builder, matrix: Matrix, recipe: Recipe) -> Rounded:
        bits, block, channels = recipe.form.bits, recipe.form.block, matrix.channels
        rows = (channels, -(-matrix.depth // block)) if block else (channels,)
        scales = g.lazy(
            lambda: self._latest(recipe).scales.reshape(rows),
            ir.DataType.from_numpy(np.dtype(recipe.scale_type)),
            rows,
            f"{matrix.stored.name}.scales",
        )
        name, size = f"{matrix.stored.name}.int{bits}", block or matrix.depth

        def signed() -> np.ndarray:
            return np.pad(self._latest(recipe).codes, [(0, 0), (0, -matrix.depth % size)]).reshape(*rows, size)

        def unsigned() -> np.ndarray:
            codes = signed().view(np.uint8) + np.uint8(1 << bits - 1)
            return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4

        def turned() -> np.ndarray:
            return self._latest(recipe).codes.T.astype(ir.DataType.INT4.numpy())

        if block and not g.program.target.standard_only:
            return Rounded(g.lazy(unsigned, ir.DataType.UINT8, (*rows, size * bits // 8), name), scales, None, bits)
        if bits == 4:
            return Rounded(g.lazy(turned, ir.DataType.INT4, (matrix.depth, channels), name), scales, None, bits, block)
        return Rounded(g.lazy(signed, ir.DataType.INT8, (*rows, size), name), scales, None)


def _codes(recipe: Recipe) -> Codes:
    return recipe.codes()
