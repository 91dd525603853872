"""Measures on the data what the lossy flags of a build cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..measure.accuracy import Accuracy, Measurement, measure
from ..measure.sameness.result import Mismatch
from ..notes import warning
from ..passes import tradeoffs
from ..runtime.feeds import Sample
from ..runtime.process import Refused
from .calibration import costliest_layers
from .candidate import Build
from .task import original_session, session_of, task_for


def loss_of(build: Build, samples: Sequence[Sample]) -> Measurement:
    """Raises Mismatch."""
    original = build.original
    if build.config.genai or build.config.last_token_logits:
        build = build.rival(replace(build.config, last_token_logits=False, genai=False, context_length=None))
    try:
        session = session_of(original, build.path)
    except Refused as refusal:
        raise Mismatch(f"the result does not load: {refusal}") from refusal
    return measure(task_for(original), original_session(original), session, samples, original.progress.detail)


def held_out_accuracy(build: Build) -> tuple[Accuracy | None, str | None]:
    """Also why the build must not be written, if so."""
    original, max_loss = build.original, build.original.request.max_loss
    if original.data is None or tradeoffs.tolerance(build.config) is None:
        return None, None
    if not original.data.held_out:
        text = f"accuracy is not measured: {original.data.path} holds one sample; give more"
        original.notes.append(warning("accuracy-not-measured", text))
        return None, None
    original.progress("measuring accuracy")
    try:
        found = loss_of(build, original.data.held_out)
    except Mismatch as mismatch:
        original.notes.append(warning("accuracy-not-measured", f"accuracy is not measured: {mismatch}"))
        return None, None if max_loss is None else f"--max-loss cannot be checked: {mismatch}"
    task, accuracy = (
        task_for(original),
        replace(found.accuracy, costliest_layers=costliest_layers(original, build.config)),
    )
    if accuracy.count < task.fewest:
        text = (
            f"{accuracy.count} held-out {accuracy.unit} are too few to tell the accuracy; "
            f"a quarter of --data is held out, so give it {4 * task.fewest} {accuracy.unit} or more"
        )
        original.notes.append(warning("too-little-data", text))
    if max_loss is not None and found.loss > task.from_option(max_loss):
        return accuracy, (
            f"the result misses --max-loss {max_loss:g}: "
            f"{accuracy.measure} is {accuracy.loss:.3g} on {accuracy.count} held-out {accuracy.unit}"
        )
    return accuracy, None
