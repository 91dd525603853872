"""Outputs that are random even with fixed noise, as after Dropout or Multinomial. Only their shapes are compared."""

from collections.abc import Iterable
from dataclasses import dataclass

from ...inputs.sampling import Run
from ...runtime.process import Refused
from ...runtime.session import Outputs, Session
from .difference import DifferenceTally
from .result import Mismatch

_REPEATS = 3


@dataclass(frozen=True)
class Random:
    """An output that changes from run to run of the original, and its shape if at least that stays."""

    shape: tuple[int, ...] | None


def mark_random(session: Session, runs: list[Run]) -> list[Run]:
    """Marks an output as random in all samples if it varies in one, since it may repeat elsewhere by chance."""
    values: set[str] = set()
    shapes: set[str] = set()
    repeated = runs * _REPEATS
    for (_, first), (_, again) in zip(repeated, session.replay(sample for sample, _ in repeated)):
        if isinstance(again, Refused):
            values = shapes = set(first)
        else:
            values |= set(_differing(first, again))
            shapes |= {name for name in first if getattr(first[name], "shape", 0) != getattr(again[name], "shape", 1)}
        if shapes == values == set(first):  # Nothing is left to compare.
            break
    return [
        (sample, outputs | {name: Random(None if name in shapes else outputs[name].shape) for name in values})
        for sample, outputs in runs
    ]


def _differing(first: Outputs, again: Outputs) -> Iterable[str]:
    for name in first:
        try:
            DifferenceTally(tolerance=1e-6).compare(name, first[name], again[name])
        except Mismatch:
            yield name
