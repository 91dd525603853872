"""Sums that a norm takes in: residuals, and embeddings."""

import numpy as np
import pytest
from harness import EXPORTS, SIZES, feeds_for, model_of, optimized, rewritten, session_of
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from small_graphs import graph

SKIP = {"LayerNormalization": "SkipLayerNormalization", "RMSNormalization": "SkipSimplifiedLayerNormalization"}


def residual(body, skip="B,S,8", outputs="", dims="B,S,8", **weights):
    text = f"g (float[{dims}] x, float[{skip}] skip) => (float[{dims}] y {outputs}) {{ {body} }}"
    return model_of(text, 23, **{"w": (8,), "b": (8,), "bias": (8,), **weights})


@pytest.mark.parametrize("norm", SKIP)
@pytest.mark.parametrize(
    "total",
    [
        "t = Add(x, skip)",
        "p = Add(bias, x)  t = Add(p, skip)",
        "p = Add(skip, bias)  t = Add(x, p)",
        "p = Add(x, skip)  t = Add(p, bias)",
    ],
)
def test_residual_bias_and_norm_are_one_node(norm, total):
    result = optimized(residual(f"{total}  y = {norm}(t, w)"))
    assert result.ops == {SKIP[norm]: 1}
    assert result.attributes(SKIP[norm])["epsilon"] == pytest.approx(1e-5)


def test_the_sum_reaches_readers_before_and_after_the_norm():
    body = "p = Add(x, bias)  t = Add(p, skip)  z = Relu(t)  y = LayerNormalization(t, w, b)"
    result = optimized(residual(body, outputs=", float[B,S,8] z, float[B,S,8] t"))
    assert result.ops == {"SkipLayerNormalization": 1, "Relu": 1}


def test_a_biased_operand_that_is_an_output_survives():
    body = "p = Add(x, bias)  t = Add(p, skip)  y = LayerNormalization(t, w, b)"
    assert optimized(residual(body, outputs=", float[B,S,8] p")).ops == {"SkipLayerNormalization": 1, "Add": 1}


@pytest.mark.parametrize(
    ("skip", "dims", "fuses"),
    [
        ("1,S,8", "B,S,8", True),
        ("S,8", "B,S,8", True),
        ("S,8", "S,8", True),
        ("B,1,8", "B,S,8", False),
        ("B,S,1", "B,S,8", False),
        ("8", "B,S,8", False),
        ("B,2,S,8", "B,2,S,8", False),
    ],
)
def test_only_what_the_kernel_broadcasts_is_fused(skip, dims, fuses):
    result = optimized(residual("t = Add(skip, x)  y = LayerNormalization(t, w, b)", skip, dims=dims))
    assert result.ops["SkipLayerNormalization"] == fuses


def test_a_batch_that_may_be_one_on_either_side_is_not_fused():
    model = residual("t = Add(x, skip)  y = LayerNormalization(t, w, b)", "P,S,8")
    assert optimized(model, sizes=[{"B": 1, "P": 3}, {"B": 3, "P": 1}]).ops["Add"] == 1


@pytest.mark.parametrize(
    "norm",
    [
        "y = LayerNormalization<axis=1>(t, wide)",
        "y = LayerNormalization<axis=1>(t, w)",
        "y = LayerNormalization(t, wide)",
        "k = ReduceMax<keepdims=0>(t, rows)  y = RMSNormalization(t, k)",
    ],
)
def test_norms_that_the_kernel_lacks_are_not_fused(norm):
    model = residual(f"t = Add(x, skip)  {norm}", "B,4,8", dims="B,4,8", wide=(4, 8), rows=np.array([0, 1]))
    ops = optimized(model).ops
    assert ops["Add"] + ops["Sum"] == 1 and not any("Skip" in name for name in ops)


COUNT = "size = Shape<start=1>(ids)  length = Squeeze(size)"
POSITIONS = {
    "range": f"{COUNT}  at = Range(zero, length, one)  p = Gather(places, at)",
    "buffer": f"{COUNT}  at = Slice(buffer, origin, size, second)  p = Gather(places, at)",
    "sliced": f"{COUNT}  p = Slice(places, origin, size)",
    "offset": f"{COUNT}  end = Add(size, second)  p = Slice(places, second, end)",
    "shuffled": f"{COUNT}  at = Slice(shuffled, origin, size, second)  p = Gather(places, at)",
    "computed": "at = CumSum(types, one)  p = Gather(places, at)",
}


def embedding(positions, total="t = Add(w, p)", outputs="", **weights):
    body = f"w = Gather(words, ids)  s = Gather(kinds, types)  {positions}  {total}  y = LayerNormalization(t, g, b)"
    numbers = {
        "zero": 0,
        "one": 1,
        "origin": [0],
        "second": [1],
        "buffer": [range(12)],
        "shuffled": [range(11, -1, -1)],
    }
    tables = {"words": (20, 8), "places": (12, 8), "kinds": (2, 8), "g": (8,), "b": (8,), "row": (8,)}
    text = f"g (int64[B,S] ids, int64[B,S] types) => (float[B,S,8] y {outputs}) {{ {body} }}"
    return model_of(text, **{name: np.array(value) for name, value in numbers.items()}, **{**tables, **weights})


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize(
    "total",
    ["t = Add(p, w)", "u = Add(w, s)  t = Add(u, p)", "u = Add(s, p)  t = Add(w, u)", "u = Add(w, p)  t = Add(u, row)"],
)
def test_embeddings_are_one_node(positions, total):
    result = optimized(embedding(POSITIONS[positions], total))
    assert "LayerNormalization" not in result.ops
    counts_by_itself = len(result.inputs("EmbedLayerNormalization")) < 9
    assert counts_by_itself == (positions in ("range", "buffer", "sliced"))


