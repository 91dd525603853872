"""Shapes of ONNX Runtime's own operators and of our neutral ones."""

from __future__ import annotations

import onnx_ir as ir

from ..attention import PAST_KEY
from ..dims import Dim, Shape
from ..facts import Fact
from .call import Call, Inferred, infers
from .compute import convolved, product_shape, require_tokens, same_shape

INT32 = ir.DataType.INT32

infers("ms.BiasGelu", "ms.FastGelu", "ms.RotaryEmbedding", "ms.BiasAdd", "ms.GroupNorm")(same_shape)
infers("core.GroupNorm", "core.Rotary")(same_shape)


@infers("ms.SkipLayerNormalization", "ms.SkipSimplifiedLayerNormalization")
def _skip_norm(call: Call) -> Inferred:
    return [call.shape(), Fact(ir.DataType.FLOAT), Fact(ir.DataType.FLOAT), call.shape()]


@infers("ms.SkipGroupNorm")
def _skip_group_norm(call: Call) -> Inferred:
    return [call.shape(), call.shape()]


@infers("ms.EmbedLayerNormalization")
def _embed_norm(call: Call) -> Inferred:
    hidden = Fact(call.fact(2).dtype, (*call.shape(), call.shape(2)[1]))
    return [hidden, Fact(INT32, call.shape()[:1]), hidden]


@infers("ms.BiasSplitGelu")
def _split_gelu(call: Call) -> Inferred:
    *rows, width = call.shape()
    return (*rows, call.sizes.floor_divide(width, 2))


@infers("ms.NhwcConv")
def _nhwc_conv(call: Call) -> Inferred:
    image, weight = call.shape(0), call.shape(1)
    return (image[0], *convolved(call, image[1:-1], weight[1:-1]), weight[0])


@infers("ms.DynamicQuantizeMatMul", "ms.GemmFastGelu")
def _weight_product(call: Call) -> Inferred:
    return product_shape(call, call.shape(0), call.shape(1))


infers("ms.QOrderedGelu", "ms.QOrderedLayerNormalization")(same_shape)


@infers("ms.QOrderedMatMul")
def _ordered_product(call: Call) -> Inferred:
    return product_shape(call, call.shape(0), call.shape(2))


@infers("ms.QOrderedAttention")
def _ordered_attention(call: Call) -> Inferred:
    return (*call.shape()[:2], call.attribute("qkv_hidden_sizes")[2])


@infers("ms.MatMulIntegerToFloat")
def _integer_product(call: Call) -> Inferred:
    return [Fact(call.fact(2).dtype, product_shape(call, call.shape(0), call.shape(1)))]


@infers("ms.MatMulNBits")
def _block_product(call: Call) -> Inferred:
    return (*call.shape()[:-1], call.attribute("N"))


@infers("ms.Attention", "ms.QAttention", "ms.PackedAttention")
def _projecting_attention(call: Call) -> Inferred:
    rows, widths = call.shape()[:-1], call.attribute("qkv_hidden_sizes")
    require_tokens(call, *rows)
    dtype = call.fact(2 if call.node.op_type == "QAttention" else 0).dtype
    return [Fact(dtype, (*rows, widths[2] if widths else call.sizes.floor_divide(call.shape(1)[1], 3))), Fact(dtype)]


def _attend(call: Call, heads: int, kv_heads: int, past_input: int) -> Inferred:
    """Separate query, key and value, the last two either (B, L, G*H) or (B, G, L, H)."""
    query, key, value = (call.shape(index) for index in range(3))
    key_size, value_size = (
        dims[3] if len(dims) == 4 else call.sizes.floor_divide(dims[2], kv_heads) for dims in (key, value)
    )
    return _with_cache(call, (*query[:2], value_size * heads), (kv_heads, key[-2], key_size, value_size), past_input)


def _with_cache(call: Call, result: Shape, new: Shape, past_input: int) -> Inferred:
    heads, length, key_size, value_size = new
    past: Dim = call.shape(past_input)[2] if call.has(past_input) else 0
    require_tokens(call, *result[:2])
    return [result, *((result[0], heads, past + length, size) for size in (key_size, value_size))]


@infers("core.Attention")
def _neutral_attention(call: Call) -> Inferred:
    return _attend(call, call.attribute("heads"), call.attribute("kv_heads"), past_input=PAST_KEY)


@infers("ms.MultiHeadAttention")
def _multi_head(call: Call) -> Inferred:
    query, heads = call.shape(), call.attribute("num_heads")
    if not call.has(2):  # packed
        return (*query[:2], query[2] * query[4]) if len(query) == 5 else query
    result = _attend(call, heads, heads, past_input=6)
    return result[:1] if call.has(8) else result


@infers("ms.GroupQueryAttention")
def _grouped(call: Call) -> Inferred:
    (batch, length, width), heads, kv_heads = call.shape(), call.attribute("num_heads"), call.attribute("kv_num_heads")
    size = call.sizes.floor_divide(width, heads if call.has(1) else heads + 2 * kv_heads)
    require_tokens(call, batch, length)
    # The cache may be a buffer of fixed capacity, and then only the run decides how long the present is.
    grown = length + (call.shape(3)[2] if call.has(3) else 0)
    present = [batch, kv_heads, grown if call.entries(6) == [grown] else None, size]
    return [(batch, length, size * heads), *(call.filled(present, output) for output in (1, 2))]


@infers("ms.RemovePadding")
def _remove_padding(call: Call) -> Inferred:
    batch, length, width = call.shape()
    return [call.filled([None, width]), Fact(INT32, (batch, length)), Fact(INT32, (batch + 1,)), Fact(INT32, (1,))]


@infers("ms.RestorePadding")
def _restore_padding(call: Call) -> Inferred:
    return (*call.shape(1), call.shape()[1])


@infers("ms.PackedMultiHeadAttention")
def _packed_multi_head(call: Call) -> Inferred:
    query = call.shape()
    return (query[0], query[1] * query[3]) if len(query) == 4 else (query[0], call.shape(2)[1])
