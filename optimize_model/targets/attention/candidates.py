"""One lowering for each operator. Each raises `Refusal` for what its operator cannot compute, and knows no ranking."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.attention import KEY, PAST_KEY, PAST_VALUE, QUERY, VALUE
from ...graph.dims import Dim
from ...graph.heads import separated, side_by_side
from ...graph.nodes import Refusal, is_private, maker_of, need, optional
from ...readers.linear import joined_biases, joined_projection, without_bias
from ..kernels import need_kernel
from .description import INT32, Description

_GROUPED_HEAD_MULTIPLE = 8


def _need_multi_head(block: Description) -> None:
    need(block.heads == block.kv_heads, "it has grouped heads")
    need(not block.softcap and not block.sinks, "it has a soft cap or sinks")
    merged = facts.rank(block.key) == 3 and not block.pasts
    same_size = facts.width(block.key) == facts.width(block.value)
    need(merged or same_size, "its values are narrower than its keys, beside a KV cache")


def projecting(block: Description) -> list[ir.Value]:
    """Attention, which projects its input by itself."""
    g, parts = block.g, (block.query, block.key, block.value)
    _need_multi_head(block)
    need("pack-projections" not in g.program.disabled, "pack-projections is disabled")
    need(not block.pasts and facts.rank(block.key) == 3, "it has a KV cache")
    need_kernel(g.program, "ms.Attention", block.dtype)
    packed = joined_projection(g, parts)
    if packed is None or facts.rank(packed.x) != 3:
        raise Refusal("its queries, keys and values are not projections of one tensor")
    widths = [facts.width(value) for value in parts]
    mask, bias = block.mask_and_bias()
    offsets = packed.bias or block.g.constant(np.zeros(sum(widths)), block.dtype)
    inputs = (packed.x, packed.weight, offsets, mask, None, bias)
    uneven = widths if len(set(widths)) > 1 else None
    return block.zeroed([block.g.op("ms.Attention", *inputs, qkv_hidden_sizes=uneven, **block.settings(mask))])


def multi_head(block: Description) -> list[ir.Value]:
    _need_multi_head(block)
    need_kernel(block.g.program, "ms.MultiHeadAttention", block.dtype)
    parts = [block.query, block.key, block.value]
    # The operator adds the projections' biases while it separates the heads, but not to keys that come separated.
    found = [without_bias(x) if is_private(x) and facts.rank(block.key) == 3 else (x, None) for x in parts]
    mask, bias = block.mask_and_bias()
    offsets = joined_biases(block.g, parts, [offset for _, offset in found])
    inputs = (*(x for x, _ in found), offsets, mask, bias, *block.pasts)
    return block.zeroed(block.g.multi("ms.MultiHeadAttention", 1 + len(block.pasts), *inputs, **block.settings(mask)))


def _continues_batch(block: Description) -> bool:
    return bool(block.pasts) and 1 not in (block.batch, block.queries)


def grouped(block: Description) -> list[ir.Value]:
    """Every sequence counts as full, and the padding goes in the bias: lengths would mean right padding."""
    g = block.g
    need_kernel(g.program, "ms.GroupQueryAttention", block.dtype)
    need(facts.rank(block.key) == 3 and block.new_keys == block.queries, "it is cross-attention")
    need(facts.width(block.key) == facts.width(block.value), "its values are narrower than its keys")
    need(block.size % _GROUPED_HEAD_MULTIPLE == 0, f"its head size is no multiple of {_GROUPED_HEAD_MULTIPLE}")
    # Several tokens after a past need `query_seqlens`, which only the causal kernel takes.
    need(block.causal or not _continues_batch(block), "it has a KV cache and is not causal")
    need(not (block.sinks and block.on_cuda), "CUDA's kernel takes no sinks beside a bias")

    def for_each_sequence(length: Dim) -> ir.Value:
        return g.expand(g.cast(g.shape_tensor([length]), INT32), (block.batch,))

    inputs = [optional(block.node, slot) for slot in (QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE)]
    inputs += [for_each_sequence(block.keys - 1), g.cast(g.shape_tensor([block.keys]), INT32), None, None, None]
    inputs += [block.full_bias(padding=True, windowed=True, floor=block.guarded or bool(block.sinks))]
    inputs += [g.constant(block.sinks, block.dtype) if block.sinks else None]
    if _continues_batch(block):
        inputs += [None] * 4 + [for_each_sequence(block.queries)]
    outputs = g.multi(
        "ms.GroupQueryAttention",
        3,
        *inputs,
        num_heads=block.heads,
        kv_num_heads=block.kv_heads,
        scale=block.scale,
        softcap=block.softcap or None,
        local_window_size=block.window or None,
        causal=None if block.causal or block.queries == 1 else 0,
    )
    return block.zeroed(outputs)


def standard(block: Description) -> list[ir.Value]:
    need(not block.sinks, "it has sinks")
    need_kernel(block.g.program, "Attention", block.dtype)
    merged = facts.rank(block.key) == 3
    # The operator gives zeros for a row of the lowest number, which only a guarded block does too.
    bias = block.full_bias(padding=True, floor=not block.guarded)
    result, *presents = block.g.multi(
        "Attention",
        1 + len(block.pasts),
        block.query if merged else separated(block.g, block.query, block.heads),
        block.key,
        block.value,
        bias,
        *block.pasts,
        q_num_heads=block.heads if merged else None,
        kv_num_heads=block.kv_heads if merged else None,
        scale=block.scale,
        softcap=block.softcap or None,
        is_causal=1 if block.flags_causal() else None,
    )
    outputs = [result if merged else side_by_side(block.g, result), *presents]
    return block.zeroed(outputs) if block.on_cuda else outputs  # there the bias is always floored


def with_sink_key(block: Description) -> list[ir.Value]:
    """A sink is the bias of one more key, whose key and value are zeros. The cache stays outside."""
    need(block.sinks, "it has no sinks")
    g, presents = block.g, block.presents()
    bias = block.full_bias(padding=True, flagged=False, floor=True) or g.constant(np.zeros((1, 1, 1, 1)), block.dtype)
    rows = (facts.shape(bias)[0], block.heads, block.queries)
    sinks = g.constant(np.reshape(block.sinks, (1, -1, 1, 1)), block.dtype)
    bias = g.Concat(g.expand(bias, (*rows, block.keys)), g.expand(sinks, (*rows, 1)), axis=3)
    padded = [g.Pad(x, [0, 0, 0, 0, 0, 0, 1, 0]) for x in presents]
    plain = g.copy(block.node, block.query, *padded, bias, causal=0, window=0, fill=None, sinks=None)
    return block.lower(maker_of(plain)) + (presents if block.pasts else [])


def repeating(block: Description) -> list[ir.Value]:
    """For heads that no operator within the opset takes as they are, the cache and the repeats stay outside."""
    need(not block.softcap and not block.sinks, "it has a soft cap or sinks")
    need_kernel(block.g.program, "ms.MultiHeadAttention", block.dtype)
    g, repeats = block.g, block.heads // block.kv_heads
    presents, repeated = block.presents(), []
    for x in presents:
        batch, groups, keys, size = facts.shape(x)
        spread = g.expand(g.Unsqueeze(x, [2]), (batch, groups, repeats, keys, size))
        repeated.append(g.reshape(spread, (batch, block.heads, keys, size)))
    if facts.width(repeated[0]) != facts.width(repeated[1]):
        repeated = [side_by_side(g, x) for x in repeated]
    (block.key, block.value), block.new_keys, cached, block.pasts = repeated, block.keys, bool(block.pasts), []
    block.kv_heads = block.heads
    return multi_head(block) + (presents if cached else [])
