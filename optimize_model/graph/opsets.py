"""One spelling for all opsets.

Rules see and write every operator as the latest opset spells it (axes are inputs, Softmax has one axis).
`modernize` brings a loaded node to that spelling, and `respell` takes it to the opset that the output ends up with.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir

from . import facts
from .constants import Constants
from .nodes import attribute, op, optional
from .ops import REDUCTIONS

OLDEST = 11  # older models are converted by ONNX first
NEWEST_WRITTEN = 24  # the standard Attention has no ONNX Runtime kernel after it
SEQUENCE_LOOP_OPSET = 13  # from here on, a Loop may carry a sequence
LENGTHS_OPSET = 24  # from here on, Attention takes the length of each sequence
PER_AXIS_OPSET = 13  # from here on, QuantizeLinear and DequantizeLinear take a scale for each channel
BLOCKED_OPSET = 21  # and from here on, for each block

# Operator: the attribute that became its second input, and the opset where it did.
_BECAME_INPUT = {
    **dict.fromkeys(REDUCTIONS, ("axes", 18)),
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), ("axes", 13)),
    "Split": ("split", 13),
}
# The first opset of each operator that a rule may write and an input model may predate.
INTRODUCED = {
    "Einsum": 12, "GreaterOrEqual": 12, "LessOrEqual": 12, "Trilu": 14, "HardSwish": 14, "CastLike": 15,
    "LayerNormalization": 17, "Gelu": 20, "Attention": 23, "RMSNormalization": 23, "RotaryEmbedding": 23, "Swish": 24,
    "SoftmaxCrossEntropyLoss": 12,
}  # fmt: skip
# The opsets at which a node of the operator, left as it is, would mean something else or nothing.
_CHANGED = {
    "Dropout": (12,), "Resize": (13,), "BatchNormalization": (14,), "RoiAlign": (16,), "DFT": (20,),
    "GridSample": (20,), "GroupNormalization": (21,), "Upsample": (12,), "Scatter": (12,), "Attention": (25,),
}  # fmt: skip


def modernize(node: ir.Node, opset: int, constants: Constants) -> None:
    name = op(node)
    if name in _BECAME_INPUT and (moved := node.attributes.pop(_BECAME_INPUT[name][0], None)) is not None:
        node.resize_inputs(2)
        node.replace_input_with(1, constants.of_array(np.array(moved.value, np.int64)))
    if name == "Split":
        node.attributes.pop("num_outputs", None)
    elif name in ("Softmax", "LogSoftmax", "Hardmax") and "axis" not in node.attributes:
        node.attributes.add(ir.AttrInt64("axis", 1 if opset < 13 else -1))


def _survives(node: ir.Node) -> bool:
    """Whether a node of a changed operator uses none of what changed."""
    if op(node) == "BatchNormalization":
        return len(node.outputs) == 1
    if op(node) == "Resize":
        sized_twice = optional(node, 3) is not None and optional(node, 2) is not None
        return not sized_twice and attribute(node, "coordinate_transformation_mode") != "tf_half_pixel_for_nn"
    return False


def ceiling(nodes: Iterable[ir.Node], opset: int) -> int:
    """The highest opset that these nodes, written for `opset`, can be carried to."""
    limits = [
        change - 1 for node in nodes for change in _CHANGED.get(op(node), ()) if change > opset and not _survives(node)
    ]
    return min([max(opset, NEWEST_WRITTEN), *limits])


def required(node: ir.Node) -> int:
    """The lowest opset that can spell the node."""
    name = op(node)
    if name in ("Min", "Max", "Clip") and not facts.is_float(node.outputs[0]):
        return 12
    if name == "Where" and facts.fact(node.outputs[0]).dtype == ir.DataType.BFLOAT16:
        return 16
    if name in ("QuantizeLinear", "DequantizeLinear") and "axis" in node.attributes:
        return BLOCKED_OPSET if "block_size" in node.attributes else PER_AXIS_OPSET
    if name == "Attention" and optional(node, 6) is not None:
        return LENGTHS_OPSET
    if name == "Loop" and any(isinstance(value.type, ir.SequenceType) for value in node.outputs):
        return SEQUENCE_LOOP_OPSET
    if name in _BECAME_INPUT and optional(node, 1) is not None and not facts.is_constant(node.inputs[1]):
        return _BECAME_INPUT[name][1]
    return 14 if name == "Reshape" and "allowzero" in node.attributes else INTRODUCED.get(name, 1)


def respell(node: ir.Node, opset: int) -> None:
    name = op(node)
    if name in _BECAME_INPUT and opset < _BECAME_INPUT[name][1] and optional(node, 1) is not None:
        node.attributes.add(ir.AttrInt64s(_BECAME_INPUT[name][0], facts.integers(node.inputs[1])))
        node.resize_inputs(1)
    elif name == "Split" and opset >= 18 and optional(node, 1) is None:
        node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))


def ir_version_for(opset: int) -> int:
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], ignore_unknown=True)
