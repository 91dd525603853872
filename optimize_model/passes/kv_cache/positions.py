"""Gives each row of a padded batch its own positions, where the graph counts from the length of the cache."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...analysis.masks import floor_of
from ...graph import facts
from ...graph.attention import BIAS
from ...graph.nodes import attribute, describe, need, op, optional
from ...graph.ops import BROADCASTING
from .editor import Editor


def need_lookup(editor: Editor, reader: ir.Node, value: ir.Value) -> None:
    """Refuses a reader that could not take one row of the value for each row of the batch."""
    dims = facts.shape(reader.outputs[0])
    has_rows = op(reader) in BROADCASTING and dims[0] == editor.batch and reader.graph is editor.graph
    takes_rows = has_rows or op(reader) == "core.Rotary" or facts.shape(value)[0] == editor.batch
    need(takes_rows, f"{describe(reader)} reads positions that the whole batch shares")


def look_up(editor: Editor, reader: ir.Node, slot: int, value: ir.Value, table: np.ndarray) -> None:
    """The reader gets the table's entry for each token, in the layout that `value` has."""
    g, dims = editor.g, facts.shape(value)
    rank = facts.rank(reader.outputs[0]) if op(reader) in BROADCASTING else len(dims)
    _, *rest = (1,) * (rank - len(dims)) + dims
    axis = rest.index(editor.length)
    entries = table.reshape(len(table), *map(facts.static, rest[:axis] + rest[axis + 1 :]))
    rows = g.Gather(g.constant(entries, name="by_position"), editor.positions())
    order = [0, *range(2, axis + 2), 1, *range(axis + 2, rank)]
    reader.replace_input_with(slot, g.transpose(rows, order))
    editor.place_before(reader)


def count_window_in_tokens(editor: Editor, attention: ir.Node) -> None:
    """Where the cache keeps a prompt's padding, a window of so many slots would hold too few tokens."""
    assert editor.mask is not None
    g, dtype = editor.g, facts.dtype(attention.outputs[0])
    counts = g.CumSum(g.cast(editor.mask, ir.DataType.INT64), g.constant(1))
    total = facts.shape(counts)[1]
    distances = g.Sub(
        g.Unsqueeze(g.slice(counts, 1, total - editor.length, total), [1, 3]), g.Unsqueeze(counts, [1, 2])
    )
    seen = g.Less(distances, g.constant(attribute(attention, "window")))
    bias = g.Where(seen, optional(attention, BIAS) or g.constant(0, dtype), g.constant(floor_of(dtype), dtype))
    attention.replace_input_with(BIAS, bias)
    attention.attributes.add(ir.AttrInt64("window", 0))
    editor.place_before(attention)
