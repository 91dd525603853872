"""Whole jobs: where their inputs come from, what each graph is fed, and what shipped files lose in them."""

import json

import data_files
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from data_files import WORDS, archives, export, noisy, sentences, text_file, with_words
from decoder_graphs import decoder
from harness import EXPORTS, model_of, session_of

from optimize_model import FusionOptions, InputError, optimize
from optimize_model.deliver.genai import assembly
from optimize_model.measure.loss import Meter
from optimize_model.measure.sameness.result import Mismatch
from optimize_model.models.export import Duty, Export, exports_among

BERT, LLAMA, CLASSIFIER = "bert-optimum-eager-op14", "llama-optimum-sdpa-op18", "bert_classifier-optimum-sdpa-op18"
SPLITS = ("calibration", "validation", "held-out")


def metered(model, data=None, **options):
    found = Export.of(model)
    return Meter(found, data, **options), found.parts[0]


@pytest.fixture
def translator(tmp_path):
    return exports_among(sorted(data_files.translator(tmp_path).glob("*.onnx")))[0]


def test_every_text_lands_in_one_split_and_duplicates_do_not_leak(tmp_path):
    lines = sentences(40)
    meter, part = metered(export(tmp_path, BERT), [*lines, *lines, *(line.replace(" ", "  ") for line in lines)])
    found = [{tuple(case.feeds["input_ids"][0]) for case in meter.splits.unwritten(split)} for split in SPLITS]
    assert all(found) and sum(map(len, found)) == 40
    assert set.union(*found) == {tuple(map(WORDS.index, line.split())) for line in lines}
    assert {tuple(sample.feeds["input_ids"][0]) for sample in meter.samples(part)} == found[0]
    assert meter.typical(part, 3, 5)["input_ids"].shape == (3, 5)
    assert not all(sample.feeds["attention_mask"].all() for sample in meter.padded(part))


@pytest.mark.parametrize(("strategy", "is_fixed"), [({"Fixed": 24}, True), ("BatchLongest", False)])
def test_accuracy_is_measured_with_the_padding_that_the_tokenizer_adds(tmp_path, strategy, is_fixed):
    model = export(tmp_path, BERT)
    config = json.loads((tokenizer := tmp_path / "tokenizer.json").read_text())
    tokenizer.write_text(json.dumps(config | {"padding": {"strategy": strategy, "direction": "Right"}}))
    meter, part = metered(model, text_file(tmp_path))
    for batch in meter.splits.batches(meter.splits.unwritten("held-out")):
        mask = batch.feeds["attention_mask"]
        assert batch.feeds["input_ids"].shape[1] == mask.shape[1] == (24 if is_fixed else mask.sum(1).max())
    assert all(sample.feeds["attention_mask"].all() for sample in meter.samples(part))


def test_pairs_get_their_token_types(tmp_path):
    meter, part = metered(export(tmp_path, BERT), [("w3", "w4 w5")])
    (sample,) = meter.samples(part)
    assert (sample.feeds["input_ids"].tolist(), sample.feeds["token_type_ids"].tolist()) == ([[3, 4, 5]], [[0, 1, 1]])


def test_without_data_a_text_model_gets_real_inputs_and_any_other_says_why_not(tmp_path):
    models = [export(tmp_path / name, name, max_position_embeddings=24) for name in (BERT, LLAMA)]
    assert [metered(model)[0].origin for model in models] == ["built-in", "own-text"]
    (tmp_path / BERT / "tokenizer.json").unlink()
    for model, missing in ((models[0], "tokenizer.json"), (EXPORTS / "vit-dynamo-sdpa-op20.onnx", "images")):
        meter, _ = metered(model)
        assert meter.origin is None and missing in meter.obstacle and not meter.has("held-out")
    with pytest.raises(InputError, match=r"needs tokenizer\.json"):
        assert metered(models[0], ["w3 w4"])[0].obstacle


