"""Race --genai against GenAI's model builder, llama.cpp and OpenVINO GenAI on SmolLM2: speed, KL divergence and size.

All run in one process on 2 threads, in interleaved rounds, and a figure is the median over the rounds. KL divergence
is from the float32 export's next-token distribution, in single steps along evaluation.txt: over the second half of each
512 tokens, and after 4,000. A folder that speculates is also timed with and without that, on chat and on rewriting.

The export comes from export_models.py, and the text from accuracy_data.py. Making the rivals needs the packages of
requirements-generation.txt. All contenders are kept in FOLDER/generation; delete one to have it made again.
"""

import no_telemetry  # noqa: F401

import argparse
import hashlib
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np
from export_models import DEFAULT_FOLDER
from generation_contenders import BUILDER, LLAMA_CPP, OPENVINO, OURS, Contender, contenders
from generation_speculation import speculates, speculation_table
from workloads import accepted, first_pass, on_cpu

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
PROMPT, DEPTHS, STEPS = 256, (512, 4000), 8
CHUNK, TOKENS = 512, 4256
COLORS = {OURS: "#1f6fb2", BUILDER: "#d9822b", LLAMA_CPP: "#6b7280", OPENVINO: "#7b4fb2"}
LABEL_PLACES = {
    OURS: ((-6, -3), "right"),
    BUILDER: ((0, 6), "center"),
    LLAMA_CPP: ((0, -12), "center"),
    OPENVINO: ((6, -3), "left"),
}
TITLES = [f"{PROMPT}-token prompt", *(f"Steps after {depth:,}" for depth in DEPTHS)]
Tokens = tuple[int, ...]


@dataclass
class Row:
    tool: str
    setting: str
    tokens_per_second: list[float]  # one for each of TITLES
    kl: float
    same_next_token: float
    kl_after_long_text: float
    megabytes: float


def read_tokens(genai_folder: Path, text: str) -> Tokens:
    import onnxruntime_genai as og

    tokens = og.Tokenizer(str(genai_folder)).encode(text[: 20 * TOKENS])
    if len(tokens) < TOKENS:
        sys.exit(f"error: evaluation.txt has fewer than {TOKENS} tokens")
    return tuple(tokens[:TOKENS].tolist())


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@cache
def exact_predictions(original: Path, texts: tuple[Tokens, ...]) -> list[np.ndarray]:
    """After each of a text's last tokens."""
    session = on_cpu(original)
    feeds = (first_pass(session, len(text)) | {"input_ids": np.array([text])} for text in texts)
    return [log_softmax(session.run(["logits"], accepted(session, feed))[0][0, -PROMPT:]) for feed in feeds]


def accuracy(contender: Contender, folder: Path, original: Path, texts: tuple[Tokens, ...]) -> tuple[float, float]:
    """The KL divergence and the share of equal next tokens, of single steps after a prompt. Kept in the folder."""
    kept = folder / f"accuracy-{hashlib.sha256(repr(texts).encode()).hexdigest()[:12]}.json"
    if not kept.exists():
        divergences, same = [], []
        for tokens, exact in zip(texts, exact_predictions(original, texts)):
            (text := contender.open(folder, len(tokens) + 1)).append(tokens[:-PROMPT])
            found = log_softmax(np.stack([text.append([token]) for token in tokens[-PROMPT:]]))
            divergences.append((np.exp(exact) * (exact - found)).sum(axis=1, dtype=np.float64))
            same.append(exact.argmax(axis=1) == found.argmax(axis=1))
        kept.write_text(json.dumps([np.mean(divergences), np.mean(same)]))
    kl, share = json.loads(kept.read_text())
    return kl, share


def race(folders: dict[Contender, Path], tokens: Tokens, depth: int, rounds: int) -> list[float]:
    """Each contender's speed on single steps after `depth` tokens; at depth 0, on a prompt."""
    pieces = [[token] for token in tokens[depth : depth + STEPS]] if depth else [tokens[:PROMPT]]
    texts = [contender.open(folder, depth + PROMPT + 1) for contender, folder in folders.items()]
    for text in texts:
        text.append(tokens[: depth + STEPS])
        text.speed(tokens[:depth], pieces)  # to warm up
    found, shuffle = np.empty((rounds, len(texts))), np.random.default_rng(0).permutation
    for row in found:
        for index in shuffle(len(texts)):
            row[index] = texts[index].speed(tokens[:depth], pieces)
    return np.median(found, axis=0).tolist()


