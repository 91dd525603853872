"""Finds the tensors that choose experts, and marks the nodes that depend on each."""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import dataclass

import onnx_ir as ir

from ...analysis.operands import uniform
from ...graph import facts
from ...graph.dims import Dim, product
from ...graph.nodes import Refusal, attribute, maker_of, need, op, operands, producer
from ...graph.program import Program
from ...graph.tags import Tag


@dataclass(eq=False)
class Router:
    """Gives each token `top_k` slots, and each slot of a token another expert."""

    chosen: ir.Value
    scores: ir.Value
    tokens: Dim
    top_k: int
    experts: int
    order: int
    is_for_integers: bool  # its experts are to be quantized
    refusal: str = ""
    found: int = 0  # the most of its experts that one sum holds
    replaced: ir.Node | None = None  # the end of its sum, which has the target's refusal
    is_settled: bool = False  # its experts were read, whether or not the target takes them

    def decides(self, value: ir.Value) -> bool:
        return (node := value.producer()) is not None and ROUTER.get(node) is self


ROUTER = Tag[Router]("router")  # the latest one that a node depends on


def find_routers(program: Program, *, quantizes: bool = False) -> None:
    for order, node in enumerate(program.graph.all_nodes() if program.has("TopK", "ArgMax") else ()):
        makers = (maker for value in node.inputs if value is not None and (maker := value.producer()))
        routers = [router for maker in makers if (router := ROUTER.get(maker))]
        with contextlib.suppress(Refusal):
            routers += filter(None, [_read_router(node, order, quantizes)])
        if routers:
            ROUTER.set(node, max(routers, key=lambda router: router.order))


def _read_router(node: ir.Node, order: int, quantizes: bool) -> Router | None:
    picks = [node]
    if op(node) == "Concat" and _picks_in_turn(node):
        picks = list(map(maker_of, operands(node)))
    elif op(node) not in ("TopK", "ArgMax"):
        return None
    scores = operands(picks[0])[0]
    if not facts.is_float(scores) or not all(map(_is_along_rows, picks)) or facts.width(scores) < 2:
        return None
    top_k = facts.integers(node.inputs[1])[0] if op(node) == "TopK" else len(picks)
    need(top_k > 0, "it chooses nothing")
    return Router(
        node.outputs[-1], scores, product(facts.shape(scores)[:-1]), top_k, facts.width(scores), order, quantizes
    )


def _is_along_rows(node: ir.Node) -> bool:
    return facts.axis_of(node, -1 if op(node) == "TopK" else 0) == facts.rank(operands(node)[0]) - 1


def _picks_in_turn(concat: ir.Node) -> bool:
    """Whether each part is the ArgMax of what is left when the parts before it are struck out."""
    parts = operands(concat)
    if not all(producer(part, "ArgMax") and attribute(maker_of(part), "keepdims", 1) for part in parts):
        return False
    for earlier, later in itertools.pairwise(parts):
        strike = producer(maker_of(later).inputs[0], "ScatterElements")
        if strike is None or strike.inputs[:2] != (maker_of(earlier).inputs[0], earlier):
            return False
        if not _is_along_rows(strike) or fill_of(operands(strike)[2]) != -math.inf:
            return False
    return _is_along_rows(concat)


def fill_of(value: ir.Value) -> float | None:
    """The one number that a tensor is filled with."""
    if node := producer(value, "ConstantOfShape"):
        return 0 if (fill := attribute(node, "value")) is None else fill.numpy().item()
    return fill_of(operands(node)[0]) if (node := producer(value, "Expand")) else uniform(value)
