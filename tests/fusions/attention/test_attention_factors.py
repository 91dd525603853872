"""What happens to the probabilities after the softmax: factors, masks and second readers."""

import pytest
from attention_graphs import CACHED, MASKED, MERGE, REAL, block, fused, heads, refusal, with_cache
from harness import SIZES, feeds_for, optimized
from small_graphs import graph

REAL_QUERIES = REAL + "asks = Transpose<perm=[0,1,3,2]>(real);"
AFTER_SOFTMAX = {
    "a number": "p = Div(r, 0.9);",
    "a head mask": "p = Mul(W4x1x1, r);",
    "padded queries": REAL_QUERIES + "p = Where(asks, r, 0.0);",
    "padded keys": REAL + "hidden = Not(real); p = Where(hidden, 0.0, r);",
    "several": REAL + "f = Cast<to=1>(real); a = Mul(r, f); b = Mul(a, W4x1x1); p = Mul(0.5, b);",
    "between reshapes": "z = Shape(r); a = Reshape(r, [0, 2, 2, -1]); b = Mul(a, W2x1x1); p = Reshape(b, z);",
}


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx"])
@pytest.mark.parametrize("factor", AFTER_SOFTMAX)
def test_factors_on_the_probabilities_move_to_the_values_or_the_result(factor, target):
    fused(block(inputs=MASKED, softmax="r = Softmax<axis=-1>(s);" + AFTER_SOFTMAX[factor]), target=target)


def test_zeroed_keys_still_hide_the_nan_of_an_empty_sequence():
    scores = REAL + "f = Cast<to=1>(real); bias = Log(f); s = Add(dots, bias);"
    model = block(scores, inputs=MASKED, softmax="r = Softmax<axis=-1>(s); p = Where(real, r, 0.0);")
    feeds = feeds_for(model, SIZES[1])
    next(value for name, value in feeds.items() if "mask" in name)[1] = 0
    fused(model, feeds=[feeds])


def test_a_factor_that_multiplies_the_keys_is_left():
    body = """kt = Transpose<perm=[0,2,1]>(k); s = MatMul(x, kt); r = Softmax<axis=-1>(s); p = Mul(r, f);
        y = MatMul(p, v)"""
    model = graph("float[B,S,8] x, float[B,K,8] k, float[B,1,L] f, float[B,L,8] v", body)
    assert "changes its probabilities" in refusal(model, sizes=[{"K": 1, "L": 4}, {"K": 4, "L": 4}])


@pytest.mark.parametrize("factor", ["a head mask", "padded keys"])
def test_factors_beside_a_cache_and_grouped_heads(factor):
    softmax = "r = Softmax<axis=-1>(s);" + AFTER_SOFTMAX[factor]
    fused(block(inputs=CACHED.format(2), operands=with_cache(2), softmax=softmax))


def test_probabilities_that_weigh_two_values_make_two_operators():
    merge = MERGE + ";" + heads("w") + "y1 = MatMul(p, w)"
    result = optimized(block(merge=merge))
    assert (result.blocks.fused, result.blocks.left, result.ops["Softmax"]) == (2, (), 0)


def test_probabilities_that_also_weigh_something_else_stay():
    assert "also read by MatMul" in refusal(block(merge=MERGE + ";" + heads("w", size=4) + "y1 = MatMul(p, w)"))
