"""Layer and RMS normalization, however they are spelt."""

import numpy as np
import pytest
from harness import assert_same, feeds_for, model_of, optimized, rewritten
from small_graphs import graph

NUMBERS = "float eps = {1e-5}, float one = {1}, float two = {2}, float half = {0.5}, float root = {-0.5}, float n = {8}"
CENTRED = "m = ReduceMean(x, last)  d = Sub(x, m)  dd = Mul(d, d)  v = ReduceMean(dd, last)  e = Add(v, eps)"
UNCENTRED = "xx = Pow(x, two)  v = ReduceMean(xx, last)  e = Add(eps, v)"
AFFINE = "s = Mul(w, u)  y = Add(s, b)"
TORCH = f"{CENTRED}  r = Sqrt(e)  u = Div(d, r)  {AFFINE}"
RMS = f"{UNCENTRED}  r = Sqrt(e)  i = Div(one, r)  u = Mul(x, i)  y = Mul(w, u)"


def norm(body, outputs="float[B,S,8] y", inputs="float[B,S,8] x", opset=18, **weights):
    axes = {"last": np.array([-1]), "middle": np.array([1]), "both": np.array([1, 2])}
    text = f"g ({inputs}) => ({outputs}) <{NUMBERS}> {{ {body} }}"
    return model_of(text, opset, **{"w": (8,), "b": (8,), **axes, **weights})


@pytest.mark.parametrize(
    "body",
    [
        TORCH,
        f"{CENTRED}  i = Pow(e, root)  u = Mul(i, d)  {AFFINE}",
        f"{CENTRED}  r = Pow(e, half)  s = Mul(d, w)  t = Div(s, r)  y = Add(b, t)",
        f"{CENTRED}  i = Reciprocal(e)  r = Sqrt(i)  y = Mul(d, r)",
        f"{CENTRED}  r = Sqrt(e)  i = Reciprocal(r)  a = Mul(i, w)  p = Mul(x, a)  q = Mul(m, a)  c = Sub(b, q)"
        "  y = Add(p, c)",
        "t = ReduceSum(x, last)  m = Div(t, n)  d = Sub(x, m)  q = ReduceSumSquare(d, last)  v = Div(q, n)"
        f"  e = Add(v, eps)  r = Sqrt(e)  u = Div(d, r)  {AFFINE}",
        "m = ReduceMean(x, last)  xx = Mul(x, x)  q = ReduceMean(xx, last)  mm = Mul(m, m)  v = Sub(q, mm)  p = Relu(v)"
        "  e = Add(p, eps)  i = Pow(e, root)  a = Mul(i, w)  d = Sub(x, m)  s = Mul(d, a)  y = Add(s, b)",
        "m = GlobalAveragePool(x)  d = Sub(x, m)  dd = Mul(d, d)  q = GlobalAveragePool(dd)  z = GlobalAveragePool(d)"
        f"  zz = Mul(z, z)  v = Sub(q, zz)  e = Add(v, eps)  r = Sqrt(e)  u = Div(d, r)  {AFFINE}",
        TORCH.replace("v = ReduceMean(dd, last)", "q = ReduceSum<keepdims=0>(dd, last)  p = Div(q, n)").replace(
            "e = Add", "v = Unsqueeze(p, last)  e = Add"
        ),
    ],
    ids=["torch", "power", "scale first", "no weights", "tensorflow", "sums", "flax", "corrected", "unsqueezed"],
)
def test_layer_norm_is_one_node(body):
    assert optimized(norm(body)).ops == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    "body",
    [
        RMS,
        f"{UNCENTRED}  i = Pow(e, root)  u = Mul(x, i)  k = Add(one, w)  y = Mul(u, k)",
        f"{UNCENTRED}  r = Sqrt(e)  s = Mul(x, w)  y = Div(s, r)",
        "xx = Mul(x, x)  v = ReduceSum(xx, last)  e = Add(v, half)  r = Sqrt(e)  y = Div(x, r)",
    ],
    ids=["llama", "one plus weight", "scale first", "unit length"],
)
def test_rms_norm_is_one_node(body):
    result = optimized(norm(body))
    assert result.ops == {"RMSNormalization": 1}
    assert result.notes == ["opset raised from 18 to 23, for RMSNormalization"]


