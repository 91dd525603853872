"""Routed experts: every spelling is fused and right, and what only looks like one is left, with a reason."""

import numpy as np
import onnx
import pytest
from expert_checks import SIZES, fused, left, run
from expert_graphs import ACTIVATIONS, HIDDEN, ROUTERS, SPELLINGS, WIDTH, experts_model
from harness import assert_same, feeds_for, model_of, optimized, rewritten

from optimize_model import NotFusedError, optimize
from optimize_model.deliver.report import as_entry
from optimize_model.deliver.result import Outcome
from optimize_model.fusions.census import Tally


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 1, "router": "best of the softmax"}, {"shape": "1,1"}, {"shape": "2,2", "experts": 2}],
    ids=["usual", "one choice", "one token", "fixed sizes, all chosen"],
)
def test_every_spelling_is_fused(spelling, settings):
    fused(experts_model(spelling, **settings))


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("spelling", ["sort", "dense"])
def test_any_router_keeps_its_choice_and_its_weights(router, spelling):
    fused(experts_model(spelling, router))


@pytest.mark.parametrize("activation", sorted(ACTIVATIONS.keys() - {"geglu"}))
def test_every_activation_of_the_kernel_is_read(activation):
    fused(experts_model("gathered", activation=activation))


def test_the_nodes_do_not_depend_on_the_number_of_experts():
    few, many = (fused(experts_model(experts=count, top_k=3)).ops for count in (4, 66))
    assert few == many


def test_optimizing_again_changes_nothing():
    assert optimized(experts_model(router="biased sigmoid")).ops["MoE"] == 1


def test_tied_scores_choose_the_same_experts():
    fused(
        experts_model(
            router="renormalized",
            changes=[("MatMul(rows, router)", "MatMul(rows, tied)")],
            tied=np.ones((WIDTH, 4), np.float32),
        )
    )


def test_weights_that_underflow_give_zeros():
    change = ("p = Softmax(logits)", "low = Sub(logits, huge) p = Sigmoid(low)")
    fused(experts_model(router="best of the softmax", changes=[change], huge=np.float32(200)))


@pytest.mark.parametrize(
    "gates",
    [
        "none = Expand(lowest, by_expert) kept = ScatterElements<axis=1>(none, chosen, best) gates = Softmax(kept)",
        """hot = OneHot(chosen, experts, levels) count = ReduceSum<keepdims=0>(hot, ones) mask = Cast<to=1>(count)
        every = Softmax(logits) kept = Mul(every, mask) mass = ReduceSum(kept, last) gates = Div(kept, mass)""",
    ],
)
def test_dense_gates_may_come_from_a_mask(gates):
    spread = "none = Expand(nothing, by_expert) gates = ScatterElements<axis=1>(none, chosen, weights)"
    fused(experts_model("dense", changes=[(spread, gates)]))


def test_weights_that_are_stored_in_half_precision_stay_so():
    narrow = np.random.default_rng(0).standard_normal((4, HIDDEN, WIDTH)).astype(np.float16)
    changes = [("W2 = Gather(second, chosen)", "picked = Gather(narrow, chosen) W2 = Cast<to=1>(picked)")]
    model = experts_model("gathered", changes=changes, narrow=narrow)
    assert onnx.TensorProto.FLOAT16 in [tensor.data_type for tensor in fused(model).model.graph.initializer]
    assert rewritten(model, quantize="int8").ops["QMoE"] == 1


def test_a_shared_expert_stays_beside_the_routed_ones():
    shared = ("total_0 = Expand(nothing, size)", "inner = MatMul(rows, shared) total_0 = Relu(inner)")
    result = run(experts_model("masks", changes=[shared], shared=(WIDTH, WIDTH)))
    assert (result.ops["MoE"], result.ops["Relu"], result.ops["NonZero"]) == (1, 1, 0)


SCALED_INPUT = ("x = Unsqueeze(rows, middle)", "u_ = Unsqueeze(rows, middle) w_ = Unsqueeze(p, late) x = Mul(u_, w_)")


def test_one_choice_may_weigh_the_input():
    changes = [SCALED_INPUT, ("weights = Softmax(best)", "p = Sigmoid(best) weights = Exp(best)")]
    fused(experts_model("gathered", top_k=1, changes=changes, late=np.int64([2, 3])))
    assert "input of each" in left(experts_model("gathered", changes=changes, late=np.int64([2, 3])))


