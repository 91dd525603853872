"""One lowering for each operator. Each raises `Refusal` for what its operator cannot compute, and knows no ranking."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ....analysis.linear import joined_biases, joined_projection, without_bias
from ....analysis.masks import floor_of, floored
from ....graph import facts
from ....graph.attention import KEY, PAST_KEY, PAST_VALUE, QUERY, VALUE
from ....graph.dims import Dim, exact_quotient
from ....graph.heads import separated, side_by_side
from ....graph.nodes import Refusal, is_private, maker_of, need, optional, producer
from ....graph.opsets import LENGTHS_OPSET
from ....targets.cuda_kernels import HEAD_MULTIPLE
from ....targets.kernels import need_kernel
from ....targets.operators.attention_forms import HIDDEN_ROWS, PROJECTION_BIAS
from ....targets.operators.record import INT32
from .description import Description
from .multi_head_masks import masking, need_safe_bias

_KEY_MULTIPLE = 8


def _need_multi_head(block: Description) -> None:
    need(block.heads == block.kv_heads, "it is grouped-query attention")
    need(not block.softcap and not block.sinks, "it has a soft cap or sinks")
    merged = facts.rank(block.key) == 3 and not block.pasts
    same_size = facts.width(block.key) == facts.width(block.value)
    need(merged or same_size, "its values are narrower than its keys, beside a KV cache")
    need_safe_bias(block)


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
    mask, bias, settings = masking(block)
    offsets = packed.bias or block.g.constant(np.zeros(sum(widths)), block.dtype)
    inputs = (packed.x, packed.weight, offsets, mask, None, bias)
    uneven = widths if len(set(widths)) > 1 else None
    return block.zeroed([block.g.op("ms.Attention", *inputs, qkv_hidden_sizes=uneven, **settings)])


def multi_head(block: Description) -> list[ir.Value]:
    _need_multi_head(block)
    need_kernel(block.g.program, "ms.MultiHeadAttention", block.dtype)
    parts = [block.query, block.key, block.value]
    # The operator adds the projections' biases while it separates the heads, but not to keys that come separated.
    adds_bias = block.is_merged and block.g.program.target.computes(PROJECTION_BIAS)
    found = [without_bias(x) if is_private(x) and adds_bias else (x, None) for x in parts]
    mask, bias, settings = masking(block)
    offsets = joined_biases(block.g, parts, [offset for _, offset in found])
    inputs = (*(x for x, _ in found), offsets, mask, bias, *block.pasts)
    return block.zeroed(block.g.multi("ms.MultiHeadAttention", 1 + len(block.pasts), *inputs, **settings))


def _continues_batch(block: Description) -> bool:
    return bool(block.pasts) and 1 not in (block.batch, block.queries)


def grouped(block: Description) -> list[ir.Value]:
    """Every sequence counts as full, and the padding goes in the bias: lengths would mean right padding."""
    g = block.g
    need_kernel(g.program, "ms.GroupQueryAttention", block.dtype)
    need(block.is_merged and block.new_keys == block.queries, "it is cross-attention")
    need(facts.width(block.key) == facts.width(block.value), "its values are narrower than its keys")
    need(block.size % HEAD_MULTIPLE == 0, f"its head size is not a multiple of {HEAD_MULTIPLE}")
    # Several tokens after a past need `query_seqlens`, which only the causal kernel takes.
    need(block.causal or not _continues_batch(block), "it has a KV cache and is not causal")
    has_bias = block.bias is not None or block.key_mask is not None
    need(not (block.sinks and block.on_cuda and has_bias), "CUDA's kernel takes no sinks beside a bias")

    inputs = [optional(block.node, slot) for slot in (QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE)]
    if block.on_cuda and producer(block.query, "ms.RotaryEmbedding"):
        # On loading, the runtime would move the RoPE into this node and lose its positions. A Concat hides it.
        inputs[:3] = [g.Concat(*inputs[:3], axis=2), None, None]
    inputs += [_for_each_sequence(block, block.keys - 1), g.cast(g.shape_tensor([block.keys]), INT32), None, None, None]
    inputs += [block.full_bias(padding=True, windowed=True, floor=block.guarded or bool(block.sinks))]
    inputs += [g.constant(block.sinks, block.dtype) if block.sinks else None]
    if _continues_batch(block):
        inputs += [None] * 4 + [_for_each_sequence(block, block.queries)]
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


def _for_each_sequence(block: Description, length: Dim) -> ir.Value:
    """Sizes are computed on the host. Range takes them from there and writes to the GPU, which saves a copy."""
    g = block.g
    single = g.range(length, length + 1) if block.on_cuda else g.shape_tensor([length])
    return g.expand(g.cast(single, INT32), (block.batch,))


def standard(block: Description) -> list[ir.Value]:
    need(not block.sinks, "it has sinks")
    need_kernel(block.g.program, "Attention", block.dtype)
    merged = facts.rank(block.key) == 3
    # The operator gives zeros for a row of the lowest number, which only a guarded block does too.
    by_lengths = block.on_cuda and block.has_lengths and block.g.program.ceiling >= LENGTHS_OPSET
    target = block.g.program.target
    zeros_by_itself = block.guarded and not block.on_cuda and target.standard_only and target.computes(HIDDEN_ROWS)
    bias = block.full_bias(padding=not by_lengths, floor=not zeros_by_itself)
    result, *presents = block.g.multi(
        "Attention",
        1 + len(block.pasts),
        block.query if merged else separated(block.g, block.query, block.heads),
        block.key,
        block.value,
        bias,
        *([None, None, block.lengths(ir.DataType.INT64)] if by_lengths else block.pasts),
        q_num_heads=block.heads if merged else None,
        kv_num_heads=block.kv_heads if merged else None,
        scale=block.scale,
        softcap=block.softcap or None,
        is_causal=1 if block.flags_causal() else None,
    )
    outputs = [result if merged else side_by_side(block.g, result), *presents]
    return outputs if zeros_by_itself else block.zeroed(outputs)


def _whole_bias(block: Description) -> ir.Value:
    zeros = block.g.constant(np.zeros((1, 1, 1, 1)), block.dtype)
    return block.full_bias(padding=True, flagged=False, floor=True) or zeros


def with_aligned_keys(block: Description) -> list[ir.Value]:
    """Hidden keys round their number up to a multiple of 8, at which CUDA's memory-efficient kernel takes a bias."""
    g = block.g
    need(not block.sinks and exact_quotient(block.keys, _KEY_MULTIPLE) is None, "its keys are aligned already")
    extra = g.sizes.floor_divide(block.keys + _KEY_MULTIPLE - 1, _KEY_MULTIPLE) * _KEY_MULTIPLE - block.keys

    def padded(x: ir.Value, axis: int, fill: float = 0.0) -> ir.Value:
        pads: list[Dim] = [0] * (2 * facts.rank(x))
        pads[axis] = extra
        return g.Pad(x, g.shape_tensor(pads), g.constant(fill, block.dtype) if fill else None)

    # The new keys get the lowest fill, so that a query that sees nothing still averages the real values alone.
    whole = floored(g, _whole_bias(block), floor_of(block.dtype) / 2)
    bias = padded(g.expand(whole, (*facts.shape(whole)[:2], block.queries, block.keys)), -1, floor_of(block.dtype))
    presents = block.presents() if block.pasts else []
    keys_and_values = [padded(x, -2) for x in presents or (block.key, block.value)]
    need(facts.shape(bias)[-1] == block.keys + extra, "its number of keys cannot be computed")
    plain = g.copy(block.node, block.query, *keys_and_values, bias, causal=0, window=0, fill=None, guarded=0)
    return block.zeroed(block.lower(maker_of(plain))) + presents


