"""Rebuilds a value that an exporter computed for one size, so that one of its axes follows a symbolic size."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...analysis.operands import data_inputs, on_data
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim
from ...graph.nodes import describe, need, op, operands, optional
from ...graph.ops import ELEMENTWISE, LAYOUT
from ...graph.view import View

_MAX_DEPTH = 64  # nodes


class Stretcher:
    def __init__(self, g: Builder, lengths: set[Dim]) -> None:
        self._g = g
        self._lengths = lengths
        self._done: dict[tuple[ir.Value, int, Dim], ir.Value] = {}
        self.caps: list[tuple[int, str]] = []  # the longest sequence that a value allows, and that value

    def stretch(self, value: ir.Value, axis: int, dim: Dim, depth: int = _MAX_DEPTH) -> ir.Value:
        """Raises `Refusal` where nothing tells what the value would be at another size."""
        key = (value, axis, dim)
        if key not in self._done:
            dims = facts.shape(value)
            wanted = (*dims[:axis], dim, *dims[axis + 1 :])
            node = value.producer()
            if dims[axis] == 1:
                found: ir.Value | None = value
            elif facts.is_constant(value):
                found = self._constant(value, axis, dim)
            else:
                found = self._computed(node, value, axis, dim, depth - 1) if node is not None and depth else None
            self._done[key] = self._g.expand(found or self._start_of(value, axis, dim), wanted)
        return self._done[key]

    def _start_of(self, value: ir.Value, axis: int, dim: Dim, start: int = 0) -> ir.Value:
        """What holds for each position, as position embeddings do, serves any shorter sequence too."""
        size = facts.static(facts.shape(value)[axis]) - start
        need(dim in self._lengths, f"{describe(value)} holds other numbers for each of {size} rows")
        self._g.sizes.learn_at_most(dim, size)
        self.caps.append((size, describe(value)))
        return self._g.slice(value, axis, start, start + dim)

    def _constant(self, value: ir.Value, axis: int, dim: Dim) -> ir.Value | None:
        g, numbers = self._g, facts.array(value)
        first = numbers.take([0], axis)
        if np.all(numbers == first):
            return g.constant(first)
        if numbers.dtype.kind in "if" and np.all(np.diff(numbers, axis=axis) == 1) and dim in self._lengths:
            counted = g.reshape(g.cast(g.range(0, dim), facts.dtype(value)), (dim, *[1] * (numbers.ndim - axis - 1)))
            return g.Add(g.constant(first), counted)
        return None

    def _computed(self, node: ir.Node, value: ir.Value, axis: int, dim: Dim, depth: int) -> ir.Value | None:
        g, name, x = self._g, op(node), operands(node)[0]
        dims = facts.shape(value)
        wanted = (*dims[:axis], dim, *dims[axis + 1 :])

        def broadcast(operand: ir.Value) -> ir.Value:
            own = axis - len(dims) + facts.rank(operand)
            return operand if own < 0 or facts.shape(operand)[own] == 1 else self.stretch(operand, own, dim, depth)

        if name in ELEMENTWISE:
            return on_data(g, node, [broadcast(operand) for operand in data_inputs(node)])
        if name == "Expand":
            return broadcast(x)
        if name == "ConstantOfShape":
            return g.copy(node, g.shape_tensor(wanted))
        if name == "Range" and facts.known_contents(node.inputs[2]) == [1]:
            return g.Range(x, g.Add(x, g.cast(g.size_scalar(dim), facts.dtype(x))), node.inputs[2])
        if name == "Trilu" or (name == "Concat" and axis != facts.axis_of(node, 0)):
            data = operands(node)[: 1 if name == "Trilu" else None]
            return on_data(g, node, [self.stretch(operand, axis, dim, depth) for operand in data])
        if name in ("Gather", "GatherElements"):
            indices, own = operands(node)[1], axis - (facts.axis_of(node, 0) if name == "Gather" else 0)
            along = 0 <= own < facts.rank(indices) and (name == "Gather" or axis == facts.axis_of(node, 0))
            return g.copy(node, x, self.stretch(indices, own, dim, depth)) if along else None
        if name == "MatMul" and facts.rank(x) >= 2 <= facts.rank(right := operands(node)[1]):
            left = x if axis == len(dims) - 1 else broadcast(x)
            return g.MatMul(left, right if axis == len(dims) - 2 else broadcast(right))
        if name == "Slice" and optional(node, 3) is not None:
            return self._sliced(node, axis, dim, depth)
        if name in LAYOUT and (view := View.of(x).through(value, g.sizes)) and view.axes[axis] in View.of(x).axes:
            source = self.stretch(x, View.of(x).axes.index(view.axes[axis]), dim, depth)
            return g.copy(node, source) if name == "Transpose" else g.reshape(source, wanted)
        return None

    def _sliced(self, node: ir.Node, axis: int, dim: Dim, depth: int) -> ir.Value | None:
        x, steps = operands(node)[0], optional(node, 4)
        axes = facts.sliced_axes(node)
        if axis not in axes:
            return self._g.copy(node, self.stretch(x, axis, dim, depth), *node.inputs[1:])
        (start, *_), plain = facts.integers(node.inputs[1]), steps is None or facts.integers(steps) == [1]
        fixed = isinstance(facts.shape(x)[axis], int)
        return self._start_of(x, axis, dim, start) if axes == [axis] and start >= 0 and plain and fixed else None
