"""M-RoPE: each column of the angles follows one of a few streams of positions, such as time, height and width.

Exports compute every column for every stream, and then scatter or concatenate those that count. Picking each column's
position first leaves the table of a plain RoPE. For text, whose streams are one repeated, nothing is left to pick.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..analysis.operands import data_inputs, on_data
from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import is_static
from ..graph.elements import origin_of, place_in
from ..graph.nodes import need, op, operands
from ..graph.ops import ELEMENTWISE
from ..graph.positions import Place, Positions
from ..graph.rule import Replacement, RuleSet

rules = RuleSet()

_MOST_STREAMS = 4
_MOST_VALUES = 200


@rules.on("core.Rotary", name="rotary")
def pick_streams_first(g: Builder, node: ir.Node) -> Replacement | None:
    """M-RoPE computes each angle for its own stream of positions only."""
    x, *tables = operands(node)
    if not _has_streams(tables[0]):
        return None
    *rows, width = facts.shape(tables[0])
    columns = _StreamColumns(g, Positions([*rows, 1], g.sizes))
    picked = [
        columns.build([Place(table, (*columns.rows.index[:-1], column)) for column in range(facts.static(width))])
        for table in tables
    ]
    return g.copy(node, x, *(g.expand(table, (*rows, width)) for table in picked)) if columns.saves else None


def _has_streams(table: ir.Value) -> bool:
    """A glance for a tensor with one more axis than the table, since most models have none."""
    found = [table]
    for value in found:
        dims = facts.fact(value).shape or ()
        if len(dims) == 4 and dims[0] in range(2, _MOST_STREAMS + 1):
            return True
        if (maker := value.producer()) is not None and len(found) < _MOST_VALUES:
            found += [x for x in maker.inputs if x is not None and facts.is_float(x) and x not in found]
    return False


class _StreamColumns:
    def __init__(self, g: Builder, rows: Positions) -> None:
        self.g, self.rows = g, rows
        self.saves = False  # whether some operator has computed whole streams of columns

    def build(self, columns: list[Place]) -> ir.Value:
        """The tensor (rows..., columns) of these elements, with 1 on any axis that they do not follow."""
        columns = [origin_of(place, self.rows) for place in columns]
        value, maker = columns[0].value, columns[0].value.producer()
        need(all(place.value is value for place in columns), "the columns come from several tensors")
        if facts.is_constant(value) and all(is_static(place.at) for place in columns):
            numbers = np.array([facts.array(value)[tuple(map(facts.static, place.at))] for place in columns])
            return self.g.constant(numbers[0] if (numbers == numbers[0]).all() else numbers)
        if maker is not None and op(maker) in ELEMENTWISE:
            self.saves |= (
                all(len({place.at[axis] for place in columns}) > 1 for axis in (0, -1)) and len(columns[0].at) > 1
            )
            parts = [[place_in(x, place, self.rows) for place in columns] for x in data_inputs(maker)]
            return on_data(self.g, maker, [*map(self.build, parts)])
        streams = list(dict.fromkeys(columns))
        need(len(streams) <= _MOST_STREAMS, "the angles are no product of positions and frequencies")
        first, *others = (self.rows.gather(self.g, place) for place in streams)
        if not others:
            return first
        return self.g.Gather(self.g.Concat(first, *others, axis=-1), [*map(streams.index, columns)], axis=-1)
