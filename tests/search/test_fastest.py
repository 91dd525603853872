import json

import numpy as np
import onnx
import pytest
from command import call, refusal, reported, small
from data_files import export, text_file, translator, with_words
from harness import codes, model_of
from storage_models import save

from optimize_model import FusionOptions, optimize
from optimize_model.measure.loss import Measurement
from optimize_model.measure.timing import Stopwatch
from optimize_model.progress import OutOfTime, TimeLimit
from optimize_model.runtime.process import OutOfMemory
from optimize_model.search import contest, tuning
from optimize_model.search.candidate import Candidate

BERT = "bert-optimum-eager-op14"


@pytest.fixture
def clock(monkeypatch):
    """An exact model takes 100 ms, and each of these options changes that by its value."""
    costs = {"quantize": -50, "remove_padding": -20}

    def timer(candidate, files):
        config = candidate.builds[-1].config
        return lambda: 100 + sum(cost for name, cost in costs.items() if files and getattr(config, name))

    monkeypatch.setattr(contest, "timer", timer)
    monkeypatch.setattr(Stopwatch, "label", "a clock")
    monkeypatch.setattr(tuning, "_is_worth_tuning", lambda build: False)
    return costs


@pytest.fixture
def encoder(tmp_path):
    model = export(tmp_path / "export", BERT)
    with_words(model.parent)
    return model


def outcomes(result):
    return {trial.name: trial.outcome for trial in result.search.trials}


def test_the_fastest_within_the_bound_is_shipped_with_its_interface_and_replayed(clock, encoder, tmp_path):
    stored, plot = tmp_path / "report.json", tmp_path / "plot.svg"
    result = optimize(encoder, first := tmp_path / "first.onnx", fastest=True, report=stored, plot=plot)
    assert outcomes(result)["int8"] == "shipped" and result.timing.ratio == 2
    assert 0 < result.accuracy.loss <= 0.003 and result.search.bounds == [f"{result.accuracy.measure} 0.003"]
    assert outcomes(result)["with --remove-padding"] == "offered" and list(result.changes) == ["--quantize"]
    assert "faster-with-flag" in codes(result) and onnx.load(first).graph.input == onnx.load(encoder).graph.input
    assert "int8" in plot.read_text()
    optimize(encoder, again := tmp_path / "again.onnx", config=stored, verify=False)
    assert again.read_bytes() == first.read_bytes()


def test_a_form_that_is_no_faster_is_not_taken(clock, encoder):
    clock["quantize"] = -1
    result = optimize(encoder, fastest=True, verify=False)
    assert (outcomes(result)["exact"], result.changes) == ("shipped", {})


def test_a_form_that_fails_is_named_with_its_cause(clock, encoder, monkeypatch):
    def loss(self, split):
        raise OutOfMemory("ONNX Runtime ran out of memory")

    monkeypatch.setattr(Candidate, "loss", loss)
    result = optimize(encoder, fastest=True, verify=False)
    assert outcomes(result)["exact"] == "shipped"
    assert result.notes.count("a form that --fastest tried failed: ONNX Runtime ran out of memory") == 1


def test_a_bound_alone_searches_and_holds(clock, encoder):
    clock["calibrated"] = 60
    result = optimize(encoder, max_loss=1e-9, verify=False)
    assert (outcomes(result)["int8"], outcomes(result)["exact"]) == ("too lossy", "shipped")


def test_a_winner_that_misses_on_the_held_out_data_gives_way(clock, encoder, monkeypatch):
    monkeypatch.setattr(Measurement, "miss", lambda self, max_loss=None: "too much")
    result = optimize(encoder, fastest=True, verify=False)
    assert outcomes(result)["exact"] == "shipped" and "fastest-missed" in codes(result) and not result.changes


def test_a_form_that_only_chance_puts_in_doubt_is_judged_on_more_data(clock, encoder, monkeypatch):
    asked, loss = [], Candidate.loss
    monkeypatch.setattr(Candidate, "loss", lambda self, split: asked.append(split) or loss(self, split))
    monkeypatch.setattr(
        Measurement, "cautious_share", lambda self, max_loss=None: 1.2 if asked[-1] == "validation" else 0.9
    )
    found = outcomes(optimize(encoder, fastest=True, verify=False))
    assert found["int8"] == "shipped" and "int8, calibrated" not in found
    assert asked[:2] == ["validation", "calibration"] and asked[-1] == "held-out"


