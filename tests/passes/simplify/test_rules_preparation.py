"""The rules that prepare products, lookups and packed projections for the readers."""

from rule_cases import X, check, each_case, fires, misses

SIZE = "z = Shape(x); batch = Gather(z, 0); length = Gather(z, 1); b = Range(0, batch, 1); j = Range(0, length, 1);"
GRID = (
    SIZE + "dims = Slice(z, [0], [2]); column = Unsqueeze(b, [1]); bs = Expand(column, dims); js = Expand(j, dims);"
    "b3 = Unsqueeze(bs, [2]); j3 = Unsqueeze(js, [2]); at = Concat<axis=2>({});"
)
# Never empty, since the runtime crashes on some empty gathers and scatters.
FILLED, SQUARE = "float[K,L,4] x", "float[K,K,4] x, float[K,K,4] u"
PAIRS = "at = Reshape({}, [-1, 2]); y = GatherND(x, at)"
FLAT = "f = Reshape(x, [-1, 4]); z = Shape<end=2>(x); back = Concat<axis=0>(z, [6]);"
PACKED = "m = MatMul(x, W4x12); p = Add(m, W12); h = Reshape(p, [0, 0, 2, 6]);"
PIECES = (
    "a = Slice(h, [0], [{}], [3]); b = Slice(h, [3], [6], [3]); y0 = Reshape(a, [0, 0, -1]); y1 = Reshape(b, [0, 0, 6])"
)

CASES = {
    "gather-is-slice": [
        fires(FILLED, GRID.format("b3, j3") + "g = GatherND(x, at); y = Relu(g)", "Relu"),
        fires(SQUARE, GRID.format("j3, b3") + "y = GatherND(x, at)", "Transpose"),
        fires(FILLED, SIZE + "g = Gather<axis=1>(x, j); y = Relu(g)", "Relu"),
        misses(SQUARE, GRID.format("j3, j3") + "y = GatherND(x, at)"),
        misses(FILLED, SIZE + "back = Sub(j, 1); y = Gather<axis=1>(x, back)"),
        misses(FILLED, SIZE + "half = Div(j, 2); y = Gather<axis=1>(x, half)"),
        misses(FILLED, SIZE + "last = Sub(length, 1); back = Sub(last, j); y = Gather<axis=1>(x, back)"),
    ],
    "scatter-replaces-all": [
        fires(SQUARE, GRID.format("b3, j3") + "s = ScatterND(x, at, u); y = Relu(s)", "Relu"),
        misses(SQUARE, GRID.format("j3, b3") + "y = ScatterND(x, at, u)"),
        misses(SQUARE, GRID.format("b3, j3") + 'y = ScatterND<reduction="add">(x, at, u)'),
    ],
    "fold-non-zero": [
        fires("float[2,B] x", "n = NonZero([0, 1]); y = Gather(x, n)", "Gather"),
        misses(X, "y = NonZero(x)"),
    ],
    "gather-is-reshape": [
        fires("float[2,2,K] x", PAIRS.format([0, 0, 0, 1, 1, 0, 1, 1]), "Reshape"),
        misses("float[2,2,K] x", PAIRS.format([0, 0, 1, 0, 0, 1, 1, 1])),
        misses("float[2,2,K] x", PAIRS.format([0, 0, 0, 1, 1, 0])),
    ],
    "einsum-is-matmul": [
        fires(X, 'y = Einsum<equation="bsd,de->bse">(x, W4x6)', "MatMul"),
        fires(X, 'y = Einsum<equation="ed,...d->...e">(W6x4, x)', "MatMul"),
        fires(FILLED, 'y = Einsum<equation="bsd,btd->bst">(x, x)', "Transpose MatMul"),
        misses(FILLED, 'y = Einsum<equation="bsd,de->be">(x, W4x6)'),
        misses(FILLED, 'y = Einsum<equation="bsd,dd->bs">(x, W4x4)'),
        misses(FILLED, 'y = Einsum<equation="bsd,d->bsd">(x, W4)'),
        misses(FILLED, 'y = Einsum<equation="bsd,de,ef->bsf">(x, W4x6, W6x2)'),
        misses(FILLED, 'y = Einsum<equation="bsd,de->bse">(x, W1x6)'),
    ],
    "expand-fused-matmul": [
        fires(FILLED, "y = ms.FusedMatMul<transB=1, alpha=0.5>(x, x)", "Mul Transpose MatMul"),
        fires(FILLED, "y = ms.FusedMatMul<transA=1>(x, x)", "Transpose MatMul"),
        fires(FILLED, "y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)", "Transpose Transpose MatMul"),
        misses(FILLED, "y = ms.FusedMatMul<transB=1>(x, W4)"),
    ],
    "sum-is-add": [fires(X, "y = Sum(x, W4)", "Add"), misses(X, "y = Sum(x, W4, x)")],
    "arrange-rows-late": [
        fires(X, FLAT + "g = Gemm<transB=1>(f, W6x4, W6); r = Relu(g); y = Reshape(r, back)", "MatMul Add Relu"),
        fires(X, "t = Transpose<perm=[1,0,2]>(x); m = MatMul(t, W4x6); y = Transpose<perm=[1,0,2]>(m)", "MatMul"),
        fires(X, FLAT + "g = Gemm<beta=0.0>(f, W4x6); y = Reshape(g, back)", "MatMul"),
        misses(X, FLAT + "g = Gemm<beta=2.0>(f, W4x6, W6); y = Reshape(g, back)"),
        misses(X, FLAT + "g = Gemm<alpha=2.0>(f, W4x6, W6); y = Reshape(g, back)"),
        misses(X, FLAT + "y = Gemm<transA=1>(f, f)"),
        misses(X + ", float[4] v", FLAT + "y = Softmax<axis=0>(f)"),
        misses("float[2,3,4] x, float[B] unused", "f = Reshape(x, [6, 4]); y = LayerNormalization<axis=0>(f, W6x4)"),
        misses("float[2,3,4] x, float[B] unused", "f = Reshape(x, [6, 4]); y = Add(f, W6x1)"),
        misses(X, "f = Reshape(x, [-1, 2]); y = MatMul(f, W2x6)"),
    ],
    "bias-is-vector": [
        fires(X, FLAT + "m = MatMul(f, W4x6); a = Add(m, W1x6); y = Reshape(a, back)", "MatMul Add"),
        misses(X, "y = Add(x, W1x1x1x4)"),
        fires(X, FLAT + "g = Gemm(f, W4x6, W1x6); y = Reshape(g, back)", "MatMul Add"),
        misses("float[B,3,4] x", "y = Add(x, W3x4)"),
    ],
    "add-bias-before-reshape": [
        fires(X, "m = MatMul(x, W4x6); h = Reshape(m, [0, 0, 2, 3]); y = Add(h, W2x3)", "MatMul Add Reshape"),
        misses(X, "m = MatMul(x, W4x6); h = Reshape(m, [0, 0, 2, 3]); y = Add(h, W3)"),
    ],
    "pack-projections": [
        fires(X, PACKED + PIECES.format(3), "MatMul Add Split"),
        misses(X, PACKED + PIECES.format(4)),
        misses(X, PACKED + PIECES.format(2)),
        misses(X, PACKED + PIECES.format(3) + "; y2 = Relu(p)"),
        misses(X, PACKED + "y0 = Slice(h, [0], [1], [1]); y1 = Slice(h, [1], [99], [1])"),
    ],
}


@each_case(CASES)
def test_rule(rule, case):
    check(rule, case)
