"""Tells a real difference from what the original itself makes of rounding errors."""

import contextlib
import math
from dataclasses import replace

from ...inputs.samples import nudged
from ...models.export import Source
from ...runtime.process import Refused
from .by_sample import check_samples, compare
from .difference import MOST_NOISE, NOISE_MARGIN, DifferenceTally
from .randomness import Random
from .reference import Reference
from .result import Mismatch, Verification
from .stages import Stages

_UNSTABLE_SHOWN = 3


def beyond_rounding(reference: Reference, candidate: Source, verdict: Verification) -> Verification:
    """Whether a difference is more than what the original makes of rounding errors."""
    if not reference.noise:
        _measure_noise(reference)
        if (verdict.largest_difference or math.inf) <= MOST_NOISE:
            verdict = check_samples(reference, candidate)
    noise = max(reference.noise.values())
    if verdict.status == "passed":
        moves = f"rounding alone moves the original's outputs by up to {noise:.1e} of their largest magnitude"
        return replace(verdict, reason=moves)
    failed = reference.runs[min(verdict.samples, len(reference.runs)) - 1][0].label
    # A deep model may pass the limit on one sample by chance; then the other samples tell.
    chaotic = noise > max(MOST_NOISE, reference.tolerance) or reference.noise[failed] * NOISE_MARGIN > max(
        MOST_NOISE, reference.tolerance
    )
    if (
        verdict.status != "failed"
        or not verdict.numbers_differ
        or any(isinstance(value, Random) for _, outputs in reference.runs for value in outputs.values())
    ):
        return verdict
    return _by_stages(reference, candidate, verdict, noise if chaotic else None)


def _by_stages(reference: Reference, candidate: Source, verdict: Verification, chaos: float | None) -> Verification:
    reference.progress("comparing stage by stage")
    stages = Stages(
        reference.original, reference.signature, reference.comparison, reference.tolerance, reference.session
    )
    try:
        agreement = stages.compare(candidate, reference.runs, chaotic=chaos is not None)
    except Mismatch as mismatch:
        return replace(verdict, reason=str(mismatch)) if chaos else verdict
    except Refused:
        return verdict
    if agreement is None and not chaos:
        return verdict
    if (whole := check_samples(reference, candidate, numbers=False)).status != "passed":
        return whole
    if chaos is None:
        how = (
            "an ArgMax or TopK flips at a near-tie, so its scores were compared, and the rest on the original's scores"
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


def _measure_noise(reference: Reference) -> None:
    """A deep model magnifies rounding on some inputs. This runs it with other kernels and the last bits changed."""
    reference.progress("measuring the original's own rounding noise")
    samples = [sample for sample, _ in reference.runs]
    reference.noise = {sample.label: 0.0 for sample in samples}
    with contextlib.suppress(Refused):  # Without a figure, the tolerance stands.
        outcomes = reference.session(reference.original, optimized=False).replay(map(nudged, samples))
        for (sample, expected), (_, actual) in zip(reference.runs, outcomes):
            if isinstance(actual, Refused):
                raise actual
            try:
                compare(reference, sample, expected, actual, tally := DifferenceTally(math.inf, exact_labels=False))
                reference.noise[sample.label] = tally.largest or 0.0
            except Mismatch:
                reference.noise[sample.label] = math.inf
