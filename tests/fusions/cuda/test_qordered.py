"""QDQ models as the QOrdered operators, compared in steps of the output's own scale."""

import numpy as np
import pytest
from harness import feeds_for, model_of, rewritten, session_of

from optimize_model.errors import OptionError
from optimize_model.runtime.session import Session
from optimize_model.targets import Target

WIDTH = 32


class Net:
    def __init__(self, zero=0):
        self.lines, self.constants = [], {"zero": np.int8(0), "offset": np.int8(zero)}
        self.rng = np.random.default_rng(0)

    def add(self, call, *constants):
        names = [f"c{len(self.constants) + index}" for index in range(len(constants))]
        self.constants.update(zip(names, map(np.asarray, constants)))
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {call.format(*names)}")
        return name

    def rounded(self, x, scale=0.04):
        steps = self.add(f"QuantizeLinear({x}, {{}}, offset)", np.float32(scale))
        return self.add(f"DequantizeLinear({steps}, {{}}, offset)", np.float32(scale))

    def linear(self, x, form="stored"):
        steps = self.rng.integers(-127, 128, (WIDTH, WIDTH)).astype(np.int8)
        scales, zeros = self.rng.uniform(1e-3, 3e-3, WIDTH).astype(np.float32), np.zeros(WIDTH, np.int8)
        if form == "trained":
            steps = self.add("QuantizeLinear<axis = 0>({}, {}, {})", steps * np.float32(1e-3), scales, zeros)
            weight = self.add(
                f"Transpose({self.add(f'DequantizeLinear<axis = 0>({steps}, {{}}, {{}})', scales, zeros)})"
            )
        elif form == "one scale":
            weight = self.add("DequantizeLinear({}, {}, zero)", steps, scales[0])
        else:
            weight = self.add(
                f"DequantizeLinear<axis = {int(form == 'stored')}>({{}}, {{}}, {{}})", steps, scales, zeros
            )
        return self.add(f"Add({self.add(f'MatMul({x}, {weight})')}, {{}})", self.vector())

    def vector(self):
        return self.rng.normal(0.2, 0.3, WIDTH).astype(np.float32)

    def attention(self, x, heads=2, root=4.0, mask=True, rounds_scores=True):
        q, k, v = (
            self.rounded(
                self.add(
                    f"Transpose<perm = {perm}>({self.add(f'Reshape({self.linear(x)}, {{}})', [0, 0, heads, -1])})"
                ),
                scale,
            )
            for perm, scale in (([0, 2, 1, 3], 0.03), ([0, 2, 3, 1], 0.035), ([0, 2, 1, 3], 0.025))
        )
        scores = self.add(f"MatMul({q}, {k})")
        scores = self.add(f"Div({self.rounded(scores, 0.15) if rounds_scores else scores}, {{}})", np.float32(root))
        if mask:
            real = self.add(f"Cast<to = 9>({self.add('Unsqueeze(attention_mask, {})', [1, 2])})")
            scores = self.add(
                f"Add({scores}, {self.add(f'Where({real}, {{}}, {{}})', np.float32(0), np.float32(-1e9))})"
            )
        weighed = self.add(f"MatMul({self.rounded(self.add(f'Softmax({scores})'), 1 / 127)}, {v})")
        return self.add(f"Reshape({self.add(f'Transpose<perm = [0, 2, 1, 3]>({weighed})')}, {{}})", [0, 0, WIDTH])


def fused(layer, zero=0, length="S"):
    net = Net(zero)
    net.lines.append(f"y = Identity({net.rounded(layer(net, net.rounded('x')), 0.02)})")
    tokens = f"B,{length}"
    head = f"g (float[{tokens},{WIDTH}] x, int64[{tokens}] attention_mask) => (float[{tokens},{WIDTH}] y)"
    model = model_of(head + " {\n" + "\n".join(net.lines) + "}", 20, **net.constants)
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
        ({"root": 3.0}, "S", "unusual scale"),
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
