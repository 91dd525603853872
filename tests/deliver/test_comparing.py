"""`compare`, on files and folders that the optimizer did not make, and on some that it did."""

import json
import shutil

import numpy as np
import onnx
import pytest
from command import call, refusal, small
from data_files import archives, export, noisy, sentences, text_file, translator

from optimize_model import FusionOptions, compare, optimize


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr("optimize_model.measure.timing._SECONDS", 0)


def test_two_files_get_accuracy_size_and_speed_and_a_bound_is_a_gate(tmp_path):
    original, other = export(tmp_path / "a", "bert-optimum-eager-op14"), tmp_path / "other.onnx"
    onnx.save(noisy(original, 0.05), other)
    data, report = text_file(tmp_path, 40), tmp_path / "report.json"
    outcome = call("compare", original, other, "--data", data, "--report", report)
    found = json.loads(report.read_text())
    assert outcome.exit_code == 0 and all(f"{label}:" in outcome.stdout for label in ("accuracy", "size", "speed"))
    loss = found["accuracy"]["loss"]
    assert found["accuracy"]["count"] == 40 and 0 < loss < 0.1
    assert found["other_size"] == other.stat().st_size and found["timing"]["ratio"] > 0
    gated = [
        call("compare", original, other, "--data", data, "--no-timing", "--max-loss", loss * n) for n in (0.9, 1.1)
    ]
    assert [outcome.exit_code for outcome in gated] == [3, 0]
    assert "overwrite" in refusal(call("compare", original, other, "--report", data), 2)


def test_folders_are_compared_by_their_whole_job_whatever_their_files_are_called(tmp_path):
    translator(original := tmp_path / "a")
    (other := tmp_path / "b/onnx").mkdir(parents=True)
    shutil.copy(original / "encoder_model.onnx", other / "encoder_model_int8.onnx")
    onnx.save(noisy(original / "decoder_model_merged.onnx", 1), other / "decoder_model_merged_int8.onnx")
    found = compare(original, other.parent, data=sentences(8))
    assert found.accuracy.others[0].figures["same_replies"] < 1 and "broken" in {n.code for n in found.coded_notes}
    assert "steps" in found.timing.workload


def test_a_genai_folder_is_compared_with_its_export(tmp_path):
    model = export(tmp_path / "a", "llama-optimum-sdpa-op18", eos_token_id=1)
    optimize(model.parent, tmp_path / "b", options=FusionOptions(genai=True), verify=False)
    assert compare(model.parent, tmp_path / "b", data=sentences(8), timed=False).accuracy.loss < 1e-6


def test_without_real_inputs_there_is_only_size_and_speed_and_unlike_models_are_named(tmp_path):
    onnx.save(small(), model := tmp_path / "model.onnx")
    found = compare(model, model)
    assert (
        found.accuracy is None
        and found.timing
        and [note.code for note in found.coded_notes] == ["accuracy-not-measured"]
    )
    other, data = (
        export(tmp_path / "b", "bert-optimum-eager-op14"),
        archives(tmp_path / "d", [{"x": np.ones((2, 32), "f")}]),
    )
    assert call("compare", model, other, "--data", data).exit_code == 3
    assert "missing.onnx" in refusal(call("compare", model, tmp_path / "missing.onnx"), 1)
