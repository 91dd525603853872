"""Rotary embeddings, in each spelling, and sums of products that only resemble them."""

import numpy as np
import pytest
from harness import optimized
from small_graphs import graph

INPUTS = "float[B,4,S,8] x, float[B,1,S,4] c, float[B,1,S,4] s"
TWICE = "cos = Concat<axis=-1>(c, c); sin = Concat<axis=-1>(s, s);"
HALVES = "a = Slice(x, [0], [4], [3]); b = Slice(x, [4], [8], [3]);"
NEIGHBOURS = "a = Slice(x, [0], [8], [3], [2]); b = Slice(x, [1], [8], [3], [2]);"
SWAP = "n = Neg(b); r = Concat<axis=3>(n, a);"
SUM = "u = Mul(x, cos); w = Mul(r, sin); y = Add(u, w)"
HALF = TWICE + HALVES + SWAP + SUM
PAIRS = "ac = Mul(a, c); bs = Mul(b, s); bc = Mul(b, c); sa = Mul(s, a); l = Sub(ac, bs); h = Add(bc, sa);"
STACK = "{0}1 = Unsqueeze({1}, [4]); {0}2 = Unsqueeze({2}, [4]); {0}3 = Concat<axis=4>({0}1, {0}2); {3} = Reshape({0}3, [0, 0, 0, 8]);"  # noqa: E501
REPEAT = "{0}1 = Unsqueeze({0}, [4]); {0}2 = Expand({0}1, [1, 1, 1, 1, 2]); {0}3 = Reshape({0}2, [0, 0, 0, 8]); {1} = Cos({0}3);"  # noqa: E501
INTERLEAVED = REPEAT.format("c", "cos") + REPEAT.format("s", "sin") + NEIGHBOURS + "n = Neg(b);"
LOOKUP = "c0 = Gather(cosines, ids); s0 = Gather(sines, ids); cos = Unsqueeze(c0, [1]); sin = Unsqueeze(s0, [1]);"
PARTIAL = "x = Slice(wide, [0], [8], [3]); rest = Slice(wide, [8], [12], [3]);" + HALF.replace("y =", "t =")
WIDE = INPUTS.replace("8] x", "12] wide")
# Two columns turn by the height and two by the width.
BY_AXES = "c0 = Cos(c); s0 = Sin(s); cos = Concat<axis=-1>(c, c0, c, c0); sin = Concat<axis=-1>(s, s0, s, s0);"
NARROW = INPUTS.replace("S,4]", "S,2]")
TABLE = np.random.default_rng(0).standard_normal((2, 10, 8)).astype(np.float32)


def stored(tables):
    model_inputs = "float[B,4,S,8] x, int64[B,S] ids"
    return graph(model_inputs, LOOKUP + HALVES + SWAP + SUM, cosines=tables[0], sines=tables[1])


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (graph(INPUTS, HALF), {}),
        (graph(INPUTS.replace("B,1,S", "S"), HALF), {}),
        (graph(INPUTS.replace("4,S,8", "S,4,8").replace("1,S,4", "S,1,4"), HALF), {}),
        (graph(INPUTS, HALF.replace("Neg(b)", "Mul(b, -1.0)")), {}),
        (graph(INPUTS, HALF.replace("Add(u, w)", "Sub(u, w)")), {}),
        (graph(INPUTS, "a, b = Split<axis=3, num_outputs=2>(x);" + PAIRS + "y = Concat<axis=3>(l, h)"), {}),
        (stored(np.tile(TABLE[..., :4], 2)), {}),
        (graph(INPUTS, INTERLEAVED + STACK.format("e", "n", "a", "r") + SUM), {"interleaved": 1}),
        (graph(INPUTS, NEIGHBOURS + PAIRS + STACK.format("e", "l", "h", "y")), {"interleaved": 1}),
        (graph(WIDE, PARTIAL + "; y = Concat<axis=3>(t, rest)"), {"rotary_embedding_dim": 8}),
        (graph(WIDE, PARTIAL + "; y = Concat<axis=3>(rest, t)"), {}),
        (graph("float[B,S,8] x, float[S,4] c, float[S,4] s", HALF.replace("3", "2")), {"num_heads": 1}),
        (graph(NARROW, BY_AXES + HALVES + SWAP + SUM), {}),
    ],
    ids=[
        "halves", "one table for the batch", "heads second", "times minus one", "the other way round", "pair by pair",
        "stored tables", "interleaved", "interleaved pair by pair", "partial", "partial and moved", "one head",
        "a table for each axis",
    ],
)  # fmt: skip
def test_rotations(model, settings, target):
    found = optimized(model, target=target).attributes("RotaryEmbedding")
    assert {"num_heads": 4, **found} == {"num_heads": 4, "interleaved": 0, **settings}


