"""Verification passes what keeps the promise, fails what breaks it, and says when it could not tell."""

import sys
import weakref

import numpy as np
import onnx
import pytest
from harness import EXPORTS
from verifying import BERT, GPT2, check, model, unary

from optimize_model.runtime import session as runtime


@pytest.mark.parametrize(
    ("factor", "other", "status"),
    [(3000.0, 3000.0003, "passed"), (1.0, 1.0005, "failed")],
    ids=["as noisy as the original", "the original is steady"],
)
def test_only_the_originals_own_noise_excuses_a_difference(factor, other, status):
    pair = (unary(f"k = Constant<value_float={k}>() a = Mul(x, k) y = Sin(a)") for k in (factor, other))
    verdict = check(*pair)
    assert verdict.status == status and verdict.largest_difference > 2e-4
    assert ("rounding alone" in verdict.reason) == (status == "passed")


@pytest.mark.parametrize("path", [BERT, GPT2], ids=lambda path: path.stem)
def test_a_model_does_not_differ_from_itself(path):
    result = check(path, path)
    assert (result.status, result.largest_difference, result.where) == ("passed", 0, "CPU")


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        ("k = Constant<value_float=1.0001>() y = Mul(x, k)", "passed", ""),
        ("k = Constant<value_float=1.0003>() y = Mul(x, k)", "failed", "'y' differs by 3.0e-04"),
        ("y = Transpose(x)", "failed", "has shape"),
        ("r = Sqrt(x) y = Mul(r, r)", "failed", "not finite"),
        ("y = Unknown(x)", "failed", "does not load"),
        ("s = Constant<value_ints=[1,-1]>() r = Reshape(x, s) y = Add(r, x)", "failed", "does not run on"),
    ],
)
def test_verdicts(body, status, reason):
    result = check(unary("y = Identity(x)"), unary(body))
    assert result.status == status and reason in result.reason and "\n" not in result.reason


@pytest.mark.parametrize(
    "text",
    [
        "(float[B,N] z) => (float[B,N] y) { y = Neg(z) }",
        "(float[B,N] x) => (float[B,N] z) { z = Neg(x) }",
        "(float[B,M] x) => (float[B,M] y) { y = Neg(x) }",
        "(float[B,N] x) => (double[B,N] y) { n = Neg(x) y = Cast<to=11>(n) }",
        "(float16[B,N] x) => (float16[B,N] y) { y = Neg(x) }",
    ],
)
def test_a_changed_interface_fails(text):
    result = check(unary("y = Neg(x)"), model(text))
    assert (result.status, result.samples) == ("failed", 0) and "changed" in result.reason


def test_inputs_are_cast_to_the_narrower_types_of_the_result():
    text = "({}[B,N] i, {}[B,N] x) => ({}[B,N] y) {{ c = CastLike(i, x) y = Add(c, x) }}"
    original, narrow = model(text.format("int64", "float", "float")), model(text.format("int32", "float16", "float16"))
    assert check(original, narrow, tolerance=0.01).status == "passed"


@pytest.mark.parametrize(("factor", "status"), [(1.004, "passed"), (1.03, "failed")])
def test_a_half_precision_model_gets_its_own_tolerance(factor, status):
    scaled = f"f = Cast<to=1>(x) k = Constant<value_float={factor}>() p = Mul(f, k) y = Cast<to=10>(p)"
    assert check(unary("y = Identity(x)", "float16[B,N]"), unary(scaled, "float16[B,N]")).status == status


def test_masked_logits_do_not_hide_other_differences():
    def masked(low, other):
        return unary(f"k = Constant<value_floats=[{low}, {other}]>() y = Add(x, k)", "float[B,2]")

    assert check(masked(-3e38, 0.0), masked(-3e38, 0.0)).status == "passed"
    assert check(masked(-3e38, 0.0), masked(-3e38, 1.0)).status == "failed"
    assert check(masked(-3e38, 0.0), masked(0.0, 0.0)).status == "failed"


def test_labels_are_exact_unless_a_flag_is_lossy():
    def labels(threshold):
        return unary(f"k = Constant<value_float={threshold}>() y = Less(x, k)", "float[B,500]", "bool[B,500]")

    assert check(labels(0.0), labels(0.02)).status == "failed"
    assert check(labels(0.0), labels(0.02), tolerance=0.03).status == "passed"
    assert check(labels(0.0), labels(0.5), tolerance=0.03).status == "failed"


