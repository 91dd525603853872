"""The family of recurrences that are fused, and the members of it that a formula could be.

For each head, with a state S of (key size, value size):

    S = exp(decay) * S
    S = S + outer(key, rate * (value - key @ S))    with `delta`; without it, outer(key, rate * value)
    output = query @ S + skip

The gated delta rule has `delta`. Mamba2 does not: its step is the rate, and times a constant the decay.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...graph.dims import Dim, Shape
from .formula import Formula, Operand

_TOLERANCE = 1e-7  # relative: float32's last digit, and far above the rounding of float64
_GLANCE = 3  # tokens that are enough to rule out nearly every reading


@dataclass(frozen=True)
class Probe:
    batch: int
    length: int
    leaves: list[np.ndarray]
    vectors: list[np.ndarray]


@dataclass(frozen=True)
class RecurrenceReading:
    heads: int
    key_size: int
    orders: tuple[tuple[int, ...], ...]
    """For each leaf, the order of its axes that puts the tokens second."""
    query: Operand
    key: Operand
    value: Operand
    decay: Operand
    rate: Operand | None
    delta: bool
    past: int | None
    value_major: bool
    """Whether the graph stores the state as (value size, key size)."""
    skip: Operand | None = None
    heads_first: bool = False
    """Whether the output is (batch, heads, tokens, size)."""

    def by_token(self, probe: Probe, leaf: int) -> np.ndarray:
        """A view of the leaf."""
        return probe.leaves[leaf].transpose(self.orders[leaf])

    def by_head(self, probe: Probe, operand: Operand, size: int = 0) -> np.ndarray:
        """As (batch, tokens, heads, size). With a `size`, neighbouring heads may share their data."""
        data = self.by_token(probe, operand.leaf)
        data = data.reshape(probe.batch, probe.length, *((-1, size) if size else (self.heads, -1)))
        data = np.repeat(data, self.heads // data.shape[2], axis=2) * operand.scale
        return math.prod((probe.vectors[index].reshape(-1, 1) for index in operand.vectors), start=data)

    def run(self, probe: Probe, tokens: int, heads: slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """Token by token. Returns the output without its skip, and the state as the graph stores it."""
        query, key = (self.by_head(probe, operand, self.key_size)[:, :, heads] for operand in (self.query, self.key))
        value, decay = (self.by_head(probe, operand)[:, :, heads] for operand in (self.value, self.decay))
        rate = np.ones_like(value) if self.rate is None else self.by_head(probe, self.rate)[:, :, heads]
        state = np.zeros((probe.batch, value.shape[2], self.key_size, value.shape[3]))
        stored = state.swapaxes(2, 3) if self.value_major else state
        if self.past is not None:
            stored += probe.leaves[self.past][:, heads]
        outputs = []
        for t in range(min(tokens, probe.length)):
            state *= np.exp(decay[:, t, :, :, None])
            recalled = (key[:, t, :, None] @ state)[:, :, 0] if self.delta else 0
            state += key[:, t, :, :, None] * (rate[:, t] * (value[:, t] - recalled))[:, :, None]
            outputs.append((query[:, t, :, None] @ state)[:, :, 0])
        return np.stack(outputs, 1), stored

    def _is_output(self, probe: Probe, expected: np.ndarray, output: np.ndarray, heads: slice = slice(None)) -> bool:
        if self.heads_first:
            output = output.reshape(probe.batch, self.heads, probe.length, -1).swapaxes(1, 2)
        part = slice(None), slice(expected.shape[1]), heads
        skip = 0 if self.skip is None else self.by_head(probe, self.skip)[part]
        return _agree(expected + skip, output.reshape(probe.batch, probe.length, self.heads, -1)[part])

    def explains(self, probe: Probe, results: Sequence[np.ndarray]) -> bool:
        if results[0].size != probe.leaves[self.value.leaf].size:
            return False
        output, state = self.run(probe, probe.length)
        return self._is_output(probe, output, results[0]) and all(_agree(state, found) for found in results[1:])


def _agree(expected: np.ndarray, found: np.ndarray) -> bool:
    return expected.shape == found.shape and bool(np.abs(expected - found).max() <= _TOLERANCE * np.abs(expected).max())


def _order(dims: Shape, length: Dim) -> tuple[int, ...]:
    axis = dims.index(length, 1) if length != 1 and length in dims[1:] else 1
    return tuple(sorted(range(len(dims)), key=lambda other: (other != 0, other != axis)))


def _past(formula: Formula, probe: Probe, results: Sequence[np.ndarray]) -> int | None:
    """The leaf that has the shape of the last state. An input of the model comes first."""
    alike = [
        index
        for index, leaf in enumerate(probe.leaves)
        if len(results) > 1 and leaf.shape == results[1].shape and formula.length not in formula.shapes[index]
    ]
    return min(alike, key=lambda index: not formula.region.leaves[index].is_graph_input(), default=None)


def _assignments(formula: Formula, probe: Probe, results: Sequence[np.ndarray]) -> Iterator[RecurrenceReading]:
    """Every way to give the operands roles that their sizes allow."""
    past, tokens = _past(formula, probe, results), probe.batch * probe.length
    sizes = {index: leaf.size for index, leaf in enumerate(probe.leaves) if index != past}
    if len(sizes) < 2 or any(size % tokens for size in sizes.values()):
        return
    heads = min(sizes.values()) // tokens
    orders = tuple(_order(dims, formula.length or probe.length) for dims in formula.shapes)

    def of_size(size: int) -> list[Operand]:
        fitting = (found for found in formula.operands if sizes.get(found.leaf) == size)
        return [found for found in fitting if all(probe.vectors[index].size == heads for index in found.vectors)]

    value_size, rest = divmod(results[0].size, tokens * heads)
    for size, groups in itertools.product(dict.fromkeys(sizes.values()), range(1, heads + 1)):
        key_size, spare = divmod(size, tokens * groups)
        state = (probe.batch, heads, key_size, value_size)
        stored = {False: state, True: (*state[:2], value_size, key_size)}
        majors = [major for major in stored if (results[1].shape == stored[major] if results[1:] else not major)]
        if rest or spare or heads % groups:
            continue
        keys, per_head = [found for found in of_size(size) if not found.vectors], of_size(tokens * heads)
        decays = dict.fromkeys([*per_head, *of_size(tokens * heads * key_size)])
        rates: list[Operand | None] = [*per_head, None]
        for query, key, value, decay, rate in itertools.product(keys, keys, of_size(results[0].size), decays, rates):
            if {operand.leaf for operand in (query, key, value, decay, rate) if operand} == set(sizes):
                for delta, major in itertools.product((True, False), majors):
                    yield RecurrenceReading(heads, key_size, orders, query, key, value, decay, rate, delta, past, major)


def find_reading(formula: Formula, probe: Probe, results: Sequence[np.ndarray]) -> RecurrenceReading | None:
    """The first reading that gives these results. A glance at one head spares most of the work."""
    last = slice(-1, None)
    for bare in _assignments(formula, probe, results):
        glance = bare.run(probe, _GLANCE, last)[0]
        skips = [
            found
            for found in formula.operands
            if found.leaf == bare.value.leaf and all(probe.vectors[index].size == bare.heads for index in found.vectors)
        ]
        for skip, heads_first in itertools.product([None, *skips], (False, True)):
            reading = replace(bare, skip=skip, heads_first=heads_first)
            if reading._is_output(probe, glance, results[0], last) and reading.explains(probe, results):
                return reading
    return None
