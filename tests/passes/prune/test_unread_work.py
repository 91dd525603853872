"""Rows and padding that no output reads."""

import re

import numpy as np
import onnx
import pytest
from harness import EXPORTS, SIZES, assert_same, feeds_for, model_of, optimized, rewritten, session_of
from small_graphs import graph

LOWEST = float(np.finfo(np.float32).min)
NUMBERS = {
    "heads": [0, 0, 2, 8], "merged": [0, 0, 16], "zero": 0, "one": 1, "last": -1, "second": [1], "third": [2],
    "middle": [1, 2], "origin": [0], "two": 2, "minus": [-1], "end": [2**62], "pair": [0, -1],
}  # fmt: skip
PADDING = "real = Cast<to=9>(mask)  keys = Unsqueeze(real, middle)  bias = Where(keys, nothing, fill)"
DISTANCE = (
    "size = Shape<start=1>(mask)  length = Squeeze(size)  at = Range(zero, length, one)  row = Unsqueeze(at, second)"
    "  apart = Sub(row, at)"
)
CAUSAL = f"{DISTANCE}  seen = GreaterOrEqual(apart, zero)  real = Cast<to=9>(mask)  keys = Unsqueeze(real, middle)"
CAUSAL += "  both = And(seen, keys)  bias = Where(both, nothing, fill)"
FLAGGED = f"{DISTANCE}  seen = GreaterOrEqual(apart, zero)  bias = Where(seen, nothing, fill)"
WINDOW = CAUSAL.replace("seen = GreaterOrEqual(apart, zero)", "far = Abs(apart)  seen = Less(far, two)")
RELATIVE = f"{PADDING.replace('bias', 'hidden')}  {DISTANCE}  learnt = Gather(table, apart)  bias = Add(hidden, learnt)"
LAYER = """
    q@ = MatMul(x@, wq@)  k@ = MatMul(x@, wk@)  m@ = MatMul(x@, wv@)  v@ = Add(m@, b)
    qs@ = Reshape(q@, heads)  ks@ = Reshape(k@, heads)  vs@ = Reshape(v@, heads)
    qh@ = Transpose<perm=[0,2,1,3]>(qs@)  kh@ = Transpose<perm=[0,2,3,1]>(ks@)  vh@ = Transpose<perm=[0,2,1,3]>(vs@)
    dots@ = MatMul(qh@, kh@)  scores@ = Add(dots@, bias)  p@ = Softmax(scores@)  mixed@ = MatMul(p@, vh@)
    t@ = Transpose<perm=[0,2,1,3]>(mixed@)  a@ = Reshape(t@, merged)
    r@ = Add(a@, x@)  n@ = LayerNormalization(r@, w, b)
    up@ = MatMul(n@, wu@)  g@, u@ = Split<axis=2, num_outputs=2>(up@)
    s@ = Relu(g@)  h@ = Mul(s@, u@)  x# = Add(h@, n@)
"""
FIRST = "y = Gather<axis=1>(x2, zero)"
LAST = "y = Gather<axis=1>(x2, last)"
WEIGHTS = "f = Cast<to=1>(mask)  column = Unsqueeze(f, third)"
IS_PADDING = f"{WEIGHTS}  pad = Equal(column, nothing)"
POOLED = f"{WEIGHTS}  kept = Mul(x2, column)  y = ReduceSum<keepdims=0>(kept, second)"
MASKS = [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 0, 1, 1], [1, 0, 1, 0, 1]]


def encoder(head, mask=PADDING, outputs="float[B,16] y", fill=LOWEST):
    layers = "".join(LAYER.replace("@", str(index)).replace("#", str(index + 1)) for index in range(2))
    weights = {f"w{name}{index}": (16, 32 if name == "u" else 16) for name in "qkvu" for index in range(2)}
    weights |= {"w": (16,), "b": (16,), "table": (16,), "fill": np.float32(fill), "nothing": np.float32(0)}
    weights |= {name: np.array(value) for name, value in NUMBERS.items()}
    return model_of(f"g (float[B,S,16] x0, int64[B,S] mask) => ({outputs}) {{ {mask} {layers} {head} }}", **weights)


def feeds_with(model, *masks):
    return [{**feeds_for(model, dict(zip("BS", np.shape(mask)))), "mask": np.array(mask)} for mask in masks]


def checked(model, masks=MASKS, **options):
    return optimized(model, feeds=feeds_with(model, masks, [[1]], [[1, 0]]), **options)