@pytest.mark.parametrize(
    ("declared", "same", "other"),
    [
        ("float", "y = Identity(x)", "y = Neg(x)"),
        ("float[?,?,0]", None, None),
        ("double[?,?]", "y = Identity(x)", "y = Neg(x)"),
        ("uint8[N]", "y = Identity(x)", "y = Add(x, x)"),
        ("bool[N]", "y = Identity(x)", "y = Not(x)"),
        ("bfloat16[N]", "y = Identity(x)", "f = Cast<to=1>(x) n = Neg(f) y = Cast<to=16>(n)"),
        ("string[N]", "y = Identity(x)", 'y = StringNormalizer<case_change_action="UPPER", locale="C">(x)'),
        ("seq(float[N])", "y = Identity(x)", "y = SequenceErase(x)"),
    ],
)
def test_any_type_of_value(declared, same, other):
    original = unary(same or "y = Identity(x)", declared)
    assert check(original, original).status == ("passed" if same else "unverified")
    if other:
        result = check(original, unary(other, declared))
        assert result.status == "failed" and "output 'y'" in result.reason


def test_an_initializer_listed_as_an_input_keeps_its_value():
    original = model("(float[2,3] x, int64[2] s) => (float[3,2] y) <int64[2] s = {3, 2}> { y = Reshape(x, s) }")
    assert check(original, original).status == "passed"


def test_an_image_size_that_the_graph_fixes_is_found():
    original = model("""(float[B,3,H,W] image) => (float[B,3,H,W] y) {
        s = Constant<value_ints=[384, 384]>() z = ConstantOfShape(s) y = Add(image, z) }""")
    result = check(original, original)
    assert (result.status, result.samples) == ("passed", 2)


@pytest.mark.parametrize(
    "reshape",
    [
        "s = Constant<value_ints=[5, 23, 1]>() y = Reshape(x, s)",
        "n = Constant<value_ints=[23]>() b = Shape<end=1>(x) e = Constant<value_ints=[1]>()"
        "s = Concat<axis=0>(n, b, e) t = Transpose(x) y = Reshape(t, s)",
    ],
    ids=["batch and length", "length first"],
)
def test_sizes_that_tracing_baked_in_are_found(reshape):
    original = model(f"""(int64[B,S] input_ids, int64[B,S] attention_mask) => (float[?,?,1] y) {{
        real = Mul(input_ids, attention_mask) x = Cast<to=1>(real) {reshape} }}""")
    result = check(original, original)
    assert (result.status, result.samples) == ("passed", 5)


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (unary("y = Neg(x)", opset=999), "does not load the original"),
        (unary("y = com.microsoft.Unknown(x)"), "does not load the original"),
        (unary("s = Constant<value_ints=[1, 997]>() y = Reshape(x, s)"), "accepts no generated input"),
        (unary("y = Neg(x)", "float[100000,100000]"), "too large"),
        (unary("z = Sub(x, x) y = Div(z, z)"), "not finite on every sample"),
    ],
)
def test_unverified_says_why(original, reason):
    result = check(original, original)
    assert (result.status, result.largest_difference) == ("unverified", None) and reason in result.reason


def test_without_the_runtime_the_extras_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = check(BERT, BERT)
    assert (result.status, result.samples, result.where) == ("unverified", 0, "")
    assert "[cpu]" in result.reason and "[gpu]" in result.reason


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(runtime, "RUN_LIMIT_SECONDS", 0.05)
    endless = unary("""go = Constant<value=bool {1}>() y = Loop("", go, x) <body = b (int64 i, bool c, float[B,N] a)
        => (bool d, float[B,N] e) { d = Identity(c) e = Neg(a) }>""")
    assert "does not finish" in check(endless, endless).reason


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("y = RandomNormalLike(x) z = Neg(x)", "passed"),
        ("y = RandomNormalLike(x) z = Abs(x)", "failed"),
        ("y = RandomNormalLike<scale=2.0>(x) z = Neg(x)", "failed"),
        ("t = Transpose(x) y = RandomNormalLike(t) z = Neg(x)", "failed"),
    ],
)
def test_a_random_model_is_compared_where_it_can_be(body, status):
    text = "(float[B,N] x) => (float[?,?] y, float[B,N] z) {{ {} }}"
    result = check(model(text.format("y = RandomNormalLike(x) z = Neg(x)")), model(text.format(body)))
    assert result.status == status and ("same random numbers" in result.reason) == (status == "passed")


