"""Rules for the operators that only move data."""

import pytest
from harness import model_of, rewritten
from rule_cases import END, XZ, X, check, each_case, fires, misses
from small_graphs import simplified

COLUMN = "float[B,1] x"
SWAP = "Transpose<perm=[1,0,2]>"
ROLL, BACK = "Transpose<perm=[2,0,1]>", "Transpose<perm=[1,2,0]>"
TURN = "Transpose<perm=[2,1,0]>"
HEADS = "Transpose<perm=[0,2,1,3]>"
ROTARY = f"""a = {HEADS}(x); b = Reshape(a, [0, 0, 16]); r = RotaryEmbedding<num_heads=2>(b, cos, sin);
    c = Reshape(r, [0, 0, 2, 8]); y = {HEADS}(c)"""
ANGLES = "float[B,2,S,8] x, float[B,S,4] cos, float[B,S,4] sin"
BOX = """t = Shape(x); zeros = ConstantOfShape(t); n = Gather(t, 0); all = Range(0, n, 1);
    r = Slice(all, [-2], [99999999999]); rows = Unsqueeze(r, [1, 2]); m = Shape(r); g = Concat<axis=0>(m, [2, 1]);
    i = Expand(rows, g); j = Expand([[[1], [2]]], g); at = Concat<axis=2>(i, j); u = Concat<axis=0>(m, [2]);
    fill = Expand(5.0, u); y = ScatterND(zeros, at, fill)"""
HALVES = "a = Slice(x, [0], [2], [2]); b = Slice(x, [2], [4], [2]);"
PADDED = "a = Pad(x, [0, 0, 0, 0, 0, 4]);"