def test_without_real_inputs_it_stays_exact(clock):
    result = optimize(small(), fastest=True)
    assert outcomes(result) == {"exact": "shipped"} and "fastest-needs-data" in codes(result)


@pytest.mark.parametrize("option", ["gelu_approximation", "float16_io"])
def test_a_lossy_flag_that_misses_the_bound_is_left_out_with_a_warning(clock, encoder, option):
    options = FusionOptions(**{option: True}, disable=["quantize"])
    result = optimize(encoder, fastest=True, max_loss=1e-15, options=options, verify=False)
    assert outcomes(result)["exact"] == "shipped" and not result.changes and "flag-not-taken" in codes(result)


def test_a_lossy_flag_within_the_bound_is_kept(clock, encoder):
    result = optimize(encoder, fastest=True, options=FusionOptions(gelu_approximation=True), verify=False)
    assert result.changes.keys() == {"--quantize", "--gelu-approximation"} and "flag-not-taken" not in codes(result)


@pytest.mark.parametrize(("target", "name"), [("web", "quantize"), ("cuda", "float16")])
def test_a_disabled_form_is_not_tried(clock, encoder, target, name, no_gpu):
    result = optimize(encoder, fastest=True, target=target, options=FusionOptions(disable=[name]), verify=False)
    assert outcomes(result) == {"exact": "shipped"}


def test_a_draft_does_not_speculate_itself(clock, tmp_path):
    model, draft = (export(tmp_path / name, "llama-optimum-sdpa-op18", eos_token_id=1) for name in ("model", "draft"))
    arguments = {"options": FusionOptions(genai=True), "draft": draft, "data": text_file(tmp_path), "verify": False}
    result = optimize(model, tmp_path / "chat", fastest=True, time_limit=1e-9, **arguments)
    assert [result.models[str(path)].config.speculate for path in (model, draft)] == [True, False]


def test_convolutions_are_calibrated_though_plain_int8_is_within_the_bound(clock):
    clock["calibrated"] = -30
    model = model_of("g (float[B,64,8,8] x) => (float[B,128,6,6] y) { y = Conv(x, w) }", w=(128, 64, 3, 3))
    data = [{"x": x} for x in np.random.default_rng(0).standard_normal((32, 1, 64, 8, 8), np.float32)]
    assert "QLinearConv" in optimize(model, max_loss=0.1, data=data, verify=False).after.operators


