"""The operators of image models, which are channels-last."""

import onnx_ir as ir

from ...graph import facts
from ...graph.infer.call import Inferred, NodeCall
from ...graph.infer.compute import convolved, same_shape
from ...graph.nodes import attribute, need, operands
from .expansion import ExpansionBuilder, size
from .record import F32_F16, Operator

_SPLIT_WIDTHS = (2560, 5120, 6144, 10240, 12288)
_MAX_GROUP_WIDTH = 512


def group_norm(g: ExpansionBuilder) -> list[ir.Value]:
    return [_normalize_groups(g, g.wide(g.input(0)))]


def skip_group_norm(g: ExpansionBuilder) -> list[ir.Value]:
    x, skip = g.input(0), g.input(3)
    g.need_rank(skip, 2, 4)
    per_row = g.join(g.sizes(x, 0), [1, 1], g.sizes(x, 3))
    # A (B,C) skip gains the two middle axes of (B,1,1,C); a 4-D one keeps its shape.
    middle = g("Slice", g.join(g("Slice", g("Shape", skip), [1], [-1]), [1, 1]), [0], [2])
    shape = g.join(g.sizes(skip, 0), middle, g.sizes(skip, -1))
    fits = g("Or", _all(g, g("Equal", shape, g("Shape", x))), _all(g, g("Equal", shape, per_row)))
    skip = g.checked(g("Reshape", skip, shape), fits, "needs a skip of its input's shape, (B,1,1,C) or (B,C)")
    total = g.plus(g.plus(g.wide(x), skip), g.optional(4))
    return [_normalize_groups(g, total), g.narrow(total)]


def bias_split_gelu(g: ExpansionBuilder) -> list[ir.Value]:
    x, bias = g.input(0), g.input(1)
    g.need_rank(x, 3)
    g.need_rank(bias, 1)
    width = size(bias, 0) or size(x, -1)
    g.need(width in (None, *_SPLIT_WIDTHS), f"needs a last axis of {', '.join(map(str, _SPLIT_WIDTHS))}, not {width}")
    total, end = g.plus(g.wide(x), bias), g.sizes(x, 2)
    half = g("Div", end, 2)
    return [g.narrow(g("Mul", g.columns(total, [0], half), g.gelu(g.columns(total, half, end))))]


def bias_add(g: ExpansionBuilder) -> list[ir.Value]:
    x, bias, skip = g.input(0), g.input(1), g.input(2)
    for value, rank in ((x, 3), (bias, 1), (skip, 3)):
        g.need_rank(value, rank)
    fits = g("Equal", g.join(g("Shape", skip), g("Shape", bias)), g.sizes(x, 0, 1, 2, 2))
    skip = g.checked(skip, fits, "needs a skip of its input's shape and a bias for each channel")
    return [g.narrow(g.plus(g.plus(g.wide(x), bias), skip))]


def nhwc_conv(g: ExpansionBuilder) -> list[ir.Value]:
    x, weight, bias = g.input(0), g.input(1), g.optional(2)
    g.need_rank(x, 4)
    g.need_rank(weight, 4)
    operands = [g("Transpose", g.wide(value), perm=[0, 3, 1, 2]) for value in (x, weight)]
    attributes = {name: attribute.value for name, attribute in g.attributes.items()}
    result = g("Conv", *operands, None if bias is None else g.wide(bias), **attributes)
    return [g.narrow(g("Transpose", result, perm=[0, 2, 3, 1]))]


def _normalize_groups(g: ExpansionBuilder, x: ir.Value) -> ir.Value:
    gamma, beta, groups, activation = g.input(1), g.input(2), g.integer("groups"), g.integer("activation")
    g.need_rank(g.input(0), 4)
    g.need(g.attributes.get_int("channels_last", 1) == 1, "needs channels_last = 1")
    g.need(activation in (0, 1) and groups > 0, "needs an activation of 0 or 1, and at least one group")
    for value in (gamma, beta):
        g.need_rank(value, 1)
        g.need(value.dtype in (None, ir.DataType.FLOAT), "needs gamma and beta in float32")
    if channels := size(gamma, 0) or size(g.input(0), -1):
        fits = channels % (2 * groups) == 0 and channels // groups <= _MAX_GROUP_WIDTH
        g.need(fits, f"needs an even number of channels a group, up to {_MAX_GROUP_WIDTH}, not {channels / groups:g}")
    grouped = g("Reshape", x, g.join([0, -1, groups], g("Div", g.sizes(x, 3), groups)))
    y = g.plus(g("Mul", g("Reshape", g.standardized(grouped, [1, 3]), g("Shape", x)), gamma), beta)
    return g.narrow(g("Mul", y, g("Sigmoid", y)) if activation else y)


def _all(g: ExpansionBuilder, conditions: ir.Value) -> ir.Value:
    return g.cast(g("ReduceMin", g.cast(conditions, ir.DataType.INT32), keepdims=0), ir.DataType.BOOL)


def _group_limits(node: ir.Node) -> None:
    width = facts.width(operands(node)[1]) // attribute(node, "groups")
    need(
        width % 2 == 0 and width <= _MAX_GROUP_WIDTH,
        f"{node.op_type} takes an even number of channels a group, up to {_MAX_GROUP_WIDTH}",
    )


def _split_limits(node: ir.Node) -> None:
    need(facts.width(operands(node)[1]) in _SPLIT_WIDTHS, f"BiasSplitGelu takes only the widths {_SPLIT_WIDTHS}")


def _with_sum_shape(call: NodeCall) -> Inferred:
    return [call.shape(), call.shape()]


def _halved_shape(call: NodeCall) -> Inferred:
    *rows, width = call.shape()
    return (*rows, call.sizes.floor_divide(width, 2))


def _conv_shape(call: NodeCall) -> Inferred:
    image, weight = call.shape(0), call.shape(1)
    return (image[0], *convolved(call, image[1:-1], weight[1:-1]), weight[0])


RECORDS = (
    Operator(
        name="ms.GroupNorm",
        cuda=F32_F16,
        shape=same_shape,
        limits=_group_limits,
        expansion=group_norm,
        float32_inputs=(1, 2),
    ),
    Operator(
        name="ms.SkipGroupNorm",
        cuda=F32_F16,
        shape=_with_sum_shape,
        limits=_group_limits,
        expansion=skip_group_norm,
        float32_inputs=(1, 2),
    ),
    Operator(name="ms.NhwcConv", cuda=F32_F16, shape=_conv_shape, expansion=nhwc_conv),
    Operator(
        name="ms.BiasSplitGelu", cuda=F32_F16, shape=_halved_shape, limits=_split_limits, expansion=bias_split_gelu
    ),
    Operator(name="ms.BiasAdd", cuda=F32_F16, shape=same_shape, expansion=bias_add),
)
