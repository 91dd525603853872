"""Run `--target web` outputs in onnxruntime-web, and compare them with the originals' results on the CPU.

    npm install --prefix web-packages onnxruntime-web playwright-core
    python scripts/check_web.py web-packages tests/exports/*.onnx --engine node
    python scripts/check_web.py web-packages benchmark-models/minilm/model.onnx --engine wasm --time 128
    python scripts/check_web.py web-packages --quantize int8 int4 --engine wasm webgpu jsep

Without models it takes a small encoder, two decoders and a convolutional model. A quantized output is compared with its
own results on the CPU.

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

from optimize_model import FusionOptions, optimize
from optimize_model.inputs.samples import draw
from optimize_model.inputs.scenarios import Scenario, fit
from optimize_model.measure.sameness import Comparison, Reference
from optimize_model.measure.sameness.by_sample import compare
from optimize_model.measure.sameness.difference import DifferenceTally
from optimize_model.measure.sameness.result import Mismatch
from optimize_model.models.roles import read_signature
from optimize_model.models.signature import Role
from optimize_model.runtime.feeds import Sample
from optimize_model.storage import load_model
from optimize_model.targets import CPU

EXPORTS = Path(__file__).parents[1] / "tests/exports"
USUAL = (
    "bert-optimum-eager-op14",
    "llama-optimum-sdpa-op18",
    "t5-optimum-eager-op18-decoder_with_past",
    "vae_decoder-dynamo-sdpa-op18",
)
# Quantized results are compared on average: providers round activations differently, or not at all in MatMulNBits.
EXACT, QUANTIZED = (2e-3, True, False), (5e-2, False, True)
LARGE = re.compile("Attention|MatMul(?!Integer)|Gemm|Conv|Norm|Gelu|Rotary|Softmax|Resize")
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


def run(cases: list[dict], folder: Path, packages: Path, engine: str) -> list[dict]:
    (folder / "cases.json").write_text(json.dumps(cases))
    command = ["node", Path(__file__).parent / "web/host.mjs", packages, folder, engine]
    subprocess.run(command, check=True, env=os.environ | {"CHROMIUM": shutil.which("chromium") or ""})
    return json.loads((folder / "results.json").read_text())


def fault(reference: Reference, result: dict, folder: Path, tally: DifferenceTally) -> str | None:
    if "error" in result:
        return result["error"][:300]
    try:
        for (sample, expected), found in zip(reference.runs, result["runs"], strict=True):
            actual = {
                name: np.fromfile(folder / out["file"], out["type"]).reshape(out["dims"])
                for name, out in found["outputs"].items()
            }
            compare(reference, sample, expected, actual, tally)
        tally.finish()
    except Mismatch as mismatch:
        return str(mismatch)
    large = [name for name in result.get("onCpu", []) if LARGE.search(name)]
    return f"{', '.join(large)} fell back from WebGPU" if large else None


def timed(source: Path, output: Path, folder: Path, args: argparse.Namespace, engine: str) -> None:
    signature = read_signature(load_model(source))
    scenarios = [Scenario(1, args.time), *([Scenario(1, 1, args.time)] if signature.with_role(Role.PAST) else [])]
    samples = [next(draw(signature, fit(scenario, signature))) for scenario in scenarios]
    results = run(
        [case(model, samples, folder, REPEATS) for model in (source, output) * ROUNDS], folder, args.packages, engine
    )
    for index, sample in enumerate(samples):
        before, after = (
            statistics.median(ms for found in results[side::2] for ms in found["runs"][index]["milliseconds"])
            for side in (0, 1)
        )
        print(f"  {sample.label}: {before / after:.2f}x ({before:.1f} ms before, {after:.1f} ms after)")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", type=Path, help="the folder that holds node_modules")
    parser.add_argument("models", nargs="*", type=Path, default=[EXPORTS / f"{name}.onnx" for name in USUAL])
    parser.add_argument("--engine", choices=["node", "wasm", "webgpu", "jsep"], nargs="+", default=["node"])
    parser.add_argument("--quantize", choices=["int8", "int4"], nargs="+", default=[None])
    parser.add_argument("--time", type=int, metavar="TOKENS")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth sample only")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, checks, cases, faults = Path(name), [], [], 0
        for index, (source, bits) in enumerate(itertools.product(args.models, args.quantize)):
            output = folder / f"{index}.onnx"
            optimize(source, output, target="web", options=FusionOptions(quantize=bits), verify=False)
            signature = read_signature(load_model(source))
            reference = Reference.record(output if bits else source, signature, Comparison(), target=CPU)
            reference.runs = [found for found in reference.runs if not found[0].fed_back][:: args.every]
            checks.append((source, bits, output, reference))
            cases.append(case(output, [sample for sample, _ in reference.runs], folder))
        for engine in args.engine:
            for (source, bits, output, reference), result in zip(checks, run(cases, folder, args.packages, engine)):
                faults += bool(
                    found := fault(reference, result, folder, DifferenceTally(*(QUANTIZED if bits else EXACT)))
                )
                on_cpu = ", ".join(result.get("onCpu", [])) or "-"
                print(
                    f"{source} in {bits or 'floats'} on {engine}: {found or 'same'}; without a WebGPU kernel: {on_cpu}"
                )
                if args.time and not found:
                    timed(source, output, folder, args, engine)
    print(f"{faults} of {len(checks) * len(args.engine)} wrong")
    return faults


if __name__ == "__main__":
    sys.exit(bool(main()))
