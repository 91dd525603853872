"""Blocks of routed experts, in each spelling that exporters and hand-made models use."""

import numpy as np
from harness import model_of

WIDTH, HIDDEN = 32, 16

# Each reads `logits`, and gives `chosen` and `weights`.
ROUTERS = {
    "softmax of the best": "best, chosen = TopK(logits, k) weights = Softmax(best)",
    "best of the softmax": "p = Softmax(logits) weights, chosen = TopK(p, k)",
    "renormalized": """
        p = Softmax(logits) best, chosen = TopK(p, k) mass = ReduceSum(best, last) weights = Div(best, mass)""",
    "biased sigmoid": """
        p = Sigmoid(logits) biased = Add(p, preference) best, chosen = TopK<sorted=0>(biased, k)
        picked = GatherElements<axis=1>(p, chosen) mass = ReduceSum(picked, last) safe = Add(mass, tenth)
        share = Div(picked, safe) weights = Mul(share, limit)""",
    "in turn": """
        best = ArgMax<axis=1>(logits) one_each = Shape(best) struck = Expand(lowest, one_each)
        others = ScatterElements<axis=1>(logits, best, struck) next = ArgMax<axis=1>(others)
        chosen = Concat<axis=1>(best, next) p = Softmax(logits) weights = GatherElements<axis=1>(p, chosen)""",
}
# Each reads `h`, and gives `a`. An at sign stands for the number of the expert.
HALVES = "g@, u@ = Split<axis=-1, num_outputs=2>(h@)"
ACTIVATIONS = {
    "swiglu": HALVES + " s@ = Sigmoid(g@) sg@ = Mul(g@, s@) a@ = Mul(sg@, u@)",
    "clamped": """
        g@ = Slice(h@, zeros, forever, last, twos) u@ = Slice(h@, ones, forever, last, twos)
        cg@ = Min(g@, limit) cu@ = Clip(u@, floor, limit) ag@ = Mul(cg@, alpha) s@ = Sigmoid(ag@) sg@ = Mul(cg@, s@)
        pu@ = Add(cu@, tenth) a@ = Mul(pu@, sg@)""",
    "relu": "a@ = Relu(h@)",
    "silu": "s@ = Sigmoid(h@) a@ = Mul(h@, s@)",
    "gelu": 'a@ = Gelu<approximate="tanh">(h@)',
    "identity": "a@ = Identity(h@)",
    "geglu": HALVES + " sg@ = Gelu(g@) a@ = Mul(sg@, u@)",
}
LAYER = """
    p@ = MatMul(x@, first@) h@ = Add(p@, first_bias@) ACTIVATION q@ = MatMul(a@, second@) y@ = Add(q@, second_bias@)"""
EMPTY = "size = Shape(rows) total_0 = Expand(nothing, size)"
SPREAD = (
    "by_expert = Shape(logits) none = Expand(nothing, by_expert) gates = ScatterElements<axis=1>(none, chosen, weights)"
)
SORT = """
    ids = Reshape(chosen, last) count = Shape(ids) sorted_ids, order = TopK<largest=0>(ids, count)
    owners = Div(order, k) sorted_rows = Gather(rows, owners)
    real = Cast<to=1>(sorted_ids) scaled = Div(real, bin_width) bins = Cast<to=7>(scaled) bin = Min(bins, last_expert)
    units = Expand(unit, count) counts = ScatterElements<reduction="add">(no_counts, bin, units)
    whole = Cast<to=7>(counts) ends = CumSum(whole, zero) end_0 = Identity(zero)"""
SEGMENT = "end_# = Gather(ends, index@) range@ = Range(end_@, end_#, one) x@ = Gather(sorted_rows, range@)" + LAYER
HITS = "hot = OneHot(chosen, experts, levels) masks = Transpose<perm=[2, 1, 0]>(hot)" + " " + EMPTY
HIT = """
    mask@ = Gather(masks, index@) hits@ = NonZero(mask@) slots@ = Gather(hits@, zero) tokens@ = Gather(hits@, one)
    x@ = Gather(rows, tokens@) pairs@ = Transpose(hits@) turned@ = Transpose(weights) w@ = GatherND(turned@, pairs@)
    column@ = Unsqueeze(w@, last) z@ = Mul(y@, column@) targets@ = Unsqueeze(tokens@, last)"""
HIT = HIT.replace(" pairs@ =", LAYER + " pairs@ =")
WEIGHTED_SUM = """
    by_slot = Reshape(unsorted, slot_shape) columns = Unsqueeze(weights, last) weighted = Mul(by_slot, columns)
    total = ReduceSum<keepdims=0>(weighted, ones)"""
