"""Whether a build gives the original's results, as far as its Config promises."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ..config import Config
from ..measure.sameness import Comparison, Reference, Verification, check
from ..passes import tradeoffs
from ..runtime.session import installed_version
from ..targets import Target
from ..targets.releases import OLDEST

if TYPE_CHECKING:
    from .candidate import Build


class Judgement(NamedTuple):
    verdict: Verification
    suspect: tuple[Config, Reference] | None = None
    """After a failure that a rewrite may have caused: the Config to search, and what it fails against."""


def comparison(config: Config) -> Comparison:
    return Comparison(
        tolerance=tradeoffs.tolerance(config),
        right_padding_only=config.assume_right_padding,
        padding_zeroed=config.remove_padding or (config.assume_right_padding and Target(config.target).on_gpu),
        last_token_logits=config.last_token_logits,
        length_multiple=16 if config.qordered else 1,
        shared_rows=tradeoffs.SHARED_ROWS not in config.disable,
        generates=config.genai,
        context_length=config.context_length,
        axes_renamed=config.dynamic_axes,
        # On generated inputs, single elements of a sound int8 model move by half their range.
        on_average=tradeoffs.rounds_to_integers(config),
    )


def judge(build: Build) -> Judgement:
    original, oldest = build.original, build.written.rewritten.oldest
    if not original.request.verify:
        return Judgement(Verification("skipped", "verification was turned off"))
    original.progress("verifying")
    if (installed := installed_version()) and installed < oldest.version > OLDEST:
        reason = (
            f"it needs ONNX Runtime {oldest.version} ({oldest.reason}), and {installed} is installed; "
            "verify it where that one is"
        )
        return Judgement(Verification("unverified", reason))
    if tradeoffs.rounds_to_integers(build.config):
        return _quantized(build)
    reference = original.reference(comparison(build.config))
    verdict = check(reference, build.path)
    if float16_costs_much(build.config, verdict) and (own := original.reference_on_own_text(reference.comparison)):
        random = (
            "on random tokens and KV caches, "
            f"float16 differs by {verdict.largest_difference:.1e} of an output's largest magnitude or more"
        )
        if (verdict := check(reference := own, build.path)).status == "passed":
            verdict = replace(verdict, reason=f"compared on text that the original generated; {random}")
    return Judgement(verdict, (build.config, reference) if verdict.status == "failed" else None)


def _quantized(build: Build) -> Judgement:
    """Quantization noise would hide a faulty fusion, so the same rewrites are first checked in full precision.

    What it does to generated inputs says nothing about real ones, so on those it only has to run and be finite.
    """
    original, config = build.original, build.config
    # Large experts are fused only to be quantized, and that rewrite is to be checked too.
    precise = tradeoffs.exact(config).amended(enable=list({"experts"} & build.written.rewritten.rules.keys()))
    if (exact := build.rival(precise).judgement).verdict.status == "failed":
        return exact
    wanted, has_samples = comparison(config), original.request.sample_inputs is not None
    reference = original.reference(wanted)
    # Calibration sees no padding, whose outputs may so move far more than those of real tokens.
    lenient = replace(wanted, calibrated=has_samples or original.has_data, padding_zeroed=True)
    lenient = lenient if has_samples else replace(lenient, tolerance=math.inf)
    verdict = check(replace(reference, comparison=lenient), build.path)
    if verdict.status == "failed":
        remedy = "try without --quantize, or with " + ("a smaller --max-loss" if original.has_data else "--data")
        remedy = "try without --kv-cache" if config.kv_cache else remedy
        return Judgement(replace(verdict, reason=f"{verdict.reason}; in full precision it is right, so {remedy}"))
    if verdict.status == "passed" and exact.verdict.status == "unverified":
        return exact
    return Judgement(verdict)


def float16_costs_much(config: Config, verdict: Verification) -> bool:
    """Whether float16 alone cost most of its tolerance: other inputs may cost more."""
    tolerance = tradeoffs.TRADEOFFS["float16"].tolerance or 0
    return tradeoffs.tolerance(config) == tolerance and (verdict.largest_difference or 0) > tolerance * 2 / 3
