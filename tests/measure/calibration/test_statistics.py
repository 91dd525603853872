import numpy as np
import pytest
from calibrating import correlated

from optimize_model.measure.calibration.statistics import Statistics
from optimize_model.passes.quantize.recipes import Smoothing
from optimize_model.passes.quantize.rotation import rotated


def statistics_of(rows):
    statistics = Statistics()
    for part in np.split(rows, 5):
        statistics.add_tokens(part[None])
    statistics.flush()
    return statistics


def test_a_huge_first_token_is_in_the_range_in_full_in_the_hessian_in_part_and_hardly_in_the_averages():
    rows = np.random.default_rng(0).normal(1, size=(1500, 4)).astype(np.float32)
    rows[0, 0] = 3000
    statistics = statistics_of(rows)
    capped = 100 * np.median(np.square(rows).sum(axis=1))
    assert statistics.most[0] == 3000 and rows[0, 0] == 3000
    assert statistics.moments().hessian[0, 0] == pytest.approx((np.square(rows[1:, 0]).sum() + capped) / 1500, rel=0.02)
    np.testing.assert_allclose(statistics.energy(), 2, rtol=0.15)
    np.testing.assert_allclose(statistics.energy(statistics.mean), 1, rtol=0.15)
    assert statistics.typical_rows().max() < 10


@pytest.mark.parametrize("rotation", [None, 16])
def test_compensation_is_for_the_inputs_as_the_product_gets_them(rotation):
    rows, factors = correlated(1500, 32, 1) + 3, np.linspace(0.2, 5, 32, dtype=np.float32)
    smoothing = Smoothing(factors, np.linspace(0, 3, 32, dtype=np.float32))
    (order, feedback, _), energy = statistics_of(rows).moments().compensation(np.ones(32), smoothing, rotation)
    inputs = rotated((rows - smoothing.centre) * factors, rotation).astype(float)
    hessian = inputs.T @ inputs / len(rows)
    np.testing.assert_allclose(energy, hessian.diagonal(), rtol=1e-3)
    # Damping changes only the diagonal, so the last input's feedback is the Hessian's column, up to one factor.
    column = hessian[order[:-1], order[-1]]
    np.testing.assert_allclose(
        feedback[:-1, -1] / np.linalg.norm(feedback[:-1, -1]), column / np.linalg.norm(column), atol=1e-3
    )


def test_padding_widens_the_ranges_and_nothing_else():
    statistics = statistics_of(correlated(100, 4, 1))
    energy = statistics.energy()
    statistics.widen(np.float32([[[50, -60, np.nan, np.inf]]]))
    assert (statistics.most[0], statistics.least[1], statistics.rows) == (50, -60, 100)
    assert statistics.is_usable and np.array_equal(statistics.energy(), energy)


def test_a_feature_maps_range_is_that_of_all_positions():
    maps, statistics = np.random.default_rng(0).normal(size=(2, 3, 80, 80)).astype(np.float32), Statistics()
    maps *= np.float32([1, 2, 4])[:, None, None]
    statistics.add_positions(maps)
    statistics.flush()
    assert np.array_equal(statistics.most, maps.max(axis=(0, 2, 3))) and statistics.rows == 2 * 80 * 80
    np.testing.assert_allclose(statistics.energy(), [1, 4, 16], rtol=0.25)
