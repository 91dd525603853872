"""The folder that --genai writes, under onnxruntime-genai itself."""

import json
import shutil

import data_files
import numpy as np
import onnx
import pytest
from attention_graphs import hiding
from command import call, refusal, reported
from decoder_graphs import CAUSAL, COUNTED, END, VOCABULARY, decoder, export, greedy, rope, whisper
from harness import BERT, EXPORTS

from optimize_model import FusionOptions, optimize
from optimize_model.passes.kv_cache import last_token

og = pytest.importorskip("onnxruntime_genai")
og.disable_telemetry_events()

PROMPTS = ([5, 9, 3, 7, 11, 4, 8, 30, 21, 6], [6], [12, 3, 3, 20])


@pytest.fixture
def source(tmp_path):
    return export(tmp_path / "export", decoder())


def written(source, *flags):
    outcome = call(source, output := source.parent / "fast", "--genai", "--no-verify", *flags)
    assert outcome.exit_code == 0, outcome.stderr
    return output


def config_of(folder):
    return json.loads((folder / "genai_config.json").read_text())


def codes_of(entry):
    return [note["code"] for note in entry["result"]["coded_notes"]]


def generated(folder, prompts, steps, end):
    config, width = og.Config(str(folder)), max(map(len, prompts))
    config.overlay(json.dumps({"model": {"eos_token_id": end}}))
    params = og.GeneratorParams(model := og.Model(config))
    params.set_search_options(batch_size=len(prompts), max_length=width + steps)
    generator = og.Generator(model, params)
    generator.append_tokens(np.array([[*prompt, *[END] * (width - len(prompt))] for prompt in prompts], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[width:].tolist() for row in range(len(prompts))]


MODELS = {
    "gpt2": lambda: onnx.load(EXPORTS / "gpt2-optimum-eager-op14.onnx"),
    "gemma2": lambda: onnx.load(EXPORTS / "gemma2-optimum-eager-op18.onnx"),
    "no mask": lambda: decoder(CAUSAL + hiding("earlier"), turn=COUNTED + rope(), mask=False),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_the_originals_64_greedy_tokens_alone_and_in_a_padded_batch(name, tmp_path):
    model = MODELS[name]()
    folder = written(export(tmp_path / "export", model))
    expected = [greedy(model, prompt, 64)[0] for prompt in PROMPTS]
    assert config_of(folder)["search"]["past_present_share_buffer"]
    unseen = min(set(range(VOCABULARY)).difference(*expected))
    assert generated(folder, PROMPTS[:1], 64, unseen) == expected[:1]
    assert generated(folder, PROMPTS, 64, unseen) == expected


@pytest.mark.parametrize(("flags", "newest"), [((), False), (("--enable", "batch-turns"), True)])
def test_a_folder_needs_the_newest_runtime_only_for_a_batchs_second_turn(source, tmp_path, flags, newest):
    (entry,) = reported(tmp_path, source, tmp_path / "fast", "--genai", "--no-verify", *flags)["models"]
    assert (entry["result"]["runtime"]["oldest"] == "1.32") == newest


def test_verification_generates_through_genai(source, tmp_path):
    (entry,) = reported(tmp_path, source, tmp_path / "fast", "--genai")["models"]
    assert "ran-under-genai" in codes_of(entry)
    assert (entry["written"], entry["result"]["verification"]["status"]) == (True, "passed")


def test_logits_of_the_padding_fail_verification_and_nothing_is_written(source, tmp_path, monkeypatch):
    def last_position(editor, value, kept):
        return editor.g.slice(value, 1, editor.length - 1, editor.length)

    monkeypatch.setattr(last_token, "_for_last_tokens", last_position)
    outcome = call(source, tmp_path / "fast", "--genai", "--strict")
    assert outcome.exit_code != 0
    assert "on a padded batch, token 1" in outcome.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


def test_without_genai_installed_the_report_says_that_it_did_not_run(source, tmp_path, monkeypatch):
    monkeypatch.setattr("optimize_model.measure.sameness.under_genai.is_installed", lambda: False)
    (entry,) = reported(tmp_path, source, tmp_path / "fast", "--genai")["models"]
    assert entry["written"]
    assert "not-run-under-genai" in codes_of(entry)


@pytest.mark.parametrize("flags", [[], ["--target", "cuda", "--float16"]], ids=["cpu", "cuda"])
def test_whisper_gets_an_encoder_that_computes_the_cross_attention_cache(flags, tmp_path):
    source = whisper(tmp_path / "export")
    encoder, step = reported(tmp_path, source, tmp_path / "fast", "--genai", *flags)["models"]
    assert (step["error"], config_of(tmp_path / "fast")["model"]["type"]) == (None, "whisper")
    assert "ran-under-genai" in codes_of(step)
    assert encoder["result"]["before"]["size"] == (source / "encoder_model.onnx").stat().st_size
    assert (tmp_path / "fast/audio_processor_config.json").exists()


def test_sizes_come_from_the_graph_and_ids_from_the_files(tmp_path):
    source = export(tmp_path / "export", decoder(), max_position_embeddings=50, num_attention_heads=9, pad_token_id=-1)
    generation = {"eos_token_id": [7, 8], "bos_token_id": 1, "do_sample": True, "temperature": 0.6, "top_k": None}
    (source / "generation_config.json").write_text(json.dumps(generation), encoding="utf-8-sig")
    for name in ("chat_template.jinja", "merges.txt", "model.safetensors"):
        (source / name).write_text(name)
    folder = written(source)
    model, search = config_of(folder).values()
    sizes = [model["decoder"][name] for name in ("num_attention_heads", "num_key_value_heads", "head_size")]
    assert (sizes, model["vocab_size"], model["context_length"]) == ([4, 2, 16], VOCABULARY, 50)
    assert [model[f"{kind}_token_id"] for kind in ("bos", "eos", "pad")] == [1, [7, 8], 7]
    assert (search["do_sample"], search["temperature"], search["top_k"]) == (True, 0.6, VOCABULARY)
    assert (folder / "chat_template.jinja").read_text() == "chat_template.jinja"
    assert not (folder / "model.safetensors").exists()
    assert config_of(written(source, "--context-length", 20))["model"]["context_length"] == 20


def test_a_folder_for_cuda_names_the_provider_and_has_float16_caches(source):
    folder = written(source, "--target", "cuda", "--float16", "--quantize", "int8")
    assert config_of(folder)["model"]["decoder"]["session_options"]["provider_options"] == [{"cuda": {}}]
    assert onnx.load(folder / "model.onnx").graph.input[-1].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_calibration_reaches_every_weight_and_int8_projections_are_packed(bits, tmp_path):
    source = data_files.export(tmp_path / "export", "llama-optimum-sdpa-op18", eos_token_id=END).parent
    flags = ["--genai", "--quantize", bits, "--data", data_files.text_file(tmp_path, 8), "--no-verify"]
    (entry,) = reported(tmp_path, source, tmp_path / "fast", *flags)["models"]
    nodes = onnx.load(tmp_path / "fast/model.onnx").graph.node
    if bits == "int8":  # int4 may give the three projections different forms, which stay apart
        assert [node.input[1] for node in nodes if node.op_type == "GroupQueryAttention"] == ["", ""]
    assert not [line for line in entry["result"]["notes"] if "did not reach" in line]


def test_your_own_prompts_are_cut_to_the_context(source, tmp_path):
    ids, caches = np.arange(39)[None], np.zeros((1, 2, 0, 16), np.float32)
    np.savez(own := tmp_path / "own.npz", input_ids=ids, attention_mask=ids**0, past_key=caches, past_value=caches)
    export(source, decoder(turn=COUNTED + rope()))
    options = FusionOptions(genai=True, context_length=30)
    assert "your own prompts" in optimize(source / "model.onnx", options=options, sample_inputs=own).verification.reason


def test_a_hub_repository_has_its_model_below_its_configuration(source):
    (source / "onnx").mkdir()
    (source / "model.onnx").rename(source / "onnx/model.onnx")
    assert config_of(written(source))["model"]["eos_token_id"] == END


def test_an_existing_folder_keeps_its_other_files(source):
    (written(source) / "notes.bin").write_text("mine")
    assert (written(source) / "notes.bin").read_text() == "mine"


def test_a_used_folder_keeps_no_stale_file_of_ours(source):
    (source / "chat_template.jinja").write_text("old")
    folder = written(source, "--external-data")
    (source / "chat_template.jinja").unlink()
    optimize(source, folder, options=FusionOptions(genai=True), verify=False)
    assert [path.name for path in sorted(folder.glob("[!.]*"))] == ["config.json", "genai_config.json", "model.onnx"]


def test_the_record_of_an_earlier_output_is_not_taken_for_the_folders_own(source, tmp_path):
    (source / "notes.bin").write_text("mine")
    optimize(source, earlier := tmp_path / "earlier", options=FusionOptions(disable=["all"]), verify=False)
    (tmp_path / "fast").mkdir()
    shutil.copy(source / "notes.bin", tmp_path / "fast")
    assert (written(earlier) / "notes.bin").exists()


def _write(name, text):
    return lambda source: (source / name).write_text(text)


REFUSALS = {
    "holds no decoder with a KV cache": lambda source: shutil.copyfile(BERT, source / "model.onnx"),
    "more than one decoder": lambda source: shutil.copyfile(source / "model.onnx", source / "other.onnx"),
    "GenAI runs only Whisper": lambda source: export(source, EXPORTS / "t5-optimum-eager-op18-decoder_with_past.onnx"),
    "(batch, mel bins, 3000)": lambda source: whisper(source, frames=40),
    "has no config.json": lambda source: (source / "config.json").unlink(),
    "has an eos_token_id": _write("config.json", "{}"),
    "one of the model's 40 tokens": _write("config.json", '{"eos_token_id": 40}'),
    "must be a number": _write("generation_config.json", '{"temperature": "warm"}'),
    "not valid JSON": _write("tokenizer.json", "{"),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_genai_cannot_run_gets_the_reason_and_nothing_is_written(reason, source, tmp_path):
    REFUSALS[reason](source)
    outcome = call(source, tmp_path / "fast", "--genai", "--quiet")
    assert outcome.exit_code != 0
    assert reason in refusal(outcome, outcome.exit_code)
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["export"], "would overwrite the export"),
        (["export/config.json"], "is a file"),
        (["fast", "--report", "export/config.json"], "--report would overwrite"),
        (["fast", "--target", "web"], "does not run in a browser"),
        (["fast", "--remove-padding"], "does not go with"),
        (["fast", "--context-length", "1"], "2 or more"),
    ],
)
def test_wrong_arguments_change_nothing(arguments, reason, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    assert reason in refusal(call("export", *arguments, "--genai"), 2)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before
