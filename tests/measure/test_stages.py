"""Models whose outputs differ between any two runs that round differently."""

import numpy as np
import pytest
from harness import model_of, verify
from small_graphs import graph

from optimize_model import optimize
from optimize_model.graph.rule import RuleSet
from optimize_model.measure.sameness import Comparison
from optimize_model.models.roles import read_signature
from optimize_model.passes import table
from optimize_model.storage import load_model

# A norm that is fused, a phase that magnifies its rounding, and more work after that.
CHAOTIC = """m = ReduceMean(x, [-1]); c = Sub(x, m); q = Mul(c, c); v = ReduceMean(q, [-1]); e = Add(v, 1e-5)
    r = Sqrt(e); n = Div(c, r); phase = Mul(n, 1e7); wave = Sin(phase); p = MatMul(wave, W16x16); y = Relu(p)"""


def test_a_chaotic_model_is_compared_stage_by_stage():
    result = optimize(graph("float[B,S,16] x", CHAOTIC), strict=True)
    assert result.after.operators["LayerNormalization"] == 1 and result.verification.status == "passed"
    assert "the original is chaotic" in result.verification.reason and "not compared" not in result.verification.reason


@pytest.mark.parametrize("operator", ["Relu", "Mul"], ids=["after the chaos", "before it"])
def test_chaos_hides_no_wrong_rewrite(operator, monkeypatch):
    rules = RuleSet()
    rules.on(operator, "LayerNormalization" if operator == "Mul" else "Relu", name="wrong")(
        lambda g, node: g.Abs(node.inputs[0])
    )
    monkeypatch.setattr(table, "SAVINGS", rules)
    result = optimize(graph("float[B,S,16] x", CHAOTIC))
    assert "Abs" not in result.after.operators and "the rewrite wrong" in result.warnings[0]


@pytest.mark.parametrize("select", ["y = ArgMax<axis=1>(s)", "top, y = TopK(s, one)"])
@pytest.mark.parametrize(("tilt", "status"), [(1e-6, "passed"), (1e-2, "failed")])
def test_a_flip_at_a_near_tie_is_no_difference(select, tilt, status):
    def model(gains):
        text = f"g (float[B,1] x) => (int64[B,1] y) <float[B,2] s> {{ a = Abs(x) s = Mul(a, gains) {select} }}"
        return model_of(text, gains=np.float32(gains), one=np.array([1]))

    original = model([1 + tilt, 1])
    verdict = verify(original, model([1, 1 + tilt]), read_signature(load_model(original)), Comparison())
    assert verdict.status == status and ("near-tie" in verdict.reason) == (status == "passed")


def test_a_state_of_fixed_size_does_not_pin_the_past():
    inputs = "float[B,4,S,8] x, int64[B,T] attention_mask, float[B,9,3] past_conv, float[B,4,P,8] past_key"
    outputs = "float[B,9,3] present_conv, float[B,4,T,8] present_key"
    model = model_of(
        f"g ({inputs}) => ({outputs}) {{ present_conv = Neg(past_conv) present_key = Concat<axis=2>(past_key, x) }}"
    )
    assert optimize(model).verification.samples > 12
