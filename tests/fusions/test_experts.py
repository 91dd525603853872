"""Routed experts: every spelling is fused and right, and what only looks like one is left, with a reason."""

import numpy as np
import onnx
import pytest
from expert_graphs import ACTIVATIONS, HIDDEN, ROUTERS, SPELLINGS, WEIGHTED_SUM, WIDTH, experts_model
from harness import assert_same, feeds_for, model_of, optimized, rewritten

from optimize_model import NotFusedError, optimize
from optimize_model.deliver.report import as_entry
from optimize_model.deliver.result import Outcome
from optimize_model.fusions.census import Tally

SIZES = ({"B": 1, "S": 1}, {"B": 3, "S": 13})


def run(model, **options):
    result = rewritten(model, **options)
    assert_same(model, result.model, [feeds_for(model, size) for size in SIZES])
    return result


def fused(model, **options):
    result = run(model, **options)
    assert result.census["experts"] == Tally(1)
    assert result.ops["MatMul"] + result.ops["Gemm"] == 1
    return result


def left(model, **options):
    result = run(model, **options)
    assert not result.ops["MoE"]
    ((_, reason),) = result.census["experts"].left
    return reason


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 1, "router": "best of the softmax"}, {"shape": "1,1"}, {"shape": "2,2", "experts": 2}],
    ids=["usual", "one choice", "one token", "fixed sizes, all chosen"],
)
def test_every_spelling_is_fused(spelling, settings):
    fused(experts_model(spelling, **settings))


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("spelling", ["sort", "dense"])
def test_any_router_keeps_its_choice_and_its_weights(router, spelling):
    fused(experts_model(spelling, router))


@pytest.mark.parametrize("activation", sorted(ACTIVATIONS.keys() - {"geglu"}))
def test_every_activation_of_the_kernel_is_read(activation):
    fused(experts_model("gathered", activation=activation))


def test_the_nodes_do_not_depend_on_the_number_of_experts():
    few, many = (fused(experts_model(experts=count, top_k=3)).ops for count in (4, 66))
    assert few == many


def test_optimizing_again_changes_nothing():
    assert optimized(experts_model(router="biased sigmoid")).ops["MoE"] == 1


def test_tied_scores_choose_the_same_experts():
    fused(
        experts_model(
            router="renormalized",
            changes=[("MatMul(rows, router)", "MatMul(rows, tied)")],
            tied=np.ones((WIDTH, 4), np.float32),
        )
    )


def test_weights_that_underflow_give_zeros():
    change = ("p = Softmax(logits)", "low = Sub(logits, huge) p = Sigmoid(low)")
    fused(experts_model(router="best of the softmax", changes=[change], huge=np.float32(200)))


@pytest.mark.parametrize(
    "gates",
    [
        "none = Expand(lowest, by_expert) kept = ScatterElements<axis=1>(none, chosen, best) gates = Softmax(kept)",
        """hot = OneHot(chosen, experts, levels) count = ReduceSum<keepdims=0>(hot, ones) mask = Cast<to=1>(count)
        every = Softmax(logits) kept = Mul(every, mask) mass = ReduceSum(kept, last) gates = Div(kept, mass)""",
    ],
)
def test_dense_gates_may_come_from_a_mask(gates):
    spread = "none = Expand(nothing, by_expert) gates = ScatterElements<axis=1>(none, chosen, weights)"
    fused(experts_model("dense", changes=[(spread, gates)]))


def test_weights_that_are_stored_in_half_precision_stay_so():
    narrow = np.random.default_rng(0).standard_normal((4, HIDDEN, WIDTH)).astype(np.float16)
    changes = [("W2 = Gather(second, chosen)", "picked = Gather(narrow, chosen) W2 = Cast<to=1>(picked)")]
    model = experts_model("gathered", changes=changes, narrow=narrow)
    assert onnx.TensorProto.FLOAT16 in [tensor.data_type for tensor in fused(model).model.graph.initializer]
    assert rewritten(model, quantize="int8").ops["QMoE"] == 1


def test_a_shared_expert_stays_beside_the_routed_ones():
    shared = ("total_0 = Expand(nothing, size)", "inner = MatMul(rows, shared) total_0 = Relu(inner)")
    result = run(experts_model("masks", changes=[shared], shared=(WIDTH, WIDTH)))
    assert (result.ops["MoE"], result.ops["Relu"], result.ops["NonZero"]) == (1, 1, 0)


SCALED_INPUT = ("x = Unsqueeze(rows, middle)", "u_ = Unsqueeze(rows, middle) w_ = Unsqueeze(p, late) x = Mul(u_, w_)")


