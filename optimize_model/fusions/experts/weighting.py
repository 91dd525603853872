"""Builds the weight that each slot gives its expert, from what the graph computes for it."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Poly, product
from ...graph.nodes import Refusal, attributes, need, op, operands
from ...graph.ops import LAYOUT
from .routers import Router, fill_of
from .slots import Slots
from .terms import Apply, Read, Term, blame

_POSITIVE = ("Abs", "Exp", "Relu", "Sigmoid", "Softmax", "Softplus", "Sqrt")
_PICKS = (*LAYOUT, "Expand", "Gather", "GatherElements", "Slice", "TopK")
# The inputs that must not be negative for the result not to be.
_DECIDING = {
    **dict.fromkeys((*_PICKS, "Cast", "Reciprocal", "ReduceMax", "ReduceSum"), slice(1)),
    **dict.fromkeys(("Add", "Concat", "Div", "Min", "Mul"), slice(None)),
    **dict.fromkeys(_POSITIVE, slice(0)),
    "OneHot": slice(2, 3),
    "ScatterElements": slice(0, 3, 2),
    "Where": slice(1, 3),
}


def chosen_experts(g: Builder, router: Router) -> ir.Value:
    return g.reshape(router.chosen, (router.tokens, router.top_k))


def slot_weights(g: Builder, slots: Slots, factors: list[list[Term]]) -> ir.Value:
    """The product of each expert's factors, (tokens, top_k)."""
    built = set()
    for expert, own in enumerate(factors):
        values = _widened(g, [_built(g, slots, expert, factor) for factor in own] or [g.constant(np.float32(1))])
        built.add(functools.reduce(g.Mul, values))
    need(len(built) == 1, "its experts are weighted in different ways")
    return g.expand(built.pop(), (slots.router.tokens, slots.router.top_k))


def _built(g: Builder, slots: Slots, expert: int, term: Term) -> ir.Value:
    router = slots.router
    if isinstance(term, np.ndarray):
        return g.constant(term)
    if isinstance(term, Apply):
        args = _widened(g, [_built(g, slots, expert, arg) for arg in term.args if arg is not None])
        given = [None if arg is None else args.pop(0) for arg in term.args]
        return g.op(term.name, *given, **(attributes(term.node) if term.name == op(term.node) else {}))
    if isinstance(term, Read):
        found = product(facts.shape(term.value)), term.offset
        if found == (slots.count, slots.flat):
            return g.reshape(term.value, (router.tokens, router.top_k))
        if found == (router.tokens * router.experts, slots.token * router.experts + expert):
            return g.GatherElements(
                g.reshape(term.value, (router.tokens, router.experts)), chosen_experts(g, router), axis=1
            )
        if found == (router.tokens, slots.token):
            return g.reshape(term.value, (router.tokens, 1))
        if found == (router.experts, expert):
            return g.Gather(g.reshape(term.value, (router.experts,)), chosen_experts(g, router))
    raise Refusal(blame(None if isinstance(term, Poly) else term, "is not the token's own weight for the expert"))


def _widened(g: Builder, values: list[ir.Value]) -> list[ir.Value]:
    """Factors that Casts kept apart, in one type. Plain numbers take the type of the tensors."""
    floats = sorted(filter(facts.is_float, values), key=lambda v: (not facts.is_constant(v), facts.dtype(v).itemsize))
    kept = [not floats or facts.dtype(value) == ir.DataType.BOOL for value in values]
    return [value if keep else g.cast(value, facts.dtype(floats[-1])) for value, keep in zip(values, kept)]


def is_never_negative(value: ir.Value) -> bool:
    if facts.is_constant(value):
        return bool(np.all(facts.array(value) >= 0))
    if facts.fact(value).dtype == ir.DataType.BOOL or fill_of(value) == 0:
        return True
    if (node := value.producer()) is None:
        return False
    if op(node) in ("Clip", "Max"):
        floors, ceilings = (filter(None, given) for given in (node.inputs[:2], node.inputs[2:]))
        return any(map(is_never_negative, floors)) and all(map(is_never_negative, ceilings))
    return op(node) in _DECIDING and all(map(is_never_negative, operands(node)[_DECIDING[op(node)]]))
