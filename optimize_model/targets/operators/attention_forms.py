"""The forms of the attention operators that not every runtime computes."""

import math
from collections.abc import Callable

import onnx_ir as ir

from ...analysis.masks import lower_bound
from ...graph import facts
from ...graph.nodes import attribute, operands, optional
from ..releases import NEWEST, Version
from .record import Form

_BIAS, _GROUPED_BIAS, _STANDARD_BIAS = 5, 10, 3


def _has(slot: int) -> Callable[[ir.Node], bool]:
    return lambda node: optional(node, slot) is not None


def _says(name: str, default: float = 0) -> Callable[[ir.Node], bool]:
    return lambda node: attribute(node, name, default) != default


def _bias_repeats(node: ir.Node, axis: int, full: object) -> bool:
    dims = facts.fact(optional(node, _BIAS)).shape
    return dims is not None and len(dims) == 4 and dims[axis] == 1 and full != 1


def _rows(node: ir.Node, slot: int = 0, axis: int = 0) -> object:
    """None where it is unknown."""
    dims = facts.fact(optional(node, slot)).shape
    return dims[axis] if dims and len(dims) >= 2 else None


BIAS_FOR_ALL_SEQUENCES = Form(
    "one attention_bias for the whole batch",
    lambda node: _bias_repeats(node, 0, _rows(node)),
    Version(1, 20),
    silent=True,
    on_web=False,
)
BIAS_FOR_ALL_HEADS = Form(
    "one attention_bias for all heads",
    lambda node: _bias_repeats(node, 1, attribute(node, "num_heads")),
    Version(1, 21),
    silent=True,
    on_web=False,
)
UNIDIRECTIONAL = Form("unidirectional", _says("unidirectional"), on_web=False)
KEY_MASK = Form(
    "a key mask", lambda node: optional(node, 4 if "MultiHead" in node.op_type else 3) is not None, on_web=False
)
CROSS_KEY_MASK = Form(
    "a key mask in cross-attention",
    lambda node: _has(4)(node) and not _has(6)(node) and _has(2)(node) and _rows(node, 0, 1) != _rows(node, 1, -2),
    Version(1, 21),
    silent=True,
)

PROJECTION_BIAS = Form("the projections' bias", _has(3), on_web=False)

_SHARED = (BIAS_FOR_ALL_SEQUENCES, BIAS_FOR_ALL_HEADS, UNIDIRECTIONAL, KEY_MASK)
PROJECTING = (*_SHARED, Form("attention_bias", _has(_BIAS), on_web=False))
MULTI_HEAD = (*_SHARED, CROSS_KEY_MASK, PROJECTION_BIAS)
QUERY_LENGTHS = Form("query_seqlens", _has(16), Version(1, 32))
INT8_CACHE = Form("an int8 cache", _says("kv_cache_bit_width"), Version(1, 27))
WINDOW_BUFFER = Form("sliding_window_cache", _says("sliding_window_cache"), NEWEST)
GROUPED = (
    Form(
        "several tokens after a past",
        lambda node: _has(3)(node) and _rows(node, 0, 1) != 1,
        Version(1, 20),
        silent=True,
    ),
    Form("softcap", _says("softcap"), Version(1, 20)),
    Form("attention_bias", _has(_GROUPED_BIAS), Version(1, 22), cuda_since=NEWEST),
    Form("head_sink", _has(11), Version(1, 23), cuda_since=NEWEST),
    Form("local_window_size", _says("local_window_size", -1), Version(1, 24), silent=True),
    Form("causal=0", _says("causal", 1), Version(1, 30)),
    QUERY_LENGTHS,
    INT8_CACHE,
    WINDOW_BUFFER,
)


def _has_bias_by_grouped_head(node: ir.Node) -> bool:
    dims = facts.fact(optional(node, _STANDARD_BIAS)).shape or ()
    if facts.known_rank(operands(node)[0]) == 4:
        is_grouped = _rows(node, 0, 1) != _rows(node, 1, 1)
    else:
        is_grouped = attribute(node, "q_num_heads") != attribute(node, "kv_num_heads")
    return is_grouped and len(dims) >= 3 and dims[-3] != 1


def _may_hide_a_whole_row(node: ir.Node) -> bool:
    bias = optional(node, _STANDARD_BIAS)
    return bias is not None and (not facts.is_float(bias) or lower_bound(bias) == -math.inf)


HIDDEN_ROWS = Form("a mask that may hide all keys of a query", _may_hide_a_whole_row, Version(1, 28), silent=True)
STANDARD = (
    Form("nonpad_kv_seqlen", _has(6), Version(1, 25), silent=True),
    Form("grouped heads and a mask for each head", _has_bias_by_grouped_head, Version(1, 25)),
    Form(
        "softcap and a mask",
        lambda node: _says("softcap")(node) and _has(_STANDARD_BIAS)(node),
        Version(1, 27),
        silent=True,
    ),
    HIDDEN_ROWS,
)
