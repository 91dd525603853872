"""Conversion to float16. The CPU provider computes most of it in float32, so `assert_fits` reads every value."""

import sys

import numpy as np
import onnx
import pytest
from harness import EXPORTS, all_nodes, feeds_for, model_of, rewritten, session_of, verified
from small_graphs import graph

from optimize_model import FusionOptions, optimize

HALF, SINGLE = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
INT32 = onnx.TensorProto.INT32
SIZE = {"B": 2, "S": 9, "P": 3}


def types_of(model):
    graphs = [model.graph, *(found.g for node in all_nodes(model.graph) for found in node.attribute if found.g.node)]
    infos = (info for body in graphs for info in (*body.input, *body.output, *body.value_info))
    stored = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    return {info.name: info.type.tensor_type.elem_type for info in infos} | stored


def computes_in(model, op_type):
    types = types_of(model)
    return [types[node.output[0]] for node in all_nodes(model.graph) if node.op_type == op_type]


def assert_fits(model, feed):
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    exposed.graph.output.extend(info for info in model.graph.value_info if info.type.tensor_type.elem_type == HALF)
    assert all(np.isfinite(value).all() for value in session_of(exposed).run(None, feed))


def assert_no_cast_pairs(model):
    casts = [node for node in all_nodes(model.graph) if node.op_type == "Cast"]
    types = types_of(model)
    floats = {node.output[0] for node in casts if types[node.output[0]] in (HALF, SINGLE)}
    assert not [node.name for node in casts if node.input[0] in floats and types[node.output[0]] in (HALF, SINGLE)]


def halved(inputs, body, opset=18, **options):
    model = graph(inputs, body, opset)
    result = verified(model, "cpu", float16=True, **options)
    assert_no_cast_pairs(result.model)
    return result


def kept(result):
    return " ".join(note for note in result.notes if note.startswith("kept in float32"))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("bert-optimum-eager-op14", "cpu"),
        ("bert-dynamo-sdpa-op23", "onnx"),
        ("bert_mean_pooled-torchscript-sdpa-op17", "cuda"),
        ("bart-optimum-sdpa-op18-decoder_merged", "cuda"),
        ("gemma2-optimum-eager-op18", "cuda"),
        ("t5-optimum-eager-op18-decoder_with_past", "cuda"),
    ],
)
@pytest.mark.parametrize("io", [False, True])
def test_exports_become_half_precision(name, target, io):
    source = EXPORTS / f"{name}.onnx"
    original, model = onnx.load(source), verified(source, target, float16=True, float16_io=io).model
    assert {tensor.data_type for tensor in model.graph.initializer if np.prod(tensor.dims) > 256} - {INT32} == {HALF}
    assert_no_cast_pairs(model)
    for before, after in zip(
        (*original.graph.input, *original.graph.output), (*model.graph.input, *model.graph.output)
    ):
        if io and before.type.tensor_type.elem_type == SINGLE:
            before.type.tensor_type.elem_type = HALF
        assert after == before


def large_in_the_middle():
    """The weights are ordinary, so only a run shows that the gated product reaches 1e5."""
    rng = np.random.default_rng(0)
    return model_of(
        """g (float[B,S,16] x) => (float[B,S,16] y) {
            [first] a = MatMul(x, up)
            [gate] b = MatMul(x, gates)
            [product] c = Mul(a, b)
            [down] d = MatMul(c, narrow)
            [residual] e = Add(d, x)
            [norm] f = LayerNormalization(e, gain)
            [last] y = MatMul(f, out)
        }""",
        **{name: (rng.standard_normal((16, 32)) * 50).astype(np.float32) for name in ("up", "gates")},
        narrow=(32, 16),
        gain=(16,),
        out=(16, 16),
    )


def test_activations_near_1e5_stay_float32_and_are_named():
    model = large_in_the_middle()
    result = verified(model, "cpu", float16=True)
    assert [
        name for name in ("first", "gate", "product", "down", "residual", "norm", "last") if f"'{name}'" in kept(result)
    ] == ["product", "down", "residual", "norm"]
    assert computes_in(result.model, "MatMul") == [HALF, HALF, SINGLE, HALF]
    assert_fits(result.model, feeds_for(model, SIZE))
    assert_no_cast_pairs(result.model)


def test_without_a_runtime_the_report_says_that_nothing_was_measured(monkeypatch):
    model = large_in_the_middle()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        result = optimize(model, options=FusionOptions(float16=True), verify=False)
    assert any("not measured" in note and "not installed" in note for note in result.notes)
    with pytest.raises(AssertionError):
        assert_fits(result.model, feeds_for(model, SIZE))


