import itertools

import numpy as np
import pytest
from calibrating import calibration_of
from harness import model_of


def branches(depth, gains):
    """Products whose errors matter as the squares of their gains."""
    body = " ".join(
        f"t{at} = LeakyRelu<alpha=0.{at + 1}>(x) p{at} = MatMul(t{at}, w{at}) "
        f"r{at} = Abs(p{at}) y{at} = Mul(r{at}, g{at})"
        for at in range(len(gains))
    )
    outputs = ", ".join(f"float[B,S,256] y{at}" for at in range(len(gains)))
    weights = {f"w{at}": (depth, 256) for at in range(len(gains))}
    factors = {f"g{at}": np.float32([gain]) for at, gain in enumerate(gains)}
    feeds = [{"x": np.random.default_rng(0).normal(size=(1, 64, depth)).astype(np.float32)}]
    return model_of(f"g (float[B,S,{depth}] x) => ({outputs}) {{ {body} }}", **weights, **factors), feeds


def test_levels_gain_less_and_less_for_their_cost_until_nothing_is_lost(tmp_path):
    allocation = calibration_of(*branches(96, [1, 30, 5]), tmp_path).allocation
    worths = -np.diff(allocation.losses) / np.diff(allocation.costs)
    assert all(before >= after > 0 for before, after in itertools.pairwise(worths))
    for level, loss in enumerate(allocation.losses):
        assert sum(w.loss(choice) for w, choice in allocation.choices(level).items()) == pytest.approx(loss, abs=1e-9)
    assert not any(choice.scheme for choice in allocation.choices(len(worths)).values())


def test_int8_gives_up_speed_only_for_a_loss_that_counts(tmp_path):
    allocation = calibration_of(*branches(96, [1, 300, 1, 1]), tmp_path).allocation
    assert allocation.balanced(negligible=1e9) == 0
    chosen = allocation.choices(allocation.balanced(negligible=allocation.losses[0] / 1e4)).values()
    assert [choice.scheme is None for choice in chosen] == [False, True, False, False]


@pytest.mark.parametrize(("depth", "bits"), [(256, 4.75), (192, 5.6)])
def test_int4_spends_the_bits_of_q4_k_m_where_they_matter(tmp_path, depth, bits):
    allocation = calibration_of(*branches(depth, [1, 1, 1, 30, 1, 1, 1, 1]), tmp_path, bits=4).allocation
    spent = [8 * choice.scheme.bytes_a_weight for choice in allocation.choices(allocation.balanced(0)).values()]
    assert bits - 0.2 < np.mean(spent) <= bits and np.argmax(spent) == 3


@pytest.mark.parametrize(("rows", "has_blocks"), [("many", False), ("one", True)])
def test_blocks_are_worth_their_time_where_a_step_has_one_row(tmp_path, rows, has_blocks):
    model, (feeds,) = branches(256, [1])
    allocation = calibration_of(model, [{"x": feeds["x"] ** 3}], tmp_path, rows=rows).allocation
    (choice,) = allocation.choices(allocation.balanced(allocation.losses[0])).values()
    assert bool(choice.scheme.block) == has_blocks
