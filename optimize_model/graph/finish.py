"""Makes a rewritten program a valid model again: opset, initializers, names, types and shapes."""

from __future__ import annotations

import onnx_ir as ir

from ..config import EVERYTHING
from ..storage import UniqueNames
from . import opsets
from .dims import Dim, as_atom
from .driver import NAME_MARK
from .facts import array, fact, fact_of_tensor, is_constant, set_fact
from .nodes import CORE, MICROSOFT, REFUSAL, attribute, describe, op
from .program import Program


def finish(program: Program) -> ir.Model:
    if program.local_constants:
        _localize_sizes(program)
    model, nodes = program.model, list(program.graph.all_nodes())
    if left := next((node for node in nodes if node.domain == CORE), None):
        raise AssertionError(f"{describe(left)} was not lowered: {REFUSAL.get(left)}")
    _settle_opset(program, nodes)
    used = (value for node in nodes for value in node.inputs if value is not None)
    constants = list(dict.fromkeys(value for value in used if is_constant(value)))
    local = _localize_constants(program, nodes) if program.local_constants else {}
    constants = [value for value in constants if value.uses()]
    _name_uniquely(program.graph, nodes, [*constants, *local])
    for value, graph in (dict.fromkeys(constants, program.graph) | local).items():
        graph.initializers.add(value)
    if EVERYTHING in program.disabled:  # the runtime would plan its buffers by our shapes
        return model
    names = _names_for_widths(program.graph)
    for node in nodes:
        for value in node.outputs:
            if not (value.is_graph_output() and node.graph is program.graph):
                _annotate(value, names if node.graph is program.graph else {})
    return model


def _localize_sizes(program: Program) -> None:
    """Each body measures again the sizes that it would read from outside."""
    copies: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def local(value: ir.Value | None, reader: ir.Node) -> ir.Value | None:
        maker = None if value is None else value.producer()
        if value is None or maker is None or maker.graph is reader.graph or not _is_size(value):
            return value
        if (value, reader.graph) not in copies:
            inputs = [local(item, reader) for item in maker.inputs]
            reader.prepend(copy := ir.Node(maker.domain, maker.op_type, inputs, maker.attributes.values()))
            set_fact(copy.outputs[0], fact(value))
            copies[value, reader.graph] = copy.outputs[0]
        return copies[value, reader.graph]

    for node in list(program.graph.all_nodes()):
        for index, value in enumerate(node.inputs):
            node.replace_input_with(index, local(value, node))


def _is_size(value: ir.Value) -> bool:
    maker = value.producer()
    if maker is None or len(maker.outputs) > 1 or fact(value).contents is None:
        return False
    return maker.op_type == "Shape" or all(item is None or is_constant(item) or _is_size(item) for item in maker.inputs)


def _localize_constants(program: Program, nodes: list[ir.Node]) -> dict[ir.Value, ir.Graph]:
    """Copies the shapes, axes and indices that bodies read. Returns each copy with its body."""
    copies: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if node.graph in (None, program.graph) or not is_constant(value) or fact(value).contents is None:
                continue
            assert value is not None and node.graph is not None
            if (value, node.graph) not in copies:
                tensor = ir.tensor(array(value))
                copies[value, node.graph] = copy = ir.Value(const_value=tensor, type=value.type, shape=value.shape)
                set_fact(copy, fact_of_tensor(tensor))
            node.replace_input_with(index, copies[value, node.graph])
    return {copy: graph for (_, graph), copy in copies.items()}


def start_afresh(program: Program) -> None:
    """Knows only what a second run would know: the output's opset, and the sizes that its own nodes prove."""
    _raise_opset(program)
    program.forget_sizes()


def _raise_opset(program: Program) -> None:
    newest = max(program.graph.all_nodes(), key=opsets.required, default=None)
    if newest and (opset := opsets.required(newest)) > program.opset:
        program.note("opset-raised", f"opset raised from {program.opset} to {opset}, for {newest.op_type}")
        program.opset, program.model.ir_version = opset, max(program.model.ir_version, opsets.ir_version_for(opset))


def _settle_opset(program: Program, nodes: list[ir.Node]) -> None:
    _raise_opset(program)
    model, opset = program.model, program.opset
    model.ir_version = max(model.ir_version, 4)  # from 4 on, a constant need not be an input
    for node in nodes:
        opsets.respell(node, opset)
    domains = {node.domain for node in nodes} | {function.domain for function in model.functions.values()}
    domains |= {domain for function in model.functions.values() for domain in function.opset_imports}
    for domain in set(model.opset_imports) - domains:
        del model.opset_imports[domain]
    model.opset_imports[""] = opset
    if MICROSOFT in domains:
        model.opset_imports.setdefault(MICROSOFT, 1)
    ordered = sorted(model.opset_imports.items())
    model.opset_imports.clear()
    model.opset_imports.update(ordered)


def _name_uniquely(graph: ir.Graph, nodes: list[ir.Node], constants: list[ir.Value]) -> None:
    values, labels = UniqueNames(), UniqueNames()
    interface = dict.fromkeys([*graph.inputs, *graph.outputs])
    for value in interface:
        values.claim(value.name or "")
    inner = [value for body in graph.subgraphs() for value in body.inputs]
    made = [value for node in nodes for value in node.outputs if value.name != ""]
    for node in nodes:
        node.name = labels.claim((node.name or node.op_type).removeprefix(NAME_MARK))
    for value in constants:
        # ONNX Runtime fails to load a file with a shape constant that it named itself, if it drops and remakes it.
        value.name = value.name if fact(value).contents is None else None
    for value in (*constants, *inner, *made):
        if value not in interface:
            value.name = values.claim(value.name or "constant")


def _names_for_widths(graph: ir.Graph) -> dict[Dim, str]:
    """The runtime fuses a residual into a dilated 2-D convolution only if their computed widths have one name."""
    names, taken = {}, UniqueNames()
    for value in (*graph.inputs, *graph.outputs):
        for dim in value.shape or ():
            taken.claim(str(dim))
    for node in graph:
        dims = (
            fact(node.outputs[0]).shape if op(node) == "Conv" and max(attribute(node, "dilations", [1])) > 1 else None
        )
        if dims and len(dims) == 4 and spell(dims[3]) is None and dims[3] not in names:
            names[dims[3]] = taken.claim("computed_width")
    return names


def _annotate(value: ir.Value, names: dict[Dim, str]) -> None:
    """Later tools cannot infer through fused operators, so every value says what it is."""
    known = fact(value)
    if known.dtype is not None:
        value.type = ir.TensorType(known.dtype)
        value.shape = None if known.shape is None else ir.Shape([names.get(dim) or spell(dim) for dim in known.shape])


def spell(dim: Dim) -> int | str | None:
    if isinstance(dim, int):
        return dim
    atom = as_atom(dim)
    return atom.name or None if atom else None
