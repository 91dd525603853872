import itertools

import onnx
import pytest
from command import call, refusal, reported
from decoder_graphs import decoder
from harness import BERT, codes

from optimize_model import FusionOptions, optimize
from optimize_model.measure.timing import Stopwatch, Workload, benchmark
from optimize_model.search import original
from optimize_model.storage import load_model
from optimize_model.targets import CPU


def costing(monkeypatch, costs, noise=(1,)):
    """A clock by which a model takes 100 ms, and more for each of these operators that it holds."""

    def load(self, path):
        return 100 + sum(costs.get(name, 0) for name in {node.op_type for node in load_model(path).graph})

    def rounds(self, first, second, seconds):
        return ((first * factor, second) for factor in itertools.islice(itertools.cycle(noise), 21))

    def benchmark_really(watch, *models):
        return benchmark(Stopwatch(watch.signature, CPU, None, Workload()), *models)

    monkeypatch.setattr("optimize_model.deliver.making.benchmark", benchmark_really)
    monkeypatch.setattr(original, "Stopwatch", type("Costs", (Stopwatch,), {"load": load, "rounds": rounds}))
    monkeypatch.setattr("optimize_model.measure.timing._MAX_ROUNDS", 7)


def test_slower_fusions_are_left_out_and_the_flags_repeat_the_bytes(monkeypatch, tmp_path):
    costing(monkeypatch, {"SkipLayerNormalization": 10, "BiasGelu": 5, "Softmax": 30})
    result = optimize(BERT, tmp_path / "tuned.onnx", tune=True)
    assert {"Attention", "EmbedLayerNormalization"} <= set(result.fused_operators)
    assert not {"SkipLayerNormalization", "BiasGelu"} & set(result.fused_operators)
    assert result.verification.status == "passed" and result.timing
    assert any("pass --disable bias-gelu,skip-layer-norm in place" in note for note in result.notes)
    assert call(BERT, tmp_path / "again.onnx", "--disable", "skip-layer-norm,bias-gelu").exit_code == 0
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "tuned.onnx").read_bytes()
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(("cost", "noise"), [(0.5, (1,)), (0, (1.5, 1, 0.9))], ids=["small", "noisy"])
def test_a_doubtful_gain_changes_nothing(monkeypatch, cost, noise):
    costing(monkeypatch, {"SkipLayerNormalization": cost}, noise)
    result = optimize(BERT, tune=True, verify=False)
    assert result.model == optimize(BERT, verify=False).model
    assert any("leave --tune out" in note for note in result.notes)


def test_required_fusions_are_kept(monkeypatch):
    costing(monkeypatch, {"Attention": 50, "MultiHeadAttention": 50})
    assert optimize(BERT, tune=True, require_fused=True, verify=False).fully_optimized


def test_attention_stays_fused_for_genais_shared_buffer(monkeypatch):
    costing(monkeypatch, {"GroupQueryAttention": 50})
    result = optimize(decoder(), tune=True, options=FusionOptions(genai=True), verify=False)
    assert "kv-buffer-shared" in codes(result)


def test_the_command_tunes_on_the_workload_given(monkeypatch, tmp_path):
    monkeypatch.setattr("optimize_model.measure.timing._MAX_ROUNDS", 7)
    report = reported(tmp_path, BERT, "--dry-run", "--tune", "--threads", 1, "--length", 9)["models"][0]["result"]
    assert "length 9" in report["timing"]["workload"]
    assert "tuning-trial" in [note["code"] for note in report["coded_notes"]]


def test_what_cannot_be_timed_is_not_tuned():
    result = optimize(BERT, tune=True, length=9999, verify=False)
    assert result.fully_optimized and "not-tuned" in codes(result)
    assert "browser" in refusal(call(BERT, "--dry-run", "--tune", "--target", "web"), 2)


def test_padding_that_was_to_be_removed_stays_removed(monkeypatch):
    costing(monkeypatch, {"Loop": 50, "Attention": 50})
    result = optimize(BERT, options=FusionOptions(remove_padding=True), tune=True, verify=False)
    assert result.attention.fused and "unread-padding" in result.rules


def test_a_result_that_stays_slower_gives_way_to_the_original_nodes(monkeypatch, tmp_path):
    costing(monkeypatch, {"LayerNormalization": 10, "SkipLayerNormalization": 10})
    result = optimize(BERT, tmp_path / "tuned.onnx", tune=True)
    assert not result.rules and not result.fused_operators and result.verification.status == "passed"
    assert any("pass --disable all in place" in note for note in result.notes)
    assert call(BERT, tmp_path / "again.onnx", "--disable", "all").exit_code == 0
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "tuned.onnx").read_bytes()


def test_a_flag_that_asks_for_a_change_outranks_speed(monkeypatch):
    costing(monkeypatch, {"LayerNormalization": 10, "SkipLayerNormalization": 10})
    result = optimize(BERT, options=FusionOptions(input_int32=True), tune=True, verify=False)
    assert result.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT32


def test_forms_that_no_default_writes_are_tried(monkeypatch):
    costing(monkeypatch, {"Conv": -10, "If": -10})
    monkeypatch.setattr("optimize_model.passes.convolutions.pointwise._MIN_WIDTH", 16)
    result = optimize(BERT, tune=True)
    assert {"linear-as-conv", "skip-full-mask"} <= set(result.rules) and result.verification.status == "passed"
    assert (result.config.enable, result.config.disable) == (
        ("linear-as-conv", "skip-full-mask"),
        ("pack-projections",),
    )
