"""Takes a sum apart into what each expert adds to a token that chose it. No expert may add to any other token."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from ...graph import facts
from ...graph.dims import Dim, product
from ...graph.nodes import Refusal, attribute, describe, is_private, maker_of, need, op, operands, sole_consumer
from ...graph.ops import RESHAPES
from .arithmetic import contraction
from .dispatch import SCATTERS, RowScatter
from .routers import Router, fill_of
from .slots import OUTPUT, Slots
from .terms import Apply, Read, Term, blame, located, number_in, operands_of
from .trace import Trace


@dataclass
class Mixture:
    slots: Slots
    width: int
    terms: dict[int, Term] = field(default_factory=dict)  # by expert
    others: list[ir.Value] = field(default_factory=list)  # summands beside the experts, such as a shared one
    sums: list[ir.Value] = field(default_factory=list)  # the summands that hold experts
    is_dense: bool = False  # whether the graph computes the experts that are not chosen too

    @property
    def column(self) -> Dim:
        return self.slots.index(OUTPUT, self.width)

    @property
    def offset(self) -> Dim:
        return self.slots.token * self.width + self.column

    def likeliest(self) -> list[int]:
        """All experts, from the first that has added nothing yet."""
        return sorted(range(self.slots.router.experts), key=self.terms.__contains__)


def _size(value: ir.Value) -> Dim | None:
    return None if (dims := facts.fact(value).shape) is None else product(dims)


def _adds_up(node: ir.Node) -> bool:
    return op(node) in ("Add", "Sum", *RESHAPES) and all(
        _size(value) == _size(node.outputs[0]) for value in operands(node)[: 1 if op(node) in RESHAPES else None]
    )


def _scatters_onto(router: Router, node: ir.Node) -> bool:
    """With one slot for each token, the experts' rows are disjoint, and a scatter may overwrite and not add."""
    if op(node) not in SCATTERS:
        return False
    return router.top_k > 1 or attribute(node, "reduction") == "add" or fill_of(operands(node)[0]) == 0


def sum_goes_on(value: ir.Value) -> bool:
    """Whether the value is only a part of a longer sum, which is read as a whole."""
    while is_private(value) and (reader := sole_consumer(value)) is not None:
        if op(reader) in SCATTERS:
            return reader.inputs[0] is value
        if not _adds_up(reader):
            return False
        if op(reader) not in RESHAPES:
            return True
        value = reader.outputs[0]
    return False


def read_mixture(router: Router, result: ir.Value) -> Mixture:
    mixture = Mixture(Slots(router), facts.width(result))
    trace = Trace.of(mixture.slots)
    mixture.sums = list(_summands(mixture, result))[::-1]
    for summand in mixture.sums:
        node = maker_of(summand)
        mixture.slots.layers.add(node)
        try:
            terms = (_scattered if _scatters_onto(router, node) else _summed)(trace, mixture, node)
        except Refusal as refusal:
            raise Refusal(located(refusal, summand)) from None
        for expert, term in terms.items():
            mixture.terms[expert] = (
                Apply("Add", (mixture.terms[expert], term), node) if expert in mixture.terms else term
            )
    return mixture


def _summands(mixture: Mixture, result: ir.Value) -> Iterator[ir.Value]:
    """Those that depend on the router, from the last."""
    pending, bases = [result], set()
    while pending:
        value = pending.pop()
        if fill_of(value) == 0:
            continue
        if not mixture.slots.router.decides(value):
            mixture.others.append(value)
            continue
        node = maker_of(value)
        if _adds_up(node) and (value is result or value in bases or is_private(value)):
            mixture.slots.layers.add(node)
            pending += operands(node)[: 1 if op(node) in RESHAPES else None]
            continue
        yield value
        if _scatters_onto(mixture.slots.router, node):
            bases.add(base := operands(node)[0])
            pending.append(base)


def _scattered(trace: Trace, mixture: Mixture, node: ir.Node) -> dict[int, Term]:
    """Each row is a slot, and must go to its own token."""
    slots, router, scatter, column = trace.slots, trace.router, RowScatter.of(node), mixture.column
    need(scatter.width == mixture.width, f"{describe(node)} does not scatter whole rows")
    if scatter.rows(trace) == slots.count:
        order = slots.place if scatter.sends(trace, slots.place, column, slots.token) else slots.flat
        rows = dict.fromkeys(range(router.experts), order)
    else:
        rows = dict([scatter.owner(trace, mixture.likeliest())])
    terms = {}
    for expert, row in rows.items():
        own = trace.at(expert)
        need(scatter.sends(own, row, column, slots.token), f"{describe(node)} may add a row to another token")
        terms[expert] = scatter.update(own, row, column)
    if scatter.reduction == "add":
        return terms
    is_single = scatter.reduction == "none" and (len(rows) == 1 or router.top_k == 1)
    need(is_single, f"{describe(node)} does not add up a token's experts")
    if fill_of(operands(node)[0]) == 0:
        return terms
    return {expert: _increment(trace.at(expert), mixture, node, term) for expert, term in terms.items()}


def _increment(trace: Trace, mixture: Mixture, node: ir.Node, term: Term) -> Term:
    """What `result[rows] += ...` adds, which exporters write as a gather, an Add and a plain scatter."""
    parts, earlier = operands_of(term, "Add"), operands(node)[0]
    new = [
        part
        for part in parts
        if not (isinstance(part, Read) and (part.value, part.offset) == (earlier, mixture.offset))
    ]
    need(len(parts) == 2 and len(new) == 1, f"{describe(node)} overwrites the results of other experts")
    return new[0]


def _summed(trace: Trace, mixture: Mixture, node: ir.Node) -> dict[int, Term]:
    router, value, everyone = trace.router, node.outputs[0], range(trace.router.experts)
    if op(node) in ("ReduceSum", "MatMul"):
        terms = contraction(trace, node, mixture.offset)
        if isinstance(terms.size, int) and terms.size % router.experts == 0:
            # One product may sum over the experts and their hidden units at once.
            units = terms.size // router.experts
            unchosen = (terms.part(trace.apart_from(expert, whole_token=True), expert, units) for expert in everyone)
            if all(number_in(term) == 0 for term in unchosen):
                mixture.is_dense = True
                return {expert: terms.part(trace.at(expert), expert, units) for expert in everyone}
            need(
                units > 1 or router.top_k in (1, terms.size),
                f"{describe(node)} may add up experts that were not chosen",
            )
        if terms.size == router.top_k:
            return {expert: terms.term(trace.at(expert), trace.slots.slot) for expert in everyone}
    for expert in mixture.likeliest():
        if number_in(trace.apart_from(expert, whole_token=True).element(value, mixture.offset)) == 0:
            mixture.is_dense = True
            return {expert: trace.at(expert).element(value, mixture.offset)}
    if router.top_k == 1:
        return {expert: trace.at(expert).element(value, mixture.offset) for expert in everyone}
    raise Refusal(blame(trace.at(0).element(value, mixture.offset), "may add experts that were not chosen"))
