"""Builds a rule's replacement beside the graph. Each new node has its facts at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from . import facts, measure
from .dims import Dim
from .infer import infer
from .nodes import DOMAINS, attributes, op
from .program import Program
from .scope import Scope, key_of
from .sizes import Sizes

# A list or tuple of integers stands for an int64 constant, and None for an omitted input.
Operand: TypeAlias = ir.Value | np.ndarray | np.generic | Sequence[int] | None


class Builder:
    """`g.MatMul(a, b)` is `g.op("MatMul", a, b)`. Asking for a node that already exists gives the existing one."""

    def __init__(self, program: Program, scope: Scope) -> None:
        self.program = program
        self.scope = scope
        self.created: list[ir.Node] = []
        self._own: dict[Hashable, ir.Node] = {}

    @classmethod
    def between_sweeps(cls, program: Program) -> Builder:
        """For a pass that edits the main graph by itself, and so has to insert what is `created`."""
        graph = program.graph
        return cls(program, Scope(graph, program.sizes(graph), None, graph.inputs))

    @property
    def sizes(self) -> Sizes:
        return self.scope.sizes

    def __getattr__(self, name: str) -> Callable[..., ir.Value]:
        if not name[0].isupper():
            raise AttributeError(name)
        return functools.partial(self.op, name)

    def op(self, name: str, /, *inputs: Operand, **attrs: Any) -> ir.Value:
        return self.multi(name, 1, *inputs, **attrs)[0]

    def multi(self, name: str, outputs: int | Sequence[bool], /, *inputs: Operand, **attrs: Any) -> Sequence[ir.Value]:
        """A node with several outputs: a count, or for each whether it is wanted. None omits an attribute."""
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        while values and values[-1] is None:
            values.pop()
        wanted = [True] * outputs if isinstance(outputs, int) else list(outputs)
        while not wanted[-1]:
            wanted.pop()
        converted = ir.convenience.convert_attributes(attrs)
        key = key_of(name, values, converted, wanted)
        if key is not None and (found := self._own.get(key) or self.scope.find(key)) is not None:
            return found.outputs
        prefix, _, op_type = name.rpartition(".")
        results = [ir.Value(name=None if named else "") for named in wanted]
        node = ir.Node(DOMAINS[prefix], op_type, values, converted, outputs=results)
        self.created.append(node)
        self._own[key] = node
        infer(node, self.sizes, self.program.opset, trusted=False)
        return node.outputs

    def copy(self, node: ir.Node, *inputs: Operand, **changes: Any) -> ir.Value:
        """The first output of the same operator on other inputs."""
        return self.op(op(node), *inputs, **{**attributes(node), **changes})

    def choose(self, condition: ir.Value, *branches: Callable[[Builder], Sequence[ir.Value]]) -> Sequence[ir.Value]:
        """An If. Each of the two functions builds its branch with the builder that it is given."""
        bodies = {}
        for name, build in zip(("then_branch", "else_branch"), branches, strict=True):
            bodies[name] = body = ir.Graph([], [], nodes=[], name=name)
            scope = Scope(body, self.program.sizes(body, self.sizes), None, self.program.graph.inputs)
            body.outputs.extend(build(inner := Builder(self.program, scope)))
            body.extend(inner.created)
        return self.multi("If", len(body.outputs), condition, **bodies)

    def discard(self, keep: int = 0) -> None:
        """Takes back all nodes but the first few."""
        gone = set(self.created[keep:])
        for node in gone:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
        del self.created[keep:]
        self._own = {key: node for key, node in self._own.items() if node not in gone}

    def constant(self, data: Any, dtype: ir.DataType | None = None, name: str | None = None) -> ir.Value:
        """An array as it is; anything else as `dtype`, which defaults to int64."""
        if dtype is not None or not isinstance(data, np.ndarray | np.generic):
            data = np.asarray(data).astype((dtype or ir.DataType.INT64).numpy())
        return self.program.constants.of_array(data, name)

    def scalar(self, number: float, like: ir.Value) -> ir.Value:
        return self.constant(number, facts.dtype(like))

    def lazy(self, compute: Callable[[], np.ndarray], dtype: ir.DataType, dims: Sequence[int], name: str) -> ir.Value:
        """A weight that is computed when it is written, so that weights are never all in memory."""
        tensor = ir.LazyTensor(lambda: ir.tensor(np.asarray(compute(), order="C"), dtype), dtype, ir.Shape(dims))
        return self.program.constants.of_tensor(tensor, name)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if facts.fact(value).dtype == dtype else self.Cast(value, to=int(dtype))

    def add_bias(self, value: ir.Value, bias: ir.Value | None) -> ir.Value:
        return value if bias is None else self.Add(value, bias)

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        return value if list(perm) == sorted(perm) else self.Transpose(value, perm=list(perm))

    def reshape(self, value: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        return measure.reshape(self, value, tuple(dims))

    def expand(self, value: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        return measure.expand(self, value, tuple(dims))

    def shape_tensor(self, dims: Sequence[Dim]) -> ir.Value:
        """A 1-D int64 tensor that holds these sizes at run time."""
        return measure.shape_tensor(self, tuple(dims))

    def size_scalar(self, dim: Dim) -> ir.Value:
        return measure.size_scalar(self, dim)

    def range(self, start: Dim, limit: Dim) -> ir.Value:
        return self.Range(self.size_scalar(start), self.size_scalar(limit), self.constant(1))

    def slice(self, value: ir.Value, axis: int, start: Dim, end: Dim) -> ir.Value:
        if start == 0 and end == facts.shape(value)[axis]:
            return value
        return self.Slice(value, self.shape_tensor([start]), self.shape_tensor([end]), [axis % facts.rank(value)])
