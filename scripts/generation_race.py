"""Race --genai against onnxruntime-genai's model builder and llama.cpp on SmolLM2: speed, KL divergence and size.

All run in one process on 2 threads, in interleaved rounds, and a figure is the median over the rounds. KL divergence
is from the float32 export's next-token distribution, over the second half of each 512 tokens of evaluation.txt.

The export comes from export_models.py, and the text from accuracy_data.py. Making the rivals needs the packages of
requirements-generation.txt. All contenders are kept in FOLDER/generation; delete one to have it made again.
"""

import no_telemetry  # noqa: F401

import argparse
import hashlib
import json
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np
from export_models import DEFAULT_FOLDER
from generation_contenders import BUILDER, LLAMA_CPP, OURS, Contender, Text, contenders
from workloads import SMOLLM2, accepted, first_pass, on_cpu

PROMPT, DEPTHS, STEPS = 256, (512, 4000), 8
CHUNK, CHUNKS = 512, 8
PAUSE_SECONDS = 0.05  # a runtime's threads spin for a while after its last run
COLORS = {OURS: "#1f6fb2", BUILDER: "#d9822b", LLAMA_CPP: "#6b7280"}
LABEL_PLACES = {OURS: ((-6, -3), "right"), BUILDER: ((0, 6), "center"), LLAMA_CPP: ((0, -12), "center")}
TITLES = [f"{PROMPT}-token prompt", *(f"Steps after {depth:,}" for depth in DEPTHS)]


@dataclass
class Row:
    tool: str
    setting: str
    tokens_per_second: list[float]  # one for each of TITLES
    kl: float
    same_next_token: float
    megabytes: float


