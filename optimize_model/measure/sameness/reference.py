"""Records the original's outputs once, and checks candidates against them with one model in memory at a time."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from ...inputs import conversations
from ...inputs.own_text import can_write_text, with_own_text
from ...inputs.samples import nudged
from ...inputs.sampling import Run, accepted_runs
from ...inputs.user_inputs import read_arrays, run_original, run_user_sample
from ...models.decoders import ports_of
from ...models.signature import Signature
from ...runtime.feeds import Feeds, Sample
from ...runtime.noise import fix_noise
from ...runtime.process import OutOfMemory, Refused, RuntimeMissing
from ...runtime.session import Edit, Outputs, Session
from ...targets import Target
from . import generation
from .difference import MOST_NOISE, NOISE_MARGIN, TOLERANCES, DifferenceTally, is_finite
from .influence import unaffected_rows
from .interface import Interface, check_interface
from .long_prompts import run_in_pieces
from .positions import Layout, covered, read_layouts
from .randomness import Random, mark_random
from .resized import resized_runs
from .result import Comparison, Mismatch, Verification
from .stages import Stages
from .ties import meets_near_tie

_UNSTABLE_SHOWN = 3
_VARIANTS = 3  # of the prompts, where choices flip at near-ties


@dataclass
class Reference:
    """The samples that the original accepts, and its outputs for them."""

    original: Path | onnx.ModelProto
    signature: Signature
    comparison: Comparison
    target: Target
    progress: Callable[[str], object] = lambda detail: None
    runs: list[Run] = field(default_factory=list)
    obstacle: str = ""
    """Why there are no runs."""
    _interface: Interface | None = None
    _own: Feeds = field(default_factory=dict)
    _variant: int = 0
    _too_long: Run | None = None
    _layouts: dict[str, Layout] = field(default_factory=dict)
    _unaffected: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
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
        data: Sequence[Sample] = (),
        target: Target,
        progress: Callable[[str], object] = lambda detail: None,
    ) -> Self:
        arrays = read_arrays(user_inputs) if user_inputs else {}
        empty = cls(original, signature, comparison, target, progress)
        try:
            session = empty._session(original)
        except RuntimeMissing as missing:
            return replace(empty, obstacle=str(missing))
        except Refused as refusal:
            remedy = (
                "verify on a larger machine"
                if isinstance(refusal, OutOfMemory)
                else "check the export, and test the result where it will run"
            )
            return replace(empty, obstacle=f"ONNX Runtime does not load the original: {refusal}; {remedy}")
        own = [run_user_sample(user_inputs, arrays, session)] if user_inputs else []
        if comparison.generates:
            return empty._with_conversations(session, arrays)
        own += [(sample, run_original(session, sample)) for sample in data]
        generated, obstacle = accepted_runs(session, signature, comparison.restrictions, progress)
        observed = [(sample.feeds, outputs) for sample, outputs in generated + own]
        layouts = read_layouts(signature, observed) if observed else {}
        if signature.random:  # Apart, since the user's sample may turn the noise off.
            generated, own = mark_random(session, generated), mark_random(session, own)
        interface = Interface(session.inputs, session.outputs)
        runs = generated + own
        unaffected = unaffected_rows(session, signature, runs, layouts)
        found = replace(empty, runs=runs, obstacle=obstacle, _interface=interface, _layouts=layouts)
        return replace(found, _unaffected=unaffected, _too_long=run_in_pieces(session, signature) if runs else None)

    def _with_conversations(self, session: Session, own: Feeds) -> Self:
        self.progress("generating with the original")
        try:
            runs = conversations.record(
                session, self.signature, self.comparison.context_length, own=own, variant=self._variant
            )
        except Refused as refusal:
            return replace(self, obstacle=f"the original does not generate ({refusal}); check the export")
        return replace(self, runs=runs, _own=own)

    def _session(self, model: Path | onnx.ModelProto, *edits: Edit, **settings: Any) -> Session:
        return Session(model, self.target, [*edits, *([fix_noise] if self.signature.random else [])], **settings)

    def on_own_text(self) -> Self | None:
        """The same check on text that the original writes itself; None for a model that writes none."""
        if not can_write_text(self.signature) or self.signature.random or not self.runs or self.comparison.generates:
            return None
        generated = [sample for sample, _ in self.runs if not sample.from_user]
        runs = [run for run in self.runs if run[0].from_user]
        try:
            session = self._session(self.original)
            for sample, outcome in session.replay(with_own_text(session, self.signature, generated)):
                if isinstance(outcome, Refused):
                    return None
                runs.append((sample, outcome))
        except Refused:
            return None
        return replace(self, runs=runs, _noise={}, _unaffected={})

    @property
    def _tolerance(self) -> float:
        return max(TOLERANCES[self.signature.precision], self.comparison.tolerance or 0)

    def check(self, candidate: Path | onnx.ModelProto) -> Verification:
        verdict = self._check_generation(candidate) if self.comparison.generates else self._check(candidate)
        # Under a lossy flag, a difference is the flag's cost, and no sign of an unstable original.
        if (
            verdict.status == "failed"
            and verdict.numbers_differ
            and not self.comparison.generates
            and (self.comparison.tolerance is None or self.signature.speaks)
        ):
            verdict = self._beyond_rounding(candidate, verdict)
        if verdict.status == "passed" and self.signature.random:
            verdict = replace(
                verdict,
                reason="; ".join(filter(None, ["both models were fed the same random numbers", verdict.reason])),
            )
        on_cpu_only = (
            (self.target.on_gpu or self.target.in_browser) and verdict.where and not verdict.where.startswith("CUDA")
        )
        return replace(verdict, on_target=False) if on_cpu_only else verdict

    def tally(self) -> DifferenceTally:
        return DifferenceTally(self._tolerance, self.comparison.tolerance is None, self.comparison.on_average)

    def _check_generation(self, candidate: Path | onnx.ModelProto) -> Verification:
        if not self.runs:
            return Verification("unverified", self.obstacle)
        try:
            session, ports = self._session(candidate), ports_of(self.signature)
        except OutOfMemory as lack:
            return Verification("unverified", f"{lack} on the result; verify on a larger machine")
        except Refused as refusal:
            return Verification("failed", f"the result does not load: {refusal}")
        outcomes = session.replay(conversations.with_caches(session, ports, (sample for sample, _ in self.runs)))
        # With --disable last-real-token, the logits are those of every position.
        results = (
            found if isinstance(found, Refused) else conversations.last_real(ports, sample, found[ports.logits])
            for sample, found in outcomes
        )
        verdict = generation.judge(self.runs, results, self.tally(), session.where)
        del session, outcomes, results
        is_exact = self.comparison.tolerance is None
        return self._past_near_tie(candidate, verdict) if verdict.numbers_differ and is_exact else verdict

    def _past_near_tie(self, candidate: Path | onnx.ModelProto, verdict: Verification) -> Verification:
        """Once another expert is chosen the texts part, so the whole check is made again on other prompts."""
        failed = conversations.split(sample for sample, _ in self.runs[: verdict.samples])[-1]
        cached = partial(conversations.with_caches, ports=ports_of(self.signature), samples=failed)
        with contextlib.suppress(Refused):
            if self._variant + 1 < _VARIANTS and meets_near_tie(partial(self._session, candidate), cached):
                other = replace(self, runs=[], _variant=self._variant + 1)
                again = other._with_conversations(self._session(self.original), self._own)._check_generation(candidate)
                if again.status == "passed":
                    flip = "on earlier prompts, a TopK flipped at a near-tie"
                    return again if flip in again.reason else replace(again, reason=f"{again.reason}; {flip}")
        return verdict

    def _beyond_rounding(self, candidate: Path | onnx.ModelProto, verdict: Verification) -> Verification:
        """Whether a difference is more than what the original makes of rounding errors."""
        if not self._noise:
            self._measure_noise()
            if (verdict.largest_difference or math.inf) <= MOST_NOISE:
                verdict = self._check(candidate)
        noise = max(self._noise.values())
        if verdict.status == "passed":
            moves = f"rounding alone moves the original's outputs by up to {noise:.1e} of their largest magnitude"
            return replace(verdict, reason=moves)
        failed = self.runs[min(verdict.samples, len(self.runs)) - 1][0].label
        # A deep model may pass the limit on one sample by chance; then the other samples tell.
        chaotic = noise > max(MOST_NOISE, self._tolerance) or self._noise[failed] * NOISE_MARGIN > max(
            MOST_NOISE, self._tolerance
        )
        if (
            verdict.status != "failed"
            or not verdict.numbers_differ
            or any(isinstance(value, Random) for _, outputs in self.runs for value in outputs.values())
        ):
            return verdict
        return self._by_stages(candidate, verdict, noise if chaotic else None)

    def _by_stages(self, candidate: Path | onnx.ModelProto, verdict: Verification, chaos: float | None) -> Verification:
        self.progress("comparing stage by stage")
        stages = Stages(self.original, self.signature, self.comparison, self._tolerance, self._session)
        try:
            agreement = stages.compare(candidate, self.runs, chaotic=chaos is not None)
        except Mismatch as mismatch:
            return replace(verdict, reason=str(mismatch)) if chaos else verdict
        except Refused:
            return verdict
        if agreement is None and not chaos:
            return verdict
        if (whole := self._check(candidate, numbers=False)).status != "passed":
            return whole
        if chaos is None:
            how = (
                "an ArgMax or TopK flips at a near-tie, "
                "so its scores were compared, and the rest on the original's scores"
            )
        else:
            size = "in shape" if math.isinf(chaos) else f"by {chaos:.1e} of their largest magnitude"
            how = f"the original is chaotic: rounding alone changes its own outputs {size}"
        if agreement is None or agreement.largest is None:
            return replace(
                whole,
                status="unverified",
                reason=f"{how}; the result runs, so judge its outputs by your task's own measure",
            )
        if chaos is not None:
            how += (
                f"; so the models were cut at {len(agreement.cuts)} tensors, "
                "and each stage was compared from the original's values"
            )
        if agreement.unstable:
            shown = ", ".join(map(repr, agreement.unstable[:_UNSTABLE_SHOWN]))
            how += (
                "; not compared, as the original is unstable even within their stage: "
                f"{len(agreement.unstable)} tensors ({shown})"
            )
        return Verification("passed", how, agreement.samples, agreement.largest, verdict.where)

    def _measure_noise(self) -> None:
        """A deep model magnifies rounding on some inputs. This runs it with other kernels and the last bits changed."""
        self.progress("measuring the original's own rounding noise")
        samples = [sample for sample, _ in self.runs]
        self._noise = {sample.label: 0.0 for sample in samples}
        with contextlib.suppress(Refused):  # Without a figure, the tolerance stands.
            outcomes = self._session(self.original, optimized=False).replay(map(nudged, samples))
            for (sample, expected), (_, actual) in zip(self.runs, outcomes):
                if isinstance(actual, Refused):
                    raise actual
                try:
                    self.compare(sample, expected, actual, tally := DifferenceTally(math.inf, exact_labels=False))
                    self._noise[sample.label] = tally.largest or 0.0
                except Mismatch:
                    self._noise[sample.label] = math.inf

    def _check(self, candidate: Path | onnx.ModelProto, *, numbers: bool = True) -> Verification:
        """Without `numbers`, the candidate only has to run, and to be finite where the original is."""
        if self._interface is None:
            return Verification("unverified", self.obstacle)
        tally = self.tally()
        samples, where, comparing = 0, "", False
        try:
            try:
                session = self._session(candidate)
            except OutOfMemory:
                raise
            except Refused as refusal:
                raise Mismatch(f"the result does not load: {refusal}") from None
            interface = Interface(session.inputs, session.outputs)
            freed = check_interface(self._interface, interface, self.signature, self.comparison)
            runs = list(self.runs)
            if freed and not self.signature.random:
                runs += resized_runs(self.signature, self.runs, self._layouts, freed, self.comparison.length_multiple)
            for (sample, expected), (_, actual) in zip(runs, session.replay(sample for sample, _ in runs)):
                if isinstance(actual, OutOfMemory):
                    raise actual
                if isinstance(actual, Refused):
                    return Verification(
                        "failed", f"the result does not run on {sample.label}: {actual}", samples, tally.largest, where
                    )
                samples, where, comparing = samples + 1, session.where, numbers
                self.progress(f"sample {samples} of {len(runs)}")
                noise = min(NOISE_MARGIN * self._noise.get(sample.label, 0), MOST_NOISE)
                tally.tolerance = max(self._tolerance, noise)
                if numbers and (sample.from_user or not self.comparison.calibrated):
                    self.compare(sample, expected, actual, tally)
                elif name := next(
                    (name for name in expected if is_finite(expected[name]) and not is_finite(actual[name])), None
                ):
                    raise Mismatch(f"output {name!r} is not finite where the original is on {sample.label}")
            remark = self._check_long_prompt(session, tally) if numbers and not self.comparison.calibrated else ""
            tally.finish()
        except Mismatch as mismatch:
            return Verification("failed", str(mismatch), samples, tally.largest, where, numbers_differ=comparing)
        except OutOfMemory as lack:
            reason = f"{lack} on the result, after {samples} samples had agreed; verify on a larger machine"
            return Verification("unverified", reason, samples, tally.largest, where)
        if not samples:
            return Verification("unverified", self.obstacle)
        doubt = self._doubt(tally) if numbers else ""
        if self.comparison.on_average and not doubt:
            inputs = "your" if self.comparison.calibrated else "generated"
            average = f"on {inputs} inputs, the worst output is off by {tally.worst_average()[0]:.1%} on average (RMS)"
            return Verification("passed", average, samples, tally.largest, where)
        return Verification("unverified" if doubt else "passed", doubt or remark, samples, tally.largest, where)

    def _check_long_prompt(self, session: Session, tally: DifferenceTally) -> str:
        """Where its recurrences are left as they were, the result rejects the prompt as the original does."""
        if self._too_long is None:
            return ""
        sample, expected = self._too_long
        try:
            actual = session.run(session.cast(sample.feeds))
        except Refused:
            return ""
        self.compare(sample, expected, actual, tally)
        return f"the result also took {sample.label}, and agreed with the original reading it in pieces"

    def compare(self, sample: Sample, expected: Outputs, actual: Outputs, tally: DifferenceTally) -> None:
        try:
            for name, want in expected.items():
                got, layout = actual[name], self._layouts[name]
                if isinstance(want, Random):
                    if want.shape not in (None, getattr(got, "shape", None)):
                        raise Mismatch(f"output {name!r} has shape {got.shape}, not {want.shape}")
                elif isinstance(want, np.ndarray) and isinstance(got, np.ndarray):
                    if self.comparison.last_token_logits and want.ndim == got.ndim == 3 and got.shape[1] == 1:
                        want = want[:, -1:]
                    kept = covered(self.signature, sample.feeds, layout, want.shape, self.comparison.padding_zeroed)
                    if kept is not None and not self.comparison.padding_zeroed:
                        kept = kept | self._unaffected.get((sample.label, name), False)
                    tally.compare(name, want, got, kept)
                else:
                    tally.compare(name, want, got)
        except Mismatch as mismatch:
            raise Mismatch(f"{mismatch} on {sample.label}") from None

    def _doubt(self, tally: DifferenceTally) -> str:
        """Why a check that found no difference still does not show that the results are the same."""
        random = [name for name in self._layouts if all(isinstance(out[name], Random) for _, out in self.runs)]
        if random:
            compared = "the result runs" if tally.largest is None else "the other outputs agree"
            return (
                f"the model is random: output {random[0]!r} differs between runs of the original; "
                f"{compared}; to compare it, pass --sample-inputs that turn the randomness off"
            )
        if tally.largest is None:
            return "the original's outputs are empty or not finite on every sample; pass --sample-inputs"
        return ""