def test_a_variance_that_broadcasts_along_another_axis_is_no_norm():
    body = TORCH.replace("v = ReduceMean(dd, last)", "q = ReduceMean<keepdims=0>(dd, last)  v = Unsqueeze(q, middle)")
    assert "LayerNormalization" not in optimized(norm(body, "float[B,8,8] y", "float[B,8,8] x")).ops


BATCH_NORM = """
    c = Reshape(x, [1, -1, 8, 1]); rows = Shape<start=1, end=2>(c); ones = Expand(1.0, rows); zeros = Expand(0.0, rows)
    m = ReduceMean(c, [0, 2, 3]); d = Sub(c, m); q = ReduceSumSquare<keepdims=0>(d, [0, 2, 3]); v = Div(q, 8.0)
    mean = Squeeze(m, [0, 2, 3]); n = BatchNormalization<epsilon=0.1>(c, ones, zeros, mean, v)
    dims = Shape(x); u = Reshape(n, dims); s = Mul(u, W8); y = Add(s, W8)
"""


def test_a_batch_norm_by_its_own_statistics_is_a_layer_norm():
    assert optimized(graph("float[B,S,8] x", BATCH_NORM)).ops == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    "change",
    [
        ("Div(q, 8.0)", "Div(q, 7.0)"),
        ("<keepdims=0>(d,", "<keepdims=0>(c,"),
        ("zeros, mean, v", "zeros, zeros, v"),
        ("ones, zeros, mean", "v, zeros, mean"),
        ("ones, zeros, mean", "ones, mean, mean"),
        ("[1, -1, 8, 1]", "[2, -1, 4, 1]"),
    ],
    ids=["unbiased", "not centred", "another mean", "scaled rows", "shifted rows", "two samples"],
)
def test_other_batch_norms_stay(change):
    assert optimized(graph("float[B,S,8] x", BATCH_NORM.replace(*change))).ops["BatchNormalization"] == 1


def test_several_last_axes_are_normalized_together():
    model = norm(TORCH.replace("last", "both"), "float[B,4,8] y", "float[B,4,8] x", w=(4, 8), b=(1, 4, 8))
    assert optimized(model).attributes("LayerNormalization")["axis"] == -2


@pytest.mark.parametrize(
    "body",
    [
        TORCH.replace("last", "middle"),
        TORCH.replace("ReduceMean(x, last)", "ReduceMean(x, middle)").replace("Div(d, r)", "Div(x, r)"),
        TORCH.replace("Div(d, r)", "Div(x, r)"),
        TORCH.replace("Div(d, r)", "Div(d, e)"),
        TORCH.replace("Mul(d, d)", "Abs(d)"),
        f"{CENTRED}  r = Sqrt(v)  p = Add(r, half)  u = Div(d, p)  {AFFINE}",
        f"{CENTRED}  i = Pow(e, root)  p = Mul(x, i)  q = Mul(m, i)  y = Add(p, q)",
        f"{UNCENTRED}  xx2 = Mul(x, x)  a = Sqrt(xx2)  r = Sqrt(e)  y = Div(a, r)",
    ],
    ids=["axis", "two axes", "not centred", "no root", "no square", "epsilon outside", "mean added", "absolute"],
)
def test_near_misses_stay_decomposed(body):
    assert not {"LayerNormalization", "RMSNormalization"} & set(optimized(norm(body), tolerance=1e-4).ops)


@pytest.mark.parametrize("shape", [(4, 1), (4, 8), (1, 1, 1, 8)])
def test_a_weight_that_is_not_one_a_column_stays_outside(shape):
    outputs = "float[1,B,4,8] y" if len(shape) == 4 else "float[B,4,8] y"
    assert optimized(norm(TORCH, outputs, "float[B,4,8] x", w=shape)).ops["Mul"] == 1


