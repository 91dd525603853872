"""What the records say of the CPU provider, against the installed one; and what the provider does at load."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import feeds_for, model_of, optimized, rewritten
from small_graphs import graph

from optimize_model.runtime.session import Session
from optimize_model.targets.operators import OPERATORS
from optimize_model.targets.operators.primitives import WITHOUT_CPU_KERNEL

# The inputs of a smallest node: `t` has the type under test, `f` is float32, `u` uint8, `i` int32 and `l` int64.
NODES = {
    "Attention": ("t t t", "q_num_heads=1, kv_num_heads=1"),
    "ms.Attention": ("t t t", "num_heads=1"),
    "ms.MultiHeadAttention": ("t t t", "num_heads=1"),
    "ms.GroupQueryAttention": ("t t t t t i i", "num_heads=1, kv_num_heads=1"),
    "RotaryEmbedding": ("t t t", "num_heads=1"),
    "ms.RotaryEmbedding": ("t l t t", ""),
    "ms.EmbedLayerNormalization": ("i i t t t t t", ""),
    "ms.DynamicQuantizeMatMul": ("t u f", ""),
    "ms.MatMulIntegerToFloat": ("t u f f", ""),
    "ms.MatMulNBits": ("t u t", "K=16, N=16, bits=8, block_size=16"),
    "ms.LinearAttention": ("t t t", "q_num_heads=1, kv_num_heads=1"),
    "ms.CausalConvWithState": ("t t", ""),
    "ms.GatedRMSNorm": ("t t t", ""),
    "ms.MoE": ("t t t t t", "k=1"),
    "ms.QMoE": ("t t u t t u t", "k=1"),
    "ms.DynamicQuantizeLSTM": ("t u u f i f f f f u f u", "hidden_size=1"),
    "ms.GatherBlockQuantized": ("u l t", ""),
    "ms.QAttention": ("t u f f f", "num_heads=1"),
    **dict.fromkeys(["ms.SkipLayerNormalization", "ms.SkipSimplifiedLayerNormalization"], ("t t t", "")),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization", "ms.BiasGelu", "ms.FusedMatMul"], ("t t", "")),
    **dict.fromkeys(["Gelu", "ms.Gelu", "ms.QuickGelu", "ms.FastGelu"], ("t", "")),
}
OUTPUTS = dict.fromkeys(["ms.LinearAttention", "ms.CausalConvWithState"], "y, y2")
OUTPUTS |= {"ms.GroupQueryAttention": "y, y2, y3", "ms.EmbedLayerNormalization": "y, y2"}
TYPES = {"b": "bool", "f": "float", "u": "uint8", "i": "int32", "l": "int64"}


def loads(name, dtype, letters, attributes="", opset=23):
    types = [TYPES.get(letter, dtype.name.lower()) for letter in letters.split()]
    inputs, operands = (", ".join(form.format(*pair) for pair in enumerate(types)) for form in ("{1}[] x{0}", "x{0}"))
    call = f"{name}{f'<{attributes}>' if attributes else ''}({operands})"
    model = model_of(f"g ({inputs}) => (y) {{ {OUTPUTS.get(name, 'y')} = {call} }}", opset)
    try:
        ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    except Exception:
        return False
    return True


@pytest.mark.parametrize("name", [name for name, record in OPERATORS.items() if record.cpu])
def test_every_type_of_a_record_loads(name):
    assert [dtype for dtype in OPERATORS[name].cpu if not loads(name, dtype, *NODES[name])] == []


def test_the_plain_operators_that_lack_a_kernel_do():
    operands = {"Where": "b t t", "CumSum": "t l", "Expand": "t l", "Pad": "t l", "TopK": "t l"}
    for name, dtype in sorted(WITHOUT_CPU_KERNEL):
        letters = operands.get(name, " ".join("t" * onnx.defs.get_schema(name).min_input))
        assert name == "TopK" or not loads(name, dtype, letters, opset=18), (name, dtype)


def test_a_float64_residual_stays_apart_from_its_norm():
    text = "g (double[B,S,8] x, double[B,S,8] z) => (double[B,S,8] y) { r = Add(z, x) y = LayerNormalization(r, w) }"
    assert optimized(model_of(text, w=np.ones(8))).ops == {"Add": 1, "LayerNormalization": 1}


def test_no_rule_trades_an_operator_for_one_without_a_kernel():
    text = 'g (bfloat16[B,4] a, bfloat16[4,4] b) => (bfloat16[B,4] y) { y = Einsum<equation="ij,jk->ik">(a, b) }'
    assert rewritten(model_of(text, 28)).ops == {"Einsum": 1}
    assert rewritten(model_of(text.replace("bfloat16", "float"), 28)).ops == {"MatMul": 1}


@pytest.mark.parametrize(("shift", "casts"), [("-1", 1), ("back", 1), ("0", 0)])
def test_a_gather_at_a_range_that_may_be_negative_is_hidden_from_the_runtime(shift, casts):
    body = "s = Shape(x); n = Gather(s, 1); back = Sub(10, n); r = Range(0, n, 1);"
    model = graph("float[B,S,2] x", body + f"q = Add(r, {shift}); p = Gather(W20x2, q); y = Add(x, p)")
    result = rewritten(model)
    assert result.ops["Cast"] == casts
    for feeds in (feeds_for(model, {"B": 1, "S": length}) for length in (1, 10, 11)):
        np.testing.assert_array_equal(Session(result.model).run(feeds)["y"], Session(model).run(feeds)["y"])


@pytest.mark.parametrize(("axis", "sums"), [(1, 1), (-1, 0)])
def test_a_residual_before_a_norm_of_several_axes_is_hidden_from_the_runtime(axis, sums):
    model = graph("float[B,S,8] x, float[B,S,8] z", f"a = Add(x, z); y = LayerNormalization<axis={axis}>(a, W8, W8)")
    result = rewritten(model, "onnx")
    assert result.ops["Sum"] == sums
    for feeds in (feeds_for(model, {"B": 2, "S": length}) for length in (1, 5)):
        want, got = Session(model, optimized=False).run(feeds)["y"], Session(result.model).run(feeds)["y"]
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "size"),
    [
        ("h = Mul(x, 1e-25); y = Mul(h, 1e-25)", 1e30),
        ("h = Mul(x, 1e25); y = Mul(h, [1e25, 1e25])", 1e-30),
        ("w = Mul(W2x2, 1e-25); h = MatMul(x, w); y = Mul(h, 1e-25)", 1e30),
    ],
)
def test_folded_constants_stay_in_range(body, size):
    model = graph("float[B,S,2] x", body)
    feeds = {"x": feeds_for(model, {})["x"] * np.float32(size)}
    want, got = (Session(version, optimized=False).run(feeds)["y"] for version in (model, rewritten(model).model))
    np.testing.assert_allclose(got, want, rtol=1e-4)


def test_a_quantizer_of_unknown_shape_is_recorded_with_its_own_type():
    body = (
        "r = Reshape(x, n) q, s, z = DynamicQuantizeLinear(r) p = MatMulInteger(q, "
        "w) c = Cast<to=1>(p) y = ReduceSum<keepdims=0>(c)"
    )
    model = model_of(f"g (float[B] x, int64[N] n) => (float y) {{ {body} }}", w=np.ones((4, 4), np.uint8))
    types = {value.name: value.type.tensor_type.elem_type for value in rewritten(model).model.graph.value_info}
    assert types["q"] == onnx.TensorProto.UINT8 and types.get("p") != onnx.TensorProto.UINT8


@pytest.mark.parametrize("other", ["Concat<axis=1>(x, x)", "Unsqueeze(x, axis)", "Identity(w)", "Reshape(x, flat)"])
@pytest.mark.parametrize("last", ["y = Identity(z)", "r = Relu(z) y = Flatten<axis=0>(r)"])
def test_branches_of_different_shapes_pass_the_full_check(other, last):
    branches = (
        f"then_branch = a () => (float[] p) {{ p = Neg(x) }}, else_branch = b () => (float[] q) {{ q = {other} }}"
    )
    text = f"g (float[B,4] x, bool c) => (float[?,?] y) {{ z = If<{branches}>(c) {last} }}"
    model = model_of(text, axis=np.array([0]), flat=np.array([-1]), w=(3, 5))
    onnx.checker.check_model(model, full_check=True)
    assert rewritten(model).ops["If"] == 1  # which runs the full check too
