"""The Where that zeroes queries without keys goes into the block, if it counts the very keys that are hidden."""

import numpy as np
import pytest
from attention_graphs import AHEAD, CACHED, CAUSAL, LOWEST, MASKED, QKV, REAL, block, fused, hiding, with_cache
from harness import SIZES, feeds_for, rewritten, session_of
from small_graphs import graph

BOTH = REAL + CAUSAL + "seen = And(earlier, real);"
HIDDEN = BOTH + hiding("seen")
COUNT = "f = Cast<to=1>(seen); n = ReduceSum(f, [-1]);"
GUARD = COUNT + "blind = Less(n, 1.0); z = Where(blind, 0.0, o);"
MERGE = "ot = Transpose<perm=[0,2,1,3]>(z); y = Reshape(ot, [0, 0, -1])"


def guarded(mask=HIDDEN, guard=GUARD, **settings):
    counting, _, selecting = guard.rpartition("; z =")
    merge = f"o = MatMul(p, v); z = {selecting} {MERGE}"
    return block(f"{mask}; {counting};", merge=merge, **{"inputs": MASKED} | settings)


def left_padded(model):
    feeds = [feeds_for(model, sizes) for sizes in SIZES]
    for feed in feeds[1:]:
        feed["attention_mask"][0, :4] = [0, 0, 0, 1]
    return feeds


@pytest.mark.parametrize(
    ("mask", "guard"),
    [
        (HIDDEN, GUARD),
        (BOTH + hiding("seen", "-inf"), COUNT + "blind = Equal(n, 0.0); z = Where(blind, 0.0, o);"),
        (HIDDEN, COUNT + "sees = Cast<to=9>(n); z = Where(sees, o, 0.0);"),
        (BOTH.replace("seen", "both") + hiding("both"), f"seen = Greater(bias, {LOWEST});" + GUARD),
    ],
    ids=["sum", "infinite fill", "any", "float mask"],
)
def test_queries_without_keys_keep_their_zeros_where_an_output_holds_them(mask, guard):
    model = guarded(mask, guard)
    assert fused(model, feeds=left_padded(model)).ops["ReduceSum"] == 0


@pytest.mark.parametrize(
    ("mask", "guard"),
    [
        (HIDDEN, GUARD.replace("n, 1.0", "n, 2.0")),
        (HIDDEN, GUARD.replace("Less(", "LessOrEqual(")),
        (HIDDEN, GUARD.replace("0.0, o", "1.0, o")),
        (HIDDEN, GUARD.replace("0.0, o", "o, 0.0")),
        (HIDDEN, GUARD.replace("[-1]", "[0, -1]")),
        (BOTH + hiding("earlier"), GUARD),
        (BOTH + hiding("seen", "-3.0"), GUARD),
        (
            BOTH + "bias = Where(seen, -1.0, -3.0); s = Add(dots, bias);",
            "high = Greater(bias, -2.0);" + GUARD.replace("(seen", "(high"),
        ),
    ],
    ids=["two keys", "one key", "ones", "inverse", "whole batch", "other mask", "mild fill", "mild limit"],
)
def test_another_selection_stays(mask, guard):
    model = guarded(mask, guard)
    assert fused(model, feeds=left_padded(model)).ops["ReduceSum"] == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"inputs": CACHED.format(4), "operands": with_cache(4)},
        {"operands": QKV + "y1 = Identity(k); y2 = Identity(v);"},
    ],
    ids=["step", "first step"],
)
def test_a_model_that_generates_needs_no_mask_for_each_query(settings):
    model = guarded(**settings)
    result = rewritten(model)
    assert not {"Softmax", "Where", "ReduceSum", "Range"} & set(result.ops)
    for feed in left_padded(model):
        want, got = (session_of(each).run(None, feed)[0] for each in (model, result.model))
        mask = feed["attention_mask"][:, : feed["x"].shape[1] + ("past_key" in feed and feed["past_key"].shape[2])]
        sees = (mask.cumsum(1) > 0)[:, -want.shape[1] :]
        assert np.isfinite(got).all()
        np.testing.assert_allclose(got[sees], want[sees], atol=1e-4)


def test_a_learnt_bias_is_read_from_its_own_test():
    learnt = REAL + AHEAD + f"near = Gather(W32, ahead); bias = Where(real, near, {LOWEST}); s = Add(dots, bias);"
    assert fused(guarded(learnt, f"seen = Greater(bias, {LOWEST});" + GUARD)).ops["ReduceSum"] == 0
    mirrored = f"high = Greater(bias, {LOWEST}); seen = Transpose<perm=[0,1,3,2]>(high);"
    assert fused(guarded(learnt, mirrored + GUARD)).ops["ReduceSum"] == 1


def test_the_standard_operator_loses_its_guard_too():
    body = f"{QKV} {BOTH} bias = Where(seen, 0.0, {LOWEST}); {COUNT} blind = Less(n, 1.0); o = Attention(q, k, v, bias)"
    model = graph(MASKED, f"{body}; z = Where(blind, 0.0, o); {MERGE}", 23)
    assert fused(model, feeds=left_padded(model)).ops["ReduceSum"] == 0


def test_python_floor_division_of_a_size_is_a_size():
    """As torch.export spells the number of patches, which it reshapes to."""
    rows = """
        size = Shape<start=1, end=2>(image); sign = Sign(size); same = Equal(sign, 1); unequal = Not(same)
        rest = Mod(size, 2); inexact = Cast<to=9>(rest); both = And(unequal, inexact); less = Cast<to=7>(both)
        quotient = Div(size, 2); count = Sub(quotient, less); counted = Squeeze(count); limit = Cast<to=1>(counted)
        at = Range(0.0, limit, 1.0); column = Unsqueeze(at, [1]); some = Slice(image, [0], count, [1])
        x = Add(some, column);
    """
    model = block(inputs="float[B,S,32] image", operands=rows + QKV)
    assert fused(model, sizes=[{"B": 2, "S": 7}, {"B": 1, "S": 4}]).ops["Sign"] == 0
