"""Print the table of docs/quantization.md: accuracy, speed and size of our quantized models and of ONNX Runtime's.

The models come from export_models.py, and the data from accuracy_data.py. Calibration and measurement use separate
data. Quantized models and their accuracy are kept in FOLDER/quantized; delete that to make them again.
"""

import no_telemetry  # noqa: F401

import argparse
import json
import logging
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import workloads
from export_models import DEFAULT_FOLDER
from onnxruntime import quantization
from workloads import Feeds

from optimize_model import FusionOptions, optimize
from optimize_model.inputs.data import read_dataset
from optimize_model.measure.accuracy import measure
from optimize_model.measure.tasks import task_of
from optimize_model.measure.timing import Stopwatch, Workload
from optimize_model.models.signature import read_signature
from optimize_model.runtime.session import Session
from optimize_model.storage import load_model, stored_size
from optimize_model.targets import CPU

INT8, INT4 = FusionOptions(quantize="int8"), FusionOptions(quantize="int4")
TEXT = "{}.txt"
SECONDS = 4
GENERATION = {"prefill": partial(workloads.prompt, 256), "step": partial(workloads.token_after, 512)}


def dynamic(model: Path, output: Path, _: Path) -> None:
    quantization.quantize_dynamic(model, output, ["MatMul", "Gemm", "Gather"], per_channel=True)


def four_bits(model: Path, output: Path, _: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.getLogger(MatMulNBitsQuantizer.__module__).setLevel(logging.WARNING)  # it logs every node
    quantizer = MatMulNBitsQuantizer(onnx.load(model), block_size=32, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(output))


def static(model: Path, output: Path, data: Path) -> None:
    samples = iter(read_dataset(data, model, read_signature(load_model(model))).calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Feeds | None:
            return next((sample.feeds for sample in samples), None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(model, output, Reader(), per_channel=True, activation_type=unsigned)


@dataclass(frozen=True)
class Row:
    model: str
    options: FusionOptions
    data: str
    """With a place for `calibration` or `evaluation`."""
    timed: dict[str, Callable[[Path], Feeds]]
    theirs: Callable[[Path, Path, Path], None]
    max_loss: float | None = None

    @property
    def name(self) -> str:
        return f"{self.model} {self.options.quantize}" + (f" --max-loss {self.max_loss}" if self.max_loss else "")


def noise(name: str, *shape: int) -> dict[str, Callable[[Path], Feeds]]:
    return {"x".join(map(str, shape)): partial(workloads.array, name, shape)}


ROWS = [
    Row("minilm", replace(INT8, remove_padding=True), TEXT, {"padded 16x128": workloads.PADDED}, dynamic),
    Row("smollm2", replace(INT8, last_token_logits=True), TEXT, GENERATION, dynamic),
    Row("smollm2", replace(INT4, last_token_logits=True), TEXT, GENERATION, four_bits),
    Row("smollm2", replace(INT4, last_token_logits=True), TEXT, GENERATION, four_bits, max_loss=0.047),
    Row("distilgpt2", replace(INT8, last_token_logits=True), TEXT, GENERATION, dynamic),
    Row("distilgpt2", replace(INT8, last_token_logits=True), TEXT, GENERATION, dynamic, max_loss=0.0045),
    Row("resnet50", INT8, "images/{}", noise("pixel_values", 1, 3, 224, 224), static),
    Row("wav2vec2", INT8, "speech/{}", noise("input_values", 1, 160_000), dynamic),
    Row("sd-vae", INT8, "latents/{}", noise("latent_sample", 1, 4, 32, 32), static),
]


def ours(row: Row, model: Path, output: Path, data: Path | None) -> None:
    """With --last-token-logits, a twin that has all logits is written too, and it is the one that is measured."""
    limit = row.max_loss if data else None
    optimize(model, output, options=replace(row.options, last_token_logits=False), data=data, max_loss=limit)
    if row.options.last_token_logits:
        optimize(output, output.with_stem("timed"), options=FusionOptions(last_token_logits=True), verify=False)


def accuracy(original: Path, candidate: Path, data: Path) -> dict[str, float]:
    signature, session = read_signature(load_model(original)), Session(original)
    dataset = read_dataset(data, original, signature)
    samples = dataset.held_out + ([] if data.is_file() else dataset.calibration + dataset.validation)
    task = task_of(signature, session.run(samples[0].feeds))
    assert task is not None
    found = measure(task, session, Session(candidate), samples, lambda detail: None).accuracy
    return found.figures | {found.unit: found.count}


def speedup(original: Path, candidate: Path, make_feeds: Callable[[Path], Feeds]) -> float:
    signature, feeds = read_signature(load_model(original)), make_feeds(original)
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(inputs := Path(scratch) / "inputs.npz", **{spec.name: feeds[spec.name] for spec in signature.inputs})
        stopwatch = Stopwatch(signature, CPU, inputs, Workload())
        rounds = stopwatch.rounds(stopwatch.load(original), stopwatch.load(candidate), SECONDS)
        return statistics.median(before / after for before, after in rounds)


def line(row: Row, contender: str, folder: Path, timed: bool) -> str:
    original = folder / row.model / "model.onnx"
    calibration, evaluation = (folder / "data" / row.data.format(part) for part in ("calibration", "evaluation"))
    name = row.name if contender == "--data" else replace(row, max_loss=None).name
    output = folder / "quantized" / re.sub(r"[^\w.]+", "-", f"{name} {contender}") / "model.onnx"
    if not (record := output.with_name("accuracy.json")).exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        started = time.perf_counter()
        if contender == "ONNX Runtime":
            row.theirs(original, output, calibration)
        else:
            ours(row, original, output, calibration if contender == "--data" else None)
        seconds = round(time.perf_counter() - started)
        record.write_text(json.dumps(accuracy(original, output, evaluation) | {"seconds": seconds}))
    figures = ", ".join(f"{name} {value:.4g}" for name, value in json.loads(record.read_text()).items())
    fast = output.with_stem("timed") if output.with_stem("timed").exists() else output
    speeds = (f"{label} {speedup(original, fast, feeds):.2f}x" for label, feeds in row.timed.items() if timed)
    return f"| {row.name} | {contender} | {figures} | {', '.join(speeds)} | {stored_size(output) / 1e6:.1f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows, such as 'smollm2 int8: --data'")
    parser.add_argument("--no-timing", action="store_true")
    args = parser.parse_args()
    print("| Model | Quantized by | Accuracy | Speed | Size |\n|---|---|---|---|---:|")
    for row in ROWS:
        for contender in ("--data", "no data", "ONNX Runtime")[: 1 if row.max_loss else None]:
            if re.search(args.only, f"{row.name}: {contender}"):
                print(line(row, contender, args.folder, not args.no_timing), flush=True)


if __name__ == "__main__":
    main()
