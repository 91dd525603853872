"""Random chains of layout, broadcast and cast operators come out equal, and the driver stops."""

import os

import pytest
from harness import assert_same, feeds_for, rewritten, session_of
from random_graphs import RandomGraph
from small_graphs import accepts

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 200)))
SIZES = [
    dict(zip("BSP", sizes)) for sizes in ((2, 3, 4), (1, 1, 1), (1, 5, 2), (3, 1, 1), (0, 2, 3), (2, 0, 1), (2, 2, 0))
]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    maker = RandomGraph(seed)
    model = maker.model(steps=4 + seed % 14)
    session = session_of(model)
    feeds = [feeds_for(model, sizes) for sizes in SIZES if maker.takes_empty or all(sizes.values())]
    feeds = [feed for feed in feeds if accepts(session, feed)]
    assert feeds
    assert_same(model, rewritten(model, "onnx" if seed % 2 else "cpu").model, feeds)
