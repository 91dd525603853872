"""The matrices of fast convolution in one dimension: evaluate at some points, multiply, interpolate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Transforms(NamedTuple):
    """A tile of outputs is `output @ ((weight @ taps) * (input @ samples))`."""

    input: np.ndarray
    weight: np.ndarray
    output: np.ndarray


def toom_cook(points: Sequence[float], taps: int) -> Transforms:
    """Winograd's F(m, taps) at these points and infinity. It has the fewest products, but rounds badly beyond 8."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(np.array(points, float), terms, increasing=True), np.eye(terms)[-1]])

    span = len(points) + 1
    return Transforms(np.linalg.inv(evaluation(span)).T, evaluation(taps), evaluation(span - taps + 1).T)


def of_pairs(transforms: Transforms) -> Transforms:
    """For samples that read a, b, b, c, c, d, as a function of a, b, c, d. They are 0 at the point -1, which goes."""
    span = transforms.input.shape[1]
    samples = transforms.input @ np.repeat(np.eye(span // 2 + 1), 2, axis=0)[1:-1]
    kept = np.abs(samples).max(axis=1) > 1e-9
    return Transforms(samples[kept], transforms.weight[kept], transforms.output[:, kept])


def fourier(tile: int, taps: int) -> Transforms:
    """A real DFT, with three real products for each complex one. It rounds well at any size."""
    span = tile + taps - 1
    rows = []
    for frequency in range(span // 2 + 1):
        angles = 2 * np.pi * frequency * np.arange(span) / span
        cos, sin = np.cos(angles), np.sin(angles)
        if 2 * frequency % span == 0:
            rows.append((cos, cos, cos / 2))
        else:
            rows += [(cos - sin, cos, cos - sin), (cos, sin - cos, -sin), (sin, cos + sin, cos)]
    # Rounded, so that a zero is a zero whatever the platform's sine.
    samples, weight, output = (np.array(part).round(12) + 0.0 for part in zip(*rows, strict=True))
    return Transforms(samples, weight[:, :taps], output[:, :tile].T * 2 / span)


def pointwise(tile: int) -> Transforms:
    """One tap leaves nothing to save."""
    return Transforms(np.eye(tile), np.ones((tile, 1)), np.eye(tile))


def interleaved(phases: Sequence[Transforms]) -> Transforms:
    """A convolution of stride s is the sum of s convolutions, each of every s-th sample with every s-th tap."""

    def joined(matrices: list[np.ndarray]) -> np.ndarray:
        columns, blocks = sum(matrix.shape[1] for matrix in matrices), []
        for phase, matrix in enumerate(matrices):
            blocks.append(np.zeros((len(matrix), columns)))
            blocks[-1][:, phase :: len(matrices)] = matrix
        return np.vstack(blocks)

    samples, weight, output = (list(part) for part in zip(*phases, strict=True))
    return Transforms(joined(samples), joined(weight), np.hstack(output))
