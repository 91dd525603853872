"""Inputs that share no dimension names, as tf2onnx writes them. Any of their axes may be 1 and broadcast."""

import itertools

import numpy as np
import onnx
import pytest
from attention_graphs import PROJECTED, REAL, block, fused, hiding
from harness import EXPORTS, assert_same, feeds_for, optimized, rewritten, session_of, verified
from small_graphs import graph

APART = "float[K,L,32] x, int64[C,U] attention_mask"
SIZES = [{"K": 3, "L": 5, "C": 3, "U": 5}, {"K": 2, "L": 4, "C": 1, "U": 4}, {"K": 2, "L": 4, "C": 2, "U": 1}]
WIDENING = {"K": 1, "L": 4, "C": 3, "U": 4}
DIMS = "z = Shape(dots); length = Shape<start=2>(dots); batch = Shape<end=1>(dots); rows = Mul(batch, 4);"
FOLDED = DIMS + "flat = Concat<axis=0>(rows, length);"


def test_a_mask_with_a_larger_batch_costs_no_transpose():
    result = fused(block(REAL + hiding("real"), inputs=APART, operands=PROJECTED), sizes=[*SIZES, WIDENING])
    assert "Transpose" not in result.ops


def test_a_mask_may_widen_scores_that_were_rearranged():
    turned = "qt = Transpose<perm=[0,1,3,2]>(q); other = MatMul(k, qt); t = Transpose<perm=[0,1,3,2]>(other);"
    fused(block(turned + REAL + hiding("real").replace("dots", "t"), inputs=APART), sizes=[*SIZES, WIDENING])


def test_a_reshape_to_the_sizes_of_the_data_shows_that_the_mask_fits():
    softmax = FOLDED + "f = Reshape(s, flat); n = Softmax<axis=-1>(f); p = Reshape(n, z);"
    result = fused(block(REAL + hiding("real"), inputs=APART, operands=PROJECTED, softmax=softmax), sizes=SIZES)
    assert (result.ops["Attention"], result.notes) == (1, [])


@pytest.mark.parametrize("target", ["Shape(w)", "Concat<axis=0>(first, [-1])"], ids=["other sizes", "open axis"])
def test_other_reshapes_show_nothing(target):
    body = f"s = Add(x, z); first = Shape<end=1>(x); to = {target}; y = Reshape(s, to); y2 = Shape(s)"
    body += "; u = Unsqueeze(s, [2]); p = Softmax(u); t = Transpose<perm=[0,2,1]>(u); y3 = MatMul(p, t)"  # none is 0
    model = graph("float[K,L] x, float[C,L] z, float[C,L] w", body)
    optimized(model, sizes=[{"K": 1, "C": 3, "L": 2}, {"K": 2, "C": 2, "L": 5}])


@pytest.mark.parametrize("path", sorted(EXPORTS.glob("*tf2onnx*")), ids=lambda path: path.stem)
def test_an_export_gives_the_same_wherever_it_broadcasts(path):
    model = onnx.load(path)
    names = [[dim.dim_param for dim in spec.type.tensor_type.shape.dim] for spec in model.graph.input]
    original, accepted = session_of(model), []
    for shapes in itertools.product([(2, 5), (1, 5), (2, 1)], repeat=len(names)):
        feeds = feeds_for(model, dict(zip(np.ravel(names), np.ravel(shapes))))
        try:
            original.run(None, feeds)
        except Exception:  # ONNX Runtime's errors share no narrower base
            continue
        accepted.append(feeds)
    assert len(accepted) > 3
    assert_same(model, rewritten(path).model, accepted)


def test_the_report_names_the_flag_where_the_sizes_stay_unrelated():
    notes = [" ".join(rewritten(EXPORTS / f"{name}-tf2onnx-eager-op15.onnx").notes) for name in ("bert", "bart")]
    assert ["--dynamic-axes" in text for text in notes] == [True, False]


@pytest.mark.parametrize("name", ["bert", "bart"])
def test_dynamic_axes_names_them_alike(name):
    result = verified(EXPORTS / f"{name}-tf2onnx-eager-op15.onnx", "cpu", dynamic_axes=True)
    ids, mask = ([dim.dim_param for dim in spec.type.tensor_type.shape.dim] for spec in result.model.graph.input[:2])
    assert ids == mask and ids[0] == "batch_size"
    assert "LayerNormalization" not in result.ops and result.notes == []
