"""A region as a function that NumPy can evaluate, in float64, at any batch size and length."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.dims import Dim, Shape, as_atom, atoms_of, substitute
from ...graph.evaluate import evaluate
from ...graph.nodes import attribute, both_orders, need, op
from .region import MOVES, Region, is_known_size
from .repeats import without_repeats

_END = 10**9  # a bound that stands for "to the end"


@dataclass(frozen=True)
class Operand:
    """A leaf, times a number and times constants that hold a number for each head. All are named by their indices."""

    leaf: int
    scale: float = 1.0
    vectors: tuple[int, ...] = ()


def _pad(_: ir.Node, x: np.ndarray, pads: np.ndarray, fill: Any = None, axes: Any = None) -> np.ndarray:
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    x = x[tuple(slice(max(-before, 0), size + min(after, 0)) for (before, after), size in zip(widths, x.shape))]
    return np.pad(x, np.maximum(widths, 0), constant_values=0 if fill is None else fill.item())


def _cumsum(node: ir.Node, x: np.ndarray, axis: np.ndarray) -> np.ndarray:
    flipped = axis.item() if attribute(node, "reverse") else ()
    total = np.flip(np.cumsum(np.flip(x, flipped), axis.item()), flipped)
    return total - x if attribute(node, "exclusive") else total


def _scatter_elements(node: ir.Node, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    index: list[Any] = list(np.indices(indices.shape, sparse=True))
    index[attribute(node, "axis", 0)] = indices
    result = x.copy()
    result[tuple(index)] = updates
    return result


# Beside those that constant folding knows.
_EVALUATORS: dict[str, Callable[..., Any]] = {
    "CumSum": _cumsum,
    "Einsum": lambda node, *xs: np.einsum(attribute(node, "equation"), *xs),
    "Pad": _pad,
    "ScatterElements": _scatter_elements,
    "Shape": lambda node, x: np.array(x.shape[attribute(node, "start", 0) : attribute(node, "end")], np.int64),
    "Size": lambda _, x: np.array(x.size),
}


class Formula:
    """The constants of the heads are variables too, so all layers of a model have one `fingerprint`."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.shapes = [facts.shape(leaf) for leaf in region.leaves]
        self.vectors: list[ir.Value] = []
        self.operands = self._read_operands()
        self.batch = max(self.shapes, key=len, default=(1,))[0]
        sizes = [facts.contents(node.outputs[0]) for node in region.nodes if is_known_size(node)]
        atoms = {atom.dim for dims in (*self.shapes, *sizes) for dim in dims for atom in atoms_of(dim)}
        others = atoms - {self.batch}
        apart = len(others) <= 1 and (isinstance(self.batch, int) or self.batch in atoms)
        need(apart, f"its sizes are not just one batch size and one length: {', '.join(sorted(map(str, atoms)))}")
        self.length: Dim | None = others.pop() if others else None
        """None where it is fixed."""

    def _read_operands(self) -> list[Operand]:
        """Each leaf, and each multiple of it that the region forms."""
        found = {leaf: Operand(index) for index, leaf in enumerate(self.region.leaves)}
        for node in self.region.nodes:
            name, result = op(node), node.outputs[0]
            if (name in MOVES or name == "Neg") and (first := node.inputs[0]) in found:
                found[result] = replace(found[first], scale=-found[first].scale) if name == "Neg" else found[first]
            for x, factor in both_orders(node)[: 1 + (name == "Mul")] if name in ("Mul", "Div") else ():
                if x not in found or not facts.is_constant(factor):
                    continue
                small = without_repeats(facts.array(factor))
                if small.size == 1 and (number := float(small.item())):
                    found[result] = replace(found[x], scale=found[x].scale * (number if name == "Mul" else 1 / number))
                elif name == "Mul" and small.size == max(small.shape, default=0) > 1:
                    self.vectors += [] if factor in self.vectors else [factor]
                    found[result] = replace(found[x], vectors=(*found[x].vectors, self.vectors.index(factor)))
        return list(dict.fromkeys(found.values()))

    def vector(self, index: int) -> np.ndarray:
        return without_repeats(facts.array(self.vectors[index]))

    def sized(self, dims: Sequence[Dim], batch: int, length: int) -> tuple[int, ...]:
        sizes = {
            atom: size for dim, size in ((self.batch, batch), (self.length, length)) if (atom := as_atom(dim or 0))
        }
        return tuple(facts.static(substitute(dim, sizes)) for dim in dims)

    def fingerprint(self) -> bytes:
        def pattern(dims: Shape) -> object:
            return self.sized(dims, 1009, 1013)

        names: dict[ir.Value | None, object] = {None: None}
        names |= {leaf: (index, pattern(facts.shape(leaf))) for index, leaf in enumerate(self.region.leaves)}
        names |= {v: ("vector", i, facts.shape(v), self.vector(i).shape) for i, v in enumerate(self.vectors)}
        digest = hashlib.sha256()
        for place, node in enumerate(self.region.nodes):
            for value in () if is_known_size(node) else node.inputs:
                if value not in names:
                    data = facts.array(value)
                    names[value] = (data.dtype.name, data.shape, hashlib.sha256(data.tobytes()).digest())
            if is_known_size(node):
                read: object = pattern(tuple(facts.contents(node.outputs[0])))
            else:
                read = [names[value] for value in node.inputs]
            settings = [(name, _plain(found.value)) for name, found in node.attributes.items()]
            digest.update(repr((op(node), read, settings)).encode())
            names |= {value: (place, index, "made") for index, value in enumerate(node.outputs)}
        digest.update(repr([names[value] for value in self.region.results]).encode())
        return digest.digest()

    def landmarks(self) -> tuple[int, int, list[int]]:
        """The length of a chunk (or 0), the largest number that a position or size meets, and those it may equal."""
        periods, marks = [0], [0]
        equals: list[int] = []
        for node in self.region.nodes:
            if op(node) in ("Concat", "Expand", "Reshape") or is_known_size(node):
                continue  # these name widths
            for value in filter(facts.is_constant, node.inputs):
                data = facts.array(value)
                numbers = np.abs(data[np.abs(data) < _END]).tolist() if data.dtype.kind == "i" else []
                marks += numbers if value in self.vectors else [*numbers, *data.shape]
                periods += numbers if op(node) in ("Div", "Mod") else []
                equals += numbers if op(node) == "Equal" else []
        return max(periods), max(marks), equals

    def __call__(
        self, leaves: Sequence[np.ndarray], vectors: Sequence[np.ndarray], batch: int, length: int
    ) -> list[np.ndarray] | None:
        """The output and the last state; None if the nodes would fail at these sizes."""
        known: dict[ir.Value | None, Any] = {None: None, **dict(zip(self.region.leaves, leaves))}
        known |= {value: np.broadcast_to(data, facts.array(value).shape) for value, data in zip(self.vectors, vectors)}
        last_reader = {value: node for node in self.region.nodes for value in node.inputs if value is not None}
        for node in self.region.nodes:
            if is_known_size(node):
                sizes = np.array(self.sized(facts.contents(node.outputs[0]), batch, length), np.int64)
                known[node.outputs[0]] = sizes.reshape(self.sized(facts.shape(node.outputs[0]), batch, length))
                continue
            inputs = [known[value] if value in known else _widened(facts.array(value)) for value in node.inputs]
            try:
                known.update(zip(node.outputs, run_node(node, inputs)))
            except (ValueError, IndexError):
                return None
            for value in node.inputs:
                if value is not None and last_reader[value] is node and value not in self.region.results:
                    known.pop(value, None)
        return [known[value] for value in self.region.results]


def _plain(setting: object) -> object:
    return setting.numpy().tolist() if isinstance(setting, ir.TensorProtocol) else setting


def _widened(data: np.ndarray) -> np.ndarray:
    return data if data.dtype.kind in "biu" else data.astype(np.float64)


def run_node(node: ir.Node, inputs: list[Any]) -> list[np.ndarray]:
    if op(node) in _EVALUATORS:
        with np.errstate(all="ignore"):
            return [_EVALUATORS[op(node)](node, *inputs)]
    result = node.outputs[0]
    return evaluate(node, inputs, np.dtype(np.float64) if facts.is_float(result) else facts.dtype(result).numpy())
