import numpy as np
import onnx
import pytest
from harness import model_of, optimized, rewritten

from optimize_model.graph.dims import Atom, estimate
from optimize_model.passes.convolutions import winograd

SIZES = (
    {"B": 1, "H": 3, "W": 3},
    {"B": 2, "H": 5, "W": 10},
    {"B": 1, "H": 8, "W": 12},
    {"B": 3, "H": 7, "W": 4},
    {"B": 0, "H": 4, "W": 4},
)


def block(conv="pads=[1,1,1,1]", w=(320, 256, 3, 3), bias=", b", dims="B,4,H,W", opset=18, stem=256):
    """The usual side of a latent is 32."""
    return model_of(
        f"""g (float[{dims}] latent) => (float[?,?,?,?] y) {{
            wide = Conv(latent, stem)
            active = Relu(wide)
            y = Conv<{conv}>(active, w{bias})
        }}""",
        opset,
        stem=(stem, 4, 1, 1),
        w=w,
        b=w[:1],
    )


def fires(model, sizes=SIZES[1:3], **options):
    return optimized(model, sizes=sizes, **options).rules["winograd"] == 1


def points(result):
    """Of one tile."""
    return next(tensor.dims[0] for tensor in result.model.graph.initializer if tensor.name == "winograd_input")


@pytest.mark.parametrize("bias", [", b", ""])
@pytest.mark.parametrize(
    "conv", ["pads=[1,1,1,1]", "pads=[0,2,3,1]", 'auto_pad="VALID"', 'auto_pad="SAME_LOWER"', "strides=[1,1]"]
)
def test_a_wide_convolution_gives_the_same_at_any_size(conv, bias):
    assert fires(block(conv, bias=bias), SIZES)


@pytest.mark.parametrize("dims", ["1,4,32,32", "2,4,30,33"])
def test_fixed_sizes_are_cropped_only_where_needed(dims):
    result = optimized(block(dims=dims), sizes=[{}])
    assert (points(result), result.ops["Slice"]) == (36, int("33" in dims))


def test_a_small_image_takes_small_tiles():
    assert points(optimized(block(dims="2,4,8,8", w=(768, 768, 3, 3), stem=768), sizes=[{}])) == 16


def test_a_large_image_takes_tall_tiles():
    result = optimized(block(dims="B,4,191,W", w=(128, 128, 3, 3), stem=128), sizes=SIZES[:2])
    assert points(result) == 48


def enlarged(conv="pads=[1,1,1,1]", factors=(2, 2), dims="B,4,H,W"):
    return model_of(
        f"""g (float[{dims}] latent) => (float[?,?,?,?] y) {{
            wide = Conv(latent, stem)
            large = Resize<mode="nearest">(wide, "", scales)
            y = Conv<{conv}>(large, w, b)
        }}""",
        stem=(128, 4, 1, 1),
        scales=np.array([1, 1, *factors], np.float32),
        w=(96, 128, 3, 3),
        b=(96,),
    )


def test_a_later_resize_is_no_decision():
    model = model_of(
        'g (float[1,256,32,32] x) => (float[?,?,?,?] y) { c = Conv(x, w) y = Resize(c, "", scales) }',
        w=(256, 256, 3, 3),
        scales=np.array([1, 1, 2, 2], np.float32),
    )
    assert fires(model, [{}])


def test_repeated_pixels_need_fewer_points():
    result = optimized(enlarged(), sizes=[{"B": 1, "H": 1, "W": 1}, *SIZES])
    assert points(result) == 25 and "Resize" not in result.ops


@pytest.mark.parametrize(
    "model",
    [block(dims="B,4,H,200", w=(320, 128, 3, 3), stem=128), enlarged(dims="B,4,H,200")],
    ids=["plain", "enlarged"],
)
def test_a_large_layer_works_in_bands_at_any_height(model, monkeypatch):
    monkeypatch.setattr(winograd, "_BAND", 1 << 18)
    monkeypatch.setattr(winograd, "_LEAST_ROWS", 11)
    result = optimized(model, sizes=[{"B": batch, "H": height} for batch, height in ((1, 1), (2, 2), (1, 3), (2, 14))])
    assert result.ops["MatMul"] >= 6


def test_a_layer_that_changes_the_height_is_one_band():
    result = rewritten(block("pads=[0,1,0,1]", dims="1,4,130,128", w=(256, 256, 3, 3)))
    assert result.ops["MatMul"] == 2 < rewritten(block(dims="1,4,130,128", w=(256, 256, 3, 3))).ops["MatMul"]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (enlarged(factors=(2, 3)), {}),
        (enlarged("pads=[0,1,1,1]"), {}),
        (enlarged(dims="B,4,2,2"), {}),
        (enlarged(), {"disable": ["winograd"]}),
    ],
    ids=["factor", "padding", "small", "disabled"],
)
def test_other_upsampling_is_a_conv_transpose(model, options):
    assert optimized(model, sizes=SIZES[1:2], **options).ops["ConvTranspose"] == 1


def test_the_file_does_not_grow():
    assert rewritten(block()).model.ByteSize() < block().ByteSize() * 1.02


@pytest.mark.parametrize(
    "model",
    [
        block("strides=[1,2]"),
        block("dilations=[2,1]"),
        block("group=2", w=(320, 256, 3, 3), stem=512),
        block(w=(320, 256, 3, 1)),
        block(w=(64, 64, 3, 3), stem=64),
        block(w=(4, 256, 3, 3)),
    ],
    ids=["strided", "dilated", "grouped", "3x1", "narrow", "few outputs"],
)
def test_other_convolutions_stay(model):
    assert not fires(model)


@pytest.mark.parametrize("dims", ["1,4,8,8", "1,4,512,512"], ids=["small", "large"])
def test_an_image_that_gains_nothing_or_takes_too_much_memory_stays(dims):
    assert "winograd" not in rewritten(block(dims=dims)).rules


def test_an_image_of_unknown_size_stays():
    model = model_of(
        """g (float[B,256,H,W] x, int64[4] sizes) => (float[?,?,?,?] y) {
            image = Reshape(x, sizes)
            y = Conv(image, w)
        }""",
        18,
        w=(256, 256, 3, 3),
    )
    assert "winograd" not in rewritten(model).rules


def test_a_weight_that_is_an_input_stays():
    model = block()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (320, 256, 3, 3)))
    assert "winograd" not in rewritten(model).rules


def test_a_convolution_in_a_body_stays():
    model = model_of(
        """g (float[1,256,32,32] x, bool flag) => (float[?,?,?,?] y) {
            y = If(flag) <then_branch = a () => (float[?,?,?,?] p) { p = Conv(x, w) },
                          else_branch = b () => (float[?,?,?,?] q) { q = Relu(x) }>
        }""",
        18,
        w=(256, 256, 3, 3),
    )
    assert "winograd" not in rewritten(model).rules


@pytest.mark.parametrize(
    "options",
    [{"target": "cuda"}, {"target": "onnx"}, {"target": "web"}, {"float16": True}, {"disable": ["winograd"]}],
    ids=str,
)
def test_it_is_for_float32_on_the_cpu_provider(options):
    assert "winograd" not in rewritten(block(), **options).rules


def test_a_size_is_estimated_through_divisions():
    side = Atom("input")
    half = Atom("div", args=(side.dim + 1, 2))
    assert estimate(half.dim * 3 + side.dim, {side: 7}) == 19
    assert estimate(half.dim * Atom("unknown").dim, {side: 7}) is None
