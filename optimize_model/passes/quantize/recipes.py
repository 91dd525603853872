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


def nearest(matrix: Matrix, scheme: Scheme) -> Recipe:
    """Needs no data. The weight is rounded while the model is written."""
    with matrix.mapped() as weights:
        stored_as = scale_type(weights, scheme)

    def codes() -> Codes:
        with matrix.mapped() as weights:
            return round_weights(rotated(weights, scheme.rotation), scheme, stored_as)

    return Recipe(scheme, codes, stored_as)


def recipe_key(matrix: Matrix) -> bytes:
    """Calibration runs in float32, so the key survives --float16."""
    with matrix.mapped() as weights, np.errstate(over="ignore"):
        # Some whole channels, and some weights of every channel.
        parts = (weights[:: -(-matrix.channels // _HASHED)], weights[:, :: -(-matrix.depth // _HASHED)])
        sample = b"".join(part.astype(np.float16).tobytes() for part in parts)
    return hashlib.sha256(repr((matrix.channels, matrix.depth, matrix.channel_axis)).encode() + sample).digest()
