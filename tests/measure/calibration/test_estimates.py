"""Each choice is built and run on unseen rows: it must lose what was estimated, and less than nearest rounding."""

import tracemalloc

import numpy as np
import pytest
from calibrating import calibration_of, correlated, quantized, squared_error, weights_of
from harness import model_of, session_of

from optimize_model.measure.calibration import observer
from optimize_model.passes.quantize import rounding
from optimize_model.passes.quantize.recipes import nearest, recipe_key
from optimize_model.passes.quantize.schemes import Scheme

DEPTH = 128
LOUD = np.where(np.arange(DEPTH) % 43, 1, 30).astype(np.float32)
PRODUCT = f"g (float[B,S,{DEPTH}] x) => (float[B,S,N] y) {{ y = MatMul(x, w) }}"


def loss(model, recipes, feeds):
    want, got = ({"y": session_of(side).run(None, feeds)[0]} for side in (model, quantized(model, recipes)))
    return squared_error(feeds, want, got)


def most_accurate(monkeypatch, folder, model, feeds, name):
    """The recipes and the estimate of the best choice with that scheme."""
    scheme = Scheme.parse(name)
    monkeypatch.setattr(observer, "offered_schemes", lambda *_: [scheme])
    calibration = calibration_of(model, feeds, folder, scheme.bits)
    (weight,) = weights_of(calibration).values()
    choice, (matrix,) = min(weight.choices, key=weight.loss), weight.matrices
    return matrix, {recipe_key(matrix): calibration._rounder.recipe(weight, matrix, choice)}, weight.loss(choice)


@pytest.mark.parametrize(
    "name",
    [
        "int8-batch",
        "int8-token",
        "int8-token-rotated32",
        "int8-block32",
        "int4-block32",
        "int4-block64-asymmetric-rotated32",
    ],
)
def test_a_product_loses_what_was_estimated(tmp_path, monkeypatch, name):
    model = model_of(PRODUCT, w=np.random.default_rng(1).standard_t(5, (DEPTH, 96)).astype(np.float32) / LOUD[:, None])
    *seen, unseen = ({"x": ((correlated(512, DEPTH, seed) + 2) * LOUD)[None]} for seed in range(1, 4))
    _, recipes, estimate = most_accurate(monkeypatch, tmp_path, model, seen, name)
    assert 0.65 < loss(model, recipes, unseen) / estimate < 1.3


@pytest.mark.parametrize("name", ["int4-block32", "int4-block32-asymmetric-rotated32"])
def test_a_products_errors_cancel_on_unseen_inputs(tmp_path, monkeypatch, name):
    model = model_of(PRODUCT, w=(DEPTH, 96))
    *seen, unseen = ({"x": correlated(512, DEPTH, seed)[None]} for seed in range(1, 4))
    matrix, recipes, _ = most_accurate(monkeypatch, tmp_path, model, seen, name)
    plain = {recipe_key(matrix): nearest(matrix, Scheme.parse(name))}
    assert loss(model, recipes, unseen) < 0.5 * loss(model, plain, unseen)


def test_a_few_loud_channels_among_many_are_not_missed(tmp_path, monkeypatch):
    weight = np.random.default_rng(0).normal(size=(DEPTH, 2000)).astype(np.float32)
    weight[:, [3, 1234]] *= 100
    *seen, unseen = ({"x": correlated(512, DEPTH, seed)[None]} for seed in range(1, 4))
    _, recipes, estimate = most_accurate(
        monkeypatch, tmp_path, model := model_of(PRODUCT, w=weight), seen, "int8-token"
    )
    assert 0.65 < loss(model, recipes, unseen) / estimate < 1.3


def test_small_values_that_all_round_to_zero_count_for_more_than_their_size(tmp_path):
    """As after a GELU: each row has one spike, and the rest lies within half a step of 0, on one side or on both."""
    errors = []
    for low in (0, -0.1):
        rows = np.random.default_rng(0).uniform(low, 0.1, (1, 512, DEPTH)).astype(np.float32)
        rows[0, np.arange(512), np.arange(512) % DEPTH] = 30
        (weight,) = weights_of(calibration_of(model_of(PRODUCT, w=(DEPTH, 96)), [{"x": rows}], tmp_path)).values()
        errors += [c.errors["activations"] for c in weight.choices if c.scheme.name == "int8-token" and not c.smoothing]
    assert errors[0] > 10 * errors[1]


