"""QDQ models as the QOrdered operators, compared in steps of the output's own scale."""

import numpy as np
import pytest
from harness import feeds_for, model_of, rewritten, session_of
from qdq_graphs import qdq_model

from optimize_model.errors import OptionError
from optimize_model.runtime.session import Session
from optimize_model.targets import Target


def fused(layer, zero=0, length="S"):
    model = qdq_model(layer, zero, length)
    result = rewritten(model, "cuda", qordered=True)
    session = Session(result.model, Target("cuda"))
    for sizes in ({"B": 1, "S": 16}, {"B": 3, "S": 32}) if result.rules["qordered"] else ():
        feed = feeds_for(model, sizes)
        steps = np.abs(session.run(feed)["y"] - session_of(model).run(None, feed)[0]) / 0.02
        assert steps.max() < 2.1 and steps.mean() < 0.02  # only ties round the other way
    return result


def ordered(result):
    return {name: count for name, count in result.ops.items() if name.startswith("QOrdered")}


@pytest.mark.parametrize(
    ("layer", "operator"),
    [
        (lambda net, x: net.linear(x), "QOrderedMatMul"),
        (lambda net, x: net.linear(x, "one scale"), "QOrderedMatMul"),
        (lambda net, x: net.linear(x, "trained"), "QOrderedMatMul"),
        (lambda net, x: net.add(f"Add({x}, {net.linear(x)})"), "QOrderedMatMul"),
        (lambda net, x: net.add(f"Gelu({x})"), "QOrderedGelu"),
        (
            lambda net, x: net.add(f"LayerNormalization({x}, {{}}, {{}})", net.vector(), net.vector()),
            "QOrderedLayerNormalization",
        ),
        (lambda net, x: net.attention(x), "QOrderedAttention"),
        (lambda net, x: net.attention(x, mask=False), "QOrderedAttention"),
    ],
)
def test_a_layer_is_one_operator(layer, operator):
    result = fused(layer)
    assert ordered(result) == {operator: 1}
    assert (result.ops["QuantizeLinear"], result.ops["DequantizeLinear"]) == (1, 1)


@pytest.mark.parametrize(
    ("layer", "zero"),
    [
        (lambda net, x: net.linear(x), 3),
        (lambda net, x: net.linear(x, "a scale for each row"), 0),
        (lambda net, x: net.linear("x"), 0),
        (lambda net, x: net.add(f'Gelu<approximate = "tanh">({x})'), 0),
    ],
)
def test_other_layers_are_left(layer, zero):
    result = fused(layer, zero)
    assert not ordered(result)
    assert any(note.startswith("no QOrdered operator") for note in result.notes)


@pytest.mark.parametrize(
    ("changes", "length", "reason"),
    [
        ({"heads": 4, "root": 8**0.5}, "S", "head sizes"),
        ({"root": 3.0}, "S", "not 1/sqrt(head size)"),
        ({"rounds_scores": False}, "S", "scores are not quantized"),
        ({}, "12", "lengths"),
    ],
)
def test_other_attention_is_left_with_a_reason(changes, length, reason):
    result = fused(lambda net, x: net.attention(x, **changes), length=length)
    assert "QOrderedAttention" not in result.ops
    assert any(reason in note for note in result.notes)


def test_only_cuda_has_the_kernels():
    with pytest.raises(OptionError, match="--target cuda"):
        rewritten(model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }"), qordered=True)
