"""One call of the command with `--genai`. Either the whole folder is written, or nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..deliver import genai
from ..errors import OptimizeError, OptionError, VerificationError
from ..models.decoders import cannot_run
from ..pipeline.result import Statistics
from ..storage import check_writable, is_among, load_model, stored_size
from ..targets import Target
from .display import Display
from .report import Entry, attempt, is_report


def run_genai(
    source: Path, output: Path | None, report: Path | None, arguments: dict[str, Any], display: Display
) -> list[Entry]:
    target = Target.chosen(arguments["target"], arguments["runtime"], lambda: None)
    destination = None if arguments["dry_run"] else output
    entries: list[Entry] = []
    with display.progress() as progress, genai.drafted(source, destination, arguments["options"], target) as folder:
        if arguments["sample_inputs"] and len(folder.parts) > 1:
            raise OptionError("--sample-inputs suits one model, and this export has an encoder too; leave it out")
        if report:
            _check_report(report, folder, arguments)
        for part in folder.parts:
            entry = attempt(part.source, part.draft, arguments | {"options": part.options, "dry_run": False}, progress)
            names = {"input": str(part.origin), "output": output and str(output / part.draft.name)}
            entries.append(entry | names | {"written": False})
            if entry["result"] and part.source != part.origin:
                entry["result"]["before"] |= _figures(part.origin)
            if entry["error"]:
                break
        else:
            try:
                _finish(folder, [entry["result"] for entry in entries], arguments["verify"], progress)
                if destination:
                    folder.commit()
                    entries = [entry | {"written": True} for entry in entries]
            except OptimizeError as error:
                entries[-1] |= {"error": str(error), "exit_status": error.exit_status}
    failed = entries[-1]["error"]
    for entry in entries[-1:] if failed else entries:
        display.model(entry, one_of_many=len(folder.parts) > 1)
    return entries


def _figures(origin: Path) -> dict[str, Any]:
    """The report shows the user's file, and not what was assembled from it."""
    found = Statistics.of(load_model(origin), stored_size(origin))
    return dataclasses.asdict(found) | {"nodes": found.nodes, "fused_operators": found.fused_operators}


def _check_report(report: Path, folder: genai.Folder, arguments: dict[str, Any]) -> None:
    # The report of an earlier run may lie among the files, and is then replaced.
    needed = [*folder.files_read, *folder.files_written, *filter(None, [arguments["sample_inputs"]])]
    if report.suffix.lower() == ".onnx" or (is_among(report, needed) and not is_report(report)):
        raise OptionError(f"--report would overwrite {str(report)!r}; give it a .json file of its own")
    if not is_among(report.parent, {path.parent for path in folder.files_written}) or report.parent.exists():
        check_writable(report)


def _finish(
    folder: genai.Folder, results: list[dict[str, Any]], verify: bool, progress: Callable[[str], object]
) -> None:
    """Adds GenAI's part to the last result, which is the decoder's."""
    result = results[-1]
    result["notes"] += folder.configure()
    if not verify:
        return
    if any("expanded" in found["verification"]["where"] for found in results):
        result["notes"].append("the folder did not run under GenAI: it has operators that only a GPU runs")
        return
    progress("generating through onnxruntime-genai")
    verdict, warnings = folder.verify()
    result["warnings"] += warnings
    if verdict.status == "failed":
        result["verification"] |= {"status": "failed", "reason": verdict.reason, "where": verdict.where}
        if verdict.numbers_differ:
            raise VerificationError(f"results differ under onnxruntime-genai: {verdict.reason}")
        raise cannot_run(verdict.reason)
    if verdict.status == "passed":
        result["notes"].append(
            f"under {verdict.where}: largest difference {verdict.largest_difference:.1e}, and {verdict.reason}"
        )
    else:
        result["notes"].append(f"the folder did not run under GenAI: {verdict.reason}")
