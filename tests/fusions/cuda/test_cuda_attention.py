"""Packed projections, packed tokens, and the last check of the kernels."""

import pytest
from harness import BERT, EXPORTS, model_of, rewritten, verified
from small_graphs import graph

from optimize_model.errors import OptionError

PACKING = {"remove_padding": True, "assume_right_padding": True}
REVERSED = "f = Slice(attention_mask, [-1], [-9999999999], [1], [-1]); m = Unsqueeze(f, [1, 2])"


def attention(source="x", size=8, extra="k = Identity(k0)"):
    width, heads = 2 * size, f"[0, 0, 2, {size}]"
    return graph(
        "float[B,S,6] x, float[B,L,6] context",
        f"""q = MatMul(x, W6x{width}); k0 = MatMul({source}, W6x{width}); v = MatMul({source}, W6x{width}); {extra}
        q1 = Reshape(q, {heads}); k1 = Reshape(k, {heads}); v1 = Reshape(v, {heads})
        q2 = Transpose<perm = [0, 2, 1, 3]>(q1); k2 = Transpose<perm = [0, 2, 3, 1]>(k1)
        v2 = Transpose<perm = [0, 2, 1, 3]>(v1); s = MatMul(q2, k2); t = Mul(s, 0.05); p = Softmax(t); o = MatMul(p, v2)
        u = Transpose<perm = [0, 2, 1, 3]>(o); y = Reshape(u, [0, 0, {width}])""",
    )


@pytest.mark.parametrize(("source", "inputs", "products"), [("x", 1, 1), ("context", 2, 2)])
@pytest.mark.parametrize("float16", [False, True])
def test_projections_are_packed_by_head(source, inputs, products, float16):
    result = verified(attention(source), float16=float16)
    assert (len(result.inputs("MultiHeadAttention")), result.ops["MatMul"]) == (inputs, products)


@pytest.mark.parametrize("source", ["x", "context"])
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"size": 4}, {}),
        ({"extra": "k = Tanh(k0)"}, {}),
        ({"extra": "k = Add(k0, W16)"}, {}),
        ({}, {"disable": ["packed-qkv", "packed-kv"]}),
    ],
)
def test_other_projections_are_not_packed(source, changes, options):
    result = verified(attention(source, **changes), **options)
    assert result.blocks.fused == 1
    assert not {"packed-qkv", "packed-kv"} & set(result.rules)


@pytest.mark.parametrize(
    ("options", "operator"),
    [
        ({}, "PackedAttention"),
        ({"float16": True}, "PackedMultiHeadAttention"),
        ({"disable": ["packed-qkv"]}, "PackedMultiHeadAttention"),
    ],
)
def test_padding_is_removed_once_and_restored_once(options, operator):
    ops = verified(BERT, **PACKING, **options).ops
    assert (ops["RemovePadding"], ops[operator], ops["RestorePadding"]) == (1, 2, 1)


@pytest.mark.parametrize("name", ["bert_classifier-optimum-sdpa-op18", "bert_mean_pooled-torchscript-sdpa-op17"])
def test_pooled_outputs_survive_packing(name):
    assert verified(EXPORTS / f"{name}.onnx", **PACKING).ops["RemovePadding"] == 1


def test_packed_attention_keeps_a_position_bias():
    heads = "[0, 0, 2, 8]"
    model = graph(
        "float[B,5,16] inputs_embeds, int64[B,5] attention_mask",
        f"""q = MatMul(inputs_embeds, W16x16); k = MatMul(inputs_embeds, W16x16); v = MatMul(inputs_embeds, W16x16)
        q1 = Reshape(q, {heads}); k1 = Reshape(k, {heads}); v1 = Reshape(v, {heads})
        q2 = Transpose<perm = [0, 2, 1, 3]>(q1); k2 = Transpose<perm = [0, 2, 3, 1]>(k1)
        v2 = Transpose<perm = [0, 2, 1, 3]>(v1); s = MatMul(q2, k2); t = Mul(s, 0.02); b = Add(t, W1x2x5x5)
        m = Unsqueeze(attention_mask, [1, 2]); c = Cast<to = 9>(m); h = Where(c, 0.0, -1e30); a = Add(b, h)
        p = Softmax(a); o = MatMul(p, v2); u = Transpose<perm = [0, 2, 1, 3]>(o); y = Reshape(u, [0, 0, 16])""",
    )
    assert len(verified(model, **PACKING).inputs("PackedAttention")) == 6


