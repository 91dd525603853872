"""Finds out why a model fails verification, and how the next attempt can avoid it."""

from bisect import bisect_left
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..errors import OptionError
from ..graph.opsets import OLDEST
from ..graph.program import Step
from ..measure.sameness import Reference
from ..measure.sameness.assumptions import names_with_several_sizes, non_binary_masks
from ..storage import stage
from . import tradeoffs
from .job import Job
from .plan import Plan

_NODES_PER_RULE = 2  # a rule that is wrong at more nodes is left out everywhere, since each costs a search


class Diagnosis(NamedTuple):
    cause: str
    """The end of the error message, if the model is not repaired."""
    repair: Plan | None = None


def diagnose(job: Job, steps: list[Step], reference: Reference, destination: Path | None) -> Diagnosis:
    """Trials are staged beside the destination, where there is room for a model."""
    trials = _Trials(job, reference, destination, expected=len(steps).bit_length() + 2)
    if found := _broken_assumption(job, reference):
        return found
    if trials.breaks(job, step_limit=0):
        return _without_rewrites(job, reference)
    count = bisect_left(
        range(len(steps)), True, lo=min(1, len(steps)), key=lambda limit: bool(trials.breaks(job, limit))
    )
    return _blame(job, steps[count - 1], trials) if count else _without_rewrites(job, reference)


class _Trials:
    def __init__(self, job: Job, reference: Reference, destination: Path | None, expected: int) -> None:
        self._progress, self._reference, self._destination = job.progress, reference, destination
        self._made, self._expected = 0, expected

    def breaks(self, trial: Job, step_limit: int | None) -> bool | None:
        """Whether verification fails after that many rewrites; None if a flag needs the later ones."""
        self._made += 1
        self._progress(f"looking for the rewrite that breaks the model: trial {self._made} of about {self._expected}")
        try:
            model = trial.rewrite_again(step_limit).model
        except OptionError:
            return None
        with stage(model, self._destination) as staged:
            return self._reference.check(staged.path).status == "failed"


def _broken_assumption(job: Job, reference: Reference) -> Diagnosis | None:
    """The rewrites may be right, and the samples may break an assumption that they rely on."""
    plan, samples = job.plan, [sample for sample, _ in reference.runs]
    for name, sizes in names_with_several_sizes(job.signature, samples).items():
        if name not in plan.split_names:
            cause = f"axes with the same name are assumed to be equal, but {name!r} is {sizes}"
            remedy = "give them different names in the export"
            warning = f"{cause}; they were treated as different, which may prevent fusions; {remedy}"
            return Diagnosis(f"{cause}; {remedy}", plan.repaired(warning, split_names=plan.split_names | {name}))
    for name in sorted(non_binary_masks(samples, job.mask_inputs) - plan.weighing_masks):
        cause = f"an integer mask is assumed to hold only 0 and 1, but {name!r} has other values in --sample-inputs"
        warning = (
            f"{cause}; it was not treated as a mask, which may be slower; pass a 0/1 mask if that is what you feed"
        )
        return Diagnosis(
            f"{cause}; pass a 0/1 mask", plan.repaired(warning, weighing_masks=plan.weighing_masks | {name})
        )
    return None


def _without_rewrites(job: Job, reference: Reference) -> Diagnosis:
    if not reference.runs:
        return Diagnosis(f"the input may be broken, since {reference.obstacle}")
    if job.before.opset < OLDEST and not job.plan.keeps_opset and not tradeoffs.chosen(job.options):
        cause = f"converting it from opset {job.before.opset} to {OLDEST} changes its results"
        remedy = "export it with a newer opset"
        return Diagnosis(
            f"{cause}; {remedy}", job.plan.repaired(f"{cause}, so it is left as it is; {remedy}", keeps_opset=True)
        )
    flags = " and ".join(tradeoffs.chosen(job.options))
    return Diagnosis(
        "it also fails with every optional rewrite disabled, "
        f"so {f'try without {flags}' if flags else 'keep the original, and report this model'}"
    )


def _blame(job: Job, culprit: Step, trials: _Trials) -> Diagnosis:
    plan, rule = job.plan, culprit.rule
    cause = f"the first rewrite that breaks it is {rule}, at {culprit.node}"
    if job.strict:
        without = replace(job, plan=replace(plan, disabled=plan.disabled | {rule}))
        if trials.breaks(without, None) is False:
            return Diagnosis(f"{cause}; --disable {rule} avoids it")
        flags = " and ".join(tradeoffs.chosen(job.options))
        return Diagnosis(f"{cause}; --disable {rule} is not enough" + (f", so try without {flags}" if flags else ""))
    wrong, next_step = (
        f"the rewrite {rule} changed the results at {culprit.node}",
        f"please report it, and pass --disable {rule} to skip this search",
    )
    if culprit in plan.left_out or sum(step.rule == rule for step in plan.left_out) >= _NODES_PER_RULE:
        repair = plan.repaired(
            f"{wrong} too, so it was left out everywhere; {next_step}", disabled=plan.disabled | {rule}
        )
    else:
        repair = plan.repaired(f"{wrong}, so it was left out there; {next_step}", left_out=plan.left_out | {culprit})
    return Diagnosis(f"{cause}; try --disable {rule}", repair)
