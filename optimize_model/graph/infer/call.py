"""One node as an inference rule sees it, and the registry of those rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from .. import facts
from ..dims import Atom, Dim, Shape
from ..facts import Fact
from ..nodes import Refusal, attribute, operands, optional
from ..ops import COMPARISONS
from ..sizes import Sizes
from ..tags import Tag

_UNKNOWN_SIZES = Tag[dict[int, Atom]]("unknown sizes")  # by axis


class NodeCall:
    def __init__(self, node: ir.Node, sizes: Sizes, *, trusted: bool) -> None:
        self.node = node
        self.sizes = sizes
        self.trusted = trusted  # the node is sure to run, so its requirements hold

    def has(self, index: int) -> bool:
        return optional(self.node, index) is not None

    def fact(self, index: int) -> Fact:
        return facts.fact(optional(self.node, index))

    def shape(self, index: int = 0) -> Shape:
        if (dims := self.fact(index).shape) is None:
            raise Refusal("unknown shape")
        return tuple(map(self.sizes.resolve, dims))

    def entries(self, index: int) -> list[Dim | None]:
        """The elements of a shape-like input, None where unknown."""
        contents = self.fact(index).contents
        if contents is None:
            (length,) = self.shape(index) or (1,)
            if facts.static(length) > facts.CONTENTS_LIMIT:
                raise Refusal("too long for a shape")
            return [None] * facts.static(length)
        return [None if entry is None else self.sizes.resolve(entry) for entry in contents.ravel().tolist()]

    def integers(self, index: int) -> list[int]:
        return facts.integers(operands(self.node)[index])

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def unknown(self, axis: int, output: int = 0) -> Dim:
        """A size that only the run decides. It is the same atom each time the node is inferred."""
        atoms = _UNKNOWN_SIZES.get(value := self.node.outputs[output]) or _UNKNOWN_SIZES.set(value, {})
        if axis not in atoms:
            atoms[axis] = Atom("unknown")
        return self.sizes.resolve(atoms[axis].dim)

    def filled(self, dims: Sequence[Dim | None], output: int = 0) -> Shape:
        return tuple(self.unknown(axis, output) if dim is None else dim for axis, dim in enumerate(dims))

    def require_equal(self, a: Dim, b: Dim) -> Dim:
        if self.trusted:
            self.sizes.learn_equal(a, b)
        return b if isinstance(b, int) else self.sizes.resolve(a)

    def broadcast(self, *shapes: Shape) -> Shape:
        result: list[Dim] = [1] * max(map(len, shapes))
        for dims in shapes:
            for axis, dim in enumerate(dims, len(result) - len(dims)):
                if self.trusted and result[axis] not in (1, dim) and dim != 1:
                    self.sizes.learn_broadcast(result[axis], dim)
                result[axis] = self.sizes.broadcast(result[axis], dim)
        return tuple(result)


# A rule gives the first output's shape, or a list with a shape or a whole fact for each output.
Inferred = Shape | list[Shape | Fact]
ShapeRule = Callable[[NodeCall], Inferred]
SHAPE_RULES: dict[str, ShapeRule] = {}


def infers(*ops: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


# Those whose result has a type that `result_type` knows, and that their schemas do not tie to the first input's.
TYPED_BY_OPERATOR = COMPARISONS | {
    "ArgMax", "ArgMin", "Cast", "CastLike", "ConstantOfShape", "IsInf", "IsNaN", "NonZero", "RMSNormalization", "Shape",
    "Size", "Where",
}  # fmt: skip


def result_type(call: NodeCall, name: str) -> ir.DataType | None:
    if name in COMPARISONS or name in ("IsNaN", "IsInf"):
        return ir.DataType.BOOL
    if name in ("Shape", "Size", "NonZero", "ArgMax", "ArgMin"):
        return ir.DataType.INT64
    if name == "Cast":
        return ir.DataType(call.attribute("to")) or None
    if name == "ConstantOfShape":
        fill = call.attribute("value")
        return ir.DataType.FLOAT if fill is None else fill.dtype
    return call.fact(1 if name in ("Where", "CastLike") else 0).dtype
