"""Keeps the types and shapes that a model records from contradicting ONNX's own inference."""

import onnx
import onnx_ir as ir

from .traversal import subgraphs
from .writing import Serialized


def drop_contradicted_records(model: ir.Model) -> None:
    """Our shapes can be more precise than ONNX's inference accepts. value_info is only a hint, so it gives way."""
    if is_consistent(model):
        return
    records = [(value, value.type, value.shape) for value in _inner_values(model)]
    for forget in (_forget_shapes_around_bodies, _forget_shapes, _forget_types):
        forget(model)
        if is_consistent(model):
            return
    for value, dtype, shape in records:  # the fault lies in the input's own nodes or interface
        value.type, value.shape = dtype, shape


def is_consistent(model: ir.Model) -> bool:
    """The full check of `onnx.checker`, without reading the weights."""
    try:
        onnx.shape_inference.infer_shapes(Serialized(model).without_weights(), check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return False
    return True


def _inner_values(model: ir.Model) -> list[ir.Value]:
    return [value for node in model.graph.all_nodes() for value in node.outputs if value not in model.graph.outputs]


def _forget_shapes_around_bodies(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        for body in subgraphs(node):
            for value in (*body.outputs, *node.outputs):
                if value not in model.graph.outputs:
                    value.shape = None


def _forget_shapes(model: ir.Model) -> None:
    for value in _inner_values(model):
        value.shape = None


def _forget_types(model: ir.Model) -> None:
    """Inference stops at other domains, and a body's outputs must have types, so those stay."""
    for value in _inner_values(model):
        if (node := value.producer()) is not None and not node.domain and not value.is_graph_output():
            value.type = None
