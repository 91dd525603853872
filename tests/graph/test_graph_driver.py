"""Any model is safe input: nested graphs, odd interfaces, other domains, every opset."""

import numpy as np
import pytest
from harness import all_nodes, feeds_for, model_of, optimized, rewritten, session_of
from small_graphs import graph, ops, simplified

from optimize_model.graph.driver import UnsettledError, rewrite
from optimize_model.graph.nodes import REFUSAL, need
from optimize_model.graph.program import Program
from optimize_model.graph.rule import RuleSet
from optimize_model.storage import load_model
from optimize_model.targets import CPU

X = "float[B,S,4] x"
NO, YES = ({"flag": np.array(flag)} for flag in (False, True))


def branching(then, otherwise, before="", after="y = Neg(r)"):
    body = f"""{before} r = If(flag) <then_branch = t () => (float[B,S,4] a) {{ {then} }},
                                      else_branch = e () => (float[B,S,4] b) {{ {otherwise} }}>; {after}"""
    model = graph(f"{X}, bool flag", body)
    return optimized(model, feeds=[feeds_for(model, {"B": 2, "S": 5}) | flag for flag in (NO, YES)])


def test_branches_are_simplified_and_reuse_what_was_computed_before():
    result = branching("c = Exp(x); d = Mul(c, 1.0); a = Sin(d)", "b = Exp(x)", "e = Exp(x);", "y = Add(r, e)")
    assert result.ops == ops("Exp If Sin Identity Add")


def test_one_branch_does_not_reuse_the_other_and_later_nodes_reuse_neither():
    assert branching("a = Exp(x)", "b = Exp(x)", after="e = Exp(x); y = Add(r, e)").ops == ops("If Exp Exp Exp Add")


def test_a_branch_does_not_split_what_the_main_graph_slices():
    first, second = "Slice(x, [0], [2], [2])", "Slice(x, [2], [4], [2])"
    result = branching(f"h = {first}; a = Concat<axis=2>(h, h)", "b = Exp(x)", after=f"y = Neg(r); y2 = {second}")
    assert "Split" not in result.ops


def test_a_weight_that_both_branches_transpose_is_stored_once():
    expand = "{0}t = Transpose(w); {0}m = MatMul(x, {0}t); {0}s = Softmax({0}m); {0} = Slice({0}s, [{1}], [{2}], [2])"
    result = branching(expand.format("a", 0, 4), expand.format("b", 4, 8), "w = Identity(W300x4);")
    assert "Transpose" not in result.ops
    assert [list(tensor.dims) for tensor in result.model.graph.initializer if len(tensor.dims) == 2] == [[4, 300]]


def test_a_loop_may_grow_what_it_carries():
    body = """y, y2 = Loop(3, true, x) <body = l (int64 i, bool go, float[B,S,4] state) =>
        (bool on, float[B,?,4] next, int64[1] length) {
            on = Identity(go); same = Mul(state, 1.0); next = Concat<axis=1>(same, x)
            length = Shape<start=1, end=2>(state) }>"""
    assert simplified(X, body).ops == ops("Loop Identity Concat Shape")


def test_work_outside_a_loop_is_not_drawn_into_it():
    body = """a = Mul(x, 3.0); y = Loop(3, true, x) <body = l (int64 i, bool go, float[B,S,4] state) =>
        (bool on, float[B,S,4] next) { on = Identity(go); b = Mul(a, 5.0); next = Add(state, b) }>"""
    assert "merge-factors" not in simplified(X, body).rules


def test_scan_bodies_are_simplified():
    body = """y, y2 = Scan(z, x) <num_scan_inputs = 1, body = s (float[4] sum, float[4] row) =>
        (float[4] next, float[4] seen) { a = Neg(row); b = Neg(a); next = Add(sum, b); seen = Identity(next) }>"""
    assert simplified("float[S,4] x, float[4] z", body).ops == ops("Scan Add Identity")


def test_the_scan_of_opset_8_keeps_its_batch_axis():
    body = """y = Scan("", z, x) <num_scan_inputs = 1, body = s (float[4] sum, float[4] row) =>
        (float[4] next) { next = Add(sum, row) }>"""
    result = optimized(graph("float[1,3,4] x, float[1,4] z", body, opset=8))
    assert result.model.opset_import[0].version == 8


