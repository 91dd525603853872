"""The matrices of Winograd's method in one dimension: evaluate at some points and infinity, multiply, interpolate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Transforms(NamedTuple):
    """A tile of outputs is `output @ ((weight @ taps) * (input @ samples))`."""

    input: np.ndarray
    weight: np.ndarray
    output: np.ndarray


def transforms(points: Sequence[float], taps: int) -> Transforms:
    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(np.array(points, float), terms, increasing=True), np.eye(terms)[-1]])

    span = len(points) + 1
    return Transforms(np.linalg.inv(evaluation(span)).T, evaluation(taps), evaluation(span - taps + 1).T)
