"""Records the original's outputs once, and checks candidates against them with one model in memory at a time."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from ..models.signature import Signature
from ..runtime.own_text import can_write_text, with_own_text
from ..runtime.samples import Sample
from ..runtime.sampling import Run, accepted_runs
from ..runtime.session import Outputs, Refused, RuntimeMissing, Session
from ..runtime.user_inputs import read_arrays, run_user_sample
from ..targets import Target
from .difference import TOLERANCES, Tally
from .interface import Interface, check_interface
from .positions import Layout, covered, read_layouts
from .resized import resized_runs
from .result import Comparison, Mismatch, Verification

_REPEATS = 3
# Two draws of rounding noise can be this many times apart; but no noise excuses a difference above the second figure.
_NOISE_MARGIN, _MOST_NOISE = 10, 2e-3


@dataclass(frozen=True)
class _Random:
    """An output that changes from run to run of the original, and its shape if at least that stays."""

    shape: tuple[int, ...] | None


@dataclass
class Reference:
    """The samples that the original accepts, and its outputs for them."""

    original: Path | onnx.ModelProto
    signature: Signature
    comparison: Comparison
    target: Target
    runs: list[Run] = field(default_factory=list)
    obstacle: str = ""
    """Why there are no runs."""
    _interface: Interface | None = None
    _layouts: dict[str, Layout] = field(default_factory=dict)
    _noise: dict[str, float] = field(default_factory=dict)
    """For each sample's label, how far rounding alone moves the original. Measured only when it could matter."""

    @classmethod
    def record(
        cls,
        original: Path | onnx.ModelProto,
        signature: Signature,
        comparison: Comparison,
        *,
        user_inputs: Path | None = None,
        target: Target,
    ) -> Self:
        arrays = read_arrays(user_inputs) if user_inputs else {}
        try:
            session = Session(original, target)
        except RuntimeMissing as missing:
            return cls(original, signature, comparison, target, obstacle=str(missing))
        except Refused as refusal:
            return cls(
                original, signature, comparison, target, obstacle=f"ONNX Runtime does not load the original: {refusal}"
            )
        own = [run_user_sample(user_inputs, arrays, session)] if user_inputs else []
        generated, obstacle = accepted_runs(session, signature, comparison.restrictions)
        observed = [(sample.feeds, outputs) for sample, outputs in generated + own]
        layouts = read_layouts(signature, observed) if observed else {}
        if signature.random:  # Apart, since the user's sample may turn the noise off.
            generated, own = _mark_random(session, generated), _mark_random(session, own)
        interface = Interface(session.inputs, session.outputs)
        return cls(original, signature, comparison, target, generated + own, obstacle, interface, layouts)

    def on_own_text(self) -> Self | None:
        """The same check on text that the original writes itself; None for a model that writes none."""
        if not can_write_text(self.signature) or self.signature.random or not self.runs:
            return None
        generated = [sample for sample, _ in self.runs if not sample.from_user]
        runs = [run for run in self.runs if run[0].from_user]
        try:
            session = Session(self.original, self.target)
            for sample, outcome in session.replay(with_own_text(session, self.signature, generated)):
                if isinstance(outcome, Refused):
                    return None
                runs.append((sample, outcome))
        except Refused:
            return None
        return replace(self, runs=runs, _noise={})

    @property
    def _tolerance(self) -> float:
        return max(TOLERANCES[self.signature.precision], self.comparison.tolerance or 0)

    def check(self, candidate: Path | onnx.ModelProto) -> Verification:
        verdict = self._check_allowing_noise(candidate)
        return (
            replace(verdict, on_target=False)
            if verdict.where and self.target.on_gpu and not verdict.where.startswith("CUDA")
            else verdict
        )

    def _check_allowing_noise(self, candidate: Path | onnx.ModelProto) -> Verification:
        verdict = self._check(candidate)
        if not self._noise and self._tolerance < (verdict.largest_difference or 0) <= _MOST_NOISE:
            self._measure_noise()
            verdict = self._check(candidate)
        if self._noise and verdict.status == "passed" and (verdict.largest_difference or 0) > self._tolerance:
            noise = max(self._noise.values())
            return replace(verdict, reason=f"rounding alone moves the original's outputs by up to {noise:.1e}")
        return verdict

    def _measure_noise(self) -> None:
        """A deep model magnifies rounding on some inputs. This runs it with other kernels and the last bits changed."""
        samples = [sample for sample, _ in self.runs]
        self._noise = {sample.label: 0.0 for sample in samples}
        with contextlib.suppress(Refused, Mismatch):  # Without a figure, the tolerance stands.
            outcomes = Session(self.original, self.target, optimized=False).replay(map(_nudged, samples))
            for (sample, expected), (_, actual) in zip(self.runs, outcomes):
                if isinstance(actual, Refused):
                    raise actual
                self._compare(sample, expected, actual, tally := Tally(math.inf, exact_labels=False))
                self._noise[sample.label] = tally.largest or 0.0

    def _check(self, candidate: Path | onnx.ModelProto) -> Verification:
        if self._interface is None:
            return Verification("unverified", self.obstacle)
        try:
            session = Session(candidate, self.target)
        except Refused as refusal:
            return Verification("failed", f"the result does not load: {refusal}")
        tally = Tally(self._tolerance, self.comparison.tolerance is None, self.comparison.on_average)
        samples = 0
        try:
            interface = Interface(session.inputs, session.outputs)
            freed = check_interface(self._interface, interface, self.signature, self.comparison)
            runs = list(self.runs)
            if freed and not self.signature.random:
                runs += resized_runs(self.signature, self.runs, self._layouts, freed, self.comparison.length_multiple)
            for (sample, expected), (_, actual) in zip(runs, session.replay(sample for sample, _ in runs)):
                if isinstance(actual, Refused):
                    raise Mismatch(f"the result does not run on {sample.label}: {actual}")
                samples += 1
                noise = min(_NOISE_MARGIN * self._noise.get(sample.label, 0), _MOST_NOISE)
                tally.tolerance = max(self._tolerance, noise)
                self._compare(sample, expected, actual, tally)
            tally.finish()
        except Mismatch as mismatch:
            return Verification("failed", str(mismatch), samples, tally.largest, session.where if samples else "")
        if not samples:
            return Verification("unverified", self.obstacle)
        doubt = self._doubt(tally)
        if self.comparison.on_average and not doubt:
            average = f"the outputs move by up to {tally.worst_average()[0]:.1e} on average"
            return Verification("passed", average, samples, tally.largest, session.where)
        return Verification("unverified" if doubt else "passed", doubt, samples, tally.largest, session.where)

    def _compare(self, sample: Sample, expected: Outputs, actual: Outputs, tally: Tally) -> None:
        try:
            for name, want in expected.items():
                got, layout = actual[name], self._layouts[name]
                if isinstance(want, _Random):
                    if want.shape not in (None, getattr(got, "shape", None)):
                        raise Mismatch(f"output {name!r} has shape {got.shape}, not {want.shape}")
                elif isinstance(want, np.ndarray) and isinstance(got, np.ndarray):
                    if self.comparison.last_token_logits and want.ndim == got.ndim == 3 and got.shape[1] == 1:
                        want = want[:, -1:]
                    kept = covered(self.signature, sample.feeds, layout, want.shape, self.comparison.padding_zeroed)
                    tally.compare(name, want, got, kept)
                else:
                    tally.compare(name, want, got)
        except Mismatch as mismatch:
            raise Mismatch(f"{mismatch} on {sample.label}") from None

    def _doubt(self, tally: Tally) -> str:
        """Why a check that found no difference still does not show that the results are the same."""
        random = [name for name in self._layouts if all(isinstance(out[name], _Random) for _, out in self.runs)]
        if random:
            compared = "the result runs" if tally.largest is None else "the other outputs agree"
            return f"the model is random: output {random[0]!r} differs between runs of the original; {compared}"
        if tally.largest is None:
            return "the original's outputs are empty or not finite on every sample; pass --sample-inputs"
        return ""


def _nudged(sample: Sample) -> Sample:
    """Moves each float32 input to its neighbour. Whole numbers stay, since they may be flags, masks or counts."""

    def nudge(value: Any) -> Any:
        if getattr(value, "dtype", None) != np.float32:
            return value
        return np.where(value == np.round(value), value, np.nextafter(value, np.float32(np.inf)))

    return replace(sample, feeds={name: nudge(value) for name, value in sample.feeds.items()})


def _mark_random(session: Session, runs: list[Run]) -> list[Run]:
    """Replaces the outputs that do not repeat. One that repeats on some sample may do so by chance, so all go."""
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
        (sample, outputs | {name: _Random(None if name in shapes else outputs[name].shape) for name in values})
        for sample, outputs in runs
    ]


def _differing(first: Outputs, again: Outputs) -> Iterable[str]:
    for name in first:
        try:
            Tally(tolerance=1e-6).compare(name, first[name], again[name])
        except Mismatch:
            yield name
