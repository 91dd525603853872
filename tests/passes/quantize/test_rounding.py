import numpy as np
import pytest

from optimize_model.measure.calibration.statistics import Statistics
from optimize_model.passes.quantize.rounding import Compensation, round_weights, scale_type
from optimize_model.passes.quantize.schemes import BLOCKS_4, BLOCKS_8, PER_BATCH

SCHEMES = [PER_BATCH, BLOCKS_8[16], BLOCKS_4[32]]


def restored(rounded, scheme):
    codes, scales, _ = rounded
    return codes * scales.astype(np.float32).repeat(scheme.block or codes.shape[1], axis=1)[:, : codes.shape[1]]


def correlated(rows, depth, seed):
    mixing = np.random.default_rng(0).normal(size=(depth, depth)) * np.logspace(0, -2, depth)[:, None]
    return np.random.default_rng(seed).normal(size=(rows, depth)) @ mixing


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("depth", [64, 77])
def test_compensation_halves_the_error_on_unseen_inputs(scheme, depth):
    weights, factors = np.random.default_rng(5).normal(size=(48, depth)), np.linspace(0.5, 2, depth, dtype=np.float32)
    seen, unseen = (correlated(1000, depth, seed) for seed in (1, 2))
    compensation = Compensation.of(seen.T @ seen, seen.std(axis=0)).scaled(factors)
    nearest, compensated = (
        np.square(
            unseen @ (restored(round_weights(weights / factors, scheme, np.float32, how), scheme) * factors - weights).T
        ).sum()
        for how in (None, compensation)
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


def test_a_huge_first_token_is_in_the_hessian_and_the_range_but_not_in_the_averages():
    rows, statistics = np.random.default_rng(0).normal(1, size=(1500, 4)).astype(np.float32), Statistics()
    rows[0, 0] = 3000
    for part in np.split(rows, 5):
        statistics.add_tokens(part[None])
    statistics.flush()
    centred = rows - statistics.mean
    np.testing.assert_allclose(statistics.hessian(is_centred=True), centred.T @ centred / 1500, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(statistics.energy(), 2, rtol=0.15)
    assert statistics.most[0] == 3000
