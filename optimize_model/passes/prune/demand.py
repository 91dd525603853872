"""Proves which padded positions of a model's (batch, length, ...) tensors cannot reach an output."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from typing import TypeAlias

import onnx_ir as ir

from ...analysis.masks import HIDES, is_absolute
from ...analysis.operands import aligned, uniform
from ...graph import facts
from ...graph.attention import BIAS, KEY, KEY_MASK, PAST_KEY, VALUE
from ...graph.dims import Shape
from ...graph.elements import cases
from ...graph.nodes import Refusal, attribute, describe, op, operands, optional, producer
from ...graph.ops import RESHAPES
from ...graph.positions import Place, Positions
from ...graph.program import Program
from ..simplify.casts import is_lossless
from .rowwise import row_inputs
from .selections import position_read, positions_read

# A position: 0 is the first, -1 the last, and a (batch, 1, 1) tensor has one for each sequence.
Position: TypeAlias = int | ir.Value
# The positions that are read even if they are padding; or else why any may be read.
Demand: TypeAlias = frozenset[Position] | str
REAL_ONLY: Demand = frozenset()
_BY_POSITION = ("Gather", "core.Attention", "core.Rotary")  # understood only with the tokens on axis 1


class Demands:
    """What is read of each node's results, where `mask` (batch, length) is zero at padded positions."""

    def __init__(self, program: Program, mask: ir.Value, zeroed: Collection[ir.Value] | None) -> None:
        """With `zeroed`, the user gives up the padded positions of these outputs and vouches for the masks."""
        self.program = program
        self.mask = mask
        self.tokens = facts.shape(mask)
        self._origin = _origin(program, mask)
        self._zeroed = zeroed
        self._fills: dict[ir.Value, float | None] = {}
        self.of: dict[ir.Node, Demand] = {}
        for node in reversed(program.graph):
            if all(map(self._token_axis, node.outputs[: 1 if op(node) == "core.Attention" else None])):
                self.of[node] = _joined(demand for value in node.outputs for demand in self._on(value))

    def has_tokens(self, value: ir.Value) -> bool:
        return self._token_axis(value) == 1

    def _token_axis(self, value: ir.Value) -> int | None:
        """A single key head may lie between the batch and the length."""
        dims, (batch, length) = facts.fact(value).shape or (), self.tokens
        return 1 if dims[:2] == (batch, length) else 2 if dims[:3] == (batch, 1, length) else None

    def fill_of(self, attention: ir.Node) -> float | None:
        """The most that a padded key's score gets added; None if the attention does not mask by this mask."""
        key_mask, bias = optional(attention, KEY_MASK), optional(attention, BIAS)
        if key_mask is not None and self._follows(key_mask, self.tokens) is True:
            return attribute(attention, "fill")
        if bias is not None and bias not in self._fills:
            self._fills[bias] = _fill_in_bias(self.program, bias, self.mask)
        return None if bias is None else self._fills[bias]

    def _on(self, value: ir.Value) -> Iterator[Demand]:
        if value.is_graph_output() and value not in (self._zeroed or ()):
            yield f"the output '{value.name}' holds them"
        for reader, slot in value.uses():
            try:
                demand = self._by(reader, slot) if reader.graph is self.program.graph else None
            except Refusal:
                demand = None
            yield f"{describe(reader)} reads them" if demand is None else demand

    def _by(self, reader: ir.Node, slot: int) -> Demand | None:
        name = op(reader)
        if name in ("Shape", "Size"):
            return REAL_ONLY
        if not self.has_tokens(operands(reader)[slot]):
            return self.of.get(reader) if name not in _BY_POSITION and self._keeps_tokens(reader, slot) else None
        if self._masks(reader, slot):
            return REAL_ONLY
        if name == "core.Attention" and slot in (KEY, VALUE):
            return self._as_key(reader) if facts.rank(operands(reader)[slot]) == 3 else None
        if name in ("Gather", "Slice") and slot == 0 and (position := position_read(self.program, reader)) is not None:
            return frozenset([position])
        if slot == 0 and (positions := positions_read(reader)) is not None:
            return frozenset([positions])
        return self.of.get(reader) if self._keeps_tokens(reader, slot) else None

    def _keeps_tokens(self, reader: ir.Node, slot: int) -> bool:
        """Whether each token of the result comes from the same token of this input."""
        if op(reader) in ("core.Attention", "core.Rotary", *RESHAPES):
            return slot == 0
        if op(reader) == "Gather":
            return slot == 0 and facts.axis_of(reader, 0) > 1
        axes = {0: 0, self._token_axis(reader.outputs[0]) or 1: self._token_axis(operands(reader)[slot])}
        return reader in self.of and all((row_inputs(reader, at) or {}).get(slot) == own for at, own in axes.items())

    def _as_key(self, attention: ir.Node) -> Demand | None:
        if (fill := self.fill_of(attention)) is None or optional(attention, PAST_KEY) is not None:
            return None
        # The -10000 of old models hides padding in practice, but a large enough score would outweigh it.
        if self._zeroed is None and not is_absolute(fill, facts.dtype(attention.outputs[0])):
            return f"{describe(attention)} lowers their scores by only {-fill:g}"
        return REAL_ONLY

    def _masks(self, reader: ir.Node, slot: int) -> bool:
        """Whether the reader replaces this input's padded positions, or multiplies them by zero."""
        name, inputs = op(reader), operands(reader)
        if name not in ("Mul", "Where", "MatMul"):
            return False
        rank = facts.rank(inputs[slot])
        column = (*self.tokens, *[1] * (rank - 2))
        if name == "MatMul":
            return slot == 1 and rank == 3 and self._follows(inputs[0], (self.tokens[0], 1, self.tokens[1])) is True
        if facts.rank(reader.outputs[0]) != rank:
            return False
        if name == "Mul":
            return self._follows(inputs[1 - slot], column) is True
        return slot > 0 and self._follows(inputs[0], column) is (slot == 1)

    def _follows(self, value: ir.Value, dims: Shape) -> bool | None:
        """True if the value is non-zero at the real tokens alone, False if at the padded ones; laid out as `dims`."""
        while (node := producer(value, "Expand", "Cast")) is not None and _keeps_zeros(self.program, node):
            value = operands(node)[0]
        if facts.rank(value) > len(dims) or aligned(value, len(dims)) != dims:
            return None
        source, positive = _origin(self.program, value)
        return positive == self._origin[1] if source is self._origin[0] else None


