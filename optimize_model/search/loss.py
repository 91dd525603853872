"""The one verdict on what the lossy flags cost an export's job, from the data that no search saw."""

from __future__ import annotations

from typing import NamedTuple

from ..measure.loss import Accuracy
from ..measure.sameness.result import Mismatch
from ..notes import Note, warning
from ..passes.tradeoffs import rounds_to_integers
from ..runtime.process import OutOfMemory
from .candidate import Candidate

TOO_FEW = "--data has too few distinct samples to hold one out; give more"


class Finding(NamedTuple):
    accuracy: Accuracy | None = None
    obstacle: str = ""
    """Why there is no accuracy."""
    refusal: str | None = None
    """Why the candidate must not be written."""
    warning: Note | None = None


def held_out_finding(best: Candidate) -> Finding:
    request = best.builds[0].original.request
    if best.failure or not best.is_measured:
        return Finding()
    if not best.meter.has("held-out"):
        return Finding(obstacle=best.meter.obstacle or TOO_FEW)
    try:
        found = best.loss("held-out")
    except (Mismatch, OutOfMemory) as error:
        # Other flags have passed a close comparison, and may narrow the inputs that the model takes.
        is_broken = isinstance(error, Mismatch) and any(rounds_to_integers(build.config) for build in best.builds)
        refusal = f"the accuracy cannot be measured: {error}" if is_broken or request.max_loss else None
        return Finding(obstacle=str(error), refusal=refusal)
    refusal, lack = None, found.lacking_evidence(request.max_loss)
    if request.max_loss and (miss := found.miss(request.max_loss)):
        refusal = f"the result misses --max-loss {request.max_loss:g}: {miss}"
    elif breakage := found.breakage(request.max_loss):
        refusal = f"the result is broken: {breakage}; try without --quantize, or with --max-loss"
    elif lack and request.strict and request.max_loss:
        refusal = f"--strict cannot show that --max-loss {request.max_loss:g} holds: {lack}"
    # Nobody can add to the built-in text, and the intervals say what it is worth.
    is_advised = lack and lack not in str(refusal) and best.meter.has_data
    return Finding(
        found.accuracy, refusal=refusal, warning=warning("too-little-data", str(lack)) if is_advised else None
    )