def test_dead_nodes_and_weights_go():
    result = simplified(X, "a = MatMul(x, W4x4); b = Exp(a); y = Sin(x)")
    assert result.ops == ops("Sin")
    assert not result.model.graph.initializer


def test_nodes_that_differ_in_an_attribute_or_in_operand_order_are_not_merged():
    body = "a = Softmax<axis=1>(x); b = Softmax<axis=2>(x); y = Sub(a, b); y2 = Sub(b, a)"
    assert simplified(X, body).ops == ops("Softmax Softmax Sub Sub")


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("y = Mul(x, 1.0)", "Identity"),
        ("y = Add(W4, W4)", "Identity"),
        ("y = Constant<value_floats=[1.0, 2.0]>()", "Identity"),
        ("y = Exp(x); y2 = Exp(x)", "Exp Identity"),
        ("y = Exp(x); a = Neg(y); y2 = Neg(a); y3 = Sin(y2)", "Exp Identity Sin"),
    ],
)
def test_outputs_keep_their_names(body, left):
    assert simplified(X, body).ops == ops(left)


def test_an_input_may_be_an_output():
    assert optimized(model_of("g (float[B] x) => (float[B] x, float[B] y) { y = Neg(x) }")).ops == ops("Neg")


def test_an_initializer_listed_as_an_input_can_still_be_fed():
    model = model_of("g (float[B] x, float[1] w) => (float[B] y) { y = Mul(x, w) }", w=np.ones(1, np.float32))
    x = np.arange(3, dtype=np.float32)
    assert optimized(model, feeds=[{"x": x}, {"x": x, "w": np.full(1, 2, np.float32)}]).ops == ops("Mul")


def test_operators_of_other_domains_are_kept_as_they_are():
    model = model_of("""g (float[B] x) => (float[B] y) {
        a = custom.Identity<rate=2>(x)  b = custom.Identity<rate=2>(x)  c = Identity(b)  y = Add(a, c) }""")
    model.opset_import.add(domain="custom", version=3)
    result = rewritten(model).model
    assert [(node.domain, node.op_type) for node in result.graph.node] == [("custom", "Identity")] * 2 + [("", "Add")]
    assert {entry.domain: entry.version for entry in result.opset_import} == {"": 18, "custom": 3}


@pytest.mark.parametrize("opset", [9, 11, 12, 13, 14, 15, 17, 18, 21, 23, 25])
def test_every_opset_keeps_its_spelling(opset):
    def on_axes(name, x, axes, since):
        return f"{name}({x}, {axes})" if opset >= since else f"{name}<axes={axes}>({x})"

    split = "Split<axis=2, num_outputs=2>" if opset >= 18 else "Split<axis=2>"
    body = f"""a = {on_axes("Unsqueeze", "x", [0], 13)}; b = {on_axes("Unsqueeze", "a", [4], 13)};
        y = {on_axes("ReduceMean", "b", [2], 18)}; y2 = Softmax<axis=1>(x); y3, y4 = {split}(x)"""
    result = simplified(X, body, opset)
    assert result.ops["Unsqueeze"] == 1
    assert result.model.opset_import[0].version == max(opset, 11)


def test_an_old_softmax_keeps_its_meaning_when_the_opset_rises():
    body = """m = ReduceMean<axes=[-1]>(x); c = Sub(x, m); p = Mul(c, c); v = ReduceMean<axes=[-1]>(p);
        e = Add(v, 1e-5); r = Sqrt(e); n = Div(c, r); y = Softmax(n)"""
    assert simplified(X, body, 11, special=False).model.opset_import[0].version == 17


def test_constant_empty_tensors():
    body = """a = Slice(W4, [2], [2]); b = Concat<axis=0>(a, x); y = Exp(b);
        e = Reshape<allowzero=1>(a, [3, 0]); y2 = Neg(e)"""
    assert simplified("float[S] x", body).ops == ops("Exp Identity")


def test_random_operators_are_neither_merged_nor_folded():
    body = "a = RandomNormalLike(W4); b = RandomUniform<shape=[4]>(); c = RandomUniform<shape=[4]>(); y = Sum(a, b, c)"
    assert rewritten(graph(X, body)).ops == ops("RandomNormalLike RandomUniform RandomUniform Sum")


