"""One case for each of the 92 default patterns of xoptim (sdpython/experimental-experiment), under its name there.

Each gives a graph and every operator that is left of it, on the onnx target. Results are compared at several sizes,
empty ones included. Where the pattern is unsound, is a stub, or gives a graph that is no simpler, a comment says so.
"""

import pytest
from small_graphs import graph, ops, simplified

X = "float[B,S,4] x"
XZ = "float[B,S,4] x, float[B,S,4] z"
HEADS = "float[B,2,S,8] x"
B = "b = Shape<end=1>(x);"
S = "s = Shape<start=1, end=2>(x);"

DUPLICATES = {
    "SameChildren": (XZ, "r = Relu(x); a = Add(r, z); b = Add(z, r); c = Exp(a); d = Exp(b); y = Sub(c, d)",
                     "Relu Add Exp Sub"),
    "SameChildrenFromInput": (X, "a = Exp(x); b = Exp(x); y = Add(a, b)", "Exp Add"),
    "ShapeBasedSameChildren": (X, f"{B}{S} t = Concat<axis=0>(b, s, [2, 2]); u = Reshape(x, t);"
                               "v = Reshape(x, [0, 0, 2, 2]); y = MatMul(u, v)", "Reshape MatMul"),
    "Identity": (X, "a = Add(x, 0.0); b = Sub(a, 0.0); c = Mul([1.0, 1.0, 1.0, 1.0], b); d = Div(c, 1.0);"
                 "e = Transpose<perm=[0,1,2]>(d); f = Slice(e, [0], [9223372036854775807], [1]);"
                 "g = Expand(f, [1, 1, 1]); h = Less(g, 0.5); i = And(h, true); y = Or(i, false)", "Less"),
    "ShapeBasedIdentity": (X, f"{S} a = Slice(x, [0], s, [1]); y = Exp(a)", "Exp"),
    "ConstantToInitializer": (X, "c = Constant<value=float[1] {2.0}>(); y = Add(x, c)", "Add"),
    "Dropout": (X, "a = Dropout(x, 0.5, false); y = Exp(a)", "Exp"),
    "ConvBiasNull": ("float[B,2,S] x", "y = Conv(x, W2x2x1, [0.0, 0.0])", "Conv"),
    "NotNot": ("bool[B,S] x, bool[B,S] z", "a = Not(x); b = Not(a); y = And(b, z)", "And"),
    "ClipClip": (X, 'a = Clip(x, -0.5); y = Clip(a, "", 0.5)', "Clip"),
    "SequenceConstructAt": (XZ, "q = SequenceConstruct(x, z); a = SequenceAt(q, 0); b = SequenceAt(q, 1);"
                            "y = Sub(a, b)", "Sub"),
    # A stub there, which never fires.
    "ShapeBasedShapeShapeAdd": ("float[B,S] x, float[B,P] z", f"{S} p = Shape<start=1>(z); y = Add(s, p)",
                                "Shape Shape Add"),
}  # fmt: skip

CASTS = {
    "Cast": (X, "a = Cast<to=1>(x); y = Exp(a)", "Exp"),
    "CastCast": ("float16[B,S] x", "a = Cast<to=1>(x); b = Cast<to=10>(a); y = Neg(b)", "Neg"),
    "CastCastBinary": (XZ, "a = Cast<to=10>(x); b = Cast<to=10>(z); y = Add(a, b)", "Add Cast"),
    "CastOpCast": ("float16[B,S] x, float16[B,S] z", "a = Cast<to=1>(x); b = Cast<to=1>(z); c = Mul(a, b);"
                   "y = Cast<to=10>(c); d = Softmax(a); y2 = Cast<to=10>(d)",
                   "Mul Cast Softmax Cast"),  # the float32 Softmax is deliberate
    "CastLayerNormalizationCast": ("float16[B,S,4] x", "a = Cast<to=1>(x); w = Cast<to=1>(H4);"
                                   "b = LayerNormalization(a, w); y = Cast<to=10>(b)", "LayerNormalization"),
}  # fmt: skip

