"""Routed experts on integers."""

import numpy as np
import onnx
import pytest
from expert_graphs import experts_model
from harness import feeds_for, rewritten, session_of

from optimize_model import FusionOptions, VerificationError, optimize
from optimize_model.graph.driver import rewrite
from optimize_model.graph.program import Program
from optimize_model.measure.calibration.experts import FEWEST_ROWS, ExpertBlock, activated
from optimize_model.passes.actions import Actions
from optimize_model.passes.lower import experts as lowering
from optimize_model.passes.quantize.experts import find_experts
from optimize_model.passes.quantize.recipes import nearest
from optimize_model.passes.quantize.schemes import BLOCKS_4, BLOCKS_8
from optimize_model.runtime.session import Session
from optimize_model.storage import load_model
from optimize_model.targets import CPU


def relative_error(want, got):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def error_of(model, result, shape=(3, 13)):
    feeds = feeds_for(model, dict(zip("BS", shape)))
    want = session_of(model).run(None, feeds)[0] - feeds["input"]
    runs = (Session(result.model, optimized=optimized).run(feeds)["output"] for optimized in (False, True))
    return max(relative_error(want, got - feeds["input"]) for got in runs)


@pytest.mark.parametrize(
    ("scheme", "bound"), [("int8-block32", 0.02), ("int8-block16", 0.02), ("int8-token", 0.02), ("int4-block32", 0.2)]
)
@pytest.mark.parametrize("activation", ["clamped", "relu"])
def test_experts_become_one_qmoe(scheme, bound, activation, monkeypatch):
    """Their hidden layers fill no whole block, and the router is as wide as a layer that would be quantized."""
    model = experts_model("gathered", "biased sigmoid", activation, experts=16, sizes=(64, 24))
    monkeypatch.setattr(Actions, "bits", int(scheme[3]))  # as for a decoder
    result = rewritten(model, quantize=scheme[:4], scheme=scheme)
    assert bound / 20 < error_of(model, result) < bound
    assert result.attributes("QMoE")["expert_weight_bits"] == int(scheme[3])
    floats = [tensor.dims for tensor in result.model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    assert [64, 16] in floats
    assert all(dims[-1] <= 4 for dims in floats if len(dims) == 3)


def test_large_experts_are_fused_to_be_quantized_and_that_fusion_is_verified(monkeypatch):
    model, options = experts_model(sizes=(256, 128)), FusionOptions(quantize="int8")
    assert rewritten(model, quantize="int8").ops["QMoE"] == 1
    monkeypatch.setattr(lowering, "_logits", lambda g, weights: (weights, None))
    with pytest.raises(VerificationError):
        optimize(model, options=options, strict=True)


@pytest.mark.parametrize("options", [{"runtime": "1.30"}, {"target": "onnx"}, {"target": "web"}])
def test_without_qmoe_each_expert_is_quantized_but_not_the_router(options):
    model = experts_model(experts=16, sizes=(64, 48))
    result = rewritten(model, quantize="int8", **options)
    assert result.census["experts"].left
    stored = [tensor for tensor in result.model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    assert [dims for tensor in stored if (dims := list(tensor.dims)) in ([64, 96], [48, 64], [64, 16])] == [[64, 16]]
    assert max(error_of(model, result), error_of(model, result, (1, 1))) < 0.04


def test_keep_float_spares_experts():
    assert rewritten(experts_model(), quantize="int8", keep_float=["first"]).ops["MoE"] == 1


def test_a_moe_that_routes_unlike_qmoe_stays_in_floats():
    model = rewritten(experts_model()).model
    (node,) = (node for node in model.graph.node if node.op_type == "MoE")
    assert rewritten(model, quantize="int8").ops["QMoE"] == 1
    next(found for found in node.attribute if found.name == "normalize_routing_weights").i = 0
    assert rewritten(model, quantize="int8").ops["MoE"] == 1


def test_calibration_and_max_loss_choose_the_form_of_experts():
    model, rng = experts_model(sizes=(64, 64)), np.random.default_rng(0)
    int8 = FusionOptions(quantize="int8")
    data = [{"input": rng.standard_normal((1, 16, 64), np.float32)} for _ in range(40)]
    assert optimize(model, options=int8, data=data).fused_operators == {"QMoE": 1}
    assert optimize(model, options=int8, data=data, max_loss=1e-5).fused_operators == {"MoE": 1}


def block_of(model, folder):
    rewrite(program := Program(load_model(rewritten(model).model), CPU))
    ((node, stacks),) = find_experts(program).items()
    return node, stacks, ExpertBlock(node, stacks, folder / "tokens.npz")


def restored(codes):
    return codes.codes * codes.scales.astype(np.float32).repeat(32, axis=1)


@pytest.mark.parametrize("activation", ["swiglu", "clamped", "relu", "silu", "gelu", "identity"])
def test_calibration_computes_the_hidden_layer_as_the_kernel_does(activation, tmp_path):
    zeros = {"first_bias_rows": np.zeros((), np.float32), "second_bias_rows": np.zeros((), np.float32)}
    model = experts_model("dense", activation=activation, top_k=1, **zeros)
    node, stacks, _ = block_of(model, tmp_path)
    feeds = feeds_for(model, {"B": 1, "S": 1})
    x, first, second = feeds["input"][0], *(np.split(stack.read(), 4) for stack in stacks)
    want = session_of(model).run(None, feeds)[0][0] - x
    assert min(relative_error(want, activated(node, x @ a.T) @ b.T) for a, b in zip(first, second)) < 1e-5


def test_the_estimated_error_is_the_kernels(tmp_path):
    model = experts_model("dense", sizes=(64, 64))
    _, _, block = block_of(model, tmp_path)
    feeds = feeds_for(model, {"B": 4, "S": 100})
    (router,) = (onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == "router")
    block.see(0, feeds["input"])
    block.see(1, feeds["input"] @ router)
    block.estimate([BLOCKS_8[32]], rounds_activations=True)
    want, got = (session_of(one).run(None, feeds)[0] for one in (model, rewritten(model, quantize="int8").model))
    assert block.weight.choices[0].errors["weights"] == pytest.approx(np.square(got - want).sum(-1).mean(), rel=0.2)


def test_each_expert_is_rounded_for_its_own_tokens_and_a_rare_one_without_them(tmp_path):
    _, (first, second), block = block_of(experts_model("dense", top_k=1, sizes=(64, 32)), tmp_path)
    rng, scheme = np.random.default_rng(0), BLOCKS_4[32]
    # Each expert's tokens lie near a subspace of their own.
    bases = rng.standard_normal((4, 8, 64), np.float32) / 3
    counts = [600, 600, 600, FEWEST_ROWS - 1]

    def tokens(expert, count):
        return rng.standard_normal((count, 8), np.float32) @ bases[expert] + rng.random((count, 64), np.float32) / 20

    for expert, count in enumerate(counts):
        block.see(0, tokens(expert, count))
        block.see(1, np.tile(np.where(np.arange(4) == expert, 0, -np.inf), (count, 1)))
    block.estimate([scheme, BLOCKS_8[32]], rounds_activations=False)
    coarse, fine = (choice.errors["weights"] for choice in block.weight.choices)
    assert 50 * fine < coarse < 250 * fine
    assert block.weight.rows == sum(counts) // 4

    results = []
    for stack in (first, second):
        recipes = block.recipe(stack, scheme, tmp_path / "codes.npz"), nearest(stack, scheme)
        results.append([np.split(found, 4) for found in (stack.read(), *(restored(r.codes()) for r in recipes))])
        np.testing.assert_array_equal(results[-1][1][3], results[-1][2][3])
    for expert in range(3):
        rows = tokens(expert, 200)
        for exact, calibrated, plain in results:
            errors = [np.linalg.norm(rows @ (found[expert] - exact[expert]).T) for found in (calibrated, plain)]
            assert errors[0] < 0.95 * errors[1]
            rows = block._hidden(expert, rows @ exact[expert].T) if exact is results[0][0] else rows
