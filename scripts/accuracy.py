"""Measure what --quantize int8 costs on English text: MiniLM's sentence embeddings, and decoders' next tokens.

The models come from export_models.py, and the script needs tokenizers 1.0 or later. The default text was written by
a language model for this purpose. Exits 1 if MiniLM is further from float32 than its publisher's int8 file, or
if SmolLM2 keeps fewer than 95% of its next tokens.
"""

import argparse
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
from export_models import DEFAULT_FOLDER
from tokenizers import Tokenizer
from workloads import DISTILGPT2, MINILM, SMOLLM2, Feeds, accepted, first_pass, on_cpu

from optimize_model import FusionOptions, optimize

BATCH = 16


def tokenize(model: Path, texts: list[str]) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(model.with_name("tokenizer.json")))
    tokenizer.padding = None
    compiled = tokenizer.compile()
    return [list(compiled.encode(text).ids) for text in texts]


def quantized(model: Path, **flags: bool) -> ort.InferenceSession:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "int8.onnx"
        optimize(model, output, options=FusionOptions(quantize="int8", **flags), verify=False)
        return on_cpu(output)


def padded(sentences: list[list[int]]) -> Feeds:
    length = max(map(len, sentences))
    ids = np.array([sentence + [0] * (length - len(sentence)) for sentence in sentences])
    mask = (np.arange(length) < np.array([[len(sentence)] for sentence in sentences])).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def embeddings(session: ort.InferenceSession, sentences: list[list[int]]) -> np.ndarray:
    """The mean over each sentence's tokens, at length 1."""
    batches = [padded(sentences[start : start + BATCH]) for start in range(0, len(sentences), BATCH)]
    sums = np.concatenate([(session.run(None, b)[0] * b["attention_mask"][..., None]).sum(1) for b in batches])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def check_encoder(model: Path, paragraphs: list[str]) -> bool:
    sentences = tokenize(model, [part for paragraph in paragraphs for part in re.split(r"(?<=[.?!]) ", paragraph)])
    exact = embeddings(on_cpu(model), sentences)
    sessions = {
        "published int8 file": on_cpu(model.with_name("model_quantized.onnx")),
        "--quantize int8": quantized(model),
        "--quantize int8 --remove-padding": quantized(model, remove_padding=True),
    }
    cosines = {name: (embeddings(session, sentences) * exact).sum(1) for name, session in sessions.items()}
    print(f"{model.parent.name}: cosine to the float32 embedding, {len(sentences)} sentences")
    for name, values in cosines.items():
        print(f"  {name}: mean {values.mean():.4f}, least {values.min():.4f}")
    published, *ours = (values.mean() for values in cosines.values())
    return bool(min(ours) >= published)


def next_tokens(session: ort.InferenceSession, paragraphs: list[list[int]]) -> np.ndarray:
    """The likeliest token after each prefix of each paragraph."""
    prompts = [first_pass(session, len(ids)) | {"input_ids": np.array([ids])} for ids in paragraphs]
    return np.concatenate([session.run(["logits"], accepted(session, feeds))[0][0].argmax(-1) for feeds in prompts])


def check_decoder(model: Path, paragraphs: list[str], mark: float) -> bool:
    ids = tokenize(model, paragraphs)
    same = next_tokens(on_cpu(model), ids) == next_tokens(quantized(model), ids)
    print(f"{model.parent.name}: the float32 model's next token at {same.mean():.1%} of {same.size} positions")
    return bool(same.mean() >= mark)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    text = Path(__file__).with_name("accuracy_text.txt")
    parser.add_argument("--text", type=Path, default=text, metavar="FILE", help="one paragraph a line")
    args = parser.parse_args()
    checks = [
        (check_encoder, MINILM),
        (partial(check_decoder, mark=0.95), SMOLLM2),
        (partial(check_decoder, mark=0), DISTILGPT2),
    ]
    for path in (args.text, *(args.folder / model.file for _, model in checks)):
        if not path.is_file():
            sys.exit(f"error: {path} is missing; the models come from scripts/export_models.py")
    if not (paragraphs := [line for line in args.text.read_text(encoding="utf-8").splitlines() if line.strip()]):
        sys.exit(f"error: {args.text} holds no text")
    passed = [check(args.folder / model.file, paragraphs) for check, model in checks]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
