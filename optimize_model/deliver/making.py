"""Makes a deliverable: searches for its graphs, judges them, and writes all of them or none."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..errors import NotFusedError, OptionError, VerificationError
from ..inputs.data.tokenizer import has_tokenizer
from ..measure.loss import Meter
from ..measure.sameness.result import NOT_MEASURED
from ..measure.timing import NotTimed, Timing, benchmark
from ..models.export import Export, Part
from ..notes import Note, warning
from ..passes import tradeoffs
from ..passes.rewriting import target_of
from ..progress import Progress
from ..runtime.process import free_dropped_sessions
from ..search.calibration import costliest_layers
from ..search.candidate import Build, Candidate
from ..search.contest import final_timing
from ..search.loop import search
from ..search.loss import TOO_FEW, held_out_finding
from ..search.original import Original
from ..storage import check_writable, side_files
from ..storage.files import refuse_to_overwrite
from .call import Call
from .deliverable import Deliverable
from .explaining import explained
from .result import Outcome, Result, describe


def make(deliverable: Deliverable, call: Call, progress: Progress) -> list[Outcome]:
    """A failure becomes the error of every outcome."""
    started, outcomes = time.perf_counter(), unmade(deliverable)
    try:
        with contextlib.ExitStack() as files:
            files.callback(free_dropped_sessions)
            results: dict[Build, Result] = {}
            for export in deliverable.exports:
                best = search(_first_candidate(deliverable, export, call, progress.afresh(), files), call.request)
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
    outcomes = {}
    for export in deliverable.exports:
        for part in export.parts:
            name = str(origin) if isinstance(origin := deliverable.origin(part), Path) else "the model"
            outcomes[part] = Outcome(name, deliverable.outputs[part], has_tokenizer(export.settings))
    return outcomes


def _first_candidate(
    deliverable: Deliverable, export: Export, call: Call, progress: Progress, files: contextlib.ExitStack
) -> Candidate:
    builds, request, names = [], call.request, unmade(deliverable)
    plans = {part: deliverable.plan(part, call) for part in export.parts}
    meter = Meter(
        export,
        request.data,
        target_of(plans[export.parts[0]][0]),
        metric=request.metric,
        field=request.data_field,
        label=request.data_label,
        longest=min(filter(None, (config.context_length for config, _ in plans.values())), default=None),
        step=progress.step,
    )
    for part, (config, destination) in plans.items():
        own = progress.about(Path(names[part].input).name) if len(names) > 1 else progress
        original = Original(part, destination, request, target_of(config), meter, own, files)
        if destination:
            weights = side_files(part.source) if isinstance(part.source, Path) else []
            refuse_to_overwrite("the output", destination, [*weights, *call.files_given])
            check_writable(destination)
        if not request.replays and tradeoffs.tolerance(config):
            config = replace(config, fitted_to=tuple(request.inputs_given()))
        builds.append(Build(original, config))
    first = Candidate(tuple(builds))
    if request.data is not None:
        builds[0].original.notes.append(Note("data-read", f"read {meter.describe()}"))
    if request.max_loss is not None and not request.fastest and not meter.has("held-out"):
        raise OptionError(f"--max-loss cannot be measured: {meter.obstacle or TOO_FEW}")
    if request.replays:
        return first
    # Rounded to nearest, 4 bits lose several times as much as calibrated on the model's own text.
    is_coarse = builds[-1].config.quantize == "int4" and not meter.obstacle and meter.splits.use.writes
    return first.calibrated() if request.data is not None or request.max_loss is not None or is_coarse else first


def _judge(best: Candidate, outcomes: Mapping[Part, Outcome], results: dict[Build, Result]) -> None:
    """Gives each build its result. Raises the first reason not to write them."""
    finding = held_out_finding(best)
    for build in best.builds:
        original, request = build.original, build.original.request
        results[build] = outcomes[original.part].result = result = describe(build)
        if finding.accuracy and original.part in best.meter.parts:
            result.accuracy = replace(finding.accuracy, costliest_layers=costliest_layers(original, build.config))
            if build.config.quantize and build.verdict.status == "passed":  # Its figure would only distract.
                result.verification = replace(build.verdict, reason="")
        elif best.is_measured and not best.failure:
            _admit_unmeasured(build, result, finding.obstacle or "the job does not run this graph")
        if not best.failure and (request.benchmark if request.fastest else request.is_timed):
            _time(result, partial(_time_graph, build))
        elif not best.failure and original.standings:
            _time(result, partial(final_timing, best))
        subject = f"{outcomes[original.part].input}: " if len(outcomes) > 1 else ""
        if build.verdict.status == "failed":
            raise VerificationError(f"{subject}results differ: {best.failure}", result)
        if request.strict and (crash := next(iter(build.written.rewritten.crashes), None)):
            raise VerificationError(subject + crash, result)
        if request.require_fused and result.shortfalls:
            raise NotFusedError(f"{subject}not fully optimized: {'; '.join(result.shortfalls)}", result)
        if request.strict and request.require_fused and not build.verdict.samples:
            raise VerificationError(f"{subject}--strict needs a result that ran, and {build.verdict.reason}", result)
    result.coded_notes += filter(None, [finding.warning])
    if finding.refusal:
        raise VerificationError(finding.refusal, result)


def _admit_unmeasured(build: Build, result: Result, obstacle: str) -> None:
    """That a quantized model runs is no verification."""
    text = f"{NOT_MEASURED}: {obstacle}"
    result.coded_notes.append(warning("accuracy-not-measured", text))
    if tradeoffs.rounds_to_integers(build.config) and result.verification.status == "passed":
        reason = "; ".join(filter(None, [text, result.verification.reason]))
        result.verification = replace(result.verification, status="unverified", reason=reason)


def _time_graph(build: Build) -> Timing:
    original = build.original
    return benchmark(original.stopwatch, original.part.source, build.path, original.progress.step("timing"))


def _time(result: Result, timing: Callable[[], Timing]) -> None:
    try:
        result.timing = timing()
        result.coded_notes += result.timing.warnings()
    except NotTimed as obstacle:
        result.coded_notes.append(warning("not-timed", f"not timed: {obstacle}"))
