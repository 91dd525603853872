"""Walks over the graphs and tensors of a model."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
_TENSOR, _TENSORS = ir.AttributeType.TENSOR, ir.AttributeType.TENSORS

TensorChange = Callable[[ir.TensorProtocol], ir.TensorProtocol]


def subgraphs(node: ir.Node) -> Sequence[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type in (_GRAPH, _GRAPHS) and not attribute.is_ref():
            found += [attribute.value] if attribute.type == _GRAPH else attribute.value
    return found


def replace_tensors(model: ir.Model, change: TensorChange) -> None:
    """Puts `change(tensor)` in place of every initializer and tensor attribute."""

    def visit_graph(graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node in graph:
            visit_attributes(node)

    def visit_attributes(owner: ir.Node | ir.Function) -> None:
        for name, attribute in list(owner.attributes.items()):
            kind, old = attribute.type, attribute.value
            if old is None:
                continue
            if kind in (_TENSOR, _TENSORS):
                new = change(old) if kind == _TENSOR else [change(tensor) for tensor in old]
                if new is not old:
                    owner.attributes[name] = ir.Attr(name, kind, new, doc_string=attribute.doc_string)
            elif kind in (_GRAPH, _GRAPHS):
                for graph in [old] if kind == _GRAPH else old:
                    visit_graph(graph)

    visit_graph(model.graph)
    for function in model.functions.values():
        visit_attributes(function)
        visit_graph(function.graph)