def product_rows(result):
    """The leading sizes of each product's result, "?" where they have no name."""
    shapes = {value.name: value.type.tensor_type.shape.dim for value in result.model.graph.value_info}
    products = [node.output[0] for node in result.model.graph.node if node.op_type in ("MatMul", "Gemm")]
    return [tuple(dim.dim_param or dim.dim_value or "?" for dim in shapes[name][:-1]) for name in products]


@pytest.mark.parametrize(
    ("head", "mask", "rows", "products"),
    [
        (FIRST, PADDING, "", 2),
        (LAST, RELATIVE, "", 2),
        ("y = Slice(x2, origin, second, second)", PADDING, "1,", 2),
        ("y = Slice(x2, minus, end, second)", CAUSAL, "1,", 2),
        ("y = Gather<axis=1>(x2, pair)", RELATIVE, "2,", 2),
        (FIRST, CAUSAL, "", 2),
        (FIRST, FLAGGED, "", 1),  # a lone causal query would be taken for the last, so all are computed
        (LAST, FLAGGED, "", 2),
    ],
)
def test_the_last_layer_computes_only_the_rows_that_are_read(head, mask, rows, products):
    result = checked(encoder(head, mask, f"float[B,{rows}16] y"), disable=["unread-padding"])
    assert sum(dims[-1] != "S" for dims in product_rows(result)) == products


@pytest.mark.parametrize(
    ("head", "outputs"),
    [
        (FIRST, "float[B,16] y, float[B,S,16] x2"),
        (f"{FIRST}  z = ReduceMax(x2, second)", "float[B,16] y, float[B,1,16] z"),
        ("z = Softmax<axis=1>(x2)  y = Gather<axis=1>(z, zero)", "float[B,16] y"),
        ("y = Slice(x2, second, end, second)", "float[B,R,16] y"),
        ("y = Gather<axis=2>(x2, zero)", "float[B,S] y"),
    ],
    ids=["output", "other reader", "mixed rows", "most rows", "a column"],
)
def test_rows_that_are_read_are_computed(head, outputs):
    result = checked(encoder(head, outputs=outputs))
    assert set(product_rows(result)) == {("B", "S")}


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize(
    ("head", "mask"),
    [
        (FIRST, PADDING),
        (LAST, PADDING),
        (FIRST, RELATIVE),
        (POOLED, PADDING),
        (POOLED, CAUSAL),
        (FIRST, WINDOW),
        ("f = Cast<to=1>(mask)  line = Unsqueeze(f, second)  z = MatMul(line, x2)  y = Squeeze(z, second)", PADDING),
        (
            f"{IS_PADDING}  z = Where(pad, fill, x2)  y = ReduceMax<keepdims=0>(z, second)",
            PADDING,
        ),
    ],
    ids=["first", "last", "learnt bias", "sum", "causal sum", "window", "product", "maximum"],
)
def test_unread_padding_is_skipped(head, mask, target):
    result = checked(encoder(head, mask), [*MASKS, [0] * 5], target=target)
    assert ("?",) in product_rows(result)
    assert ("B", "S") not in product_rows(result)


COUNTED = "total = ReduceSum(mask, second)  end_at = Sub(total, one)"
ROWS = "batch_size = Shape<end=1>(mask)  batch = Squeeze(batch_size)  each = Range(zero, batch, one)"
BY_INDEX = f"{COUNTED} {ROWS}  which = Unsqueeze(each, second)  pairs = Concat<axis=1>(which, end_at)"
BY_INDEX += "  y = GatherND(x2, pairs)"
BY_ELEMENTS = f"{COUNTED}  deep = Unsqueeze(end_at, third)  width = Shape(w)  wide = Expand(deep, width)"
BY_ELEMENTS += "  z = GatherElements<axis=1>(x2, wide)  y = Squeeze(z, second)"
SEEING = [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 1, 1, 1], [1, 0, 1, 0, 0]]  # the last row is read at its hole


@pytest.mark.parametrize("head", [LAST, BY_INDEX, BY_ELEMENTS], ids=["last", "by index", "by elements"])
def test_a_decoder_that_embeds_skips_padding_and_flags_causality(head):
    result = checked(encoder(head, CAUSAL), SEEING)
    assert {dims[-1] for dims in product_rows(result)} == {"?", 1}
    assert {"unread-rows", "padding-skipped"} <= set(result.codes)
    assert any(flag.name == "unidirectional" for node in result.model.graph.node for flag in node.attribute)


