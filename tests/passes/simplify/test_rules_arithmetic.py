"""Rules for the operators that compute."""

import warnings

import pytest
import test_rules_movement
from harness import rewritten
from rule_cases import XZ, X, check, each_case, fires, misses
from small_graphs import graph

from optimize_model.passes.simplify import CANONICAL, FINAL

HALF = "float16[B,S,4] x, float16[B,S,4] z"
MATRIX = "float[B,4] x"
SIGNAL = "float[B,2,S] x"
PORTABLE = {"target": "onnx", "special": False}
NORM = "BatchNormalization({}, W3, W3, W3, P3)"
LOSS = """e = Equal(labels, 3); n = Not(e); w = Where(n, labels, 0); u = Unsqueeze(w, [1]);
    p = LogSoftmax<axis=1>(x); q = GatherElements<axis=1>(p, u); s = Squeeze(q, [1]); m = Neg(s);
    k = Where(n, m, 0.0); c = Cast<to=7>(n); d = ReduceSum<keepdims=0>(c); count = Cast<to=1>(d);
    total = ReduceSum<keepdims=0>(k); y = Div(total, count)"""
LABELLED = "float[N,10] x, int64[N] labels"

CASES = {
    "drop-dropout": [
        fires(X, "a = Dropout(x); y = Exp(a)", "Exp"),
        misses(X, "a = Dropout(x, 0.0, true); y = Exp(a)"),
        misses(f"{X}, bool training", "a = Dropout(x, 0.0, training); y = Exp(a)"),
        misses(X, "y, y2 = Dropout(x)"),
    ],
    "drop-neutral-operand": [
        fires("float[B,1] x", "y = Mul(x, [1.0, 1.0])", "Expand"),
        misses(X, "y = Sub(0.0, x)"),
        misses(X, "y = Div(1.0, x)"),
        misses(X, "y = Add(x, [0.0, 0.0, 0.0, 1.0])"),
    ],
    "fold-constants": [
        fires(X, "a = Transpose(W200x4); y = MatMul(x, a)", "MatMul"),
        fires("int64[2] x", "a = Div([-7, 7], [2, -2]); y = Add(x, a)", "Add"),  # towards zero
        misses(X, "w = Identity(W200x4); a = Transpose(w); b = MatMul(x, a); y = MatMul(b, w)"),  # a tied weight
        misses("float[1] x", "a = Mul(W64x1, W1x64); y = Concat<axis=0>(a, a)"),
        misses("float[1] x", "y = Range(0, 100000, 1)"),
        misses("float[1] x", "y = Cast<to=8>([1.5, 100.0])"),
    ],
    "shape-arithmetic": [
        fires(X, "a = Exp(x); s = Shape(a); w = Gather(s, 2); f = Cast<to=1>(w); y = Div(a, f)", "Exp Div"),
        fires(X, "a = Transpose(x); s = Shape(a); n = Gather(s, 1); m = Add(n, n); y = Sub(m, n)", "Shape Gather"),
        misses(X, "a = NonZero(x); y = Shape(a)"),
    ],
    "take-branch": [
        fires(X, "n = Shape<start=2>(x); c = Equal(n, [4]); y = If(c) <then_branch = t () => (float[B,S,4] a)"
              "{a = Exp(x)}, else_branch = e () => (float[B,S,4] b) {b = Sin(x)}>", "Exp"),
        misses(X, "n = Shape<end=1>(x); c = Equal(n, [1]); y = If(c) <then_branch = t () => (float[B,S,4] a)"
               "{a = Exp(x)}, else_branch = e () => (float[B,S,4] b) {b = Sin(x)}>"),
    ],
    "simplify-cast": [
        fires("int32[B] x", "a = Cast<to=7>(x); y = Cast<to=1>(a)", "Cast"),
        fires("int32[B] x, float[1] z", "y = CastLike(x, z)", "Cast"),
        misses(X, "a = Cast<to=10>(x); y = Cast<to=1>(a)"),
        misses(X, "a = Cast<to=7>(x); y = Cast<to=1>(a)", special=False),
        misses("int64[B] x", "a = Cast<to=9>(x); y = Cast<to=7>(a)"),
        misses("int32[B] x", "n = Neg(x); a = Cast<to=12>(n); y = Cast<to=7>(a)"),
    ],
    "compute-narrow": [
        fires(HALF, "a = Cast<to=1>(x); b = Mul(a, 0.5); y = Cast<to=10>(b)", "Mul"),
        misses(HALF, "a = Cast<to=1>(x); b = Mul(a, 0.1); y = Cast<to=10>(b)"),
        misses(HALF, "a = Cast<to=1>(x); b = Div(a, 131072.0); y = Cast<to=10>(b)"),
        misses(HALF, "a = Cast<to=1>(x); b = Exp(a); y = Cast<to=10>(b)"),
        misses(HALF, "a = Cast<to=1>(x); b = Mul(a, a); c = Sub(b, a); y = Cast<to=10>(c)"),
        misses(HALF, "a = Cast<to=1>(x); y2 = Mul(a, a); y = Cast<to=10>(y2)"),
    ],
    "cast-once": [
        fires(XZ, "a = Cast<to=10>(x); b = Cast<to=10>(z); y = Mul(a, b)", "Mul Cast"),
        misses(HALF, "a = Cast<to=1>(x); b = Cast<to=1>(z); y = Mul(a, b)"),
        misses(XZ, "y2 = Cast<to=10>(x); b = Cast<to=10>(z); y = Mul(y2, b)"),
        misses(XZ, "a = Cast<to=10>(x); b = Cast<to=10>(z); c = Mul(a, b); y = Floor(c)"),
        misses("float[B,1] x, float[1,4] z", "a = Cast<to=10>(x); b = Cast<to=10>(z); y = Mul(a, b)"),
        misses(XZ, "a = Cast<to=6>(x); b = Cast<to=6>(z); y = Add(a, b)", special=False),
        misses("float[B,4096] x", "w = Identity(W4096); a = Cast<to=10>(x); b = Cast<to=10>(w); y = Mul(a, b);"
               "y2 = Add(x, w)"),
    ],
    "cancel-negations": [
        fires(X, "a = Neg(x); b = Neg(a); y = Exp(b)", "Exp"),
        misses(X, "a = Abs(x); y = Neg(a)"),
    ],
    "swap-branches": [
        fires(f"{XZ}, bool[4] c", "a = Not(c); y = Where(a, x, z)", "Where"),
        misses("bool[B,4] x", "a = Not(x); b = Cast<to=1>(a); y = Where(x, b, 2.0)"),
    ],
    "settle-where": [
        fires(XZ, "a = Where([false, false, false, false], x, z); y = Exp(a)", "Exp"),
        fires("float[1] x, bool[4] c", "y = Where(c, x, x)", "Expand"),
        misses(XZ, "y = Where([false, true, false, false], x, z)"),
    ],
    "absorb-operand": [
        fires("int64[2] x, int64[2] z", "a = Mul(x, 0); y = Sub(a, z)", "Sub"),
        misses(X, "y = Mul(x, 0.0)"),  # NaN and infinity are not absorbed
    ],
    "negate-comparison": [
        fires("int64[B,S] x", "a = Less(x, 4); y = Not(a)", "GreaterOrEqual"),
        fires("int64[B,S] x", "a = GreaterOrEqual(x, 4); y = Not(a)", "Less"),
        fires("int64[B,S] x", "a = Greater(x, 4); y = Not(a)", "LessOrEqual"),
        misses(X, "a = Less(x, 0.0); y = Not(a)"),
        misses("int64[B,S] x", "y2 = Less(x, 4); y = Not(y2)"),
        misses("int64[B,S] x", "a = Less(x, 4); y = Not(a)", opset=11),
    ],
    "leaky-relu": [
        fires(X, "a = Less(x, 0.0); b = Div(x, 4.0); y = Where(a, b, x)", "LeakyRelu"),
        fires(X, "a = LessOrEqual(0.0, x); b = Mul(3.0, x); y = Where(a, x, b)", "LeakyRelu"),
        misses(X, "a = Less(x, 0.0); b = Mul(x, 0.2); y = Where(a, x, b)"),
        misses(X, "a = Greater(x, 0.5); b = Mul(x, 0.2); y = Where(a, x, b)"),
        misses(XZ, "a = Greater(z, 0.0); b = Mul(x, 0.2); y = Where(a, x, b)"),
        misses(XZ, "a = Greater(x, 0.0); b = Mul(z, 0.2); y = Where(a, x, b)"),
        misses(X, "a = Greater(x, 0.0); b = Mul(x, W4); y = Where(a, x, b)"),
        misses("double[B] x", "o = Cast<to=11>(0.0); s = Cast<to=11>(0.2); a = Greater(x, o); b = Mul(x, s);"
               "y = Where(a, x, b)"),
    ],
    "merge-clips": [
        fires(X, "a = Clip(x, -1.0, 0.5); y = Clip(a, -0.5, 1.0)", "Clip"),
        fires(X, 'a = Relu(x); y = Clip(a, "", 0.5)', "Clip"),
        fires(f"{X}, float low, float high", 'a = Clip(x, low); y = Clip(a, "", high)', "Clip"),
        misses(f"{X}, float low, float high", 'a = Clip(x, "", high); y = Clip(a, low)'),
        misses(X, "a = Clip(x, -1.0, -0.5); y = Clip(a, 0.5, 1.0)"),
        misses(X, "y2 = Clip(x, -1.0, 0.5); y = Clip(y2, -0.5, 1.0)"),
    ],
    "merge-factors": [
        fires(X, "a = Mul(3.0, x); y = Div(a, 7.0)", "Mul"),
        misses(X, "a = Div(3.0, x); y = Mul(a, 7.0)"),
        misses("int64[B] x", "a = Div(x, 2); y = Mul(a, 2)"),
        misses(X, "a = Mul(x, 3.0); b = Div(a, 7.0); y = Floor(b)"),
        misses(X, "y2 = Mul(x, 3.0); y = Div(y2, 7.0)"),
        misses(HALF, "a = Mul(x, 300.0h); y = Mul(a, 300.0h)"),
    ],
    "collect-factors": [
        fires(f"{X}, float[4] z", "a = Mul(x, 3.0); b = Mul(z, 7.0); y = Div(a, b)", "Mul Div"),
        misses(HALF, "a = Mul(x, 3.0h); b = Mul(z, 7.0h); y = Mul(a, b)"),
        misses(XZ, "y2 = Mul(x, 3.0); b = Mul(z, 7.0); y = Mul(y2, b)"),
        misses(XZ, "a = Mul(x, 3.0); b = Mul(z, 7.0); c = Mul(a, b); y = Round(c)"),
    ],
    "small-operands-first": [
        fires(f"{X}, float[S,1] z", "a = Mul(z, x); y = Mul(W4, a)", "Mul Mul"),
        misses(f"{X}, float[B,S,1] z", "a = Mul(z, x); y = Mul(W4, a)"),
        misses(X, "a = Add(x, 12582912.0); y = Add(a, -12582912.0)"),
        misses(HALF, "a = Add(x, H4); y = Add(a, H4)"),
        misses(X, "a = Add(x, W4); b = Add(a, W4); y = Floor(b)"),
        misses(X, "y2 = Add(x, W4); y = Add(y2, W4)"),
        misses("float[B,600] x", "w = Identity(W600); a = Add(x, w); y = Add(a, W600); y2 = Mul(x, w)"),
        misses(X, "a = Add(x, 3e38); y = Add(a, 3e38)"),
    ],
    "shift-range": [
        fires("float[B] x", "s = Shape(x); n = Squeeze(s); a = Range(0, n, 2); y = Add(a, s)",
              "Shape Gather Mul Squeeze Range"),
        misses("float[B] x", "s = Shape(x); n = Squeeze(s); a = Range(0, n, 1); y = Add(a, [[3]])"),
        misses("float[B] x", "s = Shape(x); n = Squeeze(s); y2 = Range(0, n, 1); y = Add(y2, 3)"),
        misses("float[1] x", "a = Range(0.0, 999.0, 0.1); y = Add(a, 0.3)"),
    ],
    "pool-is-mean": [
        fires("float[K,L,4] x", "y = GlobalAveragePool(x)", "ReduceMean"),
        misses("float[K,L,4,4] x", "y = GlobalAveragePool(x)"),
    ],
    "read-softmax": [
        fires(X, "e = Exp(x); s = ReduceSum(e, [1]); y = Div(e, s)", "Softmax", special=False),
        misses(X, "e = Exp(x); s = ReduceSum(e, [1, 2]); y = Div(e, s)"),
        misses("float[4,4] x", "e = Exp(x); s = ReduceSum<keepdims=0>(e, [1]); y = Div(e, s)"),
        misses(X, "e = Exp(x); s = ReduceSum<axes=[1]>(e); y = Div(e, s)", opset=12),
    ],
    "drop-softmax-shift": [
        fires(X, "m = ReduceMax(x, [2]); a = Sub(x, m); y = Softmax(a)", "Softmax", special=False),
        misses(X, "m = ReduceMax(x, [1]); a = Sub(x, m); y = Softmax(a)"),
        misses("float[4,4] x", "m = ReduceMax<keepdims=0>(x, [1]); a = Sub(x, m); y = Softmax(a)"),
    ],
    "reshape-by-keepdims": [
        fires(X, "a = ReduceSum<keepdims=0>(x, [1]); y = Unsqueeze(a, [1])", "ReduceSum"),
        misses(X, "a = ReduceSum<keepdims=0>(x, [1]); y = Unsqueeze(a, [0])"),
        misses(X, "y2 = ReduceSum<keepdims=0>(x, [1]); y = Unsqueeze(y2, [1])"),
    ],
    "drop-zero-bias": [
        fires(MATRIX, "y = Gemm(x, W4x2, [0.0, 0.0])", "Gemm"),
        misses(SIGNAL, "y = Conv(x, W2x2x1, [0.0, 1.0])"),
    ],
    "pad-in-conv": [
        fires(SIGNAL, "a = Pad(x, [0, 0, 2, 0, 0, 1]); y = Conv<pads=[1,0]>(a, W3x2x2)", "Conv", special=False),
        misses(SIGNAL, "a = Pad(x, [0, 0, 2, 0, 0, 1], 1.0); y = Conv(a, W3x2x2)"),
        misses(SIGNAL, 'a = Pad<mode="edge">(x, [0, 0, 2, 0, 0, 1]); y = Conv(a, W3x2x2)'),
        misses(SIGNAL, "a = Pad(x, [0, 1, 2, 0, 0, 1]); y = Conv(a, W3x3x2)"),
        misses(SIGNAL, "a = Pad(x, [0, 0, 2, 0, 0, -1]); y = Conv(a, W3x2x2)"),
        misses(SIGNAL, 'a = Pad(x, [0, 0, 2, 0, 0, 1]); y = Conv<auto_pad="SAME_UPPER">(a, W3x2x2)'),
    ],
    "fold-batch-norm": [
        fires(SIGNAL, f"a = Conv(x, W3x2x1); y = {NORM.format('a')}", "Conv", special=False),
        fires(SIGNAL, f"a = ConvTranspose(x, W2x3x2, W3); y = {NORM.format('a')}", "ConvTranspose", special=False),
        fires(MATRIX, f"a = Gemm<transB=1, alpha=2.0, beta=3.0>(x, W3x4, W3); y = {NORM.format('a')}", "Gemm"),
        misses(SIGNAL, f"y2 = Conv(x, W3x2x1); y = {NORM.format('y2')}"),
        misses("float[B,3,S] x", f"a = ConvTranspose<group=3>(x, W3x1x2); y = {NORM.format('a')}"),
        misses("float[B,3,4] x", f"a = MatMul(x, W4x3); y = {NORM.format('a')}"),
        misses(SIGNAL, f"w = Identity(W3x2x1); a = Conv(x, w); y = {NORM.format('a')}; e = Exp(x); y2 = Conv(e, w)"),
        misses("float[4,2,3] x", "a = Conv(x, W3x2x1);"
               "y, m, v = BatchNormalization<training_mode=1>(a, W3, W3, W3, P3)"),
        misses(f"{SIGNAL}, float[3] z", "a = Conv(x, W3x2x1); y = BatchNormalization(a, z, W3, W3, P3)"),
        misses(SIGNAL, "a = Conv(x, W2x2x1); y = BatchNormalization(a, W2, W2, W2, [1.0, -1.0])"),
    ],
    "fold-into-weights": [
        fires(SIGNAL, "a = Conv(x, W3x2x1); b = Div(a, P3x1); y = Sub(b, W1x3x1)", "Conv", special=False),
        fires(X, "a = MatMul(x, W4x3); b = Add(a, W3); y = Mul(W3, b)", "MatMul Add", special=False),
        fires("float[B,3,S] x", f"a = {NORM.format('x')}; b = Mul(a, W3x1); y = Add(b, W3x1)", "BatchNormalization"),
        misses("float[4,3,2] x", "a, m, v = BatchNormalization<training_mode=1>(x, W3, W3, W3, P3); y = Mul(a, W3x1)"),
        misses("float[B,2,3] x", "a = Conv(x, W3x2x1); y = Mul(a, W3)"),
        misses(SIGNAL, "a = Conv(x, W3x2x1); y = Sub(W3x1, a)"),
        misses(SIGNAL, "a = Conv(x, W1x2x1); y = Mul(a, W3x1)"),
        misses(X, "a = MatMul(x, W4x2); y = Div(a, [1.0, 0.0])"),
        misses(X, "a = MatMul(x, W4x2); y = Mul(a, -3e38)"),
        misses(X, "a = MatMul(x, W4x2); b = Mul(a, 3.0); y = Floor(b)"),
        misses(HALF, "a = MatMul(x, H4x3); y = Mul(a, 3.0h)"),
        misses(f"{X}, float[4,3] z", "a = MatMul(x, z); y = Mul(a, 3.0)"),
        misses(X, "a = MatMul(x, W4x2); y = Mul(a, 1e-30)"),
        misses("float[2,S,4] x", "a = MatMul(x, W2x4x4); y = Mul(a, W4)"),
        misses("float[3,4] x", "a = Gemm(x, W4x3, W3x1); y = Mul(a, W3)"),
    ],
    "add-in-gemm": [
        fires(f"{MATRIX}, float[B,3] z", "a = Gemm<beta=5.0>(x, W4x3); y = Add(z, a)", "Gemm"),
        misses(X, "a = MatMul(x, W4x3); y = Add(a, W3)"),
        misses("float[1,4] x", "a = MatMul(x, W4x3); y = Add(a, W2x3)"),
        misses(MATRIX, "y2 = MatMul(x, W4x3); y = Add(y2, W3)"),
        misses(f"{MATRIX}, float[B,3] z", "a = Gemm(x, W4x3, W3); y = Add(a, z)"),
        misses("int64[B,1] x", "a = MatMul(x, [[1, 2]]); y = Add(a, [3, 4])"),
        misses(f"{MATRIX}, int8[4,3] z", "w = DequantizeLinear(z, 0.1); a = MatMul(x, w); y = Add(a, W3)"),
    ],
    "transpose-in-gemm": [
        fires(f"{MATRIX}, float[4,S] z", "a = Transpose(z); y = Gemm<transB=1>(x, a)", "Gemm"),
        misses(XZ, "a = Transpose<perm=[0,2,1]>(z); y = MatMul(x, a)"),
    ],
    "transpose-next-to-product": [
        fires("float[6,5,4] x, float[2,3,7,4] z", "a = Transpose<perm=[0,1,3,2]>(z); b = Reshape(a, [6, 4, 7]);"
              "y = MatMul(x, b)", "Reshape Transpose MatMul"),
        misses("float[6,5,7] x, float[2,3,7,4] z", "a = Transpose<perm=[0,1,3,2]>(z); b = Reshape(a, [6, 7, 4]);"
               "y = MatMul(x, b)"),
        misses("float[6,5,4] x, float[2,3,7,4] z", "a = Transpose<perm=[1,0,3,2]>(z); b = Reshape(a, [6, 4, 7]);"
               "y = MatMul(x, b)"),
    ],
    "keep-batch-axes": [
        fires("float[2,3,5,4] x, float[2,3,4,7] z", "a = Reshape(x, [6, 5, 4]); b = Reshape(z, [6, 4, 7]);"
              "y = MatMul(a, b)", "MatMul Reshape"),
        misses("float[2,3,5,4] x, float[3,2,4,7] z", "a = Reshape(x, [6, 5, 4]); b = Reshape(z, [6, 4, 7]);"
               "y = MatMul(a, b)"),
        misses("float[6,5,4] x, float[6,4,7] z", "a = Reshape(x, [6, 1, 5, 4]); b = Reshape(z, [1, 6, 4, 7]);"
               "y = MatMul(a, b)"),
    ],
    "scale-product-once": [
        fires(f"{X}, float[B,4,S] z", "a = Div(x, 3.0); b = Mul(z, 7.0); y = MatMul(a, b)", "Mul MatMul"),
        misses("float16[B,4] x, float16[4,S] z", "a = Mul(x, 0.1h); b = Mul(z, 0.1h); y = MatMul(a, b)"),
        misses(f"{X}, float[B,4,S] z", "y2 = Div(x, 3.0); b = Mul(z, 7.0); y = MatMul(y2, b)"),
    ],
    "swap-outer-product": [
        fires("float[B,S] x", "a = Unsqueeze(x, [1]); b = MatMul(W1x4x1, a); y = Transpose<perm=[0,2,1]>(b)",
              "Unsqueeze MatMul"),
        misses("float[B,2,S] x", "b = MatMul(W1x4x2, x); y = Transpose<perm=[0,2,1]>(b)"),
        misses("float[B,1,S] x", "b = MatMul(W1x4x1, x); y = Transpose<perm=[2,1,0]>(b)"),
    ],
    "multiply-outer-product": [
        fires("float[B,S,1] x", "y = MatMul(x, W1x4)", "Mul", **PORTABLE),
        misses("float[B,S,1] x", "y = MatMul(x, W1x4)"),
        misses("float[B,S,1] x", "y = MatMul(x, W1)", **PORTABLE),
    ],
    "select-masked-scores": [
        fires(f"{MATRIX}, bool[B,4] c", "a = Where(c, -inf, 0.0); y = Add(a, x)", "Where", **PORTABLE),
        misses(f"{MATRIX}, bool[B,4] c", "a = Where(c, -inf, 0.0); y = Add(a, x)"),
        misses(f"{MATRIX}, bool[4] c", "a = Where(c, -inf, 0.0); y = Add(a, x)", **PORTABLE),
        misses(f"{MATRIX}, bool[B,4] c", "a = Where(c, -1e4, 0.0); y = Add(a, x)", **PORTABLE),
    ],
    "extreme-with-position": [
        fires(X, "y = ArgMin<axis=-1>(x); r = ReduceMin(x, [2]); y2 = Exp(r)", "TopK Exp", **PORTABLE),
        misses(X, "y = ArgMin<axis=2>(x); y2 = ReduceMin(x, [2])"),
        misses(X, "y = ArgMin<axis=2>(x); y2 = ReduceMax(x, [2])", **PORTABLE),
        misses(X, "y = ArgMin<axis=1>(x); y2 = ReduceMin(x, [2])", **PORTABLE),
        misses(X, "y = ArgMin<axis=2, select_last_index=1>(x); y2 = ReduceMin(x, [2])", **PORTABLE),
        misses(X, "y = ArgMin<axis=2, keepdims=0>(x); y2 = ReduceMin(x, [2])", **PORTABLE),
    ],
    "cross-entropy": [
        fires(LABELLED, LOSS, "SoftmaxCrossEntropyLoss", **PORTABLE),
        misses(LABELLED, LOSS),
        misses(LABELLED, LOSS.replace("LogSoftmax<axis=1>", "LogSoftmax<axis=0>"), **PORTABLE),
        misses(LABELLED, LOSS.replace("m, 0.0", "m, 1.0"), **PORTABLE),
        misses(LABELLED, LOSS.replace("Cast<to=7>(n)", "Cast<to=7>(e)"), **PORTABLE),
        misses(LABELLED, LOSS.replace("Neg(s)", "Abs(s)"), **PORTABLE),
        misses(f"{LABELLED}, int64[N] other", LOSS.replace("n, labels", "n, other"), **PORTABLE),
        misses("float[5,10] x, int64[4] labels", LOSS, **PORTABLE),
    ],
}  # fmt: skip


