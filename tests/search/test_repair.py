"""A rewrite that proves wrong costs that rewrite, and an input that breaks an assumption is named as the cause."""

import numpy as np
import onnx
import pytest
from attention_graphs import MASKED, PROJECTED, REAL, block
from command import call, small
from harness import assert_same, codes, feeds_for, model_of
from small_graphs import graph
from storage_models import listing, save

from optimize_model import FusionOptions, OptionError, VerificationError, optimize
from optimize_model.graph.nodes import operands
from optimize_model.graph.rule import RuleSet
from optimize_model.passes import table


@pytest.fixture
def faulty_rule(monkeypatch):
    """Adds a rule that drops each Relu; with `required`, one that cannot be turned off."""

    def add(name="drop-relu", required=False):
        rules = RuleSet(table.SAVINGS)
        rules.on("Relu", name=name, required=required)(lambda g, node: g.Abs(operands(node)[0]))
        monkeypatch.setattr(table, "SAVINGS", rules)

    return add


def test_the_first_rewrite_that_breaks_a_model_is_named(tmp_path, faulty_rule):
    faulty_rule()
    (output := tmp_path / "out.onnx").write_bytes(b"old")
    with pytest.raises(VerificationError) as caught:
        optimize(small(), output, strict=True)
    assert str(caught.value).endswith("breaks it is drop-relu, at Relu 'y'; --disable drop-relu avoids it")
    assert output.read_bytes() == b"old" and listing(tmp_path) == ["out.onnx"]
    assert optimize(small(), options=FusionOptions(disable=["drop-relu"])).verification.status == "passed"


def test_a_remedy_is_promised_only_if_it_works(faulty_rule):
    faulty_rule()
    faulty_rule("its-twin")
    with pytest.raises(VerificationError, match="--disable drop-relu is not enough"):
        optimize(small(), strict=True)
    faulty_rule("lowering", required=True)
    with pytest.raises(VerificationError, match="every optional rewrite disabled, so try without --gelu-approximation"):
        optimize(small(), options=FusionOptions(gelu_approximation=True))


def test_a_wrong_rewrite_is_left_out_with_a_warning(tmp_path, faulty_rule):
    faulty_rule()
    source, output = save(small(), tmp_path / "in.onnx"), tmp_path / "out.onnx"
    assert call(source, output, "--strict").exit_code == 3 and not output.exists()
    outcome = call(source, output)
    assert outcome.exit_code == 0 and "warning: the rewrite drop-relu changed the results at Relu 'y'" in outcome.stderr
    assert [node.op_type for node in onnx.load(output).graph.node] == ["MatMul", "Relu"]
    assert_same(small(), onnx.load(output), [feeds_for(small(), {"B": 4})])


def test_it_is_kept_at_the_nodes_where_it_is_right(faulty_rule):
    faulty_rule()
    result = optimize(graph("float[B,8] x", "e = Exp(x); y = Relu(e); y2 = Relu(x)"))
    assert (result.after.operators, len(result.warnings)) == ({"Abs": 1, "Exp": 1, "Relu": 1}, 1)


def test_a_rule_that_is_wrong_again_and_again_is_left_out_everywhere(faulty_rule):
    faulty_rule()
    body = ";".join(f"a{index} = Add(x, W8); y{index} = Relu(a{index})" for index in range(6))
    result = optimize(graph("float[B,8] x", body))
    assert result.after.operators["Relu"] == 6 and result.verification.status == "passed"
    assert len(result.warnings) == 3 and "left out everywhere" in result.warnings[-1]


def test_a_rule_that_crashes_is_left_out_with_a_warning(monkeypatch):
    monkeypatch.delenv("OPTIMIZE_MODEL_STRICT_DRIVER")
    rules = RuleSet()
    rules.on("Relu", name="clumsy")(lambda g, node: node.inputs[5])
    monkeypatch.setattr(table, "SAVINGS", rules)
    (warning,) = optimize(small()).warnings
    assert warning.startswith("the rewrite clumsy crashed at Relu 'y' (IndexError")
    with pytest.raises(VerificationError, match="clumsy crashed"):
        optimize(small(), strict=True)


