"""Means with their 95% intervals. The units of one row err together, so rows are what counts as independent."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

_Z = 1.96


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None
    """None for an extreme, and for a single row."""
    error: float = 0.0
    """The standard error."""

    def complement(self) -> Estimate:
        return Estimate(1 - self.value, self.interval and (1 - self.interval[1], 1 - self.interval[0]), self.error)


def mean(
    values: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    limits: tuple[float, float] = (0, math.inf),
    widened: float = 1,
) -> Estimate:
    """Booleans get Wilson's interval, which is not empty when nothing was counted."""
    shares = np.ones(len(values)) if weights is None or not weights.any() else weights.astype(np.float64)
    shares /= shares.sum()
    centre = float(shares @ values)
    sums = np.bincount(np.unique(rows, return_inverse=True)[1], shares * (values - centre))
    count = len(sums)
    error = widened * math.sqrt(np.square(sums).sum() * count / max(count - 1, 1))
    if values.dtype == bool:
        centre = float(values.mean())
        effective = min(centre * (1 - centre) / error**2, len(values)) if error > 1e-12 else len(values)
        return Estimate(centre, _wilson(centre, effective), error)
    if count < 2:
        return Estimate(centre)
    reach = _student(count - 1) * error
    return Estimate(centre, (max(centre - reach, limits[0]), min(centre + reach, limits[1])), error)


def _wilson(share: float, count: float) -> tuple[float, float]:
    middle, reach = share + _Z**2 / (2 * count), _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    scale = 1 + _Z**2 / count
    return max((middle - reach) / scale, 0), min((middle + reach) / scale, 1)


def _student(degrees: int) -> float:
    """The 97.5% quantile of Student's t, to 1.5%."""
    return _Z + 2.4 / degrees + 3 / degrees**2 + 5.4 / degrees**4