def test_one_choice_may_weigh_the_input():
    changes = [SCALED_INPUT, ("weights = Softmax(best)", "p = Sigmoid(best) weights = Exp(best)")]
    fused(experts_model("gathered", top_k=1, changes=changes, late=np.int64([2, 3])))
    assert "input of each" in left(experts_model("gathered", changes=changes, late=np.int64([2, 3])))


THROUGH_MASK = """tall = Unsqueeze(mask1, last) spread = Expand(tall, one_row) elements = NonZero(spread)
    places = Transpose(elements) flat = Reshape(z1, last) alone1 = ScatterND(total_0, places, flat)"""
# The loop writes a row for each slot, and the weights come afterwards.
IN_TURN = (
    "total_0 = Expand(nothing, size)",
    "slot_rows = Mul(size, by_two) total_0 = Expand(nothing, slot_rows)",
    "total = Identity(total_4)",
    "unsorted = Identity(total_4)" + WEIGHTED_SUM,
    *(
        piece
        for e in range(4)
        for piece in (
            f"targets{e} = Unsqueeze(tokens{e},",
            f"even{e} = Mul(tokens{e}, k) flat{e} = Add(even{e}, slots{e}) targets{e} = Unsqueeze(flat{e},",
        )
    ),
    *(
        piece
        for e in range(4)
        for piece in (
            f'ScatterND<reduction="add">(total_{e}, targets{e}, z{e})',
            f"ScatterND(total_{e}, targets{e}, y{e})",
        )
    ),
)
# The spelling, and pairs of a piece of its text and what takes its place.
NEAR_MISSES = {
    "a Gemm that scales": (
        "masks",
        "q1 = MatMul(a1, second1) y1 = Add(q1, second_bias1)",
        "y1 = Gemm<alpha=2.0>(a1, second1, second_bias1)",
    ),
    "an assignment through another mask": (
        "masks of tokens",
        "alone1 = ScatterND(total_0, targets1, z1)",
        THROUGH_MASK,
        "Unsqueeze(mask1, last)",
        "Unsqueeze(mirrored, last)",
        "tall =",
        "mirrored = Slice(mask1, last, never, zeros, last) tall =",
    ),
    "rows that are written over others": (
        "masks",
        *IN_TURN,
        "targets2 = Unsqueeze(flat2,",
        "targets2 = Unsqueeze(tokens2,",
    ),
    "a sort that falls": ("sort", "TopK<largest=0>", "TopK<largest=1>"),
    "a sort by another key": (
        "sort",
        "TopK<largest=0>(ids,",
        "TopK<largest=0>(keys,",
        "count = Shape(ids)",
        "count = Shape(ids) keys = Mod(ids, twos)",
    ),
    "another token's row": ("sort", "owners = Div(order, k)", "owners = Div(order, fours)"),
    "bins that merge experts": ("sort", "Div(real, bin_width)", "Mul(real, limit)"),
    "a limit on the rows": (
        "sort",
        "Gather(rows, owners)",
        "Gather(rows, capped)",
        "sorted_rows =",
        "capped = Min(owners, many) sorted_rows =",
    ),
    "results out of order": ("sort", "(y0, y1,", "(y1, y0,"),
    "a sort that is not undone": ("sort twice", "Gather(results, back)", "Gather(results, order)"),
    "rows put back elsewhere": (
        "sort",
        "places = Unsqueeze(order, last)",
        "n, back = TopK<largest=0>(order, count) places = Unsqueeze(back, last)",
    ),
    "weights in the sorted order": ("sort and add", "own = Gather(flat, order)", "own = Identity(flat)"),
    "a scatter that overwrites": ("sort and add", 'ScatterND<reduction="add">', "ScatterND"),
    "a scatter that takes the largest": ("masks", 'ScatterND<reduction="add">', 'ScatterND<reduction="max">'),
    "a loop that overwrites": ("masks", 'ScatterND<reduction="add">', "ScatterND"),
    "an old value that is scaled": ("masks and +=", "new2 = Add(old2,", "half = Mul(old2, tenth) new2 = Add(half,"),
    "an expert with another's tokens": ("masks", "Gather(masks, index3)", "Gather(masks, index0)"),
    "a mask of two experts": ("masks of tokens", "is1 = Equal(", "is1 = LessOrEqual("),
    "results for the wrong token": (
        "masks",
        "targets1 = Unsqueeze(tokens1,",
        "same = Mul(tokens1, zero) targets1 = Unsqueeze(same,",
    ),
    "another expert's gate": ("masks of tokens", "Gather<axis=1>(gates, index2)", "Gather<axis=1>(gates, index1)"),
    "an expert that is not weighted": ("masks", "z2 = Mul(y2, column2)", "z2 = Identity(y2)"),
    "an expert with its own input": ("dense loop", "x2 = Identity(rows)", "x2 = Tanh(rows)"),
    "an expert with its own activation": ("dense loop", "s1 = Sigmoid(g1)", "t1 = Mul(g1, alpha) s1 = Sigmoid(t1)"),
    "a weight of two experts": ("dense loop", "is1 = Equal(", "is1 = LessOrEqual("),
    "a weight for the unchosen": ("dense", "none = Expand(nothing,", "none = Expand(tenth,"),
    "a mild mask": (
        "dense",
        "none = Expand(nothing,",
        "none = Expand(floor,",
        "gates = Scatter",
        "kept = Scatter",
        "turned =",
        "gates = Softmax(kept) turned =",
    ),
    "a softmax over the tokens": (
        "dense",
        "none = Expand(nothing,",
        "none = Expand(deep,",
        "gates = Scatter",
        "kept = Scatter",
        "turned =",
        "gates = Softmax<axis=0>(kept) turned =",
    ),
    "a bias outside the weighting": (
        "dense",
        "weighted = Mul(y, columns)",
        "part = Mul(q, columns) weighted = Add(part, second_bias_rows)",
    ),
    "a bias that is not weighted": (
        "gathered",
        "q = MatMul(a, W2)",
        "w_ = Unsqueeze(weights, late) b = Mul(a, w_) q = MatMul(b, W2)",
    ),
    "weights with a sign": ("gathered", "weights = Softmax(best)", "weights = Tanh(best)"),
    "weights from other choices": (
        "gathered",
        "W2 = Gather(second, chosen)",
        "shifted = Slice(chosen, zeros, ones, last) W2 = Gather(second, shifted)",
    ),
    "a step after the activation": ("gathered", "MatMul(a, W2)", "MatMul(b, W2)", " q =", " b = Tanh(a) q ="),
    "a gate without a kernel": ("gathered", "s = Sigmoid(g) sg = Mul(g, s)", "sg = Gelu(g)"),
    "a clamp on the gate alone": (
        "gathered",
        "s = Sigmoid(g) sg = Mul(g, s)",
        "c = Min(g, limit) s = Sigmoid(c) sg = Mul(c, s)",
    ),
    "a rounding on the way": (
        "gathered",
        "MatMul(a, W2)",
        "MatMul(wide, W2)",
        " q =",
        " narrow = Cast<to=6>(a) wide = Cast<to=1>(narrow) q =",
    ),
    "an expert that is read elsewhere": (
        "dense loop",
        "output = Add(input, block)",
        "peak = ReduceMax<keepdims=0>(y1) more = Mul(block, peak) output = Add(input, more)",
    ),
    "a weight that is read elsewhere": (
        "dense loop",
        "output = Add(input, block)",
        "wide = MatMul(block, first1) output = Add(input, wide)",
    ),
    "a position that is compared": (
        "sort",
        "owners = Div(order, k)",
        "t = Div(order, k) near = Less(t, many) owners = Where(near, t, zero)",
    ),
    "a token before its own": ("sort", "owners = Div(order, k)", "earlier = Sub(order, k) owners = Div(earlier, k)"),
    "a token counted from the end": ("sort", "owners = Div(order, k)", "t = Div(order, k) owners = Sub(t, one)"),
    "tokens in reverse": ("sort", "owners = Div(order, k)", "t = Div(order, k) owners = Sub(last, t)"),
    "a scatter that adds to ones": (
        "sort",
        "blank = Expand(nothing,",
        "blank = Expand(unit,",
        "ScatterND(blank",
        'ScatterND<reduction="add">(blank',
    ),
    "a row that serves all": (
        "masks",
        "x1 = Gather(rows, tokens1)",
        "head = Slice(tokens1, zeros, ones) x1 = Gather(rows, head)",
    ),
    "hits in another order": (
        "masks",
        "x1 = Gather(rows, tokens1)",
        "across = Transpose(mask1) again = NonZero(across) own = Gather(again, zero) x1 = Gather(rows, own)",
    ),
    "gates of other choices": (
        "dense",
        "(none, chosen, weights)",
        "(none, mirrored, weights)",
        "gates =",
        "mirrored = Sub(last_expert, chosen) gates =",
    ),
    "the largest of signed weights": ("dense loop", "w1 = ReduceSum(own1, last)", "w1 = ReduceMax(own1, last)"),
    "a gate with its own input": (
        "gathered",
        "s = Sigmoid(g) sg = Mul(g, s)",
        "t = Tanh(x) p2 = MatMul(t, W1) g2, u2 = Split<axis=-1, num_outputs=2>(p2) s = Sigmoid(g2) sg = Mul(g2, s)",
    ),
    "an expert that is narrower": (
        "dense loop",
        "p3 = MatMul(x3, first3) h3 = Add(p3, first_bias3)",
        "h3 = MatMul(x3, slim)",
        "MatMul(a3, second3)",
        "MatMul(a3, slim_second)",
    ),
    "an expert that is an output": ("dense loop", "output) {", "output, float[N,32] y1) {"),
}
# As PyTorch's exporters write them.
VARIANTS = {
    "a Gemm": (
        "masks",
        "q1 = MatMul(a1, second1) y1 = Add(q1, second_bias1)",
        "t1 = Transpose(second1) y1 = Gemm<transB=1>(a1, t1, second_bias1)",
    ),
    "an assignment through a mask": ("masks of tokens", "alone1 = ScatterND(total_0, targets1, z1)", THROUGH_MASK),
    "one product for all second layers": (
        "dense",
        "q = MatMul(a, second) y = Add(q, second_bias_rows)",
        "",
        "weighted = Mul(y, columns)",
        """weighted = Mul(a, columns)
        by_token = Transpose<perm=[1, 0, 2]>(weighted) wide = Flatten(by_token) tall = Reshape(second, row_shape)""",
        "ReduceSum<keepdims=0>(weighted, zeros)",
        "MatMul(wide, tall)",
    ),
    "rows that are written in turn": ("masks", *IN_TURN),
    "a division that rounds down": (
        "sort",
        "owners = Div(order, k)",
        """below = Less(order, zero) rest = Mod(order, k)
        inexact = Cast<to=9>(rest) both = And(below, inexact) down = Cast<to=7>(both)
        t = Div(order, k) owners = Sub(t, down)""",
    ),
    "rows that are sliced": (
        "sort",
        "x1 = Gather(sorted_rows, range1)",
        "from = Unsqueeze(end_1, zeros) to = Unsqueeze(end_2, zeros) x1 = Slice(sorted_rows, from, to, zeros)",
    ),
    "rows that are split": (
        "sort",
        "ends =",
        "x0, x1, x2, x3 = Split(sorted_rows, whole) ends =",
        *(piece for e in range(4) for piece in (f"x{e} = Gather(sorted_rows, range{e})", "")),
    ),
    "counts of a one-hot": (
        "sort",
        "whole = Cast<to=7>(counts)",
        "hot = OneHot(ids, experts, levels) whole = ReduceSum<keepdims=0>(hot, zeros)",
    ),
    "a one-hot by a scatter": (
        "masks",
        "hot = OneHot(chosen, experts, levels)",
        """picks = Unsqueeze(chosen, last) dims = Shape(picks) wide = Mul(dims, by_four)
        cold = Expand(zero, wide) units = Expand(one, dims) hot = ScatterElements<axis=2>(cold, picks, units)""",
    ),
    "a scatter of elements": (
        "masks",
        'total_2 = ScatterND<reduction="add">(total_1, targets1, z1)',
        """least = Min(size, one_row) spread = Expand(targets1, least) grown = Expand(z1, least)
        alone = ScatterElements(total_0, spread, grown) total_2 = Add(total_1, alone)""",
    ),
    "tiled tokens": ("dense", "x = Identity(rows)", "tiled = Tile(rows, repeats) x = Reshape(tiled, stacked)"),
}


