"""How each weight is quantized. Calibration hands recipes to the rewriting, which finds a weight by its values."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from .rotation import rotated
from .rounding import Codes, round_weights, scale_type
from .schemes import Scheme
from .weights import Matrix

_HASHED = 32
_LOUD, _QUIETEST = 8, 16  # how far above and below the median a channel is


@dataclass(frozen=True, eq=False)
class Smoothing:
    """A product reads `(x - centre) * factors`, and its weight is divided by the factors (SmoothQuant)."""

    factors: np.ndarray
    centre: np.ndarray | None = None


class Range(NamedTuple):
    """How a convolution's input or output is stored as uint8."""

    scales: np.ndarray
    """One for each channel."""
    zero_point: int


@dataclass(frozen=True, eq=False)
class Recipe:
    scheme: Scheme
    codes: Callable[[], Codes]
    scale_type: type = np.float32
    smoothing: Smoothing | None = None
    bias: np.ndarray | None = None
    """What the centre contributes to the product."""
    ranges: tuple[Range, Range] | None = None
    """Of a convolution's input and output."""


# None for a weight that is to stay in floats.
Recipes: TypeAlias = Mapping[bytes, Recipe | None]


def nearest(matrix: Matrix, scheme: Scheme, gains: np.ndarray | None = None) -> Recipe:
    """Needs no data. The weight is rounded while the model is written. `gains` are those of a norm that it reads."""
    with matrix.mapped() as weights:
        smoothing = None if gains is None else _balancing(gains, weights)
        stored_as = np.float32 if smoothing else scale_type(weights, scheme)

    def codes() -> Codes:
        with matrix.mapped() as weights:
            balanced = weights / smoothing.factors if smoothing else weights
            return round_weights(rotated(balanced, scheme.rotation), scheme, stored_as)

    return Recipe(scheme, codes, stored_as, smoothing)


def _balancing(gains: np.ndarray, weights: np.ndarray) -> Smoothing | None:
    """A norm's gains tell which channels are loud. Each becomes as large in the input as in the weight."""
    sizes = np.sqrt(np.einsum("ij,ij->j", weights, weights, dtype=np.float64))
    loudness, sizes = (np.maximum(np.abs(part), np.median(np.abs(part)) / _QUIETEST) for part in (gains, sizes))
    if not (loudness.min() > 0 and sizes.min() > 0 and _LOUD < loudness.max() / np.median(loudness) < np.inf):
        return None
    factors = np.sqrt(sizes / loudness)
    return Smoothing((factors / np.median(factors)).astype(np.float32))


def recipe_key(matrix: Matrix) -> bytes:
    """Calibration runs in float32, so the key survives --float16."""
    with matrix.mapped() as weights, np.errstate(over="ignore"):
        # Some whole channels, and some weights of every channel.
        parts = (weights[:: -(-matrix.channels // _HASHED)], weights[:, :: -(-matrix.depth // _HASHED)])
        sample = b"".join(part.astype(np.float16).tobytes() for part in parts)
    return hashlib.sha256(repr((matrix.channels, matrix.depth, matrix.channel_axis)).encode() + sample).digest()
