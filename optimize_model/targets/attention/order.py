"""Which lowering each target prefers. The first candidate that does not refuse is written."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from ...graph.builder import Builder
from ...graph.dims import terms_of
from ...graph.nodes import Refusal
from ...graph.rule import Replacement, RuleSet
from .candidates import grouped, multi_head, projecting, repeating, standard, with_sink_key
from .description import Description

rules = RuleSet()

_FLASH_QUERIES = 128


class Choice(NamedTuple):
    candidate: Callable[[Description], list[ir.Value]]
    when: Callable[[Description], object] = lambda block: True
    """Whether the candidate deserves this place in the order. It says nothing of what is legal."""


def _is_long_and_unmasked(block: Description) -> bool:
    """Only MultiHeadAttention has a flash path on the CPU, and only with no mask. From a few hundred queries on it
    is 5-10% faster than Attention, and 25-60% with one head, which it alone spreads over threads.
    """
    unmasked = block.bias is None and block.key_mask is None and not block.causal
    is_image = any(len(term) > 1 for term in terms_of(block.queries))
    return unmasked and (is_image or block.g.sizes.at_most(_FLASH_QUERIES, block.queries))


_SINK_KEY = Choice(with_sink_key, when=lambda block: block.sinks)
_NATIVE_WINDOW = Choice(grouped, when=lambda block: block.window or block.sinks)
_GENERAL = (
    Choice(projecting),
    Choice(multi_head),
    Choice(grouped),
    Choice(standard),
    Choice(repeating, when=lambda block: not block.softcap),
)

ORDERS = {
    "cpu": (_NATIVE_WINDOW, _SINK_KEY, Choice(multi_head, when=_is_long_and_unmasked), *_GENERAL),
    "cuda": (_NATIVE_WINDOW, _SINK_KEY, *_GENERAL),
    "onnx": (_SINK_KEY, Choice(standard)),
}


@rules.on("core.Attention", required=True)
def lower_attention(g: Builder, node: ir.Node) -> Replacement | None:
    """The fastest operator that computes exactly this attention."""
    return _lowered(g, node)


def _lowered(g: Builder, node: ir.Node) -> list[ir.Value]:
    """Raises the refusal of the last candidate, which is the most general."""
    refusal = Refusal("no operator computes it")
    for candidate, when in ORDERS[g.program.target.provider]:
        if when(block := Description(g, node, partial(_lowered, g))):
            try:
                return candidate(block)
            except Refusal as reason:
                refusal = reason
    raise refusal
