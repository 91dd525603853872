"""What calibration keeps of the activations that reach a layer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...passes.quantize.recipes import Smoothing
from ...passes.quantize.rotation import rotated
from ...passes.quantize.rounding import Compensation

_ROWS_AT_ONCE = 1024
_KEPT_ROWS = 128
_POSITIONS_A_SAMPLE = 1024
_HUGE = 1e12  # Its square must fit float32 many times.
# Times the median energy of a row: the most that one counts as in the averages, and in the Hessian. A rounding that
# neglects a decoder's huge first token ruins the model, and one that takes it in full neglects all others.
_LOUD, _LOUDEST = 4, 100


class Moments(NamedTuple):
    """What rounding needs to know of a layer's inputs."""

    hessian: np.ndarray
    first: np.ndarray
    mass: float
    """The means of the rows and of 1, weighted as in the Hessian."""
    variances: np.ndarray

    def compensation(
        self, sizes: np.ndarray, smoothing: Smoothing, rotation: int | None = None
    ) -> tuple[Compensation, np.ndarray]:
        """For the inputs as the product gets them, with their energies. `sizes` are those of their weights."""
        hessian, factors, centre = self.hessian, smoothing.factors, smoothing.centre
        if centre is not None:
            cross = np.outer(centre, (self.first - centre * self.mass / 2).astype(np.float32))
            hessian = hessian - cross - cross.T
        hessian = rotated(rotated(hessian * factors * factors[:, None], rotation).T, rotation)
        variances = spread(self.variances * np.square(factors), rotation)
        priority = variances * spread(np.square(sizes / factors), rotation)
        return Compensation.of(hessian, priority, variances), np.abs(hessian.diagonal())


def spread(energies: np.ndarray, rotation: int | None) -> np.ndarray:
    """Of the inputs, after a rotation."""
    return energies.reshape(-1, rotation).mean(axis=1).repeat(rotation) if rotation else energies


class Statistics:
    """Of rows of activations."""

    def __init__(self) -> None:
        self.rows = 0
        self.least, self.most = np.array(np.inf, np.float32), np.array(-np.inf, np.float32)
        self._waiting: list[np.ndarray] = []
        self._sums: dict[str, np.ndarray] = {}
        self._kept: list[np.ndarray] = []

    def add_tokens(self, activations: np.ndarray) -> None:
        if activations.size:
            rows = activations.reshape(-1, activations.shape[-1]).astype(np.float32, copy=False)
            self._add(rows, rows.min(axis=0), rows.max(axis=0), len(rows))

    def widen(self, activations: np.ndarray) -> None:
        """For padded batches, whose padding shares a range with the real tokens."""
        rows = np.clip(np.nan_to_num(activations.reshape(-1, activations.shape[-1]), nan=0), -_HUGE / 2, _HUGE / 2)
        self.least = np.minimum(self.least, rows.min(axis=0, initial=np.inf))
        self.most = np.maximum(self.most, rows.max(axis=0, initial=-np.inf))

    def add_positions(self, activations: np.ndarray) -> None:
        """Channels first. The ranges are those of all positions, and the averages those of some."""
        if activations.size:
            flat = activations.reshape(*activations.shape[:2], -1)
            count = len(flat) * flat.shape[2]
            picked = np.random.default_rng(self.rows).choice(count, min(count, _POSITIONS_A_SAMPLE), replace=False)
            rows = flat[picked // flat.shape[2], :, picked % flat.shape[2]]
            self._add(rows, flat.min(axis=2).min(axis=0), flat.max(axis=2).max(axis=0), count)

    def _add(self, rows: np.ndarray, least: np.ndarray, most: np.ndarray, count: int) -> None:
        self.rows += count
        self.least, self.most = np.minimum(self.least, least), np.maximum(self.most, most)
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self.flush()

    @property
    def is_usable(self) -> bool:
        return bool(self.rows and max(self.most.max(), -self.least.min()) < _HUGE and np.isfinite(self.least).all())

    def flush(self) -> None:
        rows, self._waiting = np.concatenate(self._waiting or [np.zeros((0, 0))]), []
        if not len(rows) or not self.is_usable:
            return
        energies = np.einsum("ij,ij->i", rows, rows) + 1e-30
        shares, masses = (np.minimum(most * np.median(energies) / energies, 1) for most in (_LOUD, _LOUDEST))
        picked = np.random.default_rng(self.rows).permutation(len(rows))[:_KEPT_ROWS]
        self._kept.append(rows[picked[shares[picked] == 1]])
        sums = {
            "count": len(rows),
            "share": shares.sum(),
            "shared_sum": shares @ rows,
            "shared_squares": shares @ np.square(rows),
            "mass": masses.sum(),
            "first": masses @ rows,
        }
        rows[masses < 1] *= np.sqrt(masses[masses < 1, None])
        for name, value in (sums | {"gram": rows.T @ rows}).items():
            total = self._sums.setdefault(name, np.zeros(np.shape(value), np.float32))
            total += value

    def forget(self) -> None:
        self._sums, self._kept, self._waiting = {}, [], []

    @property
    def mean(self) -> np.ndarray:
        return self._sums["shared_sum"] / self._sums["share"]

    def energy(self, centre: np.ndarray | None = None) -> np.ndarray:
        """The mean square of each channel."""
        squares = self._sums["shared_squares"] / self._sums["share"]
        return squares if centre is None else np.maximum(squares - centre * (2 * self.mean - centre), 0)

    def moments(self) -> Moments:
        gram, first, mass = (self._sums[name] / self._sums["count"] for name in ("gram", "first", "mass"))
        return Moments(gram, first, float(mass), self.energy(self.mean))

    def typical_rows(self) -> np.ndarray:
        rows = np.concatenate(self._kept)
        return rows[:: -(-len(rows) // _KEPT_ROWS)]
