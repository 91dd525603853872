"""Joins the first step and the cached step of a decoder in one If, as Optimum does, with each weight once."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np
import onnx_ir as ir

_FLAG = "use_cache_branch"


def merge(first_path: Path, step_path: Path, output: Path) -> None:
    first, step = ir.load(first_path), ir.load(step_path)
    inputs = {port.name: _like(port) for port in (*first.graph.inputs, *step.graph.inputs)}
    outputs = {port.name: _like(port) for port in (*first.graph.outputs, *step.graph.outputs)}
    flag = ir.val(_FLAG, ir.DataType.BOOL, [1])
    weights: dict[object, ir.Value] = {}
    branches = {
        name: _branch(model.graph, name, inputs, outputs, weights)
        for name, model in (("then_branch", step), ("else_branch", first))
    }
    graph = ir.Graph(
        [*inputs.values(), flag],
        list(outputs.values()),
        nodes=[ir.node("If", [flag], branches, outputs=list(outputs.values()), name="step_or_first")],
        initializers=list(weights.values()),
        opset_imports=first.opset_imports | step.opset_imports,
        name="merged",
    )
    ir.save(ir.Model(graph, ir_version=first.ir_version), output, external_data=f"{output.name}_data")


def _like(port: ir.Value) -> ir.Value:
    return ir.Value(name=port.name, type=port.type, shape=port.shape)


def _branch(
    graph: ir.Graph,
    name: str,
    inputs: dict[str | None, ir.Value],
    outputs: dict[str | None, ir.Value],
    weights: dict[object, ir.Value],
) -> ir.Graph:
    """The same graph, reading the outer one's inputs and weights, with all the outputs."""
    for port in graph.inputs:
        port.replace_all_uses_with(inputs[port.name])
    for value in graph.initializers.values():
        tensor = value.const_value
        assert tensor is not None
        key = tensor.dtype, tuple(tensor.shape), hashlib.sha256(tensor.tobytes()).digest()
        if key not in weights:
            is_taken = any(other.name == value.name for other in weights.values())
            weights[key] = ir.val(f"{name}/" * is_taken + str(value.name), const_value=tensor)
        value.replace_all_uses_with(weights[key])
    own = {port.name: port for port in graph.outputs}
    for missing in (port for port in outputs.values() if port.name not in own):
        # Loaders keep the first step's cross-attention cache, so a later step gives an empty one.
        sizes = [size if isinstance(size, int) else 1 for size in missing.shape or ()]
        graph.append(node := ir.node("Constant", [], {"value": ir.tensor(np.zeros((0, *sizes[1:]), np.float32))}))
        own[missing.name] = node.outputs[0]
        node.outputs[0].name, node.outputs[0].type = missing.name, missing.type
    graph.name = name
    for collection in (graph.inputs, graph.initializers, graph.outputs):
        collection.clear()
    graph.outputs.extend(own[port] for port in outputs)
    for node in graph:
        node.name = f"{name}/{node.name or node.outputs[0].name}"
        for value in node.outputs:
            value.name = f"{name}/{value.name}"
    return graph
