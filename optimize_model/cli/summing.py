"""The graphs of one job as one entry of the report, so that a folder fits on a screen."""

import os
from collections import Counter
from itertools import takewhile
from pathlib import Path
from typing import Any

from ..deliver.report import Entry
from ..targets.releases import Version

_WORST_FIRST = ("failed", "unverified", "skipped", "passed")


def summed(entries: list[Entry]) -> Entry:
    results, last = [entry["result"] for entry in entries], entries[-1]
    timed = [result["timing"] for result in results if result["timing"]]
    notes = {note["text"]: note for result in results for note in result["coded_notes"]}
    if len(timed) > 1:  # each graph was timed alone
        speeds = (
            f"{Path(entry['input']).name} {entry['result']['timing']['ratio']:.2f}x"
            for entry in entries
            if entry["result"]["timing"]
        )
        notes["speeds"] = {"code": "", "level": "note", "text": f"speed of each graph: {', '.join(speeds)}"}
    kinds = dict.fromkeys(kind for result in results for kind in result["blocks"])
    result = last["result"] | {
        "before": _added([result["before"] for result in results]),
        "after": _added([result["after"] for result in results]),
        "attention": _added([result["attention"] for result in results]),
        "blocks": {kind: _added([own["blocks"][kind] for own in results if kind in own["blocks"]]) for kind in kinds},
        "shortfalls": [*dict.fromkeys(line for result in results for line in result["shortfalls"])],
        "runtime": max((result["runtime"] for result in results), key=lambda runtime: Version.parse(runtime["oldest"])),
        "changes": {flag: line for result in results for flag, line in result["changes"].items()},
        "coded_notes": [*notes.values()],
        "warnings": [note["text"] for note in notes.values() if note["level"] == "warning"],
        "verification": _verification([result["verification"] for result in results]),
        "accuracy": next((result["accuracy"] for result in results[::-1] if result["accuracy"]), None),
        "search": next((result["search"] for result in results[::-1] if result["search"]), None),
        "timing": timed[0] if len(timed) == 1 else None,
    }
    folder, output = (_common([entry[side] for entry in entries]) for side in ("input", "output"))
    return last | {"input": f"{folder}, {len(entries)} graphs", "output": output, "result": result}


def _common(paths: list[str | None]) -> str:
    """The folder that holds them all, or else their list."""
    named = [path for path in paths if path]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*(path.split(os.sep) for path in named)))
    return os.sep.join(names[0] for names in shared) or ", ".join(named)


def _added(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Numbers, lists and counts by name all add up."""
    total = {name: Counter(value) if isinstance(value, dict) else value for name, value in parts[0].items()}
    for part in parts[1:]:
        total = {
            name: value + (Counter(part[name]) if isinstance(value, dict) else part[name])
            for name, value in total.items()
        }
    return total


def _verification(checks: list[dict[str, Any]]) -> dict[str, Any]:
    worst = min(checks, key=lambda check: (_WORST_FIRST.index(check["status"]), -(check["largest_difference"] or 0)))
    return worst | {
        "samples": sum(check["samples"] for check in checks),
        "on_target": all(check["on_target"] for check in checks),
    }
