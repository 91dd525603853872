"""A mask becomes a flag, a window or a key mask only where that is proved. Otherwise it stays a bias."""

import numpy as np
import pytest
from attention_graphs import (
    AHEAD,
    CACHED,
    CAUSAL,
    GUARDED,
    LOWEST,
    MASKED,
    PROJECTED,
    REAL,
    SOFTMAX,
    X,
    block,
    fused,
    heads,
    hiding,
    repeated,
    with_cache,
)  # fmt: skip
from harness import SIZES, assert_same, feeds_for, rewritten, session_of
from small_graphs import ops

FLOATS = "u = Unsqueeze(attention_mask, [1, 2]); f = Cast<to=1>(u); padding = Sub(1.0, f);"
SIZE = "z = Shape(x); batch = Gather(z, 0); length = Gather(z, 1); b = Range(0, batch, 1); j = Range(0, length, 1);"
FLAT_GATHER = """
    bits = Cast<to=9>(attention_mask); flat = Reshape(bits, [-1]); b4 = Unsqueeze(b, [1, 2, 3])
    start = Mul(b4, length); at = Add(start, j); real = Gather(flat, at);
"""
STORED = "n = Shape<start=1, end=2>(x); rows = Slice(table, [0], n, [2]); earlier = Slice(rows, [0], n, [3]);"
MULTIPLIED = "a = Mul(dots, earlier); l = Sub(1.0, earlier); b = Mul(l, 1e4); s = Sub(a, b);"
TRIANGLE = np.tril(np.ones((1, 1, 16, 16), bool))


def form(result):
    """What ONNX Runtime's Attention is told: some of mask, bias and causal."""
    inputs = dict(zip(["mask", "past", "bias"], result.inputs("Attention")[3:]))
    told = {name for name, value in inputs.items() if value}
    return told | ({"causal"} if result.attributes("Attention").get("unidirectional") else set())


@pytest.mark.parametrize(
    "scores",
    [
        REAL + hiding("real"),
        REAL + hiding("real", "-inf"),
        FLOATS + "bias = Mul(padding, -1e4); s = Add(dots, bias);",
        FLOATS + "bias = Mul(padding, 1e9); s = Sub(dots, bias);",
        FLOATS + f"pad = Cast<to=9>(padding); bias = Where(pad, {LOWEST}, padding); s = Add(bias, dots);",
        FLOATS + "pad = Equal(u, 0); s = Where(pad, -1e9, dots);",
        FLOATS + "low = Mul(padding, -1e4); bias = Add(low, 1e-9); s = Add(dots, bias);",
        SIZE + FLAT_GATHER + hiding("real"),
        REAL + AHEAD + "always = GreaterOrEqual(column, 0); both = And(always, real);" + hiding("both"),
    ],
)
def test_padding_is_a_key_mask(scores):
    result = fused(block(scores, inputs=MASKED, operands=PROJECTED))
    assert form(result) == {"mask"}
    assert result.ops.total() <= 6  # with a Shape and an Expand, for a mask of one row


NORMALIZED = "normal = LayerNormalization(x, P32);" + PROJECTED.replace("(x,", "(normal,")
OVERWRITING = {
    "keys": REAL + "s = Where(real, dots, -1e4);",
    "keys, multiplied": FLOATS + "kept = Mul(dots, f); bias = Mul(padding, -1e4); s = Add(kept, bias);",
    "causal": CAUSAL + "later = Not(earlier); t = Where(later, -1e4, dots); s = Mul(t, 2.0);",
}


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize("name", OVERWRITING)
def test_a_mild_fill_that_overwrites_a_score_is_exact_on_large_scores(name, target):
    model = block(OVERWRITING[name], inputs=MASKED, operands=PROJECTED)
    feeds = [feeds_for(model, {"B": 3, "S": length}) for length in (1, 2, 5)]
    result = rewritten(model, target)
    assert result.blocks.fused == 1
    assert_same(model, result.model, feeds + [feed | {"x": feed["x"] * 300} for feed in feeds])


@pytest.mark.parametrize("name", OVERWRITING)
def test_after_a_norm_a_mild_fill_simply_hides_the_key(name):
    result = fused(block(OVERWRITING[name], inputs=MASKED, operands=NORMALIZED))
    assert form(result) == ({"causal"} if name == "causal" else {"mask"})


def test_masking_the_probabilities_again():
    softmax = "r = Softmax<axis=-1>(s); p = Where(real, r, 0.0);"
    model = block(REAL + f"s = Where(real, dots, {LOWEST});", inputs=MASKED, operands=PROJECTED, softmax=softmax)
    assert form(fused(model)) == {"mask"}


