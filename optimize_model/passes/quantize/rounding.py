"""Rounds a weight to a scheme: to the nearest integers, or so that the errors cancel on real inputs (GPTQ)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .schemes import Scheme

_WEIGHTS_AT_ONCE = 1 << 22
_INPUTS_AT_ONCE = 32
# The largest weight of a block becomes about this code. Beyond 8 it is clipped, which refines the others.
_PEAK_CODES = np.array([7.4, 7.7, 8.0, 8.3, 8.7], np.float32)
_SPANS = np.array([15.0, 15.5, 16.0, 16.6], np.float32)  # the same for a whole range, where it has a zero point
# Of an input's own variance, and of the median input's. With less, compensation fits what only its data holds.
_DAMPING, _FLAT_DAMPING = 0.2, 0.1
# Without VNNI, x86 adds two neighbouring products of a weight and an activation (up to 255) in 16 bits, and saturates.
PAIR_LIMIT = 128


class Codes(NamedTuple):
    """The weight is `(codes - zero_points) * scales`. Codes are (channels, depth), the others (channels, blocks)."""

    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None = None

    @classmethod
    def joined(cls, parts: list[Codes]) -> Codes:
        return cls(*(np.concatenate(arrays) for arrays in zip(*parts) if arrays[0] is not None))


class Compensation(NamedTuple):
    """A Hessian, factored as `U D U^T` with the inputs in the order in which they are rounded."""

    order: np.ndarray
    feedback: np.ndarray
    """U: how much of each input's rounding error each later input takes over."""
    remaining: np.ndarray
    """By input, the share of its error that no later input can take over."""

    @classmethod
    def of(cls, hessian: np.ndarray, priority: np.ndarray, variances: np.ndarray | None = None) -> Compensation:
        """`variances` leave out what needs no damping because it is certain: the mean, and a loud first token."""
        backwards = np.argsort(priority, kind="stable")
        energy = np.maximum(hessian.diagonal(), 0).astype(np.float64)
        variances = energy if variances is None else variances
        damping = _DAMPING * variances + _FLAT_DAMPING * np.median(variances) + 1e-4 * energy + 1e-8 * energy.mean()
        sizes = np.sqrt(energy + damping + 1e-30)[backwards]
        correlation = hessian.take(backwards, axis=0).take(backwards, axis=1) / sizes
        correlation /= sizes[:, None]
        np.fill_diagonal(correlation, 1)
        try:
            lower = np.linalg.cholesky(correlation)
        except np.linalg.LinAlgError:  # Rounding noise in the sums: an input that is constant and large.
            lower = np.eye(len(sizes))
        pivots, remaining = lower.diagonal() * sizes, np.empty(len(sizes), np.float32)
        remaining[backwards] = np.clip((np.square(pivots) - damping[backwards]) / (energy[backwards] + 1e-30), 0, 1)
        lower *= sizes[:, None]
        lower /= pivots
        return cls(backwards[::-1], lower[::-1, ::-1].astype(np.float32), remaining)


def round_weights(
    weights: np.ndarray,
    scheme: Scheme,
    scale_type: type,
    compensation: Compensation | None = None,
    importance: np.ndarray | None = None,
) -> Codes:
    """`weights` are (channels, depth). `importance` weighs each input's errors in the search for scales."""
    parts = []
    for channels in chunks(*weights.shape):
        columns = np.ascontiguousarray(weights[channels].T, np.float32)
        with np.errstate(all="ignore"):  # A weight that is not finite gives a scale that is not.
            found = _search(columns, scheme, importance) if scheme.bits == 4 else steps(columns, scheme)
            exact = (scales := _storable(found, scale_type)).astype(np.float32)
            zero_points = None if scheme.symmetric else _zero_points(*_extremes(columns, scheme), exact, scheme)
            codes = round_columns(columns, exact, scheme, compensation, zero_points)
        parts.append(Codes(codes.T, scales.T, None if zero_points is None else zero_points.T.astype(np.int8)))
    return Codes.joined(parts)


