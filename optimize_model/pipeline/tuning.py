"""Times the rewrites that do not pay on every machine, and leaves out those that are slower here.

The outcome is a list of `--disable` names and nothing else, so those flags give the same bytes without timing.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..runtime.timing import NotTimed, Timing, Workload, benchmark
from ..storage import stage
from .job import Job
from .result import Result

# Each name that may be disabled, and the rule that shows whether it is in use. Attention changes most, so it is first.
_CHOICES = {"fuse-attention": "attention"} | {
    name: name
    for name in (
        "skip-layer-norm",
        "pack-projections",
        "embed-layer-norm",
        "bias-gelu",
        "winograd",
        "upsample-conv",
        "unread-padding",
    )
}
_MIN_GAIN = 1.01


class Tuned(NamedTuple):
    job: Job
    notes: list[str]
    warnings: list[str]


class _Form(NamedTuple):
    job: Job
    path: Path
    result: Result
    files: contextlib.ExitStack


def tune(job: Job, workload: Workload, destination: Path | None, keep_fused: bool) -> Tuned:
    """Tries each choice in turn against the fastest form so far."""
    notes, left_out = [], []
    with contextlib.ExitStack() as files:
        best = _written(job, destination, files)
        for name, rule in _CHOICES.items():
            if rule not in best.result.rules or _serves_padding(name, best):
                continue
            job.progress(f"tuning {name}")
            options = replace(job.options, disable=[*best.job.options.disable, name])
            rival = _written(replace(job, options=options), destination, files)
            if keep_fused and not rival.result.fully_optimized:
                notes.append(f"tuning: {name} is kept, for --require-fused")
                rival.files.close()
                continue
            try:
                timing = benchmark(
                    best.path, rival.path, job.signature, job.target, job.samples, workload, profile=False
                )
            except NotTimed as obstacle:
                return Tuned(job, [], [f"not tuned: {obstacle}"])
            if wins := _is_faster(timing):
                best, rival = rival, best
                left_out.append(name)
            rival.files.close()
            notes.append(f"tuning: {name} is {'left out' if wins else 'kept'} ({timing.ratio:.2f}x without it)")
    repeat = f"pass --disable {','.join(left_out)} in place of --tune" if left_out else "leave --tune out"
    return Tuned(best.job, [*notes, f"tuning: for the same bytes without timing, {repeat}"], [])


def _serves_padding(name: str, form: _Form) -> bool:
    """Packing needs fused attention, and a generated workload has no padding to show what packing gains."""
    is_unseen = form.job.samples is None and "unread-padding" in form.result.rules
    return name in ("fuse-attention", "unread-padding") and (form.job.options.remove_padding or is_unseen)


def _written(job: Job, destination: Path | None, files: contextlib.ExitStack) -> _Form:
    own = files.enter_context(contextlib.ExitStack())
    rewritten = job.rewrite_again()
    staged = own.enter_context(stage(rewritten.model, destination))
    return _Form(job, staged.path, job.describe(rewritten, staged.size, None, None), own)


def _is_faster(timing: Timing) -> bool:
    """By the medians, and by neighbouring runs too, since either alone can be noise."""
    return min(timing.ratio, sum(timing.ratio_quartiles) / 2) >= _MIN_GAIN
