"""Random chains of float arithmetic, layers and indexing on (B, S, 8), with constants from tiny to huge."""

import random

from small_graphs import graph

ORDINARY = ["2.0", "0.5", "-1.0", "3.0", "1.0", "0.0", "0.125", "W8", "P8", "W1x1x8", "[1.5]"]
EXTREME = ["1e-25", "1e25", "1e-12", "1e12"]


class ArithmeticGraph:
    def __init__(self, seed):
        self.rng, self.lines, self.values = random.Random(seed), [], ["x", "z"]
        self.constants = ORDINARY + EXTREME * (self.rng.random() < 0.25)

    def model(self, steps):
        moves = [self.constant] * 4 + [self.other, self.other, self.unary, self.linear, self.linear, self.norm]
        moves += [self.gelu, self.shifted, self.select, self.convolve, self.pieces, self.flat, self.pool, self.mean]
        for _ in range(steps):
            start = self.values[-1] if self.rng.random() < 0.85 else self.rng.choice(self.values)
            self.values.append(self.rng.choice(moves)(start))
        outputs = [self.values[-1], *self.rng.sample(self.values, self.rng.randrange(2))]
        self.lines += [f"y{index} = Identity({name})" for index, name in enumerate(outputs)]
        inputs = "float[B,S,8] x, float[B,S,8] z, float[B,1,8] row"
        return graph(inputs, ";".join(self.lines), self.rng.choice([18, 20, 21]))

    def emit(self, call):
        self.lines.append(f"v{len(self.lines)} = {call}")
        return f"v{len(self.lines) - 1}"

    def either_order(self, operator, a, b):
        return self.emit(f"{operator}({', '.join(self.rng.sample([a, b], 2))})")

    def constant(self, x):
        number = self.rng.choice(self.constants)
        if number != "0.0" and self.rng.random() < 0.2:
            return self.emit(f"Div({x}, {number})")
        # Adding a huge number would leave nothing but rounding errors to compare.
        operator = "Mul" if number in EXTREME else self.rng.choice(["Mul", "Mul", "Mul", "Add", "Sub"])
        return self.either_order(operator, x, number)

    def other(self, x):
        return self.either_order(
            self.rng.choice(["Add", "Add", "Mul", "Sub", "Max"]), x, self.rng.choice([*self.values, "row"])
        )

    def unary(self, x):
        forms = ["Relu({})", "Tanh({})", "Neg({})", "Identity({})", "Sigmoid({})", "Clip({}, -1.0, 6.0)", "Abs({})"]
        return self.emit(self.rng.choice([*forms, "LeakyRelu({})", "Cast<to=1>({})", "Softmax({})"]).format(x))

    def linear(self, x):
        weight = self.rng.choice(["W8x8", self.emit("Transpose(W8x8)")])
        product = self.emit(f"MatMul({x}, {weight})")
        return self.either_order("Add", product, "W8") if self.rng.random() < 0.6 else product

    def norm(self, x):
        if self.rng.random() < 0.4:
            return self.emit(f"LayerNormalization({x}, W8{self.rng.choice(['', ', W8'])})")
        axis = self.rng.choice([-1, -1, 2, 1])
        if self.rng.random() < 0.6:
            x = self.emit(f"Sub({x}, {self.emit(f'ReduceMean({x}, [{axis}])')})")
        square = self.emit(self.rng.choice([f"Mul({x}, {x})", f"Pow({x}, 2.0)"]))
        spread = self.either_order("Add", self.emit(f"ReduceMean({square}, [{axis}])"), "1e-5")
        return self.emit(f"Div({x}, {self.emit(f'Sqrt({spread})')})")

    def gelu(self, x):
        if self.rng.random() < 0.5:
            return self.either_order(
                "Mul", x, self.emit(f"Sigmoid({self.rng.choice([x, self.emit(f'Mul({x}, 1.702)')])})")
            )
        gate = self.either_order("Add", self.emit("Erf(" + self.emit(f"Div({x}, 1.4142135)") + ")"), "1.0")
        return self.emit(f"Mul({self.either_order('Mul', x, gate)}, 0.5)")

    def shifted(self, x):
        length = self.emit(f"Gather({self.emit(f'Shape({x})')}, 1)")
        places, back = self.emit(f"Range(0, {length}, 1)"), self.rng.choice(["-1", "0", self.emit(f"Neg({length})")])
        if self.rng.random() < 0.5:
            return self.emit(f"Gather<axis=1>({x}, {self.emit(f'Add({places}, {back})')})")
        last = self.emit(f"Add({places}, {self.emit(f'Sub(100, {length})')})")
        return self.emit(f"Add({x}, {self.emit(f'Gather(W100x8, {last})')})")

    def select(self, x):
        condition = self.emit(f"Greater({self.rng.choice(['x', 'z', 'row'])}, 0.0)")
        condition = self.emit(f"Not({condition})") if self.rng.random() < 0.4 else condition
        return self.emit(
            f"Where({condition}, {', '.join(self.rng.sample([x, self.rng.choice(['0.0', 'z', 'W8'])], 2))})"
        )

    def along_time(self, x, work):
        return self.emit(f"Transpose<perm=[0,2,1]>({work(self.emit(f'Transpose<perm=[0,2,1]>({x})'))})")

    def padded(self, x):
        mode, fill = self.rng.choice([("constant", "0.0"), ("constant", "0.0"), ("constant", "1.0"), ("edge", "0.0")])
        return self.emit(f'Pad<mode="{mode}">({x}, [0, 0, 1, 0, 0, 1], {fill})')

    def convolve(self, x):
        def work(x):
            x = self.emit(f"Conv({self.padded(x)}, W8x8x3{self.rng.choice(['', ', W8'])})")
            return self.emit(f"BatchNormalization({x}, W8, W8, W8, P8)") if self.rng.random() < 0.4 else x

        return self.along_time(x, work)

    def pool(self, x):
        operator = self.rng.choice(["MaxPool", "AveragePool"])
        return self.along_time(x, lambda x: self.emit(f"{operator}<kernel_shape=[3]>({self.padded(x)})"))

    def pieces(self, x):
        cut = self.rng.choice([1, 4, 5])
        parts = [self.emit(f"Slice({x}, [{start}], [{end}], [2])") for start, end in ((0, cut), (cut, 8))]
        parts = [self.rng.choice([part, self.unary(part)]) for part in self.rng.sample(parts, 2)]
        return self.emit(f"Concat<axis=2>({', '.join(parts)})")

    def flat(self, x):
        rows = self.emit(f"Reshape({x}, [-1, 8])")
        rows = self.emit(f"Gemm<alpha={self.rng.choice([1.0, 0.5])}, transB={self.rng.randrange(2)}>({rows}, W8x8, W8)")
        return self.emit(f"Reshape({self.rng.choice([rows, self.unary(rows)])}, {self.emit(f'Shape({x})')})")

    def mean(self, x):
        return self.either_order("Add", x, self.emit(f"{self.rng.choice(['ReduceMean', 'ReduceMax'])}({x}, [1])"))
