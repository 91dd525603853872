"""Narrows feed-forward blocks to the neurons that calibration keeps."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import is_private, op, operands
from ...graph.ops import ELEMENTWISE
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ..quantize.exemptions import KEPT_FLOAT
from ..quantize.recipes import recipe_key
from ..quantize.weights import Matrix

NAME = "drop-neurons"
_BY_NEURON = ELEMENTWISE | {"ms.FastGelu", "ms.BiasGelu"}


class FeedForward(NamedTuple):
    """Products into a hidden layer, operators that treat each neuron alone, and one product out of it."""

    down: ir.Node
    inner: set[ir.Node]

    @property
    def matrix(self) -> Matrix:
        return Matrix(operands(self.down)[1], 1)

    @property
    def weights_a_neuron(self) -> int:
        ups = (Matrix(operands(node)[1], 1) for node in self.inner if op(node) == "MatMul")
        return self.matrix.channels + sum(matrix.depth for matrix in ups)


class Narrowing(NamedTuple):
    kept: np.ndarray
    weight: np.ndarray
    """Of the product out of the kept neurons, which stand in for the others as far as they can."""
    bias: np.ndarray


Narrowings: TypeAlias = Mapping[bytes, Narrowing]


def find_feed_forwards(program: Program) -> dict[bytes, FeedForward]:
    """By the key of their last weight. Blocks that share a key could not be told apart."""
    found: dict[bytes, FeedForward | None] = {}
    for node in program.graph:
        if _is_plain_product(node) and (inner := _hidden_layer(node)):
            key = recipe_key((block := FeedForward(node, inner)).matrix)
            found[key] = None if key in found else block
    return {key: block for key, block in found.items() if block}


def _is_plain_product(node: ir.Node) -> bool:
    if op(node) != "MatMul" or KEPT_FLOAT.get(node) or not facts.is_constant(weight := operands(node)[1]):
        return False
    return facts.rank(weight) == 2 and facts.dtype(weight) == ir.DataType.FLOAT and is_private(weight)


def _hidden_layer(down: ir.Node) -> set[ir.Node]:
    """Empty if anything else reads a neuron, or if one depends on more than its own columns of the weights."""
    width, inner, waiting = facts.shape(operands(down)[1])[0], set[ir.Node](), [operands(down)[0]]
    while waiting:
        if facts.is_constant(value := waiting.pop()):
            continue
        if (node := value.producer()) is None or (facts.fact(value).shape or ())[-1:] != (width,):
            return set()
        if op(node) in _BY_NEURON:
            waiting += [operand for operand in node.inputs if operand is not None and node not in inner]
        elif not _is_plain_product(node):
            return set()
        inner.add(node)
    results = [value for node in inner for value in node.outputs]
    is_closed = all(not v.is_graph_output() and {*v.consumers()} <= inner | {down} for v in results)
    # A product of the block that reads the hidden layer needs all of it.
    reads_itself = any(op(node) == "MatMul" and operands(node)[0].producer() in inner for node in inner)
    return inner if is_closed and not reads_itself else set()


def drop_neurons(program: Program, narrowings: Narrowings) -> None:
    blocks = {block.down: narrowings[key] for key, block in find_feed_forwards(program).items() if key in narrowings}
    before = sum(facts.width(operands(node)[0]) for node in blocks)
    rules = RuleSet()

    @rules.on("MatMul", name=NAME)
    def narrow(g: Builder, node: ir.Node) -> Replacement | None:
        """A feed-forward block computes only the neurons that matter on the data."""
        if (narrowing := blocks.get(node)) is None:
            return None

        @cache
        def kept(value: ir.Value | None) -> ir.Value | None:
            if value is None or (maker := value.producer()) is None or facts.is_constant(value):
                is_by_neuron = value is not None and facts.width(value) > 1
                return g.constant(facts.array(value).take(narrowing.kept, axis=-1)) if is_by_neuron else value
            if op(maker) == "MatMul":
                return g.MatMul(maker.inputs[0], kept(maker.inputs[1]))
            return g.copy(maker, *map(kept, maker.inputs))

        return g.Add(g.MatMul(kept(node.inputs[0]), g.constant(narrowing.weight)), g.constant(narrowing.bias))

    rewrite(program, rules)
    if blocks:
        dropped = before - sum(len(narrowing.kept) for narrowing in blocks.values())
        text = f"{dropped} of the {before} neurons of {len(blocks)} feed-forward blocks are dropped"
        program.note("neurons-dropped", f"{text}; the rest are refitted to --data, and may not suit other inputs")
