"""One call of the command, on a file or a folder."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from ..bundles import folders
from ..errors import OptimizeError, OptionError
from ..pipeline.job import check_choices
from ..storage import check_writable, copy_atomically, make_folder, write_atomically
from .display import Display
from .report import Entry, attempt, explained, to_json
from .workers import Stopped, attempt_all, signals_as_exceptions


def run(
    *,
    source: Path,
    output: Path | None,
    report: Path | None,
    jobs: int,
    quiet: bool,
    verbose: bool,
    make_parents: bool,
    notices: list[str],
    **arguments: Any,
) -> int:
    """Returns the exit status. The remaining `arguments` are those of `optimize`."""
    display = Display(quiet=quiet, verbose=verbose)
    for notice in notices:
        display.warning(notice)
    is_folder = os.path.isdir(source)
    try:
        with signals_as_exceptions():
            check_choices(arguments["model_type"], arguments["options"])
            models, others = folders.contents(source, output) if is_folder else ([], [])
            if arguments["sample_inputs"] and len(models) > 1:
                raise OptionError("--sample-inputs suits one model, and the folder has several; optimize them singly")
            if output and not arguments["dry_run"] and (is_folder or make_parents):
                make_folder(output if is_folder else output.parent)
            if report:
                _check_report(report, source, output, arguments["sample_inputs"])
            if is_folder:
                entries, statuses = _run_folder(source, output, models, others, arguments, jobs, display)
            else:
                with display.progress() as progress:
                    entries, statuses = [attempt(source, output, arguments, progress)], []
                display.model(entries[0])
            # The lowest is the gravest: a job that tolerates an unfused model still hears of an unreadable one.
            status = min(filter(None, [*statuses, *(found["exit_status"] for found in entries)]), default=0)
            if report:
                write_atomically(report, to_json(entries, arguments, status))
            return status
    except Exception as error:
        cause = explained(error)
        display.error(str(cause))
        return cause.exit_status
    except Stopped as stop:
        display.error("interrupted")
        return stop.exit_status


def _check_report(report: Path, *files: Path | None) -> None:
    if report.suffix.lower() == ".onnx" or os.path.realpath(report) in [os.path.realpath(f) for f in files if f]:
        raise OptionError(f"--report would overwrite {str(report)!r}; give it a .json file of its own")
    check_writable(report)


def _run_folder(
    source: Path,
    output: Path | None,
    models: list[Path],
    others: list[Path],
    arguments: dict[str, Any],
    jobs: int,
    display: Display,
) -> tuple[list[Entry], list[int]]:
    """The entries of the models, and the exit status of each copy."""
    statuses = []
    if output and not arguments["dry_run"] and not output.samefile(source):
        for name in models:
            make_folder((output / name).parent)
        for name in others:
            try:
                make_folder((output / name).parent)
                copy_atomically(source / name, output / name)
                statuses.append(0)
            except OptimizeError as error:
                display.error(str(error))
                statuses.append(error.exit_status)
    entries: list[Entry] = []
    pairs = [(source / name, output and output / name) for name in models]
    with contextlib.closing(attempt_all(pairs, arguments, jobs)) as finished:
        for _ in pairs:
            with display.progress() as progress:
                progress(f"optimizing: {len(entries)} of {len(pairs)} models done")
                entries.append(next(finished))
            display.model(entries[-1], one_of_many=True)
    entries.sort(key=lambda found: found["input"])
    display.summary(entries, copied=statuses.count(0))
    return entries, statuses
