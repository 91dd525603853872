"""The attention reader: scales, layouts, caches and what it must leave."""

import re

import numpy as np
import pytest
from attention_graphs import (
    CACHED,
    CAUSAL,
    DOTS,
    GUARDED,
    MASKED,
    MERGE,
    PROJECTED,
    QKV,
    REAL,
    SOFTMAX,
    X,
    block,
    fused,
    heads,
    hiding,
    refusal,
    repeated,
    with_cache,
)  # fmt: skip
from harness import SIZES, feeds_for, model_of, optimized, rewritten
from small_graphs import graph, ops

TARGETS = pytest.mark.parametrize("target", ["cpu", "cuda", "onnx"])
DECODER_MASK = REAL + CAUSAL + "seen = And(earlier, real);" + hiding("seen")


def test_projections_and_their_biases_go_into_one_operator():
    result = fused(block(operands=PROJECTED))
    assert result.ops == ops("Attention")
    assert result.attributes("Attention") == {"num_heads": 4, "scale": 0.5}
    assert result.blocks.heads == {(4, 32)}


@pytest.mark.parametrize(
    ("scores", "scale"),
    [
        ("s = Identity(dots);", 1),
        ("a = Mul(q, 0.5); b = Div(kt, 4.0); s = MatMul(a, b);", 0.125),
        ("s = Div(dots, 4.0);", 0.25),
        ("s = Mul(dots, -2.0);", 2),
        ("h = Cast<to=11>(dots); s = Cast<to=1>(h);", 1),
        ("z = Shape(q); n = Gather(z, 1); f = Cast<to=1>(n); r = Sqrt(f); s = Div(dots, r);", 0.5),
    ],
)
def test_scales_are_collected_from_everywhere(scores, scale):
    assert fused(block(scores), target="onnx").attributes("Attention")["scale"] == scale


@TARGETS
@pytest.mark.parametrize(
    "scores",
    [
        "s = Add(dots, W4x1x1);",
        "s = Add(dots, W1);",
        "s = Sub(dots, extra);",
        "a = Add(extra, dots); s = Mul(a, 0.5);",
        "a = Mul(dots, P4x1x1); s = Add(a, extra);",
        "a = Add(dots, extra); s = Div(a, P4x1x1);",
        "a = Div(dots, 0.5); t = Tanh(a); c = Mul(t, 0.5); s = Add(c, extra);",
        "a = Add(dots, extra); s = Max(a, -3e38);",
        "a = Add(dots, extra); s = Clip(a, -3e38);",
        "z = Shape(dots); a = Flatten<axis=3>(dots); b = Mul(a, 2.0); c = Reshape(b, z); s = Add(c, extra);",
    ],
)
def test_biases_gains_and_caps(scores, target):
    fused(block(scores, inputs=X + ", float[B,1,S,S] extra"), target=target)


def test_long_unmasked_sequences_take_the_flash_path():
    assert fused(block(inputs="float[B,130,32] x", operands=PROJECTED)).ops == ops("MatMul " * 3 + "MultiHeadAttention")
    picture = block(inputs="float[B,S,K,32] image", operands="x = Reshape(image, [0, -1, 32]);" + PROJECTED)
    assert fused(picture).ops["MultiHeadAttention"] == 1
    assert fused(block("s = Add(dots, W130);", inputs="float[B,130,32] x", operands=PROJECTED)).ops["Attention"] == 1


def test_written_out_softmax():
    softmax = "m = ReduceMax(s, [3]); d = Sub(s, m); e = Exp(d); n = ReduceSum(e, [3]); p = Div(e, n);"
    assert fused(block(operands=PROJECTED, softmax=softmax)).ops == ops("Attention")
    for miss in (softmax.replace("ReduceSum(e", "ReduceSum(d"), softmax.replace("(e, [3])", "(e, [2, 3])")):
        assert "read-softmax" not in optimized(block(softmax=miss), sizes=SIZES[1:], tolerance=1e-4).rules


