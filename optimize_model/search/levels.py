"""Looks among calibration's levels for the cheapest that are within `--max-loss`, or that leave the model sound."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..measure.calibration import Calibration
from ..measure.loss import Measurement
from ..measure.sameness.result import Mismatch
from ..notes import Note
from ..runtime.process import OutOfMemory
from .calibration import calibration_for, level_of, most_precise_layers
from .candidate import Build, Candidate

Share = Callable[[Measurement], float]
"""Of the loss that is allowed."""

_USUAL_TRIALS = 4
_CLOSE_ENOUGH = 0.94
_SOUND = 0.6  # of the loss that would be broken


def within_max_loss(best: Candidate) -> Iterator[Candidate]:
    max_loss = best.builds[0].original.request.max_loss
    yield cheapest(best, lambda found: found.cautious_share(max_loss))


def keep_sound(best: Candidate) -> Iterator[Candidate]:
    """A quantized job that is broken gets calibrated, which keeps its costly layers more precise."""
    request = best.builds[0].original.request
    if (
        not any(build.config.quantize for build in best.builds)
        or not best.is_measured
        or not best.meter.has("validation")
    ):
        return
    try:
        breakage = best.loss("validation").breakage(request.max_loss)
    except Mismatch as mismatch:
        breakage = str(mismatch)
    except OutOfMemory:
        return
    if breakage is None or any(build.verdict.status == "failed" and build.judgement.suspect for build in best.builds):
        return
    best = cheapest(best.calibrated(), lambda found: found.damage() / _SOUND, only_upwards=True)
    for build in best.builds:
        if build.config.calibrated:
            layers = most_precise_layers(build.original, build.config)
            text = f"as first quantized, {breakage}; so it was calibrated" + (
                layers and f", and these layers are more precise: {layers}"
            )
            build.original.notes.append(Note("kept-more-precise", text))
    yield best


class _Rung(NamedTuple):
    estimate: float
    levels: dict[Build, int]


def cheapest(best: Candidate, share: Share, *, only_upwards: bool = False) -> Candidate:
    """Estimates order the levels, and measurements on the validation data say what an estimate is worth."""
    calibrated = [build for build in best.builds if calibration_for(build.original, build.config)]
    if not calibrated or not best.meter.has("validation"):
        return best
    rungs, start = _ladder(best, calibrated)
    power = best.meter.distance(calibrated[-1].original.part).power
    estimates = [rung.estimate**power for rung in rungs]

    latest = {build: build for build in calibrated}

    def at(place: int) -> Candidate:
        for build, level in rungs[place].levels.items():
            if level != _level(latest[build]):
                latest[build] = build.rival(build.config.amended(level=level))
        return Candidate(tuple(latest.get(build, build) for build in best.builds))

    failed, passed = start - 1 if only_upwards else -1, len(rungs) - 1  # at the last rung, all weights are floats
    place, within = start, None
    for trial in itertools.count(1):
        best.builds[0].original.progress(f"searching for the precision that is needed, trial {trial}")
        try:
            used = share((rival := at(place)).loss("validation"))
        except Mismatch:
            used = math.inf
        except OutOfMemory:  # More precise levels would need more still.
            return within or best
        failed, passed, within = (failed, place, rival) if used <= 1 else (place, passed, within)
        if passed <= failed + 1 or _CLOSE_ENOUGH <= used <= 1 or (within and trial >= _USUAL_TRIALS):
            break
        allowed = estimates[place] * _CLOSE_ENOUGH ** (trial / 2) / used if used > 0 else math.inf
        place = next((rung for rung in range(failed + 1, passed) if estimates[rung] <= allowed), passed)
        if used == math.inf or trial >= _USUAL_TRIALS:  # The estimates do not show what is wrong.
            place = (failed + passed + 1) // 2
        if place == passed:
            break
    return within or at(passed)


def _ladder(best: Candidate, calibrated: list[Build]) -> tuple[list[_Rung], int]:
    """Each rung makes the graph that loses most one level more precise. Also gives the rung of the present levels."""
    losses, present = {}, 0.0
    for build in calibrated:
        own, level = _calibration(build).allocation.losses, _level(build)
        scale = _scale(best, build, own[level]) if len(calibrated) > 1 else 1.0
        losses[build], present = [loss * scale for loss in own], max(present, own[level] * scale)
    levels, rungs = dict.fromkeys(calibrated, 0), []
    while True:
        rungs.append(_Rung(max(losses[build][level] for build, level in levels.items()), dict(levels)))
        if not (below_top := [build for build, level in levels.items() if level + 1 < len(losses[build])]):
            return rungs, next(place for place, rung in enumerate(rungs) if rung.estimate <= present)
        levels[max(below_top, key=lambda build: losses[build][levels[build]])] += 1


def _calibration(build: Build) -> Calibration:
    calibration = calibration_for(build.original, build.config)
    assert calibration is not None
    return calibration


def _level(build: Build) -> int:
    return level_of(build.original, build.config, _calibration(build))


def _scale(best: Candidate, build: Build, estimate: float) -> float:
    """A decoder's estimates are the job's KL divergence already. What an encoder's cost the job is measured."""
    part = build.original.part
    with contextlib.suppress(Mismatch, OutOfMemory):
        if estimate and best.meter.feeds_another(part):
            return best.meter.loss({part: build.path}, "validation").kl_divergence / estimate or 1.0
    return 1.0
