"""Picks the operator that computes a `core.Attention`, and the form that its mask takes there."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..graph import facts
from ..graph.attention import BIAS, KEY, KEY_MASK, PAST_KEY, PAST_VALUE, QUERY, VALUE
from ..graph.builder import Builder
from ..graph.dims import Dim, terms_of
from ..graph.heads import separated, side_by_side
from ..graph.nodes import attribute, is_private, maker_of, operands, optional, producer
from ..graph.rule import Replacement, RuleSet
from ..rules.linear import joined_biases, joined_projection, without_bias
from .kernels import has_kernel, need_kernel
from .masks import band, floor_of, floored, is_right_padded

rules = RuleSet()

INT32 = ir.DataType.INT32
_GROUPED_HEAD_MULTIPLE = 8
_FLASH_QUERIES = 128


@rules.on("core.Attention", required=True)
def lower_attention(g: Builder, node: ir.Node) -> Replacement | None:
    """The fastest operator that computes exactly this attention."""
    return _lowered(g, node)


def _lowered(g: Builder, node: ir.Node) -> list[ir.Value]:
    block = _Lowering(g, node)
    if block.sinks:  # CUDA's kernel takes no sinks beside a bias
        return block.grouped() if g.program.target == "cpu" and block.fits_grouped() else block.with_sink_key()
    if g.program.target == "onnx":
        return block.standard()
    if block.fits_multi_head() and not (block.window and block.fits_grouped()):
        return (not block.prefers_flash() and block.projecting()) or block.multi_head()
    if block.fits_grouped():
        return block.grouped()
    if block.softcap or has_kernel(g.program, "Attention", block.dtype):
        return block.standard()
    return block.repeating()


class _Lowering:
    def __init__(self, g: Builder, node: ir.Node) -> None:
        self.g, self.node = g, node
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
        self.on_cuda = g.program.target == "cuda"

    def _flags_causal(self) -> bool:
        """Kernels agree on how queries and keys line up only when there are as many new keys as queries."""
        return self.causal and self.new_keys == self.queries

    def _bias(
        self, *, padding: bool, flagged: bool = True, windowed: bool = False, floor: bool = False
    ) -> ir.Value | None:
        """(B|1, N|1, S, T), with all that the operator is not told in another way."""
        g, bias, zero = self.g, self.bias, self.g.constant(0, self.dtype)
        if bias is not None and (floor or self.on_cuda):
            bias = floored(g, bias, floor_of(self.dtype))
        if padding and self.key_mask is not None:
            hiding = g.Where(g.Unsqueeze(self.key_mask, [1, 2]), zero, g.constant(self.fill, self.dtype))
            bias = hiding if bias is None else g.Add(bias, hiding)
        if self.causal and (not (flagged and self._flags_causal()) or (self.window and not windowed)):
            seen = g.Unsqueeze(band(g, self.queries, self.keys, self.keys - self.queries, self.window), [0, 1])
            bias = g.Where(seen, zero if bias is None else bias, g.constant(floor_of(self.dtype), self.dtype))
        return bias and g.expand(bias, (*facts.shape(bias)[:2], self.queries, self.keys))

    def _masks(self) -> tuple[ir.Value | None, ir.Value | None]:
        """The mask and the bias of Attention and MultiHeadAttention."""
        g = self.g
        # On CUDA a (B, T) mask rules out every fused kernel, and is wrong beside a bias past 1024 keys.
        alone = self.bias is None and not self.window and not self.pasts
        lengths = self.on_cuda and alone and is_right_padded(g.program, self.key_mask)
        if self.key_mask is None or (self.on_cuda and not lengths):
            return None, self._bias(padding=True, floor=self.guarded)
        source = producer(self.key_mask, "Cast")
        is_input = source is not None and operands(source)[0] in g.program.bits
        mask = g.cast(operands(source)[0] if source and is_input else self.key_mask, INT32)
        return g.ReduceSum(mask, [1], keepdims=0) if lengths else mask, self._bias(padding=False, floor=self.guarded)

    def _settings(self, mask: ir.Value | None) -> dict[str, object]:
        return {
            "num_heads": self.heads,
            "scale": self.scale,
            "unidirectional": 1 if self._flags_causal() else None,
            "mask_filter_value": None if mask is None else self.fill,
        }

    def _zeroed(self, outputs: Sequence[ir.Value]) -> list[ir.Value]:
        """Zeros for queries that see nothing, as the original has them. Nobody reads those of a model with a cache."""
        g, bias = self.g, self.bias
        if bias is None or not self.guarded or self.pasts or facts.shape(bias)[1] != 1:
            return list(outputs)
        sees = g.Greater(g.ReduceMax(g.Squeeze(bias, [1]), [-1]), g.constant(-math.inf, self.dtype))
        return [g.Mul(outputs[0], g.cast(sees, self.dtype))]

    def prefers_flash(self) -> bool:
        """Only MultiHeadAttention has a flash path on the CPU, and only with no mask. From a few hundred queries on it
        is 5-10% faster than Attention, and 25-60% with one head, which it alone spreads over threads.
        """
        unmasked = self.bias is None and self.key_mask is None and not self.causal
        is_picture = any(len(term) > 1 for term in terms_of(self.queries))
        is_long = is_picture or self.g.sizes.at_most(_FLASH_QUERIES, self.queries)
        return unmasked and is_long and self.g.program.target == "cpu"

    def projecting(self) -> list[ir.Value] | None:
        """Attention, which projects its input by itself."""
        if "pack-projections" in self.g.program.disabled:
            return None
        parts = (self.query, self.key, self.value)
        packed = None if self.pasts or facts.rank(self.key) != 3 else joined_projection(self.g, parts)
        if packed is None or facts.rank(packed.x) != 3 or not has_kernel(self.g.program, "ms.Attention", self.dtype):
            return None
        widths = [facts.width(value) for value in parts]
        mask, bias = self._masks()
        offsets = packed.bias or self.g.constant(np.zeros(sum(widths)), self.dtype)
        inputs = (packed.x, packed.weight, offsets, mask, None, bias)
        uneven = widths if len(set(widths)) > 1 else None
        return self._zeroed([self.g.op("ms.Attention", *inputs, qkv_hidden_sizes=uneven, **self._settings(mask))])

    def fits_multi_head(self) -> bool:
        """Values may be narrower than keys only while the heads lie side by side, with no past."""
        merged = facts.rank(self.key) == 3 and not self.pasts
        same_size = facts.width(self.key) == facts.width(self.value)
        return self.heads == self.kv_heads and not self.softcap and (merged or same_size)

    def multi_head(self) -> list[ir.Value]:
        need_kernel(self.g.program, "ms.MultiHeadAttention", self.dtype)
        parts = [self.query, self.key, self.value]
        # The operator adds the projections' biases while it separates the heads, but not to keys that come separated.
        found = [without_bias(x) if is_private(x) and facts.rank(self.key) == 3 else (x, None) for x in parts]
        mask, bias = self._masks()
        offsets = joined_biases(self.g, parts, [offset for _, offset in found])
        inputs = (*(x for x, _ in found), offsets, mask, bias, *self.pasts)
        return self._zeroed(self.g.multi("ms.MultiHeadAttention", 1 + len(self.pasts), *inputs, **self._settings(mask)))

    def _continues_batch(self) -> bool:
        return bool(self.pasts) and 1 not in (self.batch, self.queries)

    def fits_grouped(self) -> bool:
        same_shapes = facts.rank(self.key) == 3 and facts.width(self.key) == facts.width(self.value)
        fits = same_shapes and self.new_keys == self.queries and self.size % _GROUPED_HEAD_MULTIPLE == 0
        # Several tokens after a past need `query_seqlens`, which only the causal kernel takes.
        fits &= self.causal or not self._continues_batch()
        return fits and has_kernel(self.g.program, "ms.GroupQueryAttention", self.dtype)

    def grouped(self) -> list[ir.Value]:
        """Every sequence counts as full, and the padding goes in the bias: lengths would mean right padding."""
        g = self.g

        def for_each_sequence(length: Dim) -> ir.Value:
            return g.expand(g.cast(g.shape_tensor([length]), INT32), (self.batch,))

        inputs = [optional(self.node, slot) for slot in (QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE)]
        inputs += [for_each_sequence(self.keys - 1), g.cast(g.shape_tensor([self.keys]), INT32), None, None, None]
        inputs += [self._bias(padding=True, windowed=True, floor=self.guarded or bool(self.sinks))]
        inputs += [g.constant(self.sinks, self.dtype) if self.sinks else None]
        if self._continues_batch():
            inputs += [None] * 4 + [for_each_sequence(self.queries)]
        outputs = g.multi(
            "ms.GroupQueryAttention",
            3,
            *inputs,
            num_heads=self.heads,
            kv_num_heads=self.kv_heads,
            scale=self.scale,
            softcap=self.softcap or None,
            local_window_size=self.window or None,
            causal=None if self.causal or self.queries == 1 else 0,
        )
        return self._zeroed(outputs)

    def standard(self) -> list[ir.Value]:
        need_kernel(self.g.program, "Attention", self.dtype)
        merged = facts.rank(self.key) == 3
        # The operator gives zeros for a row of the lowest number, which only a guarded block does too.
        bias = self._bias(padding=True, floor=not self.guarded)
        result, *presents = self.g.multi(
            "Attention",
            1 + len(self.pasts),
            self.query if merged else separated(self.g, self.query, self.heads),
            self.key,
            self.value,
            bias,
            *self.pasts,
            q_num_heads=self.heads if merged else None,
            kv_num_heads=self.kv_heads if merged else None,
            scale=self.scale,
            softcap=self.softcap or None,
            is_causal=1 if self._flags_causal() else None,
        )
        outputs = [result if merged else side_by_side(self.g, result), *presents]
        return self._zeroed(outputs) if self.on_cuda else outputs  # there the bias is always floored

    def _presents(self) -> list[ir.Value]:
        """All keys and all values, (B, G, T, H)."""
        news = [separated(self.g, x, self.kv_heads) for x in (self.key, self.value)]
        return [self.g.Concat(past, new, axis=2) for past, new in zip(self.pasts, news)] or news

    def with_sink_key(self) -> list[ir.Value]:
        """A sink is the bias of one more key, whose key and value are zeros. The cache stays outside."""
        g, presents = self.g, self._presents()
        bias = self._bias(padding=True, flagged=False, floor=True) or g.constant(np.zeros((1, 1, 1, 1)), self.dtype)
        rows = (facts.shape(bias)[0], self.heads, self.queries)
        sinks = g.constant(np.reshape(self.sinks, (1, -1, 1, 1)), self.dtype)
        bias = g.Concat(g.expand(bias, (*rows, self.keys)), g.expand(sinks, (*rows, 1)), axis=3)
        padded = [g.Pad(x, [0, 0, 0, 0, 0, 0, 1, 0]) for x in presents]
        plain = g.copy(self.node, self.query, *padded, bias, causal=0, window=0, fill=None, sinks=None)
        return _lowered(g, maker_of(plain)) + (presents if self.pasts else [])

    def repeating(self) -> list[ir.Value]:
        """For heads that no operator within the opset takes as they are, the cache and the repeats stay outside."""
        g, repeats = self.g, self.heads // self.kv_heads
        presents, repeated = self._presents(), []
        for x in presents:
            batch, groups, keys, size = facts.shape(x)
            spread = g.expand(g.Unsqueeze(x, [2]), (batch, groups, repeats, keys, size))
            repeated.append(g.reshape(spread, (batch, self.heads, keys, size)))
        if facts.width(repeated[0]) != facts.width(repeated[1]):
            repeated = [side_by_side(g, x) for x in repeated]
        (self.key, self.value), self.new_keys, cached, self.pasts = repeated, self.keys, bool(self.pasts), []
        return self.multi_head() + (presents if cached else [])
