"""What one element of a tensor is, at every position and for all sizes.

Masks and index tensors are made of ranges, comparisons and selections. Following one symbolic position back through
them gives a number, a polynomial in the position, or an element of a tensor that only the run knows. Where the answer
depends on a comparison or on an unknown bit, both cases are followed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from . import facts
from .dims import Dim, Poly, is_static
from .evaluate import MOVEMENT
from .infer.movement import slice_position
from .nodes import Refusal, attribute, maker_of, need, op, operands, optional
from .ops import COMPARISONS, RESHAPES
from .positions import Index, Place, Positions

Element: TypeAlias = int | float | Poly | Place
Question: TypeAlias = Poly | Place  # "is it at least 0?" or "is this bit set?"

MAX_CASES = 64
MAX_DEPTH = 80  # nodes
_MAX_BANDS = 4  # diagonal bands of a stored mask
_EXACT = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT, ir.DataType.DOUBLE)  # types that hold a position
_COMPUTED: dict[str, Callable] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg, "Cast": lambda x: x,
    "And": operator.and_, "Or": operator.or_, "Xor": operator.xor, "Not": lambda x: 1 - x,
}  # fmt: skip
_DECIDED = COMPARISONS | {"Abs", "Min", "Max"}


class _Undecided(Exception):
    def __init__(self, question: Question) -> None:
        self.question = question


def cases(place: Place, positions: Positions, bits: Collection[ir.Value] = ()) -> Iterator[tuple[Hypothesis, Element]]:
    """Each case with the element in it. `bits` are tensors that hold only 0 and 1, whatever their type."""
    pending: list[dict[Question, bool]] = [{}]
    for _ in range(2 * MAX_CASES):
        if not pending:
            return
        case = Hypothesis(positions, pending.pop(), bits)
        try:
            yield case, case.element(*place)
        except _Undecided as undecided:
            pending += [{**case.answers, undecided.question: answer} for answer in (False, True)]
    raise Refusal("there are too many cases")


def source_of(place: Place, positions: Positions) -> Place:
    """Where a gathered element comes from, if that needs no case distinction."""
    try:
        source = Hypothesis(positions, {}).source(*place)
    except _Undecided:
        source = None
    if source is None:
        raise Refusal("the indices have no simple form")
    return source


def origin_of(place: Place, positions: Positions) -> Place:
    """The same, through every operator that only moves or repeats data."""
    while (node := place.value.producer()) is not None:
        if op(node) == "Expand":
            place = place_in(operands(node)[0], place, positions)
        elif op(node) in {*MOVEMENT, "ScatterND", "ScatterElements"}:
            place = source_of(place, positions)
        else:
            break
    return place


def place_in(operand: ir.Value, result: Place, positions: Positions) -> Place:
    """The element of an operand that is broadcast to this one."""
    skipped = len(result.at) - facts.rank(operand)
    full = facts.shape(result.value)[skipped:]
    return Place(operand, tuple(map(positions.within, result.at[skipped:], facts.shape(operand), full)))


def addressed(indices: ir.Value, positions: Positions) -> Index:
    """The position that each row of a ScatterND's indices names, if that needs no case distinction."""
    try:
        return Hypothesis(positions, {}).addressed(indices, positions.index)
    except _Undecided:
        raise Refusal("the indices have no simple form") from None