def llama_cpp_doubt(rows: list[Row]) -> str | None:
    """A build without this CPU's kernels is slower in 4 bits than in 8, and beating it would prove nothing."""
    steps = {row.setting: row.tokens_per_second[1] for row in rows if row.tool == LLAMA_CPP}
    if steps and not {"Q4_0", "Q8_0"} <= steps.keys():
        return "run Q4_0 and Q8_0 too before you quote llama.cpp, to see that its build suits this CPU"
    if steps and steps["Q4_0"] <= steps["Q8_0"]:
        return "llama.cpp's 4 bits are no faster than its 8; compile it on this machine before you quote it"
    return None


def markdown_table(rows: list[Row]) -> str:
    head = ["Tokens a second", *TITLES, "KL", f"KL after {DEPTHS[-1]:,}", "Same next token", "MB"]
    lines = [head, ["---", *["---:"] * (len(head) - 1)]]
    for row in rows:
        name = f"`{row.setting}`" if row.setting.startswith("--") else f"{row.tool} {row.setting}"
        speeds = [f"{found:,.0f}" for found in row.tokens_per_second]
        losses = [f"{row.kl:.4f}", f"{row.kl_after_long_text:.4f}", f"{row.same_next_token:.1%}"]
        lines.append([name, *speeds, *losses, f"{row.megabytes:.0f}"])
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
            is_long = index == len(TITLES) - 1
            points = [(row.kl_after_long_text if is_long else row.kl, row.tokens_per_second[index]) for row in own]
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
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "generation"}):
        figure.savefig(path, metadata={"Date": None})


def parse_arguments(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, list[Contender]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    parser.add_argument("--data", type=Path, metavar="DIR", help="of evaluation.txt; default: FOLDER/data")
    parser.add_argument("--model", choices=MODELS, default="smollm2", help="default: %(default)s")
    parser.add_argument(
        "--texts", type=int, choices=range(1, 9), default=8, metavar="N", help="of 512 tokens for KL; 8 at most"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="contenders to run, by their name")
    parser.add_argument("--rounds", type=int, default=11, help="default: %(default)s; 0 only makes and measures KL")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also plot speed against KL divergence")
    args = parser.parse_args(arguments)
    args.data, args.original = args.data or args.folder / "data", args.folder / args.model / "model.onnx"
    for path in (args.original, args.data / "evaluation.txt"):
        if not path.is_file():
            parser.error(f"{path} is missing; run scripts/export_models.py and scripts/accuracy_data.py")
    for path in filter(None, (args.json, args.chart)):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a folder")
    if args.rounds < 0:
        parser.error("--rounds must be 0 or more")
    return args, contenders(MODELS[args.model], args.original.parent)


def main(arguments: Sequence[str] | None = None) -> int:
    args, everyone = parse_arguments(arguments)
    try:
        chosen = [contender for contender in everyone if re.search(args.only, contender.name, re.IGNORECASE)]
    except re.error as error:
        sys.exit(f"error: --only is not a regular expression: {error}")
    if not chosen:
        sys.exit(f"error: no contender matches {args.only!r}; they are: {'; '.join(c.name for c in everyone)}")
    home, passage = args.folder / "generation" / args.model, (args.data / "evaluation.txt").read_text(encoding="utf-8")
    tokens = read_tokens(next(c for c in (*chosen, *everyone) if c.tool in (OURS, BUILDER)).made(home), passage)
    short = tuple(tokens[start : start + CHUNK] for start in range(0, CHUNK * args.texts, CHUNK))
    folders, measured = {contender: contender.made(home) for contender in chosen}, {}
    for contender, folder in folders.items():
        kl, same = accuracy(contender, folder, args.original, short)
        measured[contender] = kl, same, accuracy(contender, folder, args.original, (tokens,))[0]
        print(f"{contender.name}: KL {kl:.4f}, and {measured[contender][2]:.4f} after a long text", file=sys.stderr)
    if not args.rounds:
        return 0
    rows, columns = [], [race(folders, tokens, depth, args.rounds) for depth in (0, *DEPTHS)]
    for contender, *speeds in zip(folders, *columns):
        size = sum(
            path.stat().st_size for path in folders[contender].iterdir() if re.match(r"(openvino_)?model\.", path.name)
        )
        rows.append(Row(contender.tool, contender.setting, speeds, *measured[contender], size / 1e6))
    print(markdown_table(rows))
    for contender, folder in folders.items():
        if speculates(folder):
            print(f"\n{speculation_table(contender.name, folder, passage, -(-args.rounds // 4))}")
    if doubt := llama_cpp_doubt(rows):
        print(f"warning: {doubt}", file=sys.stderr)
    if args.json:
        args.json.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n")
    if args.chart:
        draw_chart(rows, args.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())
