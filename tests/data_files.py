"""Small exports with a tokenizer beside them, and text for them."""

import json
import shutil

import numpy as np
from harness import EXPORTS

WORDS = ["[UNK]", "[SEP]", *(f"w{number}" for number in range(2, 40))]


def export(folder, name, as_name="model.onnx", **config):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(EXPORTS / f"{name}.onnx", folder / as_name)
    first, second = ({"Sequence": {"id": part, "type_id": kind}} for kind, part in enumerate("AB"))
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first],
            "pair": [first, second],
            "special_tokens": {},
        },
        "model": {"type": "WordLevel", "unk_token": "[UNK]", "vocab": {word: at for at, word in enumerate(WORDS)}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    return folder / as_name


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS[2:], rng.integers(6, 20))) for _ in range(count)]


def text_file(folder, count=32):
    (path := folder / "text.txt").write_text("\n".join(sentences(count)))
    return path


def archives(folder, samples):
    folder.mkdir()
    for number, feeds in enumerate(samples):
        np.savez(folder / f"{number}.npz", **feeds)
    return folder
