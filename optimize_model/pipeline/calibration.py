"""`--quantize` with `--data`: calibrates once, and then looks for the cheapest model within `--max-loss`."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..measure.accuracy import LayerCost
from ..measure.calibration import Calibration, Probes, calibrate
from ..measure.sameness.result import Mismatch
from ..models.signature import Role
from ..runtime.feeds import Feeds
from ..runtime.process import Refused
from .actions import Actions
from .job import Job
from .measuring import Meter, with_all_logits

_MOST_TRIALS = 4
_COSTLIEST_SHOWN = 5
# The held-out loss differs from that on the validation data by chance: this share of the budget is kept back for it.
_LEAST_MARGIN, _MOST_MARGIN, _STANDARD_ERRORS = 0.05, 0.5, 2.0
_CLOSE_ENOUGH = 0.94


class Calibrated(NamedTuple):
    job: Job
    costliest: list[LayerCost]


def calibrated(job: Job, meter: Meter | None, folder: Path) -> Calibrated:
    """The job with a recipe for each weight, whose integers lie in `folder`."""
    is_wanted = job.options.quantize and "quantize" not in job.options.disable
    if meter is None or not is_wanted or (calibration := _calibrate(job, meter, folder)) is None:
        return Calibrated(job, [])
    level = calibration.allocation.balanced(meter.task.negligible)
    if meter.budget is not None:
        level = _within(meter.budget, level, job, meter, calibration)
    choices = calibration.allocation.choices(level)
    losses = {weight: weight.loss(choice) for weight, choice in choices.items() if weight.loss(choice)}
    costliest = [
        LayerCost(weight.name, str(choices[weight].scheme), losses[weight] / sum(losses.values()))
        for weight in sorted(losses, key=losses.__getitem__, reverse=True)[:_COSTLIEST_SHOWN]
    ]
    return Calibrated(_at(level, job, calibration), costliest)


def _calibrate(job: Job, meter: Meter, folder: Path) -> Calibration | None:
    job.progress("preparing calibration")
    task, data, actions = meter.task, meter.data, Actions(job.options, job.signature)
    options = replace(with_all_logits(job).options, float16=False, float16_io=False)
    if (program := replace(job, options=options).before_quantizing()) is None:
        return None
    switches = {spec.name: data.probes[0].feeds[spec.name] for spec in job.signature.with_role(Role.CACHE_BRANCH)}
    samples, probes = (
        [sample for sample in part if all(np.all(sample.feeds[name] == on) for name, on in switches.items())]
        for part in (data.calibration, data.probes)
    )

    def distance(feeds: Feeds, want: np.ndarray, got: np.ndarray) -> float:
        if want.shape != got.shape:  # Noise changed a predicted duration.
            return 1.0
        return float(task.distances(task.units(feeds, want), task.units(feeds, got)).mean())

    try:
        with np.errstate(all="ignore"):
            return calibrate(
                program,
                samples,
                Probes(probes, task.output, distance),
                folder,
                bits=actions.bits,
                in_float16=job.options.float16,
                ids=actions.token_inputs,
                switches=switches,
                step=job.progress.step,
            )
    except Refused as refusal:
        raise InputError(f"cannot calibrate on {data.path}: {refusal}") from refusal


def _at(level: int, job: Job, calibration: Calibration) -> Job:
    return replace(job, plan=replace(job.plan, recipes=calibration.recipes(level, job.progress.step("rounding"))))


def _within(budget: float, level: int, job: Job, meter: Meter, calibration: Calibration) -> int:
    """Estimates order the levels, and measurements on the validation data say what an estimate is worth."""
    estimates = [loss**meter.task.power for loss in calibration.allocation.losses]
    failed, passed = -1, len(estimates) - 1  # at the last level, all weights are floats
    for trial in range(1, _MOST_TRIALS + 1):
        candidate = _at(level, job, calibration)
        job.progress(f"searching within --max-loss, trial {trial}")
        try:
            found = meter.measure(candidate, meter.data.validation or meter.data.probes)
        except Mismatch:
            return level  # Verification will name the cause.
        loss = max(found.expected_loss, (found.expected_loss + found.loss) / 2)
        margin = np.clip(_STANDARD_ERRORS * found.spread / max(loss, 1e-30), _LEAST_MARGIN, _MOST_MARGIN)
        goal = budget * (1 - margin)
        failed, passed = (failed, level) if loss <= goal else (level, passed)
        if passed <= failed + 1 or _CLOSE_ENOUGH * goal <= loss <= goal:
            break
        aim = _CLOSE_ENOUGH ** (0.5 if trial < _MOST_TRIALS else 2)
        allowed = estimates[level] * aim * goal / loss if loss else math.inf
        level = next((at for at in range(failed + 1, passed) if estimates[at] <= allowed), passed)
        if level == passed:
            break
    else:
        return level if passed == len(estimates) - 1 else passed
    return passed
