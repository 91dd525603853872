"""Small exports with a tokenizer beside them, and text for them."""

import json
import shutil

import numpy as np
import onnx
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


def noisy(source, size, seed=0):
    model, rng = onnx.load(source), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 2 and tensor.data_type == onnx.TensorProto.FLOAT:
            array = onnx.numpy_helper.to_array(tensor)
            changed = array + size * array.std() * rng.standard_normal(array.shape, np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    return model


def with_words(folder):
    """The built-in sentences become different ids under a tokenizer that knows their commonest words."""
    config = json.loads((path := folder / "tokenizer.json").read_text())
    common = "[UNK] [SEP] the a of to in and is for I on with that it my was you . , ? The What How".split()  # noqa: SIM905
    config["model"]["vocab"] = {word: at for at, word in enumerate(common)}
    path.write_text(json.dumps(config))


def translator(folder):
    config = {"decoder_start_token_id": 2, "eos_token_id": 1, "max_position_embeddings": 8}
    export(folder, "bart-optimum-sdpa-op18-encoder", "encoder_model.onnx", **config)
    return export(folder, "bart-optimum-sdpa-op18-decoder_merged", "decoder_model_merged.onnx", **config).parent
