"""Estimates the error and the time of each form of a product, with and without smoothing, from its statistics."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from ...passes.quantize.recipes import Smoothing
from ...passes.quantize.rounding import Compensation, in_blocks, steps
from ...passes.quantize.schemes import Scheme
from .layers import Choice, Kind, Layer, Weight

PASS = 30  # An elementwise operator takes as long for each element as this many multiply-adds.
_SAMPLED_CHANNELS = 256
# How far an input's size is its peak and not its RMS, and how much of that size moves into the weight.
_STRENGTHS = ((0.0, 0.5), (0.0, 0.75), (0.5, 0.6), (1.0, 0.5), (1.0, 0.75))
_QUIET = 0.1  # An input that was quieter than this share of the median may be louder on other data.


class Estimator:
    def __init__(self, layer: Layer, passes: dict[bool, int], *, rounds_activations: bool) -> None:
        """`passes` are those that smoothing adds, without and with centring."""
        self._layer, self._passes, self._rounds_activations = layer, passes, rounds_activations
        self._statistics = statistics = layer.statistics
        self._columns = {weight: sampled_columns(weight) for weight in layer.weights}
        self._squares = {weight: np.square(columns).sum(axis=1) for weight, columns in self._columns.items()}
        self._sizes = np.sqrt(sum(self._squares.values()))
        self._rows = statistics.typical_rows()
        hessian = statistics.hessian(is_centred=True)
        self.priority = np.sqrt(np.abs(hessian.diagonal())) * self._sizes
        self._remaining = Compensation.of(hessian, self.priority).remaining

    def choices(self, schemes: Callable[[Weight], list[Scheme]], *, may_smooth: bool) -> None:
        """Weights that choose their forms apart share one smoothing: the best for their smallest form."""
        weights, smoothings = self._layer.weights, [None, *(self._smoothings() if may_smooth else ())]
        if any(scheme.bits == 4 for weight in weights for scheme in schemes(weight)):

            def badness(smoothing: Smoothing | None) -> float:
                found = [self._choice(weight, schemes(weight)[0], smoothing) for weight in weights]
                return sum(sum(choice.errors.values()) for choice in found) * found[0].time ** 2

            smoothings = [min(smoothings, key=badness)]
        for weight in weights:
            weight.rows, weight.energy = self._statistics.rows, self._statistics.energy()
            weight.choices = [
                self._choice(weight, scheme, smoothing)
                for scheme in schemes(weight)
                for smoothing in (smoothings[:3] if scheme.block else smoothings)
            ]

    def _smoothings(self) -> Iterator[Smoothing]:
        statistics = self._statistics
        for peaked, moved in _STRENGTHS:
            for centre in (None, statistics.mean.astype(np.float32)):
                shift = 0 if centre is None else centre
                peaks = np.maximum(statistics.most - shift, shift - statistics.least)
                sizes = np.sqrt(statistics.energy(centre)) ** (1 - peaked) * peaks**peaked
                factors = floored(self._sizes) ** (1 - moved) / floored(sizes) ** moved
                yield Smoothing((factors / np.median(factors)).astype(np.float32), centre)

    def _choice(self, weight: Weight, scheme: Scheme, smoothing: Smoothing | None) -> Choice:
        depth = len(self._sizes)
        factors = smoothing.factors if smoothing else np.ones(depth, np.float32)
        centre = smoothing.centre if smoothing else None
        columns = self._columns[weight] / factors[:, None]
        variances = rounding_variances(columns, scheme)
        # Later inputs take over the mean's error, all but what damping holds back.
        energy = self._statistics.energy(self._statistics.mean) * self._remaining + self._statistics.energy(centre) / 50
        errors: dict[Kind, float] = {"weights": float(variances @ (energy * np.square(factors)))}
        if self._rounds_activations:
            gains = self._squares[weight] / np.square(factors)
            errors["activations"] = float(np.sum(self._activation_variances(scheme, factors, centre) * gains))
        channels = weight.size // depth
        passes = depth * (self._passes[centre is not None] if smoothing else 0)
        if scheme.activations == "token":
            passes += 3 * depth + channels * (1 + (centre is not None))
        if weight.lookups:
            errors["lookups"] = float(variances @ np.square(factors) / channels)
        return Choice(scheme, scheme.time + PASS * passes / weight.size, errors, smoothing)

    def _activation_variances(self, scheme: Scheme, factors: np.ndarray, centre: np.ndarray | None) -> np.ndarray:
        shift = 0 if centre is None else centre
        if not scheme.block and scheme.activations != "token":
            least, most = ((bound - shift) * factors for bound in (self._statistics.least, self._statistics.most))
            return np.square((most.max(initial=0) - least.min(initial=0)) / 255) / 12
        rows = (self._rows - shift) * factors
        if scheme.block:
            peaks = np.abs(in_blocks(rows.T, scheme.block)).max(axis=1)
            return np.square(peaks / 127).mean(axis=1).repeat(scheme.block)[: len(factors)] / 12
        least, most = rows.min(axis=1, initial=0), rows.max(axis=1, initial=0)
        peaks = np.maximum(most, -least) + 1e-30
        return np.square(peaks * ((most / peaks).max() - (least / peaks).min()) / 255).mean() / 12


def table_choices(weight: Weight, schemes: list[Scheme]) -> list[Choice]:
    columns, rows = sampled_columns(weight), weight.matrices[0].channels
    return [
        Choice(scheme, 0, {"lookups": float(rounding_variances(columns, scheme).sum() / rows)}) for scheme in schemes
    ]


def sampled_columns(weight: Weight) -> np.ndarray:
    """(depth, some channels), scaled so that sums of squares are those of all channels."""
    parts = []
    for matrix in weight.matrices:
        picked = np.random.default_rng(0).permutation(matrix.channels)[:_SAMPLED_CHANNELS]
        parts.append(matrix.read(np.sort(picked)) * np.float32(np.sqrt(matrix.channels / len(picked))))
    return np.ascontiguousarray(np.concatenate(parts).T)


def rounding_variances(columns: np.ndarray, scheme: Scheme) -> np.ndarray:
    """For each input, summed over the channels."""
    return np.square(steps(columns, scheme)).sum(axis=1).repeat(scheme.block or len(columns))[: len(columns)] / 12


def floored(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(sizes, max(_QUIET * np.median(sizes), 1e-4 * sizes.max(), 1e-12))
