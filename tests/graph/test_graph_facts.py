"""The symbolic facts hold in real runs."""

import itertools
import math

import numpy as np
import onnx
import pytest
from harness import EXPORTS, feeds_for, rewritten, session_of
from random_graphs import RandomGraph
from small_graphs import accepted_feeds, graph

from optimize_model.graph.dims import Atom, as_atom, divide, terms_of
from optimize_model.graph.driver import rewrite
from optimize_model.graph.facts import fact
from optimize_model.graph.program import Program
from optimize_model.graph.sizes import Sizes
from optimize_model.inputs.samples import Restrictions, sample_sets
from optimize_model.models.roles import read_signature
from optimize_model.storage import load_model
from optimize_model.targets import CPU

FUNCTIONS = {
    "min": min,
    "max": max,
    "div": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "broadcast": lambda a, b: b if a == 1 else a,
}


def evaluate(dim, known):
    def of(atom):
        return FUNCTIONS[atom.kind](*(evaluate(arg, known) for arg in atom.args)) if atom.args else known[atom]

    return sum(factor * math.prod(map(of, monomial)) for monomial, factor in terms_of(dim).items())


def facts_of(model):
    program = Program(load_model(model), CPU)
    rewrite(program)
    values = [*program.graph.inputs, *(value for node in program.graph for value in node.outputs)]
    return {value.name: fact(value) for value in values if value.name}


def assert_facts_hold(model, feeds):
    """Runs the model with every value as an output. Returns the facts."""
    facts, exposed = facts_of(model), onnx.ModelProto()
    exposed.CopyFrom(model)
    made = [name for node in model.graph.node for name in node.output if name in facts and facts[name].dtype]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in made)
    session = session_of(exposed)
    for feed in feeds:
        actual, known = feed | dict(zip(made, session.run(None, feed))), {}
        shaped = [(name, facts[name], data) for name, data in actual.items() if facts[name].shape is not None]
        for _, claimed, data in shaped:
            for atom, size in zip(map(as_atom, claimed.shape), data.shape):
                known.setdefault(atom, size)
        for name, claimed, data in shaped:
            assert claimed.dtype.numpy() == data.dtype, name
            assert tuple(evaluate(dim, known) for dim in claimed.shape) == data.shape, name
            for entry, number in zip(() if claimed.contents is None else claimed.contents.flat, data.flat):
                assert entry is None or evaluate(entry, known) == number, name
    return facts


# Only the main graph's values can be made outputs, and a merged decoder has hardly any.
@pytest.mark.parametrize(
    "path", sorted(set(EXPORTS.glob("*.onnx")) - set(EXPORTS.glob("*merged*"))), ids=lambda p: p.stem
)
def test_exports(path):
    samples = next(sample_sets(read_signature(load_model(path)), Restrictions()))
    model, feeds = onnx.load(path), [sample.feeds for sample in itertools.islice(samples, 3)]
    for version in (model, rewritten(model).model):
        facts = assert_facts_hold(version, feeds)
        assert all(known.shape is not None for known in facts.values() if known.dtype)


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_random_graphs(seed):
    model = RandomGraph(seed).model(steps=12)
    assert_facts_hold(model, [feeds_for(model, dict(zip("BSP", sizes))) for sizes in ((1, 1, 1), (2, 5, 3))])


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<strides=[2], pads=[3,0], dilations=[2]>(x, W2x4x2)",
        'y = Conv<strides=[3], auto_pad="SAME_LOWER">(x, W2x4x2)',
        "y = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1]>(x)",
        'y = Resize(x, "", [1.0, 1.0, 2.0]); y2 = Resize(x, "", [1.0, 1.0, 1.5])',
        "y, y2, y3 = Split<axis=1>(x, [1, 0, 3])",
        "y = Slice(x, [-3, 1], [9, -1], [2, 0], [2, 1]); y2 = Slice(x, [-1], [-9223372036854775807], [2], [-1])",
        "y = Slice(x, [-2], [9223372036854775807], [1], [-1])",
        "s = Shape<start=2>(x); n = Squeeze(s); y = Range(2, n, 2); y2 = Range(n, 1, -3)",
        "s = Shape(x); a = Sub(s, [2]); y = Div(a, [2]); y2 = Mod(a, [3]); y3 = Max(a, [0]); y4 = Less(a, s)",
        "s = Shape(x); a = Add(s, [3]); y = Div(a, [2]); y2 = Mod(a, [3]); y3 = Min(s, [4]); y4 = Size(x)",
        'y = ms.FusedConv<activation="Relu", strides=[2]>(x, W2x4x1)',
        'f = Reshape(x, [-1, 4]); y = ms.FusedGemm<activation="Relu", transB=1>(f, W6x4)',
        "y = Loop(2, true, x) <body = b (int64 i, bool c, float[B,4,S] a) => (bool d, float[B,4,S] e) {"
        " d = Identity(c) e = Concat<axis=2>(a, x) }>",
        "y = Loop(0, true, x) <body = b (int64 i, bool c, float[B,4,S] a) => (bool d, float[B,4,S] e) {"
        " d = Identity(c) e = Concat<axis=2>(x, x) }>",
        "a = NonZero(x); y = Concat<axis=1>(a, a); y2 = Pad(x, [0, 0, 2, 0, -1, 1])",
    ],
)
def test_operators(body):
    model = graph("float[B,4,S] x", body)
    assert_facts_hold(model, accepted_feeds(model))


