"""A `core.Attention` as its lowerings see it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ...graph import facts
from ...graph.attention import BIAS, KEY_MASK, PAST_KEY
from ...graph.builder import Builder
from ...graph.heads import separated
from ...graph.nodes import attribute, operands, optional, producer
from ...readers.masks import band, floor_of, floored, is_right_padded

INT32 = ir.DataType.INT32


class Description:
    """The operands and attributes of one node, and its masks in the forms that operators take."""

    def __init__(self, g: Builder, node: ir.Node, lower: Callable[[ir.Node], list[ir.Value]]) -> None:
        self.g, self.node = g, node
        self.lower = lower  # for a candidate that reduces the node to a simpler one
        self.query, self.key, self.value = operands(node)[:3]
        self.bias, self.key_mask = optional(node, BIAS), optional(node, KEY_MASK)
        self.pasts = list(operands(node)[PAST_KEY:])
        self.heads: int = attribute(node, "heads")
        self.kv_heads: int = attribute(node, "kv_heads")
        self.scale: float = attribute(node, "scale")
        self.softcap: float = attribute(node, "softcap", 0.0)
        self.causal, self.window = bool(attribute(node, "causal", 0)), attribute(node, "window", 0)
        self.guarded = bool(attribute(node, "guarded", 0))
        self.sinks: Sequence[float] = attribute(node, "sinks", ())
        self.dtype = facts.dtype(self.query)
        self.fill = max(attribute(node, "fill", -math.inf), floor_of(self.dtype))
        self.batch, self.queries, _ = facts.shape(self.query)
        self.new_keys = facts.shape(self.key)[-2]
        self.keys = self.new_keys + (facts.shape(self.pasts[0])[2] if self.pasts else 0)
        self.size = facts.width(self.query) // self.heads
        self.on_cuda = g.program.target.on_gpu

    def flags_causal(self) -> bool:
        """Kernels agree on how queries and keys line up only when there are as many new keys as queries."""
        return self.causal and self.new_keys == self.queries

    def full_bias(
        self, *, padding: bool, flagged: bool = True, windowed: bool = False, floor: bool = False
    ) -> ir.Value | None:
        """(B|1, N|1, S, T), with all that the operator is not told in another way."""
        g, bias, zero = self.g, self.bias, self.g.constant(0, self.dtype)
        if bias is not None and (floor or self.on_cuda):
            bias = floored(g, bias, floor_of(self.dtype))
        if padding and self.key_mask is not None:
            hiding = g.Where(g.Unsqueeze(self.key_mask, [1, 2]), zero, g.constant(self.fill, self.dtype))
            bias = hiding if bias is None else g.Add(bias, hiding)
        if self.causal and (not (flagged and self.flags_causal()) or (self.window and not windowed)):
            seen = g.Unsqueeze(band(g, self.queries, self.keys, self.keys - self.queries, self.window), [0, 1])
            bias = g.Where(seen, zero if bias is None else bias, g.constant(floor_of(self.dtype), self.dtype))
        return bias and g.expand(bias, (*facts.shape(bias)[:2], self.queries, self.keys))

    def mask_and_bias(self) -> tuple[ir.Value | None, ir.Value | None]:
        """The mask and the bias of Attention and MultiHeadAttention."""
        g = self.g
        # On CUDA a (B, T) mask rules out every fused kernel, and is wrong beside a bias past 1024 keys.
        alone = self.bias is None and not self.window and not self.pasts
        lengths = self.on_cuda and alone and is_right_padded(g.program, self.key_mask)
        if self.key_mask is None or (self.on_cuda and not lengths):
            return None, self.full_bias(padding=True, floor=self.guarded)
        source = producer(self.key_mask, "Cast")
        is_input = source is not None and operands(source)[0] in g.program.bits
        mask = g.cast(operands(source)[0] if source and is_input else self.key_mask, INT32)
        return g.ReduceSum(mask, [1], keepdims=0) if lengths else mask, self.full_bias(
            padding=False, floor=self.guarded
        )

    def settings(self, mask: ir.Value | None) -> dict[str, object]:
        return {
            "num_heads": self.heads,
            "scale": self.scale,
            "unidirectional": 1 if self.flags_causal() else None,
            "mask_filter_value": None if mask is None else self.fill,
        }

    def zeroed(self, outputs: Sequence[ir.Value]) -> list[ir.Value]:
        """Zeros for queries that see nothing, as the original has them. Nobody reads those of a model with a cache."""
        g, bias = self.g, self.bias
        if bias is None or not self.guarded or self.pasts or facts.shape(bias)[1] != 1:
            return list(outputs)
        sees = g.Greater(g.ReduceMax(g.Squeeze(bias, [1]), [-1]), g.constant(-math.inf, self.dtype))
        return [g.Mul(outputs[0], g.cast(sees, self.dtype))]

    def presents(self) -> list[ir.Value]:
        """All keys and all values, (B, G, T, H)."""
        news = [separated(self.g, x, self.kv_heads) for x in (self.key, self.value)]
        return [self.g.Concat(past, new, axis=2) for past, new in zip(self.pasts, news)] or news
