"""The loss of each output, and whether it is within a bound."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from .intervals import Estimate
from .metric import OwnMetric
from .replies import REPLIES
from .tasks import Images, NextTokens, Scores, Task, in_option_units

OWN_TEXT_MARGIN = 1.4
"""A model is surer of its own text than of other people's, and loses so much less on it."""
# The held-out loss differs from that on the validation data by chance: this share of a bound is kept back for it.
_LEAST_MARGIN, _MOST_MARGIN, _STANDARD_ERRORS = 0.05, 0.5, 2.0


@dataclass(frozen=True)
class LayerCost:
    node: str
    form: str
    share: float
    """Of the whole loss, as estimated during calibration."""


@dataclass(frozen=True)
class Accuracy:
    """Of one output, on the part of the data that calibration and search never saw."""

    measure: str
    loss: float
    """In that measure, which is the one of --max-loss."""
    figures: dict[str, float]
    count: int
    unit: str
    costliest_layers: list[LayerCost] = field(default_factory=list)
    output: str = ""
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The 95% intervals of "loss" and of the figures."""
    others: list[Accuracy] = field(default_factory=list)
    """Those of the other outputs, and of the replies."""
    origin: str = "data"
    """Or "own-text", or "built-in"."""
    data: str = ""
    """What it was measured on, in words."""


@dataclass(frozen=True)
class OutputLoss:
    task: Task
    loss: Estimate
    expected: float
    flaw: str | None
    accuracy: Accuracy
    is_spot_check: bool = False
    """Whether it is small on purpose, beside a fuller measurement of the same output."""

    @classmethod
    def of(cls, task: Task, scores: Scores) -> OutputLoss:
        loss, figures = task.loss(scores), task.figures(scores)
        if (labelled := np.array([label is not None for label in scores["label"]])).any():
            some = {name: values[labelled] for name, values in scores.items()}
            figures |= task.against_labels(some, list(some["label"]))
        shown = in_option_units(task, loss)
        intervals = {name: figure.interval for name, figure in (figures | {"loss": shown}).items()}
        accuracy = Accuracy(
            task.measure,
            float(shown.value),
            {name: float(figure.value) for name, figure in figures.items()},
            len(scores["row"]),
            task.unit,
            output=task.output,
            intervals={name: (float(ends[0]), float(ends[1])) for name, ends in intervals.items() if ends},
        )
        return cls(task, loss, task.expected_loss(scores), task.flaw(scores), accuracy)

    @property
    def surely_lost(self) -> float:
        """A few labels or replies that change among few are no proof."""
        if self.task.counts or self.task.output == REPLIES:
            return self.loss.interval[0] if self.loss.interval else 0
        return self.loss.value

    def __str__(self) -> str:
        accuracy = self.accuracy
        return f"{accuracy.measure} of {accuracy.output!r} is {accuracy.loss:.3g} on {accuracy.count} {accuracy.unit}"


@dataclass(frozen=True)
class Measurement:
    """In each method, a `max_loss` of None stands for the default bounds, which nobody would notice."""

    losses: list[OutputLoss]
    origin: str
    data: str

    @property
    def accuracy(self) -> Accuracy:
        first, *others = (loss.accuracy for loss in self.losses)
        return replace(first, others=others, origin=self.origin, data=self.data)

    def share(self, max_loss: float | None = None) -> float:
        """The largest share of its bound that an output has lost. Up to 1 is within."""
        return max(found.loss.value / bound for found, bound in self._bounded(max_loss))

    def cautious_share(self, max_loss: float | None = None) -> float:
        """The same for a search on the validation data, with a margin for what chance adds on the held-out data."""
        return max(_cautious(found) / bound for found, bound in self._bounded(max_loss))

    def bounds(self, max_loss: float | None = None) -> list[str]:
        """In words, one for each measure."""
        allowed = ((found.task, bound * self._margin) for found, bound in self._bounded(max_loss))
        return [*dict.fromkeys(f"{task.measure} {task.as_option(bound):.3g}" for task, bound in allowed)]

    def miss(self, max_loss: float | None = None) -> str | None:
        found, bound = max(self._bounded(max_loss), key=lambda pair: pair[0].loss.value / pair[1])
        if found.loss.value <= bound:
            return None
        return str(found) + (f", and other text loses {self._margin} times as much" if self._margin > 1 else "")

    def lacking_evidence(self, max_loss: float | None = None) -> str | None:
        """Why the data is too little to show that the bound holds."""
        for found, bound in self._bounded(max_loss):
            task, count = found.task, found.accuracy.count
            # One change among fewer would be over the bound already.
            needed = max(task.fewest, math.ceil(1 / bound) if task.counts and max_loss else 0)
            if count < needed and not found.is_spot_check:
                return (
                    f"{count} held-out {task.unit} are too few to tell {task.measure}; "
                    f"that takes {needed}, so give --data {4 * needed} or more where a quarter of it is held out"
                )
        return None

    def breakage(self, max_loss: float | None = None) -> str | None:
        """Why the model no longer does its job. Whoever allows a larger loss with `max_loss` gets it."""
        allowed = {found.task: bound for found, bound in self._bounded(max_loss)} if max_loss else {}
        if any(bound > task.broken / self._margin for task, bound in allowed.items()):
            return None
        for found in self.losses:
            if found.surely_lost * self._margin > found.task.broken:
                return str(found)
            if found.flaw:
                return f"in {found.task.output!r}, {found.flaw}"
        return None

    def damage(self) -> float:
        """The largest share that an output has lost of what would break it."""
        shares = (max(found.expected, found.loss.value) * self._margin / found.task.broken for found in self.losses)
        return max(*shares, 1.0 if any(found.flaw for found in self.losses) else 0.0)

    @property
    def kl_divergence(self) -> float:
        """Of a job that writes text."""
        return next(found.loss.value for found in self.losses if type(found.task) is NextTokens)

    @property
    def _margin(self) -> float:
        return OWN_TEXT_MARGIN if self.origin == "own-text" else 1

    def _bounded(self, max_loss: float | None) -> list[tuple[OutputLoss, float]]:
        first = self.losses[0].task
        if max_loss is None:
            return [(found, found.task.unnoticed / self._margin) for found in self.losses]
        outputs = self.losses[:1] if isinstance(first, OwnMetric) else self.losses
        # A PSNR is a squared relative error, and every other measure is a small number as it stands.
        plain = first.from_option(max_loss) ** (0.5 if isinstance(first, Images) else 1)
        return [
            (found, plain ** (2 if isinstance(found.task, Images) else 1) / self._margin)
            for found in outputs
            if found.task.output != REPLIES
        ]


def _cautious(found: OutputLoss) -> float:
    loss = max(found.expected, (found.expected + found.loss.value) / 2)
    return loss / (
        1 - float(np.clip(_STANDARD_ERRORS * found.loss.error / max(loss, 1e-30), _LEAST_MARGIN, _MOST_MARGIN))
    )
