"""Builds the nodes of one expansion, in spellings that hold at every opset from 11."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

Operand = ir.Value | float | int | Sequence[int] | None


class KernelLimit(Exception):
    """A node is outside what its CUDA kernel accepts."""


class ExpansionBuilder:
    def __init__(self, node: ir.Node, opset: int, prefix: str) -> None:
        self.node = node
        self.attributes = node.attributes
        self.nodes: list[ir.Node] = []
        self._opset = opset
        self._prefix = prefix

    def __call__(self, op_type: str, *operands: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        """Adds a node. Python floats become float32 constants, and integers int64 ones."""
        if op_type in ("Squeeze", "Unsqueeze") and self._opset < 13:
            operands, attributes = operands[:1], {"axes": operands[1]}
        inputs = [v if v is None or isinstance(v, ir.Value) else self._constant(v) for v in operands]
        name = f"{self._prefix}:{len(self.nodes)}"
        self.nodes.append(ir.node(op_type, inputs, attributes, domain=domain, name=name, outputs=[ir.Value(name=name)]))
        return self.nodes[-1].outputs[0]

    def optional(self, slot: int) -> ir.Value | None:
        return self.node.inputs[slot] if slot < len(self.node.inputs) else None

    def input(self, slot: int) -> ir.Value:
        value = self.optional(slot)
        if value is None:
            raise self._limit(f"needs input {slot}")
        return value

    def integer(self, name: str) -> int:
        """A required attribute."""
        value = self.attributes.get_int(name)
        if value is None:
            raise self._limit(f"needs the attribute {name}")
        return value

    def need(self, condition: object, limit: str) -> None:
        if not condition:
            raise self._limit(limit)

    def need_rank(self, value: ir.Value, *ranks: int) -> None:
        self.need(value.shape is None or len(value.shape) in ranks, f"needs rank {' or '.join(map(str, ranks))}")

    def checked(self, value: ir.Value, condition: ir.Value, limit: str) -> ir.Value:
        """The value, but the run fails unless all of `condition` holds. The runtime's message names the limit."""
        broken = self("ReduceMax", self.cast(self("Not", condition), ir.DataType.INT32), keepdims=0)
        shape = self("Gather", self("Unsqueeze", self("Shape", value), [0]), broken)
        self.nodes[-1].name = f"{self._limit(limit)} ({shape.name})"
        return self("Reshape", value, shape)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self("Cast", value, to=int(dtype))

    def wide(self, value: ir.Value) -> ir.Value:
        """In float32, which the kernels accumulate in."""
        return self.cast(value, ir.DataType.FLOAT)

    def narrow(self, value: ir.Value) -> ir.Value:
        """In the type of the node's first input, which its first output shares."""
        dtype = self.input(0).dtype or self.node.outputs[0].dtype
        if dtype is None and self._opset >= 15:
            return self("CastLike", value, self.input(0))
        return self.cast(value, dtype or ir.DataType.FLOAT)

    def plus(self, value: ir.Value, addend: ir.Value | None) -> ir.Value:
        return value if addend is None else self("Add", value, self.wide(addend))

    def sizes(self, value: ir.Value, *axes: int) -> ir.Value:
        return self("Gather", self("Shape", value), axes)

    def join(self, *parts: Operand) -> ir.Value:
        return self("Concat", *parts, axis=0)

    def columns(self, value: ir.Value, start: Operand, end: Operand) -> ir.Value:
        return self("Slice", value, start, end, [-1])

    def standardized(self, value: ir.Value, axes: list[int]) -> ir.Value:
        """With mean 0 and variance 1 over the axes, given the node's epsilon."""
        centred = self("Sub", value, self._mean(value, axes))
        variance = self._mean(self("Mul", centred, centred), axes)
        return self("Div", centred, self("Sqrt", self("Add", variance, self.attributes.get_float("epsilon", 1e-5))))

    def gelu(self, value: ir.Value) -> ir.Value:
        return self("Mul", self("Mul", value, 0.5), self("Add", self("Erf", self("Div", value, math.sqrt(2))), 1.0))

    def _mean(self, value: ir.Value, axes: list[int]) -> ir.Value:
        return self("ReduceMean", value, axes) if self._opset >= 18 else self("ReduceMean", value, axes=axes)

    def _constant(self, value: float | Sequence[int]) -> ir.Value:
        return self("Constant", value=ir.tensor(np.array(value, np.float32 if isinstance(value, float) else np.int64)))

    def _limit(self, limit: str) -> KernelLimit:
        return KernelLimit(f"on CUDA, {self.node.op_type} {self.node.name or self.node.outputs[0].name!r} {limit}")


def stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def size(value: ir.Value, axis: int) -> int | None:
    """The size of an axis, where the model states it."""
    tensor = stored(value)
    shape = value.shape if tensor is None else tensor.shape
    dim = shape[axis] if shape is not None and -len(shape) <= axis < len(shape) else None
    return dim if isinstance(dim, int) else None