def test_a_rotation_is_known_to_tame_spikes_that_no_smoothing_can(tmp_path, monkeypatch):
    model, estimates = model_of(PRODUCT, w=(DEPTH, 96)), []
    *seen, unseen = (
        {"x": np.random.default_rng(seed).normal(size=(1, 512, DEPTH)).astype(np.float32)} for seed in range(3)
    )
    for feeds in (*seen, unseen):
        feeds["x"][0, np.arange(512), np.arange(512) % DEPTH] = 30
    for name in ("int8-token", "int8-token-rotated32"):
        _, recipes, estimate = most_accurate(monkeypatch, tmp_path, model, seen, name)
        assert 0.65 < loss(model, recipes, unseen) / estimate < 1.3
        estimates.append(estimate)
    assert estimates[1] < estimates[0] / 3


@pytest.mark.parametrize("name", ["int8-batch", "int4-block32-asymmetric-rotated32"])
def test_a_tied_tables_lookups_lose_what_was_estimated(tmp_path, monkeypatch, name):
    text = f"""g (int64[B,S] input_ids, float[B,S,{DEPTH}] x) => (float[B,S,{DEPTH}] y, float[B,S,200] z) {{
        y = Gather(table, input_ids) t = Transpose(table) p = MatMul(x, t) r = Abs(p) z = Mul(r, quiet) }}"""
    model = model_of(text, table=(200, DEPTH), quiet=np.float32([1e-4]))
    feeds = {"input_ids": np.arange(200)[None], "x": np.random.default_rng(0).normal(size=(1, 200, DEPTH)).astype("f")}
    _, recipes, estimate = most_accurate(monkeypatch, tmp_path, model, [feeds], name)
    assert 0.65 < loss(model, recipes, feeds) / estimate < 1.5


def test_a_convolution_loses_what_was_estimated_and_its_errors_cancel(tmp_path, monkeypatch):
    text = f"g (float[B,{DEPTH},H,W] x) => (float[B,96,H,W] y) {{ y = Conv(x, w) }}"
    model = model_of(text, w=(96, DEPTH, 1, 1))
    *seen, unseen = ({"x": (correlated(576, DEPTH, seed) * LOUD).T.reshape(1, -1, 24, 24)} for seed in range(1, 4))
    matrix, recipes, estimate = most_accurate(
        monkeypatch, tmp_path, model, seen, "int8-batch"
    )  # only products read the name
    assert 0.65 < loss(model, recipes, unseen) / estimate < 1.3
    (recipe,) = recipes.values()
    (codes, scales, _), (before, _) = recipe.codes(), recipe.ranges
    exact = matrix.read() * before.scales
    levels = unseen["x"].reshape(DEPTH, -1) / before.scales[:, None]
    compensated, plain = (np.square((c * scales - exact) @ levels).sum() for c in (codes, np.rint(exact / scales)))
    assert compensated < 0.5 * plain


@pytest.mark.parametrize(("padding", "activations"), [(1, "batch"), (300, "token")])
def test_one_range_for_a_batch_is_chosen_only_if_its_padding_is_harmless(tmp_path, padding, activations):
    feeds = [{"x": np.random.default_rng(seed).uniform(-1, 1, (1, 64, DEPTH)).astype(np.float32)} for seed in range(3)]
    padded = {"x": feeds[0]["x"] * np.where(np.arange(64) < 50, 1, padding).astype(np.float32)[:, None]}
    allocation = calibration_of(model_of(PRODUCT, w=(DEPTH, 512)), feeds, tmp_path, padded=[padded]).allocation
    (choice,) = allocation.choices(allocation.balanced(negligible=0.1)).values()
    assert choice.scheme.activations == activations


def test_rounding_makes_no_float_copy_of_a_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "_WEIGHTS_AT_ONCE", 1 << 16)
    words, feeds = 20_000, [{"x": correlated(4, DEPTH, 1)[None]}]
    calibration = calibration_of(model_of(PRODUCT, w=(DEPTH, words)), feeds, tmp_path)
    tracemalloc.start()
    calibration.recipes(0, lambda text: None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * DEPTH * words