def test_a_random_tensor_is_drawn_at_its_full_size():
    result = rewritten(graph("float[1] x", "a = Expand(x, [64]); y = RandomNormalLike(a)")).model
    assert len(set(session_of(result).run(None, {"x": np.ones(1, np.float32)})[0])) == 64


def test_strings():
    model = model_of(
        """g (string[B] x) => (string[B,1] y, bool[B] same, string[2] z) {
        w = Constant<value = string[1] {"a"}>()  a = Unsqueeze(x, axis)  y = Identity(a)
        same = Equal(x, w)  z = Concat<axis=0>(w, w) }""",
        opset=19,
        axis=np.array([1]),
    )
    assert "Identity" not in optimized(model, feeds=[{"x": np.array(["a", "b"], object)}]).ops


def test_sequences_in_the_interface():
    model = model_of("""g (seq(float[S]) q, float[S] x) => (seq(float[S]) r, float[?] y) {
        a = Identity(x)  r = SequenceInsert(q, a)  y = ConcatFromSequence<axis=0>(r) }""")
    result, x = rewritten(model), np.arange(2, dtype=np.float32)
    assert result.ops == ops("SequenceInsert ConcatFromSequence")
    np.testing.assert_equal(*(session_of(m).run(None, {"q": [x + 5], "x": x}) for m in (model, result.model)))


def test_inputs_of_unknown_rank():
    model = model_of("g (float[] x) => (float[] y) { a = Transpose(x)  b = Identity(a)  y = Softmax(b) }")
    program = Program(load_model(model), CPU, strict=True)
    rewrite(program)
    assert len(program.graph) == 3


def test_a_node_that_fails_on_constants_is_left_to_fail():
    model = model_of("g () => (float[1] y) { y = Gather(w, i) }", w=(4,), i=np.array([9]))
    assert rewritten(model).ops == ops("Gather")


def test_names_lead_back_to_the_original_node():
    model = graph(X, "a = Mul(x, 3.0); y = Mul(a, 5.0)")
    model.graph.node[1].name = "scale"
    assert [node.name for node in all_nodes(rewritten(model).model.graph)] == ["scale::Mul"]


def program_with(rule, **settings):
    rules = RuleSet()
    rules.on("Sin", "Cos")(rule)
    program = Program(load_model(graph(X, "a = Sin(x); y = Sin(a)")), CPU, **settings)
    rewrite(program, rules)
    return program


def flip(g, node):
    return g.op("Cos" if node.op_type == "Sin" else "Sin", *node.inputs)


def test_rules_that_undo_each_other_are_stopped():
    assert len(program_with(flip, strict=False).graph) == 2
    with pytest.raises(UnsettledError):
        program_with(flip, strict=True)


def test_the_step_limit_and_disabled_rules_are_obeyed():
    assert len(program_with(flip, step_limit=3).steps) == 3
    assert not program_with(flip, disabled=frozenset({"flip"})).steps


def test_a_refusal_leaves_its_reason_and_nothing_else():
    def refuse(g, node):
        need(g.Exp(node.inputs[0]) is None, "no")

    program = program_with(refuse, strict=True)
    assert [REFUSAL.get(node) for node in program.graph] == ["no", "no"]
    assert len(program.graph.inputs[0].uses()) == 1


def test_a_crashing_rule_costs_only_its_rewrite():
    def crash(g, node):
        return node.inputs[5]

    assert not program_with(crash, strict=False).steps
    with pytest.raises(IndexError):
        program_with(crash, strict=True)


def test_a_softmax_that_is_no_attention_may_be_empty():
    body = "p = Softmax(x); m = MatMul(p, W4x4); s = Shape<end=2>(x); r = ReduceProd(s); t = Concat<axis=0>([4], r);"
    assert "Softmax" in simplified(X, f"{body} y = Reshape<allowzero=1>(m, t); y2 = Min(s, [1])").ops


def test_a_long_chain_of_concats_is_merged_in_bounded_pieces():
    body = ";".join(f"a{step + 1} = Concat<axis=1>(a{step}, x)" for step in range(150))
    result = rewritten(graph("float[B,1] x, float[B,1] a0", f"{body}; y = Exp(a150)"))
    assert result.ops == ops("Concat Concat Concat Exp")
