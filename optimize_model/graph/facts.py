"""What is known about a value before the model runs, and the accessors that rules read it with.

The accessors without `known_` in their name raise `Refusal` when the answer is unknown, so a rule can be written
for the case where everything is known.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .dims import Dim, Shape
from .nodes import Refusal, attribute, describe, operands, optional
from .tags import Tag

CONTENTS_LIMIT = 32  # elements; shapes, axes and pads are shorter
SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
INTEGER_TYPES = tuple(ir.DataType[f"{kind}{bits}"] for kind in ("INT", "UINT") for bits in (8, 16, 32, 64))
FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass(eq=False, slots=True)
class Fact:
    dtype: ir.DataType | None = None
    shape: Shape | None = None
    contents: np.ndarray | None = None  # of a small integer tensor: a `Dim` for each element, None where unknown
    tensor: ir.TensorProtocol | None = None  # of a constant
    fixed: bool = False  # a constant, or computed from constants alone

    def says_the_same(self, other: Fact) -> bool:
        mine, theirs = (None if fact.contents is None else fact.contents.tolist() for fact in (self, other))
        return (self.dtype, self.shape, self.fixed, mine) == (other.dtype, other.shape, other.fixed, theirs)


UNKNOWN = Fact()
_FACT = Tag[Fact]("fact")
# What a node's facts were last inferred from: the version of the sizes, and the facts of its inputs.
INFERRED_FROM = Tag[tuple[object, ...]]("inferred from")


def fact(value: ir.Value | None) -> Fact:
    return UNKNOWN if value is None else _FACT.get(value) or UNKNOWN


def set_fact(value: ir.Value, known: Fact) -> None:
    _FACT.set(value, known)


def forget_fact(value: ir.Value) -> None:
    _FACT.clear(value)


def fact_of_tensor(tensor: ir.TensorProtocol) -> Fact:
    known = Fact(tensor.dtype, tuple(tensor.shape.numpy()), tensor=tensor, fixed=True)
    if tensor.dtype in SIZE_TYPES and tensor.size <= CONTENTS_LIMIT:
        known.contents = tensor.numpy().astype(np.int64).astype(object)
    return known


def dtype(value: ir.Value) -> ir.DataType:
    if (known := fact(value).dtype) is None:
        raise Refusal(f"the type of {describe(value)} is unknown")
    return known


def shape(value: ir.Value) -> Shape:
    if (known := fact(value).shape) is None:
        raise Refusal(f"the shape of {describe(value)} is unknown")
    return known


def rank(value: ir.Value) -> int:
    return len(shape(value))


def known_rank(value: ir.Value) -> int | None:
    return None if (dims := fact(value).shape) is None else len(dims)


def static(dim: Dim, what: str = "a size") -> int:
    if not isinstance(dim, int):
        raise Refusal(f"{what} is not known before the model runs")
    return dim


def width(value: ir.Value) -> int:
    """The fixed size of the last axis."""
    dims = shape(value)
    return static(dims[-1] if dims else 1, f"the width of {describe(value)}")


def is_float(value: ir.Value) -> bool:
    return fact(value).dtype in FLOAT_TYPES


def is_constant(value: ir.Value | None) -> bool:
    return fact(value).tensor is not None


def is_fixed(value: ir.Value | None) -> bool:
    """Whether the value is the same in every run: a constant, or one that is left unfolded to keep weights shared."""
    return fact(value).fixed


def array(value: ir.Value | None) -> np.ndarray:
    if (tensor := fact(value).tensor) is None:
        raise Refusal(f"{describe(value) if value is not None else 'an input'} is not a constant")
    return tensor.numpy()


def known_scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element. Its rank can still broadcast: see `scalar_for`."""
    tensor = fact(value).tensor
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING or "COMPLEX" in tensor.dtype.name:
        return None
    return tensor.numpy().item()


def scalar_for(value: ir.Value, other: ir.Value) -> float | None:
    """The number in a one-element constant that leaves the shape of `other` as it is."""
    number = known_scalar(value)
    return number if number is not None and rank(value) <= len(fact(other).shape or ()) else None


def known_contents(value: ir.Value | None) -> list[Dim] | None:
    """Every element of a small integer tensor, flattened."""
    contents = fact(value).contents
    entries = None if contents is None else contents.ravel().tolist()
    return None if entries is None or None in entries else entries


def contents(value: ir.Value | None) -> list[Dim]:
    if (entries := known_contents(value)) is None:
        raise Refusal(f"the contents of {describe(value) if value is not None else 'an input'} are unknown")
    return entries


def integers(value: ir.Value | None) -> list[int]:
    if is_constant(value):
        return array(value).ravel().tolist()
    return [static(entry) for entry in contents(value)]


def axis_of(node: ir.Node, default: int, name: str = "axis") -> int:
    """An axis attribute, counted from the front of the first input."""
    axis: int = attribute(node, name, default)
    first = node.inputs[0]
    if first is None or (axis >= 0 and known_rank(first) is None):
        return axis
    return axis if axis == rank(first) and node.op_type == "Flatten" else _from_front(axis, rank(first))


def _from_front(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Refusal(f"the axis {axis} is out of range")
    return axis % rank


def reduced_axes(node: ir.Node) -> list[int]:
    """The axes that a reduction works on, sorted and counted from the front."""
    first, given = operands(node)[0], optional(node, 1)
    axes = [] if given is None else integers(given)
    if not axes and not attribute(node, "noop_with_empty_axes", 0):
        return list(range(rank(first)))
    return sorted({_from_front(axis, rank(first)) for axis in axes})


def permutation(node: ir.Node) -> list[int]:
    return list(attribute(node, "perm") or reversed(range(rank(operands(node)[0]))))


def sliced_axes(node: ir.Node) -> list[int]:
    """The axes that a Slice cuts, in the order of its bounds and counted from the front."""
    (data, starts, *_), given = operands(node), optional(node, 3)
    return [_from_front(axis, rank(data)) for axis in (range(width(starts)) if given is None else integers(given))]


def slice_steps(node: ir.Node) -> list[int]:
    given = optional(node, 4)
    return [1] * len(sliced_axes(node)) if given is None else integers(given)
