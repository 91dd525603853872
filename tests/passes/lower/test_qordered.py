"""QDQ models as the QOrdered operators, compared in steps of the output's own scale."""

import numpy as np
import pytest
from harness import feeds_for, model_of, rewritten, session_of
from qdq_graphs import WIDTH, qdq_model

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


def per_channel_input(net, _):
    constants = np.full(WIDTH, 0.04, np.float32), np.zeros(WIDTH, np.int8)
    steps = net.add("QuantizeLinear<axis = 2>(x, {}, {})", *constants)
    return net.linear(net.add(f"DequantizeLinear<axis = 2>({steps}, {{}}, {{}})", *constants))


def reshaped(layer, shape):
    """Applies the layer to an input of another shape. The Neg nodes keep the reshapes in place."""

    def build(net, _):
        result = net.rounded(layer(net, net.rounded(net.add(f"Reshape({net.add('Neg(x)')}, {{}})", shape))))
        return net.add(f"Reshape({net.add(f'Neg({result})')}, {net.add('Shape(x)')})")

    return build


def narrow(net, x):
    weight = net.add("DequantizeLinear({}, {}, zero)", np.ones((WIDTH, 1), np.int8), np.float32(1e-3))
    return net.add(f"Mul({net.rounded(net.add(f'MatMul({x}, {weight})'))}, x)")


def requantized_weight(net, x):
    steps = net.add("QuantizeLinear({}, {}, zero)", np.eye(WIDTH, dtype=np.float32), np.float32(0.02))
    return net.add(f"MatMul({x}, {net.add(f'DequantizeLinear({steps}, {{}}, zero)', np.float32(0.01))})")


def broadcast_residual(net, x):
    return net.add(f"Add({net.rounded(net.add('ReduceMean(x, {})', [1]))}, {net.linear(x)})")


def norm(net, x):
    return net.add(f"LayerNormalization({x}, {{}})", net.vector())


@pytest.mark.parametrize(
    ("layer", "zero"),
    [
        (lambda net, x: net.linear(x), 3),
        (lambda net, x: net.linear(x, "a scale for each row"), 0),
        (lambda net, x: net.linear("x"), 0),
        (lambda net, x: net.add(f'Gelu<approximate = "tanh">({x})'), 0),
        (lambda net, _: net.linear(net.rounded("x", -0.04)), 0),
        (lambda net, x: net.add(f"LayerNormalization({x}, {{}})", np.ones((1, 1, WIDTH), np.float32)), 0),
        (per_channel_input, 0),
        (reshaped(lambda net, x: net.linear(x), [0, 2, -1, WIDTH]), 0),
        (reshaped(norm, [0, 2, -1, WIDTH]), 0),
        (narrow, 0),
        (requantized_weight, 0),
        (broadcast_residual, 0),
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


def test_cross_attention_is_left_with_a_reason():
    def layer(net, x):
        linear, sources = net.linear, iter([x, *[net.rounded(net.add("Neg(x)"))] * 2])
        net.linear = lambda _: linear(next(sources))
        return net.attention(x)

    result = fused(layer)
    assert "QOrderedAttention" not in result.ops
    assert any("not self-attention" in note for note in result.notes)


def test_only_cuda_has_the_kernels():
    with pytest.raises(OptionError, match="--target cuda"):
        rewritten(model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }"), qordered=True)