def changed(spelling, *pieces):
    integers = {"fours": [4], "many": 4096, "late": [2, 3], "by_four": [1, 1, 4], "one_row": [1, WIDTH]}
    integers |= {"by_two": [2, 1], "never": [-(2**62)], "repeats": [4, 1], "stacked": [4, -1, WIDTH]}
    stored = {"deep": np.float32(-1e9), "slim": (WIDTH, 16), "slim_second": (8, WIDTH)}
    stored |= {name: np.int64(numbers) for name, numbers in integers.items()}
    return experts_model(spelling, changes=zip(pieces[::2], pieces[1::2]), **stored)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_fused(name):
    fused(changed(*VARIANTS[name]))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_with_a_reason(name):
    assert left(changed(*NEAR_MISSES[name]))


def test_a_loop_over_the_experts_in_use_is_fused_for_any_routing():
    listing = """used = ReduceSum<keepdims=0>(hot, leading) found = NonZero(used) listed = Reshape(found, last)
        e0, e1, e2, e3 = Split(listed, singly) masks ="""
    picks = [
        (f"mask{e} = Gather(masks, index{e})", f"m{e} = Gather(masks, e{e}) mask{e} = Squeeze(m{e}, zeros)")
        for e in range(4)
    ]
    model = experts_model(
        "masks", changes=[("masks =", listing), *picks], leading=np.int64([0, 1]), singly=np.int64([1] * 4)
    )
    result = rewritten(model)
    assert result.ops["MoE"] == 1
    assert_same(experts_model("masks"), result.model, [feeds_for(model, size) for size in SIZES])


