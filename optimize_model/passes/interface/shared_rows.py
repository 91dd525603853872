"""Lets one row of a mask, of positions or of token types serve a whole batch, as it does in the original.

Such an input names its first axis like the main input's, so the rewrites take the two to be equal, and fused operators
do not broadcast. Where that matters, the input is expanded to the batch before anything reads it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.dims import Dim, atoms_of
from ...graph.driver import rewrite
from ...graph.nodes import op, operands
from ...graph.ops import BROADCASTING, REDUCTIONS
from ...graph.program import WHOLE_MODEL, Program
from ...targets.operators import OPERATORS

_MOST_VALUES = 256


def keep_shared_rows(program: Program, main_name: str, names: list[str]) -> None:
    inputs = {value.name: value for value in program.graph.inputs}
    main, dims = inputs[main_name], facts.fact(inputs[main_name]).shape
    if not dims or isinstance(dims[0], int) or all(step.node == WHOLE_MODEL for step in program.steps):
        return
    sharing = [inputs[name] for name in names if (facts.fact(inputs[name]).shape or (None,))[0] == dims[0]]
    needy = {
        value: [
            use
            for use in value.uses()
            if not _broadcasts_at(value, use.node, use.idx) and _is_read_by_row(value, use.node, dims[0])
        ]
        for value in reversed(sharing)
    }
    for value, uses in needy.items():
        if uses:
            _expand(program, value, main, uses)
    if any(needy.values()):
        rewrite(program)


def _is_read_by_row(source: ir.Value, first: ir.Node, batch: Dim) -> bool:
    """Whether, through this reader, each row goes with the main input's row. If not, as with texts against images,
    one row is just one. It follows what is computed from the input, constants and sizes alone.
    """
    own, steps = [source], [(source, first)]
    for value, reader in steps:
        dims = facts.fact(reader.outputs[0]).shape
        axes = [dim for dim in dims or () if not set(atoms_of(batch)).isdisjoint(atoms_of(dim))]
        mixes_rows = len(axes) > 1 or (op(reader) in (*REDUCTIONS, "Concat") and axes != [batch])
        if dims is not None and mixes_rows and batch in (facts.fact(value).shape or ()) and not _holds_offsets(reader):
            return False
        others = (item for item in reader.inputs if item is not None and item not in own)
        if op(reader) not in ("Shape", "Size") and all(facts.is_fixed(v) or facts.known_contents(v) for v in others):
            fresh = [result for result in reader.outputs if result not in own and len(own) < _MOST_VALUES]
            own += fresh
            steps += [(result, later) for result in fresh for later in result.consumers()]
    return not any(value.is_graph_output() for value in own)


def _holds_offsets(node: ir.Node) -> bool:
    return op(node) == "Concat" and facts.known_rank(node.outputs[0]) == 1 and not facts.is_float(node.outputs[0])


def _broadcasts_at(value: ir.Value, reader: ir.Node, slot: int) -> bool:
    """Whether the reader repeats a single row over the batch by itself. Any step before that would not do: the runtime
    gives tensors whose axes have the same names one buffer.
    """
    if (record := OPERATORS.get(op(reader))) is not None:
        return record.attention_bias == slot
    return op(reader) in BROADCASTING and _meets_the_batch(reader, value)


def _meets_the_batch(node: ir.Node, value: ir.Value) -> bool:
    """Whether another operand is an activation with the result's whole shape."""
    full = facts.fact(node.outputs[0]).shape
    return any(
        other is not value and facts.is_float(other) and facts.fact(other).shape == full for other in operands(node)
    )


def _expand(program: Program, value: ir.Value, main: ir.Value, readers: Sequence[tuple[ir.Node, int]]) -> None:
    """The rules would take these nodes for no-ops, so none runs after this."""
    nodes: list[ir.Node] = []

    def add(op_type: str, name: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        nodes.append(ir.node(op_type, inputs, attributes, name=name, outputs=[ir.Value(name=name)]))
        return nodes[-1].outputs[0]

    target = add("Shape", f"{main.name}_shape", main)
    if facts.shape(main) != facts.shape(value):
        batch = add("Gather", f"{main.name}_batch", target, program.constants.of_array(np.zeros(1, np.int64)))
        ones = program.constants.of_array(np.ones(facts.rank(value) - 1, np.int64))
        target = add("Concat", f"{value.name}_repeats", batch, ones, axis=0) if facts.rank(value) > 1 else batch
    expanded = add("Expand", f"{value.name}_rows", value, target)
    for reader, slot in readers:
        reader.replace_input_with(slot, expanded)
    program.graph.insert_before(program.graph[0], nodes)
