"""`compare()`: the accuracy, size and speed of any two files or folders."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..errors import InputError, OptionError
from ..inputs.data.use import use_of
from ..measure.loss import Accuracy, Meter, Metric
from ..measure.sameness.result import NOT_MEASURED, Mismatch
from ..measure.timing import NotTimed, Stopwatch, Timing, Workload, benchmark, benchmark_job
from ..models.export import Duty, Export, Part, exports_among
from ..models.settings import Settings
from ..notes import Note, warning
from ..progress import Progress
from ..runtime.loaded_export import Files
from ..runtime.process import OutOfMemory, free_dropped_sessions
from ..runtime.session import installed_version
from ..storage import check_writable, side_files, write_atomically
from ..storage.parsing import reading
from ..targets import Target
from ..version import __version__
from .call import PathLike
from .report import SCHEMA, is_report


@dataclass
class Compared:
    original: list[str]
    other: list[str]
    """The graphs of each."""
    original_size: int
    other_size: int
    """Bytes, side files included."""
    accuracy: Accuracy | None = None
    timing: Timing | None = None
    failure: str | None = None
    """Why the other does not run, or is not shown to be within `max_loss`."""
    coded_notes: list[Note] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "version": __version__} | dataclasses.asdict(self)


def compare(
    original: PathLike,
    other: PathLike,
    *,
    data: PathLike | Iterable[Any] | None = None,
    data_field: str | None = None,
    data_label: str | None = None,
    max_loss: float | None = None,
    metric: Metric | None = None,
    target: Literal["cpu", "cuda"] = "cpu",
    timed: bool = True,
    threads: int | None = None,
    batch: int | None = None,
    length: int | None = None,
    report: PathLike | None = None,
    progress: Callable[[str], object] = lambda title: None,
) -> Compared:
    """Measures `other` as `optimize` measures its result, with all the data held out. Raises OptimizeError."""
    if max_loss is not None and not (math.isfinite(max_loss) and max_loss > 0):
        raise OptionError("--max-loss must be a number above 0")
    if report:
        _check_report(Path(report))
    first, second = _paired(Path(original), Path(other))
    where, steps = Target.chosen(target, None, installed_version), Progress(progress)
    found = Compared(_paths(first), _paths(second), _size(first), _size(second))
    meter = Meter(
        first, data, where, metric=metric, field=data_field, label=data_label, holds_all_out=True, step=steps.step
    )
    files = _stand_ins(first, second)
    try:
        _measure(found, meter, files, max_loss)
        if timed and (found.accuracy or meter.obstacle):
            steps("timing")
            _time(
                found,
                meter,
                first,
                files,
                Stopwatch(first.parts[0].signature, where, None, Workload(threads, batch, length)),
            )
    finally:
        free_dropped_sessions()
    if report:
        write_atomically(Path(report), json.dumps(found.to_json(), indent=2).encode() + b"\n")
    return found


def _measure(found: Compared, meter: Meter, files: Files | Export, max_loss: float | None) -> None:
    if meter.obstacle:
        found.coded_notes.append(warning("accuracy-not-measured", f"{NOT_MEASURED}: {meter.obstacle}"))
        found.failure = f"--max-loss cannot be measured: {meter.obstacle}" if max_loss else None
        return
    if meter.has_data:
        found.coded_notes.append(Note("data-read", f"read {meter.describe()}"))
    try:
        loss = meter.loss(files)
    except (Mismatch, OutOfMemory) as error:
        found.failure = f"the models cannot be compared: {error}"
        return
    found.accuracy, lack = loss.accuracy, loss.lacking_evidence(max_loss)
    if max_loss and (reason := loss.miss(max_loss) or lack):
        found.failure = f"it is not shown to be within --max-loss {max_loss:g}: {reason}"
    elif lack and meter.has_data:
        found.coded_notes.append(warning("too-little-data", lack))
    if breakage := loss.breakage(max_loss):
        found.coded_notes.append(warning("broken", f"the other model is broken: {breakage}"))


def _time(found: Compared, meter: Meter, first: Export, files: Files | Export, stopwatch: Stopwatch) -> None:
    sizes = stopwatch.workload.batch, stopwatch.workload.length
    try:
        if not meter.obstacle:
            jobs = [stopwatch.warmed(meter.job(side, stopwatch.threads, *sizes)) for side in ({}, files)]
            found.timing = benchmark_job(stopwatch, jobs[0], jobs[1], meter.describe_job(*sizes))
        elif len(first.parts) == 1 and not isinstance(files, Export):
            found.timing = benchmark(stopwatch, first.parts[0].source, files[first.parts[0]])
        else:
            raise NotTimed("a job of several graphs needs --data; or compare its files one by one")
    except NotTimed as obstacle:
        found.coded_notes.append(warning("not-timed", f"not timed: {obstacle}"))


def _stand_ins(first: Export, second: Export) -> Files | Export:
    """Two exports that write text need not have the same graphs."""
    if len(first.parts) == len(second.parts) == 1:
        return {first.parts[0]: second.parts[0].source}
    if use_of(first).writes and use_of(dataclasses.replace(second, settings=first.settings)).writes:
        return second
    others = {part.duty: part.source for part in second.parts}
    if missing := [part for part in first.parts if part.duty not in others]:
        raise InputError(f"nothing in the other model does the work of {str(missing[0].source)!r}; compare two files")
    return {part: others[part.duty] for part in first.parts}


def _paired(original: Path, other: Path) -> tuple[Export, Export]:
    """Where a folder holds several models, those of the same name are meant, or else the one that no suffix marks."""
    firsts, seconds = _exports(original), _exports(other)
    pairs = [(first, second) for first in firsts for second in seconds]
    alike = [pair for pair in pairs if _names(pair[0]) & _names(pair[1])]
    pairs = sorted(alike or pairs, key=lambda pair: max(map(len, _names(pair[0]))))
    if len(pairs) > 1 and not alike:
        folder = original if len(firsts) > 1 else other
        raise InputError(f"{str(folder)!r} holds several models; name the file of one")
    return pairs[0]


def _paths(export: Export) -> list[str]:
    return [str(part.path) for part in export.parts]


def _names(export: Export) -> set[str]:
    return {part.path.name for part in export.parts}


def _exports(path: Path) -> list[Export]:
    if not path.is_dir():
        return [Export.of(path)]
    if genai := Settings((path,)).read("genai_config.json").get("model"):
        duties = {"encoder": Duty.ENCODER, "decoder": Duty.STEP}
        named = {duties[key]: entry.get("filename") for key, entry in genai.items() if key in duties}
        return [
            Export(tuple(Part(path / Path(str(name)).name, duty) for duty, name in named.items()), Settings((path,)))
        ]
    with reading(repr(str(path))):
        models = [model for folder in (path, path / "onnx") for model in sorted(folder.glob("[!.]*.onnx"))]
    if not models:
        raise InputError(f"there is no .onnx file in {str(path)!r}")
    return exports_among(models)


def _size(export: Export) -> int:
    """Graphs may share a side file."""
    files = {file for part in export.parts for file in (part.path, *side_files(part.path))}
    with reading(repr(str(export.parts[0].path))):
        return sum(file.stat().st_size for file in files)


def _check_report(report: Path) -> None:
    if report.exists() and not is_report(report):
        raise OptionError(f"--report would overwrite {str(report)!r}; give it a .json file of its own")
    check_writable(report)
