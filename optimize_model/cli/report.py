"""The report as plain data: `--report` writes it, and the terminal shows it."""

from __future__ import annotations

import dataclasses
import json
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import OptimizeError
from ..pipeline.entry import optimize
from ..pipeline.result import Result, Statistics
from ..version import __version__

SCHEMA = 1
"""Rises when a field is removed or changes its meaning."""

_OPENING = b'{\n  "schema": 1,\n  "version": '
Entry = dict[str, Any]


def attempt(
    source: Path, output: Path | None, arguments: dict[str, Any], progress: Callable[[str], object] = lambda title: None
) -> Entry:
    """Optimizes one model. Any failure becomes part of the entry."""
    try:
        result = optimize(source, output, progress=progress, **arguments)
    except Exception as error:
        return failure(source, output, explained(error))
    return _entry(source, output, result) | {"written": not arguments.get("dry_run")}


def failure(source: Path, output: Path | None, error: OptimizeError) -> Entry:
    return _entry(source, output, error.result) | {"exit_status": error.exit_status, "error": str(error)}


def explained(error: Exception) -> OptimizeError:
    """One line in place of a traceback. For a fault of ours, it names the innermost place in our code."""
    if isinstance(error, OptimizeError):
        return error
    if isinstance(error, MemoryError):
        return OptimizeError("out of memory; --no-verify and --jobs 1 need the least")
    if isinstance(error, OSError):
        return OptimizeError(str(error))
    package = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    place = f"{Path(ours.filename).relative_to(package).as_posix()}:{ours.lineno}"
    message = " ".join(str(error).split())[:200]
    return OptimizeError(f"internal error at {place} ({type(error).__name__}: {message}); please report it")


def to_json(entries: list[Entry], arguments: dict[str, Any], exit_status: int) -> bytes:
    flat = {name: value for name, value in arguments.items() if name != "options"}
    options = dict(sorted((flat | dataclasses.asdict(arguments["options"])).items()))
    report = {"schema": SCHEMA, "version": __version__, "exit_status": exit_status, "options": options}
    return json.dumps(report | {"models": entries}, indent=2, default=str).encode() + b"\n"


def is_report(path: Path) -> bool:
    try:
        if not path.is_file():  # opening a pipe would wait
            return False
        with path.open("rb") as file:
            return file.read(len(_OPENING)) == _OPENING
    except OSError:
        return False


def _entry(source: Path, output: Path | None, result: Result | None) -> Entry:
    paths = {"input": str(source), "output": output and str(output)}
    return paths | {"written": False, "exit_status": 0, "error": None, "result": result and _result(result)}


def _result(result: Result) -> dict[str, Any]:
    blocks = result.attention
    return {
        "model_type": result.model_type,
        "target": result.target,
        "runtime": dataclasses.asdict(result.runtime),
        "fully_optimized": result.fully_optimized,
        "shortfalls": result.shortfalls,
        "attention": {
            "fused": blocks.fused,
            "left": [{"node": node, "reason": why} for node, why in blocks.left],
            "kernels": [dataclasses.asdict(kernel) for kernel in blocks.kernels],
        },
        "before": _statistics(result.before),
        "after": _statistics(result.after),
        "verification": {
            name: value for name, value in dataclasses.asdict(result.verification).items() if name != "numbers_differ"
        },
        "timing": result.timing and dataclasses.asdict(result.timing),
        "accuracy": result.accuracy and dataclasses.asdict(result.accuracy),
        "changes": result.changes,
        "notes": result.notes,
        "warnings": result.warnings,
        "rules": result.rules,
        "seconds": round(result.seconds, 3),
    }


def _statistics(model: Statistics) -> dict[str, Any]:
    return {"nodes": model.nodes, "fused_operators": model.fused_operators, **dataclasses.asdict(model)}
