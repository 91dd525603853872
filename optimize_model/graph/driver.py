"""Applies rules until none fires, or the budget runs out. Rules only build replacements; the driver puts them in.

A sweep visits the nodes in topological order. It refreshes a node's facts, merges it with an equal earlier one, and
tries the rules on it. New nodes are visited next, and nodes that lose their last consumer are removed at once, so
order and use counts are right whenever a rule starts. Between two runs, the action of a pass may edit the graph itself.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable

import onnx_ir as ir

from ..config import Step
from ..errors import OptimizeError
from ..storage import subgraphs
from .builder import Builder
from .dims import Atom
from .facts import INFERRED_FROM, UNKNOWN, Fact, fact, set_fact
from .infer import MALFORMED, infer
from .infer.fallback import declared_type
from .nodes import REFUSAL, Refusal, describe, is_used, op, producer, replace_output
from .program import Program
from .rule import Replacement, Rule
from .scope import Scope, node_key

MAX_SWEEPS = 24
_BUDGET_PER_NODE = 40  # rewrites; real graphs need about one
NAME_MARK = "::"  # between the name of an original node and the operator that came of it

# Raises `Refusal` for a new node that the target could not run.
Admission = Callable[[Builder, ir.Node], object]


class UnsettledError(RuntimeError):
    """Some rules undo each other."""


def rewrite(program: Program, rules: Iterable[Rule] = (), admit: Admission | None = None) -> None:
    """Without rules, this only infers facts, merges equal nodes and removes dead ones."""
    _Driver(program, rules, admit).run()


class _Driver:
    def __init__(self, program: Program, rules: Iterable[Rule], admit: Admission | None) -> None:
        self.program = program
        self.admit = admit
        self.rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in rules:
            for name in rule.ops if rule.required or rule.name not in program.disabled else ():
                self.rules[name].append(rule)
        self.visited: set[ir.Node] = set()
        self.budget = 0
        self.changed = False

    def run(self) -> None:
        nodes = list(self.program.graph.all_nodes())
        self.budget = 1000 + _BUDGET_PER_NODE * len(nodes)
        for node in reversed(nodes):
            remove_if_dead(node)
        for _ in range(MAX_SWEEPS):
            self.changed = False
            self.visited.clear()
            self.program.declare_inputs()
            self._sweep(self.program.graph, None)
            if not self.changed:
                break
        if self.program.strict and (self.changed or self.budget <= 0):
            raise UnsettledError(f"the last rewrites were {self.program.steps[-8:]}")

    def _sweep(self, graph: ir.Graph, outer: Scope | None) -> None:
        sizes = self.program.sizes(graph, outer.sizes if outer else None)
        scope, version = Scope(graph, sizes, outer, self.program.graph.inputs), sizes.version
        pending = deque(graph)
        while pending:
            node = pending.popleft()
            if node.graph is not None:
                pending.extendleft(reversed(self._visit(node, scope)))
                scope.passed.add(node)
        self.changed |= sizes.version != version

    def _visit(self, node: ir.Node, scope: Scope) -> list[ir.Node]:
        """Returns the nodes to visit next."""
        scope.position = node
        for body in subgraphs(node):
            _declare_body_inputs(body)
            self._sweep(body, scope)
            INFERRED_FROM.clear(node)
        self._refresh(node, scope)
        if self._hoist(node, scope):
            return []
        if (key := node_key(node)) is not None:
            if (twin := scope.find(key)) is None:
                scope.add(key, node)
            elif (new := self._replace(Builder(self.program, scope), node, twin.outputs)) is not None:
                return new
        for rule in self.rules.get(op(node), ()):
            if (rule.required or not MALFORMED.get(node)) and (new := self._try(rule, node, scope)) is not None:
                return new
        self.visited.add(node)
        scope.offer_measures(node)
        return []

    def _refresh(self, node: ir.Node, scope: Scope) -> None:
        basis = (scope.sizes.version, *map(fact, node.inputs))
        if INFERRED_FROM.get(node) != basis:
            infer(node, scope.sizes, self.program.opset, trusted=True)
            INFERRED_FROM.set(node, basis)

    def _hoist(self, node: ir.Node, scope: Scope) -> bool:
        """Moves work on constants to the main graph, where branches can share it."""
        if scope.outer is None or not fact(node.outputs[0]).fixed:
            return False
        top = scope
        while top.outer:
            top = top.outer
        if any(value.is_graph_output() for value in node.outputs) or not all(_is_in(top, v) for v in node.inputs):
            return False
        assert top.position is not None
        scope.graph.remove(node)
        top.graph.insert_before(top.position, node)
        self.changed = True
        return True

    def _try(self, rule: Rule, node: ir.Node, scope: Scope) -> list[ir.Node] | None:
        limit = self.program.step_limit
        if not rule.required and (self.budget <= 0 or (limit is not None and len(self.program.steps) >= limit)):
            return None
        g = Builder(self.program, scope)
        try:
            replacement = rule.rewrite(g, node)
            if replacement is not None and self.admit:
                _check_admission(g, self.admit)
        except Refusal as refusal:
            REFUSAL.set(node, str(refusal))
            replacement = None
        except Exception as error:
            if self.program.strict or isinstance(error, MemoryError | OSError | OptimizeError):
                raise
            message = " ".join(str(error).split())[:120]
            self.program.crashes.setdefault(rule.name, (describe(node), f"{type(error).__name__}: {message}"))
            replacement = None
        if (
            replacement is not None
            and self.program.left_out
            and Step(rule.name, describe(node)) in self.program.left_out
        ):
            REFUSAL.set(node, f"the rewrite {rule.name} changed the results here")
            replacement = None
        new = None if replacement is None else self._replace(g, node, replacement)
        if new is None:
            g.discard()
        elif not rule.required:
            self.budget -= 1
            self.program.steps.append(Step(rule.name, describe(node)))
        return new

    def _replace(self, g: Builder, node: ir.Node, replacement: Replacement) -> list[ir.Node] | None:
        """Returns the new nodes, or None if nothing would change."""
        graph = g.scope.graph
        pairs = [(old, new) for old, new in _pairs(g, node, replacement) if new is not old and is_used(old)]
        if not pairs or any(value in node.outputs for made in g.created for value in made.inputs):
            return None
        if _only_names_an_output(node, pairs[0][1]):
            return None
        fresh = set(g.created)
        for old, new in pairs:
            if new.producer() in fresh and new.name is None:
                new.name = old.name
            if new.type is None:
                new.type, new.shape = old.type, old.shape
            for reader, index in old.uses():
                if reader not in self.visited and reader not in fresh and reader is not node:
                    reader.replace_input_with(index, new)
            if old.is_graph_output() and old.graph is graph:
                _take_over_output(g, old, new)
        stem = (node.name or "").partition(NAME_MARK)[0]
        for made in g.created:
            made.name = made.name or f"{stem}{NAME_MARK}{made.op_type}"
        graph.insert_before(node, g.created)
        for stale in (node, *(old.producer() for old, _ in pairs), *reversed(g.created)):
            remove_if_dead(stale)
        self.changed = True
        if node.graph is not None:
            self.visited.add(node)
        return g.created


def _check_admission(g: Builder, admit: Admission) -> None:
    trial = Builder(g.program, g.scope)
    try:
        for node in g.created:
            admit(trial, node)
    finally:
        trial.discard()


def _is_in(top: Scope, value: ir.Value | None) -> bool:
    return value is None or (maker := value.producer()) is None or maker.graph is top.graph


def _pairs(g: Builder, node: ir.Node, replacement: Replacement) -> list[tuple[ir.Value, ir.Value]]:
    if isinstance(replacement, ir.Value):
        return [(node.outputs[0], replacement)]
    if isinstance(replacement, dict):
        return list(replacement.items())
    if isinstance(replacement, ir.Graph):
        results, nodes = list(replacement.outputs), list(replacement)
        replacement.outputs.clear()
        replacement.remove(nodes)
        for moved in nodes:
            INFERRED_FROM.clear(moved)
        g.created += nodes
        return list(zip(node.outputs, results))
    return [(old, new) for old, new in zip(node.outputs, replacement) if new is not None]


def _can_be_output(value: ir.Value, graph: ir.Graph) -> bool:
    """An output takes the name of the one it replaces, so it must be free to change its own."""
    maker = value.producer()
    return maker is not None and maker.graph in (graph, None) and not value.is_graph_output()


def _only_names_an_output(node: ir.Node, new: ir.Value) -> bool:
    """Whether the node is the very Identity that replacing it with `new` would have to insert."""
    old = node.outputs[0]
    if op(node) != "Identity" or not old.is_graph_output() or old.uses() or node.graph is None:
        return False
    return not _can_be_output(new, node.graph) and (new is node.inputs[0] or producer(new, "Identity") is not None)


def _take_over_output(g: Builder, old: ir.Value, new: ir.Value) -> None:
    graph = g.scope.graph
    if not _can_be_output(new, graph):
        g.created.append(copy := ir.Node("", "Identity", [new], num_outputs=1))
        new = copy.outputs[0]
    new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
    replace_output(graph, old, new)


def remove_if_dead(node: ir.Node | None) -> None:
    """Removes the node if nothing reads it, and then whatever only it read."""
    stack = [node]
    while stack:
        node = stack.pop()
        if node is None or node.graph is None or any(map(is_used, node.outputs)):
            continue
        inner = [nested for body in subgraphs(node) for nested in body.all_nodes()]
        for gone in (*inner, node):
            for index, value in enumerate(gone.inputs):
                if value is not None:
                    gone.replace_input_with(index, None)
                    stack.append(value.producer())
        node.graph.remove(node)


def _declare_body_inputs(body: ir.Graph) -> None:
    """A loop may change the sizes of what it carries, whatever its body declares."""
    for value in body.inputs:
        if fact(value) is UNKNOWN:
            dims = None if not value.shape else tuple(Atom("unknown").dim for _ in value.shape)
            dtype = declared_type(value)
            set_fact(value, Fact(dtype, None if dtype is None else dims))