class Hypothesis:
    def __init__(self, positions: Positions, answers: dict[Question, bool], bits: Collection[ir.Value] = ()) -> None:
        self.positions = positions
        self.answers = answers
        self._bits = bits
        self._known: dict[Place, Element] = {}
        self._depth = 0

    @property
    def claims(self) -> list[Dim]:
        """Numbers that are at least 0 in this case."""
        return [known if yes else -known - 1 for known, yes in self.answers.items() if isinstance(known, Poly)]

    def verdict(self, question: Question | int) -> bool | None:
        """The answer that this case implies, if it implies one."""
        if isinstance(question, Place):
            return self.answers.get(question)
        for answer, claim in ((True, question), (False, -question - 1)):
            if any(self.positions.is_nonnegative(claim - known) for known in (0, *self.claims)):
                return answer
        return None

    def _ask(self, question: Question | int) -> bool:
        if (answer := self.verdict(question)) is None:
            assert not isinstance(question, int)
            raise _Undecided(question)
        return answer

    def element(self, value: ir.Value, index: Index) -> Element:
        place = Place(value, index)
        if place not in self._known:
            self._depth += 1
            try:
                need(self._depth < MAX_DEPTH, "too deep")
                found = self._follow(value, index)
            except Refusal:
                found = place
            self._depth -= 1
            if found is place and (facts.fact(value).dtype == ir.DataType.BOOL or value in self._bits):
                found = int(self._ask(place))
            self._known[place] = found
        return self._known[place]

    def _follow(self, value: ir.Value, index: Index) -> Element:
        known, node = facts.fact(value), value.producer()
        if known.contents is not None and is_static(index):
            place = tuple(map(facts.static, index))
            need(all(-size <= at < size for at, size in zip(place, known.contents.shape)), "an index is out of range")
            entry = known.contents.item(place)
            if entry is not None:
                return self.positions.sizes.resolve(entry)
        if known.tensor is not None:
            return self._stored(value, index)
        if node is None:
            raise Refusal("only the run knows an input")
        name, inputs = op(node), operands(node)
        if name == "Range":
            start, step = (self._integer(inputs[which], (0,) * facts.rank(inputs[which])) for which in (0, 2))
            return start + index[0] * step
        if name == "ConstantOfShape":
            return 0 if (fill := attribute(node, "value")) is None else _plain(fill.numpy().item())
        if name == "Trilu":
            diagonal = 0 if optional(node, 1) is None else facts.contents(inputs[1])[0]
            above = index[-1] - index[-2] - diagonal
            return self.element(inputs[0], index) if self._ask(above if attribute(node, "upper", 1) else -above) else 0
        if name == "Where":
            return self._broadcast(inputs[1 if self._number(inputs[0], value, index) else 2], value, index)
        if name == "Expand":
            return self._broadcast(inputs[0], value, index)
        if (source := self.source(value, index)) is not None:
            return self.element(*source)
        return self._computed(node, value, index)

    def source(self, value: ir.Value, index: Index) -> Place | None:
        """Where an operator that only moves data takes the element from."""
        node = maker_of(value)
        name, inputs = op(node), operands(node)
        if name in RESHAPES or name == "Identity":
            return Place(inputs[0], self.positions.reshaped(index, facts.shape(value), facts.shape(inputs[0])))
        if name == "Transpose":
            return Place(inputs[0], tuple(index[axis] for axis in np.argsort(facts.permutation(node))))
        if name == "Slice":
            return Place(inputs[0], self._sliced(node, index))
        if name == "GatherND":
            need(not attribute(node, "batch_dims", 0), "batch axes are not followed")
            outer = facts.rank(inputs[1]) - 1
            return Place(inputs[0], (*self.addressed(inputs[1], index[:outer]), *index[outer:]))
        if name in ("ScatterND", "ScatterElements"):
            return self._scattered(node, index)
        if name not in ("Concat", "Split", "Gather", "GatherElements"):
            return None
        axis = facts.axis_of(node, 0)
        if name == "Gather":
            end = axis + facts.rank(inputs[1])
            position = self._position(inputs[1], index[axis:end], facts.shape(inputs[0])[axis])
            return Place(inputs[0], (*index[:axis], position, *index[end:]))
        data, entry = inputs[0], index[axis]
        if name == "Split":
            entry += sum(facts.shape(part)[axis] for part in node.outputs[: value.index()])
        elif name == "Concat":
            for count, data in enumerate(inputs, 1):
                if count == len(inputs) or self._ask(facts.shape(data)[axis] - 1 - entry):
                    break
                entry -= facts.shape(data)[axis]
        else:
            entry = self._position(inputs[1], index)
        return Place(data, (*index[:axis], entry, *index[axis + 1 :]))

    def _scattered(self, node: ir.Node, index: Index) -> Place:
        """Of a scatter that replaces whole slices along one axis, at fixed positions."""
        data, indices, updates = operands(node)
        is_by_element = op(node) == "ScatterElements"
        axis, dims = facts.axis_of(node, 0), facts.shape(updates)
        need(attribute(node, "reduction", "none") == "none", "the updates are combined with the data")
        need(is_by_element or facts.shape(indices)[1:] == (1,), "several axes are indexed")
        need(
            (*dims[:axis], facts.shape(data)[axis], *dims[axis + 1 :]) == facts.shape(data),
            "slices are replaced in part",
        )
        for update in reversed(range(facts.static(dims[axis]))):
            at = (*index[:axis], update, *index[axis + 1 :])
            if facts.static(self._position(indices, at if is_by_element else (update, 0))) == facts.static(index[axis]):
                return Place(updates, at)
        return Place(data, index)

    def addressed(self, indices: ir.Value, outer: Index) -> Index:
        """The position that one row of a GatherND's or ScatterND's indices names."""
        return tuple(self._position(indices, (*outer, axis)) for axis in range(facts.width(indices)))

    def _sliced(self, node: ir.Node, index: Index) -> Index:
        starts, dims, result = facts.contents(node.inputs[1]), facts.shape(operands(node)[0]), list(index)
        for axis, start, step in zip(facts.sliced_axes(node), starts, facts.slice_steps(node)):
            need(step > 0, "a backward slice is not followed")
            result[axis] = slice_position(self.positions.sizes, start, dims[axis]) + index[axis] * step
        return tuple(result)

    def _broadcast(self, operand: ir.Value, result: ir.Value, index: Index) -> Element:
        return self.element(*place_in(operand, Place(result, index), self.positions))

    def _number(self, operand: ir.Value, result: ir.Value, index: Index) -> Dim | float:
        found = self._broadcast(operand, result, index)
        if isinstance(found, Place):
            raise Refusal("only the run knows the element")
        return found

    def _integer(self, value: ir.Value, index: Index) -> Dim:
        return _whole(self._number(value, value, index))

    def _position(self, indices: ir.Value, index: Index, size: Dim | None = None) -> Dim:
        position = self._integer(indices, index)
        if size is not None and isinstance(position, int) and position < 0:
            return size + position
        need(self.positions.is_nonnegative(position), "an index may count from the end")
        return position

    def _computed(self, node: ir.Node, value: ir.Value, index: Index) -> Element:
        name, dtype = op(node), facts.dtype(value)
        need(name in _COMPUTED or name in _DECIDED, "the operator is not followed")
        args = [self._number(operand, value, index) for operand in operands(node)]
        if name in COMPARISONS:
            a, b = args[::-1] if name.startswith("Greater") else args
            if name == "Equal":
                return int(self._at_most(a, b) and self._at_most(b, a))
            return int(self._at_most(a, b) if name.endswith("Equal") else not self._at_most(b, a))
        if name == "Cast" and dtype == ir.DataType.BOOL:
            return int(not (self._at_most(args[0], 0) and self._at_most(0, args[0])))
        if name in ("Min", "Max"):
            return functools.reduce(lambda a, b: a if self._at_most(a, b) == (name == "Min") else b, args)
        if name == "Abs":
            return args[0] if self._at_most(0, args[0]) else -args[0]
        if any(isinstance(arg, Poly) for arg in args):
            need(dtype in _EXACT, "the type cannot hold every position")
            return _COMPUTED[name](*map(_whole, args))
        with np.errstate(all="ignore"):
            result = np.asarray(_COMPUTED[name](*args)).astype(dtype.numpy()).item()
        need(result == result, "not a number")
        return _plain(result)

    def _at_most(self, a: Dim | float, b: Dim | float) -> bool:
        if isinstance(a, Poly) or isinstance(b, Poly):
            return self._ask(_whole(b) - _whole(a))
        return a <= b

    def _stored(self, value: ir.Value, index: Index) -> Element:
        """A stored table is understood if it is uniform, counts along one axis, or is made of diagonal bands."""
        need(facts.dtype(value) != ir.DataType.STRING and 0 not in facts.shape(value), "no numbers")
        picked = tuple(entry if isinstance(entry, int) else slice(None) for entry in index)
        for entry, dim in zip(index, facts.shape(value)):
            need(isinstance(entry, Poly) or entry < facts.static(dim), "outside")
        table, variables = np.asarray(facts.array(value)[picked]), [entry for entry in index if isinstance(entry, Poly)]
        for axis in reversed(range(table.ndim)):
            if (table == (first := np.take(table, [0], axis))).all():
                table = first.squeeze(axis)
                del variables[axis]
        if table.ndim == 0:
            return _plain(table.item())
        if table.ndim == 1 and table.dtype.kind == "i" and len(set(np.diff(table))) == 1:
            return int(table[0]) + variables[0] * int(table[1] - table[0])
        need(table.ndim == 2 and (table[1:, 1:] == table[:-1, :-1]).all(), "the table has no simple form")
        diagonals = np.concatenate([table[:0:-1, 0], table[0]])
        edges = np.flatnonzero(diagonals[1:] != diagonals[:-1]).tolist()
        need(len(edges) < _MAX_BANDS, "the table has no simple form")
        diagonal = variables[1] - variables[0] + len(table) - 1
        return _plain(diagonals[next((edge for edge in edges if self._ask(edge - diagonal)), -1)].item())


def _plain(number: float) -> float:
    return int(number) if isinstance(number, bool) else number


def _whole(number: Dim | float) -> Dim:
    if isinstance(number, float):
        need(number.is_integer(), "a position meets a fraction")
        return int(number)
    return number
