"""Compares a decoder's logits with the original's, step by step along the original's greedy tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ...inputs.sampling import Run
from ...runtime.process import OutOfMemory, Refused
from .difference import DifferenceTally
from .result import Mismatch, Verification


def judge(
    runs: Sequence[Run], results: Iterable[np.ndarray | Refused], tally: DifferenceTally, where: str
) -> Verification:
    """`results` are the candidate's logits. Within the tolerance, a greedy token can differ only at a near-tie."""
    steps = tokens = same = 0
    try:
        for (sample, expected), got in zip(runs, results):
            if isinstance(got, OutOfMemory):
                return Verification("unverified", f"{got} on the result; verify on a larger machine", steps)
            if isinstance(got, Refused):
                return Verification("failed", f"the result does not run on {sample.label}: {got}", steps, where=where)
            ((name, want),), steps = expected.items(), steps + 1
            try:
                tally.compare(name, want, got)
            except Mismatch as mismatch:
                raise Mismatch(f"{mismatch} on {sample.label}") from None
            tokens += len(want)
            same += int(np.count_nonzero(want.argmax(axis=-1) == got.argmax(axis=-1)))
        tally.finish()
    except Mismatch as mismatch:
        return Verification("failed", str(mismatch), steps, tally.largest, where, numbers_differ=True)
    if tally.largest is None:
        return Verification("unverified", "the original's logits are not finite", steps, where=where)
    cases = "; ".join(dict.fromkeys(sample.label.rpartition(",")[0] for sample, _ in runs))
    return Verification(
        "passed", f"{same} of {tokens} greedy tokens are the original's ({cases})", steps, tally.largest, where
    )
