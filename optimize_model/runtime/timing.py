"""Times the original and the optimized model in alternation, so that a busy machine slows both alike."""

import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from ..errors import OptimizeError
from ..models.signature import Role, Signature
from ..targets import Target
from .samples import Feeds, Restrictions, Sample, draw
from .sampling import accepted_runs
from .scenarios import Scenario, fit
from .session import Refused, RuntimeMissing, Session, has_gpu
from .user_inputs import read_arrays, run_user_sample

_TOKENS = 128
_SECONDS = 3.0
_MIN_ROUNDS, _MAX_ROUNDS = 5, 200


class NotTimed(OptimizeError):
    """The models cannot be timed on this machine. The message says why."""


@dataclass(frozen=True)
class Timing:
    before_ms: float
    after_ms: float
    ratio: float
    """How many times faster the optimized model is: the median over pairs of neighbouring runs."""
    workload: str


def benchmark(
    original: Path | onnx.ModelProto,
    optimized: Path | onnx.ModelProto,
    signature: Signature,
    target: Target,
    user_inputs: Path | None = None,
) -> Timing:
    """Median times on the user's inputs, or on a typical sample. Both models are in memory at once."""
    try:
        if target.on_gpu and not has_gpu():
            raise NotTimed("timing a model for CUDA needs optimize-model[gpu] and a GPU")
        sessions = Session(original, target), Session(optimized, target)
        if user_inputs:
            sample, _ = run_user_sample(user_inputs, read_arrays(user_inputs), sessions[0])
        else:
            sample = _typical_sample(sessions[0], signature)
        feeds = [session.cast(sample.feeds) for session in sessions]
        for session, fed in zip(sessions, feeds):  # Also warms up.
            session.run(fed)
    except (RuntimeMissing, Refused) as obstacle:
        raise NotTimed(str(obstacle)) from obstacle
    times: tuple[list[float], list[float]] = ([], [])
    deadline = time.perf_counter() + _SECONDS
    for turn in range(_MAX_ROUNDS):
        if turn >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for side in (turn % 2, 1 - turn % 2):
            times[side].append(_milliseconds(sessions[side], feeds[side]))
    before, after = map(statistics.median, times)
    return Timing(before, after, statistics.median(b / a for b, a in zip(*times)), sample.label)


def _typical_sample(session: Session, signature: Signature) -> Sample:
    """One sequence, one decode step or one picture of an everyday size, or else any sample that is accepted."""
    tokens = min(_TOKENS, max((signature.max_length or 2 * _TOKENS) - 3, 1))
    side = 32 if signature.with_role(Role.LATENT) else signature.image_size or 224
    typical = Scenario(length=tokens, source=tokens, height=side, width=side, frames=16000)
    if signature.with_role(Role.PAST):
        typical = replace(typical, length=1, past=tokens)
    for sample, outcome in session.replay(draw(signature, fit(typical, signature))):
        if not isinstance(outcome, Refused):
            return sample
    runs, obstacle = accepted_runs(session, signature, Restrictions())
    if not runs:
        raise NotTimed(obstacle)
    return runs[0][0]


def _milliseconds(session: Session, feeds: Feeds) -> float:
    start = time.perf_counter()
    session.run_unguarded(feeds)
    return (time.perf_counter() - start) * 1000
