"""The one loop: each proposer in turn amends the best Candidate so far."""

from collections.abc import Callable, Iterator

from . import levels, repair, tuning
from .candidate import Candidate
from .request import Request

Proposer = Callable[[Candidate], Iterator[Candidate]]
"""Looks at the candidate and at rivals of it, and yields each one that is to take its place."""


def proposers(request: Request) -> list[Proposer]:
    """Those that mend come last, since they must see what is shipped."""
    wanted = [
        (tuning.tune, request.tune),
        (levels.within_max_loss, request.max_loss is not None and not request.replays),
        (levels.keep_sound, not request.replays),
        (repair.keep_sensitive_in_float32, not request.replays),
        (repair.mend, True),
    ]
    return [proposer for proposer, is_wanted in wanted if is_wanted]


def search(best: Candidate, request: Request) -> Candidate:
    for propose in proposers(request):
        for better in propose(best):
            best = better
    return best