def chunks(channels: int, depth: int) -> Iterator[slice]:
    """Of the channels, so that no copy of a whole vocabulary is made."""
    step = max(_WEIGHTS_AT_ONCE // depth, 1)
    return (slice(start, start + step) for start in range(0, channels, step))


def in_blocks(columns: np.ndarray, block: int | None) -> np.ndarray:
    """(depth, channels) as (blocks, block, channels), padded with zeros."""
    size = block or len(columns)
    padded = np.pad(columns, [(0, -len(columns) % size), (0, 0)]) if len(columns) % size else columns
    return padded.reshape(-1, size, columns.shape[1])


def steps(columns: np.ndarray, scheme: Scheme) -> np.ndarray:
    """(blocks, channels): the scales at which nothing is clipped."""
    least, most = _extremes(columns, scheme)
    if not scheme.symmetric:
        return (most - least) / (2**scheme.bits - 1)
    scales = np.maximum(most, -least) / (8 if scheme.bits == 4 else 127)
    if not scheme.may_saturate:
        return scales
    return np.maximum(scales, np.abs(in_blocks(columns, 2).sum(axis=1)).max(axis=0) / PAIR_LIMIT)


def round_columns(
    columns: np.ndarray,
    scales: np.ndarray,
    scheme: Scheme,
    compensation: Compensation | None,
    zero_points: np.ndarray | None = None,
) -> np.ndarray:
    """The int8 codes of (depth, channels), for given scales."""
    depth, block, (low, high) = len(columns), scheme.block or len(columns), _limits(scheme)
    zeros = np.zeros((len(scales), 1), np.float32) if zero_points is None else zero_points.astype(np.float32)
    if compensation is None:
        blocks = np.clip(np.rint(in_blocks(columns, block) / scales[:, None]) + zeros[:, None], low, high)
        codes = blocks.reshape(-1, columns.shape[1])[:depth]
        if scheme.may_saturate:
            codes[1::2] = _within_pair_limit(codes[1::2], codes[: depth - 1 : 2])
        return codes.astype(np.int8)
    order, feedback, _ = compensation
    codes, errors = np.zeros((depth + 1, columns.shape[1]), np.float32), np.empty_like(columns)
    for start in range(0, depth, _INPUTS_AT_ONCE):
        batch = slice(start, start + _INPUTS_AT_ONCE)
        targets = columns[order[batch]] + feedback[:start, batch].T @ errors[:start]
        for at, (index, target) in enumerate(zip(order[batch], targets), start):
            # einsum stays on one thread; waking BLAS's would take longer than this product.
            target += np.einsum("i,ij", feedback[start:at, at], errors[start:at])
            scale, zero = scales[index // block], zeros[index // block]
            code = np.minimum(np.maximum(np.rint(target / scale) + zero, low), high)
            if scheme.may_saturate:
                code = _within_pair_limit(code, codes[index ^ 1])
            codes[index], errors[at] = code, columns[index] - (code - zero) * scale
    return codes[:depth].astype(np.int8)


def _limits(scheme: Scheme) -> tuple[int, int]:
    half = 1 << scheme.bits - 1
    return -127 if scheme.bits == 8 and scheme.symmetric else -half, half - 1


def _within_pair_limit(codes: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(codes + neighbours, -PAIR_LIMIT), PAIR_LIMIT) - neighbours


def _extremes(columns: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    """Each range includes 0, so that zeros stay zeros."""
    blocks = in_blocks(columns, scheme.block)
    return blocks.min(axis=1, initial=0), blocks.max(axis=1, initial=0)


def _zero_points(least: np.ndarray, most: np.ndarray, scales: np.ndarray, scheme: Scheme) -> np.ndarray:
    """The middle of the codes stands for the middle of the range, so both ends are clipped alike."""
    return np.clip(np.rint(-0.5 - (least + most) / 2 / scales), *_limits(scheme))


def _search(columns: np.ndarray, scheme: Scheme, importance: np.ndarray | None) -> np.ndarray:
    """Symmetric scales are signed, so that the side with the largest weight gets the code -8, which has no opposite."""
    blocks, (least, most) = in_blocks(columns, scheme.block), _extremes(columns, scheme)
    sizes, tried = (np.where(most > -least, -most, -least), _PEAK_CODES) if scheme.symmetric else (most - least, _SPANS)
    weighing = np.ones(len(columns)) if importance is None else importance / max(importance.max(), 1e-30)
    weighing = in_blocks(weighing.astype(np.float32)[:, None], scheme.block)[..., 0]
    errors = np.empty((len(tried), *sizes.shape), np.float32)
    for at, block in enumerate(blocks):  # one at a time, which stays in the cache
        scales = np.where(sizes[at] == 0, 1, sizes[at]) / tried[:, None, None]
        zeros = 0 if scheme.symmetric else _zero_points(least[at], most[at], scales, scheme)
        exact = block / scales
        exact -= np.minimum(np.maximum(np.rint(exact), -8 - zeros), 7 - zeros)
        errors[:, at] = np.einsum("k,tkn,tkn->tn", weighing[at], exact, exact) / np.square(tried)[:, None]
    return sizes / tried[errors.argmin(axis=0)]


def _storable(scales: np.ndarray, scale_type: type) -> np.ndarray:
    """Away from 0 where float16 is coarse, since a scale that is too small clips."""
    stored: np.ndarray = scales.astype(scale_type)
    away = np.nextafter(stored, np.copysign(np.inf, stored).astype(scale_type))
    stored = np.where(np.abs(stored) < 0.999 * np.abs(scales), away, stored)
    return np.where(stored == 0, np.finfo(stored.dtype).smallest_subnormal if stored.itemsize == 2 else 1e-30, stored)


def scale_type(weights: np.ndarray, scheme: Scheme) -> type:
    """Blocks have many scales, so those are stored in float16 where its range holds them."""
    if weights.dtype == np.float16:
        return np.float16
    return np.float16 if scheme.block and 2**-7 < max(weights.max(), -weights.min()) < 2**12 else np.float32
