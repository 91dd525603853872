"""hf://, checkpoints and --loader, with a hub and an exporter that are stand-ins."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import data_files
import numpy as np
import onnx
import pytest
from command import call, refusal, start
from decoder_graphs import decoder
from harness import EXPORTS, model_of, session_of
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects

from optimize_model import InputError, OptionError, optimize
from optimize_model.deliver import manifest
from optimize_model.deliver.checkpoints import exporting
from optimize_model.deliver.checkpoints.merging import merge
from optimize_model.deliver.load_lines import load_lines
from optimize_model.deliver.loaders import LOADERS

COMMIT = "c0ffee" * 6 + "abcd"
POOLED = {
    "modules.json": [{"path": "", "type": "models.Transformer"}, {"path": "1_Pooling", "type": "models.Pooling"}],
    "1_Pooling/config.json": {},
    "config.json": {},
}
EXPORTER = """
import json, pathlib, shutil, sys
asked = json.loads(input())
print(json.dumps({"step": "model"}))
shutil.copy(sys.argv[1], pathlib.Path(asked["folder"], "model.onnx"))
print(json.dumps({"difference": 1e-6, "exporter": f"{asked['layouts']} {asked['embeds']}"}))
"""


def encoder(kind="float", output="last_hidden_state"):
    return model_of(f"g ({kind}[B,16] x) => ({kind}[B,16] {output}) {{ {output} = Neg(x) }}")


def folder_of(folder, contents):
    for name, content in contents.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.SerializeToString() if name.endswith(".onnx") else json.dumps(content).encode())
    return folder


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder).as_posix() for path in found} - {manifest.NAME}


def report_of(source, output, **arguments):
    optimize(source, output, report=(report := output.with_name("report.json")), verify=False, **arguments)
    return json.loads(report.read_text())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `hub`, and keeps each file of its cache in a folder of its own."""
    revisions = []

    def snapshot_download(name, revision, **patterns):
        if name != "owner/name":
            raise LocalEntryNotFoundError("no")
        revisions.append(revision)
        (snapshot := tmp_path / "cache/models--owner--name/snapshots" / COMMIT).mkdir(parents=True, exist_ok=True)
        for file in filter_repo_objects(files(tmp_path / "hub"), **patterns):
            if not (link := snapshot / file).exists():
                for place in (link.parent, blobs := tmp_path / "cache/blobs" / file):
                    place.mkdir(parents=True, exist_ok=True)
                link.symlink_to(shutil.copy(tmp_path / "hub" / file, blobs / "blob"))
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return revisions


@pytest.fixture
def exporter(tmp_path, monkeypatch):
    onnx.save(encoder(), exported := tmp_path / "exported.onnx")
    monkeypatch.setattr(exporting, "_COMMAND", [sys.executable, "-c", EXPORTER, exported])
    monkeypatch.setattr(exporting, "_NEEDS", ())


def downloaded(tmp_path):
    return {name.removesuffix("/blob") for name in files(tmp_path / "cache/blobs")}