def read_tokens(export: Path, text: Path) -> tuple[int, ...]:
    import onnxruntime_genai as og

    tokens = og.Tokenizer(og.Model(str(export))).encode(text.read_text(encoding="utf-8")[: 20 * CHUNK * CHUNKS])
    if len(tokens) < CHUNK * CHUNKS:
        sys.exit(f"error: {text} has fewer than {CHUNK * CHUNKS} tokens")
    return tuple(tokens[: CHUNK * CHUNKS].tolist())


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@cache
def exact_predictions(original: Path, tokens: tuple[int, ...]) -> list[np.ndarray]:
    session = on_cpu(original)
    feeds = (first_pass(session, CHUNK) | {"input_ids": ids[None]} for ids in np.reshape(tokens, (CHUNKS, CHUNK)))
    return [log_softmax(session.run(["logits"], accepted(session, feed))[0][0, CHUNK // 2 :]) for feed in feeds]


def accuracy(contender: Contender, folder: Path, original: Path, tokens: tuple[int, ...]) -> tuple[float, float]:
    """The KL divergence and the share of equal next tokens, of single steps after a prompt. Kept in the folder."""
    kept = folder / f"accuracy-{hashlib.sha256(repr(tokens).encode()).hexdigest()[:12]}.json"
    if not kept.exists():
        divergences, same = [], []
        for chunk, exact in zip(np.reshape(tokens, (CHUNKS, CHUNK)).tolist(), exact_predictions(original, tokens)):
            (text := contender.open(folder, CHUNK + 1, threads=1)).append(chunk[: CHUNK // 2])
            found = log_softmax(np.stack([text.append([token]) for token in chunk[CHUNK // 2 :]]))
            divergences.append((np.exp(exact) * (exact - found)).sum(axis=1, dtype=np.float64))
            same.append(exact.argmax(axis=1) == found.argmax(axis=1))
        kept.write_text(json.dumps([np.mean(divergences), np.mean(same)]))
    kl, share = json.loads(kept.read_text())
    return kl, share


def speed(text: Text, length: int, pieces: Sequence[Sequence[int]]) -> float:
    """Tokens a second, when the pieces follow the first `length` tokens."""
    text.rewind(length)
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    for piece in pieces:
        text.append(piece)
    return sum(map(len, pieces)) / (time.perf_counter() - start)


def race(folders: dict[Contender, Path], tokens: Sequence[int], depth: int, rounds: int) -> list[float]:
    """Each contender's speed on single steps after `depth` tokens; at depth 0, on a prompt."""
    pieces = [[token] for token in tokens[depth : depth + STEPS]] if depth else [tokens[:PROMPT]]
    texts = [contender.open(folder, depth + PROMPT + 1) for contender, folder in folders.items()]
    for text in texts:
        text.append(tokens[: depth + STEPS])
        speed(text, depth, pieces)  # to warm up
    found, shuffle = np.empty((rounds, len(texts))), np.random.default_rng(0).permutation
    for row in found:
        for index in shuffle(len(texts)):
            row[index] = speed(texts[index], depth, pieces)
    return np.median(found, axis=0).tolist()


def markdown_table(rows: list[Row]) -> str:
    lines = [["Tokens a second", *TITLES, "KL", "Same next token", "MB"], ["---", *["---:"] * (len(TITLES) + 3)]]
    for row in rows:
        name = f"`{row.setting}`" if row.setting.startswith("--") else f"{row.tool} {row.setting}"
        speeds = [f"{found:,.0f}" for found in row.tokens_per_second]
        lines.append([name, *speeds, f"{row.kl:.4f}", f"{row.same_next_token:.1%}", f"{row.megabytes:.0f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw_chart(rows: list[Row], path: Path) -> None:
    """Speed against KL divergence. The axis is logarithmic, so float32 is a line."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5), layout="constrained")
    lossy = [row for row in rows if row.setting != "float32"]
    for index, (axes, title) in enumerate(zip(figure.subplots(1, len(TITLES)), TITLES)):
        for tool, color in COLORS.items():
            own = [row for row in lossy if row.tool == tool]
            points = [(row.kl, row.tokens_per_second[index]) for row in own]
            axes.scatter([x for x, _ in points], [y for _, y in points], color=color, label=None if index else tool)
            for row, point in zip(own, points):
                label = row.setting.removeprefix("--quantize ").replace("k_quant_", "")
                offset, side = LABEL_PLACES[tool]
                axes.annotate(label, point, offset, textcoords="offset points", ha=side, color=color, fontsize=8)
        for row in (row for row in rows if row not in lossy):
            label = None if index else f"{row.tool} float32"
            axes.axhline(row.tokens_per_second[index], color=COLORS[row.tool], linestyle=":", label=label)
        axes.set(title=title, xscale="log", xlabel="KL divergence (lower is closer to float32)")
        axes.margins(0.14)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("tokens a second", fontsize=10)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "generation"}):
        figure.savefig(path, metadata={"Date": None})


def parse_arguments(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, list[Contender]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    parser.add_argument("--data", type=Path, metavar="DIR", help="of calibration.txt and evaluation.txt; FOLDER/data")
    parser.add_argument("--only", default="", metavar="REGEX", help="contenders to run, by their name")
    parser.add_argument("--rounds", type=int, default=11, help="default: %(default)s; 0 only makes and measures KL")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also plot speed against KL divergence")
    args = parser.parse_args(arguments)
    args.data, original = args.data or args.folder / "data", args.folder / SMOLLM2.file
    for path in (original, args.data / "calibration.txt", args.data / "evaluation.txt"):
        if not path.is_file():
            parser.error(f"{path} is missing; run scripts/export_models.py and scripts/accuracy_data.py")
    for path in filter(None, (args.json, args.chart)):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a folder")
    if args.rounds < 0:
        parser.error("--rounds must be 0 or more")
    return args, contenders(original.parent, args.data / "calibration.txt")


def main(arguments: Sequence[str] | None = None) -> int:
    args, everyone = parse_arguments(arguments)
    try:
        chosen = [contender for contender in everyone if re.search(args.only, contender.name, re.IGNORECASE)]
    except re.error as error:
        sys.exit(f"error: --only is not a regular expression: {error}")
    if not chosen:
        sys.exit(f"error: no contender matches {args.only!r}; they are: {'; '.join(c.name for c in everyone)}")
    home = args.folder / "generation"
    tokens = read_tokens(everyone[0].made(home), args.data / "evaluation.txt")
    folders, measured = {contender: contender.made(home) for contender in chosen}, {}
    for contender, folder in folders.items():
        measured[contender] = accuracy(contender, folder, args.folder / SMOLLM2.file, tokens)
        print(f"{contender.name}: KL {measured[contender][0]:.4f}", file=sys.stderr)
    if not args.rounds:
        return 0
    rows, columns = [], [race(folders, tokens, depth, args.rounds) for depth in (0, *DEPTHS)]
    for contender, *speeds in zip(folders, *columns):
        size = sum(path.stat().st_size for path in folders[contender].glob("model.*"))
        rows.append(Row(contender.tool, contender.setting, speeds, *measured[contender], size / 1e6))
    print(markdown_table(rows))
    if args.json:
        args.json.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n")
    if args.chart:
        draw_chart(rows, args.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())
