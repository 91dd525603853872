"""Replaces a region that computes a known recurrence with `core.Recurrence`."""

from __future__ import annotations

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim, exact_quotient, product
from ...graph.nodes import Refusal, describe, maker_of, need, operands, producer
from ...graph.ops import LAYOUT
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...graph.tags import Tag
from ...graph.view import build, read_view
from ...targets.kernels import need_kernel
from .formula import Formula, Operand
from .probing import identify
from .reading import RecurrenceReading
from .region import ANALYTIC, find_region, is_decay

rules = RuleSet()

DECAY = Tag[ir.Node]("decay")  # on the node that makes a region's output: an Exp of that region


def expect_longer_inputs(program: Program) -> None:
    """Runs before inference. An export takes only the chunks that were traced, and no rule may come to rely on that."""
    if any(map(is_decay, program.graph.all_nodes())):
        program.sizes(program.graph).learns_caps = False


@rules.on("Exp", name="recurrence")
def mark_output(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses the gated delta rule and Mamba2's scan, for one token or for chunks of them.

    A replacement goes before the node that it is built at, and only the region's output comes after all its leaves.
    """
    if is_decay(node):
        need_kernel(g.program, "ms.LinearAttention", facts.dtype(node.outputs[0]))
        DECAY.set(maker_of(find_region(node).output), node)
    return None


@rules.on(*ANALYTIC, name="recurrence")
def fuse_recurrence(g: Builder, node: ir.Node) -> Replacement | None:
    if (decay := DECAY.get(node)) is None or decay.graph is None:
        return None
    region = find_region(decay)
    if region.output.producer() is not node:
        return None
    formula = Formula(region)
    found = identify(formula)
    length = formula.length or found.length or 1
    for reader in region.state.consumers() if region.state else ():
        need(
            reader in region.nodes or g.scope.is_ahead(reader), f"{describe(reader)} reads its state before its output"
        )

    output, state = _Writer(g, formula, found.reading, length, facts.dtype(decay.outputs[0])).write()
    replacement = {region.output: g.reshape(output, found.output_shape(formula.batch, length))}
    if region.state is not None:
        replacement[region.state] = state
    if found.limit is not None:
        g.program.note(
            "recurrence-any-length",
            f"the export computes its recurrences for at most {found.limit} tokens at a time; fused, they repeat "
            "the one-token recurrence, and take any number",
        )
    return {old: g.cast(new, facts.dtype(old)) for old, new in replacement.items()}


class _Writer:
    def __init__(self, g: Builder, formula: Formula, reading: RecurrenceReading, length: Dim, dtype: ir.DataType):
        self.g, self.formula, self.reading, self.dtype = g, formula, reading, dtype
        self.tokens = (formula.batch, length)

    def write(self) -> tuple[ir.Value, ir.Value]:
        g, reading = self.g, self.reading
        query, key = self._query_and_key()
        value = self._operand(reading.value)
        rate = None if reading.rate is None else self._operand(reading.rate)
        if reading.delta and rate is None:
            rate = g.expand(g.constant(1, self.dtype), (*self.tokens, reading.heads))
        elif not reading.delta and rate is not None:
            value, rate = self._joined(g.Mul(self._by_head(value), self._by_head(rate))), None
        output, state = g.multi(
            "core.Recurrence",
            2,
            query,
            self._scaled(key, reading.key),
            value,
            None if reading.past is None else g.cast(self.formula.region.leaves[reading.past], self.dtype),
            self._operand(reading.decay),
            rate,
            heads=reading.heads,
            key_heads=facts.width(key) // reading.key_size,
            scale=reading.query.scale,
            value_major=int(reading.value_major),
        )
        if reading.skip is not None:
            output = g.Add(output, self._operand(reading.skip))
        return g.transpose(self._by_head(output), (0, 2, 1, 3)) if reading.heads_first else output, state

    def _by_head(self, value: ir.Value) -> ir.Value:
        return self.g.reshape(value, (*self.tokens, self.reading.heads, facts.width(value) // self.reading.heads))

    def _joined(self, value: ir.Value) -> ir.Value:
        """As (batch, tokens, channels)."""
        if not isinstance(width := exact_quotient(product(facts.shape(value)), product(self.tokens)), int):
            raise Refusal(f"{describe(value)} does not have a fixed size for each token")
        return self.g.reshape(value, (*self.tokens, width))

    def _leaf(self, index: int) -> ir.Value:
        leaf = self.g.transpose(self.formula.region.leaves[index], self.reading.orders[index])
        return self.g.cast(self._joined(leaf), self.dtype)

    def _operand(self, operand: Operand) -> ir.Value:
        return self._scaled(self._leaf(operand.leaf), operand)

    def _scaled(self, value: ir.Value, operand: Operand) -> ir.Value:
        for index in operand.vectors:
            factors = self.formula.vector(index).ravel().repeat(facts.width(value) // self.reading.heads)
            value = self.g.Mul(value, self.g.constant(factors, self.dtype))
        return value if operand.scale == 1 else self.g.Mul(value, self.g.scalar(operand.scale, value))

    def _query_and_key(self) -> list[ir.Value]:
        leaves = [self.reading.query.leaf, self.reading.key.leaf]
        query, key = map(self._normalized_once, leaves)
        if query is not None and key is not None and facts.shape(query) == facts.shape(key):
            return [query, key]
        return list(map(self._leaf, leaves))

    def _normalized_once(self, index: int) -> ir.Value | None:
        """Exports repeat a head for all that share it, and then normalize it. The operator needs it once."""
        g, size = self.g, self.reading.key_size
        norm = producer(self.formula.region.leaves[index], "RMSNormalization")
        if norm is None or any(facts.rank(gain) > 1 for gain in operands(norm)[1:]):
            return None
        x, order = operands(norm)[0], self.reading.orders[index]
        if not facts.axis_of(norm, -1) == order[-1] == facts.rank(x) - 1 or facts.width(x) != size:
            return None
        view = read_view(x, g.sizes, LAYOUT | {"Expand"})[0].transposed(order)
        heads = view.reshaped(
            (*self.tokens, facts.static(exact_quotient(product(view.shape), product(self.tokens) * size) or 0), size)
        )
        if heads is None:
            return None
        batch, tokens, repeated, channels = heads.axes
        once = repeated[:-1] if repeated and repeated[-1].stride == 0 else repeated
        normalized = g.copy(norm, build(g, heads.with_axes([batch, tokens, once, channels])), *norm.inputs[1:], axis=-1)
        return g.cast(self._joined(normalized), self.dtype)
