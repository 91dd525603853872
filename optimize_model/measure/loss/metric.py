"""A measure of the user's own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import OptionError
from ...models.settings import Settings
from ...models.signature import Signature
from ...runtime.feeds import Feeds
from ...runtime.session import Outputs
from .intervals import Estimate, mean
from .replies import REPLIES
from .tasks import Scores, Task

Metric = Callable[[Any, Any], float]
"""Scores one prediction against its label; higher is better. A prediction is a model's reply, or else a dict of its
outputs for one row. Where the data has no label, the original's prediction stands in."""

_ANY = (-math.inf, math.inf)


class OwnMetric(Task):
    measure, unit, fewest, power = "the drop in the metric", "samples", 30, 0.5
    unnoticed, broken = 0.01, math.inf

    def __init__(self, signature: Signature, settings: Settings, metric: Metric) -> None:
        super().__init__(signature, "metric", settings)
        self._metric = metric

    def keep(self, feeds: Feeds, outputs: Outputs) -> Scores:
        if REPLIES in outputs:
            predictions = outputs[REPLIES]
        else:
            named = {name: value for name, value in outputs.items() if name not in self.signature.cache_outputs}
            sizes = {np.shape(value)[:1] for value in named.values()}
            count = size[0] if len(sizes) == 1 and (size := sizes.pop()) else 0
            rows = [{name: value[row] for name, value in named.items()} for row in range(count)]
            predictions = np.array(rows or [named], object)
        return {"row": np.arange(len(predictions)), "predictions": predictions}

    def scores(self, kept: Scores, feeds: Feeds, outputs: Outputs) -> Scores:
        want, got = kept["predictions"], self.keep(feeds, outputs)["predictions"]
        labels = [own if label is None else label for own, label in zip(want, kept["label"])]
        before, after = (np.array([float(self._metric(*pair)) for pair in zip(side, labels)]) for side in (want, got))
        if not np.isfinite(before).all():
            raise OptionError("the metric must give a finite number, and does not for the original")
        return {"row": kept["row"], "before": before, "after": after, "distance": before - after}

    def loss(self, scores: Scores) -> Estimate:
        return mean(scores["distance"], scores["row"], limits=_ANY)

    def figures(self, scores: Scores) -> dict[str, Estimate]:
        sides = {"original_metric": "before", "metric": "after"}
        return {name: mean(scores[side], scores["row"], limits=_ANY) for name, side in sides.items()}

    def from_option(self, max_loss: float) -> float:
        return max_loss
