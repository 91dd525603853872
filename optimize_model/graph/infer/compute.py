"""Shapes of the standard operators that compute."""

from __future__ import annotations

import onnx_ir as ir

from .. import facts
from ..dims import Dim, Shape
from ..facts import Fact
from ..nodes import need, op
from ..ops import BROADCASTING, ELEMENTWISE, LAYOUT, REDUCTIONS, UNARY
from .call import Inferred, NodeCall, infers

_PRODUCT_DISTANCE = 10  # nodes
_PASSING = ELEMENTWISE | LAYOUT | {"Dropout", "Expand", "Slice", "Split"}


@infers(*UNARY, "CumSum", "Hardmax", "InstanceNormalization", "GroupNormalization", "LogSoftmax", "LpNormalization")
@infers("PRelu", "RotaryEmbedding", "ScatterElements", "ScatterND", "Trilu", "RMSNormalization")
def same_shape(call: NodeCall) -> Inferred:
    return call.shape()


@infers(*BROADCASTING)
def _broadcast(call: NodeCall) -> Inferred:
    return call.broadcast(*(call.shape(index) for index in range(len(call.node.inputs))))


@infers("LayerNormalization", "SimplifiedLayerNormalization", "BatchNormalization")
def _with_statistics(call: NodeCall) -> Inferred:
    return [call.shape(), Fact(), Fact(), Fact(), Fact()]


@infers("Softmax")
def _softmax(call: NodeCall) -> Inferred:
    dims = call.shape()
    if len(dims) >= 3 and _weighs_values(call.node.outputs[0]):
        require_tokens(call, *dims)
    return dims


def _weighs_values(value: ir.Value, distance: int = _PRODUCT_DISTANCE) -> bool:
    """Whether it soon is a factor of a product with no weight in it. Any other softmax may be of an empty tensor."""
    for reader in value.consumers():
        if op(reader) in ("MatMul", "Einsum"):
            if not any(map(facts.is_constant, reader.inputs)):
                return True
        elif distance and op(reader) in _PASSING and _weighs_values(reader.outputs[0], distance - 1):
            return True
    return False


def require_tokens(call: NodeCall, *dims: Dim) -> None:
    """A stated limit: attention has at least one sequence, one query and one key."""
    for dim in dims if call.trusted else ():
        call.sizes.learn_positive(dim)


def product_shape(call: NodeCall, left: Shape, right: Shape) -> Shape:
    call.require_equal(left[-1], right[-2] if len(right) > 1 else right[0])
    columns = right[-1:] if len(right) > 1 else ()
    return (*call.broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns)


@infers("MatMul")
def _matmul(call: NodeCall) -> Inferred:
    return product_shape(call, call.shape(0), call.shape(1))


@infers("MatMulInteger")
def _matmul_integer(call: NodeCall) -> Inferred:
    return [Fact(ir.DataType.INT32, product_shape(call, call.shape(0), call.shape(1)))]


@infers("QuantizeLinear")
def _quantize(call: NodeCall) -> Inferred:
    """ONNX's own inference knows no blocks at the input's opset."""
    dtype = call.fact(2).dtype if call.has(2) else ir.DataType(call.attribute("output_dtype") or ir.DataType.UINT8)
    return [Fact(dtype, call.fact(0).shape)]


@infers("DynamicQuantizeLinear")
def _dynamic_quantize(call: NodeCall) -> Inferred:
    return [Fact(ir.DataType.UINT8, call.fact(0).shape), Fact(ir.DataType.FLOAT, ()), Fact(ir.DataType.UINT8, ())]


@infers("Gemm", "ms.FusedGemm")
def _gemm(call: NodeCall) -> Inferred:
    left, right = (
        call.shape(i)[:: -1 if call.attribute(flag, 0) else 1] for i, flag in enumerate(("transA", "transB"))
    )
    return product_shape(call, left, right)


@infers(*REDUCTIONS)
def _reduce(call: NodeCall) -> Inferred:
    axes, keep = facts.reduced_axes(call.node), call.attribute("keepdims", 1)
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(call.shape()) if keep or axis not in axes)


def convolved(call: NodeCall, image: Shape, kernel: Shape) -> Shape:
    """The spatial sizes after a convolution."""
    count, padding = len(image), call.attribute("auto_pad", "NOTSET")
    strides, dilations = (call.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = call.attribute("pads", [0] * 2 * count)
    need(padding != "VALID" or not any(pads), "pads contradict auto_pad")
    result = []
    for axis, (size, stride) in enumerate(zip(image, strides, strict=True)):
        reach = dilations[axis] * (kernel[axis] - 1) + 1
        span = size - 1 if padding.startswith("SAME") else size + pads[axis] + pads[count + axis] - reach
        if call.trusted and count == 1 and stride > 1:  # the division below is then known to be one of sizes
            call.sizes.learn_at_most(0, span + stride)
        result.append(call.sizes.floor_divide(span + stride, stride))
    return tuple(result)


def _convolved_image(call: NodeCall) -> Shape:
    """The weight gives the rank, so facts that were lost before a convolution start again after it."""
    return call.fact(0).shape or call.filled([None] * len(call.shape(1)))


@infers("Conv", "ms.FusedConv")
def _conv(call: NodeCall) -> Inferred:
    image, weight = _convolved_image(call), call.shape(1)
    call.require_equal(image[1], weight[1] * call.attribute("group", 1))
    sides = convolved(call, image[2:], weight[2:])
    if call.trusted and len(sides) == 1 and weight[1] == 1 and call.attribute("group", 1) > 1:
        call.sizes.learn_at_most(1, sides[0])  # so a short convolution's state is as long as its taps need
    return (image[0], weight[0], *sides)


@infers("ConvTranspose")
def _conv_transpose(call: NodeCall) -> Inferred:
    image, weight = _convolved_image(call), call.shape(1)
    count, channels = len(image) - 2, weight[1] * call.attribute("group", 1)
    if call.attribute("output_shape") or call.attribute("auto_pad", "NOTSET") != "NOTSET":
        return call.filled([image[0], channels, *[None] * count])
    strides, dilations = (call.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads, extra = call.attribute("pads", [0] * 2 * count), call.attribute("output_padding", [0] * count)
    spans = [strides[axis] * (image[2 + axis] - 1) + dilations[axis] * (weight[2 + axis] - 1) for axis in range(count)]
    return (image[0], channels, *(spans[i] + 1 + extra[i] - pads[i] - pads[count + i] for i in range(count)))


@infers("Attention")
def _standard_attention(call: NodeCall) -> Inferred:
    query, key, value = (call.shape(index) for index in range(3))
    past = call.shape(4)[2] if call.has(4) else 0
    require_tokens(call, query[0], query[-2], past + key[-2])
    if len(query) == 4:
        heads, key_size, value_size = key[1], key[3], value[3]
        result: Shape = (*query[:3], value_size)
    else:
        heads = call.attribute("kv_num_heads")
        key_size, value_size = (call.sizes.floor_divide(dims[2], heads) for dims in (key, value))
        result = (*query[:2], value_size * call.attribute("q_num_heads"))
    cache = (query[0], heads, past + call.require_equal(key[-2], value[-2]))
    return [result, (*cache, key_size), (*cache, value_size), Fact(call.fact(0).dtype)]
