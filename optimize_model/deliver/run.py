"""Carries out a call, on a file, a folder or a GenAI folder, and writes its report."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import InputError, OptionError
from ..models.export import Export
from ..notes import warning
from ..progress import Progress
from ..storage import check_writable, is_among, make_folder, write_atomically
from . import folders, genai
from .call import Call
from .exported_model import deliverable_for
from .load_lines import load_lines
from .making import make
from .origins import prepared, renamed
from .plot import write_plot
from .report import Report, is_report
from .result import Outcome
from .workers import make_all

Listener = Callable[[list[Outcome]], object]


def run(call: Call, progress: Progress, finished: Listener = lambda outcomes: None) -> Report:
    """`finished` hears of each deliverable as it is done. Raises OptimizeError only if no model could be begun."""
    started, report = time.perf_counter(), Report(call.options)
    with prepared(call, progress) as (ready, report.origin):
        _carry_out(ready, report, progress, lambda outcomes: finished(renamed(outcomes, ready.source, report.origin)))
    report.outcomes = renamed(report.outcomes, ready.source, report.origin)
    if report.origin and report.origin.left_out:
        text = f"the checkpoint also reads {' and '.join(report.origin.left_out)} input, and this folder does not"
        advice = "; --loader transformers keeps the images" * ("image" in report.origin.left_out)
        report.notes.append(warning("modality-left-out", text + advice))
    written = [outcome.output for outcome in report.outcomes if outcome.written and outcome.output]
    if call.output and written and not report.failure and (call.is_folder or call.writes_genai_folder):
        loader = "genai" if call.writes_genai_folder else call.loader
        with contextlib.suppress(InputError):  # A damaged config.json is copied as it is, and gets no advice.
            report.load = load_lines(call.output, written, loader, call.is_for_browser)
    report.seconds = time.perf_counter() - started
    searches = [(Path(found.input).name, found.result and found.result.search) for found in report.outcomes]
    if call.plot and (drawn := [(name, standings) for name, standings in searches if standings]):
        write_plot(call.plot, drawn)
    if call.report:
        write_atomically(call.report, report.to_json())
    return report


def _carry_out(call: Call, report: Report, progress: Progress, finished: Listener) -> None:
    if call.writes_genai_folder:
        with genai.unfinished_folder(call) as folder:
            _check_report(call, [*folder.files_read, *folder.files_written], [])
            report.outcomes = make(folder, call, progress)
        finished(report.outcomes)
    elif call.request.draft:
        raise OptionError("--draft goes into a folder for GenAI; give a folder as the output")
    elif call.is_folder:
        _run_folder(call, report, progress, finished)
    else:
        export = Export.of(call.source)
        models = [path for path in (call.source, call.output) if isinstance(path, Path)]
        _check_report(call, [], models)
        report.outcomes = make(deliverable_for([export], {export.parts[0]: call.output}, whole=False), call, progress)
        finished(report.outcomes)


def _run_folder(call: Call, report: Report, progress: Progress, finished: Listener) -> None:
    assert isinstance(call.source, Path)
    folder = folders.Folder(call.source, call.output)
    if call.request.sample_inputs and len(folder.models) > 1:
        raise OptionError("--sample-inputs suits one model, and the folder has several; optimize them singly")
    writes = call.output is not None and not call.dry_run
    if writes:
        folder.refuse_to_overwrite(call.files_given)
        make_folder(folder.placed(call.source))
    _check_report(call, folder.with_copies(folder.others), folder.with_copies(folder.models))
    for model in folder.models if writes else ():
        make_folder(folder.placed(model).parent)
    report.notes = folder.notes
    with contextlib.closing(make_all(folder.deliverables(), call, progress)) as made:
        for outcomes in made:
            report.outcomes += outcomes
            finished(outcomes)
    report.outcomes.sort(key=lambda outcome: outcome.input)
    if writes:
        report.copied, report.errors = folder.complete(report.outcomes, call.files_given)


def _check_report(call: Call, files: list[Path], models: list[Path]) -> None:
    """Neither it nor the plot may replace a file that is read or written, unless that is an earlier report."""
    sides = [path.with_name(path.name + ending) for path in models for ending in ("_data", ".data") if path.name]
    for flag, path in {"--report": call.report, "--plot": call.plot}.items():
        if path is None:
            continue
        needed = [*files, *models, *sides, *folders.weights_of(models), *call.files_given]
        if path.suffix.lower() == ".onnx" or (is_among(path, needed) and not is_report(path)):
            raise OptionError(f"{flag} would overwrite {str(path)!r}; give it a file of its own")
        if path.parent.exists() or not is_among(path.parent, {file.parent for file in files}):
            check_writable(path)
