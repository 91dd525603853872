"""What one element of a tensor is, as an expression."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from ...graph.dims import Atom, Dim, Poly
from ...graph.nodes import Refusal, describe
from .slots import channels_in


@dataclass(eq=False)
class Read:
    """An element that is followed no further."""

    value: ir.Value
    offset: Dim
    obstacle: str = ""

    @cached_property
    def channels(self) -> frozenset[Atom]:
        return channels_in(self.offset)


@dataclass(eq=False)
class Apply:
    """An element-wise operator, with the attributes of `node`."""

    name: str
    args: tuple[Term | None, ...]
    node: ir.Node

    @cached_property
    def channels(self) -> frozenset[Atom]:
        return frozenset().union(*map(channels_of, self.args))


@dataclass(eq=False)
class Total:
    """The sum over a channel."""

    channel: Atom
    term: Term
    node: ir.Node

    @cached_property
    def channels(self) -> frozenset[Atom]:
        return channels_of(self.term) - {self.channel}


# An array is a number, or one number for each expert that the slot may have. A polynomial is a position or a count.
Term: TypeAlias = np.ndarray | Poly | Read | Apply | Total


def channels_of(term: Term | None) -> frozenset[Atom]:
    if isinstance(term, Read | Apply | Total):
        return term.channels
    return channels_in(term) if isinstance(term, Poly) else frozenset()


def as_term(numbers: Dim | float | np.ndarray) -> Term:
    if isinstance(numbers, Poly):
        return numbers
    numbers = np.asarray(numbers)
    return np.asarray(numbers[0]) if numbers.ndim and (numbers == numbers[0]).all() else numbers


def number_in(term: Term | None) -> float | None:
    return term.item() if isinstance(term, np.ndarray) and not term.ndim else None


def whole(term: Term) -> Dim:
    """The position or the count."""
    if isinstance(term, Poly):
        return term
    if (number := number_in(term)) is None or not float(number).is_integer():
        raise Refusal(blame(term, "is no position that follows from the routing"))
    return int(number)


def operands_of(term: Term, name: str) -> list[Term]:
    """The factors of nested Muls, or the summands of nested Adds. What is the same in each channel stays whole."""
    if not isinstance(term, Apply) or not term.channels:
        return [term]
    args = [arg for arg in term.args if arg is not None]
    if term.name == name:
        return [operand for arg in args for operand in operands_of(arg, name)]
    if (term.name, name) == ("Div", "Mul") and not channels_of(args[1]):
        return [*operands_of(args[0], name), Apply("Reciprocal", (args[1],), term.node)]
    return [term]


def blame(term: Term | None, complaint: str) -> str:
    """A sentence about the node where the term stops making sense."""
    pending, seen = [term], set()
    for part in pending:
        if isinstance(part, Read) and part.obstacle and (part.channels or not channels_of(term)):
            return part.obstacle
        if id(part) not in seen:
            seen.add(id(part))
            pending += part.args if isinstance(part, Apply) else [part.term] if isinstance(part, Total) else []
    if isinstance(term, Read | Apply | Total):
        return f"{describe(term.value if isinstance(term, Read) else term.node)} {complaint}"
    return f"a number {complaint}"


def located(refusal: Refusal, value: ir.Value) -> str:
    """The reason, with the node where it arose unless it names one."""
    return str(refusal) if " '" in str(refusal) else f"at {describe(value)}, {refusal}"
