"""Reads softmax(adjusted query·key)·value, wherever the graph scales, masks, casts or reshapes on the way."""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_ir as ir

from ...analysis.masks import HIDES, is_absolute
from ...analysis.operands import scaled
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Atom, Shape
from ...graph.nodes import Refusal, both_orders, describe, maker_of, need, op, operands, optional, producer
from ...graph.ops import LAYOUT
from ...graph.rule import Replacement, RuleSet
from ...graph.view import Factor, View, build, is_uniform
from .block import Adjustment, Block, broadcast, for_each_query, read_operand, spread_over
from .census import WEIGHS
from .factors import is_separable, weigh_result, weigh_values
from .fills import is_mild, is_normalized
from .guards import read_guard
from .links import Link, back_to_softmax, need_private, ways_to_products
from .write import write

rules = RuleSet()


def _swapped(view: View) -> View:
    return view.with_axes([*view.axes[:-2], view.axes[-1], view.axes[-2]])


class _ScoreReader:
    """Follows the links forwards. Every view is carried along to the layout in which the values are weighed."""

    def __init__(self, g: Builder, links: list[Link], transposed: bool, dims: Shape) -> None:
        self.g = g
        self.links = links
        self.transposed = transposed  # the last product is value' @ weights'
        self.dims = dims  # of the weights in the last product: (rows..., keys)
        # Stands for the key axis while the rows are rearranged around it.
        self.keys = () if dims[-1] == 1 else (Factor(dims[-1], Atom("index").dim),)
        # From this link on the scores can only broadcast, so whatever joins them may take their last shape at once.
        self.settled = max((count for count, link in enumerate(links, 1) if op(link.node) in LAYOUT), default=0)
        self.key_axis = -2 if transposed else -1

    def shape_before(self, start: int) -> Shape:
        if start < self.settled:
            return facts.shape(self.links[start].operand)
        return (*self.dims[:-2], self.dims[-1], self.dims[-2]) if self.transposed else self.dims

    def carried(self, view: View, start: int) -> View:
        """`view` has the shape of the scores before link `start`."""
        for link in self.links[start : self.settled]:
            if op(link.node) in LAYOUT:
                moved = view.through(link.result, self.g.sizes)
            else:
                moved = view.expanded(facts.shape(link.result))
            if moved is None:
                raise Refusal(f"{describe(link.node)} rearranges the scores in a way that mixes their axes")
            view = moved
        view = _swapped(view) if self.transposed else view
        if (spread := spread_over(self.g, view, self.dims)) is None:
            raise Refusal("the scores may broadcast against the values")
        return spread

    def rows_of(self, view: View, key_axis: int, start: int) -> View | None:
        """Where the other axes end up, if `key_axis` ends up as the one that the values are summed over."""
        if view.shape[key_axis] != self.dims[-1]:
            return None
        axes = list(view.axes)
        axes[key_axis] = self.keys
        end = self.carried(view.with_axes(axes), start)
        return end.with_axes(end.axes[:-1]) if end.axes[-1] == self.keys else None

    def read(self, values: View) -> Block:
        block = self._operands(values)
        for index, link in enumerate(self.links):
            self._follow(block, link, index)
        need(math.isfinite(block.scale) and block.scale != 0, "its scale is 0 or not finite")
        if block.softcap:  # until here, the factor inside the tanh
            need(block.scale > 0, "its soft cap is negative")
            block.softcap, block.scale = block.scale, block.softcap * block.scale
        return block

    def _operands(self, values: View) -> Block:
        product = maker_of(self.links[0].operand)
        need(min(map(facts.rank, operands(product))) >= 2, f"{describe(product)} multiplies by a vector")
        (left, left_scale), (right, right_scale) = (read_operand(self.g, value) for value in operands(product))
        # A bias may have a larger batch than the product, which then starts out with that batch.
        start = next(index for index, link in enumerate(self.links) if op(link.node) in (*LAYOUT, "Softmax"))
        dims = self.shape_before(start)
        for key_axis, query, key in ((-1, left, _swapped(right)), (-2, _swapped(right), left)):
            rows = (*dims[:-2], dims[-3 - key_axis])
            if not self.settled and key_axis == self.key_axis and not isinstance(key.shape[-2], int):
                key = broadcast(self.g, key, (*key.shape[:-2], dims[key_axis], key.shape[-1]))
            if key.shape[-2] != dims[key_axis]:
                continue
            query, key = broadcast(self.g, query, (*rows, query.shape[-1])), for_each_query(self.g, key, rows)
            moved = []
            for view in (query, key):
                scores = view.with_axes([*view.axes[: len(rows)], self.keys])
                if (end := self.rows_of(scores if key_axis == -1 else _swapped(scores), key_axis, start)) is not None:
                    moved.append(end.with_axes([*end.axes, *view.axes[len(rows) :]]))
            if len(moved) == 2:
                need(not facts.is_fixed(key.source), f"its scores come from weights, in {describe(product)}")
                ends = (self.links[0].operand, self.links[-1].result)
                dtype = max(map(facts.dtype, ends), key=lambda dtype: dtype.itemsize)
                return Block(moved[0], moved[1], values, dtype, left_scale * right_scale)
        raise Refusal("the values are not summed over the keys")

    def guarded(self, block: Block, attended: ir.Value) -> ir.Value:
        """The block's result, after any Where that zeroes the queries without keys."""
        links = [link for link in self.links[self.settled :] if op(link.node) != "Cast"]
        if self.transposed or block.sink or [op(link.node) for link in links[-2:]] != ["Add", "Softmax"]:
            return attended
        if (guard := read_guard(self.g, attended, links[-2].other)) is None:
            return attended
        block.seen, block.guarded = self._term(guard.seen, len(self.links) - 1), True
        return guard.result

    def _term(self, value: ir.Value, index: int) -> View:
        view = read_operand(self.g, value, scalable=False)[0]
        return self.carried(broadcast(self.g, view, self.shape_before(index + 1)), index + 1)

    def _follow(self, block: Block, link: Link, index: int) -> None:
        node, name = link.node, op(link.node)
        if name in LAYOUT or name == "Expand":
            return
        if name == "Cast":
            need(facts.is_float(link.result) and facts.is_float(link.operand), f"{describe(node)} rounds the scores")
        elif name == "Softmax":
            axis = facts.axis_of(node, -1) - facts.rank(link.result)
            is_last = index >= self.settled and axis == self.key_axis
            over_keys = is_last or self.rows_of(View.of(link.result), axis, index + 1)
            need(over_keys, "its Softmax is over another axis than the keys'")
            block.sink = link.sink and self._term(link.sink.logits, index)
        elif name == "Tanh":
            need(not block.adjustments and not block.softcap, f"{describe(node)} soft-caps the mask or bias as well")
            block.softcap, block.scale = block.scale, 1.0
            need(block.softcap, "its scale is 0")
        elif any(op(earlier.node) == "Softmax" for earlier in self.links[:index]):
            self._reweigh(block, link, index)
        elif name == "Where":
            self._select(block, link, index)
        elif name in ("Max", "Clip"):
            block.adjustments.append(Adjustment("Max", number=self._floor(link)))
        elif (found := scaled(link.result)) is not None:
            block.scale *= found[1]
            need(found[1] > 0 or not block.adjustments, f"{describe(node)} flips the sign of the mask")
            block.adjustments += [Adjustment("Mul", number=found[1])] if block.adjustments else []
        else:
            term = self._term(link.other, index)
            if name == "Mul" and not is_uniform(term.axes[-1]):
                name = "keep"  # if it proves to be a mask
            elif name in ("Mul", "Div"):
                per_row = is_uniform(term.axes[-1]) and not block.softcap
                masked = any(step.kind in ("keep", "drop", "Max") for step in block.adjustments)
                need(per_row and not masked, f"{describe(node)} scales the scores in a way that cannot go into Q")
            block.adjustments.append(Adjustment(name, term))

    def _floor(self, link: Link) -> float:
        node = link.node
        bounds = [value for value in node.inputs if value is not link.operand]
        low = facts.known_scalar(bounds[0]) if bounds else None
        unlimited = optional(node, 2) is None or (op(node) == "Clip" and _is_largest(operands(node)[2]))
        if low is None or not unlimited or not is_absolute(low, facts.dtype(link.result)):
            raise Refusal(f"{describe(node)} clips the scores")
        return low

    def _select(self, block: Block, link: Link, index: int) -> None:
        kind, condition, fill = _selection(link)
        if fill is None or 0 != fill > HIDES:
            raise Refusal(f"{describe(link.node)} overwrites scores without masking them")
        block.adjustments.append(Adjustment(kind, self._term(condition, index), fill))

    def _reweigh(self, block: Block, link: Link, index: int) -> None:
        changes = f"{describe(link.node)} changes its probabilities"
        if op(link.node) == "Where":
            kind, other, fill = _selection(link)
            need(fill == 0, changes)
            if kind == "drop" and (test := producer(other, "IsNaN")) is not None and test.inputs[0] is link.operand:
                block.guarded = True
                return
            # Zeroing what was masked just before changes only the rows that have no key left.
            masking = Adjustment(kind, self._term(other, index), -math.inf)
            hiding = [
                step
                for step in block.adjustments[-1:]
                if step.number and (not is_mild(step, block) or is_normalized(block))
            ]
            if [replace(step, number=-math.inf) for step in hiding] == [masking]:
                block.adjustments[-1], block.guarded = masking, True
                return
        else:
            kind, other = op(link.node), link.other
        need(other is not link.operand and facts.shape(link.operand) == facts.shape(link.result), changes)
        need(is_separable(term := self._term(other, index)), f"{changes} by query and by key")
        block.factors.append(Adjustment(kind, term))
        block.guarded |= op(link.node) == "Where"  # which may be what hides the NaN of a row with no key


