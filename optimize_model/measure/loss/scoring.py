"""Runs the job on one split: once on the original, of which little is kept, and then on any files."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...inputs.data.splits import Batch, Report, Splits
from ...runtime.decoding import logits_of
from ...runtime.feeds import Feeds
from ...runtime.loaded_export import Encoded, LoadedExport, Route
from ...runtime.process import OutOfMemory, Refused
from ...runtime.session import Outputs
from ..sameness.result import Mismatch
from .choosing import tasks_of
from .measurement import OutputLoss
from .metric import Metric, OwnMetric
from .replies import REPLIES, Replies, Transcripts
from .tasks import NextTokens, Scores, Task

_RUN = "run"


class _Seen(NamedTuple):
    """What a model gave at one point of a batch's job: in its only run, at a token's place, or as its replies."""

    point: Hashable
    feeds: Feeds
    outputs: Outputs
    rows: np.ndarray | None = None
    """Those of the batch that the outputs are for, if not all."""


@dataclass
class Scorer:
    splits: Splits
    batches: list[Batch]
    metric: Metric | None
    _tasks: dict[str, list[Task]] = field(default_factory=dict)
    _kept: dict[tuple[int, Hashable], tuple[dict[str, tuple[int, ...]], list[Scores]]] = field(default_factory=dict)

    def record(self, original: LoadedExport, progress: Report) -> None:
        for number, batch in enumerate(self.batches):
            progress(f"batch {number + 1} of {len(self.batches)} on the original")
            try:
                for seen in self._watch(batch, original, next(iter(original.routes), None), is_original=True):
                    kept = [_labelled(task.keep(seen.feeds, seen.outputs), batch, seen) for task in self._of(seen)]
                    self._kept[number, seen.point] = _shapes(seen.outputs), kept
            except Refused as refusal:
                raise InputError(f"{batch.where}: the original model rejects it: {refusal}") from refusal
        if not any(self._tasks.values()):
            raise InputError("this model has no output to measure accuracy on")

    def losses(self, loaded: LoadedExport, route: Route | None, progress: Report) -> list[OutputLoss]:
        """Raises Mismatch if the files do not run, or an output has no meaning."""
        found: dict[Task, list[Scores]] = {}
        for number, batch in enumerate(self.batches):
            progress(f"batch {number + 1} of {len(self.batches)}")
            try:
                for seen in self._watch(batch, loaded, route):
                    for task, scores in self._scored(number, batch, seen):
                        found.setdefault(task, []).append(scores)
            except OutOfMemory:
                raise
            except Refused as refusal:
                raise Mismatch(f"the result does not run on {batch.where}: {refusal}") from refusal
        order = sorted(found, key=lambda task: (not isinstance(task, OwnMetric), type(task) is not NextTokens))
        return [OutputLoss.of(task, _joined(found[task])) for task in order]

    def _scored(self, number: int, batch: Batch, seen: _Seen) -> Iterator[tuple[Task, Scores]]:
        if (number, seen.point) not in self._kept:
            return
        shapes, all_kept = self._kept[number, seen.point]
        for task, kept in zip(self._of(seen), all_kept):
            feeds, want, got = seen.feeds, shapes.get(task.output), _shapes(seen.outputs).get(task.output)
            if type(task) is NextTokens and want and got and got[1] == 1 < want[1]:  # only the last token's logits
                last = np.flatnonzero(np.diff(kept["row"], append=-1))
                feeds, kept, want = {}, {name: values[last] for name, values in kept.items()}, (want[0], 1, want[2])
            if want != got:
                raise Mismatch(f"output {task.output!r} has shape {got}, not {want}, on {batch.where}")
            with np.errstate(all="ignore"):
                scores = task.scores(kept, feeds, seen.outputs)
            if not np.isfinite(scores["distance"]).all():
                raise Mismatch(f"output {task.output!r} is not finite on {batch.where}")
            rows = scores["row"] if seen.rows is None else seen.rows[scores["row"]]
            yield task, scores | {"row": rows + (number << 32), "label": kept["label"]}

    def _of(self, seen: _Seen) -> list[Task]:
        kind = seen.point if isinstance(seen.point, str) else "token"
        if kind not in self._tasks:
            use, settings = self.splits.use, self.splits.source.settings
            signature = use.parts[-1].signature
            if kind == REPLIES:
                tasks: list[Task] = [(Transcripts if use.takes == "audio" else Replies)(signature, REPLIES, settings)]
                tasks = tasks if use.has_one_answer else []
            elif kind == _RUN:
                tasks = tasks_of(signature, seen.outputs, settings)
            else:
                tasks = [NextTokens(signature, "logits", settings)]
            if self.metric and kind == (REPLIES if use.writes else _RUN):
                tasks.append(OwnMetric(signature, settings, self.metric))
            self._tasks[kind] = tasks
        return self._tasks[kind]

    def _watch(
        self, batch: Batch, loaded: LoadedExport, route: Route | None, is_original: bool = False
    ) -> Iterator[_Seen]:
        use = self.splits.use
        if route is None or not use.writes:
            graph = loaded.graph(use.reader)
            yield _Seen(_RUN, batch.feeds, graph.run(batch.feeds, hold=graph.signature.cache_outputs))
            return
        encoded, tokens = loaded.encode(batch.feeds), batch.tokens
        decoding = loaded.decoding(route, encoded, tokens.shape[1])
        for start, logits in decoding.follow(tokens, batch.start):
            for place in range(start, start + logits.shape[1]):
                if len(rows := batch.predicted(place)):
                    yield _Seen(place, {}, {"logits": logits[rows, place - start]}, rows)
        if use.continues and (others := self._other_outputs(route)):
            (decoding := loaded.decoding(route, encoded, tokens.shape[1])).feed(tokens[:, : batch.start])
            yield _Seen(
                _RUN, {}, {name: np.asarray(decoding.outputs[name]) for name in others if name in decoding.outputs}
            )
        if use.has_one_answer or self.metric:
            yield _Seen(REPLIES, {}, {REPLIES: self._replies(batch, loaded, route, encoded, is_original)})

    def _other_outputs(self, route: Route) -> list[str]:
        signature = route.first.signature
        return [name for name in signature.outputs if name not in (logits_of(signature), *signature.cache_outputs)]

    def _replies(
        self, batch: Batch, loaded: LoadedExport, route: Route, encoded: Encoded, is_original: bool
    ) -> np.ndarray:
        splits, prompts = self.splits, [case.prompt for case in batch.cases]
        if is_original and splits.use.replies:
            texts = [list(case.text) for case in batch.cases]
        else:
            decoding = loaded.decoding(route, encoded, splits.source.room)
            texts = decoding.write(prompts, splits.most_new(batch), splits.choose, splits.source.end_ids)
        return np.array([splits.source.spelled(text[len(prompt) :]) for prompt, text in zip(prompts, texts)], object)


def _labelled(kept: Scores, batch: Batch, seen: _Seen) -> Scores:
    labels = np.empty(len(batch.cases), object)
    for row, case in enumerate(batch.cases if seen.rows is None else ()):
        labels[row] = case.label
    return kept | {"label": labels[kept["row"] % len(labels)]}


def _shapes(outputs: Outputs) -> dict[str, tuple[int, ...]]:
    return {name: getattr(value, "shape", ()) for name, value in outputs.items()}


def _joined(parts: list[Scores]) -> Scores:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
