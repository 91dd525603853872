"""Makes shared KV buffers smaller: 8-bit integers in place of floats, and no more of a text than a window sees.

Both forms have a kernel that suits only some runs, so an If in each layer picks the one for this run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import Refusal, attribute, attributes, need, op, operands
from ...graph.program import Program
from ...models.decoders import CAPACITY, LONGEST_RUN, WINDOW_CAPACITY, Ports
from ...targets.operators.attention_forms import INT8_CACHE, WINDOW_BUFFER
from ...targets.operators.record import F32, INT8
from . import smoothing
from .editor import Editor

_OPERATOR = "ms.GroupQueryAttention"
_PASTS, _TOTAL, _SINKS, _SCALES = slice(3, 5), 6, slice(11, 12), slice(12, 14)
_INPUTS = 17
_INT8 = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
_ENOUGH_HEADS = 8  # to occupy a usual number of threads

Attend = Callable[[Builder], Sequence[ir.Value]]


@dataclass(frozen=True)
class _PendingAttention:
    """A GroupQueryAttention that is yet to be written."""

    inputs: tuple[ir.Value | None, ...]
    settings: dict[str, Any]

    def __call__(self, g: Builder) -> Sequence[ir.Value]:
        return g.multi(_OPERATOR, 3, *self.inputs, **self.settings)

    def changed(
        self, slots: slice = slice(0), values: Sequence[ir.Value | None] = (), **settings: Any
    ) -> _PendingAttention:
        inputs = [*self.inputs, *[None] * (_INPUTS - len(self.inputs))]
        inputs[slots] = values
        return _PendingAttention(tuple(inputs), self.settings | settings)


def shrink_buffers(program: Program, ports: Ports, peaks: Mapping[str, np.ndarray] | None, *, windows: bool) -> None:
    """With `peaks`, the buffers hold int8. They give each cache's largest magnitudes, as (heads, head size)."""
    rewrite(program)
    editor = Editor(program, ports)
    layers = [node for node in editor.graph if op(node) == _OPERATOR and node.inputs[3] in editor.pasts]
    if peaks is not None:
        try:
            _need_int8_support(editor, layers)
            program.note("kv-cache-int8", "the KV cache holds 8-bit integers, a quarter of its float32 size")
        except Refusal as reason:
            program.note("kv-cache-stays-float", f"the KV cache stays in floats: {reason}")
            peaks = None
    windowed = _windowed(editor, layers) if windows else []
    if peaks is None and not windowed:
        return
    for node in layers:
        for past in operands(node)[_PASTS]:
            _declare(past, INT8 if peaks else facts.dtype(past), WINDOW_CAPACITY if node in windowed else CAPACITY)
    program.declare_inputs()
    editor = Editor(program, ports)
    for node in layers:
        if peaks or node in windowed:
            _replace(editor, node, peaks, is_windowed=node in windowed)
    program.forget_sizes()
    rewrite(program)


def _is_shared(editor: Editor) -> bool:
    return all(past.shape and past.shape[2] == CAPACITY for past in editor.pasts)


def _need_int8_support(editor: Editor, layers: list[ir.Node]) -> None:
    target = editor.program.target
    need(target.is_tuned_for_cpu, "an int8 cache is for the CPU")
    need(target.computes(INT8_CACHE), f"an int8 cache needs ONNX Runtime {target.since(INT8_CACHE)}")
    need(_is_shared(editor) and 2 * len(layers) == len(editor.pasts), "past and present do not share one buffer")
    need(all(facts.dtype(past) == F32 for past in editor.pasts), "it is not float32")


def _windowed(editor: Editor, layers: list[ir.Node]) -> list[ir.Node]:
    """GenAI knows one window, so it is the widest."""
    target, widths = editor.program.target, [attribute(node, "local_window_size", 0) for node in layers]
    if max(widths, default=0) <= 0 or not _is_shared(editor) or editor.ports.states:
        return []
    if not target.is_tuned_for_cpu or not target.computes(WINDOW_BUFFER):
        return []
    found = [node for node, width in zip(layers, widths) if width == max(widths)]
    editor.program.note(
        "window-buffers",
        f"{len(found)} of {len(layers)} layers keep only their window of {max(widths)} tokens; "
        "in a longer text, GenAI can neither rewind nor search with beams",
    )
    return found


