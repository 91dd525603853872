"""Models that another tool has quantized."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import BERT, feeds_for, model_of, optimized
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static

from optimize_model import FusionOptions, optimize


class Calibration(CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def as_run(path, tmp_path):
    """The operators that are left after ONNX Runtime's own fusions."""
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(tmp_path / "as_run.onnx")
    ort.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@pytest.mark.parametrize(
    "settings", [{"per_channel": True, "reduce_range": True}, {"weight_type": QuantType.QUInt8}], ids=["s8", "u8"]
)
def test_dynamic_quantization_is_fused_and_keeps_its_integer_kernels(settings, tmp_path):
    given, written = tmp_path / "in.onnx", tmp_path / "out.onnx"
    quantize_dynamic(BERT, given, **settings)
    result = optimize(given, written, require_fused=True)
    assert (result.attention.fused, result.verification.status) == (2, "passed")
    kernels = as_run(written, tmp_path)
    assert (kernels["QAttention"], kernels["DynamicQuantizeMatMul"], kernels["LayerNormalization"]) == (2, 6, 5)
    assert not kernels["SkipLayerNormalization"] and not kernels["MatMulInteger"]
    again = optimize(given, options=FusionOptions(quantize="int8"), verify=False)
    assert again.after.operators == result.after.operators


def test_qdq_projections_keep_their_integer_kernels(tmp_path):
    model, given, written = onnx.load(BERT), tmp_path / "in.onnx", tmp_path / "out.onnx"
    weights = {weight.name for weight in model.graph.initializer}
    projections = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    samples = Calibration([feeds_for(model, {"batch_size": 4, "sequence_length": 9})])
    settings = {"reduce_range": True, "activation_type": QuantType.QUInt8}
    quantize_static(BERT, given, samples, nodes_to_quantize=projections, **settings)
    result = optimize(given, written, require_fused=True)
    assert (result.attention.fused, result.verification.status) == (2, "passed")
    kernels = as_run(written, tmp_path)
    assert (kernels["QLinearMatMul"], kernels["LayerNormalization"]) == (12, 5)


def attention(rest='"", mask', value="x, wv, zero", scale="scale", inputs="", outputs="", **changes):
    rng = np.random.default_rng(0)
    weights = {f"w{name}": rng.integers(-64, 64, (16, 16), np.int8) for name in "qkv"}
    weights |= {f"s{name}": rng.random(16, np.float32) / 100 for name in "qkv"}
    operands = {"q": ("x, wq, zero", "scale"), "k": ("x, wk, zero", "scale"), "v": (value, scale)}
    products = " ".join(
        f"i{n} = MatMulInteger({given}) f{n} = Cast<to=1>(i{n}) m{n} = Mul({factor}, s{n}) {n} = Mul(f{n}, m{n})"
        for n, (given, factor) in operands.items()
    )
    return model_of(
        f"""g (float[B,S,16] h, float[B,S,16] other, int32[B,S] mask{inputs}) => (float[B,S,?] y{outputs}) {{
            x, scale, zero = DynamicQuantizeLinear(h)
            x2, scale2, zero2 = DynamicQuantizeLinear(other)
            {products}
            y = ms.MultiHeadAttention<num_heads=2, unidirectional=1, mask_filter_value=-1e30>(q, k, v, {rest})
        }}""",
        **weights | changes,
    )


def test_integer_projections_join_their_attention():
    assert optimized(attention(), disable=["shared-rows"]).ops == {"DynamicQuantizeLinear": 1, "QAttention": 1}
    offsets = np.arange(16, dtype=np.int8)
    assert "QAttention" in optimized(attention("b", "x, wv, zero, z", b=(48,), z=offsets, sq=np.float32(0.01))).ops


@pytest.mark.parametrize(
    "case",
    [
        {"value": "x2, wv, zero2", "scale": "scale2"},
        {"value": "x, wv"},
        {"scale": "scale2"},
        {"rest": '"", mask, scores', "inputs": ", float[1,2,S,S] scores"},
        {"outputs": ", float[B,S,16] v"},
        {"wv": np.ones((16, 8), np.int8), "sv": np.float32(0.1)},
        {"wv": np.ones((16, 16), np.uint8)},
        {"sv": np.ones((1, 1, 16), np.float32) * np.arange(16, dtype=np.float32), "inputs": ", float[1,1,16] sv"},
        {"sv": np.arange(1, 17, dtype=np.float32).reshape(1, 1, 16) / 1000},
    ],
    ids=[
        "two inputs", "no zero point", "another scale", "bias", "read", "uneven", "mixed types", "overridable",
        "scales of rank 3",
    ],
)  # fmt: skip
def test_near_misses_keep_their_projections(case):
    assert "QAttention" not in optimized(attention(**case)).ops
