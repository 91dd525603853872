"""Rounds each weight to the form that was chosen for it, with its layer's Hessian. Both wait on disk."""

from __future__ import annotations

import functools
import itertools
import pickle
from pathlib import Path

import numpy as np

from ...graph import facts
from ...graph.nodes import attribute, optional
from ...passes.quantize.recipes import Recipe, Smoothing
from ...passes.quantize.rotation import rotated
from ...passes.quantize.rounding import Codes, Compensation, chunks, round_columns, round_weights, scale_type, steps
from ...passes.quantize.weights import Matrix
from .experts import ExpertBlock
from .layers import Choice, Weight
from .ranges import by_weight
from .statistics import Moments


class Rounder:
    def __init__(self, folder: Path) -> None:
        self._files = (folder / f"{number}.npz" for number in itertools.count())
        self._hessians: dict[Weight, Path] = {}
        self.experts: dict[Weight, ExpertBlock] = {}
        self._made: dict[tuple[Matrix, int], Recipe] = {}
        self._compensation = functools.lru_cache(maxsize=1)(_compensation)

    def keep(self, weights: list[Weight], moments: Moments, sizes: np.ndarray) -> None:
        """`sizes` are those of each input's weights."""
        with (file := next(self._files)).open("wb") as opened:
            pickle.dump((moments, sizes), opened, pickle.HIGHEST_PROTOCOL)
        self._hessians |= dict.fromkeys(weights, file)

    def recipe(self, weight: Weight, matrix: Matrix, choice: Choice) -> Recipe | None:
        if choice.scheme is None:
            return None
        if (key := (matrix, id(choice))) not in self._made and weight in self.experts:
            self._made[key] = self.experts[weight].recipe(matrix, choice.scheme, next(self._files))
        if key not in self._made:
            smoothing, bias = choice.smoothing, None
            if smoothing and smoothing.centre is not None:
                with matrix.mapped() as weights:
                    bias = weights @ smoothing.centre
            codes = (self._convolution if choice.ranges else self._product)(weight, matrix, choice)
            np.savez(file := next(self._files), *(part for part in codes if part is not None))
            stored = functools.partial(_load, file)
            self._made[key] = Recipe(choice.scheme, stored, codes.scales.dtype.type, smoothing, bias, choice.ranges)
        return self._made[key]

    def _product(self, weight: Weight, matrix: Matrix, choice: Choice) -> Codes:
        scheme, parts, compensation, importance = choice.scheme, [], None, None
        assert scheme is not None
        if weight in self._hessians:
            compensation, importance = self._compensation(self._hessians[weight], choice.smoothing, scheme.rotation)
        for channels in chunks(matrix.channels, matrix.depth):
            weights = matrix.read(channels)
            weights = rotated(weights / choice.smoothing.factors if choice.smoothing else weights, scheme.rotation)
            parts.append(round_weights(weights, scheme, scale_type(weights, scheme), compensation, importance))
        return Codes.joined(parts)

    def _convolution(self, weight: Weight, matrix: Matrix, choice: Choice) -> Codes:
        """Errors are compensated among the input channels of each tap."""
        assert choice.scheme is not None and choice.ranges is not None
        (node,), (before, _), channels, depth = weight.products, choice.ranges, matrix.channels, matrix.depth
        weights = matrix.read() * by_weight(node, before.scales, channels, depth)
        groups, bias = attribute(node, "group", 1), optional(node, 2)
        inputs = len(before.scales) // groups
        # With an odd count, any two weights may become neighbours in the kernel.
        scales = steps(weights.T, choice.scheme)[0] if inputs % 2 == 0 else np.abs(weights).max(axis=1) / 64
        scales = np.maximum(scales, (0 if bias is None else np.abs(facts.array(bias))) / 2**30 + 1e-30).astype(
            np.float32
        )
        compensation = None
        if groups == 1 and inputs % 2 == 0:
            compensation = self._compensation(self._hessians[weight], Smoothing(1 / before.scales), None)[0]
        taps = np.ascontiguousarray(weights.reshape(-1, inputs).T)
        codes = round_columns(taps, scales.repeat(depth // inputs)[None], choice.scheme, compensation)
        return Codes(codes.T.reshape(channels, depth), scales[:, None])


def _compensation(file: Path, smoothing: Smoothing | None, rotation: int | None) -> tuple[Compensation, np.ndarray]:
    """And how much each input's errors matter after it."""
    with file.open("rb") as opened:
        moments, sizes = pickle.load(opened)
    compensation, energy = moments.compensation(sizes, smoothing or Smoothing(np.ones_like(sizes)), rotation)
    return compensation, energy * compensation.remaining


def _load(file: Path) -> Codes:
    with np.load(file) as arrays:
        return Codes(*arrays.values())
