"""Which positions of an output verification compares, and which may differ."""

import numpy as np
import onnx
import pytest
from verifying import BERT, GPT2, altered, check, model

from optimize_model.measure.sameness.positions import sighted


def at_padding(value, only="real"):
    """A body that overwrites padding positions: all of them, or only those before the first real token."""
    return f"""one = Constant<value_int=1>() last = Constant<value_ints=[2]>() v = Constant<value_float={value}>()
        real = Identity(attention_mask) leading = CumSum(attention_mask, one)
        dims = Shape(x) axis = Constant<value_ints=[1]>() length = Gather(dims, axis) start = Neg(length)
        end = Constant<value_ints=[9999]>() new = Slice({only}, start, end, axis)
        wide = Unsqueeze(new, last) keep = Cast<to=9>(wide) y = Where(keep, x, v)"""


def test_only_positions_that_see_nothing_may_differ():
    assert check(GPT2, altered(GPT2, at_padding(5.0, only="leading"))).status == "passed"
    assert "right padding" in check(GPT2, altered(GPT2, at_padding(5.0))).reason
    infinite = at_padding(3e38, only="leading").replace("y = Where(keep, x, v)", "w = Add(v, v) y = Where(keep, x, w)")
    assert "not finite" in check(GPT2, altered(GPT2, infinite)).reason


def test_the_left_padding_of_an_encoder_is_compared():
    changed = altered(BERT, at_padding(5.0, only="leading"))
    assert "left padding" in check(BERT, changed).reason
    assert check(BERT, changed, right_padding_only=True).status == "passed"


def test_zeroed_padding_passes_only_when_announced():
    zeroed = altered(BERT, at_padding(0.0))
    assert check(BERT, zeroed).status == "failed"
    assert check(BERT, zeroed, padding_zeroed=True).status == "passed"
    assert check(BERT, altered(BERT, "y = Neg(x)"), padding_zeroed=True).status == "failed"


@pytest.mark.parametrize(
    ("causal", "window", "expected"),
    [(False, None, "111111111"), (True, None, "000111111"), (False, 4, "011111100"), (True, 4, "000111100")],
)
def test_which_positions_see_a_real_token(causal, window, expected):
    real = np.array([[0, 0, 0, 1, 1, 0, 0, 0, 0]], bool)
    assert "".join(str(int(seen)) for seen in sighted(real, causal, window)[0]) == expected


@pytest.mark.parametrize(("position", "status"), [(-1, "passed"), (0, "failed")])
def test_last_token_logits(position, status):
    last = altered(GPT2, f"i = Constant<value_ints=[{position}]>() y = Gather<axis=1>(x, i)")
    assert check(GPT2, last, last_token_logits=True).status == status
    assert check(GPT2, last).status == "failed"


POOLING = """(int64[B,S] input_ids, int64[B,S] attention_mask) => (float[B,2] y)
    <float[3,2] table = {{1, 2, 3, 4, 5, 6}}, int64[1] tokens = {{1}}, int64[1] last = {{2}}, int64 first = {{0}},
     float[1,1] one = {{1}}, float wrong = {{{1}}}> {{
    causal = Trilu(one) x = Gather(table, input_ids) m = Cast<to=1>(attention_mask) real = Unsqueeze(m, last)
    masked = Mul(x, real) sum = ReduceSum<keepdims=0>({0}, tokens)
    start = Gather<axis=1>(real, first) late = Sub(causal, start) fault = Mul(late, wrong) y = Add(sum, fault) }}"""


@pytest.mark.parametrize(("summed", "status"), [("masked", "failed"), ("x", "passed")])
def test_a_pooled_output_is_compared_after_left_padding_unless_it_reads_that(summed, status):
    assert check(model(POOLING.format(summed, 0.0)), model(POOLING.format(summed, 1.0))).status == status


def test_a_mask_of_patches_follows_the_image_and_marks_its_padding():
    text = """(float[B,"3",H,W] pixel_values, bool[B,R,C] patch_attention_mask) => (float[B,N,1] y)
        <int64[3] flat = {{0, -1, 1}}> {{
        patches = Conv<strides=[8, 8]>(pixel_values, w) x = Reshape(patches, flat)
        m = Cast<to=1>(patch_attention_mask) real = Reshape(m, flat) y = {}(x, real) }}"""
    original, zeroed = (model(text.format(name)) for name in ("Add", "Mul"))
    zeroed.graph.node.insert(4, onnx.helper.make_node("Add", ["x", "real"], ["sum"]))
    zeroed.graph.node[5].input[0] = "sum"
    for each in (original, zeroed):
        each.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 3, 8, 8), np.float32), "w"))
    result = check(original, zeroed, padding_zeroed=True)
    assert (result.status, result.samples) == ("passed", 4)
    assert "right padding" in check(original, zeroed).reason
