import numpy as np
import onnx
import pytest
from harness import EXPORTS, SIZES, codes, feeds_for, model_of, optimized, rewritten, session_of

from optimize_model import FusionOptions, VerificationError, optimize
from optimize_model.graph.rule import RuleSet
from optimize_model.passes import table
from optimize_model.passes.quantize import rounding

INT8 = FusionOptions(quantize="int8")
NOISE = 0.04  # of a few 8-bit products, relative to the largest result
TARGETS = ["cpu", "cuda", "onnx"]
PRODUCTS = ("MatMul", "Gemm")
# A cache makes a model a decoder.
CACHE = (", float[B,2,P,4] past_key", ", float[B,2,P,4] present_key", "present_key = Neg(past_key)")


def graph(body, inputs="float[B,S,40] x", outputs="float[B,S,24] y", decoder=False, **weights):
    more = CACHE if decoder else ("", "", "")
    return model_of(f"g ({inputs}{more[0]}) => ({outputs}{more[1]}) {{ {body} {more[2]} }}", **weights)


def quantized(model, tolerance=NOISE, **options):
    return optimized(model, tolerance=tolerance, quantize="int8", **options)


def matrices(model):
    """The element types of the weights that are at least half as large as the largest."""
    sizes = [np.prod(weight.dims) for weight in model.graph.initializer]
    large = [weight for weight, size in zip(model.graph.initializer, sizes) if 2 * size >= max(sizes)]
    return [onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).name for weight in large]


@pytest.mark.parametrize(
    ("target", "scheme", "operator", "bias_nodes"),
    [
        ("cpu", None, "MatMulIntegerToFloat", 1),
        ("cpu", "int8-batch", "DynamicQuantizeMatMul", 0),
        ("cpu", "int8-block32", "MatMulNBits", 0),
        ("cuda", None, "MatMulNBits", 1),
        ("cuda", "int8-batch", "MatMulNBits", 1),
        ("onnx", None, "MatMulInteger", 1),
        ("onnx", "int8-block32", "DequantizeLinear", 1),
        ("web", None, "MatMulIntegerToFloat", 1),
        ("web", "int8-block32", "MatMul", 1),
    ],
)
def test_each_target_gets_an_operator_that_it_has(target, scheme, operator, bias_nodes):
    result = quantized(graph("p = MatMul(x, w) y = Add(p, b)", w=(40, 24), b=(24,)), target=target, scheme=scheme)
    assert (result.ops[operator], result.ops["Add"]) == (1, bias_nodes)
    assert matrices(result.model) in (["int8"], ["uint8"])
    assert target != "onnx" or {node.domain for node in result.model.graph.node} == {""}


def test_below_the_opset_of_blocks_a_weight_is_quantized_by_column():
    model = graph("y = MatMul(x, w)", w=(40, 24))
    assert quantized(model, target="onnx", scheme="int8-block32").model.opset_import[0].version >= 21
    assert "MatMulInteger" in quantized(model, target="onnx", scheme="int8-block32", opset=18).ops


@pytest.mark.parametrize("decoder", [False, True])
@pytest.mark.parametrize(
    ("body", "dims"),
    [("y = Gemm(x, w, b)", (40, 24)), ("y = Gemm<transB=1>(x, w, b)", (24, 40)), ("y = MatMul(x, w)", (40, 24))],
)
def test_matrices_of_tokens(body, dims, decoder):
    model = graph(body, "float[S,40] x", "float[S,24] y", decoder, w=dims, b=(1, 24))
    result = quantized(model, sizes=[*SIZES, {"S": 0}])
    assert not any(result.ops[name] for name in PRODUCTS)


def test_the_shifted_windows_of_an_image_model_do_not_make_it_a_decoder():
    result = rewritten(EXPORTS / "swin-optimum-eager-op18.onnx", quantize="int4")
    assert "int4-for-decoders" in result.codes and not result.ops["MatMulNBits"]


@pytest.mark.parametrize(("scheme", "operator"), [("int8-batch", "DynamicQuantizeLinear"), (None, "ReduceMax")])
def test_products_of_one_input_round_it_once(scheme, operator):
    model = graph("a = MatMul(x, u) b = MatMul(x, v) y = Max(a, b)", "float[B,S,64] x", u=(64, 24), v=(64, 24))
    result = quantized(model, scheme=scheme)
    assert (result.ops[operator], result.ops["MatMulIntegerToFloat"], result.ops["MatMul"]) == (1, 2, scheme is None)


