import json
import sys

import numpy as np
import onnx
import pytest
import soundfile
from data_files import WORDS, archives, export, sentences, text_file
from harness import model_of, session_of
from PIL import Image

from optimize_model import InputError
from optimize_model.inputs.data import read_dataset, texts
from optimize_model.inputs.data.audio import read_audio
from optimize_model.inputs.data.texts import read_texts
from optimize_model.models.signature import read_signature
from optimize_model.storage import load_model

BERT, LLAMA = "bert-optimum-eager-op14", "llama-optimum-sdpa-op18"


def dataset(data, model, **sizes):
    return read_dataset(data, model, read_signature(load_model(model)), **sizes)


def rows(samples):
    feeds = [sample.feeds for sample in samples]
    return {tuple(ids[mask == 1]) for fed in feeds for ids, mask in zip(fed["input_ids"], fed["attention_mask"])}


def parts(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [text.parts for text in read_texts([path], running=False)]


@pytest.mark.parametrize(("strategy", "is_fixed"), [({"Fixed": 24}, True), ("BatchLongest", False)])
def test_accuracy_is_measured_with_the_padding_that_the_tokenizer_adds(tmp_path, strategy, is_fixed):
    model = export(tmp_path, BERT)
    config = json.loads((tokenizer := tmp_path / "tokenizer.json").read_text())
    tokenizer.write_text(json.dumps(config | {"padding": {"strategy": strategy, "direction": "Right"}}))
    found = dataset(text_file(tmp_path), model)
    for sample in (*found.validation, *found.held_out):
        mask = sample.feeds["attention_mask"]
        assert sample.feeds["input_ids"].shape[1] == mask.shape[1] == (24 if is_fixed else mask.sum(1).max())
    assert all(sample.feeds["attention_mask"].all() for sample in found.calibration)


def test_every_text_lands_in_one_part_and_duplicates_do_not_leak(tmp_path):
    lines = sentences(40)
    (data := tmp_path / "text.txt").write_text(
        "\n".join([*lines, *lines, *(line.replace(" ", "  ") for line in lines)])
    )
    found = dataset(data, export(tmp_path, BERT))
    split = [rows(part) for part in (found.calibration, found.validation, found.held_out)]
    assert all(split) and sum(map(len, split)) == 40
    assert set.union(*split) == {tuple(map(WORDS.index, line.split())) for line in lines}
    assert rows(found.probes) | rows(found.verified) <= split[0]


def test_the_timed_sizes_change_nothing_that_is_calibrated_on(tmp_path):
    model, data = export(tmp_path, BERT), text_file(tmp_path)
    usual, sized = dataset(data, model), dataset(data, model, batch=3, length=5)
    assert sized.typical["input_ids"].shape == (3, 5) and rows(sized.calibration) == rows(usual.calibration)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one, two\ncafé\n"),
        ("a.TXT", "\ufeffone, two \r\n\r\ncafé"),
        ("a.txt", "one, two\rcafé\r"),
        ("a.jsonl", '"one, two"\n\n{"id": 1, "Text": "caf\\u00e9"}\n'),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "one, two"}]}\n{"body": "café", "n": 2}'),
        ("a.csv", '\ufeffid, text\r\n1,"one, two"\r\n,\r\n2,café\r\n'),
        ("a.csv", "text;label\none, two;1\ncafé;0"),
        ("a.tsv", "review\tstars\none, two\t5\ncafé\t1\n"),
    ],
)
def test_files_as_people_save_them_give_the_same_texts(tmp_path, name, content):
    assert parts(tmp_path, name, content) == [("one, two",), ("café",)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "document,query\nw4 w5,w3\n"),
        ("a.jsonl", '["w3", "w4 w5"]'),
        ("a.jsonl", '{"query": "w3", "passage": "w4 w5"}'),
    ],
)
def test_pairs_get_their_token_types(tmp_path, name, content):
    (data := tmp_path / name).write_text(content)
    (sample,) = dataset(data, export(tmp_path, BERT)).calibration
    assert (sample.feeds["input_ids"].tolist(), sample.feeds["token_type_ids"].tolist()) == ([[3, 4, 5]], [[0, 1, 1]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9", "a.txt, line 2: the text is not UTF-8"),
        ("a.txt", "fine".encode("utf-16-le"), "a.txt, line 1: a NUL"),
        ("a.jsonl", '"fine"\n{oops', "a.jsonl, line 2: not JSON"),
        ("a.jsonl", '{"text": 3}', "a.jsonl, line 1: no text"),
        ("a.csv", "text,label\nfine,1\none, two,0", "a.csv, line 3: 3 columns"),
        ("a.csv", 'text\n"open', "a.csv, line 2: .*quotes"),
        ("a.csv", "title,body\nsome,words", "a.csv, line 2: cannot tell which"),
    ],
)
def test_bad_text_is_named_by_file_and_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        parts(tmp_path, name, content)


