import numpy as np
import pytest
from calibrating import correlated
from data_files import archives
from harness import codes, model_of, session_of

from optimize_model import optimize
from optimize_model.config import Config
from optimize_model.measure.calibration import Probes, order_neurons
from optimize_model.measure.calibration.neurons import drops
from optimize_model.measure.timing import Stopwatch
from optimize_model.models.roles import read_signature
from optimize_model.passes.actions import Actions
from optimize_model.passes.prune.neurons import find_feed_forwards
from optimize_model.passes.rewriting import before_quantizing, rewrite_model
from optimize_model.runtime.feeds import Sample
from optimize_model.search import contest, tuning
from optimize_model.storage import load_model, stage

PLAIN = "p = MatMul(x, up) q = Add(p, bias) h = Relu(q)"
GATED = "p = MatMul(x, up) s = Sigmoid(p) t = Mul(p, s) g = MatMul(x, gate) u = Add(g, bias) h = Mul(t, u)"


def block(hidden=PLAIN, outputs="", tail="y = MatMul(h, down)", result="float[B,S,32] y"):
    """Its 256 neurons are four copies of 64."""
    rng = np.random.default_rng(0)
    up, gate, bias = (np.tile(rng.normal(size=(rows, 64)), 4).astype(np.float32) / 4 for rows in (32, 32, 1))
    text = f"g (float[B,S,32] x) => ({result}{outputs}) {{ {hidden} {tail} }}"
    return model_of(text, up=up, gate=gate, bias=bias[0] + 1, down=(256, 32), head=(32, 4), axis=np.int64([1]))


def program_of(model, **options):
    loaded = load_model(model)
    return before_quantizing(loaded, Actions(Config(quantize="int8", **options), read_signature(loaded)))


def rows(seed, batch=1, length=600):
    return {"x": np.random.default_rng(seed).normal(size=(batch, length, 32)).astype(np.float32)}


def narrowed(model, share, folder):
    samples = [Sample("sample", rows(seed)) for seed in range(4)]
    probes = Probes(samples[:1], ["y"], lambda feeds, want, got: np.square(want["y"] - got["y"]).mean())
    narrowings = order_neurons(program_of(model), samples, probes, folder, lambda _: lambda _: None).narrowings(share)
    loaded = load_model(model)
    result = rewrite_model(loaded, Actions(Config(), read_signature(loaded), narrowings=narrowings))
    with stage(result.model, None) as staged:
        return staged.to_proto(), narrowings


@pytest.mark.parametrize("hidden", [PLAIN, GATED], ids=["plain", "gated"])
def test_the_kept_neurons_stand_in_for_their_copies(tmp_path, hidden):
    after, narrowings = narrowed(model := block(hidden), 0.5, tmp_path)
    assert [len(narrowing.kept) for narrowing in narrowings.values()] == [128]
    assert max(max(tensor.dims, default=0) for tensor in after.graph.initializer) == 128
    for feeds in (rows(10, 1, 1), rows(11, 3, 7)):
        want, got = (session_of(side).run(None, feeds)[0] for side in (model, after))
        assert np.linalg.norm(want - got) < 0.05 * np.linalg.norm(want)


def test_neurons_go_where_they_matter_least(tmp_path):
    rng, blocks = (
        np.random.default_rng(0),
        " ".join(
            f"p{n} = MatMul(x, up{n}) h{n} = Relu(p{n}) d{n} = MatMul(h{n}, down{n}) a{n} = Abs(d{n})" for n in "AB"
        ),
    )
    weights = {f"up{n}": (32, 128) for n in "AB"} | {f"down{n}": (128, 32) for n in "AB"}
    text = f"g (float[B,S,32] x) => (float[B,S,32] y) {{ {blocks} quiet = Mul(aB, little) y = Add(aA, quiet) }}"
    after, _ = narrowed(model_of(text, little=np.float32([rng.random() / 20]), **weights), 0.25, tmp_path)
    assert [tuple(tensor.dims) for tensor in after.graph.initializer if tensor.name == "upA"] == [(32, 128)]
    assert (64, 32) in [tuple(tensor.dims) for tensor in after.graph.initializer]


def test_each_steps_error_is_that_of_a_least_squares_fit():
    hidden, weight = correlated(2000, 128, 1).astype(float), np.random.default_rng(2).normal(size=(128, 8))
    left, total = np.arange(128), 0.0
    for gone, error in drops(hidden.T @ hidden / len(hidden), weight):
        left, total = np.setdiff1d(left, gone), total + error
        assert total == pytest.approx(np.linalg.lstsq(hidden[:, left], hidden @ weight)[1].sum() / len(hidden), 1e-4)
    assert len(left) == 32


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"outputs": ", float[B,S,256] h"}, {}),
        ({"hidden": f"{PLAIN} z = Neg(q)", "outputs": ", float[B,S,256] z"}, {}),
        ({"hidden": "p = MatMul(x, up) h = Softmax(p)"}, {}),
        ({"hidden": "p = MatMul(x, up) m = ReduceMax<keepdims=1>(p) h = Div(p, m)"}, {}),
        ({"hidden": f"{PLAIN} n = Neg(x) z = MatMul(n, up)", "outputs": ", float[B,S,256] z"}, {}),
        ({}, {"keep_float": ["down"]}),
    ],
    ids=["an output", "another reader", "a softmax", "a reduction", "a shared weight", "exempt"],
)
def test_neurons_that_are_not_alone_stay(arguments, options):
    assert find_feed_forwards(program_of(block())) and not find_feed_forwards(program_of(block(**arguments), **options))


def test_fastest_drops_neurons_within_the_users_bound_and_replays_it(tmp_path, monkeypatch):
    def timer(candidate, files):
        config = candidate.builds[-1].config
        return lambda: 200 - bool(files) * (100 * bool(config.quantize) + config.dropped_neurons)

    monkeypatch.setattr(contest, "timer", timer)
    monkeypatch.setattr(Stopwatch, "label", "a clock")
    monkeypatch.setattr(tuning, "_is_worth_tuning", lambda build: False)
    tail = "d = MatMul(h, down) t = Tanh(d) logits = MatMul(t, head)"
    model = block(tail=tail, result="float[B,S,4] logits")
    data = archives(tmp_path / "data", [rows(seed, 1, 200) for seed in range(16)])
    report, first, again = (tmp_path / name for name in ("report.json", "first.onnx", "again.onnx"))
    result = optimize(model, first, data=data, max_loss=0.04, report=report)
    outcomes = {trial.name: trial.outcome for trial in result.search.trials}
    assert outcomes["int8, 70% fewer neurons"] == "too lossy" and "neurons-dropped" in codes(result)
    assert result.verification.status == "passed" and result.accuracy.loss <= 0.04
    optimize(model, again, data=data, config=report, verify=False)
    assert again.read_bytes() == first.read_bytes()
