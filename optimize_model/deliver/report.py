"""The report as plain data: `--report` writes it, and the terminal shows it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import OptimizeError
from ..fusions.census import Tally
from ..models.figures import Figures
from ..notes import Note
from ..version import __version__
from .result import Outcome, Result

SCHEMA = 1
"""Rises when a field is removed or changes its meaning."""

_OPENING = b'{\n  "schema": 1,\n  "version": '
Entry = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """Where the graphs came from, if INPUT was not optimized as it stood."""

    name: str
    revision: str | None = None
    """The commit on the hub."""
    exporter: str | None = None
    """Its versions; None if the ONNX files were there."""
    difference: float | None = None
    """Between the export and PyTorch, relative to an output's largest magnitude."""
    left_out: Sequence[str] = ()
    """What the checkpoint reads and the export does not: "image", "audio"."""


@dataclass
class Report:
    options: dict[str, Any]
    outcomes: list[Outcome] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    """Those about no one model."""
    copied: int = 0
    errors: list[OptimizeError] = field(default_factory=list)
    """Of the files that could not be copied."""
    seconds: float = 0.0
    origin: Origin | None = None
    load: list[str] = field(default_factory=list)
    """Lines of code that load the output folder."""

    @property
    def failure(self) -> OptimizeError | None:
        """The lowest status is the gravest: a job that tolerates an unfused model still hears of an unreadable one."""
        errors = [*self.errors, *(outcome.error for outcome in self.outcomes if outcome.error)]
        return min(errors, key=lambda error: error.exit_status, default=None)

    @property
    def exit_status(self) -> int:
        return self.failure.exit_status if self.failure else 0

    def to_json(self) -> bytes:
        content = {
            "schema": SCHEMA,
            "version": __version__,
            "exit_status": self.exit_status,
            "options": self.options,
            "coded_notes": [*map(dataclasses.asdict, self.notes)],
            "seconds": round(self.seconds, 3),
            "origin": self.origin and dataclasses.asdict(self.origin),
            "load": self.load,
            "models": [*map(as_entry, self.outcomes)],
        }
        return json.dumps(content, indent=2, default=str).encode() + b"\n"


def is_report(path: Path) -> bool:
    try:
        if not path.is_file():  # opening a pipe would wait
            return False
        with path.open("rb") as file:
            return file.read(len(_OPENING)) == _OPENING
    except OSError:
        return False


def as_entry(outcome: Outcome) -> Entry:
    return {
        "input": outcome.input,
        "output": outcome.output and str(outcome.output),
        "written": outcome.written,
        "exit_status": outcome.error.exit_status if outcome.error else 0,
        "error": outcome.error and str(outcome.error),
        "result": outcome.result and _result(outcome.result),
    }


def _result(result: Result) -> dict[str, Any]:
    blocks = result.attention
    return {
        "model_type": result.model_type,
        "target": result.target,
        "runtime": dataclasses.asdict(result.runtime),
        "fully_optimized": result.fully_optimized,
        "shortfalls": result.shortfalls,
        "attention": {
            **_tally(blocks),
            "kernels": [dataclasses.asdict(kernel) for kernel in blocks.kernels],
        },
        "blocks": {kind: _tally(tally) for kind, tally in result.blocks.items()},
        "before": _figures(result.before),
        "after": _figures(result.after),
        "verification": {
            name: value for name, value in dataclasses.asdict(result.verification).items() if name != "numbers_differ"
        },
        "timing": result.timing and dataclasses.asdict(result.timing),
        "accuracy": result.accuracy and dataclasses.asdict(result.accuracy),
        "search": result.search and dataclasses.asdict(result.search),
        "changes": result.changes,
        "notes": result.notes,
        "warnings": result.warnings,
        "coded_notes": [*map(dataclasses.asdict, result.coded_notes)],
        "config": result.config.to_json(),
        "rules": result.rules,
        "seconds": round(result.seconds, 3),
    }


def _tally(tally: Tally) -> dict[str, Any]:
    return {"fused": tally.fused, "left": [{"node": node, "reason": why} for node, why in tally.left]}


def _figures(model: Figures) -> dict[str, Any]:
    return {"nodes": model.nodes, "fused_operators": model.fused_operators, **dataclasses.asdict(model)}
