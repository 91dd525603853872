"""Finds the first rewrite after which a model fails verification."""

from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

from ..errors import OptionError
from ..graph.program import Step
from ..storage import stage
from ..verify import Reference
from . import tradeoffs
from .job import Job


def explain_failure(job: Job, steps: list[Step], reference: Reference, destination: Path | None) -> str:
    """Bisects the steps. Trials are staged beside the destination, where there is room for a model."""

    def breaks(trial: Job, step_limit: int | None) -> bool | None:
        """None if a flag cannot be honoured without the rewrites that are missing."""
        try:
            model = trial.rewrite_again(step_limit).model
        except OptionError:
            return None
        with stage(model, destination) as staged:
            return reference.check(staged.path).status == "failed"

    count = bisect_left(range(len(steps)), True, key=lambda limit: bool(breaks(job, limit)))
    flags = " and ".join(tradeoffs.chosen(job.options))
    if count == 0 and not reference.runs:
        return f"the input may be broken, since {reference.obstacle}"
    if count == 0:
        return f"it fails with no optional rewrite too, so {f'try without {flags}' if flags else 'report this model'}"
    culprit = steps[count - 1]
    cause = f"the first rewrite that breaks it is {culprit.rule}, at {culprit.node}"
    without = replace(job, options=replace(job.options, disable={*job.options.disable, culprit.rule}))
    if breaks(without, None) is False:
        return f"{cause}; --disable {culprit.rule} avoids it"
    return f"{cause}; --disable {culprit.rule} is not enough" + (f", so try without {flags}" if flags else "")
