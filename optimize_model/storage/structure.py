"""Checks that a model's graphs are well formed and within the limits, and sorts their nodes topologically."""

from typing import NamedTuple

import onnx_ir as ir

from ..errors import InputError
from . import limits
from .parsing import TOO_DEEP
from .traversal import subgraphs

TOO_MANY_NODES = f"it has more than {limits.MAX_NODES:,} nodes, which is the limit; export it in parts"


class _Extent(NamedTuple):
    """What a graph amounts to once its calls are inlined."""

    nodes: int
    subgraph_depth: int
    call_depth: int


def check_limits(model: ir.Model) -> None:
    """Measures each function once, so that a model that would explode is refused without inlining it."""
    extents: dict[ir.Function, _Extent] = {}
    callers: list[ir.Function] = []
    too_many_calls = InputError(
        f"its functions are nested more than {limits.MAX_FUNCTION_DEPTH} deep, which is the limit;"
        " export it without local functions"
    )

    def measure_function(function: ir.Function, depth: int) -> _Extent:
        if function in callers:
            raise InputError(f"its function {function.name!r} calls itself; export it without recursion")
        if len(callers) >= limits.MAX_FUNCTION_DEPTH:
            raise too_many_calls
        if function not in extents:
            callers.append(function)
            extents[function] = measure(function.graph, depth)
            callers.pop()
        return extents[function]

    def measure(graph: ir.Graph, depth: int) -> _Extent:
        if depth > limits.MAX_SUBGRAPH_DEPTH:
            raise InputError(TOO_DEEP)
        nodes, below, calls = len(graph), 0, 0
        for node in graph:
            for subgraph in subgraphs(node):
                inner = measure(subgraph, depth + 1)
                nodes += inner.nodes
                below, calls = max(below, inner.subgraph_depth + 1), max(calls, inner.call_depth)
            if model.functions and (function := model.functions.get(node.op_identifier())) is not None:
                inner = measure_function(function, depth)
                nodes += inner.nodes
                below, calls = max(below, inner.subgraph_depth), max(calls, inner.call_depth + 1)
        if nodes > limits.MAX_NODES:
            raise InputError(TOO_MANY_NODES)
        if below > limits.MAX_SUBGRAPH_DEPTH:
            raise InputError(TOO_DEEP)
        if calls > limits.MAX_FUNCTION_DEPTH:
            raise too_many_calls
        return _Extent(nodes, below, calls)

    measure(model.graph, 0)
    for function in model.functions.values():
        measure_function(function, 0)


def check_and_sort(graph: ir.Graph, *, in_function: bool = False) -> None:
    """Leaves the order alone if it is already topological, as it nearly always is."""
    if not _check(graph, set(), in_function):
        try:
            graph.sort()
        except ValueError as error:
            raise InputError("its graph has a cycle, so it cannot run; export the model again") from error


def _check(graph: ir.Graph, defined: set[ir.Value], in_function: bool) -> bool:
    """Raises on what sorting cannot fix, and tells whether the nodes are in order."""
    names = {value.name for value in graph.inputs}
    if len(names) != len(graph.inputs) or not all(names):
        raise InputError("a graph input has an empty or duplicate name; export the model again")
    defined.update(graph.inputs, graph.initializers.values())
    in_order = True
    for node in graph:
        for value in node.inputs:
            if value is not None and value not in defined:
                if value.producer() is None:
                    raise InputError(
                        f"{describe(node)} reads {value.name!r}, which nothing defines; export the model again"
                    )
                in_order = False
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.UNDEFINED or (attribute.is_ref() and not in_function):
                raise InputError(
                    f"attribute {attribute.name!r} of {describe(node)} has no value; export the model again"
                )
        for subgraph in subgraphs(node):
            in_order &= _check(subgraph, defined, in_function)
        defined.update(node.outputs)
    for value in graph.outputs:
        if value not in defined:
            raise InputError(f"nothing defines its graph output {value.name!r}; export the model again")
    return in_order


def describe(node: ir.Node) -> str:
    return f"node {node.name!r}" if node.name else f"an unnamed {node.op_type!r} node"
