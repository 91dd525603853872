"""Shapes of the neutral `core.` operators. Those of ONNX Runtime's own are in their records, under `targets/`."""

from __future__ import annotations

from ..attention import PAST_KEY
from ..dims import Dim, Shape
from .call import Inferred, NodeCall, infers
from .compute import require_tokens, same_shape

infers("core.Experts", "core.GroupNorm", "core.Rotary")(same_shape)


def attention_shapes(call: NodeCall, heads: int, kv_heads: int, past_input: int) -> Inferred:
    """Separate query, key and value, the last two either (B, L, G*H) or (B, G, L, H)."""
    query, key, value = (call.shape(index) for index in range(3))
    key_size, value_size = (
        dims[3] if len(dims) == 4 else call.sizes.floor_divide(dims[2], kv_heads) for dims in (key, value)
    )
    return _with_cache(call, (*query[:2], value_size * heads), (kv_heads, key[-2], key_size, value_size), past_input)


def _with_cache(call: NodeCall, result: Shape, new: Shape, past_input: int) -> Inferred:
    heads, length, key_size, value_size = new
    past: Dim = call.shape(past_input)[2] if call.has(past_input) else 0
    require_tokens(call, *result[:2])
    return [result, *((result[0], heads, past + length, size) for size in (key_size, value_size))]


@infers("core.Attention")
def _neutral_attention(call: NodeCall) -> Inferred:
    return attention_shapes(call, call.attribute("heads"), call.attribute("kv_heads"), past_input=PAST_KEY)


@infers("core.ShortConv")
def short_convolution_shapes(call: NodeCall) -> Inferred:
    """Input (B, C, S), weights (C, 1, K), bias and past; the output, and the last K - 1 inputs."""
    require_tokens(call, call.shape()[0], call.shape()[2])
    return [call.shape(), (*call.shape()[:2], call.shape(1)[2] - 1)]


def recurrence_shapes(call: NodeCall, heads: int, key_heads: int, *, value_major: bool = False) -> Inferred:
    """Query, key and value, each (B, S, channels), then past, decay and rate; the output, and the last state."""
    key, value = call.shape(1), call.shape(2)
    require_tokens(call, *value[:2])
    sizes = call.sizes.floor_divide(key[2], key_heads), call.sizes.floor_divide(value[2], heads)
    return [value, (value[0], heads, *(reversed(sizes) if value_major else sizes))]


@infers("core.Recurrence")
def _neutral_recurrence(call: NodeCall) -> Inferred:
    heads, key_heads, value_major = map(call.attribute, ("heads", "key_heads", "value_major"))
    return recurrence_shapes(call, heads, key_heads, value_major=value_major)
