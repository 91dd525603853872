"""A model while it is being rewritten, with everything that outlives one pass."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from ..config import Step
from ..notes import Note
from ..storage import subgraphs
from . import opsets
from .constants import Constants
from .declared import Declared, declared_shape
from .dims import Atom, Dim, Shape
from .facts import INFERRED_FROM, Fact, fact, set_fact
from .infer.fallback import declared_type
from .nodes import attribute, op, replace_output
from .sizes import Sizes

if TYPE_CHECKING:
    from ..targets import Target

WHOLE_MODEL = "the whole model"  # the node of a step that a pass takes by editing the graph itself


@dataclass(eq=False)
class Program:
    model: ir.Model
    target: Target
    right_padding: bool = False  # the user promises that each mask is ones followed by zeros
    mask_inputs: frozenset[str] = frozenset()  # inputs that hold only 0 and 1
    disabled: frozenset[str] = frozenset()  # names of rules
    enabled: frozenset[str] = frozenset()  # names of rules that are off by default
    left_out: frozenset[Step] = frozenset()  # rewrites that proved wrong
    split_names: frozenset[str] = frozenset()  # dimension names that do not mean one size
    step_limit: int | None = None  # optional rewrites stop after this many, so that a faulty one can be found
    # A rule that crashes or never settles is an error, not a lost rewrite. The test suite sets the variable.
    strict: bool = field(default_factory=lambda: bool(os.environ.get("OPTIMIZE_MODEL_STRICT_DRIVER")))
    loads_on_cpu: bool = False  # as far as the types of its plain operators go
    local_constants: bool = False  # each body gets its own copy of the small constants and sizes that it reads
    usual_sides: dict[str, int] = field(default_factory=dict)  # by image input: the side to weigh costs at
    steps: list[Step] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    crashes: dict[str, tuple[str, str]] = field(default_factory=dict)  # by rule: the first node, and the exception
    unfused: dict[str, tuple[tuple[str, str], ...]] = field(default_factory=dict)  # by kind: the blocks left, and why

    def __post_init__(self) -> None:
        self.opset: int = self.model.opset_imports.get("", opsets.OLDEST)
        self.ceiling = opsets.ceiling(self.graph.all_nodes(), self.opset)  # the output's opset may rise to this
        self.constants = Constants()
        self._sizes: dict[ir.Graph, Sizes] = {}
        self._symbols: dict[str, Dim] = {}
        self._declared: dict[ir.Value, Shape | None] = {}
        self._take_apart(self.graph)
        self.declare_inputs()

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    @property
    def bits(self) -> list[ir.Value]:
        """The inputs that hold only 0 and 1."""
        return [value for value in self.graph.inputs if value.name in self.mask_inputs]

    def has(self, *ops: str) -> bool:
        return any(op(node) in ops for node in self.graph.all_nodes())

    def note(self, code: str, text: str) -> None:
        if (note := Note(code, text)) not in self.notes:
            self.notes.append(note)

    def sizes(self, graph: ir.Graph, outer: Sizes | None = None) -> Sizes:
        if graph not in self._sizes:
            self._sizes[graph] = Sizes(outer)
        return self._sizes[graph]

    def forget_sizes(self) -> None:
        """Drops all that was learnt about sizes, as is needed once the declared shapes of the inputs have changed."""
        self._sizes.clear()
        self._declared.clear()
        for node in self.graph.all_nodes():
            INFERRED_FROM.clear(node)
        self.declare_inputs()

    def declare_inputs(self) -> None:
        """Gives the inputs their facts, with what has been learnt about their sizes."""
        sizes = self.sizes(self.graph)
        names = {dim for value in self.graph.inputs for dim in declared_shape(value) or ()}
        for value in self.graph.inputs:
            dtype = declared_type(value)
            if value not in self._declared:
                shape = None if dtype is None else declared_shape(value)
                self._declared[value] = None if shape is None else tuple(self._dim(dim, names) for dim in shape)
            dims = self._declared[value]
            known = Fact(dtype, None if dims is None else tuple(map(sizes.resolve, dims)))
            if not known.says_the_same(fact(value)):
                set_fact(value, known)

    def _dim(self, name: Declared, names: set[Declared]) -> Dim:
        if isinstance(name, int):
            return name
        if not name or name in self.split_names or not re.search(r"[^\W\d]", name):  # "?" and "-1" name nothing
            return Atom("input").dim
        # "past + length" is believed. "past + 1" is not: exporters write it on masks of any length.
        parts = [part.strip() for part in name.split("+")]
        if len(parts) > 1 and all(part in names for part in parts):
            return sum(self._dim(part, names) for part in parts)
        return self._symbols.setdefault(name, Atom("input", name).dim)

    def _take_apart(self, graph: ir.Graph) -> None:
        """Pools the constants and modernizes the spelling, in nested graphs too."""
        if self.model.ir_version < 4:  # such files had to list their constants as inputs
            for value in [value for value in graph.inputs if value.is_initializer()]:
                graph.inputs.remove(value)
        for name, value in list(graph.initializers.items()):
            if not value.is_graph_input() and value.const_value is not None:
                del graph.initializers[name]
                self._pool(graph, value, value.const_value)
        for node in list(graph):
            if op(node) == "Constant" and (tensor := _constant_tensor(node)) is not None:
                self._pool(graph, node.outputs[0], tensor)
                graph.remove(node, safe=True)
                continue
            opsets.modernize(node, self.opset, self.constants)
            for body in subgraphs(node):
                self._take_apart(body)

    def _pool(self, graph: ir.Graph, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        constant = self.constants.of_tensor(tensor, value.name)
        for node, index in value.uses():
            node.replace_input_with(index, constant)
        if value.is_graph_output():
            output = ir.Value(name=value.name, type=value.type or constant.type, shape=value.shape)
            graph.append(ir.Node("", "Identity", [constant], outputs=[output]))
            replace_output(graph, value, output)


def _constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    for name, dtype in (("value_int", np.int64), ("value_float", np.float32)):
        if (number := attribute(node, name, attribute(node, name + "s"))) is not None:
            return ir.tensor(np.array(number, dtype))
    return attribute(node, "value")
