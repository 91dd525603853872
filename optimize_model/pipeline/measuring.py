"""`--data` and `--max-loss`: reads the data, and measures on it what the lossy flags cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from ..errors import InputError, OptionError
from ..inputs.data import Dataset, read_dataset
from ..inputs.user_inputs import run_original
from ..measure.accuracy import LayerCost, Measurement, measure
from ..measure.sameness.result import Mismatch
from ..measure.tasks import Task, task_of
from ..measure.timing import Workload
from ..options import FusionOptions
from ..runtime.feeds import Sample
from ..runtime.noise import fix_noise
from ..runtime.process import Refused, RuntimeMissing
from ..runtime.session import Session
from ..storage import stage
from . import tradeoffs
from .job import Job
from .result import Result


def check_max_loss(max_loss: float | None, has_data: bool, options: FusionOptions) -> None:
    if max_loss is None:
        return
    if not math.isfinite(max_loss) or max_loss <= 0:
        raise OptionError("--max-loss must be a number above 0")
    if not has_data:
        raise OptionError("--max-loss is measured on your own inputs; pass --data too")
    if not _is_lossy(options):
        raise OptionError("--max-loss bounds what a lossy flag costs; pass --quantize or --float16 too")


def with_data(job: Job, path: Path, workload: Workload, folder: Path) -> Job:
    """Its typical batch stands in for --sample-inputs."""
    report = job.progress.step("reading the data")
    data = read_dataset(path, job.source, job.signature, batch=workload.batch, length=workload.length, progress=report)
    if job.samples:
        return replace(job, data=data)
    (samples := folder / "typical" / (path.absolute().name or "data")).parent.mkdir()
    with samples.open("wb") as file:
        np.savez(file, **{name: _storable(array) for name, array in data.typical.items()})  # type: ignore[arg-type]
    return replace(job, data=data, samples=samples)


def _storable(array: np.ndarray) -> np.ndarray:
    return array.astype(str if array.dtype.hasobject else np.float32 if array.dtype.name == "bfloat16" else array.dtype)


def _is_lossy(options: FusionOptions) -> bool:
    return tradeoffs.comparison(options).tolerance is not None


def with_all_logits(job: Job) -> Job:
    """The same weights behind the original's interface, where every token is a prediction to learn or judge from."""
    return replace(job, options=replace(job.options, last_token_logits=False, genai=False, context_length=None))


@dataclass
class Meter:
    """Measures the candidates of one job."""

    job: Job
    data: Dataset
    max_loss: float | None
    destination: Path | None

    @classmethod
    def of(cls, job: Job, max_loss: float | None, destination: Path | None) -> Meter | None:
        """None without data, or without a lossy flag."""
        if job.data is None or not _is_lossy(job.options):
            return None
        meter = cls(job, job.data, max_loss, destination)
        if meter.budget is not None and not job.data.held_out:
            raise InputError(f"{job.data.path} holds one sample, so none can be held out for --max-loss; give more")
        return meter

    @cached_property
    def task(self) -> Task:
        if task := task_of(self.job.signature, run_original(self._original(), self.data.probes[0])):
            return task
        raise OptionError("this model has no float output to measure accuracy on; give --sample-inputs, not --data")

    @property
    def budget(self) -> float | None:
        return None if self.max_loss is None else self.task.from_option(self.max_loss)

    def _original(self) -> Session:
        try:
            return self._session(self.job.source)
        except (Refused, RuntimeMissing) as error:
            raise InputError(f"--data needs to run the original, which fails: {error}") from error

    def _session(self, model: Path | onnx.ModelProto) -> Session:
        return Session(model, self.job.target, [fix_noise] if self.job.signature.random else [])

    def measure(self, job: Job, samples: Sequence[Sample], written: Path | None = None) -> Measurement:
        """`written` is the job's result, if there is one already. Raises Mismatch."""
        if written is None or with_all_logits(job).options != job.options:
            with stage(with_all_logits(job).rewrite_again().model, self.destination) as staged:
                return self.measure(with_all_logits(job), samples, staged.path)
        try:
            candidate = self._session(written)
        except Refused as refusal:
            raise Mismatch(f"the result does not load: {refusal}") from refusal
        return measure(self.task, self._original(), candidate, samples, job.progress.detail)

    def judge(self, job: Job, written: Path, result: Result, costliest: list[LayerCost]) -> str | None:
        """Adds the accuracy on the held-out data to `result`. Returns why it must not be written, if so."""
        if not self.data.held_out:
            result.warnings.append(f"accuracy is not measured: {self.data.path} holds one sample; give more")
            return None
        job.progress("measuring accuracy")
        try:
            found = self.measure(job, self.data.held_out, written)
        except Mismatch as mismatch:
            result.warnings.append(f"accuracy is not measured: {mismatch}")
            return None if self.max_loss is None else f"--max-loss cannot be checked: {mismatch}"
        result.accuracy = accuracy = replace(found.accuracy, costliest_layers=costliest)
        if accuracy.count < self.task.fewest:
            result.warnings.append(
                f"{accuracy.count} held-out {accuracy.unit} are too few to tell the accuracy; "
                f"a quarter of --data is held out, so give it {4 * self.task.fewest} {accuracy.unit} or more"
            )
        if self.budget is not None and found.loss > self.budget:
            return (
                f"the result misses --max-loss {self.max_loss:g}: "
                f"{accuracy.measure} is {accuracy.loss:.3g} on {accuracy.count} held-out {accuracy.unit}"
            )
        return None
