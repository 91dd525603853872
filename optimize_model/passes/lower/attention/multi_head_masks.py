"""The mask, the bias and the attributes that Attention and MultiHeadAttention of `com.microsoft` share."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ....graph import facts
from ....graph.dims import Dim, exact_quotient
from ....graph.nodes import need
from ....targets.cuda_kernels import HEAD_MULTIPLE, TENSORRT_HEAD_SIZES
from ....targets.operators import attention_forms as forms
from ....targets.operators.record import F16, INT32
from .description import Description


class Masking(NamedTuple):
    mask: ir.Value | None
    bias: ir.Value | None
    settings: dict[str, object]


def need_safe_bias(block: Description) -> None:
    """CUDA picks its memory-efficient kernel by the number of queries, and that kernel then checks the keys'."""
    if not block.on_cuda or block.is_unmasked or _takes_lengths(block):
        return
    never_picked = block.size % HEAD_MULTIPLE or (isinstance(block.queries, int) and block.queries % 8)
    aligned = block.keys == block.queries or exact_quotient(block.keys, 4) is not None
    need(never_picked or aligned, "on CUDA, MultiHeadAttention with a bias fails at some numbers of keys")


def masking(block: Description) -> Masking:
    g, target, mask = block.g, block.g.program.target, None
    flagged = block.flags_causal() and target.computes(forms.UNIDIRECTIONAL)
    if not block.on_cuda:
        is_cross = not block.pasts and block.keys != block.queries
        if target.computes(forms.KEY_MASK) and (not is_cross or target.prefers(forms.CROSS_KEY_MASK)):
            mask = block.key_mask and block.key_bits(INT32)
    elif _takes_lengths(block):
        mask = block.lengths(INT32) if _reaches_tensorrt(block) else _lengths_and_offsets(block)
    else:
        # A (B, T) mask rules out every fused kernel, so it goes in the bias. So does causality wherever the unfused
        # kernel may run, whose causal softmax fails past 12,288 keys.
        flagged &= block.is_unmasked and block.size % HEAD_MULTIPLE == 0
    bias = block.full_bias(padding=mask is None, flagged=flagged, floor=block.guarded)
    if bias is not None:
        batch, heads, *scores = facts.shape(bias)
        batch = batch if target.prefers(forms.BIAS_FOR_ALL_SEQUENCES) else block.batch
        bias = g.expand(bias, (batch, heads if target.prefers(forms.BIAS_FOR_ALL_HEADS) else block.heads, *scores))
    settings: dict[str, object] = {
        "num_heads": block.heads,
        "scale": block.scale,
        "unidirectional": 1 if flagged else None,
        "mask_filter_value": None if mask is None else block.fill,
    }
    return Masking(mask, bias, settings)


def _takes_lengths(block: Description) -> bool:
    """The offsets count rows of (B, L, G*H), so they would miss in keys whose heads come separated."""
    return block.has_lengths and block.is_merged


def _reaches_tensorrt(block: Description) -> bool:
    same_sizes = block.keys == block.queries and facts.width(block.key) == facts.width(block.value)
    return same_sizes and block.dtype == F16 and block.size in TENSORRT_HEAD_SIZES


def _lengths_and_offsets(block: Description) -> ir.Value:
    """(3B + 2): the lengths, then where each sequence's queries start, then where its keys do."""
    g = block.g

    def starts(length: Dim) -> ir.Value:
        return g.Range(g.constant(0), g.size_scalar((block.batch + 1) * length), g.size_scalar(length))

    lengths = g.Max(block.lengths(ir.DataType.INT64), g.constant(1))  # with no key, the kernel writes no output
    return g.cast(g.Concat(lengths, starts(block.queries), starts(block.keys), axis=0), INT32)
