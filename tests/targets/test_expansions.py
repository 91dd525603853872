"""Each CUDA-only operator against NumPy written from its specification: expanded on the CPU, and itself on a GPU."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from optimize_model.runtime import session as runtime
from optimize_model.runtime.process import Refused
from optimize_model.runtime.session import Session
from optimize_model.runtime.worker import operators_on_cpu
from optimize_model.targets import Target
from optimize_model.targets.operators import OPERATORS

F32 = np.float32
erf = np.vectorize(math.erf)


@dataclass
class Case:
    op: str
    inputs: list
    expected: list
    attributes: dict = field(default_factory=dict)
    fed: tuple = (0,)
    """The slots that are graph inputs of unknown sizes. The others are initializers."""

    def changed(self, inputs=(), **attributes):
        values = dict(enumerate(self.inputs)) | dict(inputs)
        listed = [values.get(slot) for slot in range(max(values) + 1)]
        return replace(self, inputs=listed, attributes=self.attributes | attributes)

    def run(self, opset=17, nested=False):
        def info(name, array):
            return helper.make_tensor_value_info(name, ir.DataType.from_numpy(array.dtype), [None] * array.ndim)

        names = ["" if value is None else f"x{slot}" for slot, value in enumerate(self.inputs)]
        feeds = {names[slot]: self.inputs[slot] for slot in self.fed}
        weights = [numpy_helper.from_array(v, n) for n, v in zip(names, self.inputs) if n and n not in feeds]
        outputs = [info(f"y{index}", array) for index, array in enumerate(self.expected)]
        node = helper.make_node(self.op, names, [o.name for o in outputs], domain="com.microsoft", **self.attributes)
        if nested:
            body = helper.make_graph([node], "body", [], outputs)
            outputs = [info(f"z{index}", array) for index, array in enumerate(self.expected)]
            node = helper.make_node("If", ["flag"], [o.name for o in outputs], then_branch=body, else_branch=body)
            feeds["flag"] = np.array([True])
        graph = helper.make_graph([node], "g", [info(*feed) for feed in feeds.items()], outputs, weights)
        imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        return list(Session(model, Target("cuda")).run(feeds).values())


def normal(seed, dtype, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attend(q, k, v, heads, bias=0.0, scale=None):
    """One sequence: (S,D) each."""
    q, k, v = (np.stack(np.split(part.astype(float), heads, axis=1)) for part in (q, k, v))
    weights = softmax(q @ k.swapaxes(1, 2) * (scale or q.shape[-1] ** -0.5) + bias)
    return np.concatenate(weights @ v, axis=1)


def normalize_groups(x, gamma, beta, groups, epsilon, silu):
    parts = np.split(x.astype(float), groups, axis=3)
    axes = {"axis": (1, 2, 3), "keepdims": True}
    y = np.concatenate([(p - p.mean(**axes)) / np.sqrt(p.var(**axes) + epsilon) for p in parts], axis=3) * gamma + beta
    return y / (1 + np.exp(-y)) if silu else y


def group_norm(t, silu=1):
    (x,), (gamma, beta) = normal(0, t, (2, 3, 5, 12)), normal(1, F32, 12, 12)
    y = normalize_groups(x, gamma, beta, 3, 0.1, silu)
    return Case("GroupNorm", [x, gamma, beta], [y.astype(t)], {"groups": 3, "activation": silu, "epsilon": 0.1})


def skip_group_norm(t, skip_shape=(2, 3, 5, 12)):
    (x, skip, bias), (gamma, beta) = normal(0, t, (2, 3, 5, 12), skip_shape, 12), normal(1, F32, 12, 12)
    total = x.astype(float) + (skip if skip.ndim == 4 else skip[:, None, None]) + bias
    expected = [normalize_groups(total, gamma, beta, 2, 1e-5, False).astype(t), total.astype(t)]
    return Case("SkipGroupNorm", [x, gamma, beta, skip, bias], expected, {"groups": 2, "activation": 0}, fed=(0, 3))


def bias_split_gelu(t, width=2560):
    x, bias = normal(0, t, (2, 3, width), width)
    left, right = np.split(x.astype(float) + bias, 2, axis=2)
    return Case("BiasSplitGelu", [x, bias], [(left * gelu(right)).astype(t)])


def bias_add(t):
    x, bias, skip = normal(0, t, (2, 3, 320), 320, (2, 3, 320))
    return Case("BiasAdd", [x, bias, skip], [x + bias + skip], fed=(0, 2))


def nhwc_conv(t):
    x, weight, bias = normal(0, t, (2, 7, 6, 4), (6, 3, 2, 2), 6)
    padded = np.pad(x.astype(float), ((0, 0), (1, 1), (0, 0), (0, 0)))
    y = np.zeros((2, 4, 5, 6))
    for row, column, out in np.ndindex(4, 5, 6):
        patch = padded[:, 2 * row : 2 * row + 3, column : column + 2, out // 3 * 2 : out // 3 * 2 + 2]
        y[:, row, column, out] = (patch * weight[out]).sum(axis=(1, 2, 3)) + bias[out]
    return Case("NhwcConv", [x, weight, bias], [y.astype(t)], {"group": 2, "strides": [2, 1], "pads": [1, 0, 1, 0]})


def gemm_fast_gelu(t):
    x, weight, bias = normal(0, t, (2, 3, 4), (4, 5), 5)
    y = x.astype(float) @ weight + bias
    y = y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))) / 2
    return Case("GemmFastGelu", [x, weight, bias], [y.astype(t)])


LENGTHS, ENDS = np.int32([1, 4, 2]), np.int32([0, 1, 5, 7])
OFFSETS = np.int32([[0, 4, 5, 6], [7, 8, 9, 1], [2, 3, 10, 11]])
REAL = np.arange(4) < LENGTHS[:, None]


def remove_padding(t):
    (x,) = normal(0, t, (3, 4, 8))
    return Case("RemovePadding", [x, LENGTHS], [x[REAL], OFFSETS, ENDS, np.int32([4])], fed=(0, 1))


def restore_padding(t):
    (x,) = normal(0, t, (3, 4, 8))
    return Case("RestorePadding", [x[REAL], OFFSETS], [x * REAL[..., None]], fed=(0, 1))


def attend_packed(q, k, v, bias, scale=None):
    rows = [slice(start, end) for start, end in pairwise(ENDS)]
    return np.concatenate([attend(q[r], k[r], v[r], 2, b[:, :n, :n], scale) for r, b, n in zip(rows, bias, LENGTHS)])


def packed_attention(t):
    x, weight, bias, extra = normal(0, t, (7, 6), (6, 48), 48, (3, 2, 4, 4))
    y = attend_packed(*np.split(x.astype(float) @ weight + bias, [8, 16], axis=1), extra, scale=0.1)
    attributes = {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 32], "scale": 0.1}
    return Case("PackedAttention", [x, weight, bias, OFFSETS, ENDS, extra], [y.astype(t)], attributes, (0, 3, 4, 5))


def packed_multi_head_attention(t, stacked=False):
    parts, bias = normal(0, t, (3, 7, 16), 48)
    y = attend_packed(*(parts.astype(float) + bias.reshape(3, 1, 16)), np.zeros((3, 1, 4, 4)))
    data = [np.stack(parts.reshape(3, 7, 2, 8), axis=2), None, None] if stacked else list(parts)
    return Case("PackedMultiHeadAttention", [*data, bias, OFFSETS, ENDS], [y.astype(t)], {"num_heads": 2}, (0, 4, 5))


def packed_qkv(t):
    (parts,) = normal(0, t, (3, 2, 5, 16))
    y = np.stack([attend(*parts[:, row], 2) for row in range(2)])
    return Case("MultiHeadAttention", [np.stack(parts.reshape(3, 2, 5, 2, 8), axis=3)], [y.astype(t)], {"num_heads": 2})


def packed_kv(t):
    q, parts = normal(0, t, (2, 3, 16), (2, 2, 5, 16))
    y = np.stack([attend(q[row], *parts[:, row], 2, scale=0.5) for row in range(2)])
    kv = np.stack(parts.reshape(2, 2, 5, 2, 8), axis=3)
    return Case("MultiHeadAttention", [q, kv], [y.astype(t)], {"num_heads": 2, "scale": 0.5}, (0, 1))


def int8(x, scale):
    return np.clip(np.rint(x / scale), -128, 127).astype(np.int8)


def bytes_of(seed, *shapes):
    return [int8(x, 0.03) for x in normal(seed, float, *shapes)]


def scales(*values):
    return [np.array(value, F32) for value in values]


def by_columns(weight):
    return weight.T.reshape(weight.shape)


ROWS = {"order_input": 1, "order_output": 1}


def quantize(t):
    (x,) = normal(0, t, (2, 4, 32))
    return Case("QuantizeWithOrder", [x, *scales(0.011)], [int8(x.astype(float), 0.011)], ROWS)


def dequantize(t):
    (x,) = bytes_of(0, (2, 4, 32))
    to = int(ir.DataType.from_numpy(np.dtype(t)))
    return Case("DequantizeWithOrder", [x, *scales(0.3)], [(x * 0.3).astype(t)], ROWS | {"to": to})


def ordered_gelu(_):
    (x,) = bytes_of(0, (2, 4, 32))
    return Case("QOrderedGelu", [x, *scales(0.03, 0.017)], [int8(gelu(x * 0.03), 0.017)])


def ordered_layer_norm(t):
    (x,), (gamma, beta) = bytes_of(0, (2, 4, 32)), normal(1, t, 32, 32)
    real = x * 0.03
    y = (real - real.mean(-1, keepdims=True)) / np.sqrt(real.var(-1, keepdims=True) + 0.1) * gamma + beta
    inputs = [x, *scales(0.03), gamma, beta, *scales(0.04)]
    return Case("QOrderedLayerNormalization", inputs, [int8(y, 0.04)], {"epsilon": 0.1})


def ordered_matmul(_):
    (a, b, c), (bias,) = bytes_of(0, (2, 4, 32), (32, 16), (1, 4, 16)), normal(1, F32, 16)
    columns = np.linspace(0.01, 0.04, 16, dtype=F32)
    y = int8((a * 0.03) @ (b * columns) + bias + c * 0.05, 0.13)
    inputs = [a, *scales(0.03), by_columns(b), columns, *scales(0.13), bias, c, *scales(0.05)]
    return Case("QOrderedMatMul", inputs, [y], {"order_A": 1, "order_B": 0, "order_Y": 1})


def ordered_attention(_, length=16):
    (x, weights), (biases,) = bytes_of(0, (2, length, 48), (3, 48, 32)), normal(1, F32, (3, 32))
    mask = np.ones((2, length), np.int32)
    mask[1, 2::3] = 0
    gemm, stored = (0.043, 0.053, 0.061), (0.0041, 0.0047, 0.0059)
    q, k, v = (
        (int8((x * 0.03) @ (w * s) + b, out) * out).reshape(2, length, 2, 16).swapaxes(1, 2)
        for w, s, b, out in zip(weights, stored, biases, gemm)
    )
    scores = int8(q @ k.swapaxes(2, 3), 0.31) * 0.31 / 4
    probabilities = int8(softmax(np.where(mask[:, None, None], scores, -np.inf)), 0.0081) * 0.0081
    y = int8((probabilities @ v).swapaxes(1, 2).reshape(2, length, 32), 0.037)
    inputs = [x, *scales(0.03, *gemm), *map(by_columns, weights), *scales(*stored), *biases]
    attributes = ROWS | {"order_weight": 0, "num_heads": 2, "qkv_hidden_sizes": [32] * 3}
    return Case("QOrderedAttention", [*inputs, *scales(0.31, 0.0081, 0.037), mask], [y], attributes, (0, 17))


CASES = {
    **{make.__name__: make for make in (group_norm, skip_group_norm, bias_split_gelu, bias_add, nhwc_conv)},
    **{make.__name__: make for make in (remove_padding, restore_padding, packed_attention, packed_qkv, packed_kv)},
    **{make.__name__: make for make in (packed_multi_head_attention, gemm_fast_gelu, quantize, dequantize)},
    **{make.__name__: make for make in (ordered_gelu, ordered_layer_norm, ordered_matmul, ordered_attention)},
    "plain_group_norm": lambda t: group_norm(t, silu=0),
    "skip_per_row": lambda t: skip_group_norm(t, (2, 12)),
    "skip_per_row_4d": lambda t: skip_group_norm(t, (2, 1, 1, 12)),
    "stacked_tokens": lambda t: packed_multi_head_attention(t, stacked=True),
}


def assert_matches(case, results):
    for want, got in zip(case.expected, results, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype == np.int8:  # A value halfway between two steps may round either way in float32.
            assert np.abs(got.astype(int) - want).max() <= 1 and (got != want).mean() < 0.01
        else:
            tolerance = {np.float32: 1e-5, np.float16: 2e-3, np.int32: 0}[want.dtype.type]
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * float(np.abs(want).max()))


def test_every_expansion_has_a_case():
    assert {make(F32).op for make in CASES.values()} == {
        name.removeprefix("ms.") for name, record in OPERATORS.items() if record.expansion
    }


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("dtype", "opset", "nested"), [(F32, 13, False), (F32, 18, True), (np.float16, 14, True), (np.float16, 24, False)]
)
def test_expansion_computes_the_specification(name, dtype, opset, nested):
    case = CASES[name](dtype)
    assert_matches(case, case.run(opset, nested))


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(set(CASES) - {"gemm_fast_gelu"}))
def test_cuda_kernel_computes_the_specification(name):
    case = CASES[name](np.float16)
    assert_matches(case, case.run())


def zeros(*shape, dtype=F32):
    return np.zeros(shape, dtype)


@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    ("case", "limit"),
    [
        (group_norm(F32).changed(channels_last=0), "channels_last"),
        (group_norm(F32).changed(groups=4), "even number of channels"),
        (group_norm(F32).changed({1: zeros(1028), 2: zeros(1028)}, groups=2), "up to 512"),
        (group_norm(F32).changed(activation=2), "activation"),
        (group_norm(F32).changed({0: zeros(2, 15, 12)}), "rank 4"),
        (group_norm(np.float16).changed({1: zeros(12, dtype=np.float16)}), "float32"),
        (skip_group_norm(F32).changed({3: zeros(1, 3, 5, 12)}), "needs a skip"),
        (skip_group_norm(F32).changed({3: zeros(1, 12)}), "needs a skip"),
        (bias_split_gelu(F32, width=64), "not 64"),
        (bias_add(F32).changed({2: zeros(1, 3, 320)}), "needs a skip"),
        (bias_add(F32).changed({1: zeros(1)}), "bias for each channel"),
        (packed_attention(F32).changed(qkv_hidden_sizes=[8, 32, 8]), "one width"),
        (packed_attention(F32).changed({5: zeros(3, 1, 1, 4)}), "padded"),
        (packed_attention(F32).changed({2: None}), "needs input 2"),
        (packed_kv(F32).changed({3: zeros(48)}), "no bias"),
        (packed_qkv(F32).changed(num_heads=4), "layout"),
        (packed_qkv(F32).changed(num_heads=2048), "at most 1024"),
        (packed_qkv(F32).changed({6: zeros(2, 2, 1, 8), 7: zeros(2, 2, 1, 8)}), "no cache"),
        (packed_kv(F32).changed({1: zeros(2, 3, 16), 2: zeros(2, 3, 16), 6: zeros(2, 2, 1, 8)}), "present"),
        (quantize(F32).changed(order_input=0), "order_input"),
        (dequantize(F32).changed(to=11), "only float32"),
        (ordered_gelu(F32).changed(order_X=1, order_Y=2), "order_X"),
        (ordered_layer_norm(F32).changed(axis=1), "last axis"),
        (ordered_layer_norm(F32).changed(order_Y=2), "row-major"),
        (ordered_matmul(F32).changed(order_B=1), "order_B"),
        (ordered_matmul(F32).changed({1: zeros(1)}), "constant of rank 0"),
        (ordered_matmul(F32).changed({6: zeros(1, 16, dtype=np.int8)}), "needs a C"),
        (replace(ordered_matmul(F32), fed=(0, 5)), "input 5 to be a constant"),
        (ordered_attention(F32, length=12), "length divisible by 16"),
        (ordered_attention(F32).changed(num_heads=4), "head size"),
        (ordered_attention(F32).changed(qkv_hidden_sizes=[32, 32, 64]), "three equal"),
        (ordered_attention(F32).changed(unidirectional=1), "ignores"),
        (ordered_attention(F32).changed({17: zeros(2, dtype=np.int32)}), "rank 2"),
    ],
    ids=lambda value: value.op if isinstance(value, Case) else value,
)
def test_a_node_past_its_kernels_limits_is_refused(case, limit):
    with pytest.raises(Refused, match=f"on CUDA, {case.op} 'y0' .*{limit}"):
        case.run()


def test_costly_operators_on_the_cpu_are_named():
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[N,N] x) => (int64[2] y) { m = MatMul(x, x) y = Shape(m) }'
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options)
    assert operators_on_cpu(session) == ["MatMul"]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_silent_fall_back_to_the_cpu_is_refused(monkeypatch):
    if runtime.has_gpu():
        pytest.skip("needs a machine where CUDA falls back")
    monkeypatch.setattr(runtime, "has_gpu", lambda: True)
    with pytest.raises(Refused, match="fell back"):
        packed_kv(F32).changed({1: zeros(2, 3, 16), 2: zeros(2, 3, 16)}).run()
