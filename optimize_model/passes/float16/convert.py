"""Converts a program to float16 before lowering, except for the nodes that `plan` keeps in float32.

Weights only get a Cast here. The canonical rules fold it when the model is written, and merge the equal Casts.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ...fusions.experts import choosing_nodes
from ...graph import facts
from ...graph.nodes import Refusal, attribute, describe, op, operands, producer, replace_output
from ...graph.ops import CONTROL_FLOW
from ...graph.program import Program
from ...graph.rule import RuleSet
from ...storage import subgraphs
from ...targets.operators import F16, F32
from .plan import ANY_TYPE, BIAS_INPUT, FLOAT32_INPUTS, MASKED, SENSITIVE, Precision, is_float32, passed_on
from .ranges import Peaks, Sampler, measure


def to_float16(
    program: Program,
    *,
    lowering: RuleSet,
    sampler: Sampler | None,
    caches: Mapping[str, str] | None,
    is_half: bool,
    caution: int,
) -> None:
    """With `caches`, the names of inputs and of the outputs fed back into them, the interface is converted too.

    In a model that `is_half` already, whatever is float32 was meant to be.
    """
    graph = program.graph
    ends = {value for value in (*graph.inputs, *graph.outputs) if is_float32(value)}
    fixed_ends = ends if caches is None else {value for value in ends if value.is_initializer()}
    named = {value.name: value for value in ends}
    pairs = {named[past]: named[present] for past, present in (caches or {}).items() if {past, present} <= set(named)}
    precision = Precision(graph, {} if is_half else _peaks(program, lowering, sampler), pairs, fixed_ends, caution)
    precision.nodes.update(choosing_nodes(program))  # rounded scores would tie, and choose other experts
    if caution:
        groups = "; ".join(title for title, _ in SENSITIVE[:caution])
        program.note("float32-for-accuracy", f"kept in float32, as float16 lost too much accuracy: {groups}")
    if is_half:
        program.note("already-half", "the model is in half precision already, and its float32 nodes are kept")
        precision.nodes.update(graph.all_nodes())
        precision.values.update(value for node in graph.all_nodes() for group in passed_on(node) for value in group)
    elif precision.overflowing:
        names = ", ".join(dict.fromkeys(map(describe, precision.overflowing)))
        program.note("float32-for-range", f"kept in float32, as float16 could overflow: {names}")
    if kept := [value.name for value in named.values() if value in precision.too_large - fixed_ends]:
        names = ", ".join(map(repr, sorted(map(str, kept))))
        program.note("float32-interface", f"inputs and outputs still in float32, as float16 could overflow: {names}")
    if not program.target.widens_float16 and not is_half:
        program.note(
            "float16-understated", "the CPU runs most float16 nodes in float32, so it understates a GPU's error"
        )
    _Conversion(program, precision).run(ends - fixed_ends - precision.too_large)


def _peaks(program: Program, lowering: RuleSet, sampler: Sampler | None) -> Peaks:
    try:
        if sampler is None:
            raise Refusal("the model was not run")
        return measure(program, lowering, sampler)
    except Refusal as refusal:
        program.note("ranges-not-measured", f"activation ranges were not measured, so float16 may overflow: {refusal}")
        return {}


class _Conversion:
    """Facts still say float32 until the next sweep, so the values that have become float16 are remembered."""

    def __init__(self, program: Program, precision: Precision) -> None:
        self._program = program
        self._precision = precision
        self._halved: set[ir.Value] = set()

    def run(self, half_ends: set[ir.Value]) -> None:
        graph = self._program.graph
        self._halve([value for value in graph.inputs if value in half_ends])
        self._convert(graph, half_ends)
        for value in self._halved:
            if value.is_graph_input():
                facts.forget_fact(value)

    def _convert(self, graph: ir.Graph, half_outputs: set[ir.Value]) -> None:
        for node in list(graph):
            if op(node) in CONTROL_FLOW:
                self._convert_control_flow(node)
            elif op(node) not in ANY_TYPE:
                self._convert_node(node)
        for index, value in enumerate(graph.outputs):
            if is_float32(value) and (value in half_outputs) != (value in self._halved):
                self._convert_output(graph, index, F16 if value in half_outputs else F32)

    def _convert_node(self, node: ir.Node) -> None:
        half = node not in self._precision.nodes
        # The lowering of a guarded block looks for -inf, and then clamps by itself.
        clamped = BIAS_INPUT.get(op(node)) if half and not attribute(node, "guarded") else None
        for body in subgraphs(node):
            self._convert(body, set())
        for index, value in enumerate(node.inputs):
            if value is not None and is_float32(value):
                if index == clamped and value in self._precision.too_large:
                    floor = self._program.constants.of_array(np.array(MASKED, np.float32))
                    value = self._before(node, "Max", value, floor)
                self._feed(node, index, value, F16 if half and index not in FLOAT32_INPUTS.get(op(node), ()) else F32)
        if half:
            self._halve(list(filter(is_float32, node.outputs)))
            for name in {"fill", "mask_filter_value"} & set(node.attributes):
                node.attributes.add(ir.AttrFloat32(name, max(attribute(node, name), MASKED)))

    def _convert_control_flow(self, node: ir.Node) -> None:
        groups = [group for group in passed_on(node) if all(map(is_float32, group))]
        half = {value for group in groups if self._precision.values.isdisjoint(group) for value in group}
        for index, value in enumerate(node.inputs):
            if value is not None and is_float32(value):
                self._feed(node, index, value, F16 if value in half else F32)
        for body in subgraphs(node):
            self._halve([value for value in body.inputs if value in half])
            self._convert(body, half)
        self._halve([value for value in node.outputs if value in half])

    def _halve(self, values: list[ir.Value]) -> None:
        self._halved.update(values)
        for value in values:
            value.type = ir.TensorType(F16)

    def _feed(self, node: ir.Node, index: int, value: ir.Value, dtype: ir.DataType) -> None:
        if (dtype == F16) != (value in self._halved):
            cast = producer(value, "Cast")
            if cast is not None and facts.fact(cast.inputs[0]).dtype != ir.DataType.STRING:
                value = operands(cast)[0]
            value = self._before(node, "Cast", value, to=int(dtype))
        node.replace_input_with(index, value)

    def _before(self, node: ir.Node, name: str, *inputs: ir.Value, **attrs: int) -> ir.Value:
        assert node.graph is not None
        node.graph.insert_before(node, made := _node(name, *inputs, **attrs))
        return made.outputs[0]

    def _convert_output(self, graph: ir.Graph, index: int, dtype: ir.DataType) -> None:
        value = graph.outputs[index]
        graph.append(cast := _node("Cast", value, to=int(dtype)))
        result = cast.outputs[0]
        result.type, result.shape, result.doc_string = ir.TensorType(dtype), value.shape, value.doc_string
        if value.producer() is not None:
            result.name, value.name = value.name, result.name
        replace_output(graph, value, result)


def _node(name: str, *inputs: ir.Value, **attrs: int) -> ir.Node:
    label = f"{inputs[0].name}_{ir.DataType(attrs['to']).name.lower() if attrs else 'clamped'}"
    return ir.node(name, inputs, attrs, name=label, outputs=[ir.Value(name=label)])
