import numpy as np
import pytest
from harness import model_of, optimized, rewritten

from optimize_model.passes.convolutions import usual_sizes
from optimize_model.passes.convolutions.transforms import fourier, interleaved, pointwise, toom_cook

SIZES = ({"B": 1, "L": 51}, {"B": 2, "L": 60}, {"B": 3, "L": 62}, {"B": 1, "L": 97}, {"B": 0, "L": 53})


@pytest.fixture
def long_signals(monkeypatch):
    monkeypatch.setattr(usual_sizes, "_FRAMES", 20_000)


def block(conv="pads=[3,3]", w=(256, 240, 7), bias=", b", length="L", channels=240):
    text = f"g (float[B,{channels},{length}] x) => (float[?,?,?] y) {{ y = Conv<{conv}>(x, w{bias}) }}"
    return model_of(text, 18, w=w, b=w[:1])


def fires(model, sizes=SIZES, **options):
    return optimized(model, sizes=sizes, **options).rules["winograd"] == 1


@pytest.mark.parametrize(
    ("transforms", "stride"),
    [
        (toom_cook((0, 1, -1, 0.5, -0.5), 3), 1),
        (fourier(12, 7), 1),
        (fourier(6, 4), 1),
        (interleaved([fourier(4, 2), pointwise(4)]), 2),
    ],
)
def test_the_transforms_convolve(transforms, stride):
    rng = np.random.default_rng(0)
    samples, taps = (rng.standard_normal(matrix.shape[1]) for matrix in transforms[:2])
    tile = transforms.output @ ((transforms.weight @ taps) * (transforms.input @ samples))
    np.testing.assert_allclose(tile, np.correlate(samples, taps)[::stride], atol=1e-9)


@pytest.mark.parametrize(
    ("conv", "taps"),
    [
        ("pads=[3,3]", 7),
        ("dilations=[3], pads=[9,2]", 8),
        ("dilations=[5]", 11),
        ("pads=[0,20]", 5),
        ('auto_pad="SAME_LOWER"', 8),
        ("strides=[2], pads=[4,1]", 15),
    ],
)
def test_a_wide_kernel_gives_the_same_at_any_length(long_signals, conv, taps):
    assert fires(block(conv, (256, 240, taps)))


def test_a_grouped_kernel_under_a_weight_norm():
    model = model_of(
        """g (float[B,768,L] x) => (float[?,?,?] y) <int64[2] axes = {0, 1}> {
            norm = ReduceL2(v, axes)
            w = Div(v, norm)
            y = Conv<group=16, pads=[32,32]>(x, w)
        }""",
        v=(768, 48, 64),
    )
    assert fires(model, SIZES[1:2])


def test_one_sample_and_no_bias(long_signals):
    assert fires(block(bias=""), [{"B": 1, "L": 1}, {"B": 2, "L": 2}])


def test_the_file_does_not_grow(long_signals):
    assert rewritten(block()).model.ByteSize() < block().ByteSize() * 1.02


@pytest.mark.parametrize(
    "model",
    [
        block("strides=[7]"),
        block("strides=[2], dilations=[2]", (256, 240, 15)),
        block('strides=[2], auto_pad="SAME_UPPER"', (256, 240, 15)),
        block(w=(256, 240, 2)),
        block(w=(32, 32, 11), channels=32),
        block(length=60),
    ],
    ids=["no overlap", "strided and dilated", "strided and padded by itself", "few taps", "narrow", "short"],
)
def test_other_convolutions_stay(long_signals, model):
    assert "winograd" not in rewritten(model).rules


@pytest.mark.parametrize("options", [{"target": "cuda"}, {"float16": True}, {"disable": ["winograd"]}], ids=str)
def test_it_is_for_float32_on_the_cpu_provider(long_signals, options):
    assert "winograd" not in rewritten(block(), **options).rules


@pytest.mark.parametrize(("other", "expected"), [(20_000, 1), (1, 0)])
def test_a_length_is_learnt_from_what_the_signal_is_added_to(other, expected):
    text = f"""g (float[B,240,L] x, float[B,256,{other}] z) => (float[?,?,?] y) {{
        c = Conv<pads=[3,3]>(x, w) r = Relu(c) y = Add(r, z) }}"""
    assert rewritten(model_of(text, w=(256, 240, 7))).rules["winograd"] == expected


def test_a_convolution_restores_the_rank_that_was_lost(long_signals):
    model = model_of(
        """g (float[B,240,L] x, int64[N] sizes) => (float[?,?,?] y) {
            lost = Reshape(x, sizes)
            found = Conv(lost, first)
            y = Conv<pads=[3,3]>(found, w)
        }""",
        18,
        first=(240, 240, 1),
        w=(256, 240, 7),
    )
    assert "winograd" in rewritten(model).rules
