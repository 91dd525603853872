"""Follows an element through element-wise operators, sums and products."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...analysis.masks import is_absolute
from ...graph import facts
from ...graph.dims import Dim, Poly, as_atom, product
from ...graph.evaluate import FOLDABLE, evaluate
from ...graph.nodes import attribute, need, op, operands, optional
from ...graph.ops import ELEMENTWISE
from .slots import HIDDEN, INPUT, OUTPUT, channels_in
from .terms import Apply, Read, Term, Total, as_term, number_in, whole
from .trace import Trace, follows

_KEEPS_ZERO = ("core.Swish", "Gelu", "ms.Gelu")
_HOLDS_POSITIONS = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_EXACT = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_NEUTRAL = {"Add": 0, "Mul": 1}


def _is_beside_experts(trace: Trace, value: ir.Value, offset: Dim) -> bool:
    """Arithmetic that neither is in an expert nor depends on the choice is left in the graph."""
    in_expert = any(channel.name != INPUT for channel in channels_in(offset))
    return facts.is_float(value) and not (in_expert or facts.is_fixed(value) or trace.router.decides(value))


@follows(*ELEMENTWISE - {"Identity"})
def _elementwise(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    if _is_beside_experts(trace, value, offset):
        return Read(value, offset)
    name, dtype = op(node), facts.dtype(value)
    args = [None if operand is None else trace.broadcast(operand, value, offset) for operand in node.inputs]
    given = [arg for arg in args if arg is not None]
    if name in FOLDABLE and all(isinstance(arg, np.ndarray) for arg in given):
        need(name != "Div" or np.all(np.asarray(args[1])), "it divides by zero")
        return as_term(evaluate(node, args, dtype.numpy())[0])  # type: ignore[arg-type]
    if name == "Where" and (condition := number_in(given[0])) is not None:
        return given[1 if condition else 2]
    if any(isinstance(arg, Poly) for arg in given) and name != "And":
        return _of_positions(trace, node, given)
    return combined(name, args, node)


def combined(name: str, args: list[Term | None], node: ir.Node) -> Term:
    numbers = list(map(number_in, args))
    if (name in ("Mul", "And") and 0 in numbers) or (name in ("Div", *_KEEPS_ZERO) and numbers[0] == 0):
        return as_term(0)
    if (
        name in _NEUTRAL
        and _NEUTRAL[name] in numbers
        and (other := args[1 - numbers.index(_NEUTRAL[name])]) is not None
    ):
        return other
    return Apply(name, tuple(args), node)


def _of_positions(trace: Trace, node: ir.Node, args: list[Term]) -> Term:
    name, result, (first, *others) = op(node), node.outputs[0], map(whole, args)
    if name in ("Less", "GreaterOrEqual") and trace.slots.is_position(first - others[0]):
        return as_term(name != "Less")
    need(facts.dtype(result) in _HOLDS_POSITIONS, "a position is compared or rounded")
    if name in ("Div", "Mod") and not facts.is_float(result):
        need(trace.slots.is_position(first), "a position may be negative")
        return as_term(trace.slots.split(first, others[0])[name == "Mod"])
    need(name in _EXACT or name == "Cast", "a position is changed")
    return as_term(first if name == "Cast" else _EXACT[name](first, *others))


@dataclass(frozen=True)
class Contraction:
    """An element of a MatMul or a reduction, which combines `size` terms."""

    node: ir.Node
    size: Dim
    term: Callable[[Trace, Dim], Term]

    def part(self, trace: Trace, number: int, size: int, level: str = HIDDEN) -> Term:
        """The sum of the `number`th run of `size` terms."""
        if size == 1:
            return self.term(trace, number)
        index = trace.slots.index(level, size)
        term, channel = self.term(trace, number * size + index), as_atom(index)
        assert channel is not None
        return term if number_in(term) == 0 else Total(channel, term, self.node)


def contraction(trace: Trace, node: ir.Node, offset: Dim) -> Contraction:
    first, dims, slots = operands(node)[0], facts.shape(node.outputs[0]), trace.slots
    if op(node) not in ("Gemm", "MatMul"):
        axes, given = facts.reduced_axes(node), facts.shape(first)
        need(axes and axes[-1] - axes[0] == len(axes) - 1, "it reduces axes that lie apart")
        size, inner = product(trace.length(first, axis) for axis in axes), product(given[axes[-1] + 1 :])
        outer = product(given[: axes[0]])
        start = slots.restride(offset, (outer, inner), (size * inner, 1))
        return Contraction(node, size, lambda trace, index: trace.element(first, start + index * inner))
    second = operands(node)[1]
    need(min(facts.rank(first), facts.rank(second)) >= 2, "it multiplies by a vector")
    *left, row, depth_left = trace.broadcast_strides(first, dims, offset, own_axes=2)
    *right, depth_right, column = trace.broadcast_strides(second, dims, offset, own_axes=2)
    is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1 and not attribute(node, "transA", 0)
    need(is_plain, "it scales or transposes its operands")
    if attribute(node, "transB", 0):
        depth_right, column = column, depth_right
    starts = slots.restride(offset, dims, (*left, row, 0)), slots.restride(offset, dims, (*right, 0, column))

    def term(trace: Trace, index: Dim) -> Term:
        a, b = (
            trace.element(first, starts[0] + index * depth_left),
            trace.element(second, starts[1] + index * depth_right),
        )
        return combined("Mul", [a, b], node)

    return Contraction(node, facts.shape(first)[-1], term)


@follows("MatMul", "ReduceSum", "ReduceMax")
def _contract(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    if _is_beside_experts(trace, value, offset):
        return Read(value, offset)
    levels, terms = {channel.name for channel in channels_in(offset)}, contraction(trace, node, offset)
    if not levels:
        is_count = terms.size == trace.slots.count and isinstance(offset, int) and op(node) == "ReduceSum"
        own = terms.size == trace.router.top_k and trace is not trace.anywhere
        return _over_slots(trace, node, terms, offset) if own or not is_count else _count(trace.anywhere, terms)
    need(INPUT not in levels and op(node) != "ReduceMax", "it is no layer of an expert")
    return terms.part(trace, 0, facts.static(terms.size, "the depth"), HIDDEN if levels == {OUTPUT} else INPUT)


@follows("Gemm")
def _gemm(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    total, bias = _contract(trace, node, value, offset), optional(node, 2)
    if bias is None or isinstance(total, Read):
        return total
    return combined("Add", [total, trace.broadcast(bias, value, offset)], node)


def _over_slots(trace: Trace, node: ir.Node, terms: Contraction, offset: Dim) -> Term:
    """Of a token's slots, only the one with a given expert may count."""
    expert = trace.expert if trace.lacking is None else trace.lacking
    need(terms.size == trace.router.top_k and expert is not None, "it combines several experts")
    need(trace.slots.indices_in(offset) <= trace.slots.indices_in(trace.slots.token), "it compares slots")
    assert expert is not None
    others = terms.term(trace.apart_from(expert, whole_token=False), trace.slots.slot)
    need(number_in(others) == 0, "it combines several experts")
    found = terms.term(trace, trace.slots.slot)
    need(op(node) != "ReduceMax" or number_in(found) in (0, 1), "it is no mask")
    return found