def test_the_users_samples_are_measured_too(tmp_path):
    model, samples = graph("float[B,4] x", "a = MatMul(x, W4x4); y = Tanh(a)"), tmp_path / "samples.npz"
    np.savez(samples, x=np.full((1, 4), 1e6, np.float32))
    for given, wanted in ((None, HALF), (samples, SINGLE)):
        result = optimize(model, options=FusionOptions(float16=True), sample_inputs=given)
        assert computes_in(result.model, "MatMul") == [wanted]


def test_an_output_that_would_overflow_keeps_its_type():
    result = halved("float[B,4] x", "a = MatMul(x, W4x4); y = Mul(a, 1e6); y2 = Tanh(a)", float16_io=True)
    assert [info.type.tensor_type.elem_type for info in result.model.graph.output] == [SINGLE, HALF]
    assert any("still in float32" in note and "'y'" in note for note in result.notes)


def test_tiny_activations_stay_float32():
    result = halved("float[B,4] x", "a = Mul(x, 1e-4); b = Tanh(a); c = Mul(a, b); y = MatMul(c, W4x4)")
    assert computes_in(result.model, "MatMul") == [SINGLE]


def test_an_epsilon_still_prevents_a_division_by_zero():
    body = "a = MatMul(x, W4x4); n = ReduceL2(a, [1]); c = Clip(n, 1e-12); q = Div(a, c); y = MatMul(q, W4x4)"
    model = halved("float[B,4] x", body).model
    assert computes_in(model, "MatMul") == [HALF, HALF]
    assert_fits(model, {"x": np.zeros((1, 4), np.float32)})


def test_angles_keep_their_digits():
    body = """p = Cast<to = 1>(position_ids); u = Unsqueeze(p, [2]); a = MatMul(u, P1x4); c = Cos(a)
        h = MatMul(x, W4x4); y = Mul(h, c)"""
    inputs = "int64[B,S] position_ids, float[B,S,4] x"
    model = halved(inputs, body).model
    feed = {"position_ids": np.array([[4001, 9003]]), "x": np.ones((1, 2, 4), np.float32)}
    (want,), (got,) = (session_of(version).run(None, feed) for version in (graph(inputs, body), model))
    np.testing.assert_allclose(got, want, atol=0.01)
    assert computes_in(model, "Cos") == [SINGLE]


ATTENTION = (
    "k = Transpose<perm = [0, 1, 3, 2]>(q); s = MatMul(q, k); a = Add(s, bias); p = Softmax(a); y = MatMul(p, v)"
)
HEADS = "float[B,2,S,8] x, float[B,2,S,8] v"


@pytest.mark.parametrize("disable", [[], ["attention"]])
@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize(
    ("given", "bias", "hiding"),
    [
        ("float", "bias = Identity(given)", np.finfo(np.float32).min),
        ("bool", "bias = Where(given, -3.4e38, 0.0)", True),
    ],
)
def test_a_row_with_every_key_masked_stays_finite(given, bias, hiding, target, disable):
    model = graph(f"{HEADS}, {given}[B,1,S,S] given", f"q = Tanh(x); {bias}; {ATTENTION}")
    result = rewritten(model, target, float16=True, disable=disable)
    feed = feeds_for(model, SIZE)
    feed["given"][:, :, :, 0] = 0
    feed["given"][:, :, 0], feed["given"][:, :, :, 1] = hiding, hiding
    assert_fits(result.model, feed)
    (want,), (got,) = (session_of(version).run(None, feed) for version in (model, result.model))
    np.testing.assert_allclose(got[:, :, 1:], want[:, :, 1:], atol=0.02)
    assert bool(kept(result)) == bool(disable)


@pytest.mark.parametrize(("factor", "wanted"), [(0.5, HALF), (100.0, SINGLE)])
def test_attention_whose_scores_would_overflow_stays_float32(factor, wanted):
    body = f"m = Mul(x, {factor}); q = Relu(m); bias = Identity(W1x2x1x1); {ATTENTION}"
    result = halved(HEADS, body)
    assert computes_in(result.model, "MultiHeadAttention") == [wanted]