def _fill_in_bias(program: Program, bias: ir.Value, mask: ir.Value) -> float | None:
    """For a bias that is more than padding, such as a window: the highest that it gets at a padded key."""
    source, positive = _origin(program, mask)
    (batch, length), dims = facts.shape(mask), facts.shape(bias)
    if (dims[0], dims[3]) != (batch, length):
        return None
    positions = Positions(dims, program.sizes(program.graph))
    is_plain = positive and (facts.fact(source).shape == (batch, length) or source is uncut(program, mask))
    real, highest = Place(source if is_plain else mask, (positions.index[0], positions.index[3])), -math.inf
    try:
        for case, element in cases(Place(bias, positions.index), positions, program.bits):
            if not case.verdict(real):
                if not isinstance(element, int | float) or not element <= HIDES:
                    return None
                highest = max(highest, element)
        # A real query that does not see itself may see no real key at all, and then it reads the padded ones.
        own = (*positions.index[:2], positions.index[3], positions.index[3])
        for case, element in cases(Place(bias, own), positions, program.bits) if dims[2] == length else ():
            if case.verdict(real) is not False and isinstance(element, int | float) and element <= HIDES:
                return None
    except Refusal:
        return None
    return highest


def _origin(program: Program, value: ir.Value) -> tuple[ir.Value, bool]:
    """The tensor whose zeros the value has in the same order (True), or has everywhere else (False)."""
    positive = True
    while (node := value.producer()) is not None:
        name = op(node)
        if name == "Not" or (name == "Equal" and facts.known_scalar(node.inputs[1]) == 0):
            positive = not positive
        elif not (name in RESHAPES or (name == "Cast" and _keeps_zeros(program, node))):
            break
        value = operands(node)[0]
    return uncut(program, value), positive


def uncut(program: Program, mask: ir.Value) -> ir.Value:
    """The mask whose first rows and columns this is. An exporter may leave its sizes unrelated to the ids'."""
    while (node := producer(mask, "Cast", "Slice")) is not None and facts.known_rank(mask) == 2:
        if not (_is_prefix(node) if op(node) == "Slice" else _keeps_zeros(program, node)):
            break
        mask = operands(node)[0]
    return mask


def _is_prefix(cut: ir.Node) -> bool:
    starts, steps = (uniform(optional(cut, slot)) for slot in (1, 4))
    return starts == 0 and (steps == 1 or optional(cut, 4) is None)


def _keeps_zeros(program: Program, node: ir.Node) -> bool:
    x, target = operands(node)[0], facts.fact(node.outputs[0]).dtype
    if target is None or facts.fact(x).dtype is None:
        return False
    if op(node) != "Cast" or target == ir.DataType.BOOL or is_lossless(facts.dtype(x), target):
        return True
    return facts.dtype(x).is_integer() and (target.is_floating_point() or x.name in program.mask_inputs)


def _joined(demands: Iterator[Demand]) -> Demand:
    def join(a: Demand, b: Demand) -> Demand:
        return a if isinstance(a, str) else b if isinstance(b, str) else a | b

    return functools.reduce(join, demands, REAL_ONLY)
