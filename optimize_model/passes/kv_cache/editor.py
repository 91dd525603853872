"""An editor that builds nodes on the inputs and outputs of a decoder."""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.nodes import replace_output
from ...graph.program import Program
from ...models.decoders import Ports


class Editor:
    """Edits the main graph between two sweeps. Visit nodes in order, since later edits reuse earlier nodes."""

    def __init__(self, program: Program, ports: Ports) -> None:
        self.program, self.ports, self.graph = program, ports, program.graph
        self.g = Builder.between_sweeps(program)
        self.inputs = {value.name: value for value in self.graph.inputs}
        self.ids = self.inputs[ports.ids]
        self.mask, self.position_ids = self.inputs.get(ports.mask), self.inputs.get(ports.positions)
        self.pasts = [self.inputs[name] for name in ports.presents]
        self.batch, self.length = facts.shape(self.ids)

    def output(self, name: str) -> ir.Value:
        return next(value for value in self.graph.outputs if value.name == name)

    def place_before(self, node: ir.Node | None) -> None:
        """Inserts the nodes that were built since the last call; with None, at the end."""
        if node is None:
            self.graph.extend(self.g.created)
        elif self.g.created:
            self.graph.insert_before(node, self.g.created)
        self.g.created.clear()

    def give_out(self, old: ir.Value, new: ir.Value, shape: ir.Shape) -> None:
        """Makes `new` the output that `old` was."""
        replace_output(self.graph, old, new)
        new.name, old.name = old.name, None
        new.type, new.shape = ir.TensorType(facts.dtype(new)), shape

    def lengths(self) -> ir.Value:
        """(batch, 1): the real tokens of each row, old and new."""
        assert self.mask is not None
        return self.g.ReduceSum(self.g.cast(self.mask, ir.DataType.INT64), [1], keepdims=1)

    def new_lengths(self) -> ir.Value:
        """(batch, 1): the real ones among each row's new tokens, which end where the longest row does.

        That need not be the mask's end: for CUDA graphs, GenAI feeds a mask as long as the buffer.
        """
        assert self.mask is not None
        g, mask = self.g, self.g.cast(self.mask, ir.DataType.INT64)
        columns_left = g.CumSum(g.ReduceMax(mask, [0], keepdims=1), g.constant(1), reverse=1)
        is_new = g.LessOrEqual(columns_left, g.shape_tensor([self.length]))
        return g.ReduceSum(g.Mul(mask, g.cast(is_new, ir.DataType.INT64)), [1], keepdims=1)

    def starts(self) -> ir.Value:
        """(batch, 1): the position of each row's first new token."""
        return self.g.Sub(self.lengths(), self.new_lengths())

    def positions(self) -> ir.Value:
        """(batch, length)."""
        return self.position_ids or self.g.Add(self.starts(), self.g.range(0, self.length))
