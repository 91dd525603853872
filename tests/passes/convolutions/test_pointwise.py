import numpy as np
import pytest
from harness import model_of, optimized, rewritten

SIZES = ({"B": 1, "S": 2}, {"B": 3, "S": 7})
EVERYWHERE = {"enable": ["linear-as-conv"]}
FEED_FORWARD = "h = MatMul(x, up) i = Add(h, b) a = Relu(i) y = MatMul(a, down)"


def layers(body=FEED_FORWARD, dims="2,5,256", **weights):
    given = {"up": (256, 272), "b": (272,), "down": (272, 256)} | weights
    return model_of(f"g (float[{dims}] x) => (float[{','.join('?' * len(dims.split(',')))}] y) {{ {body} }}", **given)


def test_neighbouring_layers_stay_in_the_layout_of_images():
    ops = optimized(layers(), sizes=[{}], **EVERYWHERE).ops
    assert (ops["Conv"], ops["Transpose"], ops["Add"]) == (2, 2, 0)


@pytest.mark.parametrize(("settings", "up"), [("transB=0", (256, 272)), ("transB=1", (272, 256))])
def test_a_gemm_is_a_linear_layer_too(settings, up):
    assert optimized(layers(f"y = Gemm<{settings}>(x, up, b)", "3,256", up=up), sizes=[{}], **EVERYWHERE).ops["Conv"]


@pytest.mark.parametrize(
    "model",
    [
        layers(dims="B,5,256"),
        layers(up=(256, 128), b=(128,), down=(128, 256)),
        layers(up=(256, 260), b=(260,), down=(260, 256)),
        layers("h = MatMul(x, up) a = Relu(h) y = MatMul(a, up)", up=(256, 256)),
        layers("h = MatMul(x, up) y = Floor(h)"),
        layers("y = Gemm<alpha=2.0>(x, up)", "3,256"),
        layers("y = Gemm<transA=1>(x, up)", "256,3"),
        layers("y = Gemm(x, up, b)", "3,256", b=(3, 272)),
    ],
    ids=["maybe empty", "narrow", "partial block", "shared", "rounded", "scaled", "transposed", "matrix added"],
)
def test_other_products_stay(model):
    assert "Conv" not in rewritten(model, **EVERYWHERE).ops


@pytest.mark.parametrize("options", [{}, {"target": "onnx", **EVERYWHERE}, {"float16": True, **EVERYWHERE}], ids=str)
def test_it_is_for_float32_on_the_cpu_provider_and_no_default_for_tokens(options):
    assert "Conv" not in rewritten(layers(), **options).ops


def test_frames_of_a_waveform_need_no_flag():
    model = model_of(
        """g (float[B,1,S] wave) => (float[?,?,?] y) {
            c = Conv<strides=[2]>(wave, k) x = Transpose<perm=[0,2,1]>(c)
            scores = MatMul(x, c) weights = Softmax(scores) mixed = MatMul(weights, x)
            y = MatMul(mixed, w)
        }""",
        k=np.linspace(-0.1, 0.1, 512, dtype=np.float32).reshape(256, 1, 2),
        w=(256, 256),
    )
    assert optimized(model, sizes=SIZES).rules["linear-as-conv"] == 1