RESHAPES = {
    "Reshape": ("float[2,4] x", "a = Reshape(x, [2, 4]); y = Exp(a)", "Exp"),
    "ShapedBasedReshape": (X, "a = Reshape(x, [0, 0, -1]); y = Exp(a)", "Exp"),
    "ReshapeReshape": (X, "a = Reshape(x, [0, 0, 4, 1]); y = Reshape(a, [0, 0, 2, -1])", "Reshape"),
    "ConcatReshape": (X, f"{B}{S} t = Concat<axis=0>(b, s, [2], [2]); y = Reshape(x, t)", "Reshape"),
    "StaticConcatReshape": ("float[B,8] x", f"{B} n = Mul(b, [2]); t = Concat<axis=0>(n, [4]); y = Reshape(x, t)",
                            "Reshape"),
    "ShapeBasedEditDistanceReshape": (X, f"{B}{S} n = Mul(b, s); t = Concat<axis=0>(n, [2, 2]);"
                                      "y = Reshape<allowzero=1>(x, t)", "Reshape"),
    "ShapeBasedReshapeIsSqueeze": (X, f"{B}{S} t = Concat<axis=0>(b, [1], s, [4]); y = Reshape<allowzero=1>(x, t);"
                                   "y2 = Expand(x, [1, 1, 1, 1])", "Unsqueeze Unsqueeze"),
    "UnsqueezeReshape": (X, "a = Unsqueeze(x, [2]); y = Reshape(a, [0, 1, -1, 0])", "Unsqueeze"),
    "UnsqueezeOrSqueezeReshape": (X, "a = Unsqueeze(x, [3]); y = Reshape(a, [0, 0, 2, 2])", "Reshape"),
    "ReduceReshape": (X, "a = ReduceSum(x, [2]); y = Reshape(a, [0, 0])", "ReduceSum"),
    "Reshape2Of3": ("float[B,4] x, float[B,2,2] z", "a = Reshape(x, [0, 2, 2]); b = Mul(a, z); y = Reshape(b, [0, 4])",
                    "Reshape Mul"),
    "ReshapeReshapeBinary": (XZ, "a = Reshape(x, [0, 0, 2, 2]); b = Reshape(z, [0, 0, 2, 2]); y = Add(a, b)",
                             "Add Reshape"),
    "SwapUnary": (X, "a = Transpose<perm=[1,0,2]>(x); b = Exp(a); c = Mul(b, [2.0]); y = Transpose<perm=[0,2,1]>(c)",
                  "Exp Mul Transpose"),
}  # fmt: skip

UNIT_AXES = {
    "SqueezeUnsqueeze": ("float[B,1,1,4] x", "a = Squeeze(x, [1, 2]); y = Unsqueeze(a, [1])", "Squeeze"),
    "UnsqueezeUnsqueeze": (X, "a = Unsqueeze(x, [0]); y = Unsqueeze(a, [2, -1])", "Unsqueeze"),
    "SqueezeAdd": ("float[B,1] x, float[B,1] z", "a = Squeeze(x, [1]); b = Squeeze(z, [1]); y = Add(a, b)",
                   "Add Squeeze"),
    "SqueezeBinaryUnsqueeze": ("int64[1] x", "a = Squeeze(x, [0]); b = Div(a, 2); y = Unsqueeze(b, [0])", "Div"),
    "UnsqueezeEqual": ("int64[B,S] x", "a = Equal(x, 3); y = Unsqueeze(a, [1]); y2 = Unsqueeze(x, [1])",
                       "Unsqueeze Equal"),
}  # fmt: skip

TRANSPOSES = {
    "TransposeTranspose": (X, "a = Transpose<perm=[1,0,2]>(x); y = Transpose<perm=[0,2,1]>(a)", "Transpose"),
    "TransposeReshapeTranspose": ("float[B,4,6] x", "a = Transpose<perm=[0,2,1]>(x); b = Reshape(a, [0, 2, 3, 4]);"
                                  "y = Transpose<perm=[0,2,1,3]>(b)", "Reshape Transpose"),
    "TransposeEqualReshape": ("float[B,1,4] x", "y = Transpose<perm=[0,2,1]>(x)", "Reshape"),
    "TransposeGather": (X, "a = Transpose<perm=[2,0,1]>(x); y = Gather(a, 1)", "Gather"),
    "SwapUnsqueezeTranspose": (X, "a = Transpose<perm=[1,0,2]>(x); b = Unsqueeze(a, [1]);"
                               "y = Transpose<perm=[2,1,0,3]>(b)", "Unsqueeze"),
}  # fmt: skip

