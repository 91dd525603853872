#!/usr/bin/env python3
"""Optimizes a model and draws the command's report as docs/report.svg.

python scripts/draw_report.py examples/bert-tiny.onnx
"""

import no_telemetry  # noqa: F401

import argparse
import contextlib
import io
import json
import re
import tempfile
from pathlib import Path

from rich.console import Console

from optimize_model import optimize
from optimize_model.cli.display import Display


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--benchmark", action="store_true", help="include the timing")
    parser.add_argument("--svg", type=Path, default=Path(__file__).parents[1] / "docs" / "report.svg")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(args.model.parent):
        report = Path(folder, "report.json")
        optimize(args.model.name, Path(folder, "fast.onnx"), benchmark=args.benchmark, report=report)
        (entry,) = json.loads(report.read_bytes())["models"]
    console = Console(record=True, width=100, file=io.StringIO())
    console.print(f"$ optimize-model {'--benchmark ' * args.benchmark}{args.model.name} fast.onnx", highlight=False)
    Display(out=console).models([entry | {"output": "fast.onnx"}])
    picture = console.export_svg(title="optimize-model")
    # Rich would have the reader's browser fetch a font.
    args.svg.write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL), encoding="utf-8")


if __name__ == "__main__":
    main()
