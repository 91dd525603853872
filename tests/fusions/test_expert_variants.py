"""Small changes to a block of experts: those that compute the same are fused, and the others are left."""

import numpy as np
import pytest
from expert_checks import fused, left
from expert_graphs import WEIGHTED_SUM, WIDTH, experts_model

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
    "a clamp that leaves one number": (
        "gathered",
        "sg = Mul(g, s)",
        "sg = Mul(g, s) low = Min(u, floor) c = Max(low, limit)",
        "Mul(sg, u)",
        "Mul(sg, c)",
    ),
    "a clamp with two bounds above": (
        "gathered",
        "sg = Mul(g, s)",
        "sg = Mul(g, s) c = Min(u, limit, tenth)",
        "Mul(sg, u)",
        "Mul(sg, c)",
    ),
    "rows that are sliced backwards": (
        "sort",
        "x1 = Gather(sorted_rows, range1)",
        "own = Gather(sorted_rows, range1) x1 = Slice(own, last, never, zeros, last)",
    ),
    "a running count from the end": (
        "sort",
        "ends = CumSum(whole, zero)",
        "mirrored = Slice(whole, last, never, zeros, last) falling = CumSum<reverse=1>(mirrored, zero)"
        " ends = Slice(falling, last, never, zeros, last)",
    ),
    "weights that are gathered by batch": (
        "gathered",
        "weights = Softmax(best)",
        "p = Softmax(logits) by_row = Unsqueeze(chosen, last) weights = GatherND<batch_dims=1>(p, by_row)",
    ),
    "a softmax that masks the chosen too": (
        "dense",
        "none = Expand(nothing,",
        "none = Expand(lowest_finite,",
        "gates = Scatter",
        "kept = Scatter",
        "(none, chosen, weights)",
        "(none, chosen, sunk)",
        "by_expert =",
        "slots = Shape(chosen) sunk = Expand(lowest_finite, slots) by_expert =",
        "turned =",
        "gates = Softmax(kept) turned =",
    ),
    "a long way to the second layer": (
        "gathered",
        "MatMul(a, W2)",
        "MatMul(a70, W2)",
        " q =",
        " a0 = Identity(a) " + " ".join(f"a{n + 1} = Sin(a{n})" for n in range(70)) + " q =",
    ),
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
    stored = {
        "deep": np.float32(-1e9),
        "lowest_finite": np.finfo(np.float32).min,
        "slim": (WIDTH, 16),
        "slim_second": (8, WIDTH),
    }
    stored |= {name: np.int64(numbers) for name, numbers in integers.items()}
    return experts_model(spelling, changes=zip(pieces[::2], pieces[1::2]), **stored)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_fused(name):
    fused(changed(*VARIANTS[name]))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_with_a_reason(name):
    assert left(changed(*NEAR_MISSES[name]))
