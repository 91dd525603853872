"""The part of a decoder that reads no token: positions, RoPE angles, masks and biases. NumPy can evaluate it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.dims import Atom, Dim, as_atom, estimate
from ...graph.evaluate import FOLDABLE, evaluate
from ...graph.nodes import Refusal, attribute, describe, need, op
from ...storage import subgraphs
from .editor import Editor

_ROUNDING = 1e-6


class Positional:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.values = {value for value in (editor.mask, editor.position_ids) if value is not None}
        self.of_position_ids = self.values - {editor.mask}
        self.of_cache_length = self.values - {editor.position_ids}
        """Those that count the cache's slots or read the mask. In a padded batch, a slot is not a position."""
        for node in editor.graph:
            self._classify(node)

    def _classify(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None and not facts.is_fixed(value)]
        measures = op(node) in ("Shape", "Size")
        if not inputs or any(subgraphs(node)) or not (measures or self.values.issuperset(inputs)):
            return
        for value in node.outputs:
            if (sizes := facts.known_contents(value)) is not None:
                if any(self._size(size, 0, 1) != self._size(size, 1 << 30, 1) for size in sizes):
                    self.of_cache_length.add(value)
            elif measures:
                continue
            else:
                for group in (self.of_position_ids, self.of_cache_length):
                    if not group.isdisjoint(inputs):
                        group.add(value)
            self.values.add(value)

    def uses(self) -> Iterator[tuple[ir.Node, int, ir.Value]]:
        """Each place where the work on tokens reads one of the values, in the order of the graph."""
        for node in list(self._editor.graph.all_nodes()):
            if node.outputs[0] not in self.values:
                yield from ((node, slot, value) for slot, value in enumerate(node.inputs) if value in self.values)

    def _size(self, dim: Dim, past: int, length: int) -> int | None:
        editor = self._editor
        given = [(editor.length, length), *((facts.shape(cache)[2], past) for cache in editor.pasts)]
        given += [(facts.shape(editor.mask)[1], past + length)] if editor.mask else []
        given += [(facts.shape(editor.position_ids)[1], length)] if editor.position_ids else []
        given += [(dims[0], 1) for value in editor.graph.inputs if (dims := facts.fact(value).shape)]
        atoms: dict[Atom, int] = {atom: size for known, size in given if (atom := as_atom(known))}
        return estimate(dim, atoms)

    def at(self, value: ir.Value, past: int, length: int) -> np.ndarray:
        """The value for one unpadded row. Raises Refusal where the graph would fail, or cannot be evaluated."""
        editor = self._editor
        known = {editor.mask: np.ones((1, past + length)), editor.position_ids: np.arange(past, past + length)[None]}
        known = {name: array.astype(facts.dtype(name).numpy()) for name, array in known.items() if name is not None}

        def array_of(wanted: ir.Value) -> np.ndarray:
            if wanted not in known:
                known[wanted] = computed(wanted)
            return known[wanted]

        def computed(wanted: ir.Value) -> np.ndarray:
            if facts.is_constant(wanted):
                return facts.array(wanted)
            dtype, node = facts.dtype(wanted).numpy(), wanted.producer()
            if (sizes := facts.known_contents(wanted)) is not None:
                numbers = [self._size(size, past, length) for size in sizes]
                need(None not in numbers, f"{describe(wanted)} holds a size that only the run decides")
                return np.array(numbers, dtype).reshape([facts.static(dim) for dim in facts.shape(wanted)])
            assert node is not None
            arrays = [None if item is None else array_of(item) for item in node.inputs]
            try:
                return _evaluated(node, arrays, dtype)[wanted.index() or 0]
            except (ValueError, IndexError) as error:
                raise Refusal(f"{describe(node)} fails at position {past + length - 1}") from error

        found = array_of(value)
        expected = [self._size(dim, past, length) for dim in facts.shape(value)]
        fits = all(size in (None, actual) for size, actual in zip(expected, found.shape)) and found.size
        need(fits, f"{describe(value)} is too short at position {past + length - 1}")
        return found

    def _works(self, value: ir.Value, tokens: int) -> bool:
        try:
            self.at(value, tokens - 1, 1)
        except Refusal:
            return False
        return True

    def longest(self, limit: int) -> int:
        """How many tokens the graph's own tables cover, up to `limit`."""
        for value in dict.fromkeys(value for _, _, value in self.uses()):
            if not self._works(value, limit) and self._works(value, 1):
                limit = bisect_left(range(1, limit), True, key=lambda tokens: not self._works(value, tokens))
        return limit

    def changes_beyond(self, tokens: int) -> bool:
        """Whether a token's angles change once its text has more than so many tokens."""
        if any(op(node) == "If" for node in self._editor.graph):
            return True  # between two tables, most likely
        for value in dict.fromkeys(value for _, _, value in self.uses() if facts.is_float(value)):
            dims = facts.shape(value)
            if dims.count(self._editor.length) == 1 and self._works(value, tokens + 2):
                alone, followed = self.at(value, tokens - 1, 1), self.at(value, tokens - 1, 3)
                first = followed.take([0], dims.index(self._editor.length))
                if alone.shape == first.shape and not np.allclose(alone, first, rtol=_ROUNDING, atol=_ROUNDING):
                    return True
        return False

    def table(self, value: ir.Value, context: int) -> np.ndarray:
        """The value for each position, with that axis first, if it depends on nothing but a token's position.

        LongRoPE and dynamic NTK scaling do not: they change all angles once a text is long.
        """
        dims = facts.shape(value)
        need(dims.count(self._editor.length) == 1, f"{describe(value)} does not hold one entry for each new token")
        axis = dims.index(self._editor.length)
        whole = np.moveaxis(self.at(value, 0, context), axis, 0)
        for past, length in spans(context):
            part, expected = np.moveaxis(self.at(value, past, length), axis, 0), whole[past : past + length]
            same = part.shape == expected.shape and np.allclose(part, expected, rtol=_ROUNDING, atol=_ROUNDING)
            need(same, f"{describe(value)} depends on the length of the text")
        return whole


def spans(context: int) -> list[tuple[int, int]]:
    """Pasts and lengths from one end of the context to the other."""
    wanted = [(0, 1), (0, 7), (1, 1), (5, 3), (context // 2, 2), (context - 1, 1)]
    return [(past, length) for past, length in wanted if past + length <= context]


def _evaluated(node: ir.Node, arrays: list[np.ndarray | None], dtype: np.dtype) -> list[np.ndarray]:
    if op(node) == "CumSum" and not attribute(node, "exclusive", 0) and not attribute(node, "reverse", 0):
        return [np.cumsum(np.asarray(arrays[0]), np.asarray(arrays[1]).item(), dtype)]
    need(op(node) in FOLDABLE, f"{describe(node)} cannot be evaluated ahead of the run")
    return evaluate(node, arrays, dtype)