def _count(trace: Trace, terms: Contraction) -> Term:
    return counted(trace, terms.term(trace, trace.slots.flat), terms.term(trace, trace.slots.place))


def counted(trace: Trace, *candidates: Term) -> Term:
    """The sum over all slots of a number that depends on the slot's expert alone."""
    tables = [table for table in candidates if isinstance(table, np.ndarray)]
    need(tables, "it counts something other than the experts' rows")
    table = np.broadcast_to(tables[0], trace.experts.shape)
    return as_term(sum(whole(np.asarray(table[e])) * trace.slots.routed_to(e) for e in np.flatnonzero(table).tolist()))


@follows("CumSum")
def _running_total(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    if trace is not trace.anywhere:
        return trace.anywhere.element(value, offset)
    is_plain = facts.rank(value) == 1 and facts.dtype(value) in _HOLDS_POSITIONS and not attribute(node, "reverse", 0)
    need(is_plain, "it is no running count of rows")
    count = facts.static(offset) + 1 - attribute(node, "exclusive", 0)
    return as_term(sum(trace.position(operands(node)[0], index) for index in range(count)))


@follows("Softmax")
def _softmax(trace: Trace, node: ir.Node, value: ir.Value, offset: Dim) -> Term:
    """An expert that is masked out has no weight."""
    scores = operands(node)[0]
    if trace.lacking is not None and offset == trace.slots.token * trace.router.experts + trace.lacking:
        fill = number_in(trace.element(scores, offset))
        is_row = facts.axis_of(node, -1) == facts.rank(value) - 1 and facts.width(value) == trace.router.experts
        if fill is not None and is_row and is_absolute(fill, facts.dtype(value)):
            need(number_in(trace.at(trace.lacking).element(scores, offset)) is None, "it masks the chosen experts too")
            return as_term(0)
    return Read(value, offset)
