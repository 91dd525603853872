import itertools

import numpy as np
import onnx
import pytest
from harness import EXPORTS, assert_same, model_of, optimized, rewritten

SIZES = ({"B": 1, "H": 1, "W": 1}, {"B": 2, "H": 3, "W": 4}, {"B": 1, "H": 6, "W": 5})
LARGER = SIZES[1:]
PYTORCH = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'


def block(resize=PYTORCH, conv="pads=[1,1,1,1]", scales=(1, 1, 2, 2), w=(5, 16, 3, 3), bias=", b", opset=19):
    return model_of(
        f"""g (float[B,16,H,W] x) => (float[?,?,?,?] y) {{
            large = Resize<{resize}>(x, roi, scales)
            y = Conv<{conv}>(large, w{bias})
        }}""",
        opset,
        roi=np.zeros(0, np.float32),
        scales=np.array(scales, np.float32),
        w=w,
        b=w[:1],
    )


def fires(model, sizes=SIZES, **options):
    ops = optimized(model, sizes=sizes, **options).ops
    assert ops["Resize"] + ops["ConvTranspose"] == 1
    return ops["ConvTranspose"] == 1


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize("bias", [", b", ""])
def test_the_small_image_is_convolved_with_the_same_weights(target, bias):
    result = optimized(block(bias=bias), sizes=SIZES, target=target)
    assert result.ops == {"ConvTranspose": 1, "Conv": 1}
    assert max(np.prod(weight.dims) for weight in result.model.graph.initializer) == 5 * 16 * 3 * 3


def test_an_empty_batch_still_runs():
    assert fires(block(), [{"B": 0, "H": 2, "W": 2}])


def test_cuda_and_disable_keep_the_plain_form():
    assert "Resize" in rewritten(block(), "cuda").ops
    assert not fires(block(), disable=["upsample-conv"])


ROUNDING = {"round_prefer_floor", "round_prefer_ceil"}
REPEATING = {
    "asymmetric": {"floor", "round_prefer_floor"},
    "half_pixel": ROUNDING,
    "pytorch_half_pixel": ROUNDING,
    "half_pixel_symmetric": ROUNDING,
    "tf_half_pixel_for_nn": {"floor"},
    "align_corners": set(),
}


@pytest.mark.parametrize(
    ("coordinates", "nearest"), list(itertools.product(REPEATING, ["floor", "ceil", *sorted(ROUNDING)]))
)
def test_only_modes_that_repeat_each_pixel(coordinates, nearest):
    modes = f'coordinate_transformation_mode="{coordinates}", nearest_mode="{nearest}"'
    model = block(modes, opset=11 if coordinates.startswith("tf") else 19)
    assert fires(model) == (nearest in REPEATING[coordinates])


@pytest.mark.parametrize(
    "case",
    [
        {"resize": 'mode="nearest"'},
        {"resize": "axes=[-1,2]", "scales": (3, 2)},
        {"scales": (1, 1, 3, 4)},
        {"scales": (1, 1, 1, 2), "w": (5, 16, 5, 3)},
        {"conv": "pads=[0,0,0,0]"},
        {"conv": "pads=[2,0,1,2]"},
        {"conv": "pads=[2,1,2,1], dilations=[2,1]"},
        {"conv": 'auto_pad="VALID"'},
        {"conv": 'auto_pad="SAME_UPPER"', "w": (5, 16, 4, 3)},
        {"conv": 'auto_pad="SAME_LOWER"', "w": (5, 16, 3, 4)},
        {"conv": "pads=[2,2,2,2]", "w": (5, 16, 5, 5)},
    ],
    ids=str,
)
def test_other_factors_kernels_and_paddings(case):
    assert fires(block(**case), LARGER)


