"""The loop of attempts: plan, rewrite, verify, and amend the plan until no amendment would help."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from ..measure.sameness import Reference, Verification
from ..measure.sameness.assumptions import forget_shapes, stale_shape
from ..options import FusionOptions
from ..passes.float16.plan import SENSITIVE
from ..runtime.session import installed_version
from ..storage import Staged, load_model, stage
from ..targets.releases import OLDEST
from . import tradeoffs
from .diagnosis import Diagnosis, diagnose
from .job import Job
from .plan import Plan
from .result import SKIPPED
from .rewriting import Rewritten

_MOST_REPAIRS = 12


class Attempt(NamedTuple):
    job: Job
    rewritten: Rewritten
    staged: Staged
    verification: Verification


@contextlib.contextmanager
def best_attempt(
    job: Job, model: ir.Model, destination: Path | None, external_data: bool | str, verify: bool
) -> Iterator[Attempt]:
    """The last attempt, with its model under a hidden name. Consumes `model`."""
    with contextlib.ExitStack() as files:
        judge = _Judge(job, destination, files)
        while True:
            rewritten = job.rewrite(model)
            job.progress("writing")
            with stage(
                rewritten.model,
                destination,
                external_data=external_data,
                keep=filter(None, [job.samples, job.data.path if job.data else None]),
            ) as staged:
                outcome = judge(job, rewritten, staged.path) if verify else SKIPPED
                if isinstance(outcome, Verification):
                    yield Attempt(job, rewritten, staged, outcome)
                    return
            job, model = replace(job, plan=outcome), load_model(job.source)


class _Judge:
    """Gives the final verdict on a candidate, or the plan for a better one. The original is run only once."""

    def __init__(self, job: Job, destination: Path | None, files: contextlib.ExitStack) -> None:
        self._first_job, self._destination, self._files = job, destination, files

    @cached_property
    def _reference(self) -> Reference:
        return self._record(self._first_job.source)

    def _record(self, original: Path | onnx.ModelProto) -> Reference:
        job = self._first_job
        comparison = tradeoffs.comparison(job.options, job.target)
        return Reference.record(
            original,
            job.signature,
            comparison,
            user_inputs=job.samples,
            data=job.data_samples,
            target=job.target,
            progress=job.progress.detail,
        )

    @cached_property
    def _on_own_text(self) -> Reference | None:
        self._first_job.progress("generating text to verify on")
        return self._reference.on_own_text()

    def __call__(self, job: Job, rewritten: Rewritten, candidate: Path) -> Verification | Plan:
        job.progress("verifying")
        if (installed := installed_version()) and installed < (oldest := rewritten.oldest).version > OLDEST:
            reason = (
                f"it needs ONNX Runtime {oldest.version} ({oldest.reason}), and {installed} is installed; "
                "verify it where that one is"
            )
            return Verification("unverified", reason)
        if job.options.quantize:
            return self._quantized(job, candidate)
        reference = self._reference
        verdict = reference.check(candidate)
        if _float16_costs_much(job, verdict) and self._on_own_text:
            random = (
                "on random tokens and KV caches, "
                f"float16 differs by {verdict.largest_difference:.1e} of an output's largest magnitude or more"
            )
            verdict = (reference := self._on_own_text).check(candidate)
            if verdict.status == "passed":
                verdict = replace(verdict, reason=f"compared on text that the original generated; {random}")
        if _float16_costs_much(job, verdict) and job.plan.float32_groups < len(SENSITIVE):
            return replace(job.plan, float32_groups=job.plan.float32_groups + 1)
        return self._mended(job, rewritten, verdict, reference, candidate)

    def _quantized(self, job: Job, candidate: Path) -> Verification | Plan:
        """Quantization noise would hide a faulty fusion, so the same rewrites are first checked in full precision."""
        exact = replace(job, options=replace(job.options, quantize=None, float16=False, float16_io=False))
        rewritten = exact.rewrite_again()
        strict = replace(self._reference, comparison=tradeoffs.comparison(exact.options, job.target))
        with stage(rewritten.model, self._destination) as staged:
            if (verdict := strict.check(staged.path)).status == "failed":
                return self._mended(exact, rewritten, verdict, strict, staged.path)
        reference = self._reference
        if job.plan.recipes is not None:
            # Calibration sees no padding, whose outputs may so move far more than those of real tokens.
            comparison = replace(reference.comparison, calibrated=True, padding_zeroed=True)
            reference = replace(reference, comparison=comparison)
        elif job.options.quantize == "int4":
            # On random tokens and KV caches, a sound int4 model looks broken.
            reference = self._on_own_text or reference
        if (verdict := reference.check(candidate)).status == "failed":
            remedy = "try without --quantize, or with " + ("a smaller --max-loss" if job.data else "--data")
            return replace(verdict, reason=f"{verdict.reason}; in full precision it is right, so {remedy}")
        return verdict

    def _mended(
        self, job: Job, rewritten: Rewritten, verdict: Verification, reference: Reference, candidate: Path
    ) -> Verification | Plan:
        if verdict.status != "failed":
            return verdict
        if verdict.numbers_differ:  # the samples after the one that failed would only slow the search down
            reference = replace(reference, runs=reference.runs[: verdict.samples])
        diagnosis = self._contradiction(job, reference, candidate) or diagnose(
            job, rewritten.steps, reference, self._destination
        )
        if diagnosis.repair and not job.strict and len(job.plan.repairs) < _MOST_REPAIRS:
            return diagnosis.repair
        return replace(verdict, reason=f"{verdict.reason}; {diagnosis.cause}")

    def _contradiction(self, job: Job, reference: Reference, candidate: Path) -> Diagnosis | None:
        """The runtime believes the shapes that a model records, so it may be the original that is computed wrongly."""
        if reference.original is not job.source or not (stale := stale_shape(load_model(job.source))):
            return None
        forget_shapes(model := load_model(job.source))
        cleaned = self._record(self._files.enter_context(stage(model, self._destination)).path)
        if replace(cleaned, comparison=reference.comparison).check(candidate).status != "passed":
            return None
        self._reference = cleaned
        cause = f"the input contradicts itself: {stale}, and ONNX Runtime trusts the value_info"
        remedy = "export it again, or clear its value_info"
        return Diagnosis(
            f"{cause}; {remedy}",
            job.plan.repaired(
                f"{cause}; the result follows the nodes, "
                f"and was compared with the input without its recorded shapes; {remedy}"
            ),
        )


def _float16_costs_much(job: Job, verdict: Verification) -> bool:
    """Whether float16 alone cost most of its tolerance: other inputs may cost more."""
    tolerance = tradeoffs.comparison(FusionOptions(float16=True)).tolerance or 0
    is_widest = tradeoffs.comparison(job.options).tolerance == tolerance
    return is_widest and (verdict.largest_difference or 0) > tolerance * 2 / 3
