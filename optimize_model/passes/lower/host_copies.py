"""Keeps Memcpy nodes out of a model for a GPU. Each one waits for the device, and any of them rules out CUDA graphs.

The runtime computes sizes on the host and everything else on the device, and copies where the two meet.
"""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.operands import is_single
from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import operands, producer
from ...graph.ops import BROADCASTING
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()


def avoid_host_copies(program: Program) -> None:
    """Runs last, since the simplifications would undo it."""
    rewrite(program, rules)
    # A constant or a size of the main graph that both a branch and the host read would be copied at each run.
    program.local_constants = True


def _is_host_number(value: ir.Value) -> bool:
    computed = not facts.is_fixed(value) and facts.known_contents(value) is not None and not producer(value, "Range")
    return computed and facts.dtype(value) == ir.DataType.INT64 and is_single(value)


@rules.on(*BROADCASTING, name="host-copies")
def size_on_device(g: Builder, node: ir.Node) -> Replacement | None:
    """On CUDA, a size reaches a tensor through Range, which reads the host's memory and writes the device's."""
    result = node.outputs[0]
    if not any(map(_is_host_number, operands(node))) or facts.fact(result).contents is not None or is_single(result):
        return None

    def moved(value: ir.Value) -> ir.Value:
        start, one = g.reshape(value, ()), g.constant(1)
        return g.reshape(g.Range(start, g.Add(start, one), one), facts.shape(value) or (1,))

    inputs = [moved(value) if _is_host_number(value) and facts.rank(value) <= 1 else value for value in operands(node)]
    return None if inputs == list(node.inputs) else g.copy(node, *inputs)