@pytest.mark.parametrize(
    "case",
    [
        {"resize": 'mode="linear"'},
        {"resize": 'mode="cubic"'},
        {"resize": 'coordinate_transformation_mode="asymmetric"', "scales": (1, 1, 3, 3)},
        {"scales": (1, 1, 2.2, 2)},
        {"scales": (1, 1, 0.5, 2)},
        {"scales": (2, 1, 2, 2)},
        {"scales": (1, 2, 2, 2), "w": (5, 32, 3, 3)},
        {"conv": "strides=[1,2]"},
        {"conv": "group=2", "w": (4, 8, 5, 5)},
        {"conv": "pads=[3,1,1,1]"},
        {"conv": "group=1", "w": (5, 16, 1, 1)},
    ],
    ids=str,
)
def test_near_misses_are_left(case):
    assert not fires(block(**case), LARGER)


@pytest.mark.parametrize(
    ("sizes", "policy", "expected"),
    [([2, 16, 6, 8], "stretch", True), ([2, 16, 7, 8], "stretch", False), ([2, 16, 6, 8], "not_larger", False)],
)
def test_sizes_instead_of_scales(sizes, policy, expected):
    model = model_of(
        f"""g (float[2,16,3,4] x) => (float[?,?,?,?] y) {{
            large = Resize<keep_aspect_ratio_policy="{policy}">(x, "", "", sizes)
            y = Conv<pads=[1,1,1,1]>(large, w)
        }}""",
        sizes=np.array(sizes),
        w=(5, 16, 3, 3),
    )
    assert fires(model, [{}]) == expected


@pytest.mark.parametrize(
    ("inputs", "resize", "weights"),
    [
        ("float[B,16,H,W] x, float[5,16,3,3] w", '(x, "", scales)', {}),
        (
            "float[B,16,H,W] x",
            '<coordinate_transformation_mode="tf_crop_and_resize">(x, roi, scales)',
            {"w": (5, 16, 3, 3)},
        ),
    ],
    ids=["computed weight", "cropping"],
)
def test_what_only_the_run_decides_is_left(inputs, resize, weights):
    model = model_of(
        f"g ({inputs}) => (float[?,?,?,?] y) {{ large = Resize{resize} y = Conv<pads=[1,1,1,1]>(large, w) }}",
        scales=np.array([1, 1, 2, 2], np.float32),
        roi=np.array([0, 0, 0.25, 0, 1, 1, 1, 0.5], np.float32),
        **weights,
    )
    assert not fires(model, LARGER)


@pytest.mark.parametrize(("dtype", "dims"), [(np.float16, (5, 64, 3, 3)), (np.float32, (5, 64, 3))])
def test_half_precision_and_signals_are_left(dtype, dims):
    kind, rest = {np.float16: "float16", np.float32: "float"}[dtype], ",?" * (len(dims) - 2)
    model = model_of(
        f'g ({kind}[B,64{rest}] x) => ({kind}[B,5{rest}] y) {{ large = Resize(x, "", scales) y = Conv(large, w) }}',
        scales=np.array([1, 1, 2, 2][: len(dims)], np.float32),
        w=np.ones(dims, dtype),
    )
    assert not fires(model)


def test_a_shared_weight_is_stored_once():
    model = model_of(
        """g (float[B,16,H,W] x) => (float[?,?,?,?] y) {
            first = Conv<pads=[1,1,1,1]>(x, w)
            large = Resize(first, "", scales)
            y = Conv<pads=[1,1,1,1]>(large, w)
        }""",
        scales=np.array([1, 1, 2, 2], np.float32),
        w=(16, 16, 3, 3),
    )
    result = optimized(model, sizes=SIZES)
    assert result.ops["ConvTranspose"] == 1
    assert sum(np.prod(weight.dims) == 16 * 16 * 9 for weight in result.model.graph.initializer) == 1


def test_an_exported_decoder():
    path = EXPORTS / "vae_decoder-dynamo-sdpa-op18.onnx"
    original, result = onnx.load(path), rewritten(path)
    assert result.rules["upsample-conv"] == 1
    latents = [np.random.default_rng(0).standard_normal(dims, np.float32) for dims in [(1, 4, 8, 8), (2, 4, 3, 5)]]
    assert_same(original, result.model, [{original.graph.input[0].name: latent} for latent in latents], 1e-4)
