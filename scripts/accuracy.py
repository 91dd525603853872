"""Quantize each model, and set the loss that the report gives beside one that is measured apart, on other data.

The models come from export_models.py, and the data from accuracy_data.py. The quantized folders and their reports are
kept in FOLDER/quantized; delete that to make them again. Exits 1 if two figures are more than a factor of two apart.
"""

import no_telemetry  # noqa: F401

import argparse
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import accuracy_judges as judges
from export_models import DEFAULT_FOLDER

from optimize_model import FusionOptions, optimize


def paragraphs(data: Path, part: str) -> list[str]:
    return (data / f"{part}.txt").read_text(encoding="utf-8").splitlines()


def sentences(data: Path, part: str) -> list[str]:
    """One from each paragraph, then a second from each, and so on."""
    split = (re.split(r"(?<=[a-z]\.) (?=[A-Z])", paragraph) for paragraph in paragraphs(data, part))
    numbered = [(at, text.strip()) for texts in split for at, text in enumerate(texts) if 40 < len(text) < 160]
    return [text for _, text in sorted(numbered, key=lambda pair: pair[0])]


def translations(data: Path, part: str) -> list[str]:
    return [f"translate English to German: {text}" for text in sentences(data, part)]


def queries(data: Path, part: str) -> list[tuple[str, str]]:
    """The first words of a paragraph, with the rest of it or, every other time, with that of the one before."""
    words = [paragraph.split() for paragraph in paragraphs(data, part)]
    return [(" ".join(own[:8]), " ".join(words[at - at % 2][8:70])) for at, own in enumerate(words)]


def files(kind: str) -> Callable[[Path, str], list]:
    return lambda data, part: sorted((data / kind / part).iterdir())


@dataclass(frozen=True)
class Row:
    model: str
    samples: Callable[[Path, str], list]
    judge: Callable[[Path, Path, list], judges.Figures]
    count: int
    """Of the samples that the judge sees."""
    quantize: str = "int8"


ROWS = [
    Row("minilm", paragraphs, judges.embeddings, 96),
    Row("bert-base", sentences, judges.embeddings, 96),
    Row("reranker", queries, judges.ranking, 200),
    Row("sst2", sentences, judges.labels, 600),
    Row("smollm2", paragraphs, judges.next_tokens, 16),
    Row("smollm2", paragraphs, judges.next_tokens, 16, "int4"),
    Row("flan-t5-small", translations, judges.replies, 50),
    Row("whisper-tiny", files("speech"), judges.replies, 40),
    Row("resnet50", files("images"), judges.labels, 200),
    Row("wav2vec2", files("speech"), judges.labels, 40),
    Row("sd-vae", files("latents"), judges.pictures, 16),
]


def quantized(row: Row, original: Path, output: Path, data: Path | None) -> dict:
    """The last model's result, as the report has it."""
    if not (report := output.with_name(f"{output.name}.json")).exists():
        output.mkdir(parents=True, exist_ok=True)
        samples = data and row.samples(data, "calibration")
        if samples and isinstance(samples[0], Path):
            samples = samples[0].parent
        is_single = (original / "model.onnx").exists()
        source, destination = (folder / "model.onnx" if is_single else folder for folder in (original, output))
        optimize(source, destination, options=FusionOptions(quantize=row.quantize), data=samples, report=report)
    return json.loads(report.read_bytes())["models"][-1]["result"]


def agrees(accuracy: dict, loss: float) -> bool:
    """Where the loss counts rare events, a factor means nothing, and the report's interval decides."""
    low, high = accuracy["intervals"].get("loss", (accuracy["loss"],) * 2)
    return accuracy["loss"] / 2 <= loss <= accuracy["loss"] * 2 or (
        "share" in accuracy["measure"] and low <= loss <= high
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows, such as 'smollm2 int8 --data'")
    args = parser.parse_args()
    data, disagreements = args.folder / "data", 0
    print("| Model | The report's loss | Measured apart | Seconds |\n|---|---|---|---:|")
    for row, given in ((row, given) for row in ROWS for given in (None, data)):
        if not re.search(args.only, name := f"{row.model} {row.quantize} {'--data' if given else 'without data'}"):
            continue
        original, output = args.folder / row.model, args.folder / "quantized" / re.sub(r"\W+", "-", name)
        result = quantized(row, original, output, given)
        figures = row.judge(original, output, row.samples(data, "evaluation")[: row.count])
        reported = "not measured"
        if accuracy := result["accuracy"]:
            is_close = agrees(accuracy, next(iter(figures.values())))
            ends = " to ".join(f"{end:.3g}" for end in accuracy["intervals"].get("loss", ()))
            reported = f"{accuracy['loss']:.3g} ({ends}){'' if is_close else ', FAR OFF'}"
            disagreements += not is_close
        apart = ", ".join(f"{figure} {value:.4g}" for figure, value in figures.items())
        print(f"| {name} | {reported} | {apart} | {result['seconds']:.0f} |", flush=True)
    return int(disagreements > 0)


if __name__ == "__main__":
    sys.exit(main())