def test_sums_do_not_saturate_without_vnni():
    """The worst case for 16 bits: neighbouring activations and weights all at the end of their range."""
    model = graph("y = MatMul(x, w)", w=np.ones((40, 24), np.float32) * np.float32([1, -1] * 12))
    result = quantized(model, tolerance=1e-5, feeds=[{"x": np.ones((1, 5, 40), np.float32)}])
    stored = next(onnx.numpy_helper.to_array(w) for w in result.model.graph.initializer if len(w.dims) == 2)
    assert 2 * 255 * np.abs(stored.astype(int)).max() < 2**15


@pytest.mark.parametrize("target", TARGETS)
def test_each_column_keeps_its_own_precision(target, monkeypatch):
    monkeypatch.setattr(rounding, "_WEIGHTS_AT_ONCE", 5 * 40)
    weight = np.random.default_rng(0).standard_normal((40, 24), np.float32) * np.logspace(-12, 11, 24, dtype=np.float32)
    weight[:, 3] = 0
    result = rewritten(graph("y = MatMul(x, w)", w=weight), target, quantize="int8")
    (read_back,) = session_of(result.model).run(None, {"x": np.eye(40, dtype=np.float32)[None]})
    assert np.all(np.abs(read_back[0] - weight) <= np.ptp(weight, axis=0) / 128)


@pytest.mark.parametrize("target", TARGETS)
def test_half_precision(target):
    weight = (np.random.default_rng(0).standard_normal((40, 24)) / 50).astype(np.float16)
    result = quantized(graph("y = MatMul(x, w)", "float16[B,S,40] x", "float16[B,S,24] y", w=weight), target=target)
    assert matrices(result.model) in (["int8"], ["uint8"])


TIED = "e = Gather(table, input_ids) h = Tanh(e) t = Transpose(table) y = MatMul(h, t)"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("decoder", [False, True])
def test_a_tied_table_is_stored_once(target, decoder):
    result = quantized(graph(TIED, "int64[B,S] input_ids", "float[B,S,50] y", decoder, table=(50, 264)), target=target)
    assert matrices(result.model) in (["int8"], ["uint8"])


def with_transposed_copy(decoder=False, change=0.0, reader="h = Tanh(e)"):
    table = np.random.default_rng(0).standard_normal((50, 264), np.float32) / 8
    copy = table.T.copy()
    copy[-1, -1] += change
    body = f"e = Gather(table, input_ids) {reader} y = MatMul(h, copy)"
    return graph(body, "int64[B,S] input_ids", "float[B,S,50] y", decoder, table=table, copy=copy)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("decoder", [False, True])
def test_a_transposed_copy_of_the_table_is_tied_to_it(target, decoder):
    assert matrices(quantized(with_transposed_copy(decoder), target=target).model) in (["int8"], ["uint8"])


