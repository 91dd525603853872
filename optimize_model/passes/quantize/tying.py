"""Finds tied embeddings that an exporter stored twice: once as the table, and once transposed for the output layer."""

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import op, operands
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...storage import release


def tie_embeddings(program: Program) -> None:
    """Only worth it before quantizing: in floats, the runtime makes the transposed copy again when it loads."""
    looked_up = dict.fromkeys(operands(node)[0] for node in program.graph.all_nodes() if op(node) == "Gather")
    tables = [value for value in looked_up if _is_table(value)]
    rules = RuleSet()

    @rules.on("MatMul", "Gemm")
    def tie_embeddings(g: Builder, node: ir.Node) -> Replacement | None:
        """A weight that is a transposed copy of an embedding table reads that table."""
        x, weight, *bias = operands(node)
        table = next((table for table in tables if _is_transposed_copy(weight, table)), None)
        return None if table is None else g.copy(node, x, g.Transpose(table, perm=[1, 0]), *bias)

    if tables:
        rewrite(program, rules)


def _is_table(value: ir.Value) -> bool:
    """One that something else needs as floats would keep the output layer in floats too."""
    if not facts.is_constant(value) or not facts.is_float(value) or facts.rank(value) != 2:
        return False
    return all(op(reader) == "Gather" and not reader.attributes.get_int("axis", 0) for reader, _ in value.uses())


def _is_transposed_copy(weight: ir.Value, table: ir.Value) -> bool:
    if not facts.is_constant(weight) or facts.dtype(weight) != facts.dtype(table):
        return False
    if facts.shape(weight) != facts.shape(table)[::-1]:
        return False
    first, second = facts.fact(weight).tensor, facts.fact(table).tensor
    assert first is not None and second is not None
    is_same = np.array_equal(first.numpy().T, second.numpy())
    release(first)
    release(second)
    return is_same
