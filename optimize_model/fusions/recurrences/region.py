"""Finds the nodes of a recurrence by data flow alone, whatever they compute.

A region spreads from the exponential of a decay over *analytic* nodes: sums, products, Exp, and moves that depend on
sizes only. It starts where tokens are still apart, at its *leaves*. As it takes no decision on the data, it cannot
agree with another analytic function on random inputs and differ on others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from ...graph import facts
from ...graph.dims import atoms_of
from ...graph.evaluate import FOLDABLE, MOVEMENT
from ...graph.nodes import attribute, describe, need, op, operands, producer
from ...graph.ops import LAYOUT

MOVES = frozenset(MOVEMENT) | {"Cast", "GatherElements", "Pad", "ScatterElements", "ScatterND", "Trilu", "Where"}
_MIXING = frozenset({"CumSum", "Einsum", "Exp", "MatMul", "ReduceSum"})
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Neg", "Sub"})
ANALYTIC = MOVES | _MIXING | _ARITHMETIC | {"ConstantOfShape"}
_MEASURES = ("Shape", "Size")
_NEAR = 4  # nodes between an Exp and the running sum or the state that shows it to be a decay


@dataclass(frozen=True)
class Region:
    nodes: list[ir.Node]
    """In an order in which they can run, with those that compute their sizes."""
    leaves: list[ir.Value]
    output: ir.Value
    state: ir.Value | None
    """The state after the last token, if anything reads it."""

    @property
    def results(self) -> list[ir.Value]:
        return [self.output] if self.state is None else [self.output, self.state]


def _inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _follows_from_sizes(value: ir.Value) -> bool:
    node = value.producer()
    if facts.is_constant(value) or node is None or facts.is_float(value):
        return facts.is_constant(value)
    return op(node) in _MEASURES or (op(node) in FOLDABLE and all(map(_follows_from_sizes, _inputs(node))))


def _is_analytic(node: ir.Node) -> bool:
    if op(node) not in ANALYTIC or not facts.is_float(node.outputs[0]):
        return False
    if op(node) in ("MatMul", "Einsum") and any(map(facts.is_fixed, node.inputs)):
        return False  # a layer
    if attribute(node, "reduction", "none") != "none" or attribute(node, "mode", "constant") != "constant":
        return False
    return all(facts.is_float(value) or _follows_from_sizes(value) for value in _inputs(node))


def _near(node: ir.Node, neighbours: Callable[[ir.Node], Iterable[ir.Node]]) -> list[ir.Node]:
    found = edge = [node]
    for _ in range(_NEAR):
        edge = [other for last in edge for other in neighbours(last) if op(other) in MOVES | _ARITHMETIC]
        found = found + edge
    return found


def _is_stored_state(value: ir.Value) -> bool:
    while (node := producer(value, "Cast", *LAYOUT)) is not None:
        value = operands(node)[0]
    return value.is_graph_input() and (facts.known_rank(value) or 0) >= 3


def is_decay(node: ir.Node) -> bool:
    """Whether it is the Exp of a running sum, or one that scales an input which is then returned, updated."""
    if op(node) != "Exp" or facts.is_fixed(node.outputs[0]):
        return False
    if any(producer(value, "CumSum") for other in _near(node, ir.Node.predecessors) for value in other.inputs):
        return True
    for scaling in _near(node, ir.Node.successors):
        for state in filter(_is_stored_state, operands(scaling)) if op(scaling) == "Mul" else ():
            later = (value for other in _near(scaling, ir.Node.successors)[1:] for value in other.outputs)
            if any(value.is_graph_output() and facts.known_rank(value) == facts.known_rank(state) for value in later):
                return True
    return False


def _before(values: Iterable[ir.Value], enters: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """The nodes that lead to the values, each after its inputs' and in an order that only the structure decides."""
    ordered, seen = [], set()
    stack = [(value.producer(), False) for value in values]
    while stack:
        node, finished = stack.pop()
        if node is not None and finished:
            ordered.append(node)
        elif node is not None and node not in seen and enters(node):
            seen.add(node)
            stack.append((node, True))
            if not is_known_size(node):
                stack += [(value.producer(), False) for value in _inputs(node)]
    return ordered


