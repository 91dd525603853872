"""Times the original and the optimized model in alternation, so that a busy machine slows both alike."""

import contextlib
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from ..errors import OptimizeError
from ..inputs.samples import Restrictions, draw
from ..inputs.sampling import accepted_runs
from ..inputs.scenarios import Scenario, fit
from ..inputs.user_inputs import read_arrays, run_user_sample
from ..models.signature import Role, Signature
from ..notes import Note, warning
from ..runtime.feeds import Feeds, Sample
from ..runtime.noise import fix_noise
from ..runtime.process import Refused, RuntimeMissing
from ..runtime.session import Session, has_gpu
from ..targets import Target

_TOKENS, _SPOKEN_TOKENS = 128, 48
_SECONDS = 3.0
_MIN_ROUNDS, _MAX_ROUNDS = 7, 200
_WARM_UP_RUNS = 2  # the runtime plans its memory in the first, and allocates that in the second
_CLEAR_LEAD = 7  # a sign test: the squared lead of one side, for each round, that chance gives once in 100 times
_WIDE_LEAD, _FEW_ROUNDS = 1.15, 3  # a long job needs no more rounds, if one side wins each by that much
_NOISY = 0.1  # the distance between the quartiles, as a share of the ratio
_SLOWER = 0.97

Timed = Callable[[], float]
"""Runs a model or a whole job once, and gives its milliseconds."""


class NotTimed(OptimizeError):
    """The models cannot be timed on this machine. The message says why."""


@dataclass(frozen=True)
class Workload:
    """What the user asked to be timed. None takes the default."""

    threads: int | None = None
    batch: int | None = None
    length: int | None = None
    padded: bool = False
    """Whether the rows of a generated batch differ in length."""


@dataclass(frozen=True)
class Timing:
    before_ms: float
    after_ms: float
    """Medians."""
    ratio: float
    """How many times faster the optimized model is: `before_ms / after_ms`."""
    workload: str
    threads: int
    rounds: int
    ratio_quartiles: tuple[float, float]
    """The middle half of the ratios of neighbouring runs."""
    before_by_operator: dict[str, float]
    after_by_operator: dict[str, float]
    """The share of the time that each type of operator takes, largest first."""

    def warnings(self) -> list[Note]:
        low, high = self.ratio_quartiles
        if self.ratio < _SLOWER and high < 1:
            text = (
                f"the result is slower here ({self.ratio:.2f}x); keep the original for this workload, "
                "or --disable the fusion whose operator takes longer than before"
            )
            return [warning("slower", text)]
        if high - low > _NOISY * self.ratio or not low * _SLOWER <= self.ratio <= high / _SLOWER:
            text = (
                f"the machine is too noisy for an exact speedup (half of the rounds gave {low:.2f}x to {high:.2f}x); "
                "time it again when the machine is idle, or with fewer --threads"
            )
            return [warning("timing-noisy", text)]
        return []


@dataclass(frozen=True)
class Loaded:
    session: Session
    feeds: Feeds

    def __call__(self) -> float:
        return self.session.milliseconds(self.feeds)


class Stopwatch:
    """Times models on one sample: the user's inputs, or a typical one that the first model loaded accepts."""

    def __init__(self, signature: Signature, target: Target, user_inputs: Path | None, workload: Workload) -> None:
        self.signature, self.target, self._user_inputs, self.workload = signature, target, user_inputs, workload
        self.threads = workload.threads or _cores()
        self.sample: Sample | None = None

    @property
    def label(self) -> str:
        assert self.sample is not None
        return self.sample.label + _padding_in(self.sample.feeds, self.signature)

    def check_target(self) -> None:
        if self.target.on_gpu and not has_gpu():
            raise NotTimed("timing a model for CUDA needs a GPU; run this with optimize-model[gpu] where there is one")

    def warmed(self, job: Timed) -> Timed:
        """A job loads its graphs in its first run."""
        self.check_target()
        with _explaining_obstacles():
            job()
        return job

    def load(self, model: Path | onnx.ModelProto) -> Loaded:
        self.check_target()
        with _explaining_obstacles():
            edits = [fix_noise] if self.signature.random else []  # noise can decide how much work there is
            session = Session(model, self.target, edits, threads=self.threads)
            if self.sample is None and self._user_inputs:
                self.sample, _ = run_user_sample(self._user_inputs, read_arrays(self._user_inputs), session)
            self.sample = self.sample or _typical_sample(session, self.signature, self.workload)
            feeds = session.cast(self.sample.feeds)
            for _ in range(_WARM_UP_RUNS):
                session.run(feeds)
        return Loaded(session, feeds)

    def rounds(self, first: Timed, second: Timed, seconds: float) -> Iterator[tuple[float, float]]:
        """The milliseconds of both. They take turns to go first."""
        deadline = time.perf_counter() + seconds
        for turn in range(_MAX_ROUNDS):
            if turn >= _MIN_ROUNDS and time.perf_counter() > deadline:
                return
            order = -1 if turn % 2 else 1
            with _explaining_obstacles():
                before, after = [timed() for timed in (first, second)[::order]][::order]
            yield before, after

    def gain(self, first: Timed, second: Timed, threshold: float, seconds: float = 2 * _SECONDS) -> float:
        """How many times faster the second is. Stops once it is clear on which side of the threshold that lies."""
        ratios, spent = list[float](), 0.0
        for before, after in self.rounds(first, second, seconds):
            ratios.append(before / after)
            spent += (before + after) / 1000
            is_wide = min(ratios) > threshold * _WIDE_LEAD or max(ratios) < threshold / _WIDE_LEAD
            lead = sum(1 if ratio >= threshold else -1 for ratio in ratios)
            if lead**2 >= _CLEAR_LEAD * len(ratios) or (is_wide and len(ratios) >= _FEW_ROUNDS and spent > seconds):
                break
        return statistics.median(ratios)


