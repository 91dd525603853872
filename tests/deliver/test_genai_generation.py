"""How a folder generates under onnxruntime-genai: its settings, speculation, small buffers and hybrids."""

import json
import subprocess
import sys
from pathlib import Path

import data_files
import numpy as np
import onnx
import pytest
from command import call, refusal
from decoder_graphs import COUNTED, END, GIVEN, STRETCH, VOCABULARY, WINDOWED, decoder, export, greedy, hybrid, rope
from harness import EXPORTS, codes

from optimize_model import FusionOptions, optimize
from optimize_model.deliver.genai import config
from optimize_model.errors import OptionError, VerificationError
from optimize_model.passes.kv_cache import last_token

og = pytest.importorskip("onnxruntime_genai")
og.disable_telemetry_events()

PROMPT = [5, 9, 3, 7, 11, 4, 8, 30, 21, 6] * 2


def made(source, verify=False, draft=None, **options):
    folder = source.parent / "fast"
    result = optimize(source, folder, options=FusionOptions(genai=True, **options), verify=verify, draft=draft)
    return folder, codes(result)


def config_of(folder):
    return json.loads((folder / "genai_config.json").read_text())


def run(folder, prompts=(PROMPT,), steps=30, endless=True, ngram_size=None, **search):
    """The new tokens of the last row, and the generator."""
    settings, width = og.Config(str(folder)), len(prompts[0])
    if endless:
        settings.overlay(json.dumps({"model": {"eos_token_id": 0}}))
    params = og.GeneratorParams(model := og.Model(settings))
    params.set_search_options(batch_size=len(prompts), max_length=width + steps, **search)
    if ngram_size is not None:
        params.set_speculative_options(ngram_size=ngram_size)
    generator = og.Generator(model, params)
    generator.append_tokens(np.array(prompts, np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(len(prompts) - 1)[width:].tolist(), generator


def add_tokenizer(folder, end, **settings):
    """One letter for each token, but for the two special ones."""
    special = {0: "<s>", end: "<end>"}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    words = {special.get(token, chr(ord("A") + token)): token for token in range(VOCABULARY)}
    tokenizer = {
        "added_tokens": [{"id": token, "content": text, **flags} for token, text in special.items()],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": words, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    named = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "unk_token": "<s>", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))


def test_the_tokenizers_end_token_ends_a_turn(tmp_path):
    source = export(tmp_path / "export", model := decoder())
    text = greedy(model, PROMPT, 3)[0]
    add_tokenizer(source, text[2])
    folder, _ = made(source)
    assert config_of(folder)["model"]["pad_token_id"] == END
    assert run(folder, endless=False)[0] == text[: text.index(text[2])]


@pytest.mark.parametrize("settings", [{"add_bos_token": True}, {}])
def test_the_example_begins_a_text_with_a_first_token_only_if_the_tokenizer_does(settings, tmp_path):
    source = export(
        tmp_path / "export", model := decoder(), max_position_embeddings=12, eos_token_id=39, bos_token_id=0
    )
    add_tokenizer(source, 39, **settings)
    with_first, without = (greedy(model, [*first, 5], 4)[0] for first in ([0], []))
    assert with_first != without
    example = Path(__file__).parents[2] / "examples/generate.py"
    printed = subprocess.run([sys.executable, example, made(source)[0], "F"], capture_output=True, text=True).stdout
    assert printed.startswith("".join(chr(ord("A") + token) for token in (with_first if settings else without)))


def test_settings_that_genai_rejects_are_not_written_and_those_that_it_lacks_are_named(tmp_path):
    source = export(tmp_path / "export", decoder(), do_sample=True, num_beams=2, top_p=0.9, min_p=0.1, typical_p=1.0)
    folder, notes = made(source)
    assert {"setting-rejected", "settings-not-applied"} <= set(notes)
    assert [config_of(folder)["search"][key] for key in ("do_sample", "num_beams", "top_k")] == [True, 1, VOCABULARY]
    assert len(run(folder, min_length=50)[0]) == 30
    folder, notes = made(export(source, decoder(), num_beams=2, typical_p=1.0))
    assert (config_of(folder)["search"]["num_beams"], "settings-not-applied" in notes) == (2, False)


def test_verification_generates_with_the_folders_own_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "search_options", lambda *_: ({"do_sample": True, "num_beams": 2, "top_k": 5}, []))
    with pytest.raises(OptionError, match="beam search"):
        made(export(tmp_path / "export", decoder()), verify=True)


@pytest.mark.parametrize(("stretch", "context"), [({}, 40), ({"stretch": STRETCH}, 100)], ids=["short", "both"])
def test_longrope_without_its_long_factors_gets_the_short_context(stretch, context, tmp_path):
    scaling = {"short_factor": [1], "long_factor": [2], "original_max_position_embeddings": 40}
    model = decoder(turn=rope(**stretch), **GIVEN)
    folder, notes = made(export(tmp_path / "export", model, max_position_embeddings=100, rope_scaling=scaling))
    assert (config_of(folder)["model"]["context_length"], "short-rope-only" in notes) == (context, context == 40)


def test_guesses_from_the_text_keep_the_greedy_tokens_in_fewer_runs(tmp_path):
    model = onnx.load(EXPORTS / "llama-optimum-sdpa-op18.onnx")
    folder, notes = made(export(tmp_path / "export", model), speculate=True)
    expected, (tokens, generator) = greedy(model, PROMPT, 40)[0], run(folder, steps=40)
    assert (tokens, "speculates-by-ngrams" in notes) == (expected, True)
    assert generator.get_speculative_stats()["draft_tokens_accepted"] > 0
    long, after_long = PROMPT * 7, greedy(model, PROMPT * 7, 5)[0]
    assert run(folder, [long], steps=5)[0] == after_long
    assert run(folder, [long[::-1], long], steps=5, ngram_size=0, chunk_size=0)[0] == after_long


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_calibration_lets_no_guess_share_a_range_with_another(quantize, tmp_path):
    source = data_files.export(tmp_path / "export", "llama-optimum-sdpa-op18", eos_token_id=END).parent
    options = FusionOptions(genai=True, quantize=quantize, kv_cache="int8", speculate=True)
    optimize(source, folder := tmp_path / "fast", options=options, data=data_files.text_file(tmp_path, 8), verify=False)

    def logits(pieces):
        params = og.GeneratorParams(model := og.Model(str(folder)))
        params.set_speculative_options(ngram_size=0)
        generator = og.Generator(model, params)
        for piece in (PROMPT, *pieces):
            generator.append_tokens(np.array(piece, np.int32))
        return generator.get_logits()[0, -1]

    np.testing.assert_allclose(logits([PROMPT[:5]]), logits([token] for token in PROMPT[:5]), rtol=0, atol=1e-5)


def test_wrong_logits_for_a_run_of_guesses_fail_verification(tmp_path, monkeypatch):
    monkeypatch.setattr(last_token, "LONGEST_RUN", 16)
    with pytest.raises(VerificationError, match="a run of guesses"):
        made(export(tmp_path / "export", decoder()), verify=True, speculate=True)


def test_a_draft_guesses_and_the_model_checks_several_tokens_in_a_run(tmp_path):
    source = export(tmp_path / "export", model := decoder(turn=COUNTED + rope()), num_beams=2)
    folder, notes = made(source, verify=True, draft=export(tmp_path / "small", model))
    tokens, generator = run(folder)
    assert (tokens, {"ran-under-genai", "setting-rejected"} <= set(notes)) == (greedy(model, PROMPT, 30)[0], True)
    assert generator.get_speculative_stats()["target_forward_passes"] <= 8


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--draft", "other"], "needs --genai"),
        (["--kv-cache", "int8"], "needs --genai"),
        (["--genai", "--kv-cache", "int8", "--target", "cuda"], "on the CPU"),
        (["--genai", "--draft", "other"], "the draft has 101 tokens"),
        (["--genai", "--draft", "hybrid"], "cannot take back"),
    ],
)
def test_flags_that_do_not_fit_write_nothing(flags, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in {
        "export": decoder(),
        "other": EXPORTS / "llama-optimum-sdpa-op18.onnx",
        "hybrid": hybrid(),
    }.items():
        export(tmp_path / name, model)
    outcome = call("export", "new", *flags)
    assert outcome.exit_code != 0
    assert (reason in outcome.stderr, (tmp_path / "new").exists()) == (True, False)


def test_an_int8_cache_whose_loss_is_not_measured_is_not_verified():
    result = optimize(decoder(), options=FusionOptions(genai=True, kv_cache="int8"))
    assert result.verification.status == "unverified" and "accuracy-not-measured" in codes(result)


def test_an_int8_cache_serves_a_prompt_a_batch_and_beams(tmp_path):
    source = export(tmp_path / "export", model := decoder(turn=COUNTED + rope()))
    folder, notes = made(source, verify=True, kv_cache="int8")
    assert {"kv-cache-int8", "ran-under-genai"} <= set(notes)
    assert run(folder, [PROMPT[::-1], PROMPT], steps=4)[0] == greedy(model, PROMPT, 4)[0]
    beams = run(folder, steps=4, num_beams=2)[0]
    assert beams == run(made(source)[0], steps=4, num_beams=2)[0]


def test_genai_allocates_only_the_window_and_takes_a_shorter_text_too(tmp_path):
    folder, _ = made(export(tmp_path / "export", model := decoder(WINDOWED)), enable=["window-buffers"])
    tokens, generator = run(folder, steps=100)
    assert (tokens, generator.get_output("present.0.key").shape[2] < 100) == (greedy(model, PROMPT, 100)[0], True)
    assert run(folder, [[5]], steps=1)[0] == greedy(model, [5], 1)[0]


@pytest.mark.parametrize("recurrent", [False, True], ids=["convolution", "recurrence"])
def test_a_hybrid_carries_its_states_and_refuses_a_padded_batch(recurrent, tmp_path):
    folder, notes = made(export(tmp_path / "export", hybrid(recurrent)), verify=True, speculate=True)
    assert {"ran-under-genai", "no-padded-batch", "not-speculating"} <= set(notes)
    assert config_of(folder)["model"]["decoder"]["inputs"]["past_conv_names"] == "past.%d.conv"
    with pytest.raises(RuntimeError, match="takes no padded batch"):
        run(folder, [[5, 6, 7], [5, END, END]])


def test_a_counter_that_the_results_depend_on_is_refused(tmp_path):
    source = export(tmp_path / "export", hybrid(counted=True))
    assert "nothing to feed its input" in refusal(call(source, tmp_path / "fast", "--genai"), 2)


def test_a_vision_language_export_is_refused_with_its_type(tmp_path):
    source = export(tmp_path / "export", decoder(), model_type="smolvlm")
    onnx.save(onnx.load(EXPORTS / "vit-dynamo-sdpa-op20.onnx"), source / "image_encoder.onnx")
    assert "'smolvlm'" in refusal(call(source, tmp_path / "fast", "--genai"), 2)
    assert call(source / "model.onnx", tmp_path / "fast", "--genai", "--no-verify").exit_code == 0


def test_the_loss_of_an_int8_cache_is_measured_at_the_end_of_a_long_text_too(tmp_path):
    source = data_files.export(tmp_path / "export", "llama-optimum-sdpa-op18", eos_token_id=END).parent
    options, text = FusionOptions(genai=True, kv_cache="int8", context_length=600), data_files.text_file(tmp_path, 300)
    accuracy = optimize(source, tmp_path / "fast", options=options, data=text, verify=False).accuracy
    (late,) = accuracy.others
    assert (late.output, late.count) == ("logits after 344 tokens", 256)
    assert 0 < late.loss < 0.01


def test_a_cache_whose_fixed_axes_are_named_by_digits_can_be_copied(tmp_path):
    model = decoder()
    for dim in (value.type.tensor_type.shape.dim[axis] for value in model.graph.input[2:] for axis in (1, 3)):
        dim.dim_param = str(dim.dim_value)
    options = FusionOptions(genai=True)
    result = optimize(export(tmp_path / "export", model), tmp_path / "fast", target="onnx", options=options)
    assert {"kv-cache-copied", "ran-under-genai"} <= set(codes(result))


def test_options_that_a_model_declines_are_not_listed_as_changes(tmp_path):
    options = FusionOptions(genai=True, kv_cache="int8", speculate=True, disable=["attention"])
    source = data_files.export(tmp_path / "export", "llama-optimum-sdpa-op18", eos_token_id=END).parent
    copied = optimize(source, tmp_path / "fast", options=options, data=data_files.text_file(tmp_path), verify=False)
    assert {*copied.changes} == {"--genai", "--speculate"}
    options = FusionOptions(genai=True, speculate=True)
    recurrent = optimize(export(tmp_path / "hybrid", hybrid()), tmp_path / "other", options=options, verify=False)
    assert {*recurrent.changes} == {"--genai"}


def test_a_licence_is_copied_whatever_the_case_of_its_name(tmp_path):
    (source := export(tmp_path / "export", decoder())).joinpath("License").write_text("terms")
    assert (made(source)[0] / "License").read_text() == "terms"