def test_a_pooling_that_masks_lets_the_padding_go(clock, encoder):
    (encoder.parent / "1_Pooling").mkdir()
    (encoder.parent / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    (encoder.parent / "modules.json").write_text("[]")
    assert "--remove-padding" in optimize(encoder, fastest=True, verify=False).changes


def test_the_time_limit_delivers_the_best_so_far(clock, encoder, monkeypatch):
    trials = []

    def check(limit):
        if limit._seconds and sum("trying" in title for title in trials) > 2:
            raise OutOfTime

    assert outcomes(optimize(encoder, fastest=True, time_limit=1e-9, verify=False)) == {"exact": "shipped"}
    monkeypatch.setattr(TimeLimit, "check", check)
    result = optimize(encoder, fastest=True, time_limit=5, progress=trials.append)
    assert outcomes(result)["int8"] == "shipped" and "time-limit" in codes(result)
    assert result.verification.status == "passed"


def test_the_graphs_of_a_folder_are_searched_as_one_job(clock, tmp_path):
    folder = translator(tmp_path / "export")
    result = optimize(folder, max_loss=0.1, data=text_file(tmp_path), verify=False)
    assert [found.config.quantize for found in result.models.values()] == ["int8", "int8"]


@pytest.mark.parametrize(("target", "flag"), [("cuda", "--float16"), ("web", "--quantize")])
def test_a_target_that_cannot_be_timed_takes_what_is_within_the_bound(encoder, target, flag, no_gpu, monkeypatch):
    monkeypatch.setattr("optimize_model.measure.timing.has_gpu", lambda: False)
    result = optimize(encoder, fastest=True, target=target, verify=False)
    assert list(result.changes) == [flag] and "not-timed" in codes(result)


def test_int4_is_not_taken_untimed(tmp_path):
    model = export(tmp_path / "export", "llama-optimum-sdpa-op18", eos_token_id=1)
    result = optimize(model, target="web", max_loss=1, data=text_file(tmp_path), verify=False)
    assert result.config.quantize == "int8"


def test_a_genai_folder_is_timed_for_real_and_speculates(tmp_path, monkeypatch):
    monkeypatch.setattr("optimize_model.measure.timing._MAX_ROUNDS", 3)
    source = export(tmp_path / "export", "llama-optimum-sdpa-op18", eos_token_id=1).parent
    flags = "--genai", "--fastest", "--no-verify", "--time-limit", 1e-9, "--data", text_file(tmp_path)
    (entry,) = reported(tmp_path, source, tmp_path / "chat", *flags)["models"]
    assert entry["result"]["config"]["speculate"] and entry["result"]["timing"]["ratio"] > 0


def test_a_plain_run_ends_with_what_fastest_may_gain(encoder, tmp_path):
    assert call(encoder, "--dry-run", "--no-verify").stdout.splitlines()[-1].startswith("next: --fastest is likely")
    assert "--fastest --data" in call(save(small(), tmp_path / "m.onnx"), "--dry-run").stdout
    assert "--fastest --data" in call(tmp_path / "m.onnx", "--dry-run", "--no-verify", "--target", "cuda").stdout
    assert "next:" not in call(encoder, "--dry-run", "--no-verify", "--float16").stdout
    assert "pass that too" in refusal(call(encoder, "--dry-run", "--plot", "p.svg"), 2)
    assert "end its name" in refusal(call(encoder, "--dry-run", "--fastest", "--plot", encoder), 2)


def test_a_form_that_changes_nothing_is_not_shipped_as_one(clock, encoder):
    result = optimize(encoder, fastest=True, options=FusionOptions(keep_float=["*"]), verify=False)
    assert outcomes(result)["exact"] == "shipped" and "int8" not in outcomes(result) and not result.changes


@pytest.mark.parametrize(("slowdown", "shipped"), [(0, ("int8", True)), (30, (None, False))])
def test_the_int8_kv_cache_stays_unless_it_needs_much_slower_weights(clock, slowdown, shipped, tmp_path, monkeypatch):
    def loss(self, rival):
        config = rival.builds[-1].config
        return (0.1, 2.0) if config.kv_cache and not config.calibrated else (0.01, 0.9)

    clock["calibrated"] = slowdown
    monkeypatch.setattr(contest.Contest, "_loss", loss)
    monkeypatch.setattr("optimize_model.search.levels.cheapest", lambda best, share: best)
    monkeypatch.setattr(Measurement, "miss", lambda self, max_loss=None: None)
    source = export(tmp_path / "export", "llama-optimum-sdpa-op18", eos_token_id=1).parent
    options, data = FusionOptions(genai=True), text_file(tmp_path)
    config = optimize(source, tmp_path / "chat", options=options, fastest=True, data=data, verify=False).config
    assert (config.kv_cache, config.calibrated) == shipped


@pytest.mark.parametrize("weights", [{"quantize": "int4"}, {"disable": ["quantize"]}])
def test_the_int8_kv_cache_is_tried_whatever_the_weights(clock, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(contest.Contest, "_loss", lambda self, rival: (0.001, 0.1))
    monkeypatch.setattr("optimize_model.search.levels.cheapest", lambda best, share: best)
    monkeypatch.setattr(Measurement, "miss", lambda self, max_loss=None: None)
    source = export(tmp_path / "export", "llama-optimum-sdpa-op18", eos_token_id=1, num_beams=2).parent
    options, data = FusionOptions(genai=True, kv_cache="int8", **weights), text_file(tmp_path)
    result = optimize(source, tmp_path / "chat", options=options, fastest=True, data=data, verify=False)
    assert (result.config.kv_cache, result.config.quantize) == ("int8", weights.get("quantize"))
    assert "--speculate" not in result.changes  # GenAI does not speculate with beams
