"""Replaces calls of local functions by their bodies.

onnx-ir's own pass takes time quadratic in the calls of one function, and refuses a function whose opset differs from
the model's even where its operators are the same.
"""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from ..errors import InputError
from .names import UniqueNames
from .traversal import subgraphs

# A function here is the fallback for an operator that ONNX Runtime has a kernel for.
_KEPT_DOMAIN = "com.microsoft"
_REMEDY = "export the model without local functions"


def inline_functions(model: ir.Model) -> None:
    """Needs sorted bodies and no recursion. Only functions that are still called remain."""
    if not model.functions:
        return
    _inline_calls(model.graph, model, UniqueNames(_names_in(model.graph)))
    called: set[ir.OperatorIdentifier] = set()
    pending = [model.graph]
    while pending:
        for node in pending.pop().all_nodes():
            if (identifier := node.op_identifier()) in model.functions and identifier not in called:
                called.add(identifier)
                pending.append(model.functions[identifier].graph)
    for identifier in model.functions.keys() - called:
        del model.functions[identifier]


def _names_in(root: ir.Graph) -> Iterator[str | None]:
    for graph in (root, *root.subgraphs()):
        yield from (*graph.initializers, *(value.name for value in graph.inputs))
        for node in graph:
            yield from (node.name, *(value.name for value in node.outputs))


def _inline_calls(graph: ir.Graph, model: ir.Model, names: UniqueNames) -> None:
    # The iteration also visits the nodes that it inserts, which inlines nested calls.
    for node in graph:
        function = model.functions.get(node.op_identifier())
        if function is None or function.domain == _KEPT_DOMAIN:
            for subgraph in subgraphs(node):
                _inline_calls(subgraph, model, names)
        else:
            _InlinedCall(node, function, model, names).expand(graph)


class _InlinedCall:
    """One copy of a function's body."""

    def __init__(self, node: ir.Node, function: ir.Function, model: ir.Model, names: UniqueNames) -> None:
        if len(node.inputs) > len(function.inputs) or len(node.outputs) > len(function.outputs):
            raise InputError(f"a call of function {function.name!r} has too many inputs or outputs; {_REMEDY}")
        self._node, self._function, self._model, self._names = node, function, model, names
        self._arguments = {**function.attributes, **node.attributes}
        self._values: dict[ir.Value | None, ir.Value | None] = dict.fromkeys([None, *function.inputs])
        self._values.update(zip(function.inputs, node.inputs))

    def expand(self, graph: ir.Graph) -> None:
        body = [self._copy_node(node) for node in self._function]
        unclaimed = {value for node in body for value in node.outputs}
        for old, formal in zip(self._node.outputs, self._function.outputs):
            if not old.name:
                continue
            new = self._values[formal]
            if new is None:
                raise InputError(f"function {self._function.name!r} returns an input that it was not given; {_REMEDY}")
            if new not in unclaimed:  # an input, or a value returned twice, cannot take this name
                body.append(ir.node("Identity", [new], name=self._fresh("Identity")))
                new = body[-1].outputs[0]
            unclaimed.discard(new)
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.insert_after(self._node, body)
        graph.remove(self._node, safe=True)

    def _fresh(self, name: str) -> str:
        return self._names.claim(f"{self._node.name or self._function.name}/{name}")

    def _copy_value(self, value: ir.Value) -> ir.Value:
        # Types and shapes in a body may describe another call, so they are left to inference.
        self._values[value] = copy = ir.Value(name=value.name and self._fresh(value.name))
        return copy

    def _copy_node(self, node: ir.Node) -> ir.Node:
        self._import_opset(node)
        return ir.Node(
            node.domain,
            node.op_type,
            [self._values[value] for value in node.inputs],
            [copy for attribute in node.attributes.values() if (copy := self._copy_attribute(attribute)) is not None],
            overload=node.overload,
            outputs=[self._copy_value(value) for value in node.outputs],
            name=self._fresh(node.name or node.op_type),
            metadata_props={**self._node.metadata_props, **node.metadata_props},
        )

    def _copy_attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        if attribute.ref_attr_name is not None:
            given = self._arguments.get(attribute.ref_attr_name)
            if given is None or given.value is None:
                return None
            if given.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS):
                raise InputError(f"function {self._function.name!r} takes a graph, which is not supported; {_REMEDY}")
            return ir.Attr(attribute.name, given.type, given.value)
        if attribute.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(attribute.name, self._copy_graph(attribute.value))
        if attribute.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(attribute.name, [self._copy_graph(graph) for graph in attribute.value])
        return attribute

    def _copy_graph(self, graph: ir.Graph) -> ir.Graph:
        given = {
            value: self._copy_value(value) for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        }
        for value, copy in given.items():
            copy.type, copy.const_value = value.type, value.const_value
        nodes = [self._copy_node(node) for node in graph]
        outputs = [output for value in graph.outputs if (output := self._values[value]) is not None]
        return ir.Graph(
            [given[value] for value in graph.inputs],
            outputs,
            nodes=nodes,
            initializers=[given[value] for value in graph.initializers.values()],
            name=graph.name,
        )

    def _import_opset(self, node: ir.Node) -> None:
        own = self._function.opset_imports.get(node.domain)
        if own is None:
            return
        outer = self._model.opset_imports.setdefault(node.domain, own)
        if own != outer and _revision(node, own) != _revision(node, outer):
            raise InputError(
                f"function {self._function.name!r} uses {node.op_type!r} of opset {own} in a model of opset {outer};"
                f" {_REMEDY}"
            )


def _revision(node: ir.Node, opset: int) -> int | None:
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    return onnx.defs.get_schema(node.op_type, opset, node.domain).since_version