@pytest.mark.parametrize(
    "head",
    [
        BY_INDEX.replace("Unsqueeze(each,", "Unsqueeze(other,").replace("  which", "  other = Sub(last, each)  which"),
        BY_INDEX.replace("y = GatherND(x2", "z = Softmax<axis=0>(x2)  y = GatherND(z"),
        BY_ELEMENTS.replace(
            "wide = Expand(deep, width)", "odd = Cast<to=9>(w1)  wide = Where(odd, deep, zero)"
        ).replace("width = Shape(w)", "w1 = Relu(w)"),
    ],
    ids=["other sequences", "mixed sequences", "other columns"],
)
def test_other_gathers_read_every_position(head):
    assert set(product_rows(checked(encoder(head, CAUSAL), SEEING))) == {("B", "S")}


@pytest.mark.parametrize(("start", "skips"), [("zero", True), ("one", False)])
def test_a_mask_may_have_more_rows_than_the_batch(start, skips):
    cut = f"{ROWS.replace('mask', 'x0')}  moved = Add(each, {start})  own = Gather(mask, moved)"
    pooled = "first = Gather(mask, each) " + POOLED.replace("(mask)", "(first)")
    model = encoder(pooled, cut + " " + CAUSAL.replace("<to=9>(mask)", "<to=9>(own)"))
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "R"
    feeds = [feeds_for(model, {"B": 3, "S": 5}) | {"mask": np.array(SEEING)[[0, 1, 3, 1]]}]
    assert ("padding-skipped" in rewritten(model).codes) == skips
    assert_same(model, rewritten(model).model, feeds)


@pytest.mark.parametrize(("axis", "skips"), [(-1, True), (2, False)])
def test_a_single_key_head_may_come_before_the_tokens(axis, skips):
    head = f"z = Unsqueeze(x2, second)  n = Softmax<axis={axis}>(z)  x3 = Squeeze(n, second)"
    assert ("padding-skipped" in checked(encoder(f"{head} {POOLED.replace('x2', 'x3')}")).codes) == skips


TIED = "e = Gather(table, ids); h = Tanh(e); head = Transpose(table); logits = MatMul(h, head);"


@pytest.mark.parametrize(
    ("tail", "widths"),
    [
        ("t = Transpose<perm=[2,0,1]>(logits); c = GatherND(t, [[7], [-11]]); y = Transpose<perm=[1,2,0]>(c)", {2}),
        ("r = Gather<axis=1>(logits, -1); y1 = Gather<axis=1>(r, 7); y2 = Gather<axis=1>(r, 3)", {2}),
        ("b = Add(logits, W99); c = Tanh(b); y = Slice(c, [5], [8], [2])", {3}),
        ("y1 = Gather<axis=2>(logits, 7); y2 = ReduceMax(logits, [2])", {99}),
        ("p = Softmax(logits); y = Gather<axis=2>(p, [7, 11])", {99}),
    ],
    ids=["transposed", "one by one", "bias", "other reader", "softmax"],
)
def test_only_the_vocabulary_columns_that_are_read_are_computed(tail, widths):
    result = rewritten(model := graph("int64[B,S] ids", TIED + tail, table=(99, 640)))
    assert_same(model, result.model, [feeds_for(model, sizes) for sizes in SIZES])
    stored = [tensor.dims for tensor in result.model.graph.initializer if 640 in tensor.dims]
    assert {min(dims) for dims in stored} == {99, *widths}
    assert ("unread-columns" in result.codes) == (widths != {99})


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        ("y = ReduceMean<keepdims=0>(x2, second)", {}),
        ("y = Gather<axis=1>(x2, two)", {}),
        (POOLED.replace("Unsqueeze(f, third)", "Unsqueeze(g, third)").replace("  column", "  g = Exp(f)  column"), {}),
        (
            f"{IS_PADDING}  z = Where(pad, x2, nothing)  y = ReduceSum<keepdims=0>(z, second)",
            {},
        ),
        (FIRST, {"fill": -1e4}),
        (FIRST, {"mask": WINDOW.replace("And(", "Or(")}),
    ],
    ids=["unmasked mean", "third token", "other weights", "inverse mask", "mild fill", "padding in reach"],
)
def test_padding_that_may_be_read_is_computed(head, settings):
    model = encoder(head, **settings)
    assert "NonZero" not in optimized(model, feeds=feeds_with(model, MASKS[:2])).ops


