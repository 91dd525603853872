"""Measures what a quantized folder lost, with ONNX Runtime alone: none of the optimizer's loops or measures is used.

Each judge takes the original's folder, the quantized one and some samples. Its first figure is the report's loss.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import jiwer
import numpy as np
import onnxruntime as ort
import sacrebleu
import tokenizers

from optimize_model.inputs.data.audio import features_of
from optimize_model.inputs.data.examples import Example
from optimize_model.inputs.data.images import pixels_of
from optimize_model.models.export import Part
from optimize_model.models.settings import Settings

Figures = dict[str, float]
Feeds = dict[str, np.ndarray]
ROWS, LONGEST, LONGEST_REPLY = 16, 256, 96


def load(path: Path) -> Callable[[Feeds], Feeds]:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(path, options)
    inputs, outputs = session.get_inputs(), [spec.name for spec in session.get_outputs()]

    def run(feeds: Feeds) -> Feeds:
        caches = (spec for spec in inputs if spec.name not in feeds)
        empty = {spec.name: np.zeros((1, spec.shape[1], 0, spec.shape[3]), np.float32) for spec in caches}
        return dict(zip(outputs, session.run(None, {spec.name: (feeds | empty)[spec.name] for spec in inputs})))

    return run


def tokenizer_of(folder: Path) -> tokenizers.Tokenizer:
    cut = {"direction": "Right", "max_length": LONGEST, "strategy": "LongestFirst", "stride": 0}
    config = json.loads((folder / "tokenizer.json").read_bytes()) | {"padding": None, "truncation": cut}
    loaded = tokenizers.Tokenizer.from_str(json.dumps(config))
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def text_feeds(folder: Path, texts: list, rows: int = ROWS) -> Iterator[Feeds]:
    encodings = tokenizer_of(folder).encode_batch(texts)
    for start in range(0, len(texts), rows):
        batch = encodings[start : start + rows]
        width = max(len(row.ids) for row in batch)
        columns = {
            "input_ids": [row.ids for row in batch],
            "token_type_ids": [row.type_ids for row in batch],
            "attention_mask": [[1] * len(row.ids) for row in batch],
            "position_ids": [range(len(row.ids)) for row in batch],
        }
        yield {
            name: np.array([[*row, *[0] * (width - len(row))] for row in column]) for name, column in columns.items()
        }


def feeds_of(folder: Path, samples: list, rows: int = ROWS) -> Iterator[Feeds]:
    if not isinstance(samples[0], Path):
        yield from text_feeds(folder, samples, rows)
        return
    settings = Settings((folder,))
    spec = Part(next(folder.glob("encoder_model.onnx"), folder / "model.onnx")).signature.inputs[0]
    for file in samples:
        if file.suffix == ".npz":
            yield dict(np.load(file))
        elif file.suffix == ".wav":
            yield {spec.name: features_of(Example(str(file), "audio", file), settings).astype(np.float32)}
        else:
            yield {spec.name: pixels_of(Example(str(file), "image", file), settings, spec).astype(np.float32)}


def first_outputs(original: Path, other: Path, samples: list, rows: int = ROWS) -> Iterator[tuple]:
    """The feeds, and what both models make of them."""
    models = [load(folder / "model.onnx") for folder in (original, other)]
    for feeds in feeds_of(original, samples, rows):
        yield feeds, *(next(iter(run(feeds).values())) for run in models)


def cosines(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return (before * after).sum(-1) / np.linalg.norm(before, axis=-1) / np.linalg.norm(after, axis=-1)


def divergences(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    before, after = (side.astype(np.float64) - side.max(-1, keepdims=True) for side in (before, after))
    before, after = (side - np.log(np.exp(side).sum(-1, keepdims=True)) for side in (before, after))
    return (np.exp(before) * (before - after)).sum(-1)


def embeddings(original: Path, other: Path, texts: list) -> Figures:
    def pooled(rows: int, count: int) -> list[np.ndarray]:
        runs = first_outputs(original, other, texts[:count], rows)
        sums = [[(side * feeds["attention_mask"][..., None]).sum(1) for side in sides] for feeds, *sides in runs]
        return [np.concatenate(side) for side in zip(*sums)]

    (before, after), (_, alone) = pooled(ROWS, len(texts)), pooled(1, ROWS)
    return {"1 - cosine": 1 - cosines(before, after).mean(), "alone and in a batch": cosines(alone, after[:ROWS]).min()}


def labels(original: Path, other: Path, samples: list) -> Figures:
    changed = [(a.argmax(-1) != b.argmax(-1)).ravel() for _, a, b in first_outputs(original, other, samples)]
    return {"labels changed": np.concatenate(changed).mean()}


def ranking(original: Path, other: Path, pairs: list) -> Figures:
    _, *sides = zip(*first_outputs(original, other, pairs))
    before, after = (np.concatenate(side).ravel() for side in sides)
    first, second = np.triu_indices(len(before), 1)
    return {"pairs out of order": ((before[first] > before[second]) != (after[first] > after[second])).mean()}


def pictures(original: Path, other: Path, latents: list) -> Figures:
    errors = [np.square(a - b).mean() / np.ptp(a) ** 2 for _, a, b in first_outputs(original, other, latents)]
    return {"PSNR": -10 * np.log10(np.mean(errors))}


def next_tokens(original: Path, other: Path, texts: list) -> Figures:
    found = [divergences(before[0], after[0]) for _, before, after in first_outputs(original, other, texts, 1)]
    return {"KL": np.concatenate(found).mean()}


def replier(folder: Path) -> Callable:
    encoder, first, step = (load(folder / f"{name}_model.onnx") for name in ("encoder", "decoder", "decoder_with_past"))
    settings = json.loads((folder / "generation_config.json").read_bytes())
    prompt = [settings["decoder_start_token_id"]]
    if "lang_to_id" in settings:
        prompt += [settings["lang_to_id"]["<|en|>"], settings["task_to_id"]["transcribe"]]
        prompt += [settings["no_timestamps_token_id"]]

    def reply(source: Feeds, forced: list[int] | None = None) -> tuple[list[int], np.ndarray]:
        """Greedy tokens, or else those that are `forced`, and the logits before each."""
        feeds = {"encoder_hidden_states": encoder(source)["last_hidden_state"], "input_ids": np.array([prompt])}
        feeds["encoder_attention_mask"], tokens, logits = source.get("attention_mask"), [], []
        while len(tokens) < len(forced or range(LONGEST_REPLY)) and tokens[-1:] != [settings["eos_token_id"]]:
            outputs = (step if tokens else first)(feeds)
            logits.append(outputs["logits"][0, -1].copy())
            outputs["logits"][..., settings.get("suppress_tokens", [])] = -np.inf
            tokens.append(forced[len(tokens)] if forced else int(outputs["logits"][0, -1].argmax()))
            feeds |= {name.replace("present", "past_key_values"): cache for name, cache in outputs.items()}
            feeds["input_ids"] = np.array([tokens[-1:]])
        return tokens, np.array(logits)

    return reply


def replies(original: Path, other: Path, samples: list) -> Figures:
    before, after, tokenizer = replier(original), replier(other), tokenizer_of(original)
    divergence, texts = [], []
    for source in feeds_of(original, samples, 1):
        tokens, logits = before(source)
        own, own_logits = after(source)
        divergence.append(divergences(logits, own_logits if own == tokens else after(source, tokens)[1]))
        texts.append([tokenizer.decode(side, skip_special_tokens=True).strip() for side in (tokens, own)])
    references, written = map(list, zip(*texts))
    figures = {"KL": np.concatenate(divergence).mean(), "same replies": np.mean([a == b for a, b in texts])}
    if isinstance(samples[0], Path):
        plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
        return figures | {"WER": jiwer.wer(plain(references), plain(written))}
    return figures | {"chrF": sacrebleu.corpus_chrf(written, [references]).score, "blank": written.count("")}
