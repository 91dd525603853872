"""The graphs are linear, so each weight's sensitivity can be worked out."""

import numpy as np
import pytest
from calibrating import calibration_of, weights_of
from harness import model_of

from optimize_model.measure.calibration.segments import LoadedSegment
from optimize_model.measure.calibration.sensitivity import _relative_energy

WIDTH = 32


def rows(count=3):
    return [{"x": np.random.default_rng(seed).normal(size=(1, 96, WIDTH)).astype(np.float32)} for seed in range(count)]


def residual_stack(depth):
    """With the sensitivity of each weight: the gain of its own layer, times that of all later ones."""
    rng, weights, body, expected, later = np.random.default_rng(0), {}, "h0 = Identity(x)", {}, np.eye(WIDTH)
    for at in reversed(range(depth)):
        gain, fade = 10 ** rng.uniform(-1, 1), rng.choice([0.5, 1.6])
        weight = rng.normal(size=(WIDTH, WIDTH)) * 0.05 / gain
        weights |= {f"w{at}": weight, f"g{at}": np.full(WIDTH, gain), f"f{at}": np.full(WIDTH, fade)}
        expected[f"w{at}"] = (gain * fade) ** 2 * np.square(later).sum() / WIDTH
        later = (np.eye(WIDTH) + weight * gain) * fade @ later
    for at in range(depth):  # A LeakyRelu of slope 1 keeps the gains out of the weights.
        body += f""" p{at} = MatMul(h{at}, w{at}) q{at} = LeakyRelu<alpha=1.0001>(p{at}) r{at} = Mul(q{at}, g{at})
            s{at} = Add(h{at}, r{at}) h{at + 1} = Mul(s{at}, f{at})"""
    text = f"g (float[B,S,{WIDTH}] x) => (float[B,S,{WIDTH}] h{depth}) {{ {body} }}"
    return model_of(text, **{name: array.astype(np.float32) for name, array in weights.items()}), expected


def test_merged_lanes_find_the_sensitivities_of_a_deep_stack_in_linear_time(tmp_path, monkeypatch):
    runs, run = [], LoadedSegment.run
    monkeypatch.setattr(LoadedSegment, "run", lambda *arguments: runs.append(1) or run(*arguments))
    (model, expected), counts = residual_stack(40), []
    found = weights_of(calibration_of(model, rows(), tmp_path, progress=counts.append))
    assert max(expected.values()) > 1e4 * min(expected.values())
    for kind in ("weights", "activations"):
        np.testing.assert_allclose([found[name].sensitivities[kind] for name in expected], [*expected.values()], 0.25)
    assert len(runs) < 10 * (3 + 2 * 22)  # Ten segments; a lane for each weight to the end would take twice as many.
    assert "run 30 of 30" in counts and counts[-1] == "segment 10 of 10"


def test_every_output_counts_even_one_that_an_early_segment_computes(tmp_path):
    chain = " ".join(f"t{at} = Tanh(h{at}) h{at + 1} = MatMul(t{at}, w{at})" for at in range(9))
    body = f"p = MatMul(x, side) q = LeakyRelu<alpha=1.0001>(p) early = Mul(q, three) h0 = Neg(x) {chain}"
    text = f"g (float[B,S,{WIDTH}] x) => (float[B,S,{WIDTH}] h9, float[B,S,{WIDTH}] early) {{ {body} }}"
    weights = dict.fromkeys(("side", *(f"w{at}" for at in range(9))), (WIDTH, WIDTH))
    found = weights_of(calibration_of(model_of(text, three=np.float32([3]), **weights), rows(), tmp_path))
    assert [found[name].sensitivities["weights"] for name in ("side", "w8")] == pytest.approx([9, 1], rel=0.1)


def test_errors_of_the_input_may_matter_less_than_those_of_the_weight(tmp_path):
    """As before a softmax: nearly all that the weight passes on is a shift of the whole row, which nothing reads."""
    weight = 1 + np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32) / 10
    body = "p = MatMul(x, w) m = ReduceMean(p, last) y = Sub(p, m)"
    model = model_of(f"g (float[B,S,{WIDTH}] x) => (float[B,S,{WIDTH}] y) {{ {body} }}", w=weight, last=np.int64([2]))
    found = weights_of(calibration_of(model, rows(), tmp_path))["w"].sensitivities
    assert (found["weights"], found["activations"]) == pytest.approx((0.97, 0.0096), rel=0.2)


def test_a_tied_table_has_a_sensitivity_for_each_use(tmp_path):
    body = "e = Gather(table, input_ids) h = LeakyRelu<alpha=1.0001>(e) t = Transpose(table) y = MatMul(h, t)"
    table = np.random.default_rng(0).normal(size=(50, WIDTH)).astype(np.float32)
    model = model_of(f"g (int64[B,S] input_ids) => (float[B,S,50] y) {{ {body} }}", table=table)
    found = weights_of(calibration_of(model, [{"input_ids": np.arange(200)[None] % 50}], tmp_path))["table"]
    assert (found.sensitivities["lookups"], found.sensitivities["weights"]) == pytest.approx((50, 1), rel=0.15)


def test_a_weight_whose_noise_changes_a_shape_matters_most(tmp_path):
    body = "p = MatMul(x, counted) r = Relu(p) n = NonZero(r) y = Cast<to=1>(n) t = Tanh(x) z = MatMul(t, plain)"
    text = f"g (float[B,S,{WIDTH}] x) => (float[3,N] y, float[B,S,{WIDTH}] z) {{ {body} }}"
    found = weights_of(calibration_of(model_of(text, counted=(WIDTH, WIDTH), plain=(WIDTH, WIDTH)), rows(), tmp_path))
    assert found["counted"].sensitivities["weights"] > 10 * found["plain"].sensitivities["weights"] > 0


def test_a_lanes_size_is_relative_to_each_row_so_that_a_huge_first_token_does_not_decide_it():
    exact = np.ones((1, 10, WIDTH), np.float32) * np.float32([1000] + [1] * 9)[:, None]
    assert _relative_energy(np.full_like(exact, 0.1), exact) == pytest.approx(0.009, rel=0.01)