def test_flattening_softmax_of_an_old_opset():
    body = "kt = Transpose<perm=[0,2,1]>(x); s = MatMul(x, kt); p = Softmax<axis={}>(s); y = MatMul(p, x)"
    fused(graph("float[B,S,8] x", body.format(2), 11))
    assert "axis" in refusal(graph("float[B,S,8] x", body.format(1), 11))


FOLD = "{0}f = Reshape({0}, folded);"
FOLDED = (
    "z = Shape<start=1, end=2>(x); folded = Concat<axis=0>([-1], z, [8]); whole = Shape(q);"
    + "".join(map(FOLD.format, "qkv"))
    + "kt = Transpose<perm=[0,2,1]>(kf); s = MatMul(qf, kt);"
    + SOFTMAX
    + "f = MatMul(p, vf); o = Reshape(f, whole); ot = Transpose<perm=[0,2,1,3]>(o); y = Reshape(ot, [0, 0, 32])"
)
EINSUM = """
    q = Einsum<equation="abc,cde->abde">(x, wq); qb = Add(q, W4x8); k = Einsum<equation="abc,cde->abde">(x, wk)
    v = Einsum<equation="...c,cde->...de">(x, W32x4x8); s = Einsum<equation="aecd,abcd->acbe">(k, qb)
    p = Softmax<axis=-1>(s); y0 = Einsum<equation="acbe,aecd->abcd">(p, v)
"""
KEYS_FIRST = """
    qt = Transpose<perm=[0,1,3,2]>(q); s = MatMul(k, qt); p = Softmax<axis=2>(s); vt = Transpose<perm=[0,1,3,2]>(v)
    o = MatMul(vt, p); ot = Transpose<perm=[0,3,1,2]>(o); y = Reshape(ot, [0, 0, 32])
"""
UNBOUND = """
    w = MatMul(x, packed); h = Reshape(w, [0, 0, 3, 4, 8]); t = Transpose<perm=[2,0,3,1,4]>(h)
    q = Gather(t, 0); k = Gather(t, 1); v = Gather(t, 2);
"""
SEQUENCE_FIRST = """
    t = Transpose<perm=[1,0,2]>(x); w = MatMul(t, packed); b = Add(w, W96); q0, k0, v0 = Split<axis=2, num_outputs=3>(b)
    q1 = Reshape(q0, [0, -1, 8]); k1 = Reshape(k0, [0, -1, 8]); v1 = Reshape(v0, [0, -1, 8])
    q = Transpose<perm=[1,0,2]>(q1); kt = Transpose<perm=[1,2,0]>(k1); v = Transpose<perm=[1,0,2]>(v1)
    s = MatMul(q, kt); p = Softmax<axis=-1>(s); o = MatMul(p, v); ot = Transpose<perm=[1,0,2]>(o)
    m = Reshape(ot, [0, -1, 32]); y = Transpose<perm=[1,0,2]>(m)
"""


def small(*shape):
    return np.random.default_rng(len(shape) + shape[-1]).standard_normal(shape).astype(np.float32) / 8


@pytest.mark.parametrize(
    ("body", "weights", "left"),
    [
        (PROJECTED + FOLDED, {f"small_{name}": (32, 32) for name in "qkv"}, "Attention"),
        (PROJECTED + KEYS_FIRST, {f"small_{name}": (32, 32) for name in "qkv"}, "Attention"),
        (EINSUM, {"wq": small(32, 4, 8), "wk": small(32, 4, 8)[::-1].copy()}, "Attention Reshape"),
        (SEQUENCE_FIRST, {"packed": (32, 96)}, "Attention"),
        (UNBOUND + DOTS + "s = Mul(dots, 0.5);" + SOFTMAX + MERGE, {"packed": (32, 96)}, "Attention"),
    ],
    ids=["heads in the batch", "keys first", "einsum", "sequence first", "transposed, then cut"],
)
def test_layouts_leave_no_transposes(body, weights, left):
    result = fused(graph(X, body, **weights))
    assert result.ops == ops(left)
    assert result.attributes("Attention")["num_heads"] == 4