@pytest.mark.parametrize(
    ("scores", "table"),
    [
        (CAUSAL + hiding("earlier"), None),
        (AHEAD + f"later = Greater(ahead, 0); f = Cast<to=1>(later); b = Mul(f, {LOWEST}); s = Add(dots, b);", None),
        ("z = Shape<start=2>(dots); full = Expand(-inf, z); b = Trilu(full, 1); s = Add(dots, b);", None),
        (STORED + "s = Where(earlier, dots, -1e4);", TRIANGLE),
        (STORED + MULTIPLIED, TRIANGLE.astype(np.float32)),
    ],
)  # fmt: skip
def test_causality_is_a_flag(scores, table):
    result = fused(block(scores, operands=NORMALIZED, **({} if table is None else {"table": table})))
    assert result.ops == ops("LayerNormalization Attention")
    assert form(result) == {"causal"}


def test_a_multiplied_causal_mask_stays_milder_than_padding():
    scores = STORED + MULTIPLIED.replace("s =", "t =") + REAL + hiding("real").replace("dots", "t")
    model = block(scores, inputs=MASKED, operands=PROJECTED, table=TRIANGLE.astype(np.float32))
    fused(model, feeds=[feeds_for(model, {"B": 1, "S": 4}) | {"attention_mask": np.array([[0, 0, 1, 1]])}])


def with_hole(table):
    table = table.copy()
    table[..., 12, 3] = False
    return table


@pytest.mark.parametrize(
    ("scores", "table"),
    [
        (AHEAD + "near = LessOrEqual(ahead, 1);" + hiding("near"), None),
        (AHEAD + "later = GreaterOrEqual(ahead, 0);" + hiding("later"), None),
        (AHEAD + "far = Abs(ahead); near = Less(far, 3);" + hiding("near"), None),
        (CAUSAL + "prefix = Less(row, 2); seen = Or(earlier, prefix);" + hiding("seen"), None),
        (CAUSAL + "r = Mod(ahead, 2); even = Equal(r, 0); seen = And(earlier, even);" + hiding("seen"), None),
        (CAUSAL + "other = Equal(ahead, -9); seen = Xor(earlier, other);" + hiding("seen"), None),
        (CAUSAL + hiding("earlier", "-1e4"), None),
        (CAUSAL + hiding("earlier", "-3.0"), None),
        (CAUSAL + f"bias = Where(earlier, W4x1x1, {LOWEST}); s = Add(dots, bias);", None),
        (STORED + hiding("earlier"), with_hole(TRIANGLE)),
        (REAL + "queries = Transpose<perm=[0,1,3,2]>(real); both = And(real, queries);" + hiding("both"), None),
        (REAL + "queries = Transpose<perm=[0,1,3,2]>(real);" + hiding("queries"), None),
        (REAL + hiding("real", "-3.0"), None),
        (REAL + CAUSAL + "seen = Or(earlier, real);" + hiding("seen"), None),
    ],
    ids=[
        "one key too many", "anticausal", "two-sided window", "prefix", "dilated", "a far diagonal missing",
        "mild causal", "very mild causal", "causal with offsets", "stored with a hole", "queries and keys",
        "queries", "mild padding", "causal or real",
    ],
)  # fmt: skip
def test_what_only_resembles_them_stays_a_bias(scores, table):
    model = block(scores, inputs=MASKED, operands=PROJECTED, **({} if table is None else {"table": table}))
    assert form(fused(model, sizes=[*SIZES, {"B": 2, "S": 15}])) == {"bias"}


def test_a_bias_whose_sizes_have_other_names():
    model = block("s = Add(dots, extra);", inputs="float[K,M,32] x, float[N,1,Q,L] extra", operands=PROJECTED)
    fused(model, sizes=[{"K": 3}, {"Q": 1}, {"L": 1, "N": 1}, {"K": 1}])


def test_only_a_mask_input_is_known_to_hold_0_and_1():
    scores = FLOATS.replace("attention_mask", "counts") + "bias = Mul(padding, -1e4); s = Add(dots, bias);"
    model = block(scores + "y1 = Gather(W10x4, counts);", inputs=X + ", int64[B,S] counts", operands=PROJECTED)
    assert form(fused(model, tolerance=2e-3)) == {"bias"}  # float32 keeps three digits beside 1e4


@pytest.mark.parametrize(
    "scores", ["pad = Less(u, 0.0); s = Where(pad, -1e9, dots);", "bias = Min(u, 0.0); s = Add(dots, bias);"]
)
def test_a_mask_that_0_and_1_would_not_affect_holds_other_numbers(scores):
    inputs = X + ", float[B,S] attention_mask"
    model = block("u = Unsqueeze(attention_mask, [1, 2]);" + scores, inputs=inputs, operands=PROJECTED)
    feeds = feeds_for(model, {"B": 1, "S": 3}) | {"attention_mask": np.float32([[0, -1e4, 0]])}
    fused(model, feeds=[feeds])
    assert form(fused(model, feeds=[feeds], remove_padding=True)) == {"bias"}


