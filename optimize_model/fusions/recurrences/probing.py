"""Identifies the recurrence that a formula computes, by evaluating both on random inputs of several lengths."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ...graph.dims import Dim, Shape
from ...graph.nodes import Refusal, need
from .formula import Formula, Operand
from .reading import Probe, RecurrenceReading, find_reading

_LONGEST = 1024  # tokens of a probe
_CHUNKS = 3  # a first, a last, and one between them
_OTHER = "it computes neither the gated delta rule nor Mamba2's scan"


@dataclass(frozen=True)
class Identified:
    reading: RecurrenceReading
    length: int | None
    """Where it is fixed."""
    limit: int | None
    """The most tokens that the graph computes, if its loop over chunks was unrolled."""
    shapes: tuple[tuple[int, int, tuple[int, ...]], ...]
    """The batch size, the length and the output's shape of each probe."""

    def output_shape(self, batch: Dim, length: Dim) -> Shape:
        dims = []
        for axis in range(len(self.shapes[0][2])):
            for by_batch, by_length in itertools.product((0, 1), repeat=2):
                rest = {shape[axis] / (b**by_batch * n**by_length) for b, n, shape in self.shapes}
                if len(rest) == 1:
                    dims.append(int(rest.pop()) * (batch if by_batch else 1) * (length if by_length else 1))
                    break
            else:
                raise Refusal("the shape of its output does not follow from the batch size and the length")
        return tuple(dims)


# By fingerprint: the layers of a model are alike, and a search compiles it several times.
_KNOWN: dict[bytes, Identified | str] = {}


def identify(formula: Formula) -> Identified:
    if (key := formula.fingerprint()) not in _KNOWN:
        try:
            _KNOWN[key] = _Examination(formula).run()
        except Refusal as refusal:
            _KNOWN[key] = str(refusal)
    if isinstance(found := _KNOWN[key], str):
        raise Refusal(found)
    return found


class _Examination:
    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.random = np.random.default_rng(0)
        self.shapes: list[tuple[int, int, tuple[int, ...]]] = []
        self.chunk, self.farthest, self.singled_out = formula.landmarks()

    def run(self) -> Identified:
        reading, length = self._first_reading()
        if self.formula.length is None:
            for batch in (1, 3):
                self._need_same(reading, batch, length)
            return Identified(reading, length, None, tuple(self.shapes))
        limit = self._limit(reading, length)
        return Identified(reading, None, limit, tuple(self.shapes))

    def _first_reading(self) -> tuple[RecurrenceReading, int]:
        """At the shortest length that the formula takes. A fixed length is one of the sizes of its leaves."""
        if self.formula.length is None:
            smallest = min((self.formula.sized(dims, 1, 1) for dims in self.formula.shapes), key=math.prod)
            lengths = list(dict.fromkeys([1, *smallest]))
        else:
            lengths = [3, *(range(self.chunk + 3, _LONGEST, self.chunk) if self.chunk else ())]
        for length in lengths:
            probe = self._probe(2, length)
            if (results := self._results(probe)) is None:
                continue
            if reading := find_reading(self.formula, probe, results):
                self.shapes.append((probe.batch, length, results[0].shape))
                return reading, length
            if self.formula.length is not None:
                break
        raise Refusal(_OTHER)

    def _limit(self, reading: RecurrenceReading, shortest: int) -> int | None:
        """Compares whole chunks until the formula stops taking them, or has no number left to treat differently."""
        step = self.chunk or max(self.farthest, shortest + 1)
        for length in sorted({1, shortest + 1, *(n for n in self.singled_out if 0 < n <= _LONGEST)}):
            self._need_same(reading, 1, length, may_fail=True)
        for length in range(-(-shortest // step) * step, _LONGEST + 1, step):
            if self.chunk and length - step >= shortest and self._stops_at(reading, length - step):
                return length - step
            if not self._need_same(reading, 1, length, may_fail=not self.chunk and length > step):
                return length - step
            if length >= _CHUNKS * step and length > self.farthest:
                self._need_same(reading, 2, length - step // 2)
                return None
        raise Refusal(f"it may treat sequences of more than {_LONGEST:,} tokens differently")

    def _stops_at(self, reading: RecurrenceReading, limit: int) -> bool:
        """Whether later tokens make it fail, or are never read: a loop was unrolled for the traced length."""
        probe = self._probe(1, limit + 1)
        for leaf in range(len(probe.leaves)):
            if leaf != reading.past:
                _tokens(reading, probe, leaf)[:, limit:] = np.nan
        results = self._results(probe)
        return results is None or not any(np.isnan(result).any() for result in results)

    def _need_same(self, reading: RecurrenceReading, batch: int, length: int, *, may_fail: bool = False) -> bool:
        probe = self._hard_probe(reading, batch, length)
        if (results := self._results(probe)) is None and may_fail:
            return False
        need(results and reading.explains(probe, results), f"{_OTHER} for {length} tokens")
        assert results is not None
        self.shapes.append((probe.batch, length, results[0].shape))
        return True

    def _results(self, probe: Probe) -> list[np.ndarray] | None:
        return self.formula(probe.leaves, probe.vectors, probe.batch, probe.length)

    def _probe(self, batch: int, length: int) -> Probe:
        formula = self.formula
        batch = formula.batch if isinstance(formula.batch, int) else batch
        leaves = [self.random.normal(0, 0.1, formula.sized(dims, batch, length)) for dims in formula.shapes]
        vectors = [self.random.uniform(0.5, 1.5, formula.vector(index).shape) for index in range(len(formula.vectors))]
        return Probe(batch, length, leaves, vectors)

    def _hard_probe(self, reading: RecurrenceReading, batch: int, length: int) -> Probe:
        """With keys that overlap, a high rate and a long memory, every token changes every later output."""
        probe = self._probe(batch, length)

        def fill(operand: Operand, data: np.ndarray) -> None:
            _tokens(reading, probe, operand.leaf)[...] = data / operand.scale

        keys = self.random.normal(0, reading.key_size**-0.5, _tokens(reading, probe, reading.key.leaf).shape)
        fill(reading.key, 0.8 * keys + 0.5 * keys[:, :1])
        for operand, size in ((reading.rate, 1.0), (reading.decay, -2 / max(length, 8))):
            if operand is not None:
                fill(operand, size * self.random.uniform(0.5, 1, _tokens(reading, probe, operand.leaf).shape))
        return probe


def _tokens(reading: RecurrenceReading, probe: Probe, leaf: int) -> np.ndarray:
    """A view of the leaf as (batch, tokens, ...)."""
    view = reading.by_token(probe, leaf)
    return view if view.shape[:2] == (probe.batch, probe.length) else view.reshape(probe.batch, probe.length, -1)
