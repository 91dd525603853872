"""Verifies a result, and if it fails, finds the first rewrite after which it does."""

from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

from . import tradeoffs
from .errors import OptionError
from .graph.program import Step
from .job import Job
from .storage import stage
from .verify import Reference, Verification


def verify_and_explain(job: Job, candidate: Path, steps: list[Step], destination: Path | None) -> Verification:
    """Compares the candidate, which `steps` made, with the original. A failure's reason ends with its cause."""
    job.progress("verifying")
    comparison = tradeoffs.comparison(job.options)
    reference = Reference.record(job.source, job.signature, comparison, user_inputs=job.samples, target=job.target)
    if job.options.quantize:
        return _check_quantized(job, candidate, reference, destination)
    return _check(job, candidate, steps, reference, destination)


def _check_quantized(job: Job, candidate: Path, reference: Reference, destination: Path | None) -> Verification:
    """The noise of int8 would hide a faulty fusion, so the same rewrites are first checked in full precision."""
    exact = replace(job, options=replace(job.options, quantize=None, float16=False, float16_io=False))
    rewritten = exact.rewrite_again()
    strict = replace(reference, comparison=tradeoffs.comparison(exact.options))
    with stage(rewritten.model, destination) as staged:
        verdict = _check(exact, staged.path, rewritten.steps, strict, destination)
    if verdict.status != "failed" and (verdict := reference.check(candidate)).status == "failed":
        return replace(verdict, reason=f"{verdict.reason}; in full precision it is right, so try without --quantize")
    return verdict


def _check(
    job: Job, candidate: Path, steps: list[Step], reference: Reference, destination: Path | None
) -> Verification:
    verdict = reference.check(candidate)
    if verdict.status != "failed" or job.with_more_float32(verdict):
        return verdict
    job.progress("looking for the rewrite that breaks the model")
    return replace(verdict, reason=f"{verdict.reason}; {_cause(job, steps, reference, destination)}")


def _cause(job: Job, steps: list[Step], reference: Reference, destination: Path | None) -> str:
    """Bisects the steps. Trials are staged beside the destination, where there is room for a model."""

    def breaks(trial: Job, step_limit: int | None) -> bool | None:
        """None if a flag cannot be honoured without the rewrites that are missing."""
        try:
            model = trial.rewrite_again(step_limit).model
        except OptionError:
            return None
        with stage(model, destination) as staged:
            return reference.check(staged.path).status == "failed"

    count = bisect_left(range(len(steps)), True, key=lambda limit: bool(breaks(job, limit)))
    flags = " and ".join(tradeoffs.chosen(job.options))
    if count == 0 and not reference.runs:
        return f"the input may be broken, since {reference.obstacle}"
    if count == 0:
        return f"it fails with no optional rewrite too, so {f'try without {flags}' if flags else 'report this model'}"
    culprit = steps[count - 1]
    cause = f"the first rewrite that breaks it is {culprit.rule}, at {culprit.node}"
    without = replace(job, options=replace(job.options, disable={*job.options.disable, culprit.rule}))
    if breaks(without, None) is False:
        return f"{cause}; --disable {culprit.rule} avoids it"
    return f"{cause}; --disable {culprit.rule} is not enough" + (f", so try without {flags}" if flags else "")