EXPANDS = {
    "Expand": ("float[2,4] x", "a = Expand(x, [2, 4]); y = Exp(a)", "Exp"),
    "ExpandBroadcast": ("float[1,4] x, float[3,4] z", "a = Expand(x, [3, 4]); y = Add(a, z)", "Add"),
    "ShapeBasedExpandBroadcast": ("float[B,1,4] x, float[1,S,4] z", f"{B} s = Shape<start=1, end=2>(z);"
                                  "t = Concat<axis=0>(b, s, [4]); u = Expand(x, t); v = Expand(z, t); y = Mul(u, v)",
                                  "Mul"),
    "ShapeBasedExpandBroadcastMatMul": (f"{X}, float[1,4,4] z", f"{B} t = Concat<axis=0>(b, [4, 4]);"
                                        "u = Expand(z, t); y = MatMul(x, u)", "MatMul"),
    "ExpandSwap": ("float[B,1] x", "a = Expand(x, [1, 4]); y = Exp(a)", "Exp Expand"),
    "ShapeBasedExpandSwap": ("float[B,1] x, float[B,1] z", "a = Expand(x, [1, 4]); b = Expand(z, [1, 4]);"
                             "y = Add(a, b)", "Add Expand"),
    "ShapeBasedExpandCastWhereSwap": ("float[B,1] mask", "a = Expand(mask, [1, 4]); b = Cast<to=9>(a);"
                                      "y = Where(b, -inf, a)", "Cast Where Expand"),
    "ShapeBasedStaticExpand": ("float[B,1] x", f"{B} t = Concat<axis=0>(b, [4]); y = Expand(x, t)", "Expand"),
    "ShapeBasedConcatExpand": ("float[B,1] x, float[S] z", f"{B} s = Shape(z); t = Concat<axis=0>(b, s);"
                               "y = Expand(x, t)", "Shape Concat Expand"),
    "SwapExpandReshape": ("float[1,4,1] x", "a = Expand(x, [3, 1, 1]); y = Reshape(a, [0, 1, -1])", "Reshape Expand"),
}  # fmt: skip

PIECES = {
    "ConcatEmpty": (f"{X}, float[B,0,4] z", "a = Concat<axis=1>(z, x); y = Exp(a)", "Exp"),
    "ConcatGather": ("int64[1] x, int64[1] z", "a = Concat<axis=0>(x, z); b = Gather(a, [1]); y = Neg(b)", "Neg"),
    "ConcatTwiceUnary": (X, "a = Concat<axis=2>(x, x); b = Sin(a); y = Mul(b, 2.0)", "Sin Mul Concat"),
    "SliceSlice": (X, "a = Slice(x, [1], [3], [2]); y = Slice(a, [0], [2], [1])", "Slice"),
    "SlicesSplit": (X, "y = Slice(x, [0], [1], [2]); y2 = Slice(x, [1], [4], [-1])", "Split"),
    "GathersSplit": ("float[B,2] x", "y = Gather<axis=1>(x, [0]); y2 = Gather<axis=1>(x, [1])", "Split"),
    "SplitConcat": (X, "a, b = Split<axis=2>(x, [1, 3]); c = Concat<axis=-1>(a, b); y = Exp(c)", "Exp"),
    "SwapRangeAddScalar": ("float[B] x", "a = Range(0, 4096, 1); y = Add(a, [3])", "Range"),
}  # fmt: skip

PRODUCTS = {
    "MatMulAdd": ("float[B,4] x", "a = MatMul(x, W4x3); y = Add(a, W3)", "Gemm"),
    # No simpler: ONNX Runtime packs a constant weight the same way from either layout.
    "GemmTranspose": ("float[B,4] x", "y = Gemm(x, W4x3, W3)", "Gemm"),
    "TransposeMatMul": ("float[4,B] x, float[S,4] z", "a = Transpose(x); b = Transpose(z); y = MatMul(a, b)", "Gemm"),
    "TransposeReshapeMatMul": ("float[2,3,5,4] x, float[6,7,4] z", "a = Transpose<perm=[0,2,1]>(z);"
                               "b = Reshape(a, [2, 3, 4, 7]); y = MatMul(x, b)", "Reshape Transpose MatMul"),
    "ReshapeMatMulReshape": ("float[B,2,3,4] x, float[B,2,4,5] z", "a = Reshape(x, [-1, 3, 4]);"
                             "b = Reshape(z, [-1, 4, 5]); c = MatMul(a, b); y = Reshape(c, [-1, 2, 3, 5])", "MatMul"),
    "MatMulReshape2Of3": ("float[3,2,3,4] x, float[6,4,5] z", "a = Reshape(x, [6, 3, 4]); c = MatMul(a, z);"
                          "y = Reshape(c, [3, 2, 3, 5])", "Reshape MatMul"),
    "MulMulMatMul": (f"{X}, float[B,4,S] z", "a = Mul(x, 0.3); b = Mul(0.7, z); y = MatMul(a, b)", "Mul MatMul"),
    "ShapeBasedMatMulToMul": ("float[B,4,1] x, float[B,1,3] z", "y = MatMul(x, z)", "Mul"),
    "SwitchReshapeActivation": ("float[B,4] x", "a = MatMul(x, W4x6); b = Reshape(a, [0, 2, 3]); c = Relu(b);"
                                "y = Reshape(c, [0, 3, 2])", "MatMul Relu Reshape"),
}  # fmt: skip

