"""Attention over padded batches, and RoPE."""

import numpy as np
import onnx_ir as ir

from ...graph.facts import Fact, fact
from ...graph.infer.call import Inferred, NodeCall
from ...graph.infer.compute import require_tokens, same_shape
from ...graph.infer.neutral import attention_shapes
from ..releases import NEWEST, Version
from . import attention_forms as forms
from .expansion import ExpansionBuilder
from .record import BF16, F16, F32_F16, UP_TO_F32, Operator

_LOWEST = float(np.finfo(np.float32).min)
_MAX_HEADS = 1024


def projecting_shape(call: NodeCall) -> Inferred:
    rows, widths = call.shape()[:-1], call.attribute("qkv_hidden_sizes")
    require_tokens(call, *rows)
    dtype = call.fact(2 if call.node.op_type == "QAttention" else 0).dtype
    return [Fact(dtype, (*rows, widths[2] if widths else call.sizes.floor_divide(call.shape(1)[1], 3))), Fact(dtype)]


def _multi_head_shape(call: NodeCall) -> Inferred:
    query, heads = call.shape(), call.attribute("num_heads")
    if not call.has(2):  # packed
        return (*query[:2], query[2] * query[4]) if len(query) == 5 else query
    result = attention_shapes(call, heads, heads, past_input=6)
    return result[:1] if call.has(8) else result


def _grouped_shape(call: NodeCall) -> Inferred:
    (batch, length, width), heads, kv_heads = call.shape(), call.attribute("num_heads"), call.attribute("kv_num_heads")
    size = call.sizes.floor_divide(width, heads if call.has(1) else heads + 2 * kv_heads)
    require_tokens(call, batch, length)
    # The cache may be a buffer of fixed capacity, and then only the run decides how long the present is.
    grown = length + (call.shape(3)[2] if call.has(3) else 0)
    present = [batch, kv_heads, grown if call.entries(6) == [grown] else None, size]
    dtype = fact(call.node.inputs[3 if call.has(3) else 0]).dtype  # a quantized cache has its own
    return [(batch, length, size * heads), *(Fact(dtype, call.filled(present, output)) for output in (1, 2))]


def _unpack_heads(g: ExpansionBuilder) -> list[ir.Value] | None:
    """Unpacks (B,S,N,3,H) and (B,L,N,2,H). Other forms run on the CPU as they are, once CUDA's limits are checked."""
    query, key, value = g.input(0), g.optional(1), g.optional(2)
    has_past, has_present = g.optional(6) is not None, any(output.name for output in g.node.outputs[1:3])
    plain = key is not None and value is not None and (key.shape is None or len(key.shape) == 3)
    g.need(g.integer("num_heads") <= _MAX_HEADS, f"takes at most {_MAX_HEADS} heads")
    g.need(plain or not (has_past or has_present), "takes no cache together with packed or 4-D keys")
    g.need(has_present or not has_past, "needs present outputs when it has a past")
    if value is not None:
        return None
    packed, count = (query, 3) if key is None else (key, 2)
    g.need(key is None or g.optional(3) is None, "takes no bias together with packed keys and values")
    g.need_rank(packed, 5)
    fits = g("Equal", g.sizes(packed, 2, 3), [g.integer("num_heads"), count])
    packed = g.checked(packed, fits, f"needs the layout (batch, tokens, heads, {count}, head size)")
    parts = [merged_last_axes(g, g("Gather", packed, index, axis=3)) for index in range(count)]
    attributes = {name: attribute.value for name, attribute in g.attributes.items()}
    operands = [query, *parts][-3:] + list(g.node.inputs[3:])
    return [g("MultiHeadAttention", *operands, domain="com.microsoft", **attributes)]


def split_heads(g: ExpansionBuilder, x: ir.Value) -> ir.Value:
    """(B,S,N·H) to (B,N,S,H)."""
    return g("Transpose", g("Reshape", x, [0, 0, g.integer("num_heads"), -1]), perm=[0, 2, 1, 3])


def merged_last_axes(g: ExpansionBuilder, x: ir.Value) -> ir.Value:
    return g("Reshape", x, g.join([0, 0], g("Mul", g.sizes(x, 2), g.sizes(x, 3))))


def masked_softmax(g: ExpansionBuilder, scores: ir.Value, real_keys: ir.Value) -> ir.Value:
    return g("Softmax", g("Where", g("Unsqueeze", real_keys, [1, 2]), scores, _LOWEST), axis=-1)


RECORDS = (
    Operator(
        name="Attention",
        since=Version(1, 23),
        cuda_since=NEWEST,
        forms=forms.STANDARD,
        cpu=F32_F16,
        cuda=UP_TO_F32,
        attention_bias=3,
    ),
    Operator(
        name="ms.Attention",
        web=F32_F16,
        forms=forms.PROJECTING,
        cpu=F32_F16,
        cuda=UP_TO_F32,
        shape=projecting_shape,
        attention_bias=5,
    ),
    Operator(
        name="ms.MultiHeadAttention",
        web=F32_F16,
        forms=forms.MULTI_HEAD,
        cpu=F32_F16,
        cuda=UP_TO_F32,
        shape=_multi_head_shape,
        expansion=_unpack_heads,
        attention_bias=5,
    ),
    Operator(
        name="ms.GroupQueryAttention",
        forms=forms.GROUPED,
        cpu=F32_F16,
        cuda=(F16, BF16),
        shape=_grouped_shape,
        attention_bias=10,
    ),
    Operator(name="RotaryEmbedding", since=Version(1, 23), cuda_since=NEWEST, cpu=F32_F16, cuda=UP_TO_F32),
    Operator(name="ms.RotaryEmbedding", web=F32_F16, cpu=F32_F16, cuda=UP_TO_F32, shape=same_shape),
)
