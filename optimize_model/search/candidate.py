"""A Config built from an export. What is verified, measured and timed is the file that would be shipped."""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from ..config import EVERYTHING, Config
from ..inputs.data.splits import Split
from ..inputs.sampling import sampled_outputs
from ..measure.loss import Measurement, Meter
from ..measure.sameness import Verification
from ..measure.timing import Loaded
from ..models import handlers
from ..models.export import Part
from ..models.figures import Figures
from ..passes import tradeoffs
from ..passes.actions import Actions
from ..passes.rewriting import PassCrashed, Rewritten, rewrite_model
from ..progress import Progress
from ..storage import Staged, stage
from . import calibration, verdict
from .original import Original


class Written(NamedTuple):
    config: Config
    """Without the passes that crashed."""
    rewritten: Rewritten
    staged: Staged


@dataclass(frozen=True, eq=False)
class Build:
    """One graph under one Config. Each result is computed once, on demand, and the file lasts as long as the build."""

    original: Original
    config: Config
    step_limit: int | None = None
    """For bisection: only this many optional rewrites are made."""
    is_quiet: bool = False
    """Whether its passes are too small a matter to show as progress."""

    def rival(self, config: Config | None = None, step_limit: int | None = None, *, is_quiet: bool = True) -> Build:
        build = Build(self.original, tradeoffs.settled(config or self.config), step_limit, is_quiet)
        return build if step_limit is not None else self.original.builds.setdefault(build.config, build)

    @cached_property
    def written(self) -> Written:
        original, config, crashes = self.original, self.config, list[str]()
        progress = Progress() if self.is_quiet else original.progress
        restrictions = verdict.comparison(config).restrictions
        sampler = partial(
            sampled_outputs,
            signature=original.signature,
            restrictions=restrictions,
            target=original.target,
            user_inputs=original.samples,
            data=original.data_samples,
        )
        while True:
            peaks = original.kv_peaks if config.kv_cache else None
            recipes, narrowings = calibration.recipes(original, config), calibration.narrowings(original, config)
            actions = Actions(config, original.signature, sampler, recipes, peaks, narrowings)
            try:
                rewritten = rewrite_model(original.load(), actions, progress, self.step_limit)
                break
            except PassCrashed as crash:
                crashes.append(str(crash))
                config = tradeoffs.settled(
                    config.amended(disable=[EVERYTHING if crash.stage.guards else crash.stage.name])
                )
        progress("writing")
        files = contextlib.ExitStack()
        original.files.callback(weakref.finalize(self, files.close))
        keep = [path for path in (original.samples, original.request.data) if isinstance(path, Path)]
        staging = stage(rewritten.model, original.destination, external_data=config.external_data, keep=keep)
        return Written(config, replace(rewritten, crashes=crashes + rewritten.crashes), files.enter_context(staging))

    @property
    def path(self) -> Path:
        return self.written.staged.path

    @cached_property
    def figures(self) -> Figures:
        return Figures.of(self.written.rewritten.model, self.written.staged.size)

    @property
    def handler(self) -> handlers.Handler:
        named = handlers.named(self.original.request.model_type)
        return named or handlers.detect(self.original.signature, self.written.rewritten.blocks, self.figures.operators)

    @property
    def shortfalls(self) -> list[str]:
        return self.handler.shortfalls(self.written.rewritten.census, self.figures.operators)

    @cached_property
    def judgement(self) -> verdict.Judgement:
        return verdict.judge(self)

    @property
    def verdict(self) -> Verification:
        return self.judgement.verdict

    def timed(self) -> Loaded:
        return self.original.stopwatch.load(self.path)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A build of each graph of an export."""

    builds: tuple[Build, ...]
    failure: str | None = None
    """Why it must not be written, once no proposer can mend it."""
    _losses: dict[Split, Measurement] = field(default_factory=dict, repr=False)

    @property
    def meter(self) -> Meter:
        return self.builds[0].original.meter

    @property
    def files(self) -> dict[Part, Path]:
        return {build.original.part: build.path for build in self.builds}

    @property
    def is_measured(self) -> bool:
        """Whether its loss is asked for. Verification bounds what the lossy flags cost, but for integers."""
        request, configs = self.builds[0].original.request, [build.config for build in self.builds]
        is_asked = request.data is not None or request.max_loss is not None or request.fastest
        if is_asked and any(map(tradeoffs.tolerance, configs)):
            return True
        return request.verify and any(map(tradeoffs.rounds_to_integers, configs))

    def loss(self, split: Split) -> Measurement:
        """Of the whole job, on the files that would be shipped. Raises Mismatch and OutOfMemory."""
        if split not in self._losses:
            long = any(build.config.kv_cache for build in self.builds)
            self._losses[split] = self.meter.loss(self.files, split, long=long)
        return self._losses[split]

    def calibrated(self) -> Candidate:
        """With each quantized graph fitted to what it is fed in the job."""
        best = self
        for build in self.builds:
            if build.config.quantize and not build.config.calibrated and build.original.part in self.meter.parts:
                best = best.amended(build, calibrated=True)
        return best

    def swapped(self, build: Build) -> Candidate:
        return Candidate(tuple(build if other.original is build.original else other for other in self.builds))

    def amended(self, build: Build, **changes: Any) -> Candidate:
        return self.swapped(build.rival(build.config.amended(**changes), is_quiet=False))