ARITHMETIC = {
    "MulMulMulScalar": (XZ, "a = Mul(x, 0.3); b = Div(z, 7.0); y = Mul(a, b)", "Mul Mul"),
    "SwitchOrderBinary": (X, "a = Add(x, W4); y = Add(a, W4)", "Add"),
    # No simpler: z - x * z is two nodes as well, and cancels where x is near 1.
    "Sub1Mul": (XZ, "a = Sub(1.0, x); y = Mul(a, z)", "Sub Mul"),
    "NotWhere": (f"{XZ}, bool[B,S,4] c", "a = Not(c); y = Where(a, x, z)", "Where"),
    "WhereAdd": ("float[B,4] x, bool[B,4] c", "a = Where(c, 0.0, -inf); y = Add(x, a)", "Where"),
    # Unsound here: the float32 sum is deliberate.
    "ReduceSumNormalize": ("float16[B,S,4] x", "a = Cast<to=1>(x); b = ReduceSum(a, [2]); c = Mul(b, 0.25);"
                           "d = Sub(a, c); y = Cast<to=10>(d)", "Cast ReduceSum Mul Sub Cast"),
    "ReduceArgTopK": ("float[B,4] x", "y = ReduceMax(x, [1]); y2 = ArgMax<axis=1>(x)", "TopK"),
}  # fmt: skip

CENTRED = "m = ReduceMean(x, [-1]); c = Sub(x, m); p = Pow(c, 2.0); v = ReduceMean(p, [-1]);"
CROSS_ENTROPY = """e = Equal(labels, 3); n = Not(e); w = Where(n, labels, 0); u = Unsqueeze(w, [1]);
    p = LogSoftmax<axis=1>(x); q = GatherElements<axis=1>(p, u); s = Squeeze(q, [1]); m = Neg(s);
    k = Where(n, m, 0.0h); c = Cast<to=1>(n); d = ReduceSum<keepdims=0>(c); count = Cast<to=10>(d);
    f = Cast<to=1>(k); h = ReduceSum<keepdims=0>(f); total = Cast<to=10>(h); y = Div(total, count)"""
NORMS = {
    "Gelu": (X, "a = Pow(x, 3.0); b = Mul(a, 0.044715); c = Add(x, b); d = Mul(c, 0.7978845608); e = Tanh(d);"
             "f = Add(e, 1.0); h = Mul(x, 0.5); y = Mul(h, f)", "Gelu"),
    "LeakyRelu": (X, "a = Greater(x, 0.0); b = Mul(x, 0.2); y = Where(a, x, b)", "LeakyRelu"),
    # The casts keep the sums in float32.
    "SoftmaxCrossEntropyLossCast": ("float16[N,10] x, int64[N] labels", CROSS_ENTROPY,
                                    "Cast SoftmaxCrossEntropyLoss Cast"),
    "LayerNormalization": (X, f"{CENTRED} e = Add(v, 1e-5); r = Sqrt(e); y = Div(c, r)", "LayerNormalization"),
    "LayerNormalizationScale": (X, "a = LayerNormalization(x, W4); b = Mul(a, W4); y = Add(b, W4)",
                                "LayerNormalization"),
    "RMSNormalization": ("float16[B,S,4] x", "a = Cast<to=1>(x); p = Pow(a, 2.0); v = ReduceMean(p, [-1]);"
                         "e = Add(v, 1e-5); r = Sqrt(e); i = Reciprocal(r); n = Mul(a, i); y = Cast<to=10>(n)",
                         "RMSNormalization"),
    "RMSNormalizationMul": (X, "a = RMSNormalization(x, W4); y = Mul(a, W4)", "RMSNormalization", 23),
    "BatchNormalization": ("float[B,2,S] x", "a = BatchNormalization<epsilon=0.0>(x, [1.0, 1.0], [0.0, 0.0],"
                           "[0.0, 0.0], [1.0, 1.0]); y = Exp(a)", "Exp"),
    # No simpler: one node would become nine.
    "BatchNormalizationTraining": ("float[4,2,3] x", "y, m, v = BatchNormalization<training_mode=1>(x, W2, W2, W2, P2)",
                                   "BatchNormalization"),
}  # fmt: skip

