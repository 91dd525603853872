"""Weights that are stored in 16 bits and cast to float32. The quantizer and calibration see them as float32 ones."""

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import is_private, operands
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...graph.tags import Tag
from ...targets.operators import F32

_NARROW = Tag[ir.Value]("narrow_weight")


def widen_weights(program: Program) -> None:
    rules = RuleSet()

    @rules.on("Cast", required=True)
    def widen(g: Builder, node: ir.Node) -> Replacement | None:
        narrow = operands(node)[0]
        if not facts.is_constant(narrow) or facts.dtype(narrow) not in facts.HALF_TYPES or facts.rank(narrow) < 2:
            return None
        if facts.dtype(node.outputs[0]) != F32 or not is_private(narrow) or node.outputs[0].is_graph_output():
            return None
        dims = list(map(facts.static, facts.shape(narrow)))
        wide = g.lazy(lambda: facts.array(narrow).astype(F32.numpy()), F32, dims, narrow.name or "weight")
        _NARROW.set(wide, narrow)
        return wide

    rewrite(program, rules)


def narrow_weights(program: Program) -> None:
    """Those that stayed in floats go back behind their Cast."""
    g = Builder.between_sweeps(program)
    for wide in dict.fromkeys(value for node in program.graph.all_nodes() for value in node.inputs if value):
        if narrow := _NARROW.get(wide):
            wide.replace_all_uses_with(g.cast(narrow, F32))
    if g.created:
        program.graph.insert_before(program.graph[0], g.created)