def test_a_published_export_is_used_and_nothing_else_that_is_large_is_downloaded(tmp_path, hub):
    spare = {"model.safetensors": 0, "onnx/model_fp16.onnx": encoder(), "openvino/a.json": 0, "modeling.py": 0}
    (folder_of(tmp_path / "hub", POOLED | spare) / "onnx").mkdir(exist_ok=True)
    model = model_of(
        "g (float[B,32] x) => (float[B,32] last_hidden_state) { last_hidden_state = MatMul(x, w) }", w=(32, 32)
    )
    onnx.save(model, tmp_path / "hub/onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    report = report_of("hf://owner/name@refs/pr/1", tmp_path / "out")
    assert downloaded(tmp_path) == {*POOLED, "onnx/model.onnx", "onnx/model.onnx_data"}
    assert files(tmp_path / "out") == {*POOLED, "model.onnx"}
    assert hub[0] == "refs/pr/1" and set(hub[1:]) == {COMMIT}
    assert report["origin"] == {
        "name": "hf://owner/name",
        "revision": COMMIT,
        "exporter": None,
        "difference": None,
        "left_out": [],
    }
    assert report["models"][0]["input"] == "hf://owner/name/model.onnx" and "SentenceTransformer(" in report["load"][1]


@pytest.mark.parametrize(
    "published", [{}, {"onnx/model.onnx": encoder("float16")}, {"model.onnx": encoder(output="token_embeddings")}]
)
def test_without_a_usable_export_the_safest_weights_are_exported(tmp_path, hub, exporter, published):
    folder_of(tmp_path / "hub", POOLED | published | {"model.safetensors": 0, "pytorch_model.bin": 0})
    report = report_of("hf://owner/name", tmp_path / "out")
    assert downloaded(tmp_path) == {*POOLED, *published, "model.safetensors"}
    assert files(tmp_path / "out") == {*POOLED, "model.onnx"} and report["origin"]["exporter"] == "['flat'] True"


def test_for_genai_a_published_graph_without_a_kv_cache_is_exported_again(tmp_path, hub, exporter):
    onnx.save(decoder(), tmp_path / "exported.onnx")
    folder_of(tmp_path / "hub", {"config.json": {"eos_token_id": 1}, "model.onnx": encoder(), "model.safetensors": 0})
    assert report_of("hf://owner/name", tmp_path / "out", loader="genai")["origin"]["exporter"]
    assert "genai_config.json" in files(tmp_path / "out")


def test_a_repositorys_tokenizer_spares_the_advice_to_give_data(tmp_path, hub):
    data_files.export(tmp_path / "hub", "bert-optimum-eager-op14")
    assert "next: --fastest is likely" in call("hf://owner/name", "--dry-run", "--no-verify").stdout


@pytest.mark.parametrize(
    ("version", "arguments", "layouts", "graph"),
    [
        ("4.40.0", {}, ["flat", "native"], "model.onnx"),
        ("5.2.0", {}, ["native"], "model.onnx"),
        ("5.2.0", {"loader": "optimum"}, ["flat"], "model.onnx"),
        ("4.40.0", {"target": "web"}, ["flat"], "onnx/model.onnx"),
    ],
)
def test_a_checkpoint_gets_the_layout_of_its_loader(tmp_path, exporter, version, arguments, layouts, graph):
    contents = {"config.json": {"transformers_version": version}, "model.safetensors": 0, "modeling.py": 0}
    source = folder_of(tmp_path / "checkpoint", contents)
    for output in (source / "first", tmp_path / "second"):  # An output inside it does not make it an export.
        assert report_of(source, output, **arguments)["origin"]["exporter"] == f"{layouts} False"
        assert files(output) - {"report.json"} == {"config.json", graph}


def test_the_exporters_tokenizer_replaces_an_outdated_one(tmp_path, exporter, monkeypatch):
    source = folder_of(tmp_path / "in", {"config.json": {}, "model.safetensors": {}, "tokenizer.json": {"old": 1}})
    script = EXPORTER + 'pathlib.Path(asked["folder"], "tokenizer.json").write_text("{}")'
    monkeypatch.setattr(exporting, "_COMMAND", [script if part == EXPORTER else part for part in exporting._COMMAND])
    report_of(source, tmp_path / "out")
    assert [json.loads((tmp_path / side / "tokenizer.json").read_text()) for side in ("in", "out")] == [{"old": 1}, {}]


def test_a_vision_language_checkpoint_keeps_its_images_or_says_so(tmp_path, exporter, monkeypatch):
    source = folder_of(tmp_path / "in", {"config.json": {"vision_config": {}}, "model.safetensors": {}})
    assert report_of(source, tmp_path / "whole")["origin"]["exporter"].startswith("['native']")
    script = EXPORTER.replace('"difference"', '"left_out": ["image"], "difference"')
    monkeypatch.setattr(exporting, "_COMMAND", [script if part == EXPORTER else part for part in exporting._COMMAND])
    (note,) = report_of(source, tmp_path / "text", loader="optimum")["coded_notes"]
    assert note["code"] == "modality-left-out"


def test_what_stands_in_the_way_is_named_before_a_large_download(tmp_path, hub, monkeypatch):
    folder_of(tmp_path / "hub", {"config.json": {}, "model.safetensors": 0})
    monkeypatch.setattr(exporting, "_NEEDS", ("no_such_module",))
    with pytest.raises(InputError, match=r"optimize-model\[export\]"):
        optimize("hf://owner/name", tmp_path / "out")
    with pytest.raises(InputError, match="hf://owner/other: the hub cannot be reached"):
        optimize("hf://owner/other", tmp_path / "out")
    with pytest.raises(OptionError, match="a folder of its own"):
        optimize("hf://owner/name", tmp_path / "out.onnx")
    assert downloaded(tmp_path) == {"config.json"} and not (tmp_path / "out").exists()


def test_offline_the_real_client_serves_its_cache(tmp_path):
    cached = tmp_path / "models--owner--name"
    folder_of(cached / "snapshots" / COMMIT, {"config.json": {}, "onnx/model.onnx": encoder()})
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    printed, errors = start("hf://owner/name", tmp_path / "out", "--no-verify", env=offline).communicate()
    assert COMMIT in printed and files(tmp_path / "out") == {"config.json", "model.onnx"}, errors


def test_only_the_exporters_process_imports_torch():
    package = Path(exporting.__file__).parents[2]
    heavy = re.compile(r"^ *(from|import) (torch|transformers|onnxscript|\S*\.pytorch)\b", re.MULTILINE)
    importers = {path.parent.name for path in package.rglob("*.py") if heavy.search(path.read_text())}
    assert importers == {"pytorch"}


def test_a_missing_path_is_never_looked_up(tmp_path, hub):
    assert "hf://owner/name" in refusal(call("owner/name", tmp_path / "out"), 1)
    assert "hf://" not in refusal(call("exports/model.onnx", tmp_path / "out.onnx"), 1)
    assert not hub


@pytest.mark.parametrize(
    ("script", "cause"), [("""print('{"error": "it differs"}')""", "it differs"), ("exit(9)", "status 9")]
)
def test_a_failed_export_writes_nothing(tmp_path, exporter, monkeypatch, script, cause):
    monkeypatch.setattr(exporting, "_COMMAND", [sys.executable, "-c", f"input(); {script}"])
    source = folder_of(tmp_path / "checkpoint", {"config.json": {}, "model.safetensors": 0})
    assert cause in refusal(call(source, tmp_path / "out"), 1) and not (tmp_path / "out").exists()


def test_a_checkpoints_own_files_are_never_replaced_or_left(tmp_path, exporter):
    source = folder_of(tmp_path / "checkpoint", {"config.json": {}, "model.safetensors": 0})
    refusal(call(source, source), 2)
    refusal(call(source, tmp_path / "out", "--report", source / "model.safetensors"), 2)
    folder_of(source, {"modules.json": [{"path": "../other"}]})
    assert "outside" in refusal(call(source, tmp_path / "out"), 1)


def test_a_loader_gets_only_its_own_files(tmp_path):
    stems = ("encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged", "encoder_model_q4")
    source = folder_of(tmp_path / "export", {f"{stem}.onnx": encoder() for stem in stems} | {"config.json": {}})
    needed = {"encoder_model.onnx", "decoder_model_merged.onnx"}
    report_of(source, tmp_path / "python", loader="optimum")
    report_of(source, tmp_path / "script", loader="transformers.js")
    assert files(tmp_path / "python") == {"config.json", *needed}
    assert files(tmp_path / "script") == {"config.json", *(f"onnx/{name}" for name in needed)}
    assert "no graphs that transformers loads" in refusal(call("--loader", "transformers", source, tmp_path / "o"), 1)
    refusal(call("--loader", "optimum", "--genai", source, tmp_path / "o"), 2)
    refusal(call("--loader", "optimum", source / "decoder_model.onnx", tmp_path / "o.onnx"), 2)


@pytest.mark.parametrize(("width", "count"), [(8, 2), (12, 3)])
def test_optimum_gets_the_plain_decoders_if_it_would_misjudge_the_merged_ones_heads(tmp_path, width, count):
    ports = f'float[B,S,{width}] encoder_hidden_states, float[B,2,P,4] "past_key_values.0.decoder.key"'
    model = model_of(f"g ({ports}) => (float[B,S,{width}] y) {{ y = Neg(encoder_hidden_states) }}")
    stems = ("encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged")
    assert len(LOADERS["optimum"].graphs_in(folder_of(tmp_path, {f"{stem}.onnx": model for stem in stems}))) == count


@pytest.mark.parametrize(
    ("graphs", "others", "loads"),
    [
        ({"model": "bert-optimum-eager-op14"}, POOLED, "SentenceTransformer("),
        ({"model": "bert-optimum-eager-op14"}, {"config.json": {}}, "ORTModelForFeatureExtraction."),
        ({"model": "bert-optimum-eager-op14"}, {}, "InferenceSession("),
        ({"model": "bert_mean_pooled-torchscript-sdpa-op17"}, POOLED, "InferenceSession("),
        (
            {"model": "bert_classifier-optimum-sdpa-op18"},
            {"config.json": {"architectures": ["BertForSequenceClassification"], "sentence_transformers": {"a": 1}}},
            "CrossEncoder(",
        ),
        ({"model": "gpt2-optimum-eager-op14"}, {"config.json": {"architectures": ["GPT2LMHeadModel"]}}, "CausalLM."),
        (
            {
                "encoder_model": "bart-optimum-sdpa-op18-encoder",
                "decoder_model_merged": "bart-optimum-sdpa-op18-decoder_merged",
            },
            {"config.json": {}},
            "Seq2SeqLM.",
        ),
        ({"a": "llama-dynamo-sdpa-op20"}, {"export.json": {"components": {"a": {"file": "a.onnx"}}}}, "ExportedModel."),
    ],
)
def test_the_lines_that_load_a_folder_follow_from_its_files(tmp_path, graphs, others, loads):
    folder = folder_of(tmp_path / 'a "b"', others)
    folder.mkdir(exist_ok=True)
    written = [shutil.copy(EXPORTS / f"{name}.onnx", folder / f"{stem}.onnx") for stem, name in graphs.items()]
    lines = load_lines(folder, written, None, False)
    assert loads in lines[-1] and compile("\n".join(lines), "lines", "exec")


def test_a_merged_decoder_computes_both_steps_with_each_weight_once(tmp_path):
    first = model_of(
        "g (float[B,32] x, float[B,2,S,4] states) => (float[B,32] logits, float[B,2,S,4] cross) "
        "{ h = MatMul(x, w) logits = Add(h, b) cross = Neg(states) }",
        w=(32, 32),
        b=np.ones(32, np.float32),
    )
    step = model_of(
        "g (float[B,32] x, float[B,32] past) => (float[B,32] logits) "
        "{ h = MatMul(x, w) k = Mul(h, b) logits = Add(k, past) }",
        w=(32, 32),
        b=np.full(32, 3, np.float32),
    )
    folder_of(tmp_path, {"first.onnx": first, "step.onnx": step})
    merge(tmp_path / "first.onnx", tmp_path / "step.onnx", tmp_path / "merged.onnx")
    onnx.checker.check_model(merged := onnx.load(tmp_path / "merged.onnx"))
    assert len(merged.graph.initializer) == 3
    rng = np.random.default_rng(0)
    shapes = {"x": (3, 32), "past": (3, 32), "states": (3, 2, 5, 4)}
    feeds = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    for model, is_step in ((first, False), (step, True)):
        want = session_of(model).run(None, {port.name: feeds[port.name] for port in model.graph.input})
        got = session_of(merged).run(None, feeds | {"use_cache_branch": np.array([is_step])})
        for one, other in zip(want, got):
            np.testing.assert_allclose(other, one, atol=1e-5)
    assert got[1].size == 0


def test_a_job_of_several_graphs_is_shown_under_its_name(tmp_path, hub):
    folder_of(
        tmp_path / "hub", {"config.json": {}, **{f"{stem}_model.onnx": encoder() for stem in ("encoder", "decoder")}}
    )
    assert "hf://owner/name, 2 graphs" in call("hf://owner/name", tmp_path / "out", "--no-verify").output