def test_steps_that_are_outputs_survive():
    result = optimized(norm(TORCH, "float[B,S,8] y, float[B,S,1] m, float[B,S,8] u"))
    assert result.ops == {"LayerNormalization": 1, "ReduceMean": 1, "Mul": 1, "Add": 1}


def test_parallel_branches_get_a_norm_each():
    model = norm(f"{TORCH}  t = Mul(u, b)  z = Add(t, w)", "float[B,S,8] y, float[B,S,8] z")
    assert optimized(model).ops == {"LayerNormalization": 2}


def half_norm(weight):
    body = RMS.replace("y = Mul(w, u)", "s = Mul(w, u)  y = Cast<to=10>(s)")
    return norm(f"x = Cast<to=1>(h)  {body}", "float16[B,S,8] y", "float16[B,S,8] h", w=np.full(8, weight, np.float32))


def test_a_half_model_keeps_float32_statistics():
    feeds = [{"h": feeds_for(half_norm(2), {"B": 2})["h"] * np.float16(1000)}]  # its squares overflow float16
    assert optimized(half_norm(2), feeds=feeds, tolerance=2e-3).ops == {"RMSNormalization": 1}


def test_a_half_scale_after_a_float32_residual_is_absorbed():
    body = RMS.replace("y = Mul(w, u)", "h = Cast<to=10>(u)  y = Mul(w, h)")
    model = norm(body, "float16[B,S,8] y", w=np.linspace(-2, 2, 8).astype(np.float16))
    assert optimized(model, tolerance=2e-3).ops == {"RMSNormalization": 1, "Cast": 1}


def test_a_weight_too_large_for_half_keeps_the_casts():
    assert rewritten(half_norm(1e5)).ops["Cast"] == 2


def test_the_opset_limit_leaves_a_norm_as_it_is():
    assert optimized(norm(RMS), opset=22).ops["ReduceMean"] == 1


@pytest.mark.parametrize(("limit", "wanted"), [(None, "RMSNormalization"), (18, "ReduceMean")])
def test_the_runtimes_own_rms_norm_becomes_standard(limit, wanted):
    assert wanted in optimized(norm("y = SimplifiedLayerNormalization<epsilon=0.1>(x, w)"), opset=limit).ops


@pytest.mark.parametrize("body", [TORCH, RMS])
def test_the_onnx_target_undoes_skip_operators(body):
    model = norm(
        f"p = Add(h, b)  x = Add(p, k)  {body}", "float[B,S,8] y, float[B,S,8] x", "float[B,S,8] h, float[B,S,8] k"
    )
    standard = rewritten(rewritten(model).model, "onnx").model
    assert {node.domain for node in standard.graph.node} == {""}
    assert_same(model, standard, [feeds_for(model, {})])


def test_a_norm_over_a_middle_axis_of_fixed_size_stays_decomposed():
    model = norm(TORCH.replace("last", "middle"), "float[B,4,8] y", "float[B,4,8] x")
    assert "LayerNormalization" not in optimized(model).ops


def test_a_float64_norm_keeps_its_float64_statistics():
    body = """m = ReduceMean(x, [-1]); d = Sub(x, m); q = Mul(d, d); v = ReduceMean(q, [-1])
        eps = CastLike(0.5, x); e = Add(v, eps); r = Sqrt(e); y = Div(d, r)"""
    assert "LayerNormalization" in optimized(graph("float[B,S,8] x", body)).ops
    assert "LayerNormalization" not in optimized(graph("double[B,S,8] x", body), tolerance=1e-12).ops


@pytest.mark.parametrize(("width", "fused"), [(1 << 16, True), ((1 << 16) + 1, False)])
def test_a_norm_without_weights_does_not_gain_a_large_one(width, fused):
    body = "q = Mul(x, x); v = ReduceMean(q, [-1]); e = Add(v, 1e-5); r = Sqrt(e); y = Div(x, r)"
    assert ("RMSNormalization" in optimized(graph(f"float[B,{width}] x", body)).ops) == fused