def _declare(past: ir.Value, dtype: ir.DataType, capacity: str) -> None:
    assert past.shape is not None
    past.type, past.shape = ir.TensorType(dtype), ir.Shape([past.shape[0], past.shape[1], capacity, past.shape[3]])


def _replace(editor: Editor, node: ir.Node, peaks: Mapping[str, np.ndarray] | None, *, is_windowed: bool) -> None:
    g, pasts = editor.g, operands(node)[_PASTS]
    call = _PendingAttention(tuple(node.inputs), attributes(node))
    capacity = g.Gather(g.Shape(pasts[0]), [2])
    if peaks is None:
        result, *presents = _in_window(call, capacity)(g)
    else:
        steps = smoothing.steps_of(node, *(peaks[past.name or ""] for past in pasts))
        call = call.changed(slice(3), smoothing.in_steps(g, node, steps))
        one = g.constant([1], F32)
        in_integers = _untiled(g, call.changed(_SCALES, [one, one], **_INT8))
        length, total = g.Gather(g.Shape(editor.ids), [1]), _total(g, call)
        # A cache that grows, as under beam search, has no room for the prompt.
        is_prompt = g.And(g.Greater(length, [LONGEST_RUN]), g.GreaterOrEqual(capacity, total))
        slots = _slots(editor, facts.static(facts.shape(pasts[0])[1]), g.Where(is_prompt, total, g.constant([0])))
        in_floats = functools.partial(_in_floats, call, g.Sub(total, length), slots)
        result, *presents = g.choose(
            is_prompt, in_floats, _in_window(in_integers, capacity) if is_windowed else in_integers
        )
        result = smoothing.from_steps(g, node, steps, result)
    editor.place_before(node)
    node.outputs[0].replace_all_uses_with(result)
    for past, old, new in zip(pasts, node.outputs[1:], presents):
        assert past.shape is not None
        editor.give_out(old, new, past.shape)


def _untiled(g: Builder, call: _PendingAttention) -> _PendingAttention:
    """A sink that gets no weight selects the plain kernel, which gives each head one thread.

    On few tokens that is faster than the tiled one, and a token's sums do not depend on the others in its run.
    """
    heads = call.settings["num_heads"].value
    if heads < _ENOUGH_HEADS or any(call.inputs[_SINKS]):
        return call
    return call.changed(_SINKS, [g.constant([np.finfo(np.float32).min] * heads, F32)])


def _total(g: Builder, call: _PendingAttention) -> ir.Value:
    total = call.inputs[_TOTAL]
    assert total is not None
    return g.Reshape(g.cast(total, ir.DataType.INT64), [1])


def _in_window(call: _PendingAttention, capacity: ir.Value) -> Attend:
    """The kernel that evicts refuses a buffer shorter than the window, which GenAI makes for a short text."""
    evicting, window = call.changed(sliding_window_cache=1), call.settings["local_window_size"].value
    return lambda g: g.choose(g.GreaterOrEqual(capacity, [window]), evicting, call)


def _slots(editor: Editor, heads: int, tokens: ir.Value) -> ir.Value:
    """(batch, heads, tokens, 3): the index of each of a buffer's first slots. All layers share these nodes."""
    g, zero, one = editor.g, editor.g.constant(0), editor.g.constant(1)
    batch = g.Gather(g.Shape(editor.ids), [0])
    rows, slots = (g.Range(zero, g.Squeeze(size, [0]), one) for size in (batch, tokens))
    unit = np.eye(3, dtype=np.int64)
    by_row = g.Add(g.Mul(g.Unsqueeze(rows, [1, 2, 3]), unit[0]), np.arange(heads)[:, None, None] * unit[1])
    return g.Add(by_row, g.Mul(g.Unsqueeze(slots, [1]), unit[2]))


def _in_floats(call: _PendingAttention, past_length: ir.Value, slots: ir.Value, g: Builder) -> list[ir.Value]:
    """On many tokens the integer kernel takes three times as long. ScatterND writes in place, as that kernel does."""
    pasts = call.inputs[_PASTS]
    result, *grown = call.changed(_PASTS, [g.cast(g.Slice(past, [0], past_length, [2]), F32) for past in pasts])(g)
    codes = (g.QuantizeLinear(cache, g.constant(1, F32), g.constant(0, INT8)) for cache in grown)
    return [result, *(g.ScatterND(past, slots, new) for past, new in zip(pasts, codes))]
