"""Constant work beside a convolution or a matrix product moves into its weights and attributes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...analysis.linear import read_bias
from ...analysis.operands import aligned, need_free_rounding, need_full_precision, uniform
from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import attribute, both_orders, is_private, need, op, operands, optional, private_producer
from ...graph.rule import Replacement, RuleSet

final = RuleSet()

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_LAYERS = (*_CONVOLUTIONS, "Gemm", "MatMul", "BatchNormalization")


@final.on(*_CONVOLUTIONS, "Gemm")
def drop_zero_bias(g: Builder, node: ir.Node) -> Replacement | None:
    """A bias of zeros adds nothing."""
    return g.copy(node, *node.inputs[:2]) if uniform(optional(node, 2)) == 0 else None


@final.on("Conv")
def pad_in_conv(g: Builder, node: ir.Node) -> Replacement | None:
    """A convolution pads with zeros by itself."""
    pad = private_producer(node.inputs[0], "Pad")
    if pad is None or attribute(pad, "mode", "constant") != "constant" or optional(pad, 3) is not None:
        return None
    need(optional(pad, 2) is None or uniform(pad.inputs[2]) == 0, "the padding is not zero")
    need(attribute(node, "auto_pad", "NOTSET") == "NOTSET", "the convolution chooses its own padding")
    widths = np.reshape(facts.integers(pad.inputs[1]), (2, -1))
    need(widths.min() >= 0 and not widths[:, :2].any(), "it crops, or pads the batch or the channels")
    pads = widths[:, 2:].ravel() + attribute(node, "pads", 0)
    return g.copy(node, pad.inputs[0], *node.inputs[1:], pads=pads.tolist())


@final.on("BatchNormalization")
def fold_batch_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """Outside training a batch norm is a scale and a shift, which the layer before it takes into its weights."""
    need(len(node.outputs) == 1 and not attribute(node, "training_mode", 0), "it uses the batch's own statistics")
    x, (gain, shift, mean, variance) = operands(node)[0], (facts.array(v).astype(float) for v in node.inputs[1:])
    spread = variance + attribute(node, "epsilon", 1e-5)
    need(np.all(spread > 0), "a variance is not positive")
    scale = gain / np.sqrt(spread)
    if np.all(scale == 1) and np.all(shift == mean):
        return x
    return _into_layer(g, x, 1, scale, shift - mean * scale)


@final.on("Add", "Sub", "Mul", "Div")
def fold_into_weights(g: Builder, node: ir.Node) -> Replacement | None:
    """A constant scale or shift of a layer's channels goes into its weights."""
    for x, other in both_orders(node)[: 1 if op(node) in ("Sub", "Div") else 2]:
        layer = _layer_of(x)[0]
        if layer is None or not facts.is_constant(other) or facts.shape(x) != facts.shape(node.outputs[0]):
            continue
        need_free_rounding(node.outputs[0])
        dims, axis = aligned(other, facts.rank(x)), _channel_axis(layer)
        need(all(dim == 1 for dim in dims[:axis] + dims[axis + 1 :]), "the constant varies within a channel")
        numbers = facts.array(other).astype(float).ravel()
        if op(node) in ("Add", "Sub"):
            return _into_layer(g, x, axis, np.ones(1), numbers if op(node) == "Add" else -numbers)
        need(np.all(numbers) or op(node) == "Mul", "it divides by zero")
        return _into_layer(g, x, axis, numbers if op(node) == "Mul" else 1 / numbers, np.zeros(1))
    return None


def _layer_of(value: ir.Value) -> tuple[ir.Node | None, ir.Value | None]:
    """The layer that serves only this value, and its bias. That of a MatMul is an Add."""
    if (layer := private_producer(value, *_LAYERS)) is not None and len(layer.outputs) == 1:
        return layer, optional(layer, 2)
    found = read_bias(private_producer(value, "Add"))
    if found and facts.rank(found[1]) == 1 and (layer := private_producer(found[0], "MatMul")):
        return layer, found[1]
    return None, None


def _channel_axis(layer: ir.Node) -> int:
    return facts.rank(layer.outputs[0]) - 1 if op(layer) == "MatMul" else 1


def _weight_axis(layer: ir.Node) -> int:
    """The axis of the weight that runs over the result's channels."""
    need(op(layer) != "ConvTranspose" or attribute(layer, "group", 1) == 1, "its weight is split into groups")
    need(op(layer) != "MatMul" or facts.rank(operands(layer)[1]) == 2, "its weight is no matrix")
    return 0 if op(layer) in ("Conv", "BatchNormalization") or attribute(layer, "transB", 0) else 1


def _into_layer(g: Builder, x: ir.Value, axis: int, scale: np.ndarray, shift: np.ndarray) -> ir.Value | None:
    """`x * scale + shift` along `axis`, as one layer."""
    layer, bias = _layer_of(x)
    if layer is None or axis != _channel_axis(layer):
        return None
    if op(layer) == "MatMul" and bias is None and np.all(scale == 1):
        return None  # the shift is its bias already
    need_full_precision(x)
    weight, dtype = operands(layer)[1], facts.dtype(x)
    need(facts.dtype(weight) == dtype, "the weights have another type")
    weight_axis, channels = _weight_axis(layer), facts.static(facts.shape(x)[axis])
    need(bias is None or facts.shape(bias) == (channels,), "the bias is not one number for each channel")
    old = np.zeros(channels) if bias is None else facts.array(bias).astype(float) * attribute(layer, "beta", 1.0)
    with np.errstate(all="ignore"):
        shift = old * scale + shift
    # A mask's fill value, folded into a weight, would overflow there.
    need(np.abs(np.append(scale, shift)).max() < float(dtype.max) ** 0.5, "a constant is huge")
    if np.any(scale != 1):
        need(facts.is_constant(weight) and is_private(weight), "the weight is shared, or no constant")
        need(np.abs(scale).max() > float(dtype.tiny) ** 0.5 or not scale.any(), "a constant is tiny")
        dims = [-1 if index == weight_axis else 1 for index in range(facts.rank(weight))]
        weight = g.Mul(weight, g.constant(scale.reshape(dims), dtype))
        weight.name = weight.name or operands(layer)[1].name
    if shift.any() or op(layer) == "BatchNormalization":
        bias = g.constant(shift, dtype, None if bias is None else bias.name)
    else:
        bias = None
    if op(layer) != "MatMul":
        return g.copy(layer, layer.inputs[0], weight, bias, *layer.inputs[3:], beta=None)
    return g.add_bias(g.MatMul(layer.inputs[0], weight), bias)
