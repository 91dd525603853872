"""Which lowering each target prefers. The first candidate that does not refuse is written.

On CUDA, MultiHeadAttention with a bias throws if the queries are a multiple of 8 and the keys no multiple of 4, unless
both are as many. Sequence lengths shift a causal diagonal there, and are not applied to 4-D keys. On WebGPU,
GroupQueryAttention rejects a batch with several tokens after a cache, and JSEP does not broadcast a bias. Where
GroupQueryAttention cannot run, each group's query heads are stacked along the sequence axis of MultiHeadAttention.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from ....analysis.signals import follows_signal
from ....graph import facts
from ....graph.builder import Builder
from ....graph.dims import exact_quotient, terms_of
from ....graph.nodes import Refusal
from ....graph.rule import Replacement, RuleSet
from ....targets.cuda_kernels import HEAD_MULTIPLE
from ....targets.kernels import need_forms
from .candidates import (
    grouped,
    multi_head,
    projecting,
    repeating,
    standard,
    with_aligned_keys,
    with_groups_as_queries,
    with_sink_key,
)
from .description import Description

rules = RuleSet()

_FLASH_QUERIES = 128


class Preference(NamedTuple):
    candidate: Callable[[Description], list[ir.Value]]
    when: Callable[[Description], object] = lambda block: True
    """Whether the candidate deserves this place in the order. It says nothing of what is legal."""


def _is_long_and_unmasked(block: Description) -> bool:
    """Only MultiHeadAttention has a flash path on the CPU, and only with no mask. From a few hundred queries on it
    is 5-10% faster than Attention, and 25-60% with one head, which it alone spreads over threads.
    """
    unmasked = block.bias is None and block.key_mask is None and not block.causal
    is_image = any(len(term) > 1 for term in terms_of(block.queries))
    return unmasked and (
        is_image or follows_signal(block.g, block.queries) or block.g.sizes.at_most(_FLASH_QUERIES, block.queries)
    )


def _is_grouped_without_bias(block: Description) -> bool:
    """On CUDA, GroupQueryAttention has the fastest kernels, and with a bias only the unfused one."""
    has_bias = block.bias is not None or block.key_mask is not None
    return not has_bias and bool(block.window or block.sinks or block.softcap or block.heads != block.kv_heads)


def _must_be_fused_in_float32(block: Description) -> bool:
    """In float32, only the standard operator has a fused kernel below 256 tokens."""
    is_plain = block.is_unmasked or block.has_lengths
    return block.g.program.right_padding and is_plain and block.dtype == ir.DataType.FLOAT


def _must_be_fused_with_its_bias(block: Description) -> bool:
    """A mask that lengths cannot express: causality beside padding, or a window. With a KV cache, aligning the keys
    would copy the whole cache again at each step.
    """
    is_mask = block.bias is None or facts.shape(block.bias)[1] == 1
    has_bias = not block.is_unmasked and not block.has_lengths
    return (
        block.g.program.right_padding and has_bias and is_mask and not block.pasts and block.size % HEAD_MULTIPLE == 0
    )


def _has_aligned_keys(block: Description) -> bool:
    """Only the standard operator then takes the memory-efficient kernel for any number of queries."""
    has_bias = not block.is_unmasked and not block.has_lengths
    return has_bias and exact_quotient(block.keys, 4) is not None and exact_quotient(block.queries, 8) is None


def _has_separated_lengths(block: Description) -> bool:
    return block.has_lengths and not block.is_merged


_SINK_KEY = Preference(with_sink_key, when=lambda block: block.sinks)
_NATIVE_WINDOW = Preference(grouped, when=lambda block: block.window or block.sinks)
_REPEATING = Preference(repeating, when=lambda block: not block.softcap)

ORDERS = {
    "cpu": (
        _NATIVE_WINDOW,
        _SINK_KEY,
        Preference(multi_head, when=_is_long_and_unmasked),
        *map(Preference, (projecting, multi_head, grouped, standard, with_groups_as_queries)),
        _REPEATING,
    ),
    "cuda": (
        Preference(grouped, when=_is_grouped_without_bias),
        _SINK_KEY,
        Preference(with_aligned_keys, when=_must_be_fused_with_its_bias),
        *(
            Preference(standard, when)
            for when in (_must_be_fused_in_float32, _has_aligned_keys, _has_separated_lengths)
        ),
        *map(Preference, (projecting, multi_head, standard, grouped)),
        _REPEATING,
        Preference(with_aligned_keys, when=lambda block: not block.softcap and not block.is_unmasked),
    ),
    "web": (_SINK_KEY, *map(Preference, (projecting, multi_head, standard, with_groups_as_queries)), _REPEATING),
    "onnx": (_SINK_KEY, Preference(standard)),
}


@rules.on("core.Attention", required=True)
def lower_attention(g: Builder, node: ir.Node) -> Replacement | None:
    """The fastest operator that computes exactly this attention."""
    return _lowered(g, node)


def _lowered(g: Builder, node: ir.Node) -> list[ir.Value]:
    """If all refuse, the reason is that of the standard operator, which is the most general."""
    refusals = {}
    for candidate, when in ORDERS[g.program.target.provider]:
        if when(block := Description(g, node, partial(_lowered, g))):
            before = len(g.created)
            try:
                results = candidate(block)
                for made in g.created[before:]:
                    need_forms(g.program, made)
                return results
            except Refusal as reason:
                g.discard(keep=before)
                refusals[candidate] = reason
    raise refusals.get(with_sink_key) or refusals[standard]
