"""Measures activation ranges, by running a copy of the model with a probe on each activation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from ...graph.driver import rewrite
from ...graph.evaluate import MOVEMENT
from ...graph.facts import fact, width
from ...graph.finish import finish
from ...graph.nodes import CORE, attribute, describe, need, op, operands
from ...graph.ops import CONTROL_FLOW
from ...graph.program import Program
from ...graph.rule import RuleSet
from ...targets.operators import F32

# Gives a model's outputs, by name, for each sample input that it accepts. Raises `Refusal` if it cannot run it.
Sampler: TypeAlias = Callable[[ir.Model], Iterable[Mapping[str, Any]]]
# The largest magnitude of each value. For an attention node, a bound on its scores, which no value holds.
Peaks: TypeAlias = dict[ir.Value | ir.Node, float]

_Probe: TypeAlias = tuple[list[ir.Value | ir.Node | None], ir.Value]  # what is measured, and a vector of the results
_PEAKS = "optimize_model.peaks"


def measure(program: Program, lowering: RuleSet, sampler: Sampler) -> Peaks:
    """Raises `Refusal` with the reason why nothing could be measured."""
    copy = _ProbedCopy(program)
    rewrite(copy.program, lowering)
    for node in copy.program.graph.all_nodes():
        need(node.domain != CORE, f"{describe(node)} cannot be lowered to float32 operators")
    runs = [outputs[_PEAKS] for outputs in sampler(finish(copy.program))]
    need(runs, "the model accepts no generated input; pass --sample-inputs")
    return {item: float(peak) for item, peak in zip(copy.measured, np.fmax.reduce(runs)) if item is not None}


class _ProbedCopy:
    def __init__(self, original: Program) -> None:
        self._copies: dict[ir.Value, ir.Value] = {}
        graph, model = self._empty_like(original.graph), original.model
        graph.opset_imports.update(model.opset_imports)
        copy = ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))
        self.program = replace(original, model=copy, steps=[], notes=[], step_limit=None)
        self.program.ceiling = original.ceiling
        self.measured, peaks = self._fill(graph, original.graph)
        peaks.name, peaks.type = _PEAKS, ir.TensorType(F32)
        graph.outputs.append(peaks)

    def _empty_like(self, graph: ir.Graph) -> ir.Graph:
        inputs = [self._copy(value) for value in graph.inputs]
        defaults = [value for value in inputs if value.const_value is not None]
        return ir.Graph(inputs, [], nodes=[], initializers=defaults, name=graph.name or "body")

    def _copy(self, value: ir.Value) -> ir.Value:
        if value not in self._copies:
            if (tensor := fact(value).tensor) is not None:
                self._copies[value] = self.program.constants.of_tensor(tensor, value.name)
            else:
                copy = ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=value.const_value)
                self._copies[value] = copy
        return self._copies[value]

    def _fill(self, graph: ir.Graph, original: ir.Graph) -> _Probe:
        probes: list[_Probe] = [([None], self._zeros(1)), *self._probes(graph, original.inputs)]
        for node in original:
            probes += self._copy_node(graph, node)
            # Moving data makes it no larger.
            probes += self._probes(graph, () if op(node) in MOVEMENT else node.outputs)
            if op(node) == "core.Attention":
                probes.append(([node], self._score_bound(graph, node)))
        graph.outputs.extend(map(self._copy, original.outputs))
        vectors = [vector for _, vector in probes]
        return [item for items, _ in probes for item in items], self._add(graph, "Concat", *vectors, axis=0)

    def _copy_node(self, graph: ir.Graph, node: ir.Node) -> list[_Probe]:
        """Returns the probes of the node's subgraphs, which become one more output of the node."""
        attrs, inner = dict(node.attributes), []
        for name, found in node.attributes.items():
            if found.type == ir.AttributeType.GRAPH:
                body = self._empty_like(found.value)
                inner.append((body, *self._fill(body, found.value)))
                attrs[name] = ir.AttrGraph(name, body)
        inputs = [None if value is None else self._copy(value) for value in node.inputs]
        outputs = [self._copy(value) for value in node.outputs]
        hands_out = op(node) in CONTROL_FLOW
        measured = [item for _, items, _ in inner for item in items]
        for body, _, vector in inner if hands_out else ():
            parts = [vector if other is body else self._zeros(len(items)) for other, items, _ in inner]
            body.outputs.append(self._add(body, "Concat", *parts, axis=0))
        for name in {"scan_output_axes", "scan_output_directions"} & set(attrs):
            attrs[name] = ir.AttrInt64s(name, [*attrs[name].value, 0])
        outputs += [ir.Value(type=ir.TensorType(F32))] if hands_out else []
        copy = ir.Node(node.domain, node.op_type, inputs, attrs.values(), outputs=outputs, name=node.name)
        copy.overload = node.overload
        graph.append(copy)
        if not hands_out:
            return []
        # A row for each iteration, and one of zeros, since there may be none.
        flat = self._add(graph, "Concat", self._flat(graph, outputs[-1]), self._zeros(len(measured)), axis=0)
        rows = self._add(graph, "Reshape", flat, self._constant([-1, len(measured)]))
        return [(measured, self._add(graph, "ReduceMax", rows, self._constant([0]), keepdims=0))]

    def _probes(self, graph: ir.Graph, values: Sequence[ir.Value]) -> list[_Probe]:
        floats = [value for value in values if value.name != "" and fact(value).dtype == F32]
        return [([value], self._largest(graph, self._add(graph, "Abs", self._copy(value)))) for value in floats]

    def _score_bound(self, graph: ir.Graph, node: ir.Node) -> ir.Value:
        """By Cauchy-Schwarz, no dot product exceeds the product of the two L2 norms."""
        bound = self._constant([abs(attribute(node, "scale"))], np.float32)
        size = width(operands(node)[0]) // attribute(node, "heads")
        for value in operands(node)[:2]:
            wide = self._add(graph, "Cast", self._copy(value), to=int(F32))
            heads = self._add(graph, "Reshape", wide, self._constant([-1, size]))
            lengths = self._add(graph, "ReduceL2", heads, self._constant([1]))
            bound = self._add(graph, "Mul", bound, self._largest(graph, lengths))
        return bound

    def _largest(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        return self._flat(graph, self._add(graph, "ReduceMax", value, keepdims=0))

    def _flat(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        return self._add(graph, "Reshape", value, self._constant([-1]))

    def _zeros(self, count: int) -> ir.Value:
        return self._constant([0] * count, np.float32)

    def _constant(self, numbers: Sequence[float], dtype: type = np.int64) -> ir.Value:
        return self.program.constants.of_array(np.array(numbers, dtype))

    def _add(self, graph: ir.Graph, name: str, *inputs: ir.Value, **attrs: Any) -> ir.Value:
        graph.append(node := ir.node(name, inputs, attrs))
        return node.outputs[0]
