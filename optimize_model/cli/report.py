"""The report as plain data: `--report` writes it, and the terminal shows it."""

from __future__ import annotations

import dataclasses
import json
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import OptimizeError
from ..pipeline import optimize
from ..result import Result, Statistics
from ..version import __version__

SCHEMA = 1
"""Rises when a field is removed or changes its meaning."""

Entry = dict[str, Any]


def attempt(
    source: Path, output: Path | None, arguments: dict[str, Any], progress: Callable[[str], object] = lambda title: None
) -> Entry:
    """Optimizes one model. Any failure becomes part of the entry."""
    try:
        return entry(
            source, output, optimize(source, output, progress=progress, **arguments), None, arguments["dry_run"]
        )
    except OptimizeError as error:
        return entry(source, output, error.result, error)
    except MemoryError:
        return entry(source, output, None, OptimizeError("out of memory; --no-verify and --jobs 1 need the least"))
    except Exception as error:
        return entry(source, output, None, OptimizeError(_internal(error)))


def entry(
    source: Path, output: Path | None, result: Result | None, error: OptimizeError | None, dry_run: bool = False
) -> Entry:
    return {
        "input": str(source),
        "output": output and str(output),
        "written": error is None and not dry_run,
        "exit_status": error.exit_status if error else 0,
        "error": error and str(error),
        "result": result and _result(result),
    }


def to_json(entries: list[Entry], arguments: dict[str, Any], exit_status: int) -> bytes:
    flat = {name: value for name, value in arguments.items() if name != "options"}
    options = dict(sorted((flat | dataclasses.asdict(arguments["options"])).items()))
    report = {"schema": SCHEMA, "version": __version__, "exit_status": exit_status, "options": options}
    return json.dumps(report | {"models": entries}, indent=2, default=str).encode() + b"\n"


def _result(result: Result) -> dict[str, Any]:
    blocks = result.attention
    return {
        "model_type": result.model_type,
        "target": result.target,
        "fully_optimized": result.fully_optimized,
        "shortfalls": result.shortfalls,
        "attention": {"fused": blocks.fused, "left": [{"node": node, "reason": why} for node, why in blocks.left]},
        "before": _statistics(result.before),
        "after": _statistics(result.after),
        "verification": dataclasses.asdict(result.verification),
        "timing": result.timing and dataclasses.asdict(result.timing),
        "changes": result.changes,
        "notes": result.notes,
        "warnings": result.warnings,
        "rules": result.rules,
        "seconds": round(result.seconds, 3),
    }


def _statistics(model: Statistics) -> dict[str, Any]:
    return {"nodes": model.nodes, "fused_operators": model.fused_operators, **dataclasses.asdict(model)}


def _internal(error: Exception) -> str:
    """One line in place of a traceback, with the innermost place in our code."""
    package = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    place = f"{Path(ours.filename).relative_to(package).as_posix()}:{ours.lineno}"
    return f"internal error at {place} ({type(error).__name__}: {' '.join(str(error).split())[:200]}); please report it"
