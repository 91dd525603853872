"""One export's job on real inputs: what each graph is fed in it, what other files lose in it, and how long it takes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...errors import InputError
from ...inputs.data import graph_samples
from ...inputs.data.cases import Case, Cases, Origin
from ...inputs.data.reading import Data
from ...inputs.data.splits import Batch, Report, Split, Splits
from ...inputs.data.use import ENCODERS, with_encoder, writes_text
from ...models.export import Export, Part
from ...models.settings import Settings
from ...runtime.feeds import Feeds, Sample
from ...runtime.loaded_export import Files, LoadedExport
from ...runtime.process import OutOfMemory, Refused, RuntimeMissing
from ...runtime.session import Outputs
from ...targets import CPU, Target
from .choosing import GraphDistance, tasks_of
from .measurement import Measurement
from .metric import Metric
from .scoring import Scorer
from .tasks import Numbers, Task

_STAND_INS = {"own-text": "text that the original wrote", "built-in": "the built-in, model-written sentences"}
_PADDED_BATCHES, _FEW_CASES = 4, 4


class Meter:
    """Everything is computed when it is first needed, and once. The original is in memory only meanwhile."""

    def __init__(
        self,
        export: Export,
        data: Data | None = None,
        target: Target = CPU,
        *,
        metric: Metric | None = None,
        field: str | None = None,
        label: str | None = None,
        longest: int | None = None,
        holds_all_out: bool = False,
        step: Callable[[str], Report] = lambda title: lambda detail: None,
    ) -> None:
        """`longest` is the most tokens that the shipped decoder takes, if that is fewer than the original does."""
        self._export, self._target, self._metric, self._step = with_encoder(export), target, metric, step
        self._read = lambda: Cases(self._export, data, field, label, longest)
        self.has_data, self._holds_all_out = data is not None, holds_all_out
        self._scorers: dict[Split, Scorer] = {}
        self._long_scorers: dict[Split, Scorer | None] = {}
        self._samples: dict[Part, list[Sample]] = {}
        self._probes: dict[Part, list[Sample]] = {}
        self._distances: dict[Part, GraphDistance] = {}
        self._few: list[Case] = []
        self._seen: dict[bytes, Outputs] = {}

    @cached_property
    def obstacle(self) -> str | None:
        """Why there are no real inputs. With data of the user's, that is an InputError."""
        try:
            with self._original() as original:
                self._splits = splits = Splits(
                    self._read(), original, self._step("reading the data"), self._holds_all_out
                )
                if not self.has_data:  # Stand-ins that the original rejects are no fault of the user's.
                    first = splits.ordinary[0]
                    text = tuple(token or 0 for token in first.prompt)
                    graph_samples.do_job(splits, splits.joined([Case(first.where, first.feeds, text, text)]), original)
        except InputError as error:
            if self.has_data:
                raise
            return str(error)
        return None

    @property
    def splits(self) -> Splits:
        if self.obstacle:
            raise InputError(self.obstacle)
        return self._splits

    @property
    def settings(self) -> Settings:
        return self._export.settings

    @property
    def origin(self) -> Origin | None:
        return None if self.obstacle else self.splits.source.origin

    @property
    def parts(self) -> tuple[Part, ...]:
        """The graphs that the job runs. Nothing is known of any other."""
        return () if self.obstacle else self.splits.use.parts

    def describe(self) -> str:
        source = self.splits.source
        return _STAND_INS.get(source.origin) or source.examples.describe()

    def has(self, split: Split) -> bool:
        return not self.obstacle and self.splits.has(split)

    def samples(self, part: Part) -> list[Sample]:
        """What the graph is fed on the calibration split, without padding."""
        if part not in self._samples:
            with self._original() as original:
                cases = self.splits.unwritten("calibration")
                if not self._is_encoder(part):
                    cases = self.splits.cases("calibration", original, self._step("writing text to calibrate on"))
                self._samples[part] = graph_samples.samples_of(part, self.splits, cases, original)
        return self._samples[part]

    def padded(self, part: Part) -> list[Sample]:
        """A few batches of the same, where the graph is given padding."""
        splits = self.splits
        if part is not splits.use.reader or (splits.use.writes and not self._is_encoder(part)):
            return []
        batches = [batch for batch in splits.batches(splits.unwritten("calibration")) if batch.cases[1:]]
        return [Sample(batch.where, batch.feeds, from_user=True) for batch in batches[:_PADDED_BATCHES]]

    def probes(self, part: Part) -> list[Sample]:
        """A few short samples of the calibration split, which can run many times."""
        if part not in self._probes:
            if self.splits.use.writes and not self._is_encoder(part):
                with self._original() as original:
                    samples = graph_samples.samples_of(part, self.splits, self._few_written(original), original)
            else:
                samples = self.samples(part)
            self._probes[part] = graph_samples.probes_of(part.signature, samples)
        return self._probes[part]

    def _is_encoder(self, part: Part) -> bool:
        return self.splits.use.writes and part.duty in ENCODERS

    def feeds_another(self, part: Part) -> bool:
        """Whether its outputs are only a stage on the way to the job's."""
        return self.splits.use.writes and not writes_text(part.signature)

    def distance(self, part: Part) -> GraphDistance:
        if part not in self._distances:
            feeds, settings = self.probes(part)[0].feeds, self._export.settings
            with self._original() as original:
                outputs = original.graph(part).run(feeds)
            if self.feeds_another(part):  # Every token's state counts, and no mean of them.
                tasks: list[Task] = [Numbers(part.signature, name, settings) for name in outputs]
            elif not (tasks := [task for task in tasks_of(part.signature, outputs, settings) if task.negligible]):
                raise InputError("this model has no float output to calibrate by; give --sample-inputs, not --data")
            self._distances[part] = GraphDistance(tasks)
        return self._distances[part]

    def loss(self, files: Files | Export, split: Split = "held-out", *, long: bool = False) -> Measurement:
        """Of the worst route through these files, or through another export. Raises Mismatch and OutOfMemory.

        With `long`, the loss at the end of a long text counts as that of one more output.
        """
        scorer, loaded = self._scorer(split), self._loaded(files)
        report = self._step(f"measuring accuracy on the {split} data")
        with np.errstate(all="ignore"):
            found = [
                Measurement(scorer.losses(loaded, route, report), self.splits.source.origin, self.describe())
                for route in (loaded.routes if self.splits.use.writes else [None])
            ]
            worst = max(found, key=lambda measurement: (bool(measurement.breakage()), measurement.share()))
            if long and (at_length := self._long_scorer(split)):
                late = at_length.losses(loaded, loaded.routes[0], self._step("measuring accuracy on a long text"))[0]
                name = f"{late.accuracy.output} after {at_length.batches[0].start:,} tokens"
                worst.losses.append(replace(late, accuracy=replace(late.accuracy, output=name), is_spot_check=True))
        return worst

    def typical(self, part: Part, rows: int | None = None, length: int | None = None) -> Feeds:
        """What to time one graph on: a padded batch, a prompt or a decode step."""
        with self._original() as original:
            return graph_samples.typical_feeds(part, self.splits, self._typical(original, rows, length), original)

    def job(
        self, files: Files | Export, threads: int | None = None, rows: int | None = None, length: int | None = None
    ) -> Callable[[], float]:
        """Each call does a typical job whole, and gives the milliseconds that the runtime took. It raises Refused."""
        with self._original() as original:
            batch = self._typical(original, rows, length)
        loaded = self._loaded(files, threads=threads)

        def timed() -> float:
            before = loaded.milliseconds
            graph_samples.do_job(self.splits, batch, loaded)
            return loaded.milliseconds - before

        return timed

    def describe_job(self, rows: int | None = None, length: int | None = None) -> str:
        with self._original() as original:
            cases, feeds = self._typical(original, rows, length)
        if not self.splits.use.writes:
            return f"inputs of the shape {'x'.join(map(str, np.shape(next(iter(feeds.values())))))}"
        prompt, steps = len(cases[0].prompt), len(cases[0].text) - len(cases[0].prompt)
        return f"{f'a prompt of {prompt} tokens' if self.splits.use.continues else 'one input'}, then {steps} steps"

    def _loaded(self, files: Files | Export, **settings: Any) -> LoadedExport:
        if isinstance(files, Export):
            return LoadedExport(files, {part: part.source for part in files.parts}, self._target, **settings)
        return LoadedExport(self._export, files, self._target, **settings)

    def _typical(self, original: LoadedExport, rows: int | None, length: int | None) -> Batch:
        cases = self._few_written(original) if self.splits.use.replies else self.splits.ordinary
        return graph_samples.typical_batch(self.splits, cases, rows, length)

    def _few_written(self, original: LoadedExport) -> list[Case]:
        if not self._few:
            cases = self.splits.ordinary[:_FEW_CASES]
            self._few = self.splits.written(cases, original, self._step("writing a few texts"))
        return self._few

    def _long_scorer(self, split: Split) -> Scorer | None:
        if split not in self._long_scorers:
            self._long_scorers[split] = None
            if batch := self.splits.long_text([case for batch in self._scorer(split).batches for case in batch.cases]):
                self._long_scorers[split] = scorer = Scorer(self.splits, [batch], None)
                with self._original() as original:
                    scorer.record(original, self._step("running the original on a long text"))
        return self._long_scorers[split]

    def _scorer(self, split: Split) -> Scorer:
        if split not in self._scorers:
            with self._original() as original, np.errstate(all="ignore"):
                cases = self.splits.cases(split, original, self._step(f"writing the {split} text"))
                scorer = Scorer(self.splits, list(self.splits.batches(cases)), self._metric)
                scorer.record(original, self._step(f"running the original on the {split} data"))
            self._scorers[split] = scorer
        return self._scorers[split]

    @contextlib.contextmanager
    def _original(self) -> Iterator[LoadedExport]:
        try:
            yield LoadedExport(self._export, target=self._target, seen=self._seen)
        except (Refused, RuntimeMissing) as error:
            remedy = "; try a larger machine" if isinstance(error, OutOfMemory) else ""
            raise InputError(f"real inputs need the original to run, which fails: {error}{remedy}") from error