@TARGETS
@pytest.mark.parametrize(
    "operands",
    [
        QKV.replace("[0, 0, 4, 8]); q = Transpose<perm=[0,2,1,3]>", "[0, 0, 8, 4]); q = Transpose<perm=[0,3,1,2]>"),
        heads("q") + heads("k") + heads("v", size=6),
        heads("q") + heads("k", 1) + heads("v", 1),
        heads("q") + heads("k", 1) + heads("v"),
        heads("q") + heads("k2", 2) + heads("v2", 2) + "k = Tile(k2, [1, 2, 1, 1]); v = Tile(v2, [1, 2, 1, 1]);",
        heads("q") + heads("k2", 2) + heads("v2", 2) + (repeated("k", "k2", 2) + repeated("v", "v2", 2))
        .replace(", [2])", ", [1])").replace("[1, 1, 2, 1, 1]", "[1, 2, 1, 1, 1]"),
        heads("q") + heads("k", source="memory") + heads("v", source="memory"),
        heads("q") + heads("k", source="common") + heads("v", source="common"),
        "q = Identity(W1x4x5x8);" + heads("k") + heads("v"),
        heads("q") + heads("k") + "v = Identity(k);",
    ],
    ids=[
        "heads split in another order", "narrower values", "one key head", "one key head but four value heads",
        "tiled heads", "groups in another order", "cross", "keys common to the batch", "learnt queries",
        "keys as values",
    ],
)  # fmt: skip
def test_unusual_operands_are_fused_rightly(operands, target):
    fused(block(inputs=X + ", float[B,L,32] memory, float[1,L,32] common", operands=operands), target=target)


@pytest.mark.parametrize("dims", ["S,8", "B,S,8", "2,5,8", "B,3,2,S,8", "B,1,8"])
def test_any_number_of_leading_axes(dims):
    rank = dims.count(",") + 1
    perm = [*range(rank - 2), rank - 1, rank - 2]
    body = f"kt = Transpose<perm={perm}>(k); s = MatMul(q, kt); p = Softmax<axis=-1>(s); y = MatMul(p, v)"
    fused(graph(", ".join(f"float[{dims}] {name}" for name in "qkv"), body))


def test_inputs_whose_sizes_have_different_names_may_still_broadcast():
    model = block(REAL + hiding("real"), inputs="float[K,M,32] x, int64[N,L] attention_mask", operands=PROJECTED)
    sizes = [{"K": 3}, {"N": 1}, {"L": 1}, {"K": 1}]
    assert "Where" not in fused(model, sizes=sizes).ops  # the mask is still read as one


def test_every_operand_may_have_sizes_of_its_own():
    inputs = "float[K,4,M,8] q, float[L,4,N,8] k, float[O,4,Q,8] v, float[C,1,D,E] b"
    model = graph(inputs, DOTS + "s = Add(dots, b);" + SOFTMAX + "y = MatMul(p, v)")
    fused(model, sizes=[{}, {"K": 1, "L": 1, "C": 1}, *({name: 1} for name in "KMLNOCDE")])


@pytest.mark.parametrize("groups", [2, 4])
def test_a_cache_whose_sizes_have_no_common_names(groups):
    inputs = f"float[K,M,32] x, float[C,1,1,1] b, float[L,{groups},N,8] past_key, float[O,{groups},Q,8] past_value"
    model = block("s = Add(dots, b);", inputs=inputs, operands=with_cache(groups))
    model.graph.input[1].type.tensor_type.shape.dim[3].dim_param = "D"
    fused(model, sizes=[{"D": 6}, {"D": 6, "C": 1}, {"D": 4, "M": 1}, {"D": 1}])


@pytest.mark.parametrize(
    ("groups", "size", "options", "operator"),
    [
        (4, 8, {}, "MultiHeadAttention"),
        (2, 8, {}, "GroupQueryAttention"),
        (1, 8, {}, "GroupQueryAttention"),
        (2, 4, {}, "Attention"),
        (2, 8, {"target": "onnx"}, "Attention"),
        (2, 8, {"target": "cuda"}, "Attention"),
    ],
)
def test_the_operator_appends_to_the_cache(groups, size, options, operator):
    inputs = CACHED.format(groups).replace(",8]", f",{size}]")
    result = fused(block(DECODER_MASK, inputs=inputs, operands=with_cache(groups, size), softmax=GUARDED), **options)
    assert {"past_key", "past_value"} < set(result.inputs(operator))
    assert result.ops["Transpose"] == 0


