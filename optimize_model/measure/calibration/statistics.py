"""What calibration keeps of the activations that reach a layer."""

from __future__ import annotations

import numpy as np

_ROWS_AT_ONCE = 1024
_KEPT_ROWS = 256
_POSITIONS_A_SAMPLE = 1024
_HUGE = 1e12  # Its square must fit float32 many times.
_LOUD = 4  # times the median energy of a row


class Statistics:
    """Of rows of activations. A decoder's first token is huge, so in all averages no row counts as more than loud."""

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
        shares = np.minimum(_LOUD * np.median(energies) / energies, 1)
        sums = {
            "count": np.array(len(rows)),
            "sum": np.ones_like(shares) @ rows,
            "gram": rows.T @ rows,
            "share": shares.sum(),
            "shared_sum": shares @ rows,
            "shared_squares": shares @ np.square(rows),
        }
        for name, value in sums.items():
            total = self._sums.setdefault(name, np.zeros(np.shape(value)))
            total += value
        picked = np.random.default_rng(self.rows).permutation(len(rows))[:_KEPT_ROWS]
        self._kept.append(rows[picked[shares[picked] == 1]])

    def forget(self) -> None:
        self._sums, self._kept, self._waiting = {}, [], []

    @property
    def mean(self) -> np.ndarray:
        return self._sums["shared_sum"] / self._sums["share"]

    def energy(self, centre: np.ndarray | None = None) -> np.ndarray:
        """The mean square of each channel."""
        squares = self._sums["shared_squares"] / self._sums["share"]
        return squares if centre is None else np.maximum(squares - centre * (2 * self.mean - centre), 0)

    def hessian(self, *, is_centred: bool) -> np.ndarray:
        """Here every row counts in full: a rounding that neglects the first token ruins the model."""
        count, gram = self._sums["count"], self._sums["gram"]
        if not is_centred:
            return gram / count
        cross = np.outer(self.mean, self._sums["sum"] / count - self.mean / 2)
        return gram / count - cross - cross.T

    def typical_rows(self) -> np.ndarray:
        rows = np.concatenate(self._kept)
        return rows[:: -(-len(rows) // _KEPT_ROWS)]
