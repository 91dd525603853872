"""Folders of transformers' own exporter. The real one is a Falcon-H1 of one layer, without its nodes' metadata."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from command import call, reported
from harness import EXPORTS, model_of

from optimize_model.models.export import exports_among
from optimize_model.storage import side_files

FALCON = EXPORTS.parent / "folders" / "falcon_h1-transformers"


def greedy_tokens(folder):
    """Of a batch that is padded on the left, with each model's own caches and states."""
    sessions = [ort.InferenceSession(folder / name) for name in ("prefill.onnx", *["decode.onnx"] * 4)]
    ids = np.random.default_rng(0).integers(3, 90, (3, 6))
    mask, carried, tokens = np.arange(6) >= np.array([[0], [2], [5]]), {}, []
    for session in sessions:
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        known = carried | {"input_ids": ids, "attention_mask": mask.astype(np.int64), "position_ids": positions}
        feeds = {spec.name: known.get(spec.name, np.array(0)) for spec in session.get_inputs()}
        outputs = dict(zip((spec.name for spec in session.get_outputs()), session.run(None, feeds)))
        carried = {"input." + name.removeprefix("output."): value for name, value in outputs.items()}
        ids, mask = outputs["logits"][:, -1:].argmax(-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=True)
        tokens.append(ids.tolist())
    return tokens


def test_a_real_export_is_verified_and_writes_the_same_tokens(tmp_path):
    report = reported(tmp_path, "--strict", FALCON, tmp_path / "out")
    assert [model["result"]["verification"]["status"] for model in report["models"]] == ["passed"] * 2
    assert {path.name for path in FALCON.iterdir()} <= {path.name for path in (tmp_path / "out").iterdir()}
    assert greedy_tokens(tmp_path / "out") == greedy_tokens(FALCON)


def listed(folder, seed=0, **components):
    """Each graph multiplies by a weight that all have, and adds one of its own width."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    common = rng.standard_normal((32, 32), np.float32)
    for name, width in components.items():
        own = rng.standard_normal((32, width), np.float32)
        text = f"g (float[B,32] x) => (float[B,{width}] y) {{ a = MatMul(x, w) b = Relu(a) y = MatMul(b, own) }}"
        onnx.save(model_of(text, w=common, own=own), folder / f"{name}.onnx")
    manifest = {"components": {name: {"file": f"{name}.onnx"} for name in components}}
    (folder / "export.json").write_text(json.dumps(manifest))
    return folder


def results(folder):
    x = np.ones((1, 32), np.float32)
    return {path.name: ort.InferenceSession(path).run(None, {"x": x})[0].tolist() for path in folder.glob("*.onnx")}


def data_sizes(folder):
    return {path.name: path.stat().st_size for path in folder.glob("*.onnx?*")}


def test_a_shared_weight_is_stored_once_whatever_the_folder_held_before(tmp_path):
    out, sizes = tmp_path / "out", {"decode.onnx.data": 6144, "prefill.onnx.data": 1024, "scorer.onnx.data": 0}
    for seed in range(2):
        source = listed(tmp_path / "in", seed, prefill=8, decode=16, scorer=1)
        assert call("--no-verify", source, out).exit_code == 0
        assert (data_sizes(out), results(out)) == (sizes, results(source))
    assert [path.name for path in side_files(out / "decode.onnx")] == ["decode.onnx.data"]
    assert call("--no-verify", out, out).exit_code == 0
    assert (data_sizes(out), results(out)) == (sizes, results(source))


def test_replacing_one_graph_leaves_the_weights_that_another_reads(tmp_path):
    source, other = (listed(tmp_path / str(seed), seed, prefill=8, decode=16) for seed in range(2))
    assert call("--no-verify", source, out := tmp_path / "out").exit_code == 0
    assert call("--no-verify", other / "decode.onnx", out / "decode.onnx").exit_code == 0
    assert results(out) == results(source) | {"decode.onnx": results(other)["decode.onnx"]}


def test_one_graph_that_is_optimized_in_place_keeps_its_data_file(tmp_path):
    model = listed(tmp_path / "in", model=8) / "model.onnx"
    assert call("--no-verify", model, model).exit_code == 0
    assert data_sizes(model.parent) == {"model.onnx.data": 5120}


def test_a_graph_without_weights_gets_its_data_file_too(tmp_path):
    source = listed(tmp_path / "in", model=1)
    onnx.save(model_of("g (float[B,32] x) => (float[B,32] y) { y = Relu(x) }"), source / "model.onnx")
    assert call("--no-verify", source, tmp_path / "out").exit_code == 0
    assert data_sizes(tmp_path / "out") == {"model.onnx.data": 0}


def test_the_listed_graphs_are_one_job(tmp_path):
    source = listed(tmp_path / "in", decode=1, embed_vision=1, audio_tower=1)
    shutil.copy(source / "decode.onnx", source / "unlisted.onnx")
    duties = [[part.duty for part in export.parts] for export in exports_among(sorted(source.glob("*.onnx")))]
    assert duties == [["other", "step", "connector"], ["model"]]


@pytest.mark.parametrize("text", ["[]", "{", '{"components": [1]}', '{"components": {"a": {"file": []}}}'])
def test_another_tools_export_json_is_only_copied(tmp_path, text):
    (listed(tmp_path / "in", model=8) / "export.json").write_text(text)
    assert call("--no-verify", tmp_path / "in", tmp_path / "out").exit_code == 0
    assert not data_sizes(tmp_path / "out")
