"""Layers between QuantizeLinear and DequantizeLinear nodes."""

import numpy as np
from harness import model_of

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


def qdq_model(layer, zero=0, length="S"):
    net = Net(zero)
    net.lines.append(f"y = Identity({net.rounded(layer(net, net.rounded('x')), 0.02)})")
    tokens = f"B,{length}"
    head = f"g (float[{tokens},{WIDTH}] x, int64[{tokens}] attention_mask) => (float[{tokens},{WIDTH}] y)"
    return model_of(head + " {\n" + "\n".join(net.lines) + "}", 20, **net.constants)
