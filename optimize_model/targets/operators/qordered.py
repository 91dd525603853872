"""The QOrdered operators: symmetric int8, rounded to even and saturated at each point where the kernels do so."""

import math

import onnx_ir as ir

from ...graph import facts
from ...graph.infer.call import Inferred, NodeCall
from ...graph.infer.compute import product_shape, same_shape
from ...graph.nodes import attribute, need
from .attention import masked_softmax, merged_last_axes, split_heads
from .expansion import ExpansionBuilder, size, stored
from .record import F32_F16, INT8, Operator

_COLUMN_MAJOR, _ROW_MAJOR = 0, 1
_TILE = 16
_MAX_LENGTH = 2048


def quantize_with_order(g: ExpansionBuilder) -> list[ir.Value]:
    _need_orders(g, order_input=_ROW_MAJOR, order_output=_ROW_MAJOR)
    return [_int8(g, g.wide(g.input(0)), g.input(1))]


def dequantize_with_order(g: ExpansionBuilder) -> list[ir.Value]:
    _need_orders(g, order_input=_ROW_MAJOR, order_output=_ROW_MAJOR)
    g.need(g.integer("to") in (ir.DataType.FLOAT, ir.DataType.FLOAT16), "gives only float32 or float16")
    return [g.cast(_real(g, 0, 1), ir.DataType(g.integer("to")))]


def gelu(g: ExpansionBuilder) -> list[ir.Value]:
    g.need(g.attributes.get_int("order_X") == g.attributes.get_int("order_Y"), "needs order_X = order_Y")
    return [_int8(g, g.gelu(_real(g, 0, 1)), g.input(2))]


def layer_normalization(g: ExpansionBuilder) -> list[ir.Value]:
    orders = {g.attributes.get_int(name, _ROW_MAJOR) for name in ("order_X", "order_Y")}
    g.need(orders == {_ROW_MAJOR}, "needs row-major input and output")
    g.need_rank(g.input(0), 3)
    g.need(g.attributes.get_int("axis", -1) in (-1, 2), "normalizes only the last axis")
    scaled = g("Mul", g.standardized(_real(g, 0, 1), [-1]), g.wide(g.input(2)))
    return [_int8(g, g.plus(scaled, g.optional(3)), g.input(4))]


def matmul(g: ExpansionBuilder) -> list[ir.Value]:
    _need_orders(g, order_A=_ROW_MAJOR, order_B=_COLUMN_MAJOR, order_Y=_ROW_MAJOR)
    for slot in (0, 2):
        g.need_rank(g.input(slot), 2, 3)
    for slot, ranks in ((1, (0,)), (3, (0, 1)), (4, (0,)), (5, (1,))):
        _need_constant(g, slot, *ranks)
    y = _linear(g, weight=2, weight_scale=3, bias=5)
    if (residual := g.optional(6)) is not None:
        fits = g("Equal", g.sizes(residual, -2, -1), g.sizes(y, -2, -1))
        y = g("Add", y, g.checked(_real(g, 6, 7), fits, "needs a C with the rows and columns of its result"))
    return [_int8(g, y, g.input(4))]


def attention(g: ExpansionBuilder) -> list[ir.Value]:
    _need_orders(g, order_input=_ROW_MAJOR, order_weight=_COLUMN_MAJOR, order_output=_ROW_MAJOR)
    x, mask, heads = g.input(0), g.input(17), g.integer("num_heads")
    widths = list(g.attributes.get_ints("qkv_hidden_sizes", []))
    g.need(len(widths) == 3 and len(set(widths)) == 1, "needs three equal qkv_hidden_sizes")
    g.need(min(heads, widths[0]) > 0 and widths[0] % (heads * _TILE) == 0, f"needs a head size divisible by {_TILE}")
    ignored = g.attributes.get_int("unidirectional") or any(g.optional(slot) is not None for slot in (18, 19))
    g.need(not ignored, "ignores unidirectional, past and attention_bias")
    g.need_rank(x, 3)
    g.need_rank(mask, 2)  # The kernel reads every mask as (B,S).
    for slot in range(1, 15):
        _need_constant(g, slot, *((2,) if slot in (5, 6, 7) else (1,) if slot in (11, 12, 13) else (0, 1)))
    limit = f"needs a length divisible by {_TILE}, up to {_MAX_LENGTH}"
    g.need((size(x, 1) or 0) % _TILE == 0 and (size(x, 1) or 0) <= _MAX_LENGTH, limit)
    length = g.sizes(x, 1)
    fits = g("And", g("Equal", g("Mod", length, _TILE), 0), g("Less", length, _MAX_LENGTH + 1))
    real_keys = g.cast(g.checked(mask, fits, limit), ir.DataType.BOOL)

    q, k, v = (
        split_heads(g, _rounded(g, _linear(g, weight=5 + i, weight_scale=8 + i, bias=11 + i), g.input(2 + i)))
        for i in range(3)
    )
    # The product is rounded before it is divided by the root of the head size.
    scores = _rounded(g, g("MatMul", q, g("Transpose", k, perm=[0, 1, 3, 2])), g.input(14))
    weights = _rounded(g, masked_softmax(g, g("Div", scores, math.sqrt(widths[0] / heads)), real_keys), g.input(15))
    result = merged_last_axes(g, g("Transpose", g("MatMul", weights, v), perm=[0, 2, 1, 3]))
    return [_int8(g, result, g.input(16))]


