"""Follows one element back through the graph, given which experts its slot may have.

Coordinates are symbolic, so what is found holds for every token, every number of tokens and every routing. An element
that cannot be followed is a `Read` of its own tensor, which is always true.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from ...analysis.operands import aligned, uniform
from ...graph import facts
from ...graph.dims import Dim, Poly, Shape, product
from ...graph.nodes import Refusal, describe, need, op
from ...graph.ops import RESHAPES
from .lengths import length
from .slots import INPUT, Slots, channels_in, strides_of
from .terms import Read, Term, as_term, located, whole

Follower: TypeAlias = Callable[["Trace", ir.Node, ir.Value, Dim], Term]

_MAX_DEPTH = 64  # nodes
_FOLLOWERS: dict[str, Follower] = {}


def follows(*ops: str) -> Callable[[Follower], Follower]:
    def register(follower: Follower) -> Follower:
        _FOLLOWERS.update(dict.fromkeys(ops, follower))
        return follower

    return register


class Trace:
    def __init__(
        self, slots: Slots, experts: np.ndarray, anywhere: Trace | None = None, lacking: int | None = None
    ) -> None:
        self.slots, self.router, self.experts = slots, slots.router, experts
        self.expert = int(experts[0]) if len(experts) == 1 else None
        self.anywhere = anywhere or self  # which assumes nothing
        self.lacking = lacking  # an expert that no slot of the token has
        self._known: dict[tuple[ir.Value, Dim], Term] = {}
        self._depth = 0

    @classmethod
    def of(cls, slots: Slots) -> Trace:
        return cls(slots, np.arange(slots.router.experts))

    def at(self, expert: int) -> Trace:
        """For a slot that has the expert."""
        return Trace(self.slots, np.array([expert]), self.anywhere)

    def apart_from(self, expert: int, *, whole_token: bool) -> Trace:
        """For a slot that has another expert, or a token whose slots all do."""
        others = np.delete(self.anywhere.experts, expert)
        return Trace(self.slots, others, self.anywhere, expert if whole_token else None)

    def element(self, value: ir.Value, offset: Dim) -> Term:
        if (value, offset) not in self._known:
            self._depth += 1
            try:
                need(self._depth < _MAX_DEPTH, "too deep")
                found = self._follow(value, offset)
            except Refusal as refusal:
                found = Read(value, offset, located(refusal, value))
            self._depth -= 1
            self._known[value, offset] = found
        return self._known[value, offset]

    def position(self, value: ir.Value, offset: Dim = 0) -> Dim:
        return whole(self.element(value, offset))

    def length(self, value: ir.Value, axis: int) -> Dim:
        return length(self.anywhere, value, axis)

    def is_choice(self, value: ir.Value, offset: Dim) -> bool:
        """Whether the element is the slot's expert."""
        found = self.anywhere.element(value, offset)
        return isinstance(found, np.ndarray) and np.array_equal(found, self.anywhere.experts)

    def broadcast_strides(self, operand: ir.Value, dims: Shape, offset: Dim, own_axes: int = 0) -> list[Dim]:
        """The operand's strides along the axes of `dims`, but for the last few, which are not broadcast."""
        own, skipped = aligned(operand, len(dims)), len(dims) - facts.rank(operand)
        strides = strides_of(own)
        for axis in range(len(dims) - own_axes):
            if own[axis] == 1:
                strides[axis] = 0
            elif own[axis] != dims[axis]:
                coordinate, size = self.slots.coordinate(offset, dims, axis), self.length(operand, axis - skipped)
                need(self.slots.fits(coordinate, size, self.expert), "its operands may differ in their rows")
        return strides

    def broadcast(self, operand: ir.Value, result: ir.Value, offset: Dim) -> Term:
        dims = facts.shape(result)
        return self.element(operand, self.slots.restride(offset, dims, self.broadcast_strides(operand, dims, offset)))

    def _follow(self, value: ir.Value, offset: Dim) -> Term:
        known, node, channels = facts.fact(value), value.producer(), channels_in(offset)
        if value is self.router.chosen:
            need(offset == self.slots.flat, "the choice of another token or slot is read")
            return as_term(self.experts)
        if known.contents is not None and isinstance(offset, int) and 0 <= offset < known.contents.size:
            entry = known.contents.item(offset)
            if entry is not None and self.slots.is_known(entry):
                return as_term(entry)
        if known.tensor is not None:
            return self._stored(value, offset)
        if node is None or self._is_input_of_experts(node, value, offset):
            return Read(value, offset)
        need(op(node) in _FOLLOWERS, f"{describe(node)} is no step of a feed-forward layer or of its routing")
        if any(channel.name != INPUT for channel in channels):
            self.slots.layers.add(node)
        return _FOLLOWERS[op(node)](self, node, value, offset)

    def _stored(self, value: ir.Value, offset: Dim) -> Term:
        if facts.is_float(value):
            number = uniform(value)
            is_weight = number and channels_in(offset) and facts.known_scalar(value) is None
            return (
                Read(value, offset) if number is None or is_weight else np.asarray(number, facts.dtype(value).numpy())
            )
        numbers = facts.array(value).ravel()
        need(self.slots.fits(offset, numbers.size), "an index is out of range")
        if isinstance(offset, int) or (numbers == numbers[0]).all():
            return np.asarray(numbers[0 if isinstance(offset, Poly) else offset])
        # With fixed sizes, ranges are folded.
        for repeats in {1, self.router.top_k}:
            if np.array_equal(numbers, np.arange(numbers.size) // repeats):
                return as_term(self.slots.split(offset, repeats)[0])
        return Read(value, offset)

    def _is_input_of_experts(self, node: ir.Node, value: ir.Value, offset: Dim) -> bool:
        inputs = [channel for channel in channels_in(offset) if channel.name == INPUT]
        if not inputs or op(node) in RESHAPES or self.router.decides(value) or facts.is_fixed(value):
            return False
        width = self.slots.size_of(inputs[0])
        in_order = offset == self.slots.token * width + inputs[0].dim
        return in_order and product(facts.shape(value)) == self.router.tokens * width
