"""Measures, on the user's data and in the task's own terms, how far a model is from the original."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..inputs.user_inputs import run_original
from ..runtime.feeds import Sample
from ..runtime.process import Refused
from ..runtime.session import Session
from .sameness.result import Mismatch
from .tasks import Scores, Task


@dataclass(frozen=True)
class LayerCost:
    node: str
    form: str
    share: float
    """Of the whole loss, as estimated during calibration."""


@dataclass(frozen=True)
class Accuracy:
    """On the part of the data that calibration never saw."""

    measure: str
    loss: float
    """In that measure, which is the one of --max-loss."""
    figures: dict[str, float]
    count: int
    unit: str
    costliest_layers: list[LayerCost] = field(default_factory=list)


class Measurement(NamedTuple):
    loss: float
    expected_loss: float
    spread: float
    """The standard error of the loss."""
    accuracy: Accuracy


def measure(
    task: Task, original: Session, candidate: Session, samples: Sequence[Sample], progress: Callable[[str], object]
) -> Measurement:
    """Raises Mismatch if the candidate does not run, or its output has no meaning."""
    parts: list[Scores] = []
    for at, sample in enumerate(samples):
        progress(f"sample {at + 1} of {len(samples)}")
        want = run_original(original, sample)[task.output]
        try:
            got = candidate.run(candidate.cast(sample.feeds))[task.output]
        except Refused as refusal:
            raise Mismatch(f"the result does not run on {sample.label}: {refusal}") from refusal
        if want.ndim == got.ndim == 3 and got.shape[1] == 1:  # only the last token's logits
            want = want[:, -1:]
        if want.shape != got.shape:
            raise Mismatch(f"output {task.output!r} has shape {got.shape}, not {want.shape}, on {sample.label}")
        with np.errstate(all="ignore"):
            parts.append(task.scores(task.units(sample.feeds, want), task.units(sample.feeds, got)))
        if not all(np.isfinite(values).all() for values in parts[-1].values()):
            raise Mismatch(f"output {task.output!r} is not finite on {sample.label}")
    scores = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    losses, expected = task.losses(scores).astype(np.float64), task.expected_losses(scores)
    # The units of one sample err together, so the spread is that of the samples' sums.
    ends = np.cumsum([len(next(iter(part.values()))) for part in parts])[:-1]
    sums = [piece.sum() for piece in np.split(losses - losses.mean(), ends)]
    spread = math.sqrt(max(np.square(sums).sum(), losses.var() * len(losses))) / len(losses)
    figures = {name: float(figure) for name, figure in task.figures(scores).items()}
    accuracy = Accuracy(task.measure, task.as_option(float(losses.mean())), figures, len(losses), task.unit)
    return Measurement(float(losses.mean()), float(expected.mean()), spread, accuracy)
