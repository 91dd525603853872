"""Finds the task of each output, from its name and its shape."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from ...inputs.data.use import writes_text
from ...models.settings import Settings
from ...models.signature import Kind, Role, Signature
from ...runtime.decoding import logits_of
from ...runtime.feeds import Feeds
from ...runtime.session import Outputs
from .decisions import Answers, Boxes, Choices
from .tasks import Embeddings, Images, Labels, NextTokens, Numbers, Ranking, Task


@dataclass(frozen=True)
class GraphDistance:
    """How far the outputs of one graph moved, for calibration."""

    tasks: list[Task]

    @property
    def outputs(self) -> list[str]:
        extra = {Answers: Answers.ENDS, Boxes: Boxes.PLACES}
        return [name for task in self.tasks for name in (task.output, extra.get(type(task))) if name]

    @property
    def negligible(self) -> float:
        return self.tasks[0].negligible

    @property
    def power(self) -> float:
        return self.tasks[0].power

    def __call__(self, feeds: Feeds, want: Outputs, got: Outputs) -> float:
        """In the first task's units."""
        if any(want[name].shape != got[name].shape for name in self.outputs):  # Noise changed a predicted duration.
            return 1.0
        distances = (task.scores(task.keep(feeds, want), feeds, got)["distance"].mean() for task in self.tasks)
        weights = (self.negligible / task.negligible if task.negligible else 0 for task in self.tasks)
        return float(sum(distance * weight for distance, weight in zip(distances, weights)))


def tasks_of(signature: Signature, outputs: Outputs, settings: Settings) -> list[Task]:
    """From the original's outputs for one sample. The one that users most likely read comes first."""
    arrays = {
        name: array
        for name, array in outputs.items()
        if isinstance(array, np.ndarray) and array.size and not array.dtype.hasobject
        if name not in signature.cache_outputs
    }
    tasks: list[Task] = []
    if all(name in arrays and arrays[name].ndim == 2 for name in (Answers.STARTS, Answers.ENDS)):
        tasks.append(Answers(signature, Answers.STARTS, settings))
    if all(name in arrays and arrays[name].ndim == 3 for name in (Boxes.CLASSES, Boxes.PLACES)):
        tasks.append(Boxes(signature, Boxes.CLASSES, settings))

    def rank(name: str) -> tuple[bool, bool, bool]:
        return _is_discrete(arrays[name]), "logits" not in name, not (arrays[name].ndim == 2 and "embed" in name)

    others = sorted((name for name in arrays if name not in GraphDistance(tasks).outputs), key=rank)
    return tasks + [_task_type(signature, name, arrays[name])(signature, name, settings) for name in others]


def _is_discrete(array: np.ndarray) -> bool:
    return array.dtype.kind in "biu"


def _task_type(signature: Signature, name: str, array: np.ndarray) -> type[Task]:
    shape = array.shape
    if _is_discrete(array):
        return Choices
    if signature.speaks or not shape:
        return Numbers
    if len(shape) == 4 and shape[1] in (1, 3) and signature.with_role(Role.LATENT, Role.IMAGE):
        return Images
    if shape[1:] in ((), (1,)) and signature.kind in (Kind.ENCODER, Kind.DECODER):
        return Ranking
    if len(shape) not in (2, 3) or shape[-1] == 1:
        return Numbers
    if re.search("embed|hidden|pool|feature", name):
        return Embeddings
    if writes_text(signature) and name == logits_of(signature) and len(shape) == 3:
        return NextTokens
    if "logits" in name or (len(shape) == 2 and signature.kind is Kind.IMAGE):
        return Labels
    return Embeddings if signature.kind is Kind.ENCODER else Numbers