CASES = {
    "drop-identity": [
        fires(X, "a = Identity(x); y = Exp(a)", "Exp"),
        misses(X, "y = Identity(x)"),  # an output needs a name of its own
    ],
    "drop-single-operand": [
        fires(X, "a = Concat<axis=0>(x); b = Sum(a); c = Split<num_outputs=1>(b); y = Exp(c)", "Exp"),
        misses(XZ, "y = Max(x, z)"),
        misses(X, "y, y2 = Split<axis=2, num_outputs=2>(x)"),
    ],
    "drop-same-shape": [
        fires(X, "a = Tile(x, [1, 1, 1]); b = Slice(a, [0], [9], [2]); y = Exp(b)", "Exp"),
        fires(X, "a = Slice(x, [0, 0], [1000000000, 1000000000]); y = Exp(a)", "Exp"),
        misses(X, f"y = Slice(x, [-1], [-{END}], [1], [-1])"),
        misses(X, "y = Slice(x, [0], [6], [1])"),  # all of a short input only
    ],
    "drop-whole-axes": [
        fires(X, f"y = Slice(x, [0, 1], [{END}, {END}], [0, 2], [1, 2])", "Slice"),
        misses(X, f"y = Slice(x, [-1, 1], [-{END}, {END}], [1, 2], [-1, 2])"),
        misses(X, f"y = Slice(x, [0, 1], [6, {END}], [1, 2], [1, 2])"),
    ],
    "drop-empty-padding": [
        fires(X, "a = Pad(x, [0, 0, 0, 0, 0, 0]); y = Exp(a)", "Exp"),
        misses(X, "y = Pad(x, [0, 0, 1, 0, 0, -1])"),
    ],
    "compose-layout": [
        fires(X, f"a = {SWAP}(x); b = {SWAP}(a); y = Exp(b)", "Exp"),
        fires(X, "a = Reshape(x, [0, 0, 2, 2]); b = Transpose<perm=[0,2,1,3]>(a); y = Transpose<perm=[0,1,3,2]>(b)",
              "Reshape Transpose"),
        misses("float[B,2,3] x", "a = Transpose<perm=[0,2,1]>(x); b = Reshape(a, [0, 2, 3]);"
               "y = Transpose<perm=[0,2,1]>(b)"),  # the Reshape cuts through an axis
        misses(X, f"y2 = {SWAP}(x); y = Reshape(y2, [0, 0, 2, 2])"),
    ],
    "spell-reshape": [
        fires(X, "s = Shape<end=2>(x); t = Concat<axis=0>(s, [2, 2]); y = Reshape(x, t)", "Reshape"),
        # With a constant target, -1 would be ambiguous for an empty batch.
        misses(X, "b = Shape<end=1>(x); s = Shape<start=1, end=2>(x); n = Mul(s, [2]); t = Concat<axis=0>(b, n, [2]);"
              "y = Reshape<allowzero=1>(x, t)"),
        misses(X, "y = Flatten<axis=2>(x)"),
    ],
    "layout-late": [
        fires(XZ, f"a = {TURN}(x); b = {TURN}(z); y = Sub(a, b)", "Sub Transpose"),
        fires("float[B] x", "a = Unsqueeze(x, [1]); y = Mul(a, [[2.0]])", "Mul Unsqueeze"),
        misses("float[3,3,3] x, float[3,3,3] z", f"a = {SWAP}(x); b = Transpose(z); y = Sub(a, b)"),
        misses("float[2,6] x, float[3,4] z", "a = Reshape(x, [12]); b = Reshape(z, [12]); y = Sub(a, b)"),
        misses(X, f"a = {SWAP}(x); y = Add(a, W4)"),
        misses(X, f"y2 = {SWAP}(x); y = Exp(y2)"),
        misses(X, f"a = {SWAP}(x); y = Cast<to=11>(a)"),
        misses(X, f"a = {SWAP}(x); y = Add(a, [[[[2.0]]]])"),
        misses(X, f"a = {SWAP}(x); y = Softmax<axis=0>(a)"),
        misses(X, "a = Transpose<perm=[0,2,1]>(x); y = PRelu(a, W4x1)"),
    ],
    "layout-early": [
        fires(X, f"a = Exp(x); y = {SWAP}(a); y2 = {SWAP}(x)", "Transpose Exp"),
        fires("float[B,4] x, float[B,2,2] z", "a = Reshape(x, [0, 2, 2]); b = Sub(z, a); y = Reshape(b, [0, 4])",
              "Reshape Sub"),
        misses("float[B,4] x, float[B,1,2] z", "a = Reshape(x, [0, 2, 2]); b = Sub(z, a); y = Reshape(b, [0, 4])"),
        misses(X, f"y3 = Exp(x); y = {SWAP}(y3); y2 = {SWAP}(x)"),
        misses(X, "a = Exp(x); y = Flatten<axis=2>(a); y2 = Flatten<axis=2>(x)"),
        misses(XZ, "a = Add(x, z); y = Unsqueeze(a, [0]); y2 = Unsqueeze(x, [0])"),
    ],
    "cancel-transposes": [
        fires(XZ, f"a = {TURN}(x); b = {TURN}(z); c = Add(a, W4x1x1); d = Mul(c, b); y = {TURN}(d)", "Add Mul"),
        fires("float[B,S,2,4] x", f"a = {HEADS}(x); b = LayerNormalization(a, W4); y = {HEADS}(b)",
              "LayerNormalization"),
        misses("float[B,4,4] x", "a = Transpose<perm=[0,2,1]>(x); b = LayerNormalization(a, W4);"
               "y = Transpose<perm=[0,2,1]>(b)"),
        misses(f"{X}, float[S,B,4] z", f"a = {SWAP}(x); b = Add(a, z); y = {SWAP}(b)"),
        misses(X, f"a = {SWAP}(x); y2 = Add(a, W4); y = {SWAP}(y2)"),
        fires(XZ, f"a = {ROLL}(x); b = {ROLL}(z); c = Concat<axis=-1>(a, b); y = {BACK}(c)", "Concat"),
        fires("float[2,S,4] x", f"a = {BACK}(x); c = Concat<axis=0>(a, W1x4x2); y = {ROLL}(c)", "Concat"),
        fires("float[2,5,4] x", f"a = {SWAP}(x); c = Concat<axis=1>(a, W5x1x4); y = {SWAP}(c)", "Concat"),
        misses(XZ, f"a = {ROLL}(x); b = {ROLL}(z); c = Concat<axis=-1>(a, b); y = {ROLL}(c)"),
        misses(XZ, f"a = {ROLL}(x); b = {ROLL}(z); y1 = Concat<axis=-1>(a, b); y = {BACK}(y1)"),
        misses(X + ", float[2,B,S] z", f"a = {ROLL}(x); c = Concat<axis=0>(a, z); y = {BACK}(c)"),
    ],
    "split-before-transpose": [
        fires(X, f"a = {ROLL}(x); y1, b = Split<axis=0>(a, [2, 2]); y = {BACK}(b)", "Split Transpose"),
        fires(X, f"a = {ROLL}(x); y1, b = Split<axis=-3, num_outputs=2>(a); y = {BACK}(b)", "Split Transpose"),
        misses(X, f"a = {ROLL}(x); y1, b = Split<axis=0>(a, [1, 3]); y = {ROLL}(b)"),
        misses(X, f"y2 = {ROLL}(x); y1, b = Split<axis=0>(y2, [1, 3]); y = {BACK}(b)"),
    ],
    "gather-before-transpose": [
        fires(X, "a = Transpose(x); y = Gather(a, -1)", "Gather Transpose"),
        misses(X, "y2 = Transpose(x); y = Gather(y2, 1)"),
        misses(X, "a = Transpose<perm=[2,0,1]>(x); y = Gather(a, [1, 0])"),
    ],
    "expand-late": [
        fires(X, "s = Shape(x); a = ConstantOfShape<value=float[1] {2.0}>(s); y = Mul(x, a)", "Mul"),
        fires(COLUMN, "a = Expand(x, [1, 4]); b = Exp(a); y = Add(a, b)", "Exp Add Expand"),
        misses(COLUMN, "y2 = Expand(x, [1, 4]); y = Exp(y2)"),
        misses(COLUMN, "a = Expand(x, [1, 4]); y = Exp(a); y2 = Sin(a)"),
    ],
    "spell-expand": [
        fires(COLUMN, "a = Expand(x, [1, 4]); y = Expand(a, [2, 1, 1])", "Expand"),
        misses(COLUMN, "y = Expand(x, [1, 4])"),
    ],
    "broadcast-in-matmul": [
        fires("float[1,3,4] x, float[1,4,2] z", "a = Expand(x, [5, 1, 1]); y = MatMul(a, z)", "MatMul Expand"),
        misses("float[B,3,1] x, float[B,4,2] z", "a = Expand(x, [1, 1, 4]); y = MatMul(a, z)"),
        misses("float[1,3,4] x, float[1,4,2] z", "y2 = Expand(x, [5, 1, 1]); y = MatMul(y2, z)"),
    ],
    "arrange-before-expand": [
        fires(COLUMN, "a = Expand(x, [1, 4]); y = Transpose(a)", "Reshape Expand"),
        misses("float[3,1] x", "a = Expand(x, [1, 4]); y = Reshape(a, [12])"),
        misses(COLUMN, "y2 = Expand(x, [1, 4]); y = Transpose(y2)"),
    ],
    "look-up-once": [
        fires("float[2,3,4] x, int64[3] z", "a = Expand(z, [2, 1]); b = Gather(W10x4, a); y = Add(x, b)", "Gather Add"),
        misses("int64[3] z", "a = Expand(z, [2, 1]); y = Gather(W10x4, a)"),
        misses("float[4] x, int64[3] z", "a = Expand(z, [2, 1]); b = Gather(W10x4, a); y = Add(x, b)"),
        misses("float[4,2,3] x, int64[3] z", "a = Expand(z, [2, 1]); b = Gather<axis=1>(W4x10, a); y = Add(x, b)"),
        misses(f"{X}, int64[S] z", "s = Shape<end=2>(x); a = Expand(z, s); b = Gather(W10x4, a); y = Add(x, b)"),
    ],
    "drop-leading-axes": [
        fires(f"{X}, float[S,4] z", "a = Unsqueeze(z, [0]); y = Sub(a, x)", "Sub"),
        misses(f"{X}, float[B,4] z", "a = Unsqueeze(z, [1]); y = Sub(a, x)"),
        misses("float[S,4] x, float[S,4] z", "a = Unsqueeze(z, [0]); y = Sub(a, x)"),
    ],
    "rotate-heads-first": [
        fires(ANGLES, ROTARY, "RotaryEmbedding", opset=23, target="onnx", special=False),
        misses(ANGLES, ROTARY.replace("2, 8]", "4, 4]"), opset=23, target="onnx", special=False),
        misses(ANGLES.replace("S,4", "S,8"), ROTARY.replace("heads=2", "heads=1"), opset=23, target="onnx",
               special=False),
    ],
    "fill-box": [
        fires("float[S,4] x", BOX, "Shape Shape Gather Range Unsqueeze Sub Max GreaterOrEqual And Where"),
        # The same indices serve the first and the last axis.
        fires("float[1,S,1] x", "t = Shape(x); zeros = ConstantOfShape(t); n = Gather(t, 1); r = Range(1, n, 1);"
              "i = Unsqueeze(r, [0, 2, 3]); g = Shape(i); o = Expand(0, g); at = Concat<axis=3>(o, i, o);"
              "u = Shape<end=3>(i); fill = Expand(5.0, u); y = ScatterND(zeros, at, fill)",
              "Shape Gather Range Unsqueeze Shape Sub Max Add GreaterOrEqual Less And Where Unsqueeze"),
        misses("float[S,4] x", BOX.replace("ND(zeros", "ND(x")),
        misses("float[S,4] x", BOX.replace("ND(", 'ND<reduction="add">(')),
        misses("float[S,4] x", BOX.replace("5.0", "[5.0, 6.0]")),
        misses("float[S,4] x", BOX.replace("[1], [2]", "[1], [3]")),
        misses("float[S,4] x", BOX.replace("[1], [2]", "[-1], [0]")),
    ],
    "drop-overwritten-scatter": [
        fires("float[4] x", "a = ScatterND(x, [[1], [3]], W2); y = ScatterND(a, [[1], [3]], W2)", "ScatterND"),
        misses("float[4] x", "a = ScatterND(x, [[1], [3]], W2); y = ScatterND(a, [[1], [2]], W2)"),
        misses("float[4] x", 'a = ScatterND(x, [[1], [3]], W2); y = ScatterND<reduction="add">(a, [[1], [3]], W2)'),
    ],
    "gather-only-position": [
        fires(COLUMN, "y = Gather<axis=1>(x, -1)", "Squeeze"),
        misses(COLUMN, "y = Gather<axis=0>(x, 0)"),
        misses(COLUMN, "y = Gather<axis=1>(x, [0, 0])"),
        misses("float[B] x", "s = Shape(x); y = Gather(s, 0)"),
    ],
    "tile-is-expand": [
        fires(COLUMN, "y = Tile(x, [1, 3])", "Expand"),
        misses(COLUMN, "y = Tile(x, [2, 3])"),
    ],
    "duplicate-late": [
        fires(X, "a = Concat<axis=1>(x, x); y = Mul(a, W4)", "Mul Concat"),
        misses(X, "a = Concat<axis=2>(x, x); y = Mul(a, W8)"),
        misses(XZ, "a = Concat<axis=2>(x, z); y = Exp(a)"),
    ],
    "drop-empty-operands": [
        fires(f"{XZ}, float[B,S,0] e", "y = Concat<axis=-1>(x, e, z)", "Concat"),
        misses(f"{X}, float[B,P,4] z", "y = Concat<axis=1>(z, x)"),
        misses("float[B,0] x", "y = Concat<axis=1>(x, x)"),
    ],
    "merge-concats": [
        fires(XZ, "a = Concat<axis=2>(x, z); y = Concat<axis=-1>(z, a)", "Concat"),
        misses(XZ, "a = Concat<axis=1>(x, z); b = Concat<axis=1>(z, x); y = Concat<axis=2>(a, b)"),
        misses(XZ, "y2 = Concat<axis=2>(x, z); y = Concat<axis=2>(z, y2)"),
    ],
    "join-padded": [
        fires(XZ, f'{PADDED} b = Pad(z, [4, 0], "", [-1]); y = Add(b, a)', "Concat"),
        misses(XZ, f"{PADDED} b = Pad(z, [0, 0, 3, 0, 0, 1]); y = Add(a, b)"),
        misses(XZ, f"{PADDED} b = Pad(z, [0, 0, 4, 0, 0, 0], 1.0); y = Add(a, b)"),
        misses(XZ, f'{PADDED} b = Pad<mode="edge">(z, [0, 0, 4, 0, 0, 0]); y = Add(a, b)'),
        misses(f"{X}, float[B,S,5] z", f"{PADDED} b = Pad(z, [0, 0, 3, 0, 0, 0]); y = Add(a, b)"),
        misses(f"{X}, float[B,1,4] z", f"{PADDED} b = Pad(z, [0, 0, 4, 0, 0, 0]); y = Add(a, b)"),
        misses("float[2] x", "a = Pad(x, [0, 2]); b = Concat<axis=0>([0.0, 1.0], x); y = Add(a, b)"),
    ],
    "select-from-concat": [
        fires(XZ, "a = Concat<axis=2>(x, z); b, c = Split<axis=2>(a, [4, 4]); y = Sub(c, b)", "Sub"),
        fires(XZ, f"a = Concat<axis=1>(x, z); s = Shape<start=1, end=2>(x); b = Slice(a, s, [{END}], [1]); y = Exp(b)",
              "Exp"),
        misses(XZ, "a = Concat<axis=2>(x, z); y = Slice(a, [2], [6], [2])"),
        misses(XZ, "a = Concat<axis=2>(x, z); y = Slice(a, [0], [8], [2], [2])"),
        misses("float[2,2] x, float[2,2] z", "a = Concat<axis=0>(x, z); y = Slice(a, [0], [1], [1])"),
    ],
    "rejoin-pieces": [
        fires(X, f"{HALVES} c = Concat<axis=2>(a, b); y = Exp(c)", "Exp"),
        misses(X, f"{HALVES} y = Concat<axis=2>(b, a)"),
        misses(X, f"{HALVES} y = Concat<axis=1>(a, b)"),
        misses(XZ, "a = Slice(x, [0], [2], [2]); b = Slice(z, [2], [4], [2]); y = Concat<axis=2>(a, b)"),
        misses(X, "a = Slice(x, [0], [2], [2]); b = Slice(x, [2], [3], [2]); y = Concat<axis=2>(a, b)"),
    ],
    "merge-slices": [
        fires(X, "a = Slice(x, [1], [4], [2]); y = Slice(a, [-2], [-1], [-1])", "Slice"),
        fires(X, f"a = Slice(x, [-1], [-{END}], [1], [-1]); y = Slice(a, [0], [4], [2], [2])", "Slice"),
        misses(X, "a = Slice(x, [0], [4], [2], [2]); y = Slice(a, [1], [2], [2])"),
        misses(X, "a = Slice(x, [1], [-1], [1]); y = Slice(a, [1], [3], [1])"),
        misses(X, "y2 = Slice(x, [1], [4], [2]); y = Slice(y2, [0], [2], [1])"),
    ],
    "split-once": [
        fires(X, f"b = Slice(x, [2], [{END}], [2]); e = Exp(b); a = Slice(x, [0], [2], [2]); y = Mul(a, e)",
              "Split Exp Mul"),
        fires("float[B,2,4] x", "a = Gather<axis=1>(x, 0); y = Reshape(a, [0, 2, 2]); b = Gather<axis=1>(x, -1);"
              "y2 = Reshape(b, [0, 4, 1])", "Split Reshape Reshape"),
        misses(X, "y = Slice(x, [0], [2], [2]); y2 = Slice(x, [1], [4], [2])"),
        misses(X, "y = Slice(x, [0], [2], [2]); y2 = Slice(x, [2], [3], [2])"),
        misses("float[4,4] x", "y = Slice(x, [0], [2], [0]); y2 = Slice(x, [2], [4], [1])"),
        misses(X, f"y = Slice(x, [0], [2], [1]); y2 = Slice(x, [2], [{END}], [1])"),
        misses("float[B,2] x", "y = Gather<axis=1>(x, 0); y2 = Gather<axis=1>(x, 1)"),
    ],
    "bypass-sequence": [
        fires(X, "q = SplitToSequence<axis=2>(x, 3); y = SequenceAt(q, -1); y2 = SequenceLength(q)", "Split Identity"),
        fires(XZ, "e = SequenceEmpty(); p = SequenceInsert(e, x); q = SequenceInsert(p, z, 0);"
              "y = ConcatFromSequence<axis=-1, new_axis=1>(q)", "Unsqueeze Unsqueeze Concat"),
        misses(X, "q = SplitToSequence<axis=1>(x); y = SequenceAt(q, 0)"),
        misses(f"{XZ}, int64 type", "q = SequenceConstruct(x, z); y = SequenceAt(q, type)"),
        misses("float[B,65] x", "q = SplitToSequence<axis=1>(x); y = SequenceAt(q, 0)"),
    ],
}  # fmt: skip


@each_case(CASES)
def test_rule(rule, case):
    check(rule, case)


@pytest.mark.parametrize(("opset", "bypassed"), [(13, True), (12, False)])
def test_split_takes_computed_lengths_from_opset_13(opset, bypassed):
    body = "n = Shape(z); q = SplitToSequence<axis=1>(x, n); y = SequenceAt(q, 1)"
    result = simplified("float[B,6] x, float[K,L] z", body, opset)
    assert ("bypass-sequence" in result.rules) == bypassed


@pytest.mark.parametrize(
    "body",
    [
        "q = SequenceConstruct(x, x)  y = SequenceAt(q, two)",
        "q = SequenceEmpty()  y = ConcatFromSequence<axis=0>(q)",
    ],
    ids=["out of range", "empty"],
)
def test_a_sequence_that_cannot_be_read_is_left_to_fail_at_run_time(body):
    result = rewritten(model_of(f"g (float[B,4] x) => (float[?,4] y) <int64 two = {{2}}> {{ {body} }}"))
    assert "bypass-sequence" not in result.rules
