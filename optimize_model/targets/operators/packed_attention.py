"""Attention over packed tokens, on CUDA."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir

from ...graph.facts import Fact
from ...graph.infer.call import Inferred, NodeCall
from .attention import masked_softmax, merged_last_axes, projecting_shape, split_heads
from .expansion import ExpansionBuilder, size
from .record import F32_F16, INT32, Operator


def remove_padding(g: ExpansionBuilder) -> list[ir.Value]:
    x = g.input(0)
    g.need_rank(x, 3)
    g.need_rank(g.input(1), 1)
    lengths = g.cast(g.input(1), ir.DataType.INT64)
    real = g("Reshape", _real_tokens(g, lengths, g.sizes(x, 1)), [-1])
    kept, dropped = (g("Reshape", g("NonZero", which), [-1]) for which in (real, g("Not", real)))
    offsets = g("Reshape", g.join(kept, dropped), g.sizes(x, 0, 1))
    counts = (offsets, g.join([0], g("CumSum", lengths, 0)), g("ReduceMax", lengths))
    return [g("Gather", g("Flatten", x, axis=2), kept), *(g.cast(count, ir.DataType.INT32) for count in counts)]


def restore_padding(g: ExpansionBuilder) -> list[ir.Value]:
    g.need_rank(g.input(0), 2)
    return [g.narrow(_padded(g, g.wide(g.input(0)), g.input(1)))]


def packed_attention(g: ExpansionBuilder) -> list[ir.Value]:
    tokens, weights = g.input(0), g.input(1)
    g.need_rank(tokens, 2)
    projected = g.plus(g("MatMul", g.wide(tokens), g.wide(weights)), g.input(2))
    widths = g.attributes.get_ints("qkv_hidden_sizes") or [(size(weights, 1) or 0) // 3] * 3
    fits = len(widths) == 3 and widths[0] == widths[1] > 0 and size(weights, 1) in (None, sum(widths))
    g.need(fits, "needs Q and K of one width, and Q, K and V widths that add up to its weights'")
    ends = np.cumsum([0, *widths]).tolist()
    q, k, v = (g.columns(projected, [start], [end]) for start, end in pairwise(ends))
    return [_attend_packed(g, q, k, v, first_slot=3)]


def packed_multi_head_attention(g: ExpansionBuilder) -> list[ir.Value]:
    if g.optional(1) is None:
        g.need_rank(g.input(0), 4)
        parts = [g("Flatten", g("Gather", g.wide(g.input(0)), index, axis=2)) for index in range(3)]
    else:
        for slot in range(3):
            g.need_rank(g.input(slot), 2)
        parts = [g.wide(g.input(slot)) for slot in range(3)]
    if (bias := g.optional(3)) is not None:
        start = g.join([0])
        for index, part in enumerate(parts):
            end = g("Add", start, g.sizes(part, 1))
            parts[index], start = g.plus(part, g.columns(bias, start, end)), end
    q, k, v = parts
    return [_attend_packed(g, q, k, v, first_slot=4)]


def _attend_packed(g: ExpansionBuilder, q: ir.Value, k: ir.Value, v: ir.Value, first_slot: int) -> ir.Value:
    offsets, cumulative, bias = g.input(first_slot), g.input(first_slot + 1), g.optional(first_slot + 2)
    token_count = g.sizes(q, 0)
    q, k, v = (split_heads(g, _padded(g, part, offsets)) for part in (q, k, v))
    scale = g.attributes.get_float("scale") or g("Reciprocal", g("Sqrt", g.wide(g.sizes(q, 3))))
    scores = g("Mul", g("MatMul", q, g("Transpose", k, perm=[0, 1, 3, 2])), scale)
    if bias is not None:
        g.need_rank(bias, 4)
        fits = g("Equal", g.sizes(bias, 2, 3), g.sizes(offsets, 1))
        scores = g.plus(scores, g.checked(bias, fits, "needs an attention_bias that ends in the padded (S,S)"))
    ends = g.cast(cumulative, ir.DataType.INT64)
    lengths = g("Sub", g("Slice", ends, [1], g("Shape", ends)), g("Slice", ends, [0], [-1]))
    weights = masked_softmax(g, scores, _real_tokens(g, lengths, g.sizes(offsets, 1)))
    result = merged_last_axes(g, g("Transpose", g("MatMul", weights, v), perm=[0, 2, 1, 3]))
    return g.narrow(g("Gather", g("Flatten", result, axis=2), _places(g, offsets, token_count)))


def _real_tokens(g: ExpansionBuilder, lengths: ir.Value, width: ir.Value) -> ir.Value:
    return g("Less", g("Range", 0, g("Squeeze", width, [0]), 1), g("Unsqueeze", lengths, [1]))


def _places(g: ExpansionBuilder, offsets: ir.Value, token_count: ir.Value) -> ir.Value:
    """Where each packed token lies in the flattened padded batch."""
    return g("Slice", g("Reshape", g.cast(offsets, ir.DataType.INT64), [-1]), [0], token_count)


def _padded(g: ExpansionBuilder, tokens: ir.Value, offsets: ir.Value) -> ir.Value:
    """(n,D) to (B,S,D), with zeros at the padding."""
    g.need_rank(offsets, 2)
    width = g.sizes(tokens, 1)
    zeros = g("ConstantOfShape", g.join(g("Mul", g.sizes(offsets, 0), g.sizes(offsets, 1)), width))
    flat = g("ScatterND", zeros, g("Unsqueeze", _places(g, offsets, g.sizes(tokens, 0)), [1]), tokens)
    return g("Reshape", flat, g.join(g("Shape", offsets), width))


def _removed_shape(call: NodeCall) -> Inferred:
    batch, length, width = call.shape()
    return [call.filled([None, width]), Fact(INT32, (batch, length)), Fact(INT32, (batch + 1,)), Fact(INT32, (1,))]


def _restored_shape(call: NodeCall) -> Inferred:
    return (*call.shape(1), call.shape()[1])


def _multi_head_shape(call: NodeCall) -> Inferred:
    query = call.shape()
    return (query[0], query[1] * query[3]) if len(query) == 4 else (query[0], call.shape(2)[1])


RECORDS = (
    Operator(name="ms.RemovePadding", cuda=F32_F16, shape=_removed_shape, expansion=remove_padding),
    Operator(name="ms.RestorePadding", cuda=F32_F16, shape=_restored_shape, expansion=restore_padding),
    Operator(
        name="ms.PackedAttention", cuda=F32_F16, shape=projecting_shape, expansion=packed_attention, attention_bias=5
    ),
    Operator(
        name="ms.PackedMultiHeadAttention",
        cuda=F32_F16,
        shape=_multi_head_shape,
        expansion=packed_multi_head_attention,
        attention_bias=6,
    ),
)
