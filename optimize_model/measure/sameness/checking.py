"""Checks a candidate against the reference, with one model in memory at a time."""

import contextlib
from dataclasses import replace
from functools import partial

from ...inputs import conversations
from ...models.decoders import ports_of
from ...models.export import Source
from ...runtime.process import OutOfMemory, Refused
from . import generation
from .by_sample import check_samples
from .reference import Reference
from .result import Verification
from .rounding import beyond_rounding
from .ties import meets_near_tie

_VARIANTS = 3  # of the prompts, where choices flip at near-ties


def check(reference: Reference, candidate: Source) -> Verification:
    comparison, signature, target = reference.comparison, reference.signature, reference.target
    if comparison.generates:
        verdict = _check_generation(reference, candidate)
    else:
        verdict = check_samples(reference, candidate)
        # Under a lossy flag, a difference is the flag's cost, and no sign of an unstable original.
        if verdict.status == "failed" and verdict.numbers_differ and (comparison.tolerance is None or signature.speaks):
            verdict = beyond_rounding(reference, candidate, verdict)
    if verdict.status == "passed" and signature.random:
        reason = "; ".join(filter(None, ["both models were fed the same random numbers", verdict.reason]))
        verdict = replace(verdict, reason=reason)
    on_cpu_only = (target.on_gpu or target.in_browser) and verdict.where and not verdict.where.startswith("CUDA")
    return replace(verdict, on_target=False) if on_cpu_only else verdict


def _check_generation(reference: Reference, candidate: Source) -> Verification:
    if not reference.runs:
        return Verification("unverified", reference.obstacle)
    try:
        session, ports = reference.session(candidate), ports_of(reference.signature)
    except OutOfMemory as lack:
        return Verification("unverified", f"{lack} on the result; verify on a larger machine")
    except Refused as refusal:
        return Verification("failed", f"the result does not load: {refusal}")
    outcomes = session.replay(conversations.with_caches(session, ports, (sample for sample, _ in reference.runs)))
    # With --disable last-real-token, the logits are those of every position.
    results = (
        found if isinstance(found, Refused) else conversations.last_real(ports, sample, found[ports.logits])
        for sample, found in outcomes
    )
    verdict = generation.judge(reference.runs, results, reference.tally(), session.where)
    del session, outcomes, results
    is_exact = reference.comparison.tolerance is None
    return _past_near_tie(reference, candidate, verdict) if verdict.numbers_differ and is_exact else verdict


def _past_near_tie(reference: Reference, candidate: Source, verdict: Verification) -> Verification:
    """Once another expert is chosen the texts part, so the whole check is made again on other prompts."""
    failed = conversations.split(sample for sample, _ in reference.runs[: verdict.samples])[-1]
    cached = partial(conversations.with_caches, ports=ports_of(reference.signature), samples=failed)
    with contextlib.suppress(Refused):
        if reference.variant + 1 < _VARIANTS and meets_near_tie(partial(reference.session, candidate), cached):
            other = replace(reference, runs=[], variant=reference.variant + 1)
            again = _check_generation(
                other.with_conversations(reference.session(reference.original), reference.own), candidate
            )
            if again.status == "passed":
                flip = "on earlier prompts, a TopK flipped at a near-tie"
                return again if flip in again.reason else replace(again, reason=f"{again.reason}; {flip}")
    return verdict
