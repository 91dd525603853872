"""Outputs for older runtimes and for the web. `scripts/check_runtimes.py` runs them on the real wheels."""

import numpy as np
import onnx
import pytest
from attention_graphs import CACHED, CAUSAL, REAL, X, block, heads, hiding, with_cache
from command import call, refusal, reported, small
from harness import BERT, EXPORTS, assert_same, feeds_for, rewritten
from small_graphs import graph

from optimize_model import FusionOptions, OptionError, optimize
from optimize_model.targets.oldest import GATE_DOMAIN
from optimize_model.targets.operators import OPERATORS
from optimize_model.targets.releases import Version

LLAMA = EXPORTS / "llama-optimum-sdpa-op18.onnx"
MODERNBERT = EXPORTS / "modernbert-optimum-sdpa-op18.onnx"
DECODER = REAL + CAUSAL + "seen = And(earlier, real);" + hiding("seen")


def imports(model):
    return {found.domain: found.version for found in model.opset_import}


@pytest.mark.parametrize(
    ("runtime", "operator"),
    [
        ("1.19", "MultiHeadAttention"),
        ("1.22.1", "MultiHeadAttention"),
        ("1.23", "Attention"),
        ("1.32", "GroupQueryAttention"),
    ],
)
def test_a_grouped_decoder_is_fused_for_every_version(runtime, operator):
    result = optimize(LLAMA, runtime=runtime, strict=True)
    assert (result.after.operators[operator], result.fully_optimized, result.verification.status) == (2, True, "passed")
    assert Version.parse(result.runtime.oldest) <= Version.parse(runtime)
    assert ("RMSNormalization" in result.after.operators) == (runtime >= "1.23")


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    "scores", [DECODER, "s = Add(dots, W1x4x1x1);", "s = Mul(dots, 0.5);"], ids=["mask", "by head", "none"]
)
def test_grouped_heads_become_more_queries(groups, scores):
    model = block(scores, inputs=CACHED.format(groups), operands=with_cache(groups))
    result = optimize(model, runtime="1.21", verify=False)
    (node,) = (node for node in result.model.graph.node if node.op_type == "MultiHeadAttention")
    assert onnx.helper.get_node_attr_value(node, "num_heads") == groups
    assert_same(
        model, result.model, [feeds_for(model, dict(zip("BSP", sizes))) for sizes in ((1, 1, 4), (3, 7, 0), (2, 5, 3))]
    )


@pytest.mark.parametrize(("runtime", "inputs"), [("1.20", 6), ("1.21", 5)])
def test_before_a_key_mask_is_right_in_cross_attention_it_is_a_bias(runtime, inputs):
    across = heads("q") + heads("k", source="memory") + heads("v", source="memory")
    model = block(
        REAL + hiding("real"), inputs=X + ", float[B,T,32] memory, int64[B,T] attention_mask", operands=across
    )
    result = optimize(model, runtime=runtime, verify=False).model
    assert [len(node.input) for node in result.graph.node if "Attention" in node.op_type] == [inputs]
    assert_same(model, result, [feeds_for(model, {"B": 2, "S": 3, "P": past}) for past in (0, 4)])


def test_a_model_that_an_older_runtime_would_get_wrong_is_marked():
    newest, oldest = optimize(MODERNBERT), optimize(MODERNBERT, runtime="1.20")
    assert (newest.runtime.oldest, imports(newest.model)[GATE_DOMAIN]) == ("1.21", 22)
    assert newest.runtime.reason == "MultiHeadAttention with one attention_bias for all heads"
    assert oldest.runtime.oldest == "1.19" and GATE_DOMAIN not in imports(oldest.model)
    assert GATE_DOMAIN not in imports(optimize(BERT).model)
    onnx.checker.check_model(newest.model, full_check=True)


def test_the_report_and_the_metadata_name_the_oldest_runtime(tmp_path):
    result = reported(tmp_path, LLAMA, tmp_path / "out.onnx")["models"][0]["result"]
    assert result["runtime"] == {
        "written_for": "1.32",
        "oldest": "1.32",
        "reason": "GroupQueryAttention with query_seqlens",
    }
    assert {entry.key: entry.value for entry in onnx.load(tmp_path / "out.onnx").metadata_props}[
        "optimize_model.oldest_runtime"
    ] == "1.32"
    assert "needs ONNX Runtime 1.19 or later" in call(BERT, "--dry-run").stdout


