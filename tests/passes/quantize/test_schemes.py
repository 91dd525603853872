"""Each scheme through the one writer, and what the usual one promises on any input."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import EXPORTS, SIZES, feeds_for, model_of, optimized, rewritten, session_of

from optimize_model.errors import OptionError
from optimize_model.passes.quantize.rotation import hadamard
from optimize_model.passes.quantize.schemes import Scheme

NAMES = [
    *("int8-batch", "int8-token", "int8-token-rotated32", "int8-float", "int8-float-asymmetric", "int8-block32"),
    *("int8-block16-asymmetric", "int4-block32", "int4-block32-asymmetric", "int4-block16-rotated32"),
]
CACHE = "float[B,2,P,4] past_key", "float[B,2,P,4] present_key", "present_key = Neg(past_key)"
RNG = np.random.default_rng


def layer(body="y = MatMul(x, w)", **weights):
    return model_of(f"g (float[B,S,128] x) => (float[B,S,48] y) {{ {body} }}", **{"w": (128, 48)} | weights)


def run(model, x):
    """With the runtime's own fusions, as users run it."""
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]


def error(want, got, axis=None):
    return np.linalg.norm(got - want, axis=axis) / np.linalg.norm(want, axis=axis)


@pytest.mark.parametrize("name", NAMES)
def test_a_scheme_is_stored_by_its_name(name):
    assert Scheme.parse(name).name == name


@pytest.mark.parametrize(
    "name", ["int4-token", "int8-static", "int8-token-asymmetric", "int8-block", "int8-block24", "int3-block32"]
)
def test_a_scheme_that_no_kernel_reads_is_refused(name):
    with pytest.raises(OptionError, match="unknown scheme"):
        rewritten(layer(), quantize="int8", scheme=name)


@pytest.mark.parametrize("target", ["cpu", "onnx", "web"])
@pytest.mark.parametrize("name", NAMES)
def test_each_scheme_looks_up_and_multiplies(name, target):
    """Three blocks of 32, so that half a byte of zero points is left over."""
    body = "e = Gather(table, input_ids) h = MatMul(e, w) t = Transpose(table) y = MatMul(h, t)"
    text = f"g (int64[B,S] input_ids, {CACHE[0]}) => (float[B,S,50] y, {CACHE[1]}) {{ {body} {CACHE[2]} }}"
    model = model_of(text, table=(50, 96), w=RNG(0).normal(0.05, 0.1, (96, 96)).astype(np.float32))
    result = rewritten(model, target, quantize=name[:4], scheme=name)
    feeds = feeds_for(model, SIZES[1])
    want, got = (session_of(found).run(["y"], feeds)[0] for found in (model, result.model))
    assert 1e-3 < error(want, got) < (0.025 if "int8" in name else 0.12)
    assert target != "cpu" or str(Scheme.parse(name)) in " ".join(result.notes)


@pytest.mark.parametrize(("target", "opset"), [("cpu", None), ("cpu", 18), ("onnx", None), ("web", None)])
@pytest.mark.parametrize("first", ["Tanh", "Relu", "ms.Gelu", "Neg"])
def test_no_row_affects_another(first, target, opset):
    model = layer(f"h = {first}(x) p = MatMul(h, w) y = Add(p, b)", b=(48,))
    x = RNG(0).standard_normal((3, 5, 128), np.float32)
    x[1, 0] *= 1e4
    x[2, 1] = 0
    x[2, 2] = -np.abs(x[2, 2])
    result = rewritten(model, target, quantize="int8", opset=opset).model
    together = run(result, x)
    assert error(run(model, x), together, axis=-1).max() < 0.025
    np.testing.assert_allclose(run(result, x[:1, :1]), together[:1, :1], atol=1e-5)
    np.testing.assert_array_equal(together[2, 1], run(model, x)[2, 1])


def test_a_gelu_keeps_most_codes_for_its_positive_side():
    x = RNG(0).normal(0, 2, (1, 200, 128)).astype(np.float32)
    model = layer("h = ms.Gelu(x) y = MatMul(h, w)", w=np.eye(128, 48, dtype=np.float32))
    half_steps = x.max(axis=-1, keepdims=True) / 191 / 2
    assert np.all(np.abs(run(rewritten(model, quantize="int8").model, x) - run(model, x)) < 1.01 * half_steps)


