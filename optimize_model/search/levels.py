"""`--max-loss`: looks among calibration's levels for the cheapest one within the bound."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..measure.calibration import Calibration
from ..measure.sameness.result import Mismatch
from .calibration import calibration_for, level_of
from .candidate import Build, Candidate
from .loss import loss_of
from .task import task_for

_MOST_TRIALS = 4
# The held-out loss differs from that on the validation data by chance: this share of the budget is kept back for it.
_LEAST_MARGIN, _MOST_MARGIN, _STANDARD_ERRORS = 0.05, 0.5, 2.0
_CLOSE_ENOUGH = 0.94


def within_max_loss(best: Candidate) -> Iterator[Candidate]:
    for build in best.builds:
        if calibration := calibration_for(build.original, build.config):
            yield (best := best.swapped(_cheapest(build, calibration)))


def _cheapest(build: Build, calibration: Calibration) -> Build:
    """Estimates order the levels, and measurements on the validation data say what an estimate is worth."""
    original, task = build.original, task_for(build.original)
    assert original.data is not None and original.request.max_loss is not None
    budget, level = task.from_option(original.request.max_loss), level_of(original, build.config, calibration)
    estimates = [loss**task.power for loss in calibration.allocation.losses]
    failed, passed = -1, len(estimates) - 1  # at the last level, all weights are floats
    best = build.rival(build.config.amended(level=passed))
    for trial in range(1, _MOST_TRIALS + 1):
        rival = build.rival(build.config.amended(level=level))
        original.progress(f"searching within --max-loss, trial {trial} of {_MOST_TRIALS} at most")
        try:
            found = loss_of(rival, original.data.validation or original.data.probes)
        except Mismatch:
            return rival  # Verification will name the cause.
        loss = max(found.expected_loss, (found.expected_loss + found.loss) / 2)
        margin = np.clip(_STANDARD_ERRORS * found.spread / max(loss, 1e-30), _LEAST_MARGIN, _MOST_MARGIN)
        goal = budget * (1 - margin)
        failed, passed, best = (failed, level, rival) if loss <= goal else (level, passed, best)
        if passed <= failed + 1 or _CLOSE_ENOUGH * goal <= loss <= goal:
            return best
        aim = _CLOSE_ENOUGH ** (0.5 if trial < _MOST_TRIALS else 2)
        allowed = estimates[level] * aim * goal / loss if loss else math.inf
        if (level := next((at for at in range(failed + 1, passed) if estimates[at] <= allowed), passed)) == passed:
            return best
    return build.rival(build.config.amended(level=level)) if passed == len(estimates) - 1 else best