def test_too_much_text_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "MAX_TEXT_BYTES", 3)
    with pytest.raises(InputError, match="at most"):
        parts(tmp_path, "a.txt", b"\xff" * 4)


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    model, data = export(tmp_path / "export/onnx", BERT), text_file(tmp_path)
    (tmp_path / "empty.txt").write_text("\n")
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    causes = {"none.txt": "no such file", "empty.txt": "no sample", "a.png": "this model takes text"}
    for name, message in causes.items():
        with pytest.raises(InputError, match=message):
            dataset(tmp_path / name, model)
    model.with_name("tokenizer.json").rename(tmp_path / "export/tokenizer.json")
    assert dataset(data, model).calibration
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r"optimize-model\[text\]"):
        dataset(data, model)
    (tmp_path / "export/tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"needs tokenizer\.json"):
        dataset(data, model)


def test_a_decoders_typical_step_has_the_kv_cache_of_its_prompt(tmp_path):
    model = export(tmp_path, LLAMA)
    found, session = dataset(text_file(tmp_path), model), session_of(onnx.load(model))
    whole, step = (session.run(["logits"], feeds)[0] for feeds in (found.calibration[0].feeds, found.typical))
    assert whole.shape[1] > step.shape[1] == 1
    np.testing.assert_allclose(step, whole[:, -1:], atol=1e-4)


def test_a_decoder_reads_the_states_of_its_own_encoder(tmp_path):
    model = export(tmp_path, "bart-optimum-sdpa-op18-decoder_merged", decoder_start_token_id=2)
    (data := tmp_path / "one.txt").write_text("w5 w6 w7")
    with pytest.raises(InputError, match=r"needs encoder_model\.onnx"):
        dataset(data, model)
    encoder = export(tmp_path, "bart-optimum-sdpa-op18-encoder", "encoder_model.onnx", decoder_start_token_id=2)
    (sample,) = dataset(data, model).calibration
    feeds = {"input_ids": np.array([[5, 6, 7]]), "attention_mask": np.ones((1, 3), np.int64)}
    (states,) = session_of(onnx.load(encoder)).run(None, feeds)
    np.testing.assert_allclose(sample.feeds["encoder_hidden_states"], states, atol=1e-4)
    assert sample.feeds["input_ids"][0, 0] == 2 and sample.feeds["input_ids"].size > 2


def test_images_are_resized_cropped_and_normalized(tmp_path):
    text = "g (float[B,3,H,W] pixel_values) => (float[B,4,H,W] y) { y = Conv(pixel_values, w) }"
    onnx.save(model_of(text, w=(4, 3, 1, 1)), model := tmp_path / "model.onnx")
    config = {
        "size": {"shortest_edge": 8},
        "do_center_crop": True,
        "crop_size": 6,
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    (data := tmp_path / "images").mkdir()
    image = Image.new("RGBA", (64, 16), "blue")
    image.paste("red", (20, 0, 44, 16))
    image.save(data / "wide.PNG")
    (data / "._wide.png").write_bytes(b"a resource fork")
    (sample,) = dataset(data, model).calibration
    np.testing.assert_allclose(sample.feeds["pixel_values"], np.reshape([2, -2, -2], (1, 3, 1, 1)) * np.ones((6, 6)))
    (data / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(InputError, match=r"cut\.jpg: cannot decode"):
        dataset(data, model)


def test_audio_is_mixed_down_resampled_and_turned_into_log_mel(tmp_path):
    tone = np.sin(2 * np.pi * 1000 * np.arange(4000) / 8000) / 2
    soundfile.write(file := tmp_path / "tone.wav", np.stack([tone, tone], axis=1), 8000)
    (wave,) = read_audio(file, {"sampling_rate": 16000, "do_normalize": True})
    assert len(wave) == 8000 and np.abs(np.fft.rfft(wave)).argmax() == 500 and wave.std() == pytest.approx(1, abs=1e-3)
    whisper = {"sampling_rate": 16000, "feature_size": 80, "n_fft": 400, "hop_length": 160, "chunk_length": 1}
    (mel,) = read_audio(file, whisper)
    assert mel.shape == (80, 100) and mel[:, 20].argmax() == 26 and np.ptp(mel) == pytest.approx(2)
    file.write_bytes(b"RIFF")
    with pytest.raises(InputError, match=r"tone\.wav: cannot decode"):
        read_audio(file, whisper)


def test_one_archive_is_split_by_rows_and_a_wrong_one_is_named(tmp_path):
    model = model_of("g (float[B,4] x) => (float[B,4] y) { y = Neg(x) }")
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    found = dataset(archives(tmp_path / "good", [{"x": x}]), model)
    assert [len(part) for part in (found.calibration, found.validation, found.held_out)] == [5, 1, 2]
    with pytest.raises(InputError, match=r"0\.npz: has no array for the input 'x'"):
        dataset(archives(tmp_path / "bad", [{"z": x}]), model)