def test_choices_that_may_repeat_are_no_router():
    model = experts_model("dense", "in turn", changes=[("struck = Expand(lowest,", "struck = Expand(limit,")])
    assert not run(model).ops["MoE"]


@pytest.mark.parametrize("activation", ["Gelu(h)", "Mul(h, h)"])
def test_an_activation_that_the_kernel_lacks_is_left(activation):
    assert left(experts_model("gathered", activation="relu", changes=[("Relu(h)", activation)]))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target": "onnx"}, "not a standard operator"),
        ({"target": "web"}, "no MoE kernel"),
        ({"runtime": "1.22"}, "needs ONNX Runtime 1.23"),
        ({"disable": ["experts"]}, "disabled"),
    ],
)
def test_without_a_kernel_the_plain_nodes_stay(options, reason):
    assert reason in left(experts_model(), **options)


def test_in_float16_the_router_tells_close_scores_apart():
    close = np.random.default_rng(0).standard_normal((WIDTH, 1), np.float32) * np.float32([1, 1.0001, 1.0002, 1.0003])
    model = experts_model(changes=[("MatMul(rows, router)", "MatMul(rows, close)")], close=close)
    result = rewritten(model, float16=True)
    assert [4, WIDTH, HIDDEN] in [
        t.dims for t in result.model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT16
    ]
    assert_same(model, result.model, [feeds_for(model, SIZES[1])], tolerance=5e-3)


