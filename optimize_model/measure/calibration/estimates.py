"""Estimates the error and the time of each form of a product, with and without smoothing, from its statistics."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.nodes import operands
from ...graph.program import Program
from ...passes.quantize.recipes import Smoothing
from ...passes.quantize.rotation import rotated
from ...passes.quantize.rounding import in_blocks, steps
from ...passes.quantize.schemes import ROTATED, Rows, Scheme, ladder, product_schemes, runs
from .layers import Choice, Kind, Layer, Weight
from .statistics import spread

PASS = 15  # An elementwise operator takes as long for each element as this many multiply-adds.
_TOKEN_PASSES, _ROTATION_PASSES = 2, 2.5
# A single row waits for the weights, so there blocks of 8 bits cost little time.
_ONE_ROW_TIMES: dict[int | None, float] = {None: 0.33, 128: 0.33, 64: 0.34, 32: 0.39, 16: 0.5}
# An error that all tokens share does not average out in attention and pooling, and counts this many times. Coarse steps
# make one after a GELU, whose many small values all round to 0.
_SHARED_ERROR = 64
_SAMPLED_CHANNELS = 128
# How far an input's size is its peak and not its RMS, and how much of that size moves into the weight.
_STRENGTHS = ((0.0, 0.5), (0.0, 0.35), (0.0, 0.75), (0.5, 0.6), (1.0, 0.5), (1.0, 0.75))
_MILD = 5  # Of no smoothing and the above, without and with centring: those worth trying if a range spans few inputs.
_QUIET = 0.1  # An input that was quieter than this share of the median may be louder on other data.


def offered_schemes(program: Program, dtype: ir.DataType, bits: int, rows: Rows, weight: Weight) -> list[Scheme]:
    """With `bits` or more, the smallest first. At 4 bits a zero point is always worth its bytes."""
    is_rearranged = bool(weight.lookups) or len(weight.matrices) > 1
    is_run = partial(runs, program, dtype=dtype, is_rearranged=is_rearranged)
    plain = [
        shifted if scheme.bits == 4 and is_run(shifted := replace(scheme, symmetric=False)) else scheme
        for scheme in product_schemes(program, dtype, bits, rows, is_rearranged=is_rearranged)
    ]
    turned = [
        replace(s, rotation=ROTATED.rotation) for s in plain if s.activations == "token" or (s.block and bits == 4)
    ]
    inputs = [operands(node)[node in weight.lookups] for node in weight.readers]
    can_turn = not weight.matrices[0].depth % (ROTATED.rotation or 1) and None not in map(facts.known_rank, inputs)
    schemes = [*plain, *filter(is_run, turned if can_turn else ())]
    if program.target.in_browser:  # There the others are slower than floats.
        return [scheme for scheme in schemes if scheme in ladder(program.target, bits, rows).rungs]
    return schemes


class Estimator:
    def __init__(self, layer: Layer, passes: dict[bool, int], rows: Rows, *, rounds_activations: bool) -> None:
        """`passes` are those that smoothing adds, without and with centring."""
        self._layer, self._passes, self._rounds_activations = layer, passes, rounds_activations
        self._times = _ONE_ROW_TIMES if rows == "one" else {}
        self._statistics = statistics = layer.statistics
        self._columns = {weight: sampled_columns(weight) for weight in layer.weights}
        squares = sum(np.square(columns).sum(axis=1) for columns in self._columns.values())
        self.sizes, self.moments = np.sqrt(squares), statistics.moments()
        self._rows, self._smoothings = statistics.typical_rows(), list(self._all_smoothings())
        compensation, _ = self.moments.compensation(self.sizes, self._smoothings[0])
        # Of each input's energy, what later inputs cannot take over.
        self._remaining = np.minimum(self.moments.hessian.diagonal() * compensation.remaining, statistics.energy())

    def choices(self, schemes: Callable[[Weight], list[Scheme]], *, may_smooth: bool) -> None:
        """Weights that choose their schemes apart share a smoothing and a rotation: the best for their smallest."""
        weights, smoothings = self._layer.weights, [None, *(self._smoothings if may_smooth else ())]
        offered = {weight: schemes(weight) for weight in weights}
        if any(scheme.bits == 4 for found in offered.values() for scheme in found):

            def badness(way: tuple[Smoothing | None, int | None]) -> float:
                smallest = {weight: [s for s in offered[weight] if s.rotation == way[1]] for weight in weights}
                if not all(smallest.values()):
                    return np.inf
                found = [self._choice(weight, first, way[0]) for weight, (first, *_) in smallest.items()]
                return sum(sum(choice.errors.values()) for choice in found) * found[0].time

            rotations = dict.fromkeys(
                scheme.rotation for found in offered.values() for scheme in found if scheme.bits == 4
            )
            smoothing, rotation = min(itertools.product(smoothings[:_MILD], rotations), key=badness)
            smoothings = [smoothing]
            offered = {
                weight: [s for s in found if s.rotation == rotation or not s.block] for weight, found in offered.items()
            }
        for weight in weights:
            weight.rows, weight.energy = self._statistics.rows, self._statistics.energy()
            weight.choices = [
                self._choice(weight, scheme, smoothing)
                for scheme in offered[weight]
                for smoothing in (smoothings[:_MILD] if scheme.block or scheme.rotation else smoothings)
            ]

    def _all_smoothings(self) -> Iterator[Smoothing]:
        statistics, weights = self._statistics, floored(self.sizes)
        for peaked, moved in _STRENGTHS:
            for centre in (None, statistics.mean):
                shift = 0 if centre is None else centre
                peaks = np.maximum(statistics.most - shift, shift - statistics.least)
                sizes = np.sqrt(statistics.energy(centre)) ** (1 - peaked) * peaks**peaked
                factors = weights ** (1 - moved) / floored(sizes) ** moved
                yield Smoothing((factors / np.median(factors)).astype(np.float32), centre)

    def _choice(self, weight: Weight, scheme: Scheme, smoothing: Smoothing | None) -> Choice:
        depth, rotation = len(self.sizes), scheme.rotation
        factors = smoothing.factors if smoothing else np.ones(depth, np.float32)
        centre = smoothing.centre if smoothing else None
        variances = rounding_variances(columns := rotated(self._columns[weight].T / factors, rotation).T, scheme)
        energy = np.minimum(self._remaining, self._statistics.energy(centre))
        errors: dict[Kind, float] = {"weights": float(variances @ spread(energy * np.square(factors), rotation))}
        if self._rounds_activations and scheme.activations != "float":
            errors["activations"] = self._activation_error(scheme, factors, centre, columns)
        channels = weight.size // depth
        if weight.lookups:
            errors["lookups"] = float(variances @ spread(np.square(factors), rotation) / channels)
        passes = depth * ((self._passes[centre is not None] if smoothing else 0) + _ROTATION_PASSES * bool(rotation))
        if scheme.activations == "token":  # Its product takes no bias.
            passes += _TOKEN_PASSES * depth + channels * (1 + (centre is not None))
        time = self._times.get(scheme.block, scheme.time) if scheme.bits == 8 and scheme.time < 1 else scheme.time
        return Choice(scheme, time + PASS * passes / weight.size, errors, smoothing)

    def _activation_error(
        self, scheme: Scheme, factors: np.ndarray, centre: np.ndarray | None, columns: np.ndarray
    ) -> float:
        """One range for a batch is judged by the worst batch: one with the extremes of all samples, and padding."""
        shift, statistics = 0 if centre is None else centre, self._statistics
        blocks = in_blocks(rotated((self._rows - shift) * factors, scheme.rotation).T, scheme.block)
        if scheme.activations == "batch":
            least, most = ((bound - shift) * factors for bound in (statistics.least, statistics.most))
            step = np.full((1, 1, 1), (most.max(initial=0) - least.min(initial=0)) / 255 + 1e-30, np.float32)
        else:
            step = np.abs(blocks).max(axis=1, keepdims=True) / 127 + np.float32(1e-30)
        variances = np.square(step).mean(axis=(1, 2)).repeat(blocks.shape[1])[: len(columns)] / 12
        independent = variances @ np.einsum("ij,ij->i", columns, columns)
        offsets = (np.rint(blocks / step) * step - blocks).mean(axis=2).ravel()[: len(columns)]
        shared = np.square(offsets @ columns).sum() - independent / len(self._rows)  # less what chance gives
        return float(independent + _SHARED_ERROR * max(shared, 0))


def table_choices(weight: Weight, schemes: list[Scheme]) -> list[Choice]:
    columns, rows = sampled_columns(weight), weight.matrices[0].channels
    return [
        Choice(scheme, 0, {"lookups": float(rounding_variances(columns, scheme).sum() / rows)}) for scheme in schemes
    ]


def sampled_columns(weight: Weight) -> np.ndarray:
    """(depth, some channels), scaled so that sums of squares are those of all channels.

    They are picked in proportion to their energy, since a few loud channels may hold most of it.
    """
    parts = []
    for matrix, squares in weight.squares.items():
        shares = np.cumsum(squares + 1e-30, dtype=np.float64)
        places = (np.arange(_SAMPLED_CHANNELS) + 0.5) * (share := shares[-1] / _SAMPLED_CHANNELS)
        picked, counts = np.unique(np.searchsorted(shares, places), return_counts=True)
        scales = np.sqrt(counts * share / (squares[picked] + 1e-30)).astype(np.float32)
        parts.append(matrix.read(picked) * scales[:, None])
    return np.ascontiguousarray(np.concatenate(parts).T)


def rounding_variances(columns: np.ndarray, scheme: Scheme) -> np.ndarray:
    """For each input, summed over the channels."""
    return np.square(steps(columns, scheme)).sum(axis=1).repeat(scheme.block or len(columns))[: len(columns)] / 12


def floored(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(sizes, max(_QUIET * np.median(sizes), 1e-4 * sizes.max(), 1e-12))