def test_each_model_decodes_from_its_own_presents():
    """A drift that is within tolerance in any one step adds up in the loop."""
    text = """(float[B,1,S,2] x, int64[B,T] mask, float[B,1,P,2] past) => (float[B,1,T,2] present) {{
        k = Constant<value_float={}>() old = Mul(past, k) s = Shape(x) new = ConstantOfShape<value=float[1] {{1}}>(s)
        present = Concat<axis=2>(old, new) }}"""
    result = check(model(text.format(1.0)), model(text.format(1.00015)))
    assert result.status == "failed" and "decode step 2" in result.reason


SUM = """(int64[{0}] input_ids, int64[{0}] attention_mask) => (float[{0}] y) {{
    m = Cast<to=1>(attention_mask) i = Cast<to=1>(input_ids) one = Constant<value_float=1.0>() x = Add(i, one)
    real = Mul(x, m) axis = Constant<value_ints=[1]>() {1} y = Add(x, total) }}"""


@pytest.mark.parametrize(
    ("total", "reason"),
    [
        ("total = ReduceSum(real, axis)", ""),
        ("a = ReduceMean(real, axis) n = Constant<value_float=12.0>() total = Mul(a, n)", "resized to length"),
        ("a = ReduceSum(real, axis) s = Constant<value_ints=[2, 1]>() total = Reshape(a, s)", "resized to batch"),
    ],
)
def test_freed_axes_are_checked_at_other_sizes(total, reason):
    result = check(model(SUM.format("2,12", "total = ReduceSum(real, axis)")), model(SUM.format("B,S", total)))
    assert result.status == ("failed" if reason else "passed") and reason in result.reason


def test_one_model_is_in_memory_at_a_time(monkeypatch):
    loaded, load = weakref.WeakSet(), runtime.Session._load
    others = []

    def counting(session):
        others.append(len(loaded))
        loaded.add(session)
        return load(session)

    monkeypatch.setattr(runtime.Session, "_load", counting)
    path = EXPORTS / "bart-optimum-sdpa-op18-decoder_merged.onnx"
    picky = unary("s = Constant<value_ints=[4, 4]>() y = Reshape(x, s)")
    assert check(path, path).status == check(picky, picky).status == "passed"
    assert others == [0] * 4


@pytest.mark.usefixtures("no_gpu")
def test_a_cuda_model_is_verified_through_its_expansions(tmp_path):
    def written(body):
        result = model(f"(float[B,S,2] x) => (float[B,S,2] y) {{ {body} }}")
        result.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "b"))
        path = tmp_path / f"{len(body)}.onnx"
        onnx.save(result, path, save_as_external_data=True, size_threshold=0, location=f"{path.name}_data")
        return path

    original, fused = written("t = Add(x, b) y = Add(t, x)"), written("y = com.microsoft.BiasAdd(x, b, x)")
    result = check(original, fused, target="cuda")
    assert (result.status, result.where) == ("passed", "CPU, with CUDA-only operators expanded (no GPU)")
    assert check(original, original, target="cuda").where == "CPU (no GPU)"
    assert "does not load" in check(original, fused).reason
    refused = check(original, written("y = com.microsoft.BiasSplitGelu(x, b)"), target="cuda")
    assert refused.status == "failed" and "needs a last axis" in refused.reason


@pytest.mark.gpu
def test_with_a_gpu_the_check_runs_on_cuda():
    result = check(BERT, BERT, target="cuda")
    assert (result.status, result.where) == ("passed", "CUDA")


def test_each_model_decodes_from_its_own_states():
    text = """(int64[B,S] input_ids, float[B,"2","3"] "input.cache.0.recurrent_states.0")
        => (float[B,2,3] "output.cache.0.recurrent_states.0") {{
        k = Constant<value_float={}>() "output.cache.0.recurrent_states.0" = Mul("input.cache.0.recurrent_states.0", k)
    }}"""
    result = check(model(text.format(1.0)), model(text.format(1.00015)))
    assert result.status == "failed" and "decode step 1" in result.reason
