"""The one loop: each proposer in turn amends the best Candidate so far."""

from collections.abc import Callable, Iterator

from ..notes import Note
from ..progress import OutOfTime
from . import levels, repair, tuning
from .candidate import Candidate
from .fastest import Fastest
from .request import Request

Proposer = Callable[[Candidate], Iterator[Candidate]]
"""Looks at the candidate and at rivals of it, and yields each one that is to take its place."""


def proposers(request: Request) -> list[tuple[Proposer, bool]]:
    """Each with whether `--time-limit` may cut it short. Those that mend come last, to see what is shipped."""
    if request.replays:
        return [(repair.mend, False)]
    chosen: list[tuple[Proposer, bool]]
    if request.fastest:
        fastest = Fastest()
        optional = (fastest.lower_precision, tuning.tune, fastest.offer)
        chosen = [(fastest.begin, False), *((proposer, True) for proposer in optional), (fastest.confirm, False)]
    else:
        chosen = [(tuning.tune, True)] if request.tune else []
        chosen += [(levels.within_max_loss, False)] if request.max_loss is not None else []
        chosen += [(levels.keep_sound, False)]
    return [*chosen, (repair.keep_sensitive_in_float32, False), (repair.mend, False)]


def search(best: Candidate, request: Request) -> Candidate:
    original, is_late = best.builds[-1].original, False
    for propose, is_optional in proposers(request):
        try:
            with original.progress.limit.of(request.time_limit if is_optional else None):
                for better in propose(best):
                    best = better
        except OutOfTime:
            is_late = True
    if is_late:
        text = f"the search stopped at --time-limit {request.time_limit:g}; this is the best so far"
        original.notes.append(Note("time-limit", text))
    return best