TABLES = "float[B,1,S,4] cos, float[B,1,S,4] sin"
DOUBLED = "c = Concat<axis=-1>(cos, cos); s = Concat<axis=-1>(sin, sin);"
ROTATE = "l, h = Split<axis=-1>({0}, [4, 4]); n = Neg(h); t = Concat<axis=-1>(n, l); u = Mul({0}, c); v = Mul(t, s);"
RANGES = """e = Shape<start=1>(x); end = Squeeze(e); f = Shape<end=1>(x); rows = Squeeze(f);
    i = Range(0, end, 1); j = Range(0, rows, 1); u = Unsqueeze(i, [0, 1, 2]);"""
QUERIES = "float[B,4,S,8] q, bool[B,1,S,S] mask"
ATTEND = """a = Mul(q, 0.6); b = Mul(k, 0.6); t = Transpose<perm=[0,1,3,2]>(b); d = MatMul(a, t);
    m = Where(mask, d, -inf); p = Softmax<axis=-1>(m); n = IsNaN(p); w = Where(n, 0.0, p);"""
REPEAT = "{0}u = Unsqueeze({1}, [2]); {0}e = Expand({0}u, [1, 1, 2, 1, 1]); {0} = Reshape({0}e, [0, 4, -1, 8]);"
SPLIT = "{0}s = Reshape({1}, [0, 0, -1, 8]); {0} = Transpose<perm=[0,2,1,3]>({0}s);"
ATTENTION = {
    "RotaryConcatPart": (HEADS, "l, h = Split<axis=-1>(x, [4, 4]); n = Neg(h); t = Shape(l); z = ConstantOfShape(t);"
                         "a = Concat<axis=-1>(n, z); b = Pad(l, [0, 0, 0, 4, 0, 0, 0, 0]); y = Add(a, b)",
                         "Split Neg Concat"),
    "FunctionHalfRotaryEmbedding": (f"{HEADS}, {TABLES}", f"{DOUBLED}{ROTATE.format('x')} y = Add(u, v)",
                                    "Squeeze Squeeze RotaryEmbedding"),
    "RotaryEmbedding": (f"float[B,2,S,12] x, {TABLES}", f"{DOUBLED} part, rest = Split<axis=-1>(x, [8, 4]);"
                        f"{ROTATE.format('part')} r = Add(u, v); y = Concat<axis=-1>(r, rest)",
                        "Squeeze Squeeze RotaryEmbedding"),
    # The next three only wrap their nodes in a local function there.
    "FunctionCosSinCache": ("int64[B,S] x", "a = Unsqueeze(x, [1]); b = Cast<to=1>(a); c = Reshape(b, [0, -1, 1]);"
                            "d = Mul(P1x1x4, c); y = Cos(d); y2 = Sin(d)", "Cast Unsqueeze Mul Cos Sin"),
    "FunctionCausalMask": ("float[B,S] x", f"{RANGES} k = Range(1, end, 2); v = Unsqueeze(k, [0, 1, 3]);"
                           "y = LessOrEqual(u, v)", "Shape Gather Range Range Unsqueeze LessOrEqual"),
    "FunctionCausalMaskMulAdd": ("float[B,S] x", f"{RANGES} v = Unsqueeze(j, [1, 2, 3]); m = Mul(v, e); y = Add(u, m)",
                                 "Shape Shape Gather Gather Range Range Unsqueeze Mul Add"),
    # The Where makes the additive mask, once for all layers.
    "FunctionAttention": (f"{QUERIES}, float[B,4,S,8] k, float[B,4,S,8] v", f"{ATTEND} y = MatMul(w, v)",
                          "Where Attention"),
    "FunctionAttentionGQA": (f"{QUERIES}, float[B,2,S,8] key, float[B,2,S,8] value",
                             f"{REPEAT.format('k', 'key')}{REPEAT.format('v', 'value')}{ATTEND} y = MatMul(w, v)",
                             "Where Attention"),
    "AttentionGQA": (
        "float[B,3,32] x, float[B,3,16] key, float[B,3,16] value, bool[B,1,3,8] mask,"
        "float[B,2,5,8] past_key, float[B,2,5,8] past_value",
        SPLIT.format("q", "x") + SPLIT.format("nk", "key") + SPLIT.format("nv", "value")
        + "y2 = Concat<axis=2>(past_key, nk); y3 = Concat<axis=2>(past_value, nv);"
        + REPEAT.format("k", "y2") + REPEAT.format("v", "y3") + ATTEND
        + "o = MatMul(w, v); r = Transpose<perm=[0,2,1,3]>(o); y = Reshape(r, [0, 0, 32])",
        "Where Attention"),
}  # fmt: skip

