"""The verdict on a lossy result: what is measured, what is mended, and what is refused."""

import numpy as np
import onnx
import pytest
from command import call, reported, small
from data_files import export, sentences, translator, with_words
from harness import codes, model_of, session_of

from optimize_model import FusionOptions, VerificationError, optimize
from optimize_model.search import levels

INT8 = FusionOptions(quantize="int8")
ROWS = np.random.default_rng(0).standard_normal((480, 32), np.float32)


def delicate():
    """The second head reads small differences between weights that are large and alike, which rounding wipes out."""
    rng = np.random.default_rng(1)
    model = model_of(
        """g (float[B,32] x) => (float[B,16] first_logits, float[B,16] second_logits) {
            h = MatMul(x, shared) r = Relu(h) first_logits = MatMul(r, plain) second_logits = MatMul(r, alike) }""",
        shared=(32, 32),
        plain=(32, 16),
        alike=(32, 16),
    )
    alike = 300 * rng.standard_normal((32, 1)) + rng.standard_normal((32, 16))
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == "alike")
    tensor.CopyFrom(onnx.numpy_helper.from_array(alike.astype(np.float32), "alike"))
    return model


def changed_labels(original, result):
    x = np.random.default_rng(2).standard_normal((2000, 32), np.float32)
    before, after = (session_of(model).run(None, {"x": x}) for model in (original, result))
    return [(a.argmax(1) != b.argmax(1)).mean() for a, b in zip(before, after)]


def test_the_bound_holds_for_a_second_output():
    assert changed_labels(delicate(), optimize(delicate(), options=INT8).model)[1] > 0.2
    result = optimize(delicate(), options=INT8, data=[{"x": ROWS}], max_loss=0.04, strict=True)
    assert max(changed_labels(delicate(), result.model)) <= 0.04 and len(result.accuracy.others) == 1


def test_a_broken_result_is_made_more_precise_and_else_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("optimize_model.search.calibration.level_of", lambda _, config, __: config.level or 0)
    monkeypatch.setattr(levels, "level_of", lambda _, config, __: config.level or 0)
    result = optimize(delicate(), options=INT8, data=[{"x": ROWS}])
    assert "kept-more-precise" in codes(result) and max(changed_labels(delicate(), result.model)) < 0.1
    monkeypatch.setattr(levels, "cheapest", lambda best, *_, **__: best)
    with pytest.raises(VerificationError, match="broken"):
        optimize(delicate(), tmp_path / "out.onnx", options=INT8, data=[{"x": ROWS}])
    assert not list(tmp_path.iterdir())


def test_without_real_inputs_nothing_is_called_verified_or_refused(tmp_path):
    onnx.save(delicate(), model := tmp_path / "model.onnx")
    outcome = call(model, tmp_path / "out.onnx", "--quantize", "int8")
    shown = (outcome.stdout + outcome.stderr).replace(str(tmp_path), "")
    assert outcome.exit_code == 0 and "accuracy not measured" in outcome.stdout and "verified" not in shown
    result = optimize(model, options=INT8)
    assert (result.verification.status, result.accuracy) == ("unverified", None)
    assert "accuracy-not-measured" in codes(result)


def test_a_text_model_is_measured_without_data(tmp_path):
    model = export(tmp_path, "bert-optimum-eager-op14")
    with_words(tmp_path)
    result = optimize(model, options=INT8)
    assert result.verification.status == "passed" and result.accuracy.origin == "built-in"
    assert result.accuracy.count > 30 and not result.config.calibrated


def test_a_folder_gets_one_verdict(tmp_path):
    (data := tmp_path / "text.txt").write_text("\n".join(sentences(16)))
    flags = "--quantize", "int8", "--data", data, "--max-loss", 0.01
    report = reported(tmp_path, translator(tmp_path / "export"), tmp_path / "out", *flags)
    first, second = (entry["result"]["accuracy"] for entry in report["models"])
    assert report["exit_status"] == 0 and 0 < first["loss"] == second["loss"] <= 0.01
    assert "chrf" in first["others"][0]["figures"]


def test_a_strict_bound_needs_enough_data():
    arguments = {"options": FusionOptions(float16=True), "data": [{"x": ROWS[:4]}], "max_loss": 0.001}
    assert "too-little-data" in codes(optimize(small(), **arguments))
    with pytest.raises(VerificationError, match="too few"):
        optimize(small(), **arguments, strict=True)


def test_a_strict_gate_on_fusion_needs_a_model_that_ran():
    model = model_of("g (float[B,4] x) => (float[B,4] y) { y = unknown.Operator(x) }")
    model.opset_import.append(onnx.helper.make_opsetid("unknown", 1))
    assert optimize(model, require_fused=True).verification.status == "unverified"
    with pytest.raises(VerificationError, match="needs a result that ran"):
        optimize(model, require_fused=True, strict=True)
    with pytest.raises(VerificationError, match="verification was turned off"):
        optimize(small(), require_fused=True, strict=True, verify=False)