def with_sink_key(block: Description) -> list[ir.Value]:
    """A sink is the bias of one more key, whose key and value are zeros. The cache stays outside."""
    need(block.sinks, "it has no sinks")
    g, presents = block.g, block.presents()
    bias = _whole_bias(block)
    rows = (facts.shape(bias)[0], block.heads, block.queries)
    sinks = g.constant(np.reshape(block.sinks, (1, -1, 1, 1)), block.dtype)
    bias = g.Concat(g.expand(bias, (*rows, block.keys)), g.expand(sinks, (*rows, 1)), axis=3)
    padded = [g.Pad(x, [0, 0, 0, 0, 0, 0, 1, 0]) for x in presents]
    plain = g.copy(block.node, block.query, *padded, bias, causal=0, window=0, fill=None, sinks=None)
    return block.lower(maker_of(plain)) + (presents if block.pasts else [])


def with_groups_as_queries(block: Description) -> list[ir.Value]:
    """The heads that share their keys become more queries of one head, so that no key is repeated."""
    g, groups, repeats = block.g, block.kv_heads, block.heads // block.kv_heads
    need(repeats > 1 and not block.softcap and not block.sinks, "it has no grouped heads, or has a soft cap or sinks")
    batch, queries, keys = block.batch, block.queries, block.keys
    apart = g.reshape(block.query, (batch, queries, groups, repeats, block.size))
    query = g.reshape(g.transpose(apart, [0, 3, 1, 2, 4]), (batch, repeats * queries, groups * block.size))
    if (bias := block.full_bias(padding=True, flagged=False, floor=block.guarded)) is not None:
        rows, heads = facts.shape(bias)[0], 1 if facts.shape(bias)[1] == 1 else groups
        if facts.shape(bias)[1] == 1:
            bias = g.expand(bias, (rows, repeats, queries, keys))
        bias = g.reshape(bias, (rows, heads, repeats * queries, keys))
    inputs = (query, block.key, block.value, bias, None, *block.pasts)
    settings = {"heads": groups, "kv_heads": groups, "scale": block.scale}
    result, *presents = block.lower(maker_of(g.multi("core.Attention", 1 + len(block.pasts), *inputs, **settings)[0]))
    size = facts.width(result) // groups
    by_head = g.transpose(g.reshape(result, (batch, repeats, queries, groups, size)), [0, 2, 3, 1, 4])
    return block.zeroed([g.reshape(by_head, (batch, queries, block.heads * size)), *presents])


def repeating(block: Description) -> list[ir.Value]:
    """For heads that no operator within the opset takes as they are, the cache and the repeats stay outside."""
    need(not block.softcap and not block.sinks, "it has a soft cap or sinks")
    need_kernel(block.g.program, "ms.MultiHeadAttention", block.dtype)
    uneven = facts.width(block.key) != facts.width(block.value) and (block.pasts or not block.is_merged)
    need(block.heads != block.kv_heads or uneven, "its heads need no repeating")
    g, repeats = block.g, block.heads // block.kv_heads
    presents, repeated = block.presents(), []
    for x in presents:
        batch, groups, keys, size = facts.shape(x)
        spread = g.expand(g.Unsqueeze(x, [2]), (batch, groups, repeats, keys, size))
        repeated.append(g.reshape(spread, (batch, block.heads, keys, size)))
    if facts.width(repeated[0]) != facts.width(repeated[1]):
        repeated = [side_by_side(g, x) for x in repeated]
    masks = (block.bias, block.key_mask)
    plain = g.copy(block.node, block.query, *repeated, *masks, kv_heads=block.heads)
    return block.lower(maker_of(plain)) + (presents if block.pasts else [])
