"""Brings a model from before opset 11 to that opset, where that keeps its results."""

from __future__ import annotations

import onnx.version_converter
import onnx_ir as ir

from .nodes import attribute, op, optional
from .opsets import OLDEST

_CONVERTER_ERRORS = (RuntimeError, ValueError, onnx.shape_inference.InferenceError, onnx.version_converter.ConvertError)


def at_oldest_opset(model: ir.Model) -> ir.Model | None:
    """The model itself if it is new enough; None if it cannot be converted. The model is not changed."""
    opset = model.opset_imports.get("", OLDEST)
    if opset >= OLDEST:
        return model
    if any(_has_no_equal(node, opset) for node in model.graph.all_nodes()):
        return None
    try:
        converted = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), OLDEST))
    except _CONVERTER_ERRORS:
        return None
    for node in converted.graph.all_nodes():
        if op(node) == "Resize":  # the converter leaves it the new defaults, which sample elsewhere
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    for old, new in zip(model.graph.outputs, converted.graph.outputs):
        new.shape = old.shape  # the converter writes inferred sizes over the declared ones
    converted.metadata_props.update(model.metadata_props)
    return converted


def _has_no_equal(node: ir.Node, opset: int) -> bool:
    """The Scan of opset 8 has a batch axis. The nearest Resize of opset 10 rounds down where it enlarges an axis, and
    up where it shrinks one.
    """
    if op(node) == "Resize" and attribute(node, "mode", "nearest") == "nearest":
        scales = None if (given := optional(node, 1)) is None else ir.convenience.get_const_tensor(given)
        return scales is None or bool((scales.numpy() < 1).any())
    return op(node) == "Scan" and opset == 8
