"""Run `--target web` outputs in onnxruntime-web, and compare them with the originals' results on the CPU.

    npm install --prefix web-packages onnxruntime-web playwright-core
    python scripts/check_web.py web-packages tests/exports/*.onnx --engine node
    python scripts/check_web.py web-packages benchmark-models/minilm/model.onnx --engine wasm --time 128

Every engine but node needs chromium on the PATH. WebGPU takes its software adapter, which checks results and placement
but says nothing about speed. --time runs the original there too, in alternating sessions, on one thread.
"""

import no_telemetry  # noqa: F401

import argparse
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from optimize_model import optimize
from optimize_model.inputs.samples import draw
from optimize_model.inputs.scenarios import Scenario, fit
from optimize_model.measure.sameness import Comparison, Reference
from optimize_model.measure.sameness.difference import Tally
from optimize_model.measure.sameness.result import Mismatch
from optimize_model.models.signature import Role, read_signature
from optimize_model.runtime.feeds import Sample
from optimize_model.storage import load_model
from optimize_model.targets import CPU

LARGE = re.compile("Attention|MatMul|Gemm|Conv|Norm|Gelu|Rotary|Softmax|Resize")
ROUNDS, REPEATS = 2, 5
_names = (f"file{number}" for number in itertools.count())


def case(model: Path, samples: list[Sample], folder: Path, repeats: int = 0) -> dict:
    def stored(array: np.ndarray) -> dict:
        array.tofile(folder / (name := next(_names)))
        return {"file": name, "type": array.dtype.name, "dims": array.shape}

    (folder / (link := next(_names))).symlink_to(model.resolve())
    runs = [
        {"feeds": {name: stored(array) for name, array in sample.feeds.items()}, "prefix": next(_names)}
        for sample in samples
    ]
    return {"model": link, "runs": runs, "repeats": repeats}


def run(cases: list[dict], folder: Path, args: argparse.Namespace) -> list[dict]:
    (folder / "cases.json").write_text(json.dumps(cases))
    command = ["node", Path(__file__).parent / "web/host.mjs", args.packages, folder, args.engine]
    subprocess.run(command, check=True, env=os.environ | {"CHROMIUM": shutil.which("chromium") or ""})
    return json.loads((folder / "results.json").read_text())


def fault(reference: Reference, result: dict, folder: Path) -> str | None:
    if "error" in result:
        return result["error"][:300]
    for (sample, expected), found in zip(reference.runs, result["runs"]):
        actual = {
            name: np.fromfile(folder / out["file"], out["type"]).reshape(out["dims"])
            for name, out in found["outputs"].items()
        }
        try:
            reference.compare(sample, expected, actual, Tally(2e-3))
        except Mismatch as mismatch:
            return str(mismatch)
    large = [name for name in result.get("onCpu", []) if LARGE.search(name)]
    return f"{', '.join(large)} fell back from WebGPU" if large else None


def timed(source: Path, output: Path, folder: Path, args: argparse.Namespace) -> None:
    signature = read_signature(load_model(source))
    scenarios = [Scenario(1, args.time), *([Scenario(1, 1, args.time)] if signature.with_role(Role.PAST) else [])]
    samples = [next(draw(signature, fit(scenario, signature))) for scenario in scenarios]
    results = run([case(model, samples, folder, REPEATS) for model in (source, output) * ROUNDS], folder, args)
    for index, sample in enumerate(samples):
        before, after = (
            statistics.median(ms for found in results[side::2] for ms in found["runs"][index]["milliseconds"])
            for side in (0, 1)
        )
        print(f"  {sample.label}: {before / after:.2f}x ({before:.1f} ms before, {after:.1f} ms after)")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", type=Path, help="the folder that holds node_modules")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--engine", choices=["node", "wasm", "webgpu", "jsep"], default="node")
    parser.add_argument("--time", type=int, metavar="TOKENS")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth sample only")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, references, cases = Path(name), [], []
        for index, source in enumerate(args.models):
            optimize(source, folder / f"{index}.onnx", target="web", verify=False)
            reference = Reference.record(source, read_signature(load_model(source)), Comparison(), target=CPU)
            reference.runs = [found for found in reference.runs if not found[0].fed_back][:: args.every]
            references.append(reference)
            cases.append(case(folder / f"{index}.onnx", [sample for sample, _ in reference.runs], folder))
        results, faults = run(cases, folder, args), 0
        for index, (source, reference, result) in enumerate(zip(args.models, references, results)):
            faults += bool(found := fault(reference, result, folder))
            print(f"{source}: {found or 'same'}; without a WebGPU kernel: {', '.join(result.get('onCpu', [])) or '-'}")
            if args.time and not found:
                timed(source, folder / f"{index}.onnx", folder, args)
    print(f"{faults} of {len(args.models)} wrong on {args.engine}")
    return faults


if __name__ == "__main__":
    sys.exit(bool(main()))