CATALOGUE = (
    DUPLICATES
    | CASTS
    | RESHAPES
    | UNIT_AXES
    | TRANSPOSES
    | EXPANDS
    | PIECES
    | PRODUCTS
    | ARITHMETIC
    | NORMS
    | ATTENTION
)
# Fused kernels, TopK and a selection in place of a sum differ from the long forms on NaN and infinite inputs.
FINITE_ONLY = {"WhereAdd", "ReduceArgTopK", *NORMS, *ATTENTION} - {"LeakyRelu"}
# The names in its `get_default_patterns`, at commit 4b3886c6.
PATTERNS = """
    AttentionGQA BatchNormalization BatchNormalizationTraining Cast CastCast CastCastBinary CastLayerNormalizationCast
    CastOpCast ClipClip ConcatEmpty ConcatGather ConcatReshape ConcatTwiceUnary ConstantToInitializer ConvBiasNull
    Dropout Expand ExpandBroadcast ExpandSwap FunctionAttention FunctionAttentionGQA FunctionCausalMask
    FunctionCausalMaskMulAdd FunctionCosSinCache FunctionHalfRotaryEmbedding GathersSplit Gelu GemmTranspose Identity
    LayerNormalization LayerNormalizationScale LeakyRelu MatMulAdd MatMulReshape2Of3 MulMulMatMul MulMulMulScalar
    NotNot NotWhere RMSNormalization RMSNormalizationMul ReduceArgTopK ReduceReshape ReduceSumNormalize Reshape
    Reshape2Of3 ReshapeMatMulReshape ReshapeReshape ReshapeReshapeBinary RotaryConcatPart RotaryEmbedding SameChildren
    SameChildrenFromInput SequenceConstructAt ShapeBasedConcatExpand ShapeBasedEditDistanceReshape
    ShapeBasedExpandBroadcast ShapeBasedExpandBroadcastMatMul ShapeBasedExpandCastWhereSwap ShapeBasedExpandSwap
    ShapeBasedIdentity ShapeBasedMatMulToMul ShapeBasedReshapeIsSqueeze ShapeBasedSameChildren ShapeBasedShapeShapeAdd
    ShapeBasedStaticExpand ShapedBasedReshape SliceSlice SlicesSplit SoftmaxCrossEntropyLossCast SplitConcat
    SqueezeAdd SqueezeBinaryUnsqueeze SqueezeUnsqueeze StaticConcatReshape Sub1Mul SwapExpandReshape
    SwapRangeAddScalar SwapUnary SwapUnsqueezeTranspose SwitchOrderBinary SwitchReshapeActivation
    TransposeEqualReshape TransposeGather TransposeMatMul TransposeReshapeMatMul TransposeReshapeTranspose
    TransposeTranspose UnsqueezeEqual UnsqueezeOrSqueezeReshape UnsqueezeReshape UnsqueezeUnsqueeze WhereAdd
"""
# The cases that keep their nodes, each for the reason in its comment.
KEPT = {"ShapeBasedShapeShapeAdd", "GemmTranspose", "Sub1Mul", "ReduceSumNormalize", "BatchNormalizationTraining"}


def test_every_pattern_has_a_case():
    assert sorted(CATALOGUE) == PATTERNS.split()


def outline(model):
    """The operators in order, and the shapes of the constants: what any rewrite changes, but for names."""
    constants = {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    return [(node.op_type, [constants.get(name) for name in node.input]) for node in model.graph.node]


@pytest.mark.parametrize("name", CATALOGUE)
def test_pattern(name):
    inputs, body, left, *opset = CATALOGUE[name]
    empty = "Attention" not in left  # attention takes at least one sequence, query and key
    result = simplified(
        inputs, body, *opset, target="onnx", disable=["shared-rows"], special=name not in FINITE_ONLY, empty=empty
    )
    assert result.ops == ops(left)
    assert (outline(result.model) == outline(graph(inputs, body, *opset))) == (name in KEPT)