@pytest.mark.parametrize(
    "model",
    [
        graph(INPUTS, HALF.replace("Neg(b)", "Identity(b)")),
        graph(INPUTS, HALF.replace("Neg(b)", "Mul(b, -2.0)")),
        graph(INPUTS, HALF.replace("(n, a)", "(a, n)")),
        graph(INPUTS, HALF.replace("(c, c)", "(c, s)")),
        graph(INPUTS, HALF.replace("(s, s)", "(s, c)")),
        graph(INPUTS, TWICE + NEIGHBOURS + SWAP + SUM),
        graph(INPUTS, TWICE + NEIGHBOURS + "n = Neg(b);" + STACK.format("e", "n", "a", "r") + SUM),
        graph(INPUTS, HALF.replace("[0], [4], [3]", "[0], [3], [3]").replace("[4], [8], [3]", "[3], [8], [3]")),
        graph(INPUTS + ", float[B,4,S,8] z", HALF.replace("b = Slice(x", "b = Slice(z")),
        graph(INPUTS.replace("B,1,S", "B,4,S"), HALF),
        stored(TABLE),
        graph(NARROW, BY_AXES.replace("c, c0, c, c0", "c, c0, c0, c") + HALVES + SWAP + SUM),
        graph(INPUTS.replace("B,4,S", "1,4,S"), HALF),
        graph(INPUTS.replace("B,4,S", "B,4,1"), HALF),
    ],
    ids=[
        "no minus", "stretched", "not swapped", "two cosines", "two sines", "neighbours joined as halves",
        "neighbours with the angles of halves", "unequal halves", "two tensors", "angles for each head",
        "unequal tables", "axes in another order", "broadcast over the batch", "broadcast over the tokens",
    ],
)  # fmt: skip
def test_near_misses(model):
    assert "RotaryEmbedding" not in optimized(model).ops


def test_an_opset_without_the_operator_keeps_the_products():
    assert "RotaryEmbedding" not in optimized(graph(INPUTS, HALF), target="onnx", opset=20).ops


def test_the_standard_operator_loses_the_transposes_around_it():
    body = """
        h = Reshape(x, [0, 0, 4, 8]); t = Transpose<perm=[0,2,1,3]>(h); r = RotaryEmbedding(t, c, s)
        u = Transpose<perm=[0,2,1,3]>(r); y = Reshape(u, [0, 0, 32])
    """
    assert optimized(graph("float[B,S,32] x, float[B,S,4] c, float[B,S,4] s", body, 23)).ops == {"RotaryEmbedding": 1}


@pytest.mark.parametrize(
    "inputs", ["float[B,4,1,8] x, float[B,1,1,4] c, float[B,1,1,4] s", "float[B,4,8] x, float[B,1,4] c, float[B,1,4] s"]
)
def test_the_heads_of_a_single_token_are_heads(inputs):
    assert optimized(graph(inputs, HALF.replace("3", "-1"))).attributes("RotaryEmbedding")["num_heads"] == 4


ANGLES = """
    f = Cast<to=1>(streams); column = Unsqueeze(f, [3]); angles = Mul(column, P4)
    all_c = Cos(angles); all_s = Sin(angles);
"""
SCATTERED = """
    @0 = Gather(all_@, 0); @1 = Gather(all_@, 1); @part = Slice(@1, [1], [9], [2], [2])
    @t = Transpose(@0); @pt = Transpose(@part); @put = ScatterND(@t, [[1], [3]], @pt); @back = Transpose(@put)
    @one = Unsqueeze(@back, [0]); @dims = Shape(@one); @at = Expand(2, @dims); @new = ScatterElements(all_@, @at, @one)
    @row = Gather(@new, 2); @ = Unsqueeze(@row, [1]);
"""
SECTIONS = """
    @0, @1, @2 = Split<axis=3>(all_@, [2, 1, 1]); @t = Gather(@0, 0); @h = Gather(@1, 1); @w = Gather(@2, 2)
    @row = Concat<axis=2>(@t, @h, @w); @ = Unsqueeze(@row, [1]);
"""


def with_streams(picking, streams="int64[3,B,S] streams", start=""):
    return graph(
        f"float[B,4,S,8] x, {streams}",
        start + ANGLES + picking.replace("@", "c") + picking.replace("@", "s") + HALF.replace("sin", "sines"),
    )


def angle_ranks(result):
    shapes = {value.name: value.type.tensor_type.shape.dim for value in result.model.graph.value_info}
    return {len(shapes[node.output[0]]) for node in result.model.graph.node if node.op_type in ("Cos", "Sin")}


@pytest.mark.parametrize("picking", [SCATTERED, SECTIONS], ids=["interleaved", "sections"])
def test_each_angle_is_computed_for_its_own_stream(picking):
    result = optimized(with_streams(picking))
    assert angle_ranks(result) == {3} and not {"ScatterND", "ScatterElements"} & set(result.ops)
    text = optimized(with_streams(picking, "int64[B,S] positions", "streams = Expand(positions, [3, 1, 1]);"))
    assert angle_ranks(text) == {3} and text.ops.total() < result.ops.total()


@pytest.mark.parametrize(
    "picking",
    [
        SCATTERED.replace("ScatterND(", 'ScatterND<reduction="add">('),
        SCATTERED.replace("Expand(2, @dims)", "Less(@one, 0.5); @which = Cast<to=7>(@at)")
        .replace("all_@, @at", "all_@, @which")
        .replace("Gather(@new, 2)", "Gather(@new, 1)"),
        SCATTERED.replace(
            "@one = Unsqueeze(@back, [0])", "@few = Slice(@back, [0], [1], [1]); @one = Unsqueeze(@few, [0])"
        ),
    ],
    ids=["added", "computed places", "first token only"],
)
def test_other_scatters_stay(picking):
    assert angle_ranks(optimized(with_streams(picking))) == {4}
