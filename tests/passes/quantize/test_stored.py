"""Weights outside the plain products: recurrent, stacked, cast and convolutional ones, and tables in blocks."""

import numpy as np
import onnx
import pytest
from harness import feeds_for, model_of, optimized, rewritten, session_of

from optimize_model import FusionOptions, optimize


def weights(*dims, spread=0):
    """With `spread`, the entries along that axis differ much in size."""
    sizes = np.logspace(-2, 0, dims[spread]).reshape(-1, *[1] * (len(dims) - spread - 1))
    return (np.random.default_rng(sum(dims)).standard_normal(dims) * sizes / 6).astype(np.float32)


def share_left(model, result):
    before, after = (sum(len(w.raw_data) for w in found.graph.initializer) for found in (model, result.model))
    return after / before


@pytest.mark.parametrize(
    ("name", "gates", "scheme", "target", "written"),
    [
        ("LSTM", 4, None, "cpu", "LSTM"),
        ("LSTM", 4, "int8-batch", "cpu", "DynamicQuantizeLSTM"),
        ("LSTM", 4, "int8-batch", "onnx", "LSTM"),
        ("GRU", 3, "int8-batch", "cpu", "GRU"),
        ("RNN", 1, None, "cuda", "RNN"),
    ],
)
def test_recurrent_layers(name, gates, scheme, target, written):
    call = f'y, h = {name}<hidden_size=32, direction="bidirectional">(x, w, r, b)'
    text = f"g (float[S,B,48] x) => (float[S,2,B,32] y, float[2,B,32] h) {{ {call} }}"
    rows = gates * 32
    model = model_of(text, w=weights(2, rows, 48), r=weights(2, rows, 32), b=weights(2, 2 * rows))
    result = optimized(model, tolerance=0.04, target=target, quantize="int8", scheme=scheme)
    assert result.ops[written] == 1 and share_left(model, result) < 0.33


@pytest.mark.parametrize(
    ("call", "x", "weight", "target"),
    [
        ("MatMul(x, w)", "B,1,S,48", weights(4, 48, 32, spread=2), "cpu"),
        ("MatMul(w, x)", "B,4,48,S", weights(4, 32, 48, spread=1), "onnx"),
        ("Conv(x, w)", "B,16,5,5", weights(24, 16, 3, 3), "web"),
        ("ConvTranspose(x, w)", "B,16,5,5", weights(16, 24, 3, 3, spread=1), "web"),
    ],
)
def test_each_channel_of_a_stored_weight_keeps_its_precision(call, x, weight, target):
    model = model_of(f"g (float[{x}] x) => (float[?,?,?,?] y) {{ y = {call} }}", w=weight)
    result = optimized(model, tolerance=0.02, target=target, quantize="int8")
    want, got = (session_of(found).run(None, feeds_for(model, {"B": 4, "S": 9}))[0] for found in (model, result.model))
    others = tuple({0, 1, 2, 3} - {{"MatMul(x, w)": 3, "MatMul(w, x)": 2}.get(call, 1)})
    assert np.all(np.square(got - want).sum(others) < 0.02**2 * np.square(want).sum(others))
    assert share_left(model, result) < 0.3


@pytest.mark.parametrize(("other", "patterns"), [("z = Mul(s, w)", []), ("z = Neg(s)", ["w"])])
def test_a_stacked_weight_that_is_needed_as_floats_stays_and_is_reported(other, patterns):
    body = f"y = MatMul(x, w) {other}"
    text = f"g (float[B,1,S,48] x, float[B,1,1,1] s) => (float[?,?,?,?] y, float[?,?,?,?] z) {{ {body} }}"
    result = optimized(model_of(text, w=weights(4, 48, 32)), quantize="int8", keep_float=patterns)
    assert "weights-in-floats" in result.codes


@pytest.mark.parametrize(("patterns", "share"), [([], 0.6), (["w"], 1)])
def test_a_weight_behind_a_cast_is_quantized_or_stays_narrow(patterns, share):
    text = "g (float[B,S,200] x) => (float[B,S,64] y) { f = Cast<to=1>(w) y = MatMul(x, f) }"
    model = model_of(text, w=weights(200, 64).astype(np.float16))
    result = optimized(model, tolerance=0.04, quantize="int8", keep_float=patterns)
    assert share_left(model, result) <= share and bool(result.ops["MatMulIntegerToFloat"]) != bool(patterns)


@pytest.mark.parametrize("limit", [None, 11])
def test_convolutions_below_the_opset_of_scales_by_channel(limit):
    body = "a = Conv(x, u) r = Relu(a) y = Conv(r, v)"
    text = f"g (float[B,32,12,12] x) => (float[B,32,8,8] y) {{ {body} }}"
    model = model_of(text, 11, u=weights(32, 32, 3, 3, spread=2), v=weights(32, 32, 3, 3, spread=3))
    data = [{"x": x} for x in np.random.default_rng(0).standard_normal((8, 2, 32, 12, 12), np.float32)]
    result = optimize(model, data=data, options=FusionOptions(quantize="int8", opset=limit))
    assert result.model.opset_import[0].version == (limit or 13)
    assert [node.op_type for node in result.model.graph.node].count("QLinearConv") == 2
    want, got = (session_of(found).run(None, data[0])[0] for found in (model, result.model))
    assert np.linalg.norm(got - want) < 0.04 * np.linalg.norm(want)


@pytest.mark.parametrize(("is_packed", "bits"), [(False, 4), (True, 4), (True, 8)])
def test_facts_pass_through_a_table_in_blocks(is_packed, bits):
    lookup = f"e = ms.GatherBlockQuantized<block_size=16, quantize_axis=1, bits={bits}>(table, input_ids, scales)"
    body = f"{lookup} s = Shape(e) y = Reshape(e, s)"
    codes = np.random.default_rng(0).integers(0, 8, (10, 32 * bits // 8 if is_packed else 32))
    table = codes.astype(np.uint8 if is_packed else onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    model = model_of(f"g (int64[B,S] input_ids) => (float[B,S,32] y) {{ {body} }}", 21, table=table, scales=(10, 2))
    assert optimized(model).ops == {"GatherBlockQuantized": 1}
    with_width = model_of(
        f"g (int64[B,S] input_ids) => (int64[1] y) {{ {lookup} y = Shape<start=2>(e) }}",
        21,
        table=table,
        scales=(10, 2),
    )
    assert session_of(rewritten(with_width).model).run(None, feeds_for(model, {}))[0] == [32]
