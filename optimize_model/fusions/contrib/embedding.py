"""The sum of word, position and segment embeddings and its norm as EmbedLayerNormalization."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...analysis.operands import aligned, unexpanded
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim, exact_quotient, product
from ...graph.nodes import attribute, op, operands, optional, private_producer, producer, sole_consumer
from ...graph.ops import LAYOUT
from ...graph.rule import Replacement, RuleSet
from ...graph.view import Factor, View, read_view
from ...targets.kernels import need_kernel
from .skip_norm import norm_after

rules = RuleSet()

_NAME = "ms.EmbedLayerNormalization"
_INT32 = ir.DataType.INT32
_MOVES = LAYOUT | {"Slice", "Expand"}


@dataclass(frozen=True)
class Lookup:
    """Rows of a table: those that `ids` names, or else `length` consecutive ones, the same for every sequence."""

    table: ir.Value
    ids: ir.Value | None = None
    start: Dim = 0
    length: Dim = 1

    @property
    def rows(self) -> int:
        return facts.static(facts.shape(self.table)[0])


@rules.on("Add", name="embed-layer-norm")
def fuse_embedding(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses word, position and segment embeddings and their LayerNorm into EmbedLayerNormalization."""
    total, terms = node.outputs[0], _terms(node)
    if terms is None or not any(producer(term, "Gather") for term in terms) or facts.rank(total) != 3:
        return None
    if (norm := norm_after(node)) is None or op(norm) != "LayerNormalization":
        return None
    need_kernel(g.program, _NAME, facts.dtype(total))
    *tokens, width = facts.shape(total)
    lookups = [found for term in terms if (found := _read_lookup(g, term, facts.static(width))) is not None]
    if len(lookups) < len(terms) or not any(found.ids for found in lookups):
        return None
    # The roles differ only in what they may leave out: positions can count by themselves, and need no batch axis.
    word = max(lookups, key=lambda found: (found.ids is not None, found.rows))
    lookups.remove(word)
    position, *rest = sorted(lookups, key=lambda found: (found.length == tokens[1], found.rows), reverse=True)
    segment = rest[0] if rest else None
    counts = position.ids is None and (position.start, position.length) == (0, tokens[1])
    shared = position.ids is None or aligned(position.ids, 2)[0] == 1
    results = g.multi(
        _NAME,
        2 if sole_consumer(total) is norm else 3,
        _kernel_ids(g, word, tokens),
        _kernel_ids(g, segment, tokens) if segment else None,
        word.table,
        position.table,
        segment.table if segment else None,
        norm.inputs[1],
        optional(norm, 2) or g.constant(np.zeros(facts.width(total)), facts.dtype(total), "zeros"),
        None,  # its mask_index output counts ones, which says nothing of left padding
        None if counts else _kernel_ids(g, position, [1, tokens[1]] if shared else tokens),
        epsilon=attribute(norm, "epsilon", 1e-5),
    )
    return dict(zip((norm.outputs[0], total), results[::2]))


def _terms(addition: ir.Node) -> list[ir.Value] | None:
    """The two or three terms of a sum."""
    terms: list[ir.Value] = []
    for value in operands(addition):
        inner = private_producer(value, "Add")
        terms += operands(inner) if inner else [value]
    return terms if len(terms) <= 3 else None


def _read_lookup(g: Builder, term: ir.Value, width: int) -> Lookup | None:
    dims = aligned(term, 3)
    if dims[2] != width:
        return None
    view = read_view(term, g.sizes, _MOVES)[0].without_repeats()
    source = view.source
    if (gather := producer(source, "Gather")) is not None and view == View.of(source).reshaped(view.shape):
        table, ids = operands(gather)
        if not _is_weight(table) or facts.shape(table)[1:] != (width,) or facts.axis_of(gather, 0) != 0:
            return None
        tokens = (1, 1, *view.shape[:-1])[-2:]
        return _counted(g, table, ids, tokens) or Lookup(table, g.reshape(ids, tokens))
    if not _is_weight(source) or facts.shape(source)[-1:] != (width,):
        return None
    batch, length, _ = (1, 1, *view.shape)[-3:]
    start = exact_quotient(view.offset, width)
    whole_rows = view.reshaped([batch * length * width])
    if start is None or whole_rows is None or whole_rows.factors != [Factor(batch * length * width, 1)]:
        return None
    table = g.reshape(source, (product(facts.shape(source)[:-1]), width))
    if batch == 1:
        return Lookup(table, None, start, length)
    return Lookup(table, g.reshape(g.range(start, start + batch * length), (batch, length)))


def _is_weight(value: ir.Value) -> bool:
    """A stored table, which the caller may be allowed to override."""
    return facts.is_constant(value) or (value.is_graph_input() and value.const_value is not None)


def _counted(g: Builder, table: ir.Value, ids: ir.Value, tokens: tuple[Dim, ...]) -> Lookup | None:
    """The lookup, if the ids count 0, 1, 2 and so on along every sequence."""
    view = read_view(unexpanded(g, ids), g.sizes, _MOVES)[0].without_repeats()
    if view.offset != 0 or view.factors != [Factor(tokens[1], 1)] or view.shape[-1] != tokens[1]:
        return None
    if (counter := producer(view.source, "Range")) is not None:
        counts = [facts.known_scalar(counter.inputs[index]) for index in (0, 2)] == [0, 1]
    else:
        numbers = facts.array(view.source).ravel() if facts.is_constant(view.source) else None
        counts = numbers is not None and np.array_equal(numbers, np.arange(numbers.size))
    return Lookup(table, None, 0, tokens[1]) if counts else None


def _kernel_ids(g: Builder, lookup: Lookup, tokens: list[Dim]) -> ir.Value:
    if lookup.ids is None:
        ids = g.cast(g.reshape(g.range(lookup.start, lookup.start + lookup.length), (1, lookup.length)), _INT32)
    else:
        # Gather counts a negative id from the end, and the kernel fails on it. Looking the id up in 0, 1, 2, ...
        # settles that, still rejects one out of range, and gives the int32 that the kernel wants, all in one node.
        ids = g.Gather(g.constant(np.arange(lookup.rows), _INT32, "row_numbers"), lookup.ids)
    return g.expand(ids, tokens)