def test_a_product_teaches_that_its_inner_sizes_agree():
    facts = facts_of(graph("float[B,N] x, float[M,4] z", "y = MatMul(x, z)"))
    assert facts["x"].shape[1] == facts["z"].shape[0]


def test_broadcasting_does_not_teach_that_sizes_agree():
    facts = facts_of(graph("float[N] x, float[M] z", "y = Add(x, z)"))
    assert len({facts[name].shape for name in "xzy"}) == 3


def test_two_unknown_sizes_differ():
    facts = facts_of(graph("float[B] x, float[B] z", "y = NonZero(x); y2 = NonZero(z)"))
    assert facts["y"].shape != facts["y2"].shape


def test_what_a_branch_teaches_stays_inside():
    body = """y = If(type) <then_branch = t () => (float[B,4] a) {a = MatMul(x, z)},
                            else_branch = e () => (float[B,4] b) {b = Identity(z)}>"""
    facts = facts_of(graph("float[B,N] x, float[M,4] z, bool type", body))
    assert facts["x"].shape[1] != facts["z"].shape[0]


def test_polynomials_are_equal_however_they_were_computed():
    a, b = Atom("input").dim, Atom("input").dim
    assert (a + b) * (a - b) == a * a - b * b
    assert a + 3 - a == 3
    assert divide(6 * a * b + 3 * a + 1, 3 * a) == (2 * b + 1, 1)


def test_proved_inequalities_hold():
    rng, sizes = np.random.default_rng(0), Sizes()
    atoms = [Atom("input"), Atom("input")]
    pool = [atom.dim for atom in atoms] + [0, 1, 2, 5]
    for _ in range(60):
        a, b = (pool[index] for index in rng.integers(len(pool), size=2))
        options = [
            a + b,
            a * 2,
            sizes.minimum(a, b),
            sizes.maximum(a - b, 0),
            sizes.floor_divide(a, 3),
            sizes.modulo(a, 4),
        ]
        pool.append(options[rng.integers(len(options))])
    runs = [dict(zip(atoms, values)) for values in itertools.product((0, 1, 2, 7, 30), repeat=2)]
    numbers = [np.array([evaluate(dim, known) for known in runs]) for dim in pool]
    proved = [(i, j) for i, j in itertools.permutations(range(len(pool)), 2) if sizes.at_most(pool[i], pool[j])]
    assert len(proved) > len(pool)
    assert all((numbers[i] <= numbers[j]).all() for i, j in proved)