def _linear(g: ExpansionBuilder, *, weight: int, weight_scale: int, bias: int) -> ir.Value:
    """Input 0 times a weight that is declared (K,N) but stored column by column."""
    declared = g.wide(g.input(weight))
    shape = g.join(g("Slice", g("Shape", declared), [0], [-2]), g.sizes(declared, -1, -2))
    product = g("FusedMatMul", g.wide(g.input(0)), g("Reshape", declared, shape), domain="com.microsoft", transB=1)
    return g.plus(g("Mul", product, g("Mul", g.input(1), g.input(weight_scale))), g.optional(bias))


def _real(g: ExpansionBuilder, slot: int, scale: int) -> ir.Value:
    return g("Mul", g.wide(g.input(slot)), g.input(scale))


def _int8(g: ExpansionBuilder, value: ir.Value, scale: ir.Value) -> ir.Value:
    return g.cast(g("Clip", g("Round", g("Div", value, scale)), -128.0, 127.0), ir.DataType.INT8)


def _rounded(g: ExpansionBuilder, value: ir.Value, scale: ir.Value) -> ir.Value:
    return g("Mul", g.wide(_int8(g, value, scale)), scale)


def _need_orders(g: ExpansionBuilder, **orders: int) -> None:
    for name, order in orders.items():
        g.need(g.integer(name) == order, f"needs {name} = {order}")


def _need_constant(g: ExpansionBuilder, slot: int, *ranks: int) -> None:
    if (value := g.optional(slot)) is not None:
        tensor = stored(value)
        fits = tensor is not None and len(tensor.shape) in ranks
        g.need(fits, f"needs input {slot} to be a constant of rank {' or '.join(map(str, ranks))}")


def _tile_limits(node: ir.Node) -> None:
    size = attribute(node, "qkv_hidden_sizes")[0] // attribute(node, "num_heads")
    length = (facts.fact(node.inputs[0]).shape or (None, None))[1]
    need(size % 16 == 0, "QOrderedAttention takes head sizes that are multiples of 16")
    fits = not isinstance(length, int) or (length % 16 == 0 and length <= 2048)
    need(fits, "QOrderedAttention takes lengths that are multiples of 16, up to 2048")


def _product_shape(call: NodeCall) -> Inferred:
    return product_shape(call, call.shape(0), call.shape(2))


def _attention_shape(call: NodeCall) -> Inferred:
    return (*call.shape()[:2], call.attribute("qkv_hidden_sizes")[2])


RECORDS = (
    Operator(name="ms.QuantizeWithOrder", cuda=F32_F16, expansion=quantize_with_order),
    Operator(name="ms.DequantizeWithOrder", cuda=(INT8,), expansion=dequantize_with_order),
    Operator(name="ms.QOrderedMatMul", cuda=(INT8,), shape=_product_shape, expansion=matmul),
    Operator(
        name="ms.QOrderedAttention", cuda=(INT8,), shape=_attention_shape, limits=_tile_limits, expansion=attention
    ),
    Operator(name="ms.QOrderedGelu", cuda=(INT8,), shape=same_shape, expansion=gelu),
    Operator(name="ms.QOrderedLayerNormalization", cuda=(INT8,), shape=same_shape, expansion=layer_normalization),
)