@each_case(CASES)
def test_rule(rule, case):
    check(rule, case)


@pytest.mark.parametrize("rule", [rule for rule in (*CANONICAL, *FINAL) if not rule.required], ids=lambda r: r.name)
def test_every_rule_has_a_reason_a_case_and_a_near_miss(rule):
    assert rule.reason.endswith(".")
    cases = (CASES | test_rules_movement.CASES)[rule.name]
    assert {case.left is None for case in cases} == {True, False}


@pytest.mark.parametrize(("dtype", "left"), [("float", {"Gemm"}), ("int32", {"MatMul", "Add"})])
def test_cuda_has_no_integer_gemm(dtype, left):
    model = graph(f"{dtype}[B,4] x, {dtype}[4,3] w, {dtype}[3] b", "a = MatMul(x, w); y = Add(a, b)")
    assert set(rewritten(model, "cuda").ops) == left


@pytest.mark.parametrize(("limit", "fused"), [(12, True), (11, False)])
def test_cross_entropy_respects_the_opset_limit(limit, fused):
    body = LOSS.replace("Unsqueeze(w, [1])", "Unsqueeze<axes=[1]>(w)").replace(
        "Squeeze(q, [1])", "Squeeze<axes=[1]>(q)"
    )
    result = rewritten(graph(LABELLED, body, 11), "onnx", opset=limit)
    assert ("SoftmaxCrossEntropyLoss" in result.ops, result.model.opset_import[0].version) == (fused, limit)


def test_a_division_by_zero_prints_no_warning():
    with warnings.catch_warnings(action="error"):
        assert "Div" in rewritten(graph(X, "a = MatMul(x, W4x2); y = Div(a, [1.0, 0.0])")).ops