def test_own_text_goes_through_the_chat_template_and_keeps_a_margin(tmp_path):
    model = export(tmp_path, LLAMA, max_position_embeddings=24)
    with_words(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("How {{ messages[0].content }}")
    meter, part = metered(model)
    assert all(case.prompt[0] == 23 and not case.text for case in meter.splits.unwritten("held-out"))
    found = meter.loss({part: noisy(model, 0.01)})
    loss = found.accuracy.loss
    assert found.accuracy.origin == "own-text" and found.share(loss) == pytest.approx(1.4)
    assert found.miss(1.3 * loss) and not found.miss(1.5 * loss)


def test_a_decoders_loss_is_that_of_whole_runs_whatever_the_shipped_interface(tmp_path):
    model = export(tmp_path, LLAMA)
    meter, part = metered(model, text_file(tmp_path))
    changed = noisy(model, 0.02)
    sessions, divergences = [session_of(side) for side in (onnx.load(model), changed)], []
    empty = {name: cache for name, cache in meter.samples(part)[0].feeds.items() if "past" in name}
    for case in meter.splits.unwritten("held-out"):
        ids = np.array([case.text])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        logits = (session.run(["logits"], feeds | empty)[0][0, len(case.prompt) - 1 : -1] for session in sessions)
        p, q = (np.exp(side) / np.exp(side).sum(1, keepdims=True) for side in logits)
        divergences += list((p * np.log(p / q)).sum(1))
    for options in (FusionOptions(), FusionOptions(genai=True)):
        found = meter.loss({part: optimize(changed, options=options, verify=False).model}).accuracy
        assert (found.loss, found.count) == (pytest.approx(np.mean(divergences), rel=1e-2), len(divergences))
        assert found.intervals["loss"][0] < found.loss < found.intervals["loss"][1]
    assert meter.loss({}).share() < 1e-6


def test_a_decoders_typical_feeds_are_a_step_with_the_kv_cache_of_its_prompt(tmp_path):
    meter, part = metered(export(tmp_path, LLAMA), text_file(tmp_path))
    feeds = meter.typical(part, length=9)
    assert (
        feeds["input_ids"].shape == (1, 1) and feeds["position_ids"].item() == feeds["past_key_values.0.key"].shape[2]
    )
    assert feeds["past_key_values.0.key"].any() and meter.job({}, length=9)() > 0


def test_a_decoder_is_fed_the_states_of_its_own_encoder(translator, tmp_path):
    meter = Meter(translator, ["w5 w6 w7"])
    (source,), (sample,) = (meter.samples(translator.part(duty)) for duty in (Duty.ENCODER, Duty.MERGED))
    (states,) = session_of(onnx.load(tmp_path / "encoder_model.onnx")).run(None, source.feeds)
    np.testing.assert_allclose(sample.feeds["encoder_hidden_states"], states, atol=1e-4)
    assert sample.feeds["input_ids"][0, 0] == 2 and sample.feeds["input_ids"].size > 1
    (tmp_path / "encoder_model.onnx").unlink()
    with pytest.raises(InputError, match=r"needs encoder_model\.onnx"):
        assert metered(tmp_path / "decoder_model_merged.onnx", ["w5"])[0].obstacle


def test_a_broken_encoder_shows_in_the_replies(translator):
    meter, encoder = Meter(translator, sentences(32)), translator.part(Duty.ENCODER)
    same, broken = (meter.loss({encoder: noisy(encoder.source, size)}) for size in (0, 3))
    assert same.accuracy.others[0].figures == {"chrf": 100, "same_replies": 1} and not same.breakage()
    assert broken.accuracy.others[0].figures["same_replies"] < 0.5 and broken.breakage()
    assert not broken.breakage(max_loss=50)


def two_heads(second):
    text = "g (float[B,8] x) => (float[B,8] a_logits, float[B,8] b_logits) { a_logits = Relu(x) b_logits = %s(x) }"
    return model_of(text % second)


def test_the_bound_holds_for_every_output_and_needs_enough_units(tmp_path):
    x = np.random.default_rng(0).uniform(1, 2, (480, 8)).astype(np.float32)
    meter, part = metered(two_heads("Abs"), archives(tmp_path / "data", [{"x": x}]))
    same, changed = (meter.loss({part: two_heads(name)}) for name in ("Relu", "Neg"))
    assert changed.accuracy.loss == 0 and changed.share(0.01) == 100 and "b_logits" in changed.miss(0.01)
    assert not same.miss(0.001) and same.lacking_evidence(0.001) and not same.lacking_evidence(0.01)
    with pytest.raises(Mismatch, match=r"b_logits.*not finite"):
        meter.loss({part: two_heads("Acos")})


def test_labels_give_both_models_accuracy_and_a_metric_is_what_the_bound_holds(tmp_path):
    model = export(tmp_path, CLASSIFIER, id2label={"0": "no", "1": "Yes", "2": "maybe"})
    session, lines = session_of(onnx.load(model)), sentences(64)

    def label(line):
        ids = np.array([[WORDS.index(word) for word in line.split()]])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return int(session.run(None, feeds)[0].argmax())

    changed = noisy(model, 1)
    meter, part = metered(model, [{"text": line, "label": ["no", "yes", "maybe"][label(line)]} for line in lines])
    found = meter.loss({part: changed}).accuracy.figures
    assert found["original_accuracy"] == 1 > found["accuracy"] == pytest.approx(found["labels_kept"])
    meter, part = metered(
        model, [(line, label(line)) for line in lines], metric=lambda row, truth: 10 * (row["logits"].argmax() == truth)
    )
    own = meter.loss({part: changed})
    assert own.accuracy.figures == pytest.approx({"original_metric": 10, "metric": 10 * found["accuracy"]})
    assert own.share(20) == pytest.approx(own.accuracy.loss / 20)


def test_one_archive_is_split_by_rows_and_a_wrong_one_is_named(tmp_path):
    model = model_of("g (float[B,4] x) => (float[B,4] y) { y = Neg(x) }")
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    meter, _ = metered(model, archives(tmp_path / "good", [{"x": x}]))
    assert [len(meter.splits.unwritten(split)) for split in SPLITS] == [5, 1, 2]
    with pytest.raises(InputError, match=r"0\.npz: has no array for the input 'x'"):
        assert metered(model, archives(tmp_path / "bad", [{"z": x}]))[0].obstacle


def test_a_decoder_that_classifies_is_judged_by_its_labels(tmp_path):
    model = decoder(rest="pooled = ReduceMean<keepdims=0>(mixed, [1]); y = MatMul(pooled, W32x3)")
    onnx.save(model, path := export(tmp_path, LLAMA))
    assert metered(path, sentences(8))[0].loss({}).accuracy.figures == {"labels_kept": 1}


def test_a_first_step_with_decoder_input_ids_still_takes_its_encoders_states(tmp_path):
    """As transformers' exporter names them, although a whole encoder-decoder does so too."""
    folder = data_files.translator(tmp_path)
    merged = onnx.load(folder / "decoder_model_merged.onnx")
    assembly._take_branch(model := ir.from_proto(merged), with_past=False)
    next(value for value in model.graph.inputs if value.name == "input_ids").name = "decoder_input_ids"
    (folder / "decoder_model_merged.onnx").unlink()
    ir.save(model, folder / "decoder_model.onnx")
    (found,) = exports_among(sorted(folder.glob("*.onnx")))
    assert Meter(found, sentences(8)).loss({}).accuracy.others[0].figures["same_replies"] == 1