@contextlib.contextmanager
def _explaining_obstacles() -> Iterator[None]:
    try:
        yield
    except RuntimeMissing as missing:
        raise NotTimed(str(missing)) from missing
    except Refused as refusal:
        raise NotTimed(f"{refusal}; try a smaller --batch or --length, or pass --sample-inputs") from refusal


def benchmark(
    stopwatch: Stopwatch,
    original: Path | onnx.ModelProto,
    optimized: Path | onnx.ModelProto,
    progress: Callable[[str], object] = lambda detail: None,
) -> Timing:
    """Both models are in memory at once."""
    first, second = stopwatch.load(original), stopwatch.load(optimized)
    times = []
    for pair in stopwatch.rounds(first, second, _SECONDS):
        times.append(pair)
        progress(f"round {len(times)}")
    progress("profiling")
    with _explaining_obstacles():
        shares = [_shares(side.session.profile(side.feeds)) for side in (first, second)]
    return _summed_up(times, stopwatch.label, stopwatch.threads, shares)


def benchmark_job(stopwatch: Stopwatch, original: Timed, optimized: Timed, label: str) -> Timing:
    """Both have been warmed."""
    return _summed_up(list(stopwatch.rounds(original, optimized, _SECONDS)), label, stopwatch.threads, [{}, {}])


def _summed_up(times: list[tuple[float, float]], label: str, threads: int, shares: list[dict[str, float]]) -> Timing:
    before, after = map(statistics.median, zip(*times))
    low, _, high = statistics.quantiles(b / a for b, a in times)
    return Timing(before, after, before / after, label, threads, len(times), (low, high), *shares)


def _padding_in(feeds: Feeds, signature: Signature) -> str:
    masks = (feeds.get(spec.name) for spec in signature.with_role(Role.MASK))
    mask = next((mask for mask in masks if mask is not None and mask.ndim == 2 and not mask.all()), None)
    return "" if mask is None else f" ({len(mask)}x{mask.shape[1]} tokens, {(mask == 0).mean():.0%} padding)"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _shares(times: Counter[str]) -> dict[str, float]:
    return {name: round(spent / (times.total() or 1), 4) for name, spent in times.most_common()}


def _typical_sample(session: Session, signature: Signature, workload: Workload) -> Sample:
    """One sequence, one decode step or one image of an everyday size, or else any sample that is accepted."""
    usual = _SPOKEN_TOKENS if signature.speaks else _TOKENS
    tokens = workload.length or min(usual, max((signature.max_length or 2 * usual) - 3, 1))
    side = 32 if signature.with_role(Role.LATENT) else signature.image_size or 224
    typical = Scenario(
        workload.batch or 1,
        tokens,
        padding="varied" if workload.padded and (workload.batch or 1) > 1 else "none",
        source=tokens,
        height=side,
        width=side,
        frames=workload.length or 16000,
        free=workload.length,
    )
    if signature.with_role(Role.PAST):
        typical = replace(typical, length=1, past=tokens, padding="none")
    fitted = fit(typical, signature)
    is_chosen = workload.batch or workload.length
    for sample, outcome in session.replay(draw(signature, fitted)):
        if not isinstance(outcome, Refused):
            return sample
        if is_chosen:
            raise NotTimed(f"the original rejects {sample.label} ({outcome}); give another --batch or --length")
    if is_chosen:
        raise NotTimed("the inputs would be too large; give a smaller --batch or --length")
    runs, obstacle = accepted_runs(session, signature, Restrictions())
    if not runs:
        raise NotTimed(obstacle)
    return runs[0][0]
