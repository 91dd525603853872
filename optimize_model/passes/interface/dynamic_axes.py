"""Gives a fixed-shape export symbolic batch and sequence axes.

The new sizes flow through the graph node by node. Where they meet a size that the exporter wrote down, the target of
the Reshape is written anew, or the fixed operand is stretched.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ...errors import OptionError
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim, Shape, atoms_of, is_static, product, terms_of
from ...graph.driver import rewrite
from ...graph.evaluate import FOLDABLE, evaluate
from ...graph.facts import fact
from ...graph.finish import spell
from ...graph.infer import infer
from ...graph.nodes import Refusal, attribute, describe, need, op, operands, optional
from ...graph.ops import BROADCASTING
from ...graph.program import Program
from ...storage import subgraphs
from .stretching import Stretcher

BATCH, LENGTH, SOURCE = "batch_size", "sequence_length", "encoder_sequence_length"


def name_axes(program: Program, axes: Mapping[str, Mapping[int, str]]) -> None:
    """`axes` has, for an input's name, the new name of some of its axes."""
    for value in program.graph.inputs:
        if (names := axes.get(value.name or "")) and value.shape is not None:
            value.shape = ir.Shape([names.get(axis, dim) for axis, dim in enumerate(value.shape)])
    program.forget_sizes()


def inputs_may_broadcast(program: Program) -> bool:
    """Whether some attention has a batch or a length that only the run takes from one input or another."""
    results = (node.outputs[0] for node in program.graph if op(node) in ("core.Attention", "Softmax"))
    atoms = (atom for value in results for dim in fact(value).shape or () for atom in atoms_of(dim))
    return any(atom.kind in ("max", "broadcast") and not any(isinstance(a, int) for a in atom.args) for atom in atoms)


def free_axes(program: Program, axes: Mapping[str, Mapping[int, str]]) -> None:
    """`axes` has, for an input's name, the axes to free and whether each is `BATCH` or `LENGTH`."""
    if not any(axes.values()):
        program.note("no-fixed-axis", "--dynamic-axes found no fixed batch or sequence axis")
        return
    rewrite(program)
    graph = program.graph
    before = {value: fact(value).shape for node in graph for value in (*node.inputs, *node.outputs) if value}
    reshaping = set(filter(_keeps_every_element, graph))
    freed = [(value, axis, name) for value in graph.inputs for axis, name in axes.get(value.name or "", {}).items()]
    sizes = [facts.shape(value)[axis] for value, axis, _ in freed]
    name_axes(program, axes)
    exported = {facts.shape(value)[axis]: facts.static(size) for (value, axis, _), size in zip(freed, sizes)}
    walk = _Walk(program, before, reshaping, exported)
    for node in list(graph):
        try:
            walk.visit(node)
        except Refusal as refusal:
            raise OptionError(
                f"--dynamic-axes is not possible at {describe(node)}: {refusal}; export the model with dynamic axes"
            ) from None
    for value in graph.outputs:
        dims = fact(value).shape
        unknown = None if value.shape is None else [None] * len(value.shape)
        spelt = unknown if dims is None else [spell(dim) for dim in dims]
        value.shape = None if spelt is None else ir.Shape(spelt)
    if cap := min(walk.stretcher.caps, default=None):
        program.note("length-capped", f"{LENGTH} can be {cap[0]} at most: the export holds {cap[1]} for no more tokens")