def _selection(link: Link) -> tuple[str, ir.Value, float | None]:
    """Whether a Where keeps or drops the operand where its condition holds, the condition, and what it writes."""
    condition, chosen, other = operands(link.node)
    keeps = chosen is link.operand
    return "keep" if keeps else "drop", condition, facts.known_scalar(other if keeps else chosen)


def _is_largest(bound: ir.Value) -> bool:
    number = facts.known_scalar(bound)
    return number is not None and number >= float(facts.dtype(bound).max)


@rules.on("MatMul", name="attention")
def fuse_attention(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses self-attention and cross-attention, with their masks and KV cache."""
    return read_attention(g, node)


def read_attention(g: Builder, node: ir.Node) -> dict[ir.Value, ir.Value] | None:
    """The replacements for the product's result and for the caches; None if no softmax weighs either operand."""
    for transposed, (weights, values) in enumerate(both_orders(node)):
        if (after := back_to_softmax(g, weights)) is None:
            continue
        WEIGHS.set(after[0].node, node)
        need_private(after, node)
        need(min(facts.rank(weights), facts.rank(values)) >= 2, f"{describe(node)} multiplies by a vector")
        result, (value, _) = View.of(node.outputs[0]), read_operand(g, values, scalable=False)
        rows, value = (_swapped(result).shape[:-1], _swapped(value)) if transposed else (result.shape[:-1], value)
        for dim in () if facts.is_constant(values) else rows:  # a product with a weight may be of an empty tensor
            g.sizes.learn_positive(dim)  # as for the scores: attention has at least one sequence
        refusal = None
        try:
            for before in ways_to_products(after[0].operand):
                try:
                    reader = _ScoreReader(g, before[:-1] + after, bool(transposed), (*rows, value.shape[-2]))
                    block = reader.read(for_each_query(g, value, rows))
                except Refusal as reason:
                    refusal = refusal or reason
                    continue
                if (weighed := weigh_values(g, value, block.factors)) is not value:
                    block.value = for_each_query(g, weighed, rows)
                output = reader.guarded(block, node.outputs[0])
                attended, presents = write(g, block, facts.dtype(weights))
                attended = weigh_result(g, attended, block.factors)
                built = build(g, _swapped(attended) if transposed else attended)
                return {node.outputs[0]: built, output: built, **presents}
        except Refusal as reason:
            raise refusal or reason from None
    return None
