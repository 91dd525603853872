"""Pieces of attention blocks, in the notation of `small_graphs`. The hidden size is 32: 4 heads of 8."""

from harness import optimized
from small_graphs import graph

LOWEST = "-3.4028234663852886e38"
X = "float[B,S,32] x"
MASKED = X + ", int64[B,S] attention_mask"
CACHED = X + ", int64[B,T] attention_mask, float[B,{0},P,8] past_key, float[B,{0},P,8] past_value"


def heads(name, count=4, source="x", size=8):
    """`name` (B, count, S, size), projected from the source."""
    return f"""
        {name}_small = Mul(W32x{count * size}, 0.125); {name}_raw = MatMul({source}, {name}_small)
        {name}_split = Reshape({name}_raw, [0, 0, {count}, {size}]); {name} = Transpose<perm=[0,2,1,3]>({name}_split);
    """


def biased_heads(name):
    return f"""
        {name}_raw = MatMul(x, small_{name}); {name}_biased = Add({name}_raw, W32)
        {name}_split = Reshape({name}_biased, [0, 0, 4, 8]); {name} = Transpose<perm=[0,2,1,3]>({name}_split);
    """


def repeated(name, source, groups, size=8):
    """Each of the source's heads, 4 / groups times."""
    return f"""
        {name}_apart = Unsqueeze({source}, [2]); {name}_wide = Expand({name}_apart, [1, 1, {4 // groups}, 1, 1])
        {name} = Reshape({name}_wide, [0, 4, -1, {size}]);
    """


def with_cache(groups, size=8):
    new = heads("q", 4, size=size) + heads("k_new", groups, size=size) + heads("v_new", groups, size=size)
    joined = "y1 = Concat<axis=2>(past_key, k_new); y2 = Concat<axis=2>(past_value, v_new);"
    return new + joined + repeated("k", "y1", groups, size) + repeated("v", "y2", groups, size)


QKV = heads("q") + heads("k") + heads("v")
PROJECTED = biased_heads("q") + biased_heads("k") + biased_heads("v")
WEIGHTS = {"small_q": (32, 32), "small_k": (32, 32), "small_v": (32, 32)}
DOTS = "kt = Transpose<perm=[0,1,3,2]>(k); dots = MatMul(q, kt);"
SOFTMAX = "p = Softmax<axis=-1>(s);"
GUARDED = "raw = Softmax<axis=-1>(s); nan = IsNaN(raw); p = Where(nan, 0.0, raw);"
MERGE = "o = MatMul(p, v); ot = Transpose<perm=[0,2,1,3]>(o); y = Reshape(ot, [0, 0, -1])"

# `real` (B,1,1,T) is true at real keys; `ahead` (S,T) is how far a key lies after its query.
REAL = "bits = Cast<to=9>(attention_mask); real = Unsqueeze(bits, [1, 2]);"
AHEAD = """
    q_shape = Shape(q); k_shape = Shape(k); queries = Gather(q_shape, 2); keys = Gather(k_shape, 2)
    first = Sub(keys, queries); own = Range(first, keys, 1); column = Unsqueeze(own, [1]); row = Range(0, keys, 1)
    ahead = Sub(row, column);
"""
CAUSAL = AHEAD + "earlier = LessOrEqual(ahead, 0);"


def hiding(condition, fill=LOWEST):
    return f"bias = Where({condition}, 0.0, {fill}); s = Add(dots, bias);"


def block(scores="s = Mul(dots, 0.5);", *, inputs=X, operands=QKV, softmax=SOFTMAX, merge=MERGE, opset=18, **weights):
    weights |= {name: shape for name, shape in WEIGHTS.items() if name in operands}
    return graph(inputs, operands + DOTS + scores + softmax + merge, opset, **weights)


def fused(model, **options):
    result = optimized(model, disable=["packed-qkv", "packed-kv"], **options)  # which the CPU cannot run
    assert (result.blocks.fused, result.blocks.left, result.ops["Softmax"]) == (1, (), 0)
    return result


def refusal(model, **options):
    result = optimized(model, **options)
    ((node, reason),) = result.blocks.left
    assert (result.blocks.fused, result.ops["Softmax"]) == (0, 1)
    assert node.startswith("Softmax '")
    return reason