def test_a_mask_that_is_computed_late_is_moved_up():
    model = encoder(FIRST, PADDING.replace("Cast<to=9>(mask)", "Greater(mask, zero)"))
    nodes = sorted(model.graph.node, key=lambda node: node.output[0] not in ("q0", "k0"))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    assert checked(model).ops["NonZero"] == 1


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize("fill", [LOWEST, -1e4])
def test_remove_padding_gives_zeros_there_and_keeps_the_rest(target, fill):
    model = encoder(FIRST, outputs="float[B,S,16] x2, float[B,16] y", fill=fill)
    result = rewritten(model, target, remove_padding=True)
    (feeds,) = feeds_with(model, MASKS)
    (hidden, first), got = (session_of(version).run(None, feeds) for version in (model, result.model))
    np.testing.assert_allclose(got[0], hidden * feeds["mask"][..., None], atol=1e-4)
    np.testing.assert_allclose(got[1], first, atol=1e-4)
    assert set(product_rows(result)) == {("?",)}
    assert list(result.model.graph.output) == list(model.graph.output)
    assert rewritten(result.model, target, remove_padding=True).ops == result.ops


def test_remove_padding_keeps_the_outputs_of_another_sequence_of_the_same_length():
    unmasked = LAYER.replace("@", "2").replace("#", "3").replace("Add(dots2, bias)", "Identity(dots2)")
    model = encoder(re.sub(r"\b(w[qkvu])2", r"\g<1>0", unmasked), outputs="float[B,S,16] x3")
    assert "NonZero" not in checked(model, remove_padding=True).ops


def test_remove_padding_says_what_reads_the_padding():
    result = checked(encoder("y = ReduceMean<keepdims=0>(x2, second)"), remove_padding=True)
    assert result.notes == ["padding is not removed: padded positions are needed, as ReduceMean 'y' reads them"]


@pytest.mark.parametrize("name", ["bert_classifier-optimum-sdpa-op18", "bert_mean_pooled-torchscript-sdpa-op17"])
def test_real_heads_skip_their_padding(name):
    model = onnx.load(EXPORTS / f"{name}.onnx")
    names = [spec.name for spec in model.graph.input]
    inputs = {"input_ids": np.arange(20).reshape(4, 5), "attention_mask": np.array(MASKS)}
    result = optimized(model, feeds=[{name: inputs.get(name, np.ones((4, 5), np.int64)) for name in names}])
    assert result.ops["NonZero"] == 1


def decoder_feeds(model):
    feeds = {"use_cache_branch": np.array([False])}
    for spec in (spec for spec in model.graph.input if spec.name not in feeds):
        dims = [dim.dim_value or 3 for dim in spec.type.tensor_type.shape.dim]
        if spec.name.startswith("past"):
            dims[2] = 0
        is_float = spec.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        feeds[spec.name] = (
            np.ones(dims, np.float32) if is_float else np.arange(9).reshape(dims) ** ("mask" not in spec.name)
        )
    return {spec.name: feeds[spec.name] for spec in model.graph.input}


@pytest.mark.parametrize(
    "name", ["gpt2-optimum-eager-op14", "llama-optimum-sdpa-op18", "bart-optimum-sdpa-op18-decoder_merged"]
)
def test_last_token_logits(name):
    model = onnx.load(EXPORTS / f"{name}.onnx")
    result = rewritten(model, last_token_logits=True)
    want, got = (session_of(version).run(["logits"], decoder_feeds(model))[0] for version in (model, result.model))
    np.testing.assert_allclose(got, want[:, -1:], atol=1e-4)
    assert result.model.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    assert result.rules["unread-rows"]
    assert rewritten(result.model, last_token_logits=True).ops == result.ops


def test_last_token_logits_leaves_other_outputs_whole():
    model = encoder("", CAUSAL, "float[B,S,16] x2")
    result = rewritten(model, last_token_logits=True)
    assert_same(model, result.model, feeds_with(model, MASKS[:2]))
    assert result.notes == ["--last-token-logits did nothing: no output is a decoder's (batch, length, vocabulary)"]


def test_a_slice_with_int32_bounds_moves_onto_the_rows_that_are_read():
    body = "a = MatMul(x, W8x8); b = Slice(a, start, end, axes); y = Gather<axis=1>(b, 0)"
    model = graph("float[B,S,8] x", body, start=np.int32([0]), end=np.int32([4]), axes=np.int32([2]))
    assert "unread-rows" in optimized(model).rules


def test_a_query_that_does_not_see_itself_may_read_the_padding():
    result = checked(encoder(POOLED, CAUSAL.replace("GreaterOrEqual", "Greater")))
    assert "NonZero" not in result.ops
