"""Chooses between a shared KV buffer and a cache that is copied, and applies either."""

from __future__ import annotations

import contextlib

import numpy as np
import onnx_ir as ir

from ...fusions.attention import widened_cache
from ...graph import facts
from ...graph.attention import BIAS, KEY_MASK, PAST_KEY
from ...graph.driver import rewrite
from ...graph.nodes import Refusal, attribute, describe, maker_of, need, op, optional
from ...graph.program import Program
from ...graph.rule import RuleSet
from ...models.decoders import Ports
from ..simplify import CANONICAL
from . import positions, shared_cache
from .editor import Editor
from .positional import Positional

CONTEXT_LENGTH = "optimize_model.context_length"
"""The metadata key for the most tokens that the model takes."""

Lookup = tuple[ir.Node, int, ir.Value, np.ndarray]


def prepare(program: Program, ports: Ports, context: int, short_context: int | None = None) -> None:
    """Runs on neutral operators, right before they are lowered. Beyond `short_context`, RoPE should change."""
    rewrite(program, RuleSet(CANONICAL, widened_cache.rules))
    editor = Editor(program, ports)
    positional = Positional(editor)
    context = positional.longest(context)
    if short_context and short_context < context and not positional.changes_beyond(short_context):
        context = short_context
        program.note(
            "short-rope-only",
            f"the export holds only LongRoPE's short factors, so its context is cut to their {context} tokens",
        )
    program.model.metadata_props[CONTEXT_LENGTH] = str(context)
    try:
        need(not ports.cross, "under GenAI, beam search with cross-attention needs the copy")
        need(editor.mask is not None, "the model has no attention_mask to count its tokens by")
        if not shared_cache.adopt(editor):
            _share(editor, positional, context)
        program.note("kv-buffer-shared", f"past and present share one KV buffer, of up to {context} tokens")
    except Refusal as reason:
        _copy(editor, positional, context)
        program.note("kv-cache-copied", f"each step copies the KV cache: {reason}")
    if ports.states and editor.mask is not None:
        _refuse_padding(Editor(program, ports))
    program.forget_sizes()
    rewrite(program)


def _refuse_padding(editor: Editor) -> None:
    """GenAI pads on the right, and a state would run on over the padding. Such a run fails, under this node's name."""
    g, readers = editor.g, [use for use in editor.ids.uses() if op(use.node) != "Shape"]
    missing = g.Sub(g.shape_tensor([editor.length]), editor.new_lengths())
    zeros = g.Gather(g.constant([0], facts.dtype(editor.ids)), g.Min(missing, [1]))
    maker_of(zeros).name = "a model with recurrent states takes no padded batch"
    checked = g.Add(editor.ids, zeros)
    editor.place_before(editor.graph[0])
    for reader, slot in readers:
        reader.replace_input_with(slot, checked)
    editor.program.note(
        "no-padded-batch", "its states would run on over padding, so a batch needs prompts of one length"
    )


def _share(editor: Editor, positional: Positional, context: int) -> None:
    """Refuses before its first edit."""
    assert editor.mask is not None
    layers = shared_cache.read_layers(editor, positional, context)
    masks = {(layer.node, slot) for layer in layers for slot in (BIAS, KEY_MASK)}
    absorbed = {turn for layer in layers if layer.rotation for turn in layer.rotation.turns}
    lookups = [
        _lookup(editor, positional, context, reader, slot, value)
        for reader, slot, value in positional.uses()
        if value in positional.of_cache_length and (reader, slot) not in masks and reader not in absorbed
    ]
    for value in editor.graph.outputs:
        need(value not in positional.of_cache_length, f"the output {describe(value)} follows the cache's length")
    mask_readers = [node for node in editor.mask.consumers() if op(node) != "Shape"]
    for lookup in lookups:
        positions.look_up(editor, *lookup)
    shared_cache.share(Editor(editor.program, editor.ports), layers, mask_readers)


def _lookup(
    editor: Editor, positional: Positional, context: int, reader: ir.Node, slot: int, value: ir.Value
) -> Lookup:
    positions.need_lookup(editor, reader, value)
    return reader, slot, value, positional.table(value, context)


def _copy(editor: Editor, positional: Positional, context: int) -> None:
    """The cache grows as in the original, and keeps a prompt's padding, which the mask hides."""
    cached = [node for node in editor.graph if op(node) == "core.Attention" and optional(node, PAST_KEY)]
    if editor.ports.cross:
        # GenAI feeds the prompt to the export that was made for single steps, which may have no causal mask.
        for node in cached:
            node.attributes.add(ir.AttrInt64("causal", 1))
    if editor.mask is None:
        return
    lookups = []
    for reader, slot, value in positional.uses():
        if value in positional.of_cache_length and op(reader) != "core.Attention" and facts.is_float(value):
            with contextlib.suppress(Refusal):  # A mask, most likely. If not, verification tells.
                lookups.append(_lookup(editor, positional, context, reader, slot, value))
    for lookup in lookups:
        positions.look_up(editor, *lookup)
    editor = Editor(editor.program, editor.ports)
    for node in cached:
        if 0 < attribute(node, "window", 0) < context:
            positions.count_window_in_tokens(editor, node)
