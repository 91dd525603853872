import numpy as np
import pytest

from optimize_model.passes.quantize.rounding import Compensation, round_weights, scale_type
from optimize_model.passes.quantize.schemes import BLOCKS_4, BLOCKS_8, PER_BATCH, Scheme

SCHEMES = [PER_BATCH, BLOCKS_8[16], BLOCKS_4[32], Scheme(4, "block", 32, symmetric=False)]


def restored(rounded, scheme):
    block, depth = scheme.block or rounded.codes.shape[1], rounded.codes.shape[1]
    zero_points = 0 if rounded.zero_points is None else rounded.zero_points.repeat(block, axis=1)[:, :depth]
    return (rounded.codes - np.float32(zero_points)) * rounded.scales.repeat(block, axis=1)[:, :depth]


def correlated(rows, depth, seed):
    mixing = np.random.default_rng(0).normal(size=(depth, depth)) * np.logspace(0, -2, depth)[:, None]
    return np.random.default_rng(seed).normal(size=(rows, depth)) @ mixing


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("depth", [64, 77])
def test_compensation_halves_the_error_on_unseen_inputs(scheme, depth):
    weights = np.random.default_rng(5).normal(size=(48, depth))
    seen, unseen = (correlated(1000, depth, seed) for seed in (1, 2))
    nearest, compensated = (
        np.square(unseen @ (restored(round_weights(weights, scheme, np.float32, how), scheme) - weights).T).sum()
        for how in (None, Compensation.of(seen.T @ seen, seen.std(axis=0)))
    )
    assert compensated < nearest / 2


@pytest.mark.parametrize("seed", range(4))
def test_neighbouring_products_cannot_saturate_without_vnni(seed):
    inputs, weights = correlated(200, 40, seed), 1 + np.random.default_rng(seed).normal(size=(64, 40)) * seed / 50
    for compensation in (None, Compensation.of(inputs.T @ inputs, inputs.std(axis=0))):
        codes = round_weights(weights, PER_BATCH, np.float32, compensation).codes.astype(int)
        assert 2**14 < 255 * np.abs(codes[:, ::2] + codes[:, 1::2]).max() < 2**15


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_weights_of_any_size_and_dead_inputs(scheme, size):
    weights = (np.random.default_rng(0).normal(size=(20, 32)) * size).astype(np.float32)
    weights[3] = 0
    rounded = round_weights(
        weights, scheme, scale_type(weights, scheme), Compensation.of(np.zeros((32, 32)), np.zeros(32))
    )
    assert np.abs(restored(rounded, scheme) - weights).max() < np.abs(weights).max() / (4 if scheme.bits == 4 else 64)
    assert not restored(rounded, scheme)[3].any()


@pytest.mark.parametrize("scheme", SCHEMES[2:], ids=str)
def test_the_search_for_scales_beats_the_plain_range_and_spares_the_inputs_that_matter(scheme):
    weights, importance = np.random.default_rng(0).normal(size=(400, 64)).astype(np.float32), np.arange(64) % 8 == 0
    plain, even, weighed = (
        np.square(restored(rounded, scheme) - weights)
        for rounded in (
            round_weights(weights, scheme, np.float32, None, np.zeros(64)),  # All scales tie, and the first one wins.
            round_weights(weights, scheme, np.float32),
            round_weights(weights, scheme, np.float32, None, importance + 1e-3),
        )
    )
    assert even.mean() < 0.95 * plain.mean() and even.mean() < (0.007 if scheme.symmetric else 0.0063)
    assert weighed[:, importance].mean() < 0.8 * even[:, importance].mean()


def test_damping_keeps_compensation_from_fitting_a_few_rows():
    weights, seen = np.random.default_rng(0).normal(size=(64, 128)), np.random.default_rng(1).normal(size=(100, 128))
    plain, compensated = (
        np.square(restored(round_weights(weights, BLOCKS_4[32], np.float32, how), BLOCKS_4[32]) - weights).sum()
        for how in (None, Compensation.of(seen.T @ seen, np.zeros(128)))
    )
    assert compensated < 1.6 * plain


def test_a_large_mean_does_not_damp_what_is_known_of_the_rest():
    weights, scheme, rows = np.random.default_rng(0).normal(size=(64, 64)), BLOCKS_4[32], correlated(500, 64, 1) + 30
    errors = []
    for variances in (None, rows.var(axis=0)):
        compensation = Compensation.of(rows.T @ rows / len(rows), np.zeros(64), variances)
        error = restored(round_weights(weights, scheme, np.float32, compensation), scheme) - weights
        errors.append(np.square((rows - 30) @ error.T).mean())
    assert errors[1] < 0.5 * errors[0]


def test_loud_inputs_are_rounded_first_so_that_quiet_ones_take_over_their_errors():
    weights, scheme = np.random.default_rng(0).normal(size=(64, 64)), BLOCKS_4[32]
    rows, errors = correlated(500, 64, 1) * np.logspace(0, 0.7, 64), []
    for priority in (rows.std(axis=0), -rows.std(axis=0)):
        rounded = round_weights(weights, scheme, np.float32, Compensation.of(rows.T @ rows, priority))
        errors.append(np.square(rows @ (restored(rounded, scheme) - weights).T).mean())
    assert errors[0] < 0.8 * errors[1]
