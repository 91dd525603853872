"""Without data, an output layer is smoothed by the gains of the norm before it."""

import numpy as np
import pytest
from harness import session_of
from small_graphs import graph

from optimize_model import FusionOptions, optimize
from optimize_model.passes.quantize import recipes


def error(loudness, target):
    """Two channels are loud, and their weights are as much smaller."""
    rng, gains = np.random.default_rng(0), np.ones(64, np.float32)
    gains[[3, 40]] = loudness
    head = rng.standard_normal((64, 80), np.float32) / gains[:, None]
    body = "x = Gather(W80x64, input_ids); h = LayerNormalization(x, gains); y = MatMul(h, head)"
    model = graph("int64[B,S] input_ids", body, gains=gains, head=head)
    result = optimize(model, target=target, options=FusionOptions(quantize="int8"), verify=False).model
    ids = [rng.integers(0, 80, shape) for shape in ((1, 1), (3, 7))]
    want, got = (
        np.concatenate([session_of(m).run(None, {"input_ids": x})[0].ravel() for x in ids]) for m in (model, result)
    )
    return np.linalg.norm(want - got) / np.linalg.norm(want)


@pytest.mark.parametrize("target", ["cpu", "onnx", "web"])
def test_loud_gains_cost_little_and_even_ones_are_left_alone(target, monkeypatch):
    loud, even = error(100, target), error(2, target)
    monkeypatch.setattr(recipes, "_balancing", lambda gains, weights: None)
    assert loud < 0.03 < 0.1 < error(100, target) and even == error(2, target)
