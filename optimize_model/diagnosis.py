"""Finds the first rewrite after which a model no longer gives the original's results."""

from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

from . import tradeoffs
from .errors import OptionError
from .graph.program import Step
from .job import Job
from .storage import load_model, stage
from .verify import Reference


def find_cause(job: Job, steps: list[Step], reference: Reference, destination: Path | None) -> str:
    """What to tell the user about a result that failed with all of `steps`. Trials are staged by the destination."""

    def breaks(trial: Job, step_limit: int | None) -> bool | None:
        """None if a flag cannot be honoured without the rewrites that are missing."""
        try:
            model = replace(trial, progress=lambda title: None).rewrite(load_model(job.source), step_limit).model
        except OptionError:
            return None
        with stage(model, destination) as staged:
            return reference.check(staged.path).status == "failed"

    job.progress("looking for the rewrite that breaks the model")
    count = bisect_left(range(len(steps)), True, key=lambda limit: bool(breaks(job, limit)))
    flags = " and ".join(tradeoffs.chosen(job.options))
    if count == 0:
        return f"it fails with no optional rewrite too, so {f'try without {flags}' if flags else 'report this model'}"
    culprit = steps[count - 1]
    cause = f"the first rewrite that breaks it is {culprit.rule}, at {culprit.node}"
    without = replace(job, options=replace(job.options, disable={*job.options.disable, culprit.rule}))
    if breaks(without, None) is False:
        return f"{cause}; --disable {culprit.rule} avoids it"
    return f"{cause}; --disable {culprit.rule} is not enough" + (f", so try without {flags}" if flags else "")