def test_the_installed_runtime_is_the_default_and_cannot_verify_for_a_later_one(monkeypatch):
    for module in ("deliver.call", "deliver.result", "search.verdict"):
        monkeypatch.setattr(f"optimize_model.{module}.installed_version", lambda: Version(1, 20))
    assert optimize(LLAMA).runtime.written_for == "1.20"
    later = optimize(LLAMA, runtime="1.32").verification
    assert later.status == "unverified" and "1.20 is installed" in later.reason


@pytest.mark.parametrize(
    ("source", "runtime", "cause"),
    [
        (BERT, "1.18", "give --runtime 1.19 or later"),
        (BERT, "latest", "is not a version"),
        (EXPORTS / "bert-dynamo-sdpa-op23.onnx", "1.22", "has opset 23, and ONNX Runtime 1.22 loads 22 at most"),
    ],
)
def test_a_version_that_cannot_be_written_for(source, runtime, cause):
    assert cause in refusal(call(source, "--dry-run", "--runtime", runtime), 2)


def test_an_input_with_a_later_operator_is_refused():
    with pytest.raises(OptionError, match=r"needs ONNX Runtime 1\.22"):
        optimize(optimize(LLAMA, options=FusionOptions(opset=18)).model, runtime="1.21")


def test_a_runtime_without_blocks_of_eight_bits_gets_per_token_ranges():
    result = rewritten(LLAMA, runtime="1.21", quantize="int8", scheme="int8-block32")
    assert result.ops["MatMulIntegerToFloat"] and not result.ops["MatMulNBits"]


def test_an_ir_version_that_is_merely_declared_is_lowered():
    (model := small()).ir_version = 13
    assert (optimize(model, runtime="1.19").model.ir_version, optimize(model).model.ir_version) == (10, 13)


@pytest.mark.parametrize(
    "name", ["bert-dynamo-sdpa-op23", "llama-optimum-sdpa-op18", "bart-optimum-sdpa-op18-decoder_merged"]
)
def test_the_web_gets_only_what_both_webgpu_providers_run(name):
    result = optimize(EXPORTS / f"{name}.onnx", target="web", strict=True)
    assert result.fully_optimized and result.verification.status == "passed" and not result.verification.on_target
    allowed = {name.removeprefix("ms.") for name, record in OPERATORS.items() if record.web}
    assert set(result.fused_operators) <= allowed and not {"NonZero", "Sum"} & set(result.after.operators)
    assert not any("WebGPU may not run" in note for note in result.notes)


@pytest.mark.parametrize("positions", ["", ", ids"])
def test_the_standard_rope_becomes_the_runtimes_own_on_the_web(positions):
    tables = "W20x4, W20x4" if positions else "cos, sin"
    model = graph(
        "float[B,S,16] x, int64[B,S] ids, float[B,S,4] cos, float[B,S,4] sin",
        f"y = RotaryEmbedding<num_heads=2>(x, {tables}{positions})",
        23,
    )
    result = optimize(model, target="web").model
    assert [node.domain for node in result.graph.node if node.op_type == "RotaryEmbedding"] == ["com.microsoft"]
    assert_same(model, result, [feeds_for(model, {"B": batch, "S": 3}) for batch in (1, 2)])


@pytest.mark.parametrize(("indices", "hidden"), [("moved", True), ("ids", False)])
def test_the_web_hides_the_shape_of_indices_that_the_host_computes(indices, hidden):
    model = graph(
        "int64[B,S] ids", f"one = Constant<value_int=1>() moved = Add(ids, one) y = Gather(W20x4, {indices})", 18
    )
    result = optimize(model, target="web", verify=False).model
    inferred = onnx.shape_inference.infer_shapes(result, data_prop=True).graph
    (read,) = [node.input[1] for node in inferred.node if node.op_type == "Gather"]
    (declared,) = [value for value in (*inferred.value_info, *inferred.input) if value.name == read]
    assert hidden != ([dim.dim_param for dim in declared.type.tensor_type.shape.dim] == ["B", "S"])
    assert_same(model, result, [{"ids": np.arange(batch * 3).reshape(batch, 3)} for batch in (1, 2)])
