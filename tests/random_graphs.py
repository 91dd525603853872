"""Random graphs of layout, broadcast and cast operators over symbolic shapes.

An axis is a tuple of factors: numbers, and names of one-element tensors that hold a size at run time. The data are
small whole numbers and the constants powers of two, so that no order of the arithmetic rounds.
"""

import math
import random
from dataclasses import dataclass, replace

from small_graphs import graph

INPUTS = "int64[B,S,6] x, int64[S,1] z, int64[B,1,P] w"
FLOAT, INT32, INT64, BOOL, DOUBLE = 1, 6, 7, 9, 11
END = 9223372036854775807


@dataclass(frozen=True)
class Tensor:
    name: str
    axes: tuple
    dtype: int

    @property
    def rank(self):
        return len(self.axes)


def fixed_size(axis):
    return math.prod(axis) if all(isinstance(factor, int) for factor in axis) else None


class RandomGraph:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.opset = self.rng.choice([13, 14, 18, 21])
        self.lines = []
        # Without `allowzero`, a computed size that happens to be 0 copies another axis. The facts do not follow that.
        self.takes_empty = True
        self.input_sizes = [self.measure(name, axis) for name, axis in (("x", 0), ("x", 1), ("w", 2))]
        b, s, p = ((size,) for size in self.input_sizes)
        shapes = {"x": (b, s, (2, 3)), "z": (s, ()), "w": (b, (), p)}
        self.tensors = [self.cast(Tensor(name, axes, INT64), FLOAT) for name, axes in shapes.items()]

    def model(self, steps):
        moves = [
            self.transpose, self.transpose, self.reshape, self.reshape, self.unsqueeze, self.squeeze, self.flatten,
            self.expand, self.expand, self.tile, self.cast, self.unary, self.scale, self.binary, self.binary,
            self.where, self.slice, self.concat, self.regroup, self.gather, self.reduce, self.pad, self.matmul,
        ]  # fmt: skip
        last = self.rng.choice(self.tensors[:1] + self.tensors)
        for _ in range(steps):
            start = last if self.rng.random() < 0.85 else self.rng.choice(self.tensors)
            made = self.rng.choice(moves)(start)
            if made is not None:
                self.tensors.append(last := made)
        outputs = [last, *self.rng.sample(self.tensors, self.rng.randrange(3))]
        self.lines += [f"y{index} = Identity({tensor.name})" for index, tensor in enumerate(outputs)]
        return graph(INPUTS, ";".join(self.lines), self.opset)

    def emit(self, call):
        self.lines.append(f"v{len(self.lines)} = {call}")
        return f"v{len(self.lines) - 1}"

    def measure(self, name, axis):
        return self.emit(f"Gather({self.emit(f'Shape({name})')}, [{axis}])")

    def size(self, axis):
        total = str([math.prod(factor for factor in axis if isinstance(factor, int))])
        for factor in (factor for factor in axis if isinstance(factor, str)):
            total = self.emit(f"Mul({factor}, {total})")
        return total

    def target(self, entries):
        return self.emit(f"Concat<axis=0>({', '.join(entries)})")

    def resized(self, x, call, axis):
        name = self.emit(call)
        return Tensor(name, (*x.axes[:axis], (self.measure(name, axis),), *x.axes[axis + 1 :]), x.dtype)

    def any_axis(self, x):
        """An axis, and one of its two spellings."""
        axis = self.rng.randrange(x.rank)
        return axis, self.rng.choice([axis, axis - x.rank])

    def transpose(self, x):
        perm = self.rng.sample(range(x.rank), x.rank)
        name = self.emit(f"Transpose<perm={perm}>({x.name})")
        return Tensor(name, tuple(x.axes[axis] for axis in perm), x.dtype)

    def reshape(self, x):
        factors = [factor for axis in x.axes for factor in axis]
        if self.rng.random() < 0.2:
            self.rng.shuffle(factors)
        cuts = sorted(self.rng.randint(0, len(factors)) for _ in range(self.rng.randrange(4)))
        axes = tuple(tuple(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, len(factors)]))
        entries, literal = [self.size(axis) for axis in axes], self.opset >= 14 and self.rng.random() < 0.5
        if not literal:
            if any(isinstance(factor, str) and factor not in self.input_sizes for factor in factors):
                return None  # a slice may be empty at any size
            self.takes_empty &= all(fixed_size(a) or x.axes[i : i + 1] == (a,) for i, a in enumerate(axes))
            entries = ["[0]" if x.axes[i : i + 1] == (axes[i],) else entry for i, entry in enumerate(entries)]
            entries[self.rng.randrange(len(axes))] = "[-1]" if self.rng.random() < 0.5 else None
            entries = [entry or self.size(axis) for entry, axis in zip(entries, axes)]
        name = self.emit(f"Reshape{'<allowzero=1>' if literal else ''}({x.name}, {self.target(entries)})")
        return Tensor(name, axes, x.dtype)

    def unsqueeze(self, x):
        axis = self.rng.randint(0, x.rank)
        name = self.emit(f"Unsqueeze({x.name}, [{self.rng.choice([axis, axis - x.rank - 1])}])")
        return Tensor(name, (*x.axes[:axis], (), *x.axes[axis:]), x.dtype)

    def squeeze(self, x):
        if () not in x.axes or x.rank == 1:
            return None
        axis = x.axes.index(())
        return Tensor(self.emit(f"Squeeze({x.name}, [{axis}])"), x.axes[:axis] + x.axes[axis + 1 :], x.dtype)

    def flatten(self, x):
        axis = self.rng.randint(0, x.rank)
        axes = sum(x.axes[:axis], ()), sum(x.axes[axis:], ())
        return Tensor(self.emit(f"Flatten<axis={axis}>({x.name})"), axes, x.dtype)

    def expand(self, x):
        if sum(map(len, x.axes)) > 5:
            return None
        choices = [(), (2,), *self.tensors[2].axes]
        axes = tuple(axis or self.rng.choice(choices) for axis in ((),) * self.rng.randrange(2) + x.axes)
        return Tensor(self.emit(f"Expand({x.name}, {self.target(map(self.size, axes))})"), axes, x.dtype)

    def tile(self, x):
        axis = self.any_axis(x)[0]
        name = self.emit(f"Tile({x.name}, {[1 + (index == axis) for index in range(x.rank)]})")
        return Tensor(name, (*x.axes[:axis], (2, *x.axes[axis]), *x.axes[axis + 1 :]), x.dtype)

    def cast(self, x, dtype=None):
        dtype = dtype or self.rng.choice([FLOAT, INT32, INT64, BOOL, DOUBLE])
        return Tensor(self.emit(f"Cast<to={dtype}>({x.name})"), x.axes, dtype)

    def floats(self, x):
        return x if x.dtype == FLOAT else self.cast(x, FLOAT)

    def unary(self, x):
        return replace(x, name=self.emit(f"{'Not' if x.dtype == BOOL else self.rng.choice(['Neg', 'Abs'])}({x.name})"))

    def scale(self, x):
        x, number = self.floats(x), self.rng.choice(["1.0", "2.0", "[4.0]", "[[0.5]]"])
        name = self.emit(f"{self.rng.choice(['Add', 'Sub', 'Mul', 'Div'])}({x.name}, {number})")
        return Tensor(name, ((),) * (number.count("[") - x.rank) + x.axes, FLOAT)

    def partner(self, x):
        """An earlier tensor that broadcasts against `x`, and the axes of their result."""
        for other in self.rng.sample(self.tensors, len(self.tensors)):
            pairs = list(zip(((),) * (other.rank - x.rank) + x.axes, ((),) * (x.rank - other.rank) + other.axes))
            if other is not x and all(a == b or () in (a, b) for a, b in pairs):
                return self.floats(other), tuple(a or b for a, b in pairs)
        return self.floats(x), x.axes

    def binary(self, x):
        (other, axes), operator = self.partner(x), self.rng.choice(["Add", "Sub", "Mul", "Max", "Less"])
        names = self.rng.sample([self.floats(x).name, other.name], 2)
        return Tensor(self.emit(f"{operator}({', '.join(names)})"), axes, BOOL if operator == "Less" else FLOAT)

    def where(self, x):
        other, axes = self.partner(x)
        branches = self.rng.sample([other.name, self.rng.choice(["2.0", self.floats(x).name])], 2)
        return Tensor(self.emit(f"Where({self.cast(x, BOOL).name}, {', '.join(branches)})"), axes, FLOAT)

    def slice(self, x):
        axis, spelt = self.any_axis(x)
        sizes = [self.size(dim) for dim in self.tensors[2].axes]
        start, end = (
            self.rng.choice([*(f"[{n}]" for n in numbers), *sizes]) for numbers in ((0, 0, 1, -2), (2, -1, END))
        )
        return self.resized(
            x, f"Slice({x.name}, {start}, {end}, [{spelt}], [{self.rng.choice([1, 1, 1, 2, -1])}])", axis
        )

    def concat(self, x):
        (axis, spelt), alike = self.any_axis(x), [t for t in self.tensors if (t.axes, t.dtype) == (x.axes, x.dtype)]
        name = self.emit(f"Concat<axis={spelt}>({x.name}, {self.rng.choice(alike).name})")
        return Tensor(name, (*x.axes[:axis], (2, *x.axes[axis]), *x.axes[axis + 1 :]), x.dtype)

    def regroup(self, x):
        (axis, spelt), cut = self.any_axis(x), self.rng.choice([1, 2, -1])
        parts = [self.emit(f"Slice({x.name}, [{a}], [{b}], [{axis}])") for a, b in ((0, cut), (cut, END))]
        return replace(x, name=self.emit(f"Concat<axis={spelt}>({', '.join(self.rng.sample(parts, 2))})"))

    def gather(self, x):
        axis, spelt = self.any_axis(x)
        if (size := fixed_size(x.axes[axis])) is None or x.rank == 1:
            return None
        index, kept = self.rng.randrange(-size, size), self.rng.randrange(2)
        name = self.emit(f"Gather<axis={spelt}>({x.name}, {[index] if kept else index})")
        return Tensor(name, x.axes[:axis] + ((),) * kept + x.axes[axis + 1 :], x.dtype)

    def reduce(self, x):
        axis, kept = self.any_axis(x)[0], int(x.rank == 1 or self.rng.random() < 0.5)
        name = self.emit(f"ReduceSum<keepdims={kept}>({self.floats(x).name}, [{axis}])")
        return Tensor(name, x.axes[:axis] + ((),) * kept + x.axes[axis + 1 :], FLOAT)

    def pad(self, x):
        x, axis = self.floats(x), self.any_axis(x)[0]
        pads = [self.rng.randrange(2) * (index % x.rank == axis) for index in range(2 * x.rank)]
        return self.resized(x, f"Pad({x.name}, {pads})", axis)

    def matmul(self, x):
        others = [
            t for t in self.tensors if t.rank == x.rank >= 2 and t.axes[:-2] + t.axes[-1:] == x.axes[:-2] + x.axes[-1:]
        ]
        if not others or sum(map(len, x.axes)) > 4:
            return None
        other, perm = self.floats(self.rng.choice(others)), [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        name = self.emit(f"MatMul({self.floats(x).name}, {self.emit(f'Transpose<perm={perm}>({other.name})')})")
        return Tensor(name, (*x.axes[:-1], other.axes[-2]), FLOAT)