def test_groups_stay_repeated_where_the_opset_has_no_operator_for_them():
    model = block(DECODER_MASK, inputs=CACHED.format(2).replace(",8]", ",4]"), operands=with_cache(2, 4))
    assert fused(model, opset=18).ops["MultiHeadAttention"] == 1


@pytest.mark.parametrize(
    "operands",
    [
        re.sub(r"\((past_\w+), (\w+)\)", r"(\2, \1)", with_cache(4)),
        with_cache(4).replace("(past_value, v_new)", "(v_new, past_value)"),
        with_cache(4).replace("k_apart = Unsqueeze(y1", "turned = Neg(y1); k_apart = Unsqueeze(turned"),
    ],
    ids=["new before old", "values in another order", "changed after appending"],
)  # fmt: skip
def test_what_only_resembles_a_cache_stays_outside(operands):
    result = fused(block(DECODER_MASK, inputs=CACHED.format(4), operands=operands))
    assert "past_key" not in result.inputs("MultiHeadAttention")


@pytest.mark.parametrize("opset", [None, 18])
def test_a_cache_of_narrower_values(opset):
    operands = heads("q") + heads("k0") + heads("v0", size=6)
    operands += "k = Concat<axis=2>(past_key, k0); v = Concat<axis=2>(past_value, v0);"
    inputs = CACHED.format(4).replace("8] past_value", "6] past_value")
    fused(block(DECODER_MASK, inputs=inputs, operands=operands), opset=opset)


def test_groups_are_read_through_a_widening_cast():
    half = "hx = Cast<to=10>(x); hk = Reshape(hx, [0, 0, 4, 8]); ht = Transpose<perm=[0,2,1,3]>(hk);"
    half += "few = Slice(ht, [0], [2], [1]); rest = Slice(ht, [2], [4], [1]);"
    widened = repeated("kh", "few", 2) + repeated("vh", "rest", 2) + "k = Cast<to=1>(kh); v = Cast<to=1>(vh);"
    assert fused(block(operands=heads("q") + half + widened)).ops["Expand"] <= 1  # that of the lengths


def test_a_projection_with_another_reader_survives():
    result = fused(block(operands=PROJECTED + "y1 = Relu(k_biased);"))
    assert result.ops["MultiHeadAttention"] == 1


def test_scores_in_a_wider_type_stay_in_it():
    body = (
        "q = Cast<to=1>(x); kt = Transpose<perm=[0,2,1]>(q); big = Mul(q, 1e5); dots = MatMul(big, kt);"
        "s = Mul(dots, 1e-5); p = Softmax<axis=-1>(s); h = Cast<to=10>(p); y = MatMul(h, x)"
    )
    result = fused(graph("float16[B,S,8] x", body), tolerance=2e-3)
    assert result.ops == ops("Cast MultiHeadAttention Cast")