def test_one_name_for_two_sizes_is_named_as_the_cause(tmp_path):
    body = "s = Shape(b); n = Gather(s, 1); f = Cast<to=1>(n); y = Mul(a, f)"
    model = graph("float[B,S] a, float[B,S] b", body)
    np.savez(own := tmp_path / "own.npz", **(feeds := {"a": np.ones((1, 3), "f"), "b": np.ones((1, 9), "f")}))
    result = optimize(model, sample_inputs=own)
    assert "'S' is 3 in 'a' and 9 in 'b'" in result.warnings[0]
    assert_same(model, result.model, [feeds])
    with pytest.raises(VerificationError, match="axes with the same name are assumed to be equal"):
        optimize(model, sample_inputs=own, strict=True)


def test_an_integer_mask_of_other_numbers_is_named_as_the_cause(tmp_path):
    scores = REAL + "f = Cast<to=1>(attention_mask); u = Unsqueeze(f, [1, 2]); pad = Sub(1.0, u);"
    model = block(scores + "bias = Mul(pad, -1e4); s = Add(dots, bias);", inputs=MASKED, operands=PROJECTED)
    feeds = feeds_for(model, {"B": 1, "S": 3}) | {"attention_mask": np.array([[1, 2, 0]])}
    np.savez(own := tmp_path / "own.npz", **feeds)
    result = optimize(model, sample_inputs=own)
    assert "'attention_mask' has other values" in result.warnings[0] and result.attention.fused == 1
    assert_same(model, result.model, [feeds])


def test_an_input_that_contradicts_itself_is_said_to():
    body = "h = Relu(x) s = Shape(h) n = Gather(s, one) f = Cast<to=1>(n) y = Mul(h, f)"
    model = model_of(f"g (float[B,S] x) => (float[?,?] y) <float[1,7] h> {{ {body} }}", one=np.int64(1))
    result = optimize(model)
    assert "the input contradicts itself: its value_info gives 'h' the shape [1,7]" in result.warnings[0]
    assert_same(model, result.model, [feeds_for(model, {"B": 2, "S": 4})])
    assert optimize(model, config=result.config).model == result.model
    with pytest.raises(VerificationError, match="contradicts itself"):
        optimize(model, strict=True)


@pytest.mark.parametrize(("scale", "mode", "opset"), [(0.6, "nearest", 10), (1.5, "nearest", 11), (0.6, "linear", 11)])
def test_an_old_opset_is_raised_only_with_the_same_results(scale, mode, opset):
    model = graph("float[B,2,S,P] x", f'y = Resize<mode="{mode}">(x, [1.0, 1.0, 1.5, {scale}])', 10)
    result = optimize(model, verify=False)
    assert result.after.opset == opset
    assert_same(model, result.model, [feeds_for(model, {"B": 1, "S": 7, "P": 9})])
    if opset == 10:
        with pytest.raises(OptionError, match="--float16 cannot be applied"):
            optimize(model, options=FusionOptions(float16=True))


def swap_relu(program):
    for node in program.graph:
        if node.op_type == "Relu":
            node.op_type = "Abs"


@pytest.mark.parametrize(
    ("action", "code"), [(swap_relu, "rewrite-left-out"), (lambda program: {}["key"], "rewrite-crashed")]
)
def test_a_faulty_pass_over_the_whole_model_costs_that_pass(action, code, monkeypatch):
    monkeypatch.delenv("OPTIMIZE_MODEL_STRICT_DRIVER")
    monkeypatch.setattr(table.integers, "fuse_around_integers", action)
    result = optimize(small())
    assert (codes(result), result.config.disable) == ([code], ("integer-fusions",))
    assert result.model == optimize(small(), options=FusionOptions(disable=["integer-fusions"])).model
    with pytest.raises(VerificationError, match="integer-fusions"):
        optimize(small(), strict=True)


def test_a_repair_is_replayed_without_a_search(faulty_rule):
    faulty_rule()
    repaired = optimize(small())
    replayed = optimize(small(), config=repaired.config, strict=True)
    assert replayed.model == repaired.model and codes(replayed) == []
