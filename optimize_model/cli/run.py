"""One call of the command: carries it out, and shows what happens."""

from __future__ import annotations

from typing import Any

from ..deliver.call import Call
from ..deliver.explaining import explained
from ..deliver.report import as_entry
from ..deliver.result import Outcome
from ..deliver.run import run
from ..progress import Progress
from ..storage import make_folder
from .advice import next_step
from .display import Display


def run_command(*, quiet: bool, verbose: bool, make_parents: bool, notices: list[str], **arguments: Any) -> int:
    """Returns the exit status. The remaining `arguments` are those of `optimize`."""
    display = Display(quiet=quiet, verbose=verbose)
    for notice in notices:
        display.warning(notice)
    try:
        call = Call.of(arguments)
        if make_parents and call.output and not call.dry_run:
            make_folder(call.output.parent)

        def finished(outcomes: list[Outcome]) -> None:
            with display.paused():
                display.models([*map(as_entry, outcomes)], one_of_many=call.is_folder and not call.writes_genai_folder)

        with display.progress() as show:
            report = run(call, Progress(show), finished)
    except Exception as error:
        cause = explained(error, arguments["output"])
        display.error(str(cause))
        return cause.exit_status
    for note in report.notes:
        display.warning(note.text)
    for failure in report.errors:
        display.error(str(failure))
    if call.is_folder and not call.writes_genai_folder:
        display.summary([*map(as_entry, report.outcomes)], report.copied)
    if advice := next_step(call, report.outcomes):
        display.advice(advice)
    if report.origin:
        display.origin(report.origin)
    if report.load:
        display.load(report.load)
    return report.exit_status