BODIES = {
    "If": """c = Cast<to = 9>(n)
        r = If<then_branch = t () => (float[B,4] a) { a0 = MatMul(h, w) a1 = Mul(a0, f) a = Mul(a1, f) },
               else_branch = e () => (float[B,4] b) { b = Neg(h) }>(c)""",
    "Loop": """r = Loop<body = b (int64 i, bool go, float[B,4] s) => (bool on, float[B,4] a) {
        on = Identity(go) t = Tanh(s) a0 = MatMul(t, w) a1 = Mul(a0, f) a = Mul(a1, f) }>(n, "", h)""",
    "Scan": """r = Scan<num_scan_inputs = 1, scan_output_axes = [0], body = b (float[4] s) => (float[4] a) {
        a0 = MatMul(s, w) a1 = Mul(a0, f) a = Mul(a1, f) }>(h)""",
}


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize(("factor", "wanted"), [(0.7, HALF), (400, SINGLE)])
def test_bodies_are_measured_and_converted(kind, factor, wanted):
    text = f"g (float[B,4] x, int64 n) => (float[B,4] y) {{ h = Tanh(x) {BODIES[kind]} y = Abs(r) }}"
    model = model_of(text, w=(4, 4), f=np.float32(factor) * np.array([1, 1.1, 1.2, 1.3], np.float32))
    result = verified(model, "cpu", float16=True)
    assert computes_in(result.model, kind) == [wanted]
    assert computes_in(result.model, "Abs") == [wanted]
    assert_no_cast_pairs(result.model)


def test_data_that_is_only_passed_on_is_not_rounded():
    assert halved("float[B,4] x", "y = Transpose(x)").ops == {"Transpose": 1}


def test_an_operator_without_float16_keeps_its_inputs():
    body = 'a = Tanh(x); r = Resize(a, "", [1.0, 2.0]); c = Celu(r); y = MatMul(c, W8x4)'
    model = halved("float[B,4] x", body).model
    assert [*computes_in(model, "Resize"), *computes_in(model, "Celu")] == [HALF, SINGLE]


def test_a_weight_that_both_precisions_read_is_stored_once():
    text = """g (float[B,64] x) => (float[B,64] y, float[B,64] z) {
        y = MatMul(x, w) e = Mul(x, large) a = Abs(e) z = MatMul(a, w) }"""
    model = verified(model_of(text, w=(64, 64), large=np.float32(1e6)), "cpu", float16=True).model
    assert sorted(computes_in(model, "MatMul")) == [SINGLE, HALF]
    assert [list(tensor.dims) for tensor in model.graph.initializer].count([64, 64]) == 1


def test_a_half_precision_model_keeps_its_float32_parts():
    body = "a = MatMul(x, H4x4); b = Cast<to = 1>(a); c = Softplus(b); y = Cast<to = 10>(c)"
    assert computes_in(halved("float16[B,4] x", body).model, "Softplus") == [SINGLE]


@pytest.mark.parametrize(
    ("name", "dtype"), [("bert-dynamo-sdpa-op20", HALF), ("bert-optimum-eager-op14", onnx.TensorProto.BFLOAT16)]
)
def test_a_model_that_arrives_in_half_precision_is_fused(name, dtype):
    model = onnx.load(EXPORTS / f"{name}.onnx")
    narrow = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    attributes = [found for node in model.graph.node for found in node.attribute]
    for tensor in (*model.graph.initializer, *(found.t for found in attributes if found.HasField("t"))):
        if tensor.data_type == SINGLE:
            numbers = np.maximum(onnx.numpy_helper.to_array(tensor), -65504 if dtype == HALF else -3e38)
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(numbers).astype(narrow), tensor.name))
    for found in attributes:
        if found.name == "to" and found.i == SINGLE:
            found.i = dtype
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.elem_type = dtype
    result = verified(model) if dtype == HALF else rewritten(model, "cuda")  # the CPU cannot multiply bfloat16
    assert (result.blocks.fused, result.ops["BiasGelu"], result.ops["LayerNormalization"]) == (2, 2, 0)


@pytest.mark.parametrize(("offset", "wanted"), [(1.0, HALF), (500.0, SINGLE)])
def test_inexact_results_are_retried_with_more_float32(offset, wanted):
    """A large common offset leaves few digits for what the norm keeps."""
    body = f"""s = Sign(z); p = Abs(s); o = Mul(p, {offset}); a = Add(x, o); b = Add(a, z)
        n = LayerNormalization(b, W16); y = MatMul(n, W16x16)"""
    result = optimize(graph("float[B,S,16] x, float[B,S,16] z", body), options=FusionOptions(float16=True))
    assert result.verification.largest_difference < 0.02
    assert computes_in(result.model, "SkipLayerNormalization") == [wanted]
    assert any("lost too much accuracy" in note for note in result.notes) == (wanted == SINGLE)
