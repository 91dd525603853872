"""Reads `--data` for a graph, and finds what its output means."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..errors import InputError, OptionError
from ..inputs.data import read_dataset
from ..inputs.user_inputs import run_original
from ..measure.tasks import Task, task_of
from ..models.export import Source
from ..runtime.noise import fix_noise
from ..runtime.process import Refused, RuntimeMissing
from ..runtime.session import Session
from .original import Original


def read_data(original: Original, path: Path) -> None:
    """Its typical batch stands in for --sample-inputs."""
    report, workload = original.progress.step("reading the data"), original.request.workload
    original.data = data = read_dataset(
        path, original.part.source, original.signature, batch=workload.batch, length=workload.length, progress=report
    )
    if original.request.max_loss is not None and not data.held_out:
        raise InputError(f"{path} holds one sample, so none can be held out for --max-loss; give more")
    if original.samples is None:
        original.samples = original.scratch() / (path.absolute().name or "data")
        with original.samples.open("wb") as file:
            np.savez(file, **{name: _storable(array) for name, array in data.typical.items()})  # type: ignore[arg-type]


def _storable(array: np.ndarray) -> np.ndarray:
    return array.astype(str if array.dtype.hasobject else np.float32 if array.dtype.name == "bfloat16" else array.dtype)


def session_of(original: Original, model: Source) -> Session:
    return Session(model, original.target, [fix_noise] if original.signature.random else [])


def original_session(original: Original) -> Session:
    try:
        return session_of(original, original.part.source)
    except (Refused, RuntimeMissing) as error:
        raise InputError(f"--data needs to run the original, which fails: {error}") from error


def task_for(original: Original) -> Task:
    assert original.data is not None
    original.task = original.task or task_of(
        original.signature, run_original(original_session(original), original.data.probes[0])
    )
    if original.task is None:
        raise OptionError("this model has no float output to measure accuracy on; give --sample-inputs, not --data")
    return original.task
