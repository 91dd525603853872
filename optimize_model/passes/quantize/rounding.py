"""Rounds a weight to a symmetric form: to the nearest integers, or so that the errors cancel on real inputs (GPTQ)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .forms import Form

_CHANNELS_AT_ONCE = 4096
_INPUTS_AT_ONCE = 32
_DAMPING = 0.05  # of each diagonal entry
# The largest weight of a block becomes about this code. Beyond 8 it is clipped, which refines the others.
_PEAK_CODES = (7.0, 7.4, 7.7, 8.0, 8.3, 8.6, 9.0)
# Without VNNI, x86 adds two neighbouring products of a weight and an activation (up to 255) in 16 bits, and saturates.
PAIR_LIMIT = 128


class Codes(NamedTuple):
    """The weight is `codes * scales`: int8 (channels, depth), and (channels, blocks)."""

    codes: np.ndarray
    scales: np.ndarray


class Compensation(NamedTuple):
    """A Hessian, factored as `U D U^T` with the inputs in the order in which they are rounded."""

    order: np.ndarray
    feedback: np.ndarray
    """U: how much of each input's rounding error each later input takes over."""
    remaining: np.ndarray
    """D over the Hessian's diagonal, by input: the share of its error that no later input can take over."""

    @classmethod
    def of(cls, hessian: np.ndarray, priority: np.ndarray) -> Compensation:
        backwards = np.argsort(priority, kind="stable")
        energy = np.maximum(hessian.diagonal(), 0).astype(np.float64)
        sizes = np.sqrt(energy + 1e-4 * np.median(energy) + 1e-8 * energy.mean() + 1e-30)[backwards]
        correlation = hessian[np.ix_(backwards, backwards)] / sizes / sizes[:, None]
        np.fill_diagonal(correlation, 1 + _DAMPING)
        try:
            lower = np.linalg.cholesky(correlation)
        except np.linalg.LinAlgError:  # Rounding noise in the sums: an input that is constant and large.
            lower = np.eye(len(sizes))
        remaining = np.empty(len(sizes), np.float32)
        remaining[backwards] = np.square(lower.diagonal())
        lower *= sizes[:, None]
        lower /= lower.diagonal().copy()
        return cls(backwards[::-1], lower[::-1, ::-1].astype(np.float32), remaining)

    def scaled(self, factors: np.ndarray) -> Compensation:
        """For inputs that are multiplied by these."""
        return self._replace(feedback=self.feedback * factors[self.order, None] / factors[self.order])


def round_weights(
    weights: np.ndarray,
    form: Form,
    scale_type: type,
    compensation: Compensation | None = None,
    importance: np.ndarray | None = None,
) -> Codes:
    """`weights` are (channels, depth). `importance` weighs each input's errors in the search for scales."""
    parts = []
    for start in range(0, len(weights), _CHANNELS_AT_ONCE):
        columns = np.ascontiguousarray(weights[start : start + _CHANNELS_AT_ONCE].T, np.float32)
        scales = _storable(_search(columns, form, importance) if form.bits == 4 else steps(columns, form), scale_type)
        parts.append((round_columns(columns, scales.astype(np.float32), form, compensation).T, scales.T))
    return Codes(*(np.concatenate(part) for part in zip(*parts)))


def in_blocks(columns: np.ndarray, block: int | None) -> np.ndarray:
    """(depth, channels) as (blocks, block, channels), padded with zeros."""
    size = block or len(columns)
    padded = np.pad(columns, [(0, -len(columns) % size), (0, 0)]) if len(columns) % size else columns
    return padded.reshape(-1, size, columns.shape[1])


def steps(columns: np.ndarray, form: Form) -> np.ndarray:
    """(blocks, channels): the scales at which nothing is clipped."""
    peaks = np.abs(in_blocks(columns, form.block)).max(axis=1)
    if form.block:
        return peaks / (8 if form.bits == 4 else 127)
    return np.maximum(peaks / 127, np.abs(in_blocks(columns, 2).sum(axis=1)).max(axis=0) / PAIR_LIMIT)


def round_columns(columns: np.ndarray, scales: np.ndarray, form: Form, compensation: Compensation | None) -> np.ndarray:
    """The codes of (depth, channels), for given scales."""
    depth, block = len(columns), form.block or len(columns)
    low, high = (-8, 7) if form.bits == 4 else (-127, 127)
    if compensation is None:
        if not form.block:
            return round_columns(columns, scales, form, Compensation.of(np.eye(depth), np.zeros(depth)))
        blocks = np.clip(np.rint(in_blocks(columns, block) / scales[:, None]), low, high)
        return blocks.reshape(-1, columns.shape[1])[:depth].astype(np.int8)
    order, feedback, _ = compensation
    codes, errors = np.zeros((depth + 1, columns.shape[1]), np.float32), np.empty_like(columns)
    for start in range(0, depth, _INPUTS_AT_ONCE):
        batch = slice(start, start + _INPUTS_AT_ONCE)
        targets = columns[order[batch]] + feedback[:start, batch].T @ errors[:start]
        for at, (index, target) in enumerate(zip(order[batch], targets), start):
            # einsum stays on one thread; waking BLAS's would take longer than this product.
            target += np.einsum("i,ij", feedback[start:at, at], errors[start:at])
            scale = scales[index // block]
            code = np.minimum(np.maximum(np.rint(target / scale), low), high)
            if not form.block:
                neighbour = codes[index ^ 1]
                code = np.minimum(np.maximum(code + neighbour, -PAIR_LIMIT), PAIR_LIMIT) - neighbour
            codes[index], errors[at] = code, columns[index] - code * scale
    return codes[:depth].astype(np.int8)


def _search(columns: np.ndarray, form: Form, importance: np.ndarray | None) -> np.ndarray:
    """Scales are signed, so that the side with the largest weight gets the code -8, which has no opposite."""
    blocks = in_blocks(columns, form.block)
    least, most = blocks.min(axis=1), blocks.max(axis=1)
    peaks = np.where(most > -least, -most, -least)
    weighing = np.ones(len(columns)) if importance is None else importance / max(importance.max(), 1e-30)
    weighing = in_blocks(weighing.astype(np.float32)[:, None], form.block)[..., 0]
    shares = blocks / np.where(peaks == 0, 1, peaks)[:, None]
    errors = []
    for code in _PEAK_CODES:
        exact = shares * code
        exact -= np.clip(np.rint(exact), -8, 7)
        errors.append(np.einsum("bk,bkn,bkn->bn", weighing, exact, exact) / code**2)
    return peaks / np.array(_PEAK_CODES, np.float32)[np.argmin(errors, axis=0)]


def _storable(scales: np.ndarray, scale_type: type) -> np.ndarray:
    stored: np.ndarray = scales.astype(scale_type)
    return np.where(stored == 0, np.finfo(stored.dtype).smallest_subnormal if stored.itemsize == 2 else 1e-30, stored)


def scale_type(weights: np.ndarray, form: Form) -> type:
    """Blocks have many scales, so those are stored in float16 where its range holds them."""
    peak = max(float(weights.max()), -float(weights.min()))
    return np.float16 if form.block and 2**-7 < peak < 2**12 else np.float32