def test_cuda_keeps_the_nodes_of_experts_that_its_kernel_refuses():
    assert "multiples of 8" in left(experts_model(sizes=(32, 6)), target="cuda")


def test_large_float_experts_are_fused_only_where_that_is_faster():
    large = {"sizes": (256, 128)}
    assert "slower" in left(experts_model("sort", **large))
    fused(experts_model("sort", **large), enable=["experts"])
    fused(experts_model("dense", **large))
    fused(experts_model("gathered", **large))
    assert rewritten(experts_model("sort", **large), "cuda").ops["MoE"] == 1


def test_the_branches_of_an_if_share_the_stacked_weights():
    model = experts_model("dense loop")
    branch = onnx.helper.make_graph(model.graph.node, "branch", [], model.graph.output)
    twin = onnx.compose.add_prefix_graph(branch, "twin_", rename_inputs=False)
    choice = onnx.helper.make_node("If", ["flag"], ["result"], then_branch=branch, else_branch=twin)
    flag, result = (
        onnx.helper.make_tensor_value_info(*spec) for spec in (("flag", 9, []), ("result", 1, ["B", "S", WIDTH]))
    )
    model.graph.CopyFrom(
        onnx.helper.make_graph([choice], "g", [*model.graph.input, flag], [result], model.graph.initializer)
    )
    done = run(model)
    assert done.census["experts"] == Tally(2)
    assert [list(tensor.dims) for tensor in done.model.graph.initializer].count([4, 2 * HIDDEN, WIDTH]) == 1


def test_a_classifier_that_picks_its_best_labels_has_no_experts():
    body = "h = MatMul(x, w) s = MatMul(h, v) p = Softmax(s) b, i = TopK(p, k) e = Gather(w, i) y = Mul(e, e)"
    model = model_of(f"g (float[B,8] x) => (float[B,2,8] y) {{ {body} }}", w=(8, 8), v=(8, 4), k=np.int64([2]))
    assert rewritten(model).census == {}


def test_the_report_counts_experts_and_require_fused_covers_them():
    result = optimize(experts_model(), require_fused=True, verify=False)
    assert as_entry(Outcome("", None, result=result))["result"]["blocks"] == {"experts": {"fused": 1, "left": []}}
    with pytest.raises(NotFusedError, match="1 of 1 blocks of experts"):
        optimize(experts_model(activation="geglu"), require_fused=True, verify=False)