def test_rotation_spreads_a_loud_channel():
    rng = RNG(0)
    x, weight = rng.standard_normal((1, 64, 128), np.float32), rng.standard_normal((128, 48), np.float32)
    x[..., 7] += 100
    weight[7] = 0
    model = layer(w=weight)
    usual, plain = (run(rewritten(model, quantize="int8", scheme=name).model, x) for name in (None, "int8-token"))
    assert error(run(model, x), usual) < 0.5 * error(run(model, x), plain)


@pytest.mark.parametrize("size", [16, 32, 64])
def test_the_rotation_is_orthogonal_and_spreads_a_mean(size):
    np.testing.assert_allclose(hadamard(size) @ hadamard(size).T, np.eye(size), atol=1e-6)
    assert np.abs(hadamard(size).sum(axis=0)).max() < 1.5


@pytest.mark.parametrize(("first", "rotations"), [("Relu(x)", 0), ("Mul(x, x)", 1), ("LayerNormalization(x, g)", 1)])
def test_only_inputs_that_may_have_loud_channels_are_rotated(first, rotations):
    model = layer(f"h = {first} y = MatMul(h, w)", g=(128,))
    assert optimized(model, tolerance=0.04, quantize="int8").ops["MatMul"] == rotations


def test_a_vector_is_one_token():
    optimized(
        model_of("g (float[64] x) => (float[24] y) { y = MatMul(x, w) }", w=(64, 24)), tolerance=0.04, quantize="int8"
    )


@pytest.mark.parametrize(
    ("name", "target", "bits", "operators"),
    [
        ("llama-optimum-sdpa-op18", "cpu", "int8", {"MatMulIntegerToFloat"}),
        ("t5-optimum-eager-op18-decoder_with_past", "cpu", "int8", {"MatMulNBits"}),
        ("bart-optimum-sdpa-op18-decoder_merged", "cpu", "int8", {"MatMulNBits", "MatMulIntegerToFloat"}),
        ("llama-optimum-sdpa-op18", "web", "int8", set()),
        ("llama-optimum-sdpa-op18", "web", "int4", {"MatMulNBits"}),
    ],
)
def test_a_decoder_gets_what_is_fast_for_its_rows(name, target, bits, operators):
    result = rewritten(EXPORTS / f"{name}.onnx", target, quantize=bits)
    assert {"MatMulIntegerToFloat", "MatMulNBits"} & set(result.ops) == operators
    assert not any("MatMul" in note for note, code in zip(result.notes, result.codes) if code == "weights-in-floats")


def test_blocks_on_the_web_have_no_bias_and_no_float16():
    body = f"p = MatMul(x, w) y = Add(p, b) {CACHE[2]}"
    text = f"g (float[B,S,64] x, {CACHE[0]}) => (float[B,S,32] y, {CACHE[1]}) {{ {body} }}"
    result = optimized(model_of(text, w=(64, 32), b=(32,)), tolerance=0.2, target="web", quantize="int4")
    assert len(result.inputs("MatMulNBits")) == 3 and "int4-slow-in-webassembly" in result.codes
    assert all(weight.data_type != weight.FLOAT16 for weight in result.model.graph.initializer)


@pytest.mark.parametrize("rows", ["B,S", "2,5"])
@pytest.mark.parametrize("disable", [[], ["own-buffers"]])
def test_on_the_web_the_runtime_cannot_give_two_products_one_buffer(rows, disable, tmp_path):
    """It does so for equal inferred shapes, and JSEP then uploads the second result over the first."""
    body = "a = MatMul(x, u) b = MatMul(x, v) y = Mul(a, b)"
    model = model_of(f"g (float[{rows},40] x) => (float[{rows},24] y) {{ {body} }}", u=(40, 24), v=(40, 24))
    result = rewritten(model, "web", quantize="int8", disable=disable).model
    options, x = ort.SessionOptions(), RNG(0).standard_normal((2, 5, 40), np.float32)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    assert error(run(model, x), ort.InferenceSession(result.SerializeToString(), options).run(None, {"x": x})[0]) < 0.03
    graph = onnx.load(tmp_path / "loaded.onnx").graph
    first_sizes = {value.name: value.type.tensor_type.shape.dim[:1] for value in graph.value_info}
    products = [first_sizes.get(node.output[0], []) for node in graph.node if node.op_type == "MatMulIntegerToFloat"]
    assert [any(d.dim_param == "B" or d.dim_value == 2 for d in dims) for dims in products] == [bool(disable)] * 2
