"""The report as people see it: what was fused, what it gained, what it cost, and what to do next."""

from __future__ import annotations

import math
from typing import Any

from rich import box
from rich.filesize import decimal
from rich.table import Column, Table

from ..deliver.report import Entry, Origin
from ..measure.sameness.result import NOT_MEASURED
from .accuracy import accuracy_lines
from .summing import summed
from .terminal import Terminal

_BLOCKS_SHOWN = 8
_OPERATORS_SHOWN = 6
# How it was done, which matters less than what it gained and cost. -v and the JSON report have these.
_DETAILS = {
    "kv-buffer-shared", "kv-cache-int8", "logits-already-last", "opset-raised", "padding-skipped",
    "quantized", "shared-weights", "tuning-trial", "unread-columns", "unread-rows", "weights-spared",
}  # fmt: skip


class Display(Terminal):
    def models(self, entries: list[Entry], *, one_of_many: bool = False) -> None:
        """The models of one deliverable, which share their error."""
        described = [entry for entry in entries if entry["result"]]
        for entry in described if self._verbose or len(described) < 2 else [summed(described)]:
            self._model(entry, entry["result"], f"{entry['input']}: " if one_of_many else "")
            if one_of_many or (self._verbose and described[1:]):
                self._out.print()
        if error := entries[-1]["error"]:
            is_clear = not one_of_many or any(entry["input"] in error for entry in entries)
            self.error(error if is_clear else f"{', '.join(entry['input'] for entry in entries)}: {error}")

    def _model(self, entry: Entry, result: dict[str, Any], subject: str) -> None:
        title = f"{entry['input']} ({result['model_type']}, for {result['target']})"
        self._out.print(self._text(title, "bold"), soft_wrap=True)
        self._out.print(self._table(result["before"], result["after"]))
        self._findings(result)
        if not entry["error"]:
            outcome = ("written", entry["output"]) if entry["written"] else ("dry run", "nothing written")
            self._line(outcome[0], f"{outcome[1]} in {result['seconds']:.1f} s", "bold")
        for warning in result["warnings"]:
            self.warning(subject + warning)
        check = result["verification"]
        if check["status"] == "unverified" and not check["reason"].startswith(NOT_MEASURED):
            self.warning(f"{subject}the result is unverified: {check['reason']}")

    def summary(self, entries: list[Entry], copied: int) -> None:
        failed = [entry["input"] for entry in entries if entry["error"]]
        full = sum(entry["result"]["fully_optimized"] for entry in entries if not entry["error"])
        done = f"{len(entries) - len(failed)} of {len(entries)} models optimized, {full} of them fully"
        self._line("summary", f"{done}; other files copied: {copied}", "bold red" if failed else "bold green")
        for name in failed:
            self._line("failed", name, "red")

    def compared(self, found: dict[str, Any]) -> None:
        for side in ("original", "other"):
            self._line(side, f"{', '.join(found[side])} ({decimal(found[f'{side}_size'])})", "bold")
        self._line("size", f"{found['other_size'] / found['original_size']:.1%} of the original's")
        if found["accuracy"]:
            self.accuracy(found["accuracy"])
        if found["timing"]:
            self._timing(found["timing"])
        for note in found["coded_notes"]:
            if note["level"] == "warning":
                self.warning(note["text"])
            else:
                self._line("note", note["text"])

    def origin(self, origin: Origin) -> None:
        if origin.exporter:
            graphs = f"exported by {origin.exporter}, within {origin.difference:.1e} of PyTorch's outputs"
        else:
            graphs = "its own ONNX files, which were not compared with PyTorch"
        if origin.exporter or origin.revision:
            self._line("origin", f"{'@'.join(filter(None, [origin.name, origin.revision]))}: {graphs}")

    def load(self, lines: list[str]) -> None:
        self._out.print(self._text("load it with:", "cyan"))
        for line in lines:
            self._out.print(self._text(f"    {line}"), soft_wrap=True)

    def _table(self, before: dict[str, Any], after: dict[str, Any]) -> Table:
        figures = (Column(title, justify="right") for title in ("Before", "After"))
        table = Table("Operator", *figures, box=box.ROUNDED, border_style="dim")
        old, new = (side["operators" if self._verbose else "fused_operators"] for side in (before, after))
        for name in sorted(old.keys() | new.keys()):
            table.add_row(self._text(name), str(old.get(name, 0)), str(new.get(name, 0)))
        table.add_section()
        table.add_row("All nodes", str(before["nodes"]), str(after["nodes"]))
        table.add_row("Size", decimal(before["size"]), decimal(after["size"]))
        return table

    def _findings(self, result: dict[str, Any]) -> None:
        if self._verbose:
            self._line("rules", ", ".join(f"{name} {count}" for name, count in result["rules"].items()) or "none fired")
        blocks = {"attention": result["attention"]} | result["blocks"]
        for kind, tally in blocks.items():
            self._blocks(kind.replace("_", " "), tally["fused"], tally["left"])
            self._kernels(result["attention"]["kernels"] if kind == "attention" else [])
        for shortfall in () if any(tally["left"] for tally in blocks.values()) else result["shortfalls"]:
            self._line("not fully optimized", shortfall, "yellow")
        self._line(
            "runtime", f"needs ONNX Runtime {result['runtime']['oldest']} or later ({result['runtime']['reason']})"
        )
        for flag, change in result["changes"].items():
            self._line(flag, change, "magenta")
        for note in result["coded_notes"]:
            if note["level"] == "note" and (self._verbose or note["code"] not in _DETAILS):
                self._line("note", note["text"])
        self._verification(result["verification"], not {"--quantize", "--kv-cache"}.isdisjoint(result["changes"]))
        if accuracy := result["accuracy"]:
            self.accuracy(accuracy)
            for layer in accuracy["costliest_layers"] if self._verbose else ():
                self._line("  costliest", f"about {layer['share']:.0%} of the loss: {layer['node']}, {layer['form']}")
        if search := result["search"]:
            self._search(search)
        if timing := result["timing"]:
            self._timing(timing)

    def _blocks(self, kind: str, fused: int, left: list[dict[str, str]]) -> None:
        count = f"{fused} of {fused + len(left)} fused" if fused or left else "no block to fuse"
        self._line(kind, count, "yellow" if left else "green")
        shown = left if self._verbose else left[:_BLOCKS_SHOWN]
        for block in shown:
            self._line("  left", f"{block['node']}: {block['reason']}", "yellow")
        if len(left) > len(shown):
            self._line("  left", f"{len(left) - len(shown)} more, which -v lists", "yellow")

    def accuracy(self, accuracy: dict[str, Any]) -> None:
        for label, line in accuracy_lines(accuracy):
            self._line(label, line)

    def _search(self, search: dict[str, Any]) -> None:
        figures = (Column(title, justify="right") for title in ("Speed", "Loss", "Size"))
        table = Table("Tried", *figures, "", box=box.ROUNDED, border_style="dim")
        for trial in search["trials"]:
            speed = "not timed" if trial["speed"] is None else f"{trial['speed']:.2f}x"
            loss = "does not run" if trial["loss"] is None else f"{trial['loss']:.2g}"
            if trial["outcome"] == "offered":  # It was only timed.
                loss = ""
            style = "bold green" if trial["outcome"] == "shipped" else None
            table.add_row(trial["name"], speed, loss, decimal(trial["size"]), trial["outcome"], style=style)
        self._out.print(table)
        if search["bounds"]:
            self._line("bound", f"{'; '.join(search['bounds'])} (a form must keep a margin from it)")

    def _timing(self, timing: dict[str, Any]) -> None:
        times = f"{_milliseconds(timing['before_ms'])} before, {_milliseconds(timing['after_ms'])} after"
        low, high = timing["ratio_quartiles"]
        self._line(
            "speed",
            f"{timing['ratio']:.2f}x ({times}; half of {timing['rounds']} rounds gave {low:.2f}x to {high:.2f}x)",
        )
        self._line("  workload", f"{timing['workload']}; {timing['threads']} thread{'s' * (timing['threads'] > 1)}")
        for side in ("before", "after") if timing["before_by_operator"] else ():
            shares = list(timing[f"{side}_by_operator"].items())[: None if self._verbose else _OPERATORS_SHOWN]
            self._line(f"  time {side}", ", ".join(f"{name} {share:.0%}" for name, share in shares) or "no node ran")

    def _kernels(self, kernels: list[dict[str, Any]]) -> None:
        nodes: dict[tuple[str, str], list[str]] = {}
        for found in kernels:
            nodes.setdefault((found["kernel"], found["advice"]), []).append(found["node"])
        for (kernel, advice), names in nodes.items():
            which = ", ".join(names) if self._verbose else f"{len(names)} of {len(kernels)}"
            self._line("  expected kernel", f"{which}: {kernel}" + (f" ({advice})" if advice else ""))

    def _verification(self, check: dict[str, Any], is_quantized: bool) -> None:
        if check["status"] == "passed":
            difference = f"largest difference {check['largest_difference']:.1e} of an output's largest magnitude,"
            if is_quantized:
                difference = "the rewrites are right in full precision, and the quantized model runs,"
            label = "verified" if check["on_target"] else "verified on the CPU only"
            self._line(label, f"{difference} over {check['samples']} samples, on {check['where']}", "green")
            if check["reason"]:
                self._line("note", check["reason"])
        elif check["status"] == "skipped":
            self._line("unverified", check["reason"], "yellow")
        elif check["reason"].startswith(NOT_MEASURED):
            self._line(NOT_MEASURED, check["reason"].removeprefix(f"{NOT_MEASURED}: "), "yellow")


def _milliseconds(value: float) -> str:
    """Four digits, so that the two times give the ratio that stands beside them."""
    return f"{value:,.{max(3 - math.floor(math.log10(value)), 0)}f} ms"