def mixing_heads(result, source):
    return (
        f"{result}1 = Transpose<perm=[0,2,3,1]>({source}); {result}2 = MatMul({result}1, W4x4);"
        f"{result} = Transpose<perm=[0,3,1,2]>({result}2);"
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"softmax": "p = Softmax<axis=2>(s);"}, "another axis"),
        ({"softmax": "p = Softmax<axis=1>(s);"}, "another axis"),
        ({"softmax": SOFTMAX + "y1 = Identity(p);"}, "an output"),
        ({"softmax": SOFTMAX + "y1 = ReduceMean(p, [1]);"}, "also read by ReduceMean"),
        ({"softmax": "r = Softmax<axis=-1>(s); p = Mul(r, r);"}, "changes its probabilities"),
        ({"softmax": "r = Softmax<axis=-1>(s); p = Sqrt(r);"}, "see Sqrt"),
        ({"softmax": GUARDED.replace("0.0", "0.5")}, "see Where"),
        ({"softmax": REAL + "r = Softmax<axis=-1>(s); p = Where(real, r, 0.5);"}, "changes its probabilities"),
        ({"softmax": CAUSAL + "r = Softmax<axis=-1>(s); p = Where(earlier, r, 0.0);"}, "by query and by key"),
        ({"softmax": "r = Softmax<axis=-1>(s); t = ReduceSum(r, [2]); p = Div(r, t);"}, "also read by ReduceSum"),
        ({"softmax": "r = Softmax<axis=-1>(s); p = Div(2.0, r);"}, "see Div"),
        ({"softmax": mixing_heads("m", "s") + "r = Softmax<axis=-1>(m);" + mixing_heads("p", "r")}, "from weights"),
        ({"scores": "s = Relu(dots);"}, "come from Relu"),
        ({"scores": "s = Clip(dots, -0.5, 0.5);"}, "clips the scores"),
        ({"scores": "s = Clip(dots, -3e38, 0.5);"}, "clips the scores"),
        ({"scores": "s = Max(dots, 0.1);"}, "clips the scores"),
        ({"scores": "s = Mul(dots, 1e-32);"}, "scale is out of range"),
        ({"scores": "s = Mul(dots, dots);"}, "cannot be proved to be a mask"),
        ({"scores": "a = Add(dots, W4x1x1); s = Tanh(a);"}, "caps the mask"),
        ({"scores": "t = Tanh(dots); s = Mul(t, -2.0);"}, "cap is negative"),
        ({"scores": "t = Tanh(dots); s = Mul(t, P4x1x1);"}, "cannot go into Q"),
        ({"scores": "i = Cast<to=7>(dots); s = Cast<to=1>(i);"}, "not a MatMul"),
        ({"scores": REAL + "s = Where(real, dots, -2.0);"}, "without masking"),
        ({"scores": REAL + "s = Where(real, dots, 0.0);"}, "cannot be proved to be a mask"),
        ({"scores": REAL + "w = Where(real, dots, -1e4); s = Mul(w, 1e-4);"}, "too weak"),
        ({"scores": REAL + "w = Where(real, dots, -1e4); s = Mul(w, -1.0);"}, "flips the sign"),
        ({"scores": "s = Transpose<perm=[0,3,2,1]>(dots);", "inputs": "float[B,4,32] x"}, "not summed over the keys"),
    ],
)
def test_near_misses_are_left_with_a_reason(changes, reason):
    assert reason in refusal(block(**{"inputs": MASKED, **changes}))


def test_target_and_options_explain_themselves():
    assert "disabled" in refusal(block(), disable=["attention"])
    assert "opset 23" in refusal(block(), target="onnx", opset=20)
    body = "kt = Transpose<perm=[0,2,1]>(x); s = MatMul(x, kt); p = Softmax<axis=-1>(s); y = MatMul(p, x)"
    assert "no Attention kernel for double" in refusal(graph("double[B,S,8] x", body))


@pytest.mark.parametrize(
    "body",
    [
        "s = MatMul(x, z); p = Softmax<axis=-1>(s); y = MatMul(p, w)",
        "kt = Transpose<perm=[0,2,1]>(x); s = MatMul(x, kt); p = Softmax<axis=-1>(s); y = MatMul(p, z)",
    ],
    ids=["query", "values"],
)
def test_a_vector_is_not_an_operand_of_attention(body):
    assert optimized(graph("float[B,8,8] x, float[8] z, float[8,4] w", body)).ops["Softmax"] == 1


def test_a_router_is_no_attention_block():
    result = optimized(graph(X, "s = MatMul(x, W32x4); p = Softmax<axis=-1>(s); y = MatMul(p, W4x8)"))
    assert (result.blocks.fused, result.blocks.left) == (0, ())


STANDARD = "o{} = Attention<{}>(q, k, v{}); ot = Transpose<perm=[0,2,1,3]>(o); y = Reshape(ot, [0, 0, -1])"
FULL_MASK = REAL + "flipped = Transpose<perm=[0,1,3,2]>(real); same = Equal(real, flipped);"


