"""The loop of attempts: plan, rewrite, verify, and amend the plan until no amendment would help."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from ..options import FusionOptions
from ..precision.float16.plan import SENSITIVE
from ..storage import Staged, load_model, stage
from ..verify import Reference, Verification
from . import tradeoffs
from .diagnosis import explain_failure
from .job import Job
from .plan import Plan
from .result import SKIPPED
from .rewriting import Rewritten


class Attempt(NamedTuple):
    rewritten: Rewritten
    staged: Staged
    verification: Verification


@contextlib.contextmanager
def best_attempt(
    job: Job, model: ir.Model, destination: Path | None, external_data: bool | str, verify: bool
) -> Iterator[Attempt]:
    """The last attempt, with its model under a hidden name. Consumes `model`."""
    reference = None
    while True:
        rewritten = job.rewrite(model)
        job.progress("writing")
        with stage(rewritten.model, destination, external_data=external_data) as staged:
            outcome: Verification | Plan = SKIPPED
            if verify:
                job.progress("verifying")
                reference = reference or _record(job)
                outcome = _judge(job, rewritten, staged.path, reference, destination)
            if isinstance(outcome, Verification):
                yield Attempt(rewritten, staged, outcome)
                return
        job, model = replace(job, plan=outcome), load_model(job.source)


def _record(job: Job) -> Reference:
    comparison = tradeoffs.comparison(job.options, job.target)
    return Reference.record(job.source, job.signature, comparison, user_inputs=job.samples, target=job.target)


def _judge(
    job: Job, rewritten: Rewritten, candidate: Path, reference: Reference, destination: Path | None
) -> Verification | Plan:
    """The final verdict on a candidate, or the plan for a better one."""
    if job.options.quantize:
        return _judge_quantized(job, candidate, reference, destination)
    verdict = reference.check(candidate)
    if _needs_more_float32(job, verdict):
        return replace(job.plan, float32_groups=job.plan.float32_groups + 1)
    if verdict.status != "failed":
        return verdict
    job.progress("looking for the rewrite that breaks the model")
    return replace(verdict, reason=f"{verdict.reason}; {explain_failure(job, rewritten.steps, reference, destination)}")


def _judge_quantized(job: Job, candidate: Path, reference: Reference, destination: Path | None) -> Verification | Plan:
    """The noise of int8 would hide a faulty fusion, so the same rewrites are first checked in full precision."""
    exact = replace(job, options=replace(job.options, quantize=None, float16=False, float16_io=False))
    rewritten = exact.rewrite_again()
    strict = replace(reference, comparison=tradeoffs.comparison(exact.options, job.target))
    with stage(rewritten.model, destination) as staged:
        outcome = _judge(exact, rewritten, staged.path, strict, destination)
    if isinstance(outcome, Plan) or outcome.status == "failed":
        return outcome
    if (verdict := reference.check(candidate)).status == "failed":
        return replace(verdict, reason=f"{verdict.reason}; in full precision it is right, so try without --quantize")
    return verdict


def _needs_more_float32(job: Job, verdict: Verification) -> bool:
    """Whether float16 alone cost most of its tolerance: other inputs may cost more."""
    tolerance = tradeoffs.comparison(FusionOptions(float16=True)).tolerance or 0
    if tradeoffs.comparison(job.options).tolerance != tolerance or job.plan.float32_groups == len(SENSITIVE):
        return False
    return (verdict.largest_difference or 0) > tolerance * 2 / 3
