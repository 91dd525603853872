"""One call of the command, on a file or a folder."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from ..deliver import folders
from ..errors import OptimizeError, OptionError
from ..inputs.data import all_data_files
from ..pipeline.job import check_choices
from ..pipeline.measuring import check_max_loss
from ..storage import check_writable, copy_atomically, entry, is_among, make_folder, write_atomically
from ..targets import Target
from .display import Display
from .genai import run_genai
from .report import Entry, attempt, explained, is_report, to_json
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
    try:
        with signals_as_exceptions():
            check_choices(arguments["model_type"], arguments["options"])
            Target.chosen(arguments["target"], arguments["runtime"], lambda: None)
            check_max_loss(arguments["max_loss"], arguments["data"] is not None, arguments["options"])
            if arguments["data"] and report and is_among(report, all_data_files(arguments["data"])):
                raise OptionError(f"--report would overwrite {str(report)!r}; give it a .json file of its own")
            statuses: list[int] = []
            if arguments["options"].genai:
                entries = run_genai(source, output, report, arguments, display)
            else:
                entries, statuses = _run_models(source, output, report, arguments, jobs, make_parents, display)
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


def _run_models(
    source: Path,
    output: Path | None,
    report: Path | None,
    arguments: dict[str, Any],
    jobs: int,
    make_parents: bool,
    display: Display,
) -> tuple[list[Entry], list[int]]:
    """The entries of the models, and the exit status of each copy."""
    is_folder = os.path.isdir(source)
    models, others = folders.contents(source, output) if is_folder else ([], [])
    if arguments["sample_inputs"] and len(models) > 1:
        raise OptionError("--sample-inputs suits one model, and the folder has several; optimize them singly")
    _check_overwrites(source, output, report, models, others, arguments)
    if output and not arguments["dry_run"] and (is_folder or make_parents):
        make_folder(output if is_folder else output.parent)
    if report:
        check_writable(report)
    if is_folder:
        return _run_folder(source, output, models, others, arguments, jobs, display)
    with display.progress() as progress:
        found = attempt(source, output, arguments, progress)
    display.model(found)
    return [found], []


def _check_overwrites(
    source: Path,
    output: Path | None,
    report: Path | None,
    models: list[Path],
    others: list[Path],
    arguments: dict[str, Any],
) -> None:
    """Every path that will be written, against every file that is read. A model may replace itself."""
    inputs = [source / name for name in models] or [source]
    read = [*inputs, *folders.weights_of(inputs), *filter(None, [arguments["sample_inputs"]])]
    read += all_data_files(arguments["data"]) if arguments["data"] else []
    written = [output / name for name in (*models, *others)] if output and models else [output] if output else []
    if report:
        # The report of an earlier run may lie among the files, and is then replaced.
        beside = [path for name in others if not is_report(path := source / name)]
        copies = [output / path.relative_to(source) for path in beside] if output else []
        outputs = [output / name for name in models] if output and models else written
        sides = [path.with_name(path.name + ending) for path in outputs for ending in ("_data", ".data") if path.name]
        if report.suffix.lower() == ".onnx" or is_among(
            report, [*read, *beside, *copies, *outputs, *sides, *folders.weights_of(outputs)]
        ):
            raise OptionError(f"--report would overwrite {str(report)!r}; give it a .json file of its own")
    if output and models and not arguments["dry_run"] and os.path.realpath(output) != os.path.realpath(source):
        # Links are replaced, not followed, so only a name in the same folder is the same file.
        needed = {
            *map(entry, [*read, *(source / name for name in others)]),
            *(Path(os.path.realpath(path)) for path in read),
        }
        for path in written:
            if entry(path) in needed:
                raise OptionError(
                    f"the output would overwrite {str(path)!r}, which is part of the input; choose another folder"
                )


def _run_folder(
    source: Path,
    output: Path | None,
    models: list[Path],
    others: list[Path],
    arguments: dict[str, Any],
    jobs: int,
    display: Display,
) -> tuple[list[Entry], list[int]]:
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
