"""Graphs that belong together: searched, judged, and then written all together or not at all."""

from __future__ import annotations

import contextlib
import errno
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..config import Config
from ..errors import InternalError, NotFusedError, OptimizeError, OutputError, VerificationError
from ..measure.timing import NotTimed, benchmark
from ..models.export import Export, Part, Source
from ..notes import warning
from ..passes import tradeoffs
from ..passes.rewriting import target_of
from ..progress import Progress
from ..runtime.process import free_dropped_sessions
from ..search.candidate import Build, Candidate
from ..search.loop import search
from ..search.loss import held_out_accuracy
from ..search.original import Original
from ..search.task import read_data
from ..storage import check_writable, side_files
from ..storage.files import refuse_to_overwrite
from .call import Call
from .result import Outcome, Result, describe


@dataclass
class Deliverable:
    """Plain model files. Another layout overrides the four methods."""

    exports: Sequence[Export]
    outputs: Mapping[Part, Path | None]
    """Where each graph goes, unless it is a dry run."""

    def origin(self, part: Part) -> Source:
        """The user's file."""
        return part.source

    def plan(self, part: Part, call: Call) -> tuple[Config, Path | None]:
        """The Config to start from, and the file that its builds are staged for."""
        return call.config_for(self.origin(part)), None if call.dry_run else self.outputs[part]

    def complete(self, results: Mapping[Build, Result], call: Call, progress: Progress) -> None:
        """Adds and checks what the layout needs besides the graphs. Raises OptimizeError."""

    def commit(self, results: Mapping[Build, Result]) -> None:
        for build, result in results.items():
            if build.original.destination:
                build.written.staged.commit()
            else:
                result.model = build.written.staged.to_proto()


def make(deliverable: Deliverable, call: Call, progress: Progress) -> list[Outcome]:
    """A failure becomes the error of every outcome."""
    started, outcomes = time.perf_counter(), unmade(deliverable)
    try:
        with contextlib.ExitStack() as files:
            files.callback(free_dropped_sessions)
            results: dict[Build, Result] = {}
            for export in deliverable.exports:
                best = search(_first_candidate(deliverable, export, call, progress, files), call.request)
                _judge(best, outcomes, results)
            deliverable.complete(results, call, progress)
            if not call.dry_run:
                deliverable.commit(results)
    except Exception as error:
        cause = explained(error, call.output)
        for outcome in outcomes.values():
            outcome.error = cause
    for outcome in outcomes.values():
        outcome.written = not outcome.error and not call.dry_run
        if outcome.result:
            outcome.result.seconds = time.perf_counter() - started
    return list(outcomes.values())


def unmade(deliverable: Deliverable) -> dict[Part, Outcome]:
    return {
        part: Outcome(str(origin) if isinstance(origin := deliverable.origin(part), Path) else "the model", output)
        for part, output in deliverable.outputs.items()
    }


def _first_candidate(
    deliverable: Deliverable, export: Export, call: Call, progress: Progress, files: contextlib.ExitStack
) -> Candidate:
    builds, request, names = [], call.request, unmade(deliverable)
    for part in export.parts:
        config, destination = deliverable.plan(part, call)
        own = progress.about(Path(names[part].input).name) if len(names) > 1 else progress
        original = Original(part, destination, request, target_of(config), own, files)
        if destination:
            weights = side_files(part.source) if isinstance(part.source, Path) else []
            refuse_to_overwrite("the output", destination, [*weights, *call.files_given])
            check_writable(destination)
        if isinstance(request.data, Path):
            read_data(original, request.data)
        if not request.replays and tradeoffs.tolerance(config):
            is_calibrated = bool(config.quantize and original.data)
            config = replace(config, calibrated=is_calibrated, fitted_to=tuple(request.inputs_given()))
        builds.append(Build(original, config))
    return Candidate(tuple(builds))


def _judge(best: Candidate, outcomes: Mapping[Part, Outcome], results: dict[Build, Result]) -> None:
    """Gives each build its result. Raises the first reason not to write them."""
    for build in best.builds:
        original, request = build.original, build.original.request
        outcome, failed = outcomes[original.part], build.verdict.status == "failed"
        accuracy, too_lossy = (None, None) if best.failure else held_out_accuracy(build)
        results[build] = outcome.result = result = replace(describe(build), accuracy=accuracy)
        if request.is_timed and not best.failure:
            _time(build, result)
        subject = f"{outcome.input}: " if len(outcomes) > 1 else ""
        if failed:
            raise VerificationError(f"{subject}results differ: {best.failure}", result)
        if reason := too_lossy or (request.strict and next(iter(build.written.rewritten.crashes), None)):
            raise VerificationError(subject + reason, result)
        if request.require_fused and result.shortfalls:
            raise NotFusedError(f"{subject}not fully optimized: {'; '.join(result.shortfalls)}", result)


def _time(build: Build, result: Result) -> None:
    original = build.original
    try:
        result.timing = benchmark(
            original.stopwatch, original.part.source, build.path, original.progress.step("timing")
        )
        result.coded_notes += result.timing.warnings()
    except NotTimed as obstacle:
        result.coded_notes.append(warning("not-timed", f"not timed: {obstacle}"))


def explained(error: Exception, output: Path | None = None) -> OptimizeError:
    """One line in place of a traceback. For a fault of ours, it names the innermost place in our code."""
    if isinstance(error, OptimizeError):
        return error
    if isinstance(error, MemoryError):
        return OptimizeError("out of memory; --no-verify and --jobs 1 need the least")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        place = repr(str(path)) if (path := error.filename or output) else "a temporary file"
        return OutputError(f"cannot write {place}: {error.strerror}; free some space or choose another location")
    if isinstance(error, OSError):
        return OptimizeError(f"{error.filename!r}: {error.strerror}" if error.filename else str(error))
    package = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    place = f"{Path(ours.filename).relative_to(package).as_posix()}:{ours.lineno}"
    message = " ".join(str(error).split())[:200]
    fault = InternalError(f"internal error at {place} ({type(error).__name__}: {message}); please report it")
    fault.__cause__ = error
    return fault
