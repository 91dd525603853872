import pytest
from harness import model_of, optimized, rewritten

SIZES = ({"B": 1, "L": 51}, {"B": 2, "L": 60}, {"B": 3, "L": 62}, {"B": 1, "L": 97}, {"B": 0, "L": 53})


def block(conv="pads=[3,3]", w=(256, 240, 7), bias=", b", length="L", channels=240):
    text = f"g (float[B,{channels},{length}] x) => (float[?,?,?] y) {{ y = Conv<{conv}>(x, w{bias}) }}"
    return model_of(text, 18, w=w, b=w[:1])


def fires(model, sizes=SIZES, **options):
    return "Pad" in optimized(model, sizes=sizes, **options).ops


@pytest.mark.parametrize("taps", [7, 8, 11])
@pytest.mark.parametrize(
    "conv", ["pads=[3,3]", "dilations=[3], pads=[9,2]", "dilations=[5]", "pads=[0,20]", 'auto_pad="SAME_LOWER"']
)
def test_a_wide_kernel_gives_the_same_at_any_length(conv, taps):
    assert fires(block(conv, (256, 240, taps)))


def test_one_sample_and_no_bias():
    assert fires(block(bias=""), [{"B": 1, "L": 1}, {"B": 2, "L": 2}])


def test_the_file_does_not_grow():
    assert rewritten(block()).model.ByteSize() < block().ByteSize() * 1.02


@pytest.mark.parametrize(
    "model",
    [
        block("strides=[2]"),
        block("group=2", channels=480),
        block(w=(256, 240, 3)),
        block(w=(32, 32, 11), channels=32),
        block(length=60),
    ],
    ids=["strided", "grouped", "few taps", "narrow", "short"],
)
def test_other_convolutions_stay(model):
    assert not fires(model, SIZES[1:2])


@pytest.mark.parametrize("options", [{"target": "cuda"}, {"float16": True}, {"disable": ["winograd"]}], ids=str)
def test_it_is_for_float32_on_the_cpu_provider(options):
    assert "Pad" not in rewritten(block(), **options).ops


def test_a_convolution_restores_the_rank_that_was_lost():
    model = model_of(
        """g (float[B,240,L] x, int64[N] sizes) => (float[?,?,?] y) {
            lost = Reshape(x, sizes)
            found = Conv(lost, first)
            y = Conv(found, w)
        }""",
        18,
        first=(240, 240, 1),
        w=(256, 240, 7),
    )
    assert "Pad" in rewritten(model).ops
