"""One attention block as the graph computes it, whatever its layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ...analysis.operands import scaled
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim, Shape, product
from ...graph.nodes import Refusal, describe, op, operands
from ...graph.ops import LAYOUT
from ...graph.view import MAX_CHAIN, Factor, View, build


@dataclass(frozen=True)
class Adjustment:
    """One thing that happens to the scores or the probabilities."""

    # Add, Sub, Mul, Div or Max; or "keep" and "drop", which write `number` where the operand is false, or true.
    kind: str
    operand: View | None = None  # (rows..., keys)
    number: float = 0.0


@dataclass
class Block:
    """A row is one query of one head. Every view has all the rows, with stride 0 where rows share their data."""

    query: View  # (rows..., size)
    key: View  # (rows..., keys, size)
    value: View  # (rows..., keys, value size)
    dtype: ir.DataType  # the wider type of the two products: a deliberate float32 step stays
    scale: float
    softcap: float = 0.0
    adjustments: list[Adjustment] = field(default_factory=list)
    factors: list[Adjustment] = field(default_factory=list)  # what happens to the probabilities
    guarded: bool = False  # a row whose scores are all -inf gives zeros
    seen: View | None = None  # (rows..., keys): where this is 0 the bias counts as -inf, and the block is guarded
    sink: View | None = None  # (rows..., keys): the score of one more key, whose value is 0

    @property
    def rows(self) -> Shape:
        return self.query.shape[:-1]


def read_operand(g: Builder, value: ir.Value, *, scalable: bool = True) -> tuple[View, float]:
    """A tensor as a view of the one that it rearranges, repeats or widens, and the factor that it was scaled by."""
    chain, factors = [value], {}
    while len(chain) <= MAX_CHAIN and (node := chain[0].producer()) is not None:
        if scalable and (found := scaled(chain[0])) is not None:
            source, factors[chain[0]] = found
        elif op(node) in LAYOUT or op(node) == "Expand":
            source = operands(node)[0]
        elif op(node) == "Cast" and _widens(node):
            source, factors[chain[0]] = operands(node)[0], 1.0
        else:
            break
        if facts.fact(source).shape is None:
            break
        chain.insert(0, source)
    view, scale = View.of(chain[0]), 1.0
    for step in chain[1:]:
        if step in factors:
            scale *= factors[step]
        elif (moved := view.through(step, g.sizes)) is not None:
            view = moved
        else:
            view, scale = View.of(step), 1.0
    return view, scale


def _widens(cast: ir.Node) -> bool:
    return facts.fact(cast.inputs[0]).dtype in facts.HALF_TYPES and facts.dtype(cast.outputs[0]) == ir.DataType.FLOAT


def reshaped(view: View, dims: Sequence[Dim]) -> View:
    if (found := view.reshaped(dims)) is None:
        raise Refusal("its operands split the heads in different ways")
    return found


def broadcast(g: Builder, view: View, dims: Sequence[Dim]) -> View:
    """Where only the run decides whether an axis is 1, as with inputs whose sizes have no names, it is expanded."""
    if (spread := spread_over(g, view, dims)) is not None:
        return spread
    full = dims[len(dims) - len(view.axes) :]
    wanted = [1 if have == 1 else want for have, want in zip(view.shape, full)]
    if len(full) == len(view.axes):
        value = g.expand(build(g, view), wanted)
        if facts.shape(value) != tuple(wanted):  # the original shows that they are equal, but the facts do not
            value = g.Reshape(value, g.shape_tensor(wanted))
        if spread := View.of(value).expanded(dims):
            return spread
    raise Refusal(f"the shape of {describe(view.source)} does not fit the scores")


def spread_over(g: Builder, view: View, dims: Sequence[Dim]) -> View | None:
    """The view, repeated to `dims`. For a batch that may be larger than its own, its source is expanded."""
    if (spread := view.expanded(dims)) is not None:
        return spread
    if len(dims) != len(view.axes) or len(view.axes[0]) != 1 or view.offset != 0:
        return None
    (size, stride), source = view.axes[0][0], view.source
    if stride != 0:
        if (size, stride) != (facts.shape(source)[0], product(facts.shape(source)[1:])):
            return None
        source = g.expand(source, (dims[0], *facts.shape(source)[1:]))
        if facts.shape(source)[0] != dims[0]:
            return None
    return View(source, ((Factor(dims[0], stride),), *view.axes[1:])).expanded(dims) if dims[0] != 1 else None


def for_each_query(g: Builder, view: View, rows: Shape) -> View:
    """Keys or values (..., keys, size), which the rows of the last axis share."""
    spread = broadcast(g, view, (*rows[:-1], *view.shape[-2:]))
    return broadcast(g, spread.with_axes([*spread.axes[:-2], (), *spread.axes[-2:]]), (*rows, *view.shape[-2:]))