class _Walk:
    def __init__(
        self, program: Program, before: dict[ir.Value, Shape | None], reshaping: set[ir.Node], exported: dict[Dim, int]
    ) -> None:
        self._g = Builder.between_sweeps(program)
        self._before = before
        self._reshaping = reshaping
        self._exported = exported  # the size that each new symbol had
        self.stretcher = Stretcher(self._g, {symbol for symbol in exported if spell(symbol) == LENGTH})
        for symbol in exported:
            self._g.sizes.learn_positive(symbol)

    def visit(self, node: ir.Node) -> None:
        g = self._g
        need(not any(subgraphs(node)), "its body may hold fixed sizes")
        if not all(is_static(fact(value).shape or ()) for value in node.inputs):
            self._adapt(node)
        g.scope.graph.insert_before(node, g.created)
        g.created.clear()
        infer(node, g.sizes, g.program.opset, trusted=True)
        g.scope.offer_measures(node)
        for symbol in self._exported:
            need(g.sizes.resolve(symbol) == symbol, f"it works only where {symbol} is {g.sizes.resolve(symbol)}")

    def _adapt(self, node: ir.Node) -> None:
        name, x = op(node), node.inputs[0]
        if x is None or any(value is not None and fact(value).shape is None for value in node.inputs):
            return
        dims = facts.shape(x)
        if (node in self._reshaping and not is_static(dims)) or (
            name == "Reshape" and not self._follows_its_input(node)
        ):
            self._reshape(node)
        elif name == "GatherElements":
            axis, wanted = facts.axis_of(node, 0), facts.shape(operands(node)[1])
            self._fit(node, 0, (*wanted[:axis], 1, *wanted[axis + 1 :]), units=True)
            self._fit(node, 1, (*dims[:axis], 1, *dims[axis + 1 :]), units=True)
        elif name in ("Gather", "GatherND") and is_static(facts.shape(operands(node)[1])):
            size = dims[facts.axis_of(node, 0)]
            need(all(atom.name != BATCH for atom in atoms_of(size)), "it picks fixed rows of the batch")
        elif name == "Expand" and (target := facts.known_contents(node.inputs[1])):
            padded = itertools.chain(reversed(dims), itertools.repeat(1))
            target = [want if isinstance(have, int) else 1 for have, want in zip(padded, reversed(target))]
            node.replace_input_with(1, self._g.shape_tensor(target[::-1]))
        elif name in BROADCASTING or name in ("Concat", "MatMul"):
            self._match_operands(node)
        elif name == "Attention" and optional(node, 3) is not None and optional(node, 4) is None:
            self._fit(node, 3, (dims[0], 1, dims[-2], facts.shape(operands(node)[1])[-2]))
        elif name == "RotaryEmbedding":
            for index in (1, 2) if optional(node, 3) is None else (3,):
                self._fit(node, index, (dims[0], dims[-2], 1)[: facts.rank(operands(node)[index])], units=True)

    def _match_operands(self, node: ir.Node) -> None:
        shapes = [facts.shape(value) for value in operands(node)]
        if op(node) == "MatMul":
            left, right = shapes
            if min(len(left), len(right)) >= 2:
                self._fit(node, 0, (*right[:-2], 1, right[-2]))
                self._fit(node, 1, (*left[:-2], left[-1], 1))
            return
        for index, wanted in itertools.product(range(len(shapes)), shapes):
            if op(node) == "Concat":
                axis = facts.axis_of(node, 0)
                wanted = (*wanted[:axis], 1, *wanted[axis + 1 :])
            self._fit(node, index, wanted, units=op(node) == "Concat")

    def _fit(self, node: ir.Node, index: int, wanted: Shape, *, units: bool = False) -> None:
        """Stretches the operand where it is fixed and `wanted`, aligned at the last axis, is not."""
        value = operands(node)[index]
        for axis, have, want in zip(itertools.count(-1, -1), reversed(facts.shape(value)), reversed(wanted)):
            if isinstance(have, int) and not isinstance(want, int) and (units or have != 1):
                value = self.stretcher.stretch(value, axis % facts.rank(value), want)
        node.replace_input_with(index, value)

    def _follows_its_input(self, node: ir.Node) -> bool:
        """Whether the target is computed from the sizes, as some exporters do even where they are fixed."""
        target = facts.known_contents(node.inputs[1])
        if target is None or is_static(target):
            return target is None
        dims = facts.shape(self._g.copy(node, *node.inputs))
        return product(dims) == product(facts.shape(operands(node)[0])) and 1 not in dims[:1]

    def _reshape(self, node: ir.Node) -> None:
        """Each symbolic factor goes to the axis that its exported size lay in."""
        x, old = operands(node)[0], self._shape_before(node.outputs[0])
        ends = list(itertools.accumulate(old, operator.mul))
        fixed, symbolic, reached = list(old), list[Dim]([1] * len(old)), 1
        for factor, size in self._factors(x):
            start, reached = reached, reached * size
            if isinstance(factor, int):
                continue
            # A size of 1 takes a free unit axis if one lies there, and otherwise joins the next axis.
            fits = [axis for axis, end in enumerate(ends) if end % reached == 0 and start % (end // old[axis]) == 0]
            units = [axis for axis in fits if old[axis] == 1 and symbolic[axis] == 1]
            need(fits, f"it cuts {factor} into pieces of a fixed size")
            axis = units[0] if units else fits[-1]
            fixed[axis], symbolic[axis] = fixed[axis] // size, symbolic[axis] * factor
        result = self._g.reshape(x, [size * factor for size, factor in zip(fixed, symbolic)])
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, result)

    def _factors(self, value: ir.Value) -> list[tuple[Dim, int]]:
        """The factors of all axes in order, with their exported sizes. In a merged axis, the batch comes first."""
        factors: list[tuple[Dim, int]] = []
        for dim, size in zip(facts.shape(value), self._shape_before(value)):
            (monomial, rest), *others = terms_of(dim).items() or [((), 0)]
            if others or not all(atom.dim in self._exported for atom in monomial):
                factors.append((dim, size))
            else:
                factors += [*((atom.dim, self._exported[atom.dim]) for atom in monomial), (rest, rest)]
        return factors

    def _shape_before(self, value: ir.Value) -> list[int]:
        dims = self._before[value]
        need(dims is not None and is_static(dims) and math.prod(dims), f"the shape of {describe(value)} is unknown")
        return [facts.static(dim) for dim in dims or ()]


def _keeps_every_element(node: ir.Node) -> bool:
    """Whether a selection only reshapes at the exported sizes, as indexing a mask by rows and columns does."""
    if op(node) not in ("Gather", "GatherND", "Slice"):
        return False
    try:
        dims = [facts.static(dim) for dim in facts.shape(operands(node)[0])]
        need(math.prod(dims) == product(facts.shape(node.outputs[0])), "it leaves out or repeats elements")
        places = np.arange(math.prod(dims)).reshape(dims)
        parameters = [None if value is None else _exported_numbers(value) for value in node.inputs[1:]]
        if op(node) == "GatherND":
            need(not attribute(node, "batch_dims"), "its rows are implied")
            picked = places[tuple(np.moveaxis(_exported_numbers(operands(node)[1]), -1, 0))]
        else:
            (picked,) = evaluate(node, [places, *parameters], places.dtype)
    except (Refusal, IndexError, ValueError):
        return False
    return np.array_equal(picked.ravel(), places.ravel())


def _exported_numbers(value: ir.Value, depth: int = 12) -> np.ndarray:
    node, dtype = value.producer(), facts.dtype(value).numpy()
    if facts.known_contents(value) is not None:
        return np.array(facts.integers(value), dtype).reshape([facts.static(dim) for dim in facts.shape(value)])
    if node is None or op(node) not in FOLDABLE or not depth:
        return facts.array(value)
    inputs = [None if item is None else _exported_numbers(item, depth - 1) for item in node.inputs]
    return evaluate(node, inputs, dtype)[value.index() or 0]
