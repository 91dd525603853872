"""Images and prompts, through an image encoder, a connector and a decoder that reads embeddings."""

import json

import numpy as np
import onnx
import pytest
from data_files import export, noisy, with_words
from decoder_graphs import VOCABULARY, decoder, empty_caches, named
from harness import session_of
from small_graphs import graph

from optimize_model import optimize
from optimize_model.measure.loss import Meter
from optimize_model.models.export import Duty, exports_among
from optimize_model.runtime.loaded_export import LoadedExport

IMAGE = 39
TABLE = np.random.default_rng(1).standard_normal((VOCABULARY, 32), np.float32)


def reading_embeddings():
    model = decoder(embed="x = Identity(inputs_embeds);", inputs="float[B,S,32] inputs_embeds, ")
    del model.graph.input[0]
    return model


@pytest.fixture(params=["transformers", "transformers.js"])
def folder(request, tmp_path):
    export(tmp_path, "bert-optimum-eager-op14", image_token_id=IMAGE, max_position_embeddings=20).unlink()
    with_words(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 8}))
    patches = (
        "c = Conv<strides=[4,4]>(pixel_values, W16x3x4x4); f = Reshape(c, [0, 16, 4]); y = Transpose<perm=[0,2,1]>(f)"
    )
    graphs = {"image_encoder": graph("float[B,3,8,8] pixel_values", patches)}
    graphs["connector"] = graph("float[B,4,16] states", "y = MatMul(states, W16x32)")
    if request.param == "transformers":
        step = decoder(embed="x = Gather(W40x32, input_ids);")
        step.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(TABLE, step.graph.initializer[0].name))
        graphs |= {"language_model": reading_embeddings(), "decode": step}
    else:
        lookup = named(graph("int64[B,S] input_ids", "y = Gather(table, input_ids)", table=TABLE), {"y": "embeds"})
        graphs |= {"embed_tokens": lookup, "decoder_model_merged": reading_embeddings()}
    for name, model in graphs.items():
        onnx.save(model, tmp_path / f"{name}.onnx")
    return exports_among(sorted(tmp_path.glob("*.onnx")))[0]


def test_each_rows_features_take_the_places_of_its_image_tokens(folder):
    pixels = np.random.default_rng(0).standard_normal((2, 3, 8, 8), np.float32)
    tokens = np.array([[5, *[IMAGE] * 4, 7, 8], [6, *[IMAGE] * 4, 9, 3]])
    loaded = LoadedExport(folder)
    _, logits = next(loaded.decoding(loaded.routes[0], loaded.encode({"pixel_values": pixels}), 7).follow(tokens, 6))

    eye, connector = (session_of(onnx.load(folder.part(duty).source)) for duty in (Duty.IMAGE_ENCODER, Duty.CONNECTOR))
    vectors, reader = TABLE[tokens[:, :6]], session_of(reading_embeddings())
    vectors[:, 1:5] = connector.run(None, {"states": eye.run(None, {"pixel_values": pixels})[0]})[0]
    feeds = {"inputs_embeds": vectors, "attention_mask": np.ones((2, 6), np.int64)} | empty_caches(reader, 2)
    np.testing.assert_allclose(logits, reader.run(["logits"], feeds)[0][:, -1:], rtol=1e-3, atol=1e-2)


def test_every_graph_gets_samples_and_a_changed_connector_shows_in_the_loss(folder):
    meter = Meter(folder, list(np.random.default_rng(0).integers(0, 255, (8, 8, 8, 3), np.uint8)))
    assert set(meter.parts) == set(folder.parts)
    for part in folder.parts:
        assert session_of(onnx.load(part.source)).run(None, meter.samples(part)[0].feeds)
    connector = folder.part(Duty.CONNECTOR)
    same, changed = (meter.loss({connector: noisy(connector.source, size)}).accuracy.loss for size in (0, 1))
    assert same < 1e-6 < 0.1 < changed
    assert not meter.loss({connector: connector.source}).accuracy.others, "other words for an image are no loss"


def test_a_prompt_has_the_marks_that_the_processor_puts_around_an_image(folder, tmp_path):
    tokenizer = json.loads((path := tmp_path / "tokenizer.json").read_text())
    vocabulary, marks = tokenizer["model"]["vocab"], {"<fake_token_around_image>": 37, "<global-img>": 38}
    tokenizer["model"]["vocab"] = {word: at for word, at in vocabulary.items() if at not in marks.values()} | marks
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    tokenizer["added_tokens"] += [{"id": at, "content": mark, **flags} for mark, at in marks.items()]
    path.write_text(json.dumps(tokenizer))
    meter = Meter(folder, list(np.random.default_rng(0).integers(0, 255, (8, 8, 8, 3), np.uint8)))
    assert meter.splits.ordinary[0].prompt[:7] == (37, 38, *[IMAGE] * 4, 37)


def test_an_embedding_table_is_expected_to_hold_no_attention():
    lookup = graph("int64[B,S] input_ids", "y = Gather(table, input_ids)", table=TABLE)
    assert optimize(lookup, require_fused=True).model_type == "other"


def test_the_original_encodes_each_image_once_for_all_graphs(folder, monkeypatch):
    meter = Meter(folder, list(np.random.default_rng(0).integers(0, 255, (8, 8, 8, 3), np.uint8)))
    first = meter.samples(folder.part(Duty.CONNECTOR))
    monkeypatch.setattr(LoadedExport, "_run", None)
    assert all(len(meter.samples(part)) == len(first) for part in folder.parts)