def test_a_copy_stays_if_it_differs_or_the_table_is_needed_as_floats():
    assert len(matrices(quantized(with_transposed_copy(change=1e-3)).model)) == 2
    also_floats = with_transposed_copy(reader="m = ReduceMean(e) s = Mul(table, m) p = ReduceMax(s) h = Add(e, p)")
    assert sorted(matrices(quantized(also_floats).model)) == ["float32", "int8"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("decoder", [False, True])
def test_branches_share_a_weight(target, decoder):
    body = """y = If(flag) <
        then_branch = a () => (float[B,S,24] p) { p = MatMul(x, w) },
        else_branch = b () => (float[B,S,24] q) { n = Abs(x) q = MatMul(n, w) }>"""
    model = graph(body, "float[B,S,256] x, bool flag", decoder=decoder, w=(256, 24))
    feeds = [feeds_for(model, SIZES[2]) | {"flag": np.array(flag)} for flag in (True, False)]
    assert matrices(quantized(model, feeds=feeds, target=target).model) in (["int8"], ["uint8"])


def test_a_weight_that_is_also_part_of_a_packed_one():
    body = "both = Concat<axis=1>(u, v) p = MatMul(x, both) q = MatMul(z, u)"
    model = graph(body, "float[S,200] x, float[S,200] z", "float[S,56] p, float[S,24] q", u=(200, 24), v=(200, 32))
    assert matrices(quantized(model).model) == ["int8", "int8"]


def test_only_the_vocabulary_is_a_quantized_table():
    body = "e = Gather(table, input_ids) p = Gather(places, position_ids) y = Mul(e, p)"
    model = graph(body, "int64[B,S] input_ids, int64[B,S] position_ids", table=(50, 24), places=(40, 24))
    result = quantized(model, tolerance=0.01)
    assert sorted(matrices(result.model)) == ["float32", "int8"]
    feeds = {"input_ids": np.array([[-1, 49]]), "position_ids": np.array([[0, 0]])}
    (rows,) = session_of(result.model).run(None, feeds)[0]
    np.testing.assert_array_equal(*rows)
    with pytest.raises(Exception, match="out of data bounds"):
        session_of(result.model).run(None, feeds | {"input_ids": np.array([[50, 0]])})


@pytest.mark.parametrize(
    ("body", "dims", "reason"),
    [
        ("y = Gemm<alpha=2.0>(x, w)", (40, 24), "it scales or transposes"),
        ("y = Gemm<transA=1>(x, w)", (40, 24), "it scales or transposes"),
        ("p = MatMul(x, w) y = Mul(p, w)", (40, 24), "Mul 'y' needs the same weight"),
        ("p = MatMul(x, w) y = Gemm<transB=1>(p, w)", (40, 24), "needs the same weight"),
        ("y = MatMul(x, w)", (40, 2), None),
        ("y = MatMul(x, x)", (1,), None),
    ],
)
def test_what_stays_float_is_exact_and_reported(body, dims, reason):
    result = quantized(graph(body, "float[40,40] x", "float[?,?] y", w=dims), tolerance=1e-5)
    assert "nothing-to-quantize" in result.codes
    assert [reason in note for note in result.notes if "not quantized" in note] == ([True] if reason else [])


def test_double_precision_and_overridable_weights_stay():
    model = graph("y = MatMul(x, w)", "double[S,40] x", "double[S,24] y", w=np.ones((40, 24)))
    assert "computes in double" in quantized(model, tolerance=1e-9).notes[1]
    model = graph("y = MatMul(x, w)", "float[B,S,40] x, float[40,24] w", w=(40, 24))
    assert quantized(model, tolerance=1e-6).ops == {"MatMul": 1}


def attention(call, inputs="", outputs="", width=96, **options):
    inputs = f"float[B,S,32] x, int32[B,S] mask{inputs}"
    return graph(call, inputs, f"float[B,S,?] y{outputs}", w=(32, width), b=(width,), **options)


MASKED = "y = ms.Attention<num_heads=2, scale=0.1, unidirectional=%d, mask_filter_value=-1e30>(x, w, b, mask)"


@pytest.mark.parametrize(
    ("model", "target", "operator"),
    [
        (attention(MASKED % 0), "cpu", "MultiHeadAttention"),
        (attention(MASKED % 0), "cuda", "MultiHeadAttention"),
        (attention(MASKED % 1), "cpu", "MultiHeadAttention"),
        (
            attention('y = ms.Attention<num_heads=2>(x, w, b, mask, "", scores)', ", float[1,2,S,S] scores"),
            "cpu",
            "MultiHeadAttention",
        ),
        (
            attention("y = ms.Attention<num_heads=2, qkv_hidden_sizes=[32,32,16]>(x, w, b)", width=80),
            "cpu",
            "MultiHeadAttention",
        ),
        (
            attention("y, kept = ms.Attention<num_heads=2>(x, w, b)", outputs=", float[2,B,2,S,16] kept"),
            "cpu",
            "Attention",
        ),
    ],
    ids=["plain", "cuda", "causal", "bias", "uneven", "cache"],
)
def test_attention_stays_one_operator(model, target, operator):
    result = quantized(model, target=target)
    assert [name for name in result.ops if "Attention" in name] == [operator]
    assert (matrices(result.model) == ["float32"]) == (operator == "Attention")


def test_a_mask_of_starts_and_ends_is_left():
    model = graph(
        "y = ms.Attention<num_heads=2>(x, w, b, n)",
        "float[1,S,32] x, int32[2] n",
        "float[1,S,32] y",
        w=(32, 96),
        b=(96,),
    )
    assert "start positions" in rewritten(model, quantize="int8").notes[1]


@pytest.mark.parametrize(
    ("name", "target", "flags"),
    [
        ("bert-optimum-eager-op14", "cpu", {}),
        ("bert-dynamo-sdpa-op20", "cpu", {"remove_padding": True}),
        ("bert-dynamo-sdpa-op20", "cuda", {"float16": True}),
        ("bert_classifier-optimum-sdpa-op18", "onnx", {}),
        ("llama-optimum-sdpa-op18", "cpu", {"last_token_logits": True}),
        ("gpt2-optimum-eager-op14", "onnx", {}),
        ("bart-optimum-sdpa-op18-decoder_merged", "cpu", {}),
    ],
)
def test_exports_shrink_and_stay_fused(name, target, flags, tmp_path):
    source, once, twice = EXPORTS / f"{name}.onnx", tmp_path / "once.onnx", tmp_path / "twice.onnx"
    options = FusionOptions(quantize="int8", **flags)
    result = optimize(source, once, target=target, options=options, require_fused=True)
    assert result.verification.status == "unverified" and result.verification.largest_difference < 0.1
    assert "on average" in result.verification.reason
    assert weight_bytes(once) < 0.6 * weight_bytes(source)  # at these widths, scales and padding count
    again = optimize(once, twice, target=target, options=INT8, verify=False)
    assert "--quantize" in result.changes and not again.changes
    assert "nothing-to-quantize" in codes(again) and weight_bytes(twice) == pytest.approx(weight_bytes(once), abs=64)


def weight_bytes(path):
    return sum(onnx.numpy_helper.to_array(weight).nbytes for weight in onnx.load(path).graph.initializer)


def test_a_model_that_int8_ruins_is_not_written(tmp_path):
    """One huge activation, whose weights are zero, takes the whole range."""
    weight = np.random.default_rng(0).standard_normal((40, 24), np.float32)
    weight[0] = 0
    model = graph("h = Add(x, b) y = MatMul(h, w)", w=weight, b=np.float32([1e4] + [0] * 39))
    np.savez(samples := tmp_path / "x.npz", x=np.random.default_rng(1).standard_normal((2, 5, 40), np.float32))
    with pytest.raises(VerificationError, match=r"on average.*try without --quantize"):
        optimize(model, tmp_path / "out.onnx", options=INT8, sample_inputs=samples)
    assert list(tmp_path.iterdir()) == [samples]


def test_int8_does_not_hide_a_faulty_rewrite(monkeypatch):
    faulty = RuleSet()
    faulty.on("Tanh", name="faulty")(lambda g, node: g.Softsign(g.Mul(node.inputs[0], g.scalar(2, node.inputs[0]))))
    monkeypatch.setattr(table, "SAVINGS", faulty)
    with pytest.raises(VerificationError, match="the first rewrite that breaks it is faulty"):
        optimize(graph("h = MatMul(x, w) y = Tanh(h)", w=(40, 24)), options=INT8, strict=True)


def test_norms_beside_integer_products_stay_plain_on_the_cpu_only():
    body = "p = MatMul(x, w) s = Add(p, x) y = LayerNormalization(s, gain)"
    model = graph(body, outputs="float[B,S,40] y", w=(40, 40), gain=(40,))
    assert {"Sum", "LayerNormalization"} <= set(quantized(model).ops)
    for others in ({"target": "cuda"}, {"enable": ["skip-layer-norm"]}):
        assert "SkipLayerNormalization" in quantized(model, **others).ops


@pytest.mark.parametrize(
    ("pattern", "types"), [("sec*d", ["float32", "int8"]), ("head", ["float32", "int8"]), ("third", ["int8", "int8"])]
)
def test_keep_float_names_a_weight_or_a_node(pattern, types):
    model = graph("h = MatMul(x, first) t = Tanh(h) [my_head] y = MatMul(t, second)", first=(40, 40), second=(40, 24))
    result = quantized(model, keep_float=[pattern])
    assert sorted(matrices(result.model)) == types
    assert ("keep-float-unmatched" in result.codes) == (pattern == "third")