def test_the_sum_of_embeddings_survives():
    result = optimized(embedding(POSITIONS["range"], outputs=", float[B,S,8] t"))
    assert result.ops == {"Gather": 1, "EmbedLayerNormalization": 1}


def test_a_slice_of_a_one_row_table_is_no_position_embedding():
    body = "n = Shape<start=1>(ids); w = Gather(W10x8, ids); p = Slice(W1x8, [0], n, [0]); t = Add(w, p);"
    result = optimized(graph("int64[B,S] ids", body + "y = LayerNormalization(t, W8, W8)"))
    assert "EmbedLayerNormalization" not in result.ops


def test_negative_ids_count_from_the_end_and_ids_out_of_range_still_fail():
    model = embedding(POSITIONS["computed"], "u = Add(w, s)  t = Add(u, p)")
    feeds = [{name: -ids for name, ids in feeds_for(model, sizes).items()} for sizes in SIZES]
    result = optimized(model, feeds=feeds)
    assert result.ops["EmbedLayerNormalization"] == 1
    with pytest.raises(InvalidArgument):
        session_of(result.model).run(None, {"ids": np.array([[20]]), "types": np.array([[0]])})


@pytest.mark.parametrize(
    ("positions", "total", "weights"),
    [
        (POSITIONS["range"], "u = Mul(w, g)  t = Add(u, p)", {}),
        (POSITIONS["range"], "t = Add(w, p)", {"places": (12, 1)}),
        (POSITIONS["range"], "u = Add(w, s)  v = Add(p, row)  t = Add(u, v)", {}),
        (f"{COUNT}  end = Add(size, size)  p = Slice(places, origin, end, origin, two)", "t = Add(w, p)", {}),
    ],
    ids=["scaled words", "narrow table", "four terms", "every other row"],
)
def test_other_sums_of_lookups_are_not_fused(positions, total, weights):
    model = embedding(positions, total, two=np.array([2]), **weights)
    assert "EmbedLayerNormalization" not in optimized(model, sizes=[{"B": 2, "S": 5}]).ops


@pytest.mark.parametrize("name", ["bert-optimum-eager-op14", "bert-dynamo-sdpa-op20", "roberta-optimum-sdpa-op18"])
def test_real_encoders_keep_no_separate_norm(name):
    ops = rewritten(EXPORTS / f"{name}.onnx").ops
    assert (ops["EmbedLayerNormalization"], ops["SkipLayerNormalization"], ops["BiasGelu"]) == (1, 4, 2)


@pytest.mark.parametrize(("target", "outputs", "fuses"), [("cpu", "", 1), ("cpu", "t", 0), ("cuda", "t", 1)])
def test_the_cpu_keeps_a_long_pre_norm_sum_apart(target, outputs, fuses):
    dims = "B,8192,8"
    model = residual("t = Add(x, skip)  y = LayerNormalization(t, w, b)", dims, outputs and f", float[{dims}] t", dims)
    assert optimized(model, target=target).ops["SkipLayerNormalization"] == fuses


def test_a_disabled_skip_norm_is_not_fused_by_the_runtime_either():
    model = model_of(
        "g (float[B,S,8] x, float[B,S,8] z) => (float[B,S,8] y) { a = Add(x, z) y = LayerNormalization(a, gain) }",
        gain=(8,),
    )
    assert optimized(model, disable=["skip-layer-norm"]).ops == {"Sum": 1, "LayerNormalization": 1}


@pytest.mark.parametrize(
    ("dims", "kernel", "target", "fuses"),
    [
        ("B,1,S", (2,), "cpu", 0),
        ("B,3,S,W", (1, 1), "cpu", 0),
        ("B,3,S", (1,), "cpu", 1),
        ("B,1,S", (1,), "cpu", 1),
        ("B,1,S", (2,), "cuda", 1),
    ],
    ids=["waveform", "image", "features", "no frames", "cuda"],
)
def test_the_cpu_keeps_the_sums_of_frames_and_pixels_apart(dims, kernel, target, fuses):
    model = model_of(
        f"""g (float[{dims}] x) => (float[?,?,?] y) <int64[3] flat = {{0, 8, -1}}> {{
            c = Conv<strides={list(kernel)}>(x, k) f = Reshape(c, flat) rows = Transpose<perm=[0,2,1]>(f)
            other = MatMul(rows, w) t = Add(rows, other) y = LayerNormalization(t, gain)
        }}""",
        k=(8, int(dims[2]), *kernel),
        w=(8, 8),
        gain=(8,),
    )
    assert optimized(model, sizes=SIZES[1:], target=target).ops["SkipLayerNormalization"] == fuses