def padded(mask="m = Unsqueeze(attention_mask, [1, 2])", scores="b = Identity(t)", result="y = Identity(r)"):
    heads = "[0, 0, 2, 8]"
    return graph(
        "float[B,S,16] inputs_embeds, int64[B,S] attention_mask",
        f"""q = MatMul(inputs_embeds, W16x16); k = MatMul(inputs_embeds, W16x16); v = MatMul(inputs_embeds, W16x16)
        q1 = Reshape(q, {heads}); k1 = Reshape(k, {heads}); v1 = Reshape(v, {heads})
        q2 = Transpose<perm = [0, 2, 1, 3]>(q1); k2 = Transpose<perm = [0, 2, 3, 1]>(k1)
        v2 = Transpose<perm = [0, 2, 1, 3]>(v1); s = MatMul(q2, k2); t = Mul(s, 0.02); {scores}
        {mask}; c = Cast<to = 9>(m); h = Where(c, 0.0, -1e30); a = Add(b, h)
        p = Softmax(a); o = MatMul(p, v2); u = Transpose<perm = [0, 2, 1, 3]>(o); w = Reshape(u, [0, 0, 16])
        r = MatMul(w, W16x16); {result}""",
    )


@pytest.mark.parametrize(
    ("changes", "packed"),
    [
        ({"result": "y = Gather<axis = 1>(r, 0)"}, True),
        ({"scores": "b = Tanh(t)"}, False),
        ({"mask": REVERSED, "result": "y = Gather<axis = 1>(r, 0)"}, False),
        ({"result": "y = Gather<axis = 1>(r, -1)"}, False),
    ],
    ids=["first position", "soft-capping", "reversed mask", "last position"],
)
def test_packed_attention_takes_only_plain_right_padded_attention(changes, packed):
    assert ("PackedAttention" in verified(padded(**changes), **PACKING, disable=["unread-rows"]).ops) == packed


def test_a_cache_keeps_its_padding():
    result = verified(EXPORTS / "gpt2-optimum-eager-op14.onnx", **PACKING)
    assert "RemovePadding" not in result.ops
    assert any(note.startswith("padding is not removed") for note in result.notes)


def test_packing_needs_the_promise_of_right_padding():
    with pytest.raises(OptionError, match="--assume-right-padding"):
        rewritten(BERT, "cuda", remove_padding=True)


@pytest.mark.parametrize(("float16", "operator"), [(False, "Attention"), (True, "GroupQueryAttention")])
def test_grouped_attention_needs_half_precision(float16, operator):
    assert (
        verified(EXPORTS / "llama-optimum-sdpa-op18.onnx", float16=float16, assume_right_padding=True).ops[operator]
        == 2
    )


def test_a_query_that_sees_nothing_gets_zeros_as_before():
    model = graph(
        "float[B,4,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v, float[B,1,S,S] allowed",
        "seen = Greater(allowed, 0.5); y = Attention(q, k, v, seen)",
        23,
    )
    assert verified(model).blocks.fused == 1


def one_node(call, dtype="float"):
    text = f"g ({dtype}[1,2,2,6] x, float[6] w) => ({dtype}[1,2,2,6] y) {{ y = {call} }}"
    return model_of(text)


@pytest.mark.parametrize(
    ("model", "target", "reason"),
    [
        (one_node("ms.GroupNorm<groups = 3, activation = 0>(x, w, w)"), "cpu", "no GroupNorm kernel for float"),
        (one_node("ms.GroupNorm<groups = 3, activation = 0>(x, w, w)"), "onnx", "not a standard operator"),
        (one_node("ms.GroupNorm<groups = 2, activation = 0>(x, w, w)"), "cuda", "even number of channels"),
        (one_node("ms.GroupNorm<groups = 3, activation = 0>(x, w, w)", "bfloat16"), "cuda", "kernel for bfloat16"),
        (one_node("ms.GemmFastGelu(x, w)"), "cuda", "no GemmFastGelu kernel"),
    ],
)
def test_a_node_without_a_kernel_is_refused(model, target, reason):
    with pytest.raises(OptionError, match=reason):
        rewritten(model, target)


def test_a_node_that_only_the_cpu_runs_is_pointed_out():
    result = rewritten(rewritten(EXPORTS / "llama-optimum-sdpa-op18.onnx").model, "cuda")
    assert any("no GroupQueryAttention kernel for float" in note for note in result.notes)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(("bias", "target"), [("b = Add(p, W8)", "cpu"), ("b = Identity(p)", "cuda")])
def test_gemm_fast_gelu_is_written_on_request_and_loads(bias, target, opset):
    model = graph("float[B,S,4] x", f"p = MatMul(x, W4x8); {bias}; y = ms.FastGelu(b)", opset)
    assert "GemmFastGelu" not in rewritten(model, target).ops
    assert verified(model, target, gemm_fast_gelu=True).ops == {"GemmFastGelu": 1}


def test_gemm_fast_gelu_leaves_the_exact_gelu():
    result = verified(graph("float[B,S,4] x", "p = MatMul(x, W4x8); y = Gelu(p)", 20), gemm_fast_gelu=True)
    assert "GemmFastGelu" not in result.ops
    assert any("--gelu-approximation" in note for note in result.notes)