def is_known_size(node: ir.Node) -> bool:
    """Whether it reads a shape that the sizes of the model's inputs give."""
    sizes = facts.known_contents(node.outputs[0]) if op(node) in _MEASURES else None
    return sizes is not None and all(atom.kind == "input" for dim in sizes for atom in atoms_of(dim))


def mixing_nodes(decay: ir.Node) -> list[ir.Node]:
    """The analytic nodes around a decay that are, or come after, an exponential or a sum along an axis."""
    found, count = [decay], 0
    while count < len(found):
        count, seen = len(found), set(found)
        for node in found:
            for reader in node.successors():
                if reader not in seen and reader.graph is decay.graph and _is_analytic(reader):
                    seen.add(reader)
                    found.append(reader)
        mixed: dict[ir.Node, None] = {}
        for node in _before((node.outputs[0] for node in found), lambda n: n.graph is decay.graph and _is_analytic(n)):
            if op(node) in _MIXING or any(other in mixed for other in node.predecessors()):
                mixed[node] = None
        found = list(mixed)
    return found


def _ends_at(node: ir.Node) -> bool:
    """Whether a node that still works on each token alone prepares an operand: a bias, a mask, a choice of channels."""
    name, data = op(node), operands(node)[0]
    if name in ("Gather", "Slice") and all(map(facts.is_constant, node.inputs[1:])) and not facts.is_fixed(data):
        axes = facts.sliced_axes(node) if name == "Slice" else [facts.axis_of(node, 0)]
        return all(isinstance(size := facts.shape(data)[axis], int) and size > 1 for axis in axes)
    if name == "Cast":  # its rounding is kept
        return facts.is_float(data) and facts.dtype(node.outputs[0]) in facts.HALF_TYPES
    if name == "Mul":
        return any((cast := producer(value, "Cast")) is not None and not _is_analytic(cast) for value in node.inputs)
    return name in ("Add", "Split", "Sub")


def _ungated(value: ir.Value, mixed: set[ir.Node]) -> ir.Value:
    """The output before whatever multiplies it in the end."""
    found = value
    while (node := value.producer()) is not None and op(node) not in _MIXING:
        inner = [operand for operand in _inputs(node) if operand.producer() in mixed]
        if len(inner) != 1:
            break
        (value,) = inner
        found = value if op(node) in ("Mul", "Div") else found
    return found


def _leaves(nodes: list[ir.Node]) -> list[ir.Value]:
    inside = set(nodes)
    read = (value for node in nodes if not is_known_size(node) for value in _inputs(node))
    return list(dict.fromkeys(v for v in read if v.producer() not in inside and not facts.is_constant(v)))


def find_region(decay: ir.Node) -> Region:
    ordered = mixing_nodes(decay)
    mixed = set(ordered)

    def enters(node: ir.Node) -> bool:
        if node in mixed or _follows_from_sizes(node.outputs[0]):
            return True
        return node.graph is decay.graph and _is_analytic(node) and not _ends_at(node)

    def leaves_region(value: ir.Value) -> bool:
        return value.is_graph_output() or any(r not in mixed and op(r) not in _MEASURES for r in value.consumers())

    exits = [value for node in ordered for value in node.outputs if leaves_region(value)]
    need(len(exits) in (1, 2), f"more than its output and its last state are read: see {describe(exits[0])}")
    # The output depends on all that the state does, and on the query.
    *states, last = sorted(exits, key=lambda value: len(_leaves(_before([value], enters))))
    results = [_ungated(last, mixed), *states]
    nodes = _before(results, enters)
    _need_no_other_reader(nodes, mixed, results)
    return Region(nodes, _leaves(nodes), results[0], states[0] if states else None)


def _need_no_other_reader(nodes: list[ir.Node], mixed: set[ir.Node], results: list[ir.Value]) -> None:
    """Even a reader of a shape would keep the nodes alive."""
    inside, doomed = set(nodes), set()
    for node in nodes:
        if node in mixed or any(other in doomed for other in node.predecessors()):
            doomed.add(node)
            for value in node.outputs:
                for reader in value.consumers() if value not in results else ():
                    need(reader in inside, f"{describe(reader)} reads one of its intermediate values")
