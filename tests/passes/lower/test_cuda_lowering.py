"""The forms of attention that CUDA's kernels need, run on the CPU beside the original."""

import numpy as np
import pytest
from attention_graphs import CACHED, CAUSAL, MASKED, PROJECTED, REAL, X, block, heads, hiding, with_cache
from command import call, reported
from harness import BERT, EXPORTS, all_nodes, assert_same, feeds_for, rewritten, verified
from small_graphs import graph

from optimize_model import FusionOptions, optimize

PADDED = REAL + hiding("real")
DECODER = REAL + CAUSAL + "seen = And(earlier, real);" + hiding("seen")
ACROSS = heads("q") + heads("k", source="memory") + heads("v", source="memory")
RIGHT = {"float16": True, "assume_right_padding": True}


def cross_attention():
    return block(PADDED, inputs=X + ", float[B,T,32] memory, int64[B,T] attention_mask", operands=ACROSS)


def decoder(groups):
    return block(DECODER, inputs=CACHED.format(groups), operands=with_cache(groups))


def right_padded(model):
    for sizes in ({"B": 1, "S": 1, "P": 0}, {"B": 3, "S": 8, "P": 5}, {"B": 2, "S": 13, "P": 0}):
        feeds = feeds_for(model, sizes)
        yield feeds | {"attention_mask": -np.sort(-feeds["attention_mask"])}


@pytest.mark.parametrize("model", [cross_attention(), decoder(4)], ids=["cross-attention", "cache"])
def test_a_bias_goes_to_multi_head_attention_only_with_aligned_keys(model):
    feeds = [feeds_for(model, {"B": 2, "S": length, "P": 5}) for length in (1, 3, 8)]
    newest, older = rewritten(model, "cuda"), rewritten(model, "cuda", opset=18)
    assert (newest.ops["MultiHeadAttention"], newest.ops["Attention"], newest.ops["Pad"]) == (0, 1, 0)
    assert (older.ops["MultiHeadAttention"], older.ops["Pad"]) == (1, 3)
    for result in (newest, older):
        assert_same(model, result.model, feeds)


def test_as_many_keys_as_queries_need_no_aligning():
    result = rewritten(block(PADDED, inputs=MASKED), "cuda", opset=18, disable=["pack-projections"])
    assert (result.ops["MultiHeadAttention"], result.ops["Pad"]) == (1, 0)


def test_causality_beside_a_bias_is_not_left_to_the_unfused_kernel():
    scores = CAUSAL + hiding("earlier")
    assert rewritten(block(scores), "cuda").attributes("Attention")["unidirectional"] == 1
    result = rewritten(decoder(4), "cuda", opset=18)
    assert "unidirectional" not in result.attributes("MultiHeadAttention")


@pytest.mark.parametrize("model", [block(PADDED, inputs=MASKED, operands=PROJECTED), cross_attention()])
@pytest.mark.parametrize("float16", [False, True])
def test_right_padding_becomes_lengths(model, float16):
    result = rewritten(model, "cuda", float16=float16, assume_right_padding=True)
    assert result.ops["ReduceSum"] == 1 and all(kernel.always_fused for kernel in result.blocks.kernels)
    assert_same(model, result.model, right_padded(model), 1e-2 if float16 else 1e-5)


def test_without_a_cache_a_causal_model_keeps_its_outputs_at_padding():
    model = block(DECODER, inputs=MASKED, operands=PROJECTED)
    result = rewritten(model, "cuda", assume_right_padding=True)
    assert result.ops["Pad"] == 3 and result.blocks.kernels[0].always_fused
    assert_same(model, result.model, right_padded(model))


@pytest.mark.parametrize("name", ["llama-optimum-sdpa-op18", "gemma2-optimum-eager-op18", "gpt2-optimum-eager-op14"])
def test_with_a_cache_right_padding_needs_no_mask(name):
    source = EXPORTS / f"{name}.onnx"
    assert all(kernel.always_fused for kernel in verified(source, **RIGHT).blocks.kernels)
    assert all("--assume-right-padding" in found.advice for found in verified(source, float16=True).blocks.kernels)


def test_the_runtime_cannot_fold_our_rope_into_grouped_attention():
    for options in ({}, {"opset": 18}):
        nodes = list(verified(EXPORTS / "llama-optimum-sdpa-op18.onnx", **RIGHT, **options).model.graph.node)
        rotated = {node.output[0] for node in nodes if node.op_type == "RotaryEmbedding" and node.domain}
        grouped = [node for node in nodes if node.op_type == "GroupQueryAttention"]
        assert len(grouped) == 2 and bool(rotated) == bool(options)
        assert all(rotated.isdisjoint(node.input) for node in grouped)


@pytest.mark.parametrize(("last", "ranges"), [("y = Less(ids, n)", 1), ("y = Add(n, 2)", 0), ("y = Less(ids, 4)", 0)])
def test_a_size_reaches_a_tensor_without_a_host_copy(last, ranges):
    model = graph("int64[B,S] ids", f"s = Shape(ids); n = Gather(s, 1); {last}")
    result = rewritten(model, "cuda")
    assert result.ops["Range"] == ranges and "Range" not in rewritten(model, "cpu").ops
    assert_same(model, result.model, [feeds_for(model, {"B": 2, "S": length}) for length in (0, 1, 7)])


def test_branches_have_their_own_small_constants():
    model = verified(EXPORTS / "bart-optimum-sdpa-op18-decoder_merged.onnx").model
    small = {tensor.name for tensor in model.graph.initializer if tensor.data_type == 7 and np.prod(tensor.dims) < 8}
    bodies = [found.g for node in model.graph.node for found in node.attribute if found.HasField("g")]
    assert bodies and all(small.isdisjoint(node.input) for body in bodies for node in all_nodes(body))


def test_int8_takes_the_form_of_the_fast_gemm():
    model = graph("float[B,S,64] x", "y = MatMul(x, W64x32)")
    result = rewritten(model, "cuda", quantize="int8")
    assert (result.attributes("MatMulNBits")["block_size"], len(result.inputs("MatMulNBits"))) == (32, 3)
    assert_same(model, result.model, [feeds_for(model, {})], 2e-2)


def test_the_report_says_that_no_gpu_ran_and_which_kernel_to_expect(tmp_path, no_gpu):
    arguments = (BERT, "--dry-run", "--target", "cuda", "--float16")
    shown = call(*arguments).output
    assert "checked on the CPU and did not run on a GPU" in shown and "verified:" not in shown
    assert "expected kernel: 2 of 2: memory-efficient where" in shown and "--assume-right-padding" in shown
    result = reported(tmp_path, *arguments)["models"][0]["result"]
    assert result["verification"]["on_target"] is False and len(result["attention"]["kernels"]) == 2
    assert optimize(BERT).attention.kernels == ()


def test_a_pass_can_be_disabled():
    result = optimize(BERT, options=FusionOptions(quantize="int8", disable=["quantize", "contrib-fusions", "tidy"]))
    assert set(result.fused_operators) == {"Attention", "Gelu", "LayerNormalization"}