@TARGETS
@pytest.mark.parametrize(
    "body",
    [
        QKV + STANDARD.format("", "is_causal=1", ""),
        QKV + STANDARD.format("", "scale=2.0, softcap=0.5", ""),
        QKV + FULL_MASK + STANDARD.format("", "scale=1.0", ", same"),
        QKV + FULL_MASK + "f = Cast<to=1>(same);" + STANDARD.format("", "is_causal=1", ", f"),
        heads("q") + heads("k", 2) + heads("v", 2) + STANDARD.format("", "scale=1.0", ""),
        QKV + STANDARD.format(", y1, y2", "is_causal=1", ', "", past_key, past_value'),
        heads("q") + heads("k0") + heads("v0") + "k = Concat<axis=2>(past_key, k0); v = Concat<axis=2>(past_value, v0);"
        + STANDARD.format("", "is_causal=1", ""),
    ],
    ids=["causal", "capped", "boolean mask", "causal and bias", "groups", "own cache", "causal from the first key"],
)  # fmt: skip
def test_the_standard_operator_as_input(body, target):
    inputs = MASKED + ", float[B,4,P,8] past_key, float[B,4,P,8] past_value"
    result = fused(graph(inputs, body, 23), target=target)
    assert result.rules["attention"] == 1
    assert result.ops["Transpose"] <= 1  # that of the mask


def test_the_standard_operator_stays_when_its_scores_are_read():
    model = graph(X, QKV + STANDARD.format(", y1, y2, y3", "qk_matmul_output_mode=3", ""), 23)
    assert "attention" not in optimized(model).rules


@pytest.mark.parametrize(("mask", "lifted"), [("float[5,5]", True), ("float[5,3]", False), ("float[5,1]", False)])
def test_the_standard_operator_stays_with_a_mask_that_it_pads(mask, lifted):
    text = f"g (float[B,2,5,8] x, {mask} bias) => (float[B,2,5,8] y) {{ y = Attention(x, x, x, bias) }}"
    assert ("attention" in rewritten(model_of(text, 24)).rules) == lifted


def test_the_standard_operator_stays_with_an_integer_mask():
    text = "g (float[B,2,5,8] x, int32[5,5] bias) => (float[B,2,5,8] y) { y = Attention(x, x, x, bias) }"
    assert "attention" not in rewritten(model_of(text, 23)).rules


def test_a_block_in_a_branch():
    body = (QKV + DOTS + "s = Mul(dots, 0.5);" + SOFTMAX + MERGE).replace("y =", "inner =").replace(";", "\n")
    branches = f"then_branch = a () => (float[B,S,32] inner) {{ {body} }}, else_branch = b () => (float[B,S,32] e)"
    model = graph(X + ", bool flag", f"y = If <{branches} {{ e = Neg(x) }}> (flag)")
    feeds = [feeds_for(model, sizes) | {"flag": np.array(flag)} for sizes in SIZES for flag in (True, False)]
    fused(model, feeds=feeds)


def test_a_block_after_a_loop():
    body = "b (int64 i, bool c, float[B,S,32] a) => (bool d, float[B,S,32] e) { d = Identity(c) e = Tanh(a) }"
    operands = f"x = Loop(2, true, start) <body = {body}>;" + QKV
    fused(block(REAL + hiding("real"), inputs=MASKED.replace("] x", "] start"), operands=operands))


def test_groups_with_a_bias_after_a_past():
    inputs = CACHED.format(2) + ", float[B,4,1,T] slopes"
    causal = DECODER_MASK.replace("s = Add(dots", "sloped = Add(dots, slopes); s = Add(sloped")
    assert fused(block(causal, inputs=inputs, operands=with_cache(2))).ops["GroupQueryAttention"] == 1
    # Unless it is causal, that operator refuses a batch of several tokens after a past.
    assert fused(block("s = Add(dots, slopes);", inputs=inputs, operands=with_cache(2))).ops["Attention"] == 1
