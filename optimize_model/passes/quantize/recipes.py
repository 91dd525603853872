"""What calibration hands to the rewriting: for each weight, found again by its values, how it is quantized."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from .forms import Form
from .rounding import Codes
from .weights import Matrix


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
    form: Form
    codes: Callable[[], Codes]
    scale_type: type = np.float32
    smoothing: Smoothing | None = None
    bias: np.ndarray | None = None
    """What the centre contributes to the product."""
    ranges: tuple[Range, Range] | None = None
    """Of a convolution's input and output."""


# None for a weight that is to stay in floats.
Recipes: TypeAlias = Mapping[bytes, Recipe | None]


def recipe_key(matrix: Matrix) -> bytes:
    """Calibration runs in float32, so the key survives --float16."""
    with np.errstate(over="ignore"):
        half = np.ascontiguousarray(matrix.read(), np.float16)
    return hashlib.sha256(
        repr((half.shape, matrix.channel_axis)).encode() + hashlib.sha256(half.data).digest()
    ).digest()
