"""A softmax with one more score for each head, which weighs no value."""

import numpy as np
import pytest
from attention_graphs import CACHED, CAUSAL, MASKED, REAL, block, fused, hiding, refusal, with_cache
from harness import SIZES, feeds_for, verified

SINK = """
    rows = Shape<end=3>(s); one = Concat<axis=0>(rows, [1]); sink = Expand(W4x1x1, one); all = Concat<axis=3>(s, sink)
    wide = Softmax<axis=-1>(all); p = Slice(wide, [0], [-1], [3]);
"""
FIRST = SINK.replace("(s, sink)", "(sink, s)").replace("[0], [-1]", "[1], [9223372036854775807]")
DECODER_MASK = REAL + CAUSAL + "seen = And(earlier, real);" + hiding("seen")
WINDOW = CAUSAL + "near = Greater(ahead, -3); seen = And(earlier, near);" + hiding("seen")
TARGETS = ["cpu", "cuda", "onnx"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("softmax", [SINK, FIRST, SINK.replace("W4x1x1", "0.5")], ids=["last", "first", "shared"])
def test_without_a_mask(softmax, target):
    assert ("GroupQueryAttention" in fused(block(softmax=softmax), target=target).ops) == (target == "cpu")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("groups", [2, 4])
@pytest.mark.parametrize("scores", [DECODER_MASK, WINDOW], ids=["padded", "window"])
def test_with_a_cache(scores, groups, target):
    model = block(scores, inputs=CACHED.format(groups), operands=with_cache(groups), softmax=SINK)
    assert ("GroupQueryAttention" in fused(model, target=target).ops) == (target == "cpu")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fill", ["-inf", "-1e4"])
def test_a_query_that_sees_nothing_gives_all_to_the_sink(fill, target):
    model = block(REAL + hiding("real", fill), inputs=MASKED, softmax=SINK)
    feeds = feeds_for(model, SIZES[1])
    feeds["attention_mask"][1] = 0
    fused(model, feeds=[feeds], target=target)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_in_half_precision(target):
    model = block(DECODER_MASK, inputs=CACHED.format(2), operands=with_cache(2), softmax=SINK)
    assert verified(model, target, float16=True).blocks.fused == 1


def test_the_first_token_alone():
    merge = "o = MatMul(p, v); ot = Transpose<perm=[0,2,1,3]>(o); m = Reshape(ot, [0, 0, -1]); y = Gather<axis=1>(m, 0)"
    fused(block(softmax=SINK, merge=merge))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (("[0], [-1]", "[1], [9223372036854775807]"), "see Slice"),
        (("axis=-1>(all)", "axis=2>(all)"), "see Slice"),
        (("[3]);", "[3]); y1 = Relu(wide);"), "do not reach the values"),
        (("sink = Expand(W4x1x1, one)", "sink = ReduceMean(q, [3])"), "not one stored number"),
        (("W4x1x1", "never"), "not one stored number"),
    ],
    ids=["cuts a key", "another axis", "read elsewhere", "computed", "infinite"],
)
def test_near_misses(change, reason):
    never = {"never": np.full((4, 1, 1), -np.inf, np.float32)} if "never" in change else {}
    assert reason in refusal(block(softmax=SINK.replace(*change), **never))
