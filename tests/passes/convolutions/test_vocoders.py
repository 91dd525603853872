import numpy as np
import onnxruntime as ort
import pytest
from harness import assert_same, feeds_for, model_of, optimized, rewritten

from optimize_model.passes.convolutions import usual_sizes

LENGTHS = [{"B": batch, "L": length} for batch, length in ((1, 1), (2, 9), (1, 31), (3, 200), (1, 2501), (1, 30_011))]
STACK = """a = LeakyRelu<alpha=0.1>(x)
    c = Conv<dilations=[3], pads=[9,9]>(a, w, b)
    r = Add(c, x)
    s = LeakyRelu<alpha=0.1>(r)
    d = Conv<pads=[10,0]>(s, v)
    t = Add(d, r)
    y = Div(t, three)"""


@pytest.fixture(autouse=True)
def long_signals(monkeypatch):
    monkeypatch.setattr(usual_sizes, "_FRAMES", 20_000)


def stack(body=STACK, inputs="", outputs="", channels=16, length="L", opset=18, **weights):
    given = {"w": (channels, channels, 7), "v": (channels, channels, 11), "b": (channels,), "three": np.float32(3)}
    text = f"g (float[B,{channels},{length}] x{inputs}) => (float[?,?,?] y{outputs}) {{ {body} }}"
    return model_of(text, opset, **(given | weights))


@pytest.mark.parametrize("opset", [14, 18])
def test_a_stack_gives_the_same_on_segments_at_any_length(opset):
    assert optimized(stack(opset=opset), sizes=LENGTHS).rules["conv-segments"]


def test_masks_and_constants_are_cut_or_broadcast():
    body = STACK.replace("y = Div(t, three)", "m = Mul(t, gate) k = Mul(m, gain) y = Conv<pads=[3,3]>(k, w)")
    result = optimized(stack(body, ", float[B,1,L] gate", gain=(16, 1)), sizes=LENGTHS[:5])
    assert result.rules["conv-segments"] == 1


def test_the_runtime_keeps_its_blocked_layout_through_the_stack(tmp_path):
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(tmp_path / "loaded.onnx")
    model, result = stack(), rewritten(stack())
    session, feeds = ort.InferenceSession(result.model.SerializeToString(), options), feeds_for(model, LENGTHS[4])
    want = ort.InferenceSession(model.SerializeToString()).run(None, feeds)[0]
    np.testing.assert_allclose(session.run(None, feeds)[0], want, rtol=0, atol=1e-5 * np.abs(want).max())
    loaded = [node.op_type for node in type(model).FromString((tmp_path / "loaded.onnx").read_bytes()).graph.node]
    assert loaded.count("ReorderInput") <= 1 and "LeakyRelu" not in loaded


def test_a_result_that_is_read_elsewhere_ends_a_stack():
    result = optimized(
        stack(outputs=", float[?,?,?] r", v=(16, 16, 21), body=STACK.replace("10,0", "10,10")), sizes=LENGTHS[2:5]
    )
    assert result.rules["conv-segments"] == 1


@pytest.mark.parametrize(
    "model",
    [
        stack(length=300),
        stack(channels=24),
        stack(channels=144),
        stack("y = Conv<pads=[3,3]>(x, w)"),
        stack("c = Conv(x, v) y = Conv(c, v)"),
        stack("c = Conv<pads=[5,5], strides=[2]>(x, v) y = Conv<pads=[5,5], strides=[2]>(c, v)"),
        stack("c = Conv<pads=[5,5], group=2>(x, v) y = Conv<pads=[5,5], group=2>(c, v)", channels=32, v=(32, 16, 11)),
        stack(STACK.replace("Add(c, x)", "Add(c, z)"), ", float[B,1,M] z"),
        stack(STACK.replace("y = Div(t, three)", "y = Floor(t)")),
    ],
    ids=["short", "partial blocks", "wide", "alone", "unpadded", "strided", "grouped", "may broadcast", "rounded"],
)
def test_other_stacks_stay(model):
    assert "conv-segments" not in rewritten(model).rules


@pytest.mark.parametrize("options", [{"target": "cuda"}, {"target": "onnx"}, {"float16": True}], ids=str)
def test_segments_are_for_float32_on_the_cpu_provider(options):
    assert "conv-segments" not in rewritten(stack(), **options).rules


def upsampler(settings="strides=[4], pads=[2,2]", u=(32, 16, 8), bias=", b", length="L", then="y = Identity(x)"):
    text = f"g (float[B,32,{length}] z) => (float[?,?,?] y) {{ x = ConvTranspose<{settings}>(z, u{bias}) {then} }}"
    return model_of(text, u=u, b=(16,), w=(16, 16, 7), v=(16, 16, 11), three=np.float32(3))


@pytest.mark.parametrize(
    "model",
    [
        upsampler(),
        upsampler("strides=[4]", bias=""),
        upsampler("strides=[4], pads=[5,0], output_padding=[3]", (32, 16, 12)),
    ],
)
def test_a_conv_transpose_is_one_product(model):
    assert "ConvTranspose" not in optimized(model, sizes=LENGTHS[:4]).ops


def test_segments_are_cut_straight_from_the_product():
    model = upsampler(then=STACK)
    result = rewritten(model)
    assert_same(model, result.model, [feeds_for(model, sizes) for sizes in LENGTHS[:5]])
    assert (result.ops["Transpose"], result.ops["Slice"]) == (4, 0)


@pytest.mark.parametrize(
    "model",
    [
        upsampler(u=(32, 16, 7)),
        upsampler(u=(32, 16, 4)),
        upsampler("strides=[2]"),
        upsampler("strides=[4], dilations=[2]"),
        upsampler("strides=[8], group=2", (32, 8, 16)),
        upsampler('strides=[4], auto_pad="SAME_UPPER"'),
        upsampler(length=20),
    ],
    ids=["ragged", "no overlap", "narrow", "dilated", "grouped", "pads by itself", "short"],
)
def test_other_conv_transposes_stay(model):
    assert "ConvTranspose" in rewritten(model).ops


def wide(settings="pads=[1,0]", w=(192, 16, 3), channels=16):
    text = f"g (float[B,{channels},L] x) => (float[?,?,?] y) {{ y = Conv<{settings}>(x, w, b) }}"
    return model_of(text, w=w, b=w[:1])


@pytest.mark.parametrize(
    "settings", ["pads=[1,0], kernel_shape=[3]", "strides=[2], dilations=[3]", 'auto_pad="SAME_LOWER", strides=[2]']
)
def test_a_wide_convolution_is_lifted_on_request(settings):
    assert optimized(wide(settings), sizes=LENGTHS[1:4], enable=["lift-conv"]).rules["lift-conv"] == 1
    assert "lift-conv" not in rewritten(wide(settings)).rules


@pytest.mark.parametrize(
    "model",
    [wide(w=(192, 16, 1)), wide(w=(64, 16, 3)), wide(w=(192, 20, 3), channels=20), wide("group=2", channels=32)],
    ids=["one tap", "narrow", "partial block", "grouped"],
)
def test_other_convolutions_are_not_lifted(model):
    assert "lift-conv" not in rewritten(model, enable=["lift-conv"]).rules