# What comes once before the experts, for each of them, and after them. A hash stands for the next expert's number.
SPELLINGS = {
    "sort": (
        SORT,
        SEGMENT,
        """results = Concat<axis=0>(RESULTS) size = Shape(results) blank = Expand(nothing, size)
        places = Unsqueeze(order, last) unsorted = ScatterND(blank, places, results)"""
        + WEIGHTED_SUM,
    ),
    "sort twice": (
        SORT,
        SEGMENT,
        """results = Concat<axis=0>(RESULTS) unused, back = TopK<largest=0>(order, count)
        unsorted = Gather(results, back)"""
        + WEIGHTED_SUM,
    ),
    "sort and add": (
        SORT,
        SEGMENT,
        EMPTY
        + """ results = Concat<axis=0>(RESULTS) flat = Reshape(weights, last) own = Gather(flat, order)
        columns = Unsqueeze(own, last) weighted = Mul(results, columns) targets = Unsqueeze(owners, last)
        total = ScatterND<reduction="add">(total_0, targets, weighted)""",
    ),
    "masks": (HITS, HIT + ' total_# = ScatterND<reduction="add">(total_@, targets@, z@)', "total = Identity(LAST)"),
    "masks and +=": (
        HITS,
        HIT + " old@ = Gather(total_@, tokens@) new@ = Add(old@, z@) total_# = ScatterND(total_@, targets@, new@)",
        "total = Identity(LAST)",
    ),
    "masks of tokens": (
        EMPTY + " " + SPREAD,
        """is@ = Equal(chosen, index@) bits@ = Cast<to=7>(is@) mask@ = ReduceMax<keepdims=0>(bits@, last)
        hits@ = NonZero(mask@) targets@ = Transpose(hits@) x@ = GatherND(rows, targets@)"""
        + LAYER
        + """ gate@ = Gather<axis=1>(gates, index@) w@ = GatherND(gate@, targets@) column@ = Unsqueeze(w@, last)
        z@ = Mul(y@, column@) alone@ = ScatterND(total_0, targets@, z@) total_# = Add(total_@, alone@)""",
        "total = Identity(LAST)",
    ),
    "dense loop": (
        EMPTY,
        "x@ = Identity(rows)"
        + LAYER
        + """ is@ = Equal(chosen, index@) bits@ = Cast<to=1>(is@) own@ = Mul(bits@, weights) w@ = ReduceSum(own@, last)
        z@ = Mul(y@, w@) total_# = Add(total_@, z@)""",
        "total = Identity(LAST)",
    ),
    "dense": (
        SPREAD
        + " x = Identity(rows)"
        + LAYER.replace("@", "").replace("_bias", "_bias_rows")
        + """ turned = Transpose(gates) columns = Unsqueeze(turned, last) weighted = Mul(y, columns)
        total = ReduceSum<keepdims=0>(weighted, zeros)""",
        "",
        "",
    ),
    "dense product": (
        SPREAD
        + " x = Identity(rows)"
        + LAYER.replace("@", "").replace("_bias", "_bias_rows")
        + ' total = Einsum<equation="eth,te->th">(y, gates)',
        "",
        "",
    ),
    "gathered": (
        """x = Unsqueeze(rows, middle) W1 = Gather(first, chosen) W2 = Gather(second, chosen)
        B1 = Gather(first_bias_rows, chosen) B2 = Gather(second_bias_rows, chosen)
        p_ = MatMul(x, W1) h = Add(p_, B1) ACTIVATION q = MatMul(a, W2) unsorted = Add(q, B2)"""
        + WEIGHTED_SUM,
        "",
        "",
    ),
}


def experts_model(
    spelling="sort",
    router="softmax of the best",
    activation="swiglu",
    *,
    experts=4,
    top_k=2,
    changes=(),
    shape="B,S",
    sizes=(WIDTH, HIDDEN),
    **stored,
):
    """`changes` are pairs of a piece of the text and what takes its place; `stored` adds or replaces constants."""
    (before, each, after), (width, hidden) = SPELLINGS[spelling], sizes
    before = before.replace("ACTIVATION", ACTIVATIONS[activation].replace("@", "")).replace(" p = Mat", " p_ = Mat")
    each = each.replace("ACTIVATION", ACTIVATIONS[activation])
    after = after.replace("RESULTS", ", ".join(f"y{e}" for e in range(experts))).replace("LAST", f"total_{experts}")
    parts = [
        "rows = Reshape(input, row_shape) logits = MatMul(rows, router)",
        ROUTERS[router],
        before.replace("Add(p, first", "Add(p_, first"),
        *(each.replace("@", str(e)).replace("#", str(e + 1)) for e in range(experts)),
        after,
        "whole_shape = Shape(input) block = Reshape(total, whole_shape) output = Add(input, block)",
    ]
    text = f"g (float[{shape},{width}] input) => (float[{shape},{width}] output) {{ {' '.join(parts)} }}"
    for old, new in changes:
        assert old in text, old
        text = text.replace(old, new)
    rng, columns = np.random.default_rng(0), hidden * (2 if "u@" in ACTIVATIONS[activation] else 1)
    stacks = {
        "first": rng.standard_normal((experts, width, columns), np.float32) / width**0.5,
        "second": rng.standard_normal((experts, hidden, width), np.float32) / hidden**0.5,
        "first_bias": rng.standard_normal((experts, columns), np.float32) / 4,
        "second_bias": rng.standard_normal((experts, width), np.float32) / 4,
    }
    integers = {"zero": 0, "one": 1, "experts": experts, "last_expert": experts - 1, "k": [top_k], "last": [-1]}
    integers |= {"zeros": [0], "ones": [1], "twos": [2], "forever": [2**62], "middle": [1, 2], "levels": [0, 1]}
    integers |= {"row_shape": [-1, width], "slot_shape": [-1, top_k, width], **{f"index{e}": e for e in range(experts)}}
    floats = {"nothing": 0, "unit": 1, "tenth": 0.1, "limit": 0.75, "floor": -0.75, "alpha": 1.702, "lowest": -np.inf}
    floats |= {"bin_width": 1 - 1 / experts, "no_counts": [0] * experts, "preference": rng.random(experts) / 4}
    constants = {
        "router": (width, experts),
        **stacks,
        **{f"{name}_rows": stack[:, None] for name, stack in stacks.items()},
        **{f"{name}{e}": stack[e] for name, stack in stacks.items() for e in range(experts)},
        **{name: np.int64(number) for name, number in integers.items()},
        **{name: np.float32(number) for name, number in floats.items()},
    } | stored
    words = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return model_of(text, 20, **{name: value for name, value in constants.items() if name in words})
