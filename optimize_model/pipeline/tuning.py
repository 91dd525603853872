"""Times the forms that do not pay on every machine, and keeps the faster of each pair.

The outcome is a list of `--disable` names and nothing else, so those flags give the same bytes without timing.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..graph.program import EVERYTHING
from ..measure.timing import Loaded, NotTimed, Stopwatch, Workload
from ..passes.convolutions.lifting import KEEP_1D
from ..passes.convolutions.pointwise import KEEP_MATMUL
from ..passes.prune.unmasked import KEEP_MASK
from ..storage import stage
from . import tradeoffs
from .job import Job
from .result import Result

_MIN_GAIN = 1.01


class _Choice(NamedTuple):
    names: tuple[str, ...]  # to disable
    needs: tuple[str, ...]  # a rule or operator without any of which the choice changes nothing


def _without(rule: str) -> _Choice:
    return _Choice((rule,), (rule,))


# A choice comes after those that can change its outcome.
_CHOICES = (
    _without("linear-as-conv"),
    _Choice((KEEP_MATMUL,), ("MatMul", "Gemm")),
    _without("skip-layer-norm"),
    _Choice(("pack-projections",), ("pack-projections", "Attention")),
    _Choice(("pack-projections", KEEP_MASK), ("Attention", "MultiHeadAttention")),
    _Choice(("fuse-attention",), ("attention",)),
    *map(_without, ("embed-layer-norm", "bias-gelu", "winograd", "upsample-conv", "conv-segments")),
    _Choice((KEEP_1D,), ("Conv",)),
    *map(_without, ("conv-transpose-product", "unread-padding", "attention-by-sequence")),
)


class Tuned(NamedTuple):
    job: Job
    notes: list[str]
    warnings: list[str]


@dataclass
class _Form:
    job: Job
    path: Path
    result: Result
    files: contextlib.ExitStack
    stopwatch: Stopwatch

    @cached_property
    def loaded(self) -> Loaded:
        return self.stopwatch.load(self.path)

    def discard(self) -> None:
        vars(self).pop("loaded", None)
        self.files.close()


def tune(job: Job, workload: Workload, destination: Path | None, keep_fused: bool) -> Tuned:
    """Tries each choice in turn against the fastest form so far, and that at last against the original."""
    with contextlib.ExitStack() as files:
        try:
            return _Tuner(job, workload, destination, keep_fused, files).run()
        except NotTimed as obstacle:
            return Tuned(job, [], [f"not tuned: {obstacle}"])


class _Tuner:
    def __init__(
        self, job: Job, workload: Workload, destination: Path | None, keep_fused: bool, files: contextlib.ExitStack
    ) -> None:
        self.job, self.destination, self.keep_fused, self.files = job, destination, keep_fused, files
        self.stopwatch = Stopwatch(job.signature, job.target, job.samples, workload)
        self.notes: list[str] = []
        self.chosen: list[str] = []
        self.best = self._written([])

    def run(self) -> Tuned:
        for names, needs in _CHOICES:
            in_use = self.best.result.rules.keys() | self.best.result.after.operators.keys()
            fresh = [name for name in names if name not in self.best.job.options.disable]
            if fresh and in_use.intersection(needs) and not any(map(self._serves_padding, fresh)):
                self._try(fresh)
        job = self._no_slower_than_original()
        repeat = f"pass --disable {','.join(self.chosen)} in place of --tune" if self.chosen else "leave --tune out"
        return Tuned(job, [*self.notes, f"tuning: for the same bytes without timing, {repeat}"], [])

    def _try(self, names: list[str]) -> None:
        title = " with ".join(reversed(names))
        self.job.progress(f"tuning {title}")
        rival = self._written(names)
        if self.keep_fused and not rival.result.fully_optimized:
            self.notes.append(f"tuning: {title} is kept, for --require-fused")
        elif _differs(rival.result, self.best.result, names):
            gain = self.stopwatch.gain(self.best.loaded, rival.loaded, _MIN_GAIN)
            wins = gain >= _MIN_GAIN
            self.notes.append(f"tuning: {title} is {'left out' if wins else 'kept'} ({gain:.2f}x without it)")
            if wins:
                self.best, rival = rival, self.best
                self.chosen += names
        rival.discard()

    def _no_slower_than_original(self) -> Job:
        """A flag that asks for a change outranks speed, and the report then warns."""
        if self.keep_fused or tradeoffs.chosen(self.job.options, self.job.target) or self.job.target.on_gpu:
            return self.best.job
        self.job.progress("timing the original")
        gain = self.stopwatch.gain(self.best.loaded, self.stopwatch.load(self.job.source), _MIN_GAIN)
        if gain < _MIN_GAIN:
            return self.best.job
        self.notes.append(f"tuning: every rewrite is left out, since the original is faster ({gain:.2f}x)")
        self.chosen = [EVERYTHING]
        return self._disabling([])

    def _serves_padding(self, name: str) -> bool:
        """Packing needs fused attention, and a generated workload has no padding to show what packing gains."""
        is_unseen = self.job.samples is None and "unread-padding" in self.best.result.rules
        if name == "attention-by-sequence":
            return is_unseen
        return name in ("fuse-attention", "unread-padding") and (self.job.options.remove_padding or is_unseen)

    def _disabling(self, names: list[str]) -> Job:
        options = self.job.options
        return replace(self.job, options=replace(options, disable=[*options.disable, *self.chosen, *names]))

    def _written(self, names: list[str]) -> _Form:
        job, own = self._disabling(names), self.files.enter_context(contextlib.ExitStack())
        rewritten = job.rewrite_again()
        staged = own.enter_context(stage(rewritten.model, self.destination))
        return _Form(job, staged.path, job.describe(rewritten, staged.size, None, None), own, self.stopwatch)


def _differs(rival: Result, best: Result, names: list[str]) -> bool:
    """Whether the choice found anything to change."""
    if KEEP_MASK in names:
        return "skip-full-mask" in rival.rules
    return (rival.rules, rival.after) != (best.rules, best.after)
