"""Times the original and the optimized model in alternation, so that a busy machine slows both alike."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from ..errors import OptimizeError
from ..models.signature import Role, Signature
from ..targets import Target
from .noise import fix_noise
from .process import Refused, RuntimeMissing
from .samples import Restrictions, Sample, draw
from .sampling import accepted_runs
from .scenarios import Scenario, fit
from .session import Session, has_gpu
from .user_inputs import read_arrays, run_user_sample

_TOKENS, _SPOKEN_TOKENS = 128, 48
_SECONDS = 3.0
_MIN_ROUNDS, _MAX_ROUNDS = 7, 200
_NOISY = 0.1  # the distance between the quartiles, as a share of the ratio
_SLOWER = 0.97


class NotTimed(OptimizeError):
    """The models cannot be timed on this machine. The message says why."""


@dataclass(frozen=True)
class Workload:
    """What the user asked to be timed. None takes the default."""

    threads: int | None = None
    batch: int | None = None
    length: int | None = None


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

    def warnings(self) -> list[str]:
        low, high = self.ratio_quartiles
        if self.ratio < _SLOWER and high < 1:
            return [
                f"the result is slower here ({self.ratio:.2f}x); keep the original for this workload, "
                "or --disable the fusion whose operator takes longer than before"
            ]
        if high - low > _NOISY * self.ratio or not low <= self.ratio <= high:
            return [
                f"the machine is too noisy for an exact speedup (half of the rounds gave {low:.2f}x to {high:.2f}x); "
                "time it again when the machine is idle, or with fewer --threads"
            ]
        return []


def benchmark(
    original: Path | onnx.ModelProto,
    optimized: Path | onnx.ModelProto,
    signature: Signature,
    target: Target,
    user_inputs: Path | None = None,
    workload: Workload | None = None,
    progress: Callable[[str], object] = lambda detail: None,
    profile: bool = True,
) -> Timing:
    """On the user's inputs, or on a typical sample. Both models are in memory at once."""
    workload = workload or Workload()
    threads = workload.threads or _cores()
    try:
        if target.on_gpu and not has_gpu():
            raise NotTimed("timing a model for CUDA needs a GPU; run this with optimize-model[gpu] where there is one")
        edits = [fix_noise] if signature.random else []  # noise can decide how much work there is
        sessions = [Session(model, target, edits, threads=threads) for model in (original, optimized)]
        if user_inputs:
            sample, _ = run_user_sample(user_inputs, read_arrays(user_inputs), sessions[0])
        else:
            sample = _typical_sample(sessions[0], signature, workload)
        feeds = [session.cast(sample.feeds) for session in sessions]
        for session, fed in zip(sessions, feeds):  # Also warms up.
            session.run(fed)
        times: tuple[list[float], list[float]] = ([], [])
        deadline = time.perf_counter() + _SECONDS
        for turn in range(_MAX_ROUNDS):
            if turn >= _MIN_ROUNDS and time.perf_counter() > deadline:
                break
            progress(f"round {turn + 1}")
            for side in (turn % 2, 1 - turn % 2):
                times[side].append(sessions[side].milliseconds(feeds[side]))
        progress("profiling")
        shares = [_shares(session.profile(fed)) if profile else {} for session, fed in zip(sessions, feeds)]
    except RuntimeMissing as missing:
        raise NotTimed(str(missing)) from missing
    except Refused as refusal:
        raise NotTimed(f"{refusal}; try a smaller --batch or --length, or pass --sample-inputs") from refusal
    before, after = map(statistics.median, times)
    low, _, high = statistics.quantiles(b / a for b, a in zip(*times))
    return Timing(before, after, before / after, sample.label, threads, len(times[0]), (low, high), *shares)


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
        source=tokens,
        height=side,
        width=side,
        frames=workload.length or 16000,
        free=workload.length,
    )
    if signature.with_role(Role.PAST):
        typical = replace(typical, length=1, past=tokens)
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
