"""A `core.Attention` as its lowerings see it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ....analysis.masks import band, floor_of, floored, is_right_padded
from ....graph import facts
from ....graph.attention import BIAS, KEY_MASK, PAST_KEY
from ....graph.builder import Builder
from ....graph.heads import separated
from ....graph.nodes import attribute, operands, optional, producer

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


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
        self.right_padded = is_right_padded(g.program, self.key_mask)
        if self.on_cuda and self.right_padded and self.pasts and (self.causal or self.queries == 1):
            # No real token looks ahead to the padding, and nobody reads a generating model's outputs at padding.
            self.key_mask, self.right_padded = None, False

    @property
    def has_lengths(self) -> bool:
        """Whether the length of each sequence says all about the mask. Beside causality, lengths move the diagonal."""
        return self.right_padded and self.bias is None and not self.causal and not self.pasts

    @property
    def is_unmasked(self) -> bool:
        """Whether a causal flag is all that an operator needs to be told."""
        return self.bias is None and self.key_mask is None and not self.window and self.flags_causal() == self.causal

    @property
    def is_merged(self) -> bool:
        """Whether keys and values have their heads side by side, (B, L, G*H)."""
        return facts.rank(self.key) == 3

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
            hiding = self._padding_bias(self.key_mask)
            bias = hiding if bias is None else g.Add(bias, hiding)
        if self.causal and (not (flagged and self.flags_causal()) or (self.window and not windowed)):
            seen = g.Unsqueeze(band(g, self.queries, self.keys, self.keys - self.queries, self.window), [0, 1])
            bias = g.Where(seen, zero if bias is None else bias, g.constant(floor_of(self.dtype), self.dtype))
        return bias and g.expand(bias, (*facts.shape(bias)[:2], self.queries, self.keys))

    def _padding_bias(self, key_mask: ir.Value) -> ir.Value:
        """(B, 1, 1, T). On CUDA, looking the input's 0 or 1 up is one kernel launch, and a Cast and a Where are two."""
        g = self.g
        if self.on_cuda and (given := self._mask_input()) is not None and facts.dtype(given) in _INDEX_TYPES:
            return g.Gather(g.constant([self.fill, 0], self.dtype), g.Unsqueeze(given, [1, 2]))
        return g.Where(g.Unsqueeze(key_mask, [1, 2]), g.constant(0, self.dtype), g.constant(self.fill, self.dtype))

    def _mask_input(self) -> ir.Value | None:
        """The model's own input, if the key mask is only that."""
        source = producer(self.key_mask, "Cast")
        return operands(source)[0] if source is not None and operands(source)[0] in self.g.program.bits else None

    def key_bits(self, dtype: ir.DataType) -> ir.Value:
        """The key mask as integers, from the model's own input where that holds the same."""
        assert self.key_mask is not None
        return self.g.cast(self._mask_input() or self.key_mask, dtype)

    def lengths(self, dtype: ir.DataType) -> ir.Value:
        return self.g.ReduceSum(self.key_bits(dtype), [1], keepdims=0)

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