def test_a_loop_over_the_experts_in_use_is_fused_for_any_routing():
    listing = """used = ReduceSum<keepdims=0>(hot, leading) found = NonZero(used) listed = Reshape(found, last)
        e0, e1, e2, e3 = Split(listed, singly) masks ="""
    picks = [
        (f"mask{e} = Gather(masks, index{e})", f"m{e} = Gather(masks, e{e}) mask{e} = Squeeze(m{e}, zeros)")
        for e in range(4)
    ]
    model = experts_model(
        "masks", changes=[("masks =", listing), *picks], leading=np.int64([0, 1]), singly=np.int64([1] * 4)
    )
    result = rewritten(model)
    assert result.ops["MoE"] == 1
    assert_same(experts_model("masks"), result.model, [feeds_for(model, size) for size in SIZES])


def test_choices_that_may_repeat_are_no_router():
    model = experts_model("dense", "in turn", changes=[("struck = Expand(lowest,", "struck = Expand(limit,")])
    assert not run(model).ops["MoE"]


@pytest.mark.parametrize("activation", ["Gelu(h)", "Mul(h, h)"])
def test_an_activation_that_the_kernel_lacks_is_left(activation):
    assert left(experts_model("gathered", activation="relu", changes=[("Relu(h)", activation)]))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target": "onnx"}, "not a standard operator"),
        ({"target": "web"}, "no MoE kernel"),
        ({"runtime": "1.22"}, "needs ONNX Runtime 1.23"),
        ({"disable": ["experts"]}, "disabled"),
    ],
)
def test_without_a_kernel_the_plain_nodes_stay(options, reason):
    assert reason in left(experts_model(), **options)


def test_in_float16_the_router_tells_close_scores_apart():
    close = np.random.default_rng(0).standard_normal((WIDTH, 1), np.float32) * np.float32([1, 1.0001, 1.0002, 1.0003])
    model = experts_model(changes=[("MatMul(rows, router)", "MatMul(rows, close)")], close=close)
    result = rewritten(model, float16=True)
    assert [4, WIDTH, HIDDEN] in [
        t.dims for t in result.model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT16
    ]
    assert_same(model, result.model, [feeds_for(model, SIZES[1])], tolerance=5e-3)


def test_cuda_keeps_the_nodes_of_experts_that_its_kernel_refuses():
    assert "multiples of 8" in left(experts_model(sizes=(32, 6)), target="cuda")


def test_large_float_experts_are_fused_only_where_that_is_faster():
    large = {"sizes": (256, 128)}
    assert "slower" in left(experts_model("sort", **large))
    fused(experts_model("sort", **large), enable=["experts"])
    fused(experts_model("dense", **large))
    fused(experts_model("gathered", **large))
    assert rewritten(experts_model("sort", **large), "cuda").ops["MoE"] == 1


def test_the_branches_of_an_if_share_the_stacked_weights():
    model = experts_model("dense loop")
    branch = onnx.helper.make_graph(model.graph.node, "branch", [], model.graph.output)
    twin = onnx.compose.add_prefix_graph(branch, "twin_", rename_inputs=False)
    choice = onnx.helper.make_node("If", ["flag"], ["result"], then_branch=branch, else_branch=twin)
    flag, result = (
        onnx.helper.make_tensor_value_info(*spec) for spec in (("flag", 9, []), ("result", 1, ["B", "S", WIDTH]))
    )
    model.graph.CopyFrom(
        onnx.helper.make_graph([choice], "g", [*model.graph.input, flag], [result], model.graph.initializer)
    )
    done = run(model)
    assert done.census["experts"] == Tally(2)
    assert [list(tensor.dims) for tensor in done.model.graph.initializer].count([4, 2 * HIDDEN, WIDTH]) == 1


def test_a_classifier_that_picks_its_best_labels_has_no_experts():
    body = "h = MatMul(x, w) s = MatMul(h, v) p = Softmax(s) b, i = TopK(p, k) e = Gather(w, i) y = Mul(e, e)"
    model = model_of(f"g (float[B,8] x) => (float[B,2,8] y) {{ {body} }}", w=(8, 8), v=(8, 4), k=np.int64([2]))
    assert rewritten(model).census == {}


def test_the_report_counts_experts_and_require_fused_covers_them():
    result = optimize(experts_model(), require_fused=True, verify=False)
    assert as_entry(Outcome("", None, result=result))["result"]["blocks"] == {"experts": {"fused": 1, "left": []}}
    with pytest.raises(NotFusedError, match="1 of 1 blocks of experts"):
        optimize(experts_model(activation="geglu"), require_fused=True, verify=False)
