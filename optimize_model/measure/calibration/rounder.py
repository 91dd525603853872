"""Rounds each weight to the form that was chosen for it, with its layer's Hessian. Both wait on disk."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path

import numpy as np

from ...graph import facts
from ...graph.nodes import attribute, optional
from ...passes.quantize.recipes import Recipe
from ...passes.quantize.rounding import Codes, Compensation, round_columns, round_weights, scale_type, steps
from ...passes.quantize.weights import Matrix
from .experts import ExpertBlock
from .layers import Choice, Weight
from .ranges import by_weight
from .statistics import Statistics


class Rounder:
    def __init__(self, folder: Path) -> None:
        self._files = (folder / f"{number}.npz" for number in itertools.count())
        self._hessians: dict[Weight, Path] = {}
        self.experts: dict[Weight, ExpertBlock] = {}
        self._made: dict[tuple[Matrix, int], Recipe] = {}
        self._compensation = functools.lru_cache(maxsize=1)(_compensation)

    def keep(self, weights: list[Weight], statistics: Statistics, priority: np.ndarray) -> None:
        choices = (choice for weight in weights for choice in weight.choices)
        hessians = {
            str(is_centred): statistics.hessian(is_centred=is_centred).astype(np.float32)
            for is_centred in {_is_centred(choice) for choice in choices}
        }
        np.savez(file := next(self._files), priority=priority, **hessians)  # type: ignore[arg-type]
        self._hessians |= dict.fromkeys(weights, file)

    def recipe(self, weight: Weight, matrix: Matrix, choice: Choice) -> Recipe | None:
        if choice.scheme is None:
            return None
        if (key := (matrix, id(choice))) not in self._made and weight in self.experts:
            self._made[key] = self.experts[weight].recipe(matrix, choice.scheme, next(self._files))
        if key not in self._made:
            weights, smoothing = matrix.read(), choice.smoothing
            bias = None if smoothing is None or smoothing.centre is None else weights @ smoothing.centre
            codes = (
                self._convolution(weight, weights, choice) if choice.ranges else self._product(weight, weights, choice)
            )
            np.savez(file := next(self._files), *(part for part in codes if part is not None))
            stored = functools.partial(_load, file)
            self._made[key] = Recipe(choice.scheme, stored, codes.scales.dtype.type, smoothing, bias, choice.ranges)
        return self._made[key]

    def _product(self, weight: Weight, weights: np.ndarray, choice: Choice) -> Codes:
        assert choice.scheme is not None
        factors = choice.smoothing.factors if choice.smoothing else np.ones(weights.shape[1], np.float32)
        weights /= factors
        if weight not in self._hessians:
            return round_weights(weights, choice.scheme, scale_type(weights, choice.scheme))
        compensation, energy = self._compensation(self._hessians[weight], _is_centred(choice))
        importance = np.minimum(energy, weight.energy) * compensation.remaining * np.square(factors)
        return round_weights(
            weights, choice.scheme, scale_type(weights, choice.scheme), compensation.scaled(factors), importance
        )

    def _convolution(self, weight: Weight, weights: np.ndarray, choice: Choice) -> Codes:
        """Errors are compensated among the input channels of each tap."""
        assert choice.scheme is not None and choice.ranges is not None
        (node,), (before, _), (channels, depth) = weight.products, choice.ranges, weights.shape
        weights *= by_weight(node, before.scales, channels, depth)
        groups, bias = attribute(node, "group", 1), optional(node, 2)
        inputs = len(before.scales) // groups
        # With an odd count, any two weights may become neighbours in the kernel.
        scales = steps(weights.T, choice.scheme)[0] if inputs % 2 == 0 else np.abs(weights).max(axis=1) / 64
        scales = np.maximum(scales, (0 if bias is None else np.abs(facts.array(bias))) / 2**30 + 1e-30).astype(
            np.float32
        )
        compensation = None
        if groups == 1 and inputs % 2 == 0:
            compensation = self._compensation(self._hessians[weight], False)[0].scaled(1 / before.scales)
        taps = np.ascontiguousarray(weights.reshape(-1, inputs).T)
        codes = round_columns(taps, scales.repeat(depth // inputs)[None], choice.scheme, compensation)
        return Codes(codes.T.reshape(channels, depth), scales[:, None])


def _is_centred(choice: Choice) -> bool:
    return choice.smoothing is not None and choice.smoothing.centre is not None


def _compensation(file: Path, is_centred: bool) -> tuple[Compensation, np.ndarray]:
    with np.load(file) as arrays:
        hessian = arrays[str(is_centred)]
        return Compensation.of(hessian, arrays["priority"]), np.abs(hessian.diagonal())


def _load(file: Path) -> Codes:
    with np.load(file) as arrays:
        return Codes(*arrays.values())
