"""Finds out why a build fails verification, and proposes a Config that avoids it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ..config import Config, Step
from ..errors import OptionError
from ..graph.opsets import OLDEST
from ..graph.program import WHOLE_MODEL
from ..measure.sameness import Reference, check
from ..measure.sameness.assumptions import forget_shapes, names_with_several_sizes, non_binary_masks, stale_shape
from ..notes import Note, warning
from ..passes import tradeoffs
from ..passes.float16.plan import SENSITIVE
from ..passes.rewriting import binary_masks
from ..storage import stage
from .candidate import Build, Candidate
from .verdict import float16_costs_much

_MOST_REPAIRS = 12
_NODES_PER_RULE = 2  # a rule that is wrong at more nodes is left out everywhere, since each costs a search


class Diagnosis(NamedTuple):
    cause: str
    """The end of the error message, if the model is not repaired."""
    warning: Note | None = None
    changes: dict[str, Any] | None = None
    """To the Config; None if nothing would help."""


def keep_sensitive_in_float32(best: Candidate) -> Iterator[Candidate]:
    for at in range(len(best.builds)):
        while (build := best.builds[at]).config.float32_groups < len(SENSITIVE) and build.config.float16:
            if not float16_costs_much(build.config, build.verdict):
                break
            yield (best := best.amended(build, float32_groups=build.config.float32_groups + 1))


def mend(best: Candidate) -> Iterator[Candidate]:
    for at in range(len(best.builds)):
        repairs = 0
        while (build := best.builds[at]).verdict.status == "failed":
            diagnosis, request = _diagnose(build), build.original.request
            is_barred = request.strict or (request.replays and diagnosis.changes)
            if diagnosis.changes is None or is_barred or repairs == _MOST_REPAIRS:
                yield replace(best, failure="; ".join(filter(None, [build.verdict.reason, diagnosis.cause])))
                return
            repairs += 1
            build.original.notes += filter(None, [diagnosis.warning])
            yield (best := best.amended(build, **diagnosis.changes))


def _diagnose(failed: Build) -> Diagnosis:
    verdict, suspect = failed.judgement
    if suspect is None:
        return Diagnosis("")
    config, reference = suspect
    build = failed if config == failed.config else failed.rival(config)
    if verdict.numbers_differ:  # the samples after the one that failed would only slow the search down
        reference = replace(reference, runs=reference.runs[: verdict.samples])
    if found := _contradiction(build, reference) or _broken_assumption(build, reference):
        return found
    steps = build.written.rewritten.steps
    trials = _Bisection(build, reference, expected=len(steps).bit_length() + 2)
    if trials.breaks(config, step_limit=0):
        return _without_rewrites(build, reference)
    count = bisect_left(range(len(steps)), True, lo=min(1, len(steps)), key=lambda at: bool(trials.breaks(config, at)))
    return _blame(build, steps[count - 1], trials) if count else _without_rewrites(build, reference)


class _Bisection:
    def __init__(self, build: Build, reference: Reference, expected: int) -> None:
        self._build, self._reference, self._made, self._expected = build, reference, 0, expected
        self._report = build.original.progress.step("looking for the rewrite that breaks the model")

    def breaks(self, config: Config, step_limit: int | None) -> bool | None:
        """Whether verification fails after that many rewrites; None if a flag needs the later ones."""
        self._made += 1
        self._report(f"trial {self._made} of about {self._expected}")
        trial = self._build.rival(config, step_limit)
        try:
            return check(self._reference, trial.path).status == "failed"
        except OptionError:
            return None


def _contradiction(build: Build, reference: Reference) -> Diagnosis | None:
    """The runtime believes the shapes that a model records, so it may be the original that is computed wrongly."""
    original = build.original
    if original.truth is not original.part.source or not (stale := stale_shape(original.load())):
        return None
    forget_shapes(model := original.load())
    cleaned = original.files.enter_context(stage(model, original.destination)).path
    if check(original.record(cleaned, reference.comparison), build.path).status != "passed":
        return None
    original.truth = cleaned
    cause = f"the input contradicts itself: {stale}, and ONNX Runtime trusts the value_info"
    remedy = "export it again, or clear its value_info"
    outcome = "the result follows the nodes, and was compared with the input without its recorded shapes"
    return Diagnosis(f"{cause}; {remedy}", warning("stale-shapes", f"{cause}; {outcome}; {remedy}"), {})


def _broken_assumption(build: Build, reference: Reference) -> Diagnosis | None:
    """The rewrites may be right, and the samples may break an assumption that they rely on."""
    signature, samples = build.original.signature, [sample for sample, _ in reference.runs]
    for name, sizes in names_with_several_sizes(signature, samples).items():
        if name not in build.config.split_names:
            cause = f"axes with the same name are assumed to be equal, but {name!r} is {sizes}"
            remedy = "give them different names in the export"
            text = f"{cause}; they were treated as different, which may prevent fusions; {remedy}"
            return Diagnosis(f"{cause}; {remedy}", warning("axes-differ", text), {"split_names": [name]})
    for name in sorted(non_binary_masks(samples, binary_masks(signature, build.config))):
        cause = f"an integer mask is assumed to hold only 0 and 1, but {name!r} has other values in --sample-inputs"
        text = f"{cause}; it was not treated as a mask, which may be slower; pass a 0/1 mask if that is what you feed"
        return Diagnosis(f"{cause}; pass a 0/1 mask", warning("mask-not-binary", text), {"weighing_masks": [name]})
    return None


def _without_rewrites(build: Build, reference: Reference) -> Diagnosis:
    opset, flags = build.original.figures.opset, " and ".join(tradeoffs.chosen(build.config))
    if not reference.runs:
        return Diagnosis(f"the input may be broken, since {reference.obstacle}")
    if opset < OLDEST and not build.config.keeps_opset and not flags:
        cause, remedy = (
            f"converting it from opset {opset} to {OLDEST} changes its results",
            "export it with a newer opset",
        )
        note = warning("opset-kept", f"{cause}, so it is left as it is; {remedy}")
        return Diagnosis(f"{cause}; {remedy}", note, {"keeps_opset": True})
    return Diagnosis(
        "it also fails with every optional rewrite disabled, "
        f"so {f'try without {flags}' if flags else 'keep the original, and report this model'}"
    )


def _blame(build: Build, culprit: Step, trials: _Bisection) -> Diagnosis:
    config, (rule, node) = build.config, culprit
    cause = f"the first rewrite that breaks it is {rule}, at {node}"
    without = {"disable": [rule], "enable": tuple(set(config.enable) - {rule})}
    if build.original.request.strict:
        if trials.breaks(config.amended(**without), None) is False:
            return Diagnosis(f"{cause}; --disable {rule} avoids it")
        flags = " and ".join(tradeoffs.chosen(config))
        return Diagnosis(f"{cause}; --disable {rule} is not enough" + (f", so try without {flags}" if flags else ""))
    is_repeated = culprit in config.left_out or sum(step.rule == rule for step in config.left_out) >= _NODES_PER_RULE
    everywhere = is_repeated or node == WHOLE_MODEL
    text = (
        f"the rewrite {rule} changed the results at {node}, so it was left out "
        f"{'everywhere' if everywhere else 'there'}; please report it, and pass --disable {rule} to skip this search"
    )
    changes = without if everywhere else {"left_out": [culprit]}
    return Diagnosis(f"{cause}; try --disable {rule}", warning("rewrite-left-out", text), changes)