def test_a_float_mask_may_weigh_its_tokens():
    scores = "u = Unsqueeze(attention_mask, [1, 2]); pad = Sub(1.0, u); bias = Mul(pad, -1e4); s = Add(dots, bias);"
    model = block(scores, inputs=X + ", float[B,S] attention_mask", operands=PROJECTED)
    feeds = feeds_for(model, {"B": 1, "S": 3}) | {"attention_mask": np.float32([[0.9999, 1, 0.5]])}
    assert form(fused(model, feeds=[feeds])) == {"bias"}


def test_padding_is_taken_out_of_a_sum_of_biases():
    scores = REAL + f"pad = Where(real, 0.0, {LOWEST}); bias = Add(extra, pad); s = Add(dots, bias);"
    model = block(scores, inputs=MASKED + ", float[1,4,S,S] extra", operands=PROJECTED)
    assert form(fused(model)) == {"mask", "bias"}
    assert form(fused(model, target="cuda")) == {"bias"}


def test_cuda_takes_lengths_only_on_a_promise():
    model = block(REAL + hiding("real"), inputs=MASKED, operands=PROJECTED)
    assert form(fused(model, target="cuda")) == {"bias"}
    feeds = feeds_for(model, {"B": 2, "S": 3}) | {"attention_mask": np.array([[1, 1, 1], [1, 0, 0]])}
    result = fused(model, target="cuda", assume_right_padding=True, feeds=[feeds])
    assert (form(result), len(result.inputs("Attention")), result.ops["ReduceSum"]) == (set(), 7, 1)
    inverted = block(REAL + "pad = Not(real);" + hiding("pad"), inputs=MASKED, operands=PROJECTED)
    result = fused(inverted, target="cuda", assume_right_padding=True, feeds=[feeds])
    assert (len(result.inputs("Attention")), result.ops["ReduceSum"]) == (4, 0)


WINDOW = (
    REAL + CAUSAL + "near = Greater(ahead, -{}); band = And(near, earlier); seen = And(band, real);" + hiding("seen")
)


def unpadded(model, sizes):
    feeds = feeds_for(model, sizes)
    feeds["attention_mask"][:] = 1
    feeds["attention_mask"][-1, 1::4] = 0
    return feeds


@pytest.mark.parametrize("groups", [2, 4])
@pytest.mark.parametrize("window", [3, 4096])
def test_a_window_is_read_whatever_its_length(window, groups):
    model = block(WINDOW.format(window), inputs=CACHED.format(groups), operands=with_cache(groups))
    feeds = [unpadded(model, sizes) for sizes in SIZES]
    assert fused(model, feeds=feeds).attributes("GroupQueryAttention")["local_window_size"] == window
    fused(model, feeds=feeds, target="onnx")


GROUPED = heads("q") + heads("k2", 2) + heads("v2", 2) + repeated("k", "k2", 2) + repeated("v", "v2", 2)


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx"])
@pytest.mark.parametrize("operands", [PROJECTED, GROUPED], ids=["heads", "groups"])
@pytest.mark.parametrize(
    ("hide", "softmax"),
    [
        (hiding("seen"), SOFTMAX),
        (hiding("seen"), GUARDED),
        (hiding("seen", "-inf"), GUARDED),
        (f"bias = Where(seen, 0.0, {LOWEST}); a = Where(earlier, dots, {LOWEST}); s = Add(a, bias);", SOFTMAX),
    ],
    ids=["lowest", "lowest and guard", "infinite and guard", "masked twice"],
)
def test_without_a_cache_even_a_query_that_sees_nothing_keeps_its_value(hide, softmax, operands, target):
    model = block(
        REAL + CAUSAL + "seen = And(earlier, real);" + hide, inputs=MASKED, operands=operands, softmax=softmax
    )
    feeds = feeds_for(model, {"B": 2, "S": 4}) | {"attention_mask": np.array([[0, 0, 1, 1], [1, 1, 0, 1]])}
    fused(model, feeds=[feeds], target=target)


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx"])
@pytest.mark.parametrize("groups", [2, 4])
def test_with_a_cache_such_a_query_stays_finite(groups, target):
    scores = REAL + CAUSAL + "seen = And(earlier, real);" + hiding("seen", "-inf")
    model = block(scores, inputs=CACHED.format(groups), operands=with_cache(groups), softmax=GUARDED)
    feeds = feeds_for(model, {"B": 2, "S": 3, "P": 1}) | {"attention_mask": np.array([[0, 0, 1, 1], [0, 0, 0, 0]])}
    want, got = (session_of(version).run(["y"], feeds)[0] for version in (model, fused(model, target=target).model))
    assert np.isfinite(got).all()
    np.testing.assert_allclose(got[0, 1:], want[0, 1:], atol=1e-5)
