"""Measures and times the candidates of `--fastest`, and keeps the table of what was tried."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from ..errors import OptionError
from ..measure.loss import Measurement
from ..measure.sameness.result import Mismatch
from ..measure.timing import NotTimed, Timed, Timing, benchmark_job
from ..models.figures import Figures
from ..notes import Note
from ..passes import tradeoffs
from ..runtime.loaded_export import Files
from ..runtime.process import OutOfMemory
from .candidate import Candidate

_LEAST_GAIN = 1.03  # below it, noise would choose a model that loses more for nothing
_SECONDS = 2.0


@dataclass(frozen=True)
class Trial:
    name: str
    speed: float | None
    """Relative to the original; None where the target cannot be timed."""
    loss: float | None
    """Of the first output, on data that it was not fitted to; None if the model does not run."""
    share: float | None
    """Of its bound that the worst output has lost, with a margin for chance. Up to 1 is within."""
    size: int
    outcome: Literal["shipped", "slower", "too lossy", "offered"] = "slower"


@dataclass
class Standings:
    """The report's part."""

    measure: str = ""
    bounds: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)


class Contest:
    def __init__(self) -> None:
        self.standings = Standings()
        self._entries: list[tuple[Candidate | None, Trial]] = []
        self._leader: tuple[Candidate, Trial] | None = None
        self._running: Timed | None = None
        """The leader, loaded."""

    @property
    def leader(self) -> Candidate:
        assert self._leader is not None
        return self._leader[0]

    def gain_over_leader(self, trial: Trial) -> float | None:
        assert self._leader is not None
        return trial.speed and self._leader[1].speed and trial.speed / self._leader[1].speed

    def enter(self, name: str, rival: Candidate, *, least_gain: float = _LEAST_GAIN, is_offer: bool = False) -> Trial:
        """It takes the lead if it is within the bound and faster, or cannot be timed."""
        name += ", int8 KV cache" * any(build.config.kv_cache for build in rival.builds)
        rival.builds[0].original.progress(f"trying {name}")
        try:
            size = sum(build.figures.size for build in rival.builds)
        except OptionError:  # the form does not suit this model
            if self._leader is None:
                raise
            return Trial(name, None, None, None, 0, "too lossy")
        if self._leader and not is_lossy(self.leader) and _figures(rival) == _figures(self.leader):
            return Trial(name, None, 0.0, 0.0, size)  # it found nothing to change
        loss, share = (0.0, 0.0) if is_offer else self._loss(rival)
        speed, running = self._speed(rival, least_gain) if share is not None else (None, None)
        trial = Trial(name, speed, loss, share, size)
        if is_offer or share is None or share > 1:
            trial = replace(trial, outcome="offered" if is_offer else "too lossy")
        elif self._leader is None or (self.gain_over_leader(trial) or least_gain) >= least_gain:
            self._leader, self._running = (rival, trial), running
        # Only one that could be shipped keeps its files.
        self._entries.append((rival if trial.outcome == "slower" else None, trial))
        return trial

    def adopt(self, best: Candidate) -> None:
        """Another proposer has improved on the leader."""
        if best is not self.leader:
            assert self._leader is not None
            self.enter(f"{self._leader[1].name}, tuned", best, least_gain=1.0)

    def disqualify_leader(self) -> None:
        """The fastest of those that lose less takes its place. The first entry is exact."""
        assert self._leader is not None
        leader, failed = self._leader
        self._entries = [
            (None, replace(trial, outcome="too lossy"))
            if rival is leader or (rival and trial.share and trial.share >= (failed.share or 0))
            else (rival, trial)
            for rival, trial in self._entries
        ]
        left = [(rival, trial) for rival, trial in self._entries if rival]
        self._leader, self._running = max(left, key=lambda entry: entry[1].speed or 0), None

    def close(self) -> Standings:
        self._running, leader = None, self._leader and self._leader[1]
        trials = [replace(trial, outcome="shipped") if trial is leader else trial for _, trial in self._entries]
        return replace(self.standings, trials=trials)

    def _loss(self, rival: Candidate) -> tuple[float | None, float | None]:
        if not is_lossy(rival) or not rival.meter.has("validation"):
            return 0.0, 0.0
        max_loss = rival.builds[0].original.request.max_loss
        try:
            found = rival.loss("validation")
            # Where only the margin for chance is in the way, more data narrows it, far sooner than calibrating would.
            is_fitted = any(tradeoffs.is_fitted(build.config) for build in rival.builds)
            if found.share(max_loss) <= 1 < share_of(found, max_loss) and not is_fitted:
                found = rival.loss("calibration")
        except (Mismatch, OutOfMemory) as error:
            rival.builds[-1].original.notes.append(Note("form-failed", f"a form that --fastest tried failed: {error}"))
            return None, None
        self.standings = Standings(found.accuracy.measure, found.bounds(max_loss))
        return found.accuracy.loss, share_of(found, max_loss)

    def _speed(self, rival: Candidate, least_gain: float) -> tuple[float | None, Timed | None]:
        """Each is timed against the leader, which runs in less time and memory than the original."""
        gain = partial(rival.builds[-1].original.stopwatch.gain, threshold=least_gain, seconds=_SECONDS)
        try:
            running = timer(rival, rival.files)
            if self._leader is None:
                return gain(timer(rival, {}), running), running
            self._running = self._running or timer(self.leader, self.leader.files)
            return gain(self._running, running) * (self._leader[1].speed or 1), running
        except NotTimed:
            return None, None


def _figures(candidate: Candidate) -> list[Figures]:
    return [build.figures for build in candidate.builds]


def is_lossy(candidate: Candidate) -> bool:
    return any(tradeoffs.tolerance(build.config) for build in candidate.builds)


def share_of(found: Measurement, max_loss: float | None) -> float:
    return max(found.cautious_share(max_loss), 2.0 if found.breakage(max_loss) else 0.0)


def _times_whole_job(candidate: Candidate) -> bool:
    """Given inputs or a given length are timed as `--benchmark` times them, unless the job writes a text."""
    meter, request = candidate.meter, candidate.builds[0].original.request
    if meter.obstacle or request.sample_inputs:
        return False
    return meter.splits.use.writes or request.workload.length is None


def timer(candidate: Candidate, files: Files) -> Timed:
    """Of the export with these files in place of its own. Raises NotTimed."""
    originals = [build.original for build in candidate.builds]
    if originals[0].target.in_browser:
        raise NotTimed("the installed runtime says nothing about a browser")
    if _times_whole_job(candidate):
        stopwatch = originals[0].stopwatch
        return stopwatch.warmed(
            candidate.meter.job(files, stopwatch.threads, stopwatch.workload.batch, stopwatch.workload.length)
        )
    graphs = [original.stopwatch.load(files.get(original.part, original.part.source)) for original in originals]
    return lambda: sum(graph() for graph in graphs)


def final_timing(best: Candidate) -> Timing:
    """Against the original itself. Raises NotTimed."""
    original = best.builds[-1].original
    original.progress("timing")
    first, second = timer(best, {}), timer(best, best.files)
    stopwatch, sizes = original.stopwatch, original.request.workload
    label = best.meter.describe_job(sizes.batch, sizes.length) if _times_whole_job(best) else stopwatch.label
    return benchmark_job(stopwatch, first, second, label)
