"""Padding that nobody reads: row-wise work runs on a (tokens, width) matrix of the real tokens alone.

`plan_packing` marks the nodes. The rule then wraps each in a packing and a restoring Gather, and those between two
marked nodes cancel. A restored tensor repeats a real token at each padded position, so it is finite there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ...analysis.operands import aligned, data_inputs
from ...fusions.attention.masks import read_mask
from ...graph import facts
from ...graph.attention import BIAS, KEY_MASK
from ...graph.builder import Builder
from ...graph.nodes import Refusal, attribute, describe, maker_of, need, op, operands, optional, replace_output
from ...graph.ops import ELEMENTWISE
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...graph.tags import Tag
from ...storage import subgraphs
from .demand import Demands, Position, uncut
from .rowwise import ROW_WISE, on_rows, row_inputs

rules = RuleSet()

NAME = "unread-padding"
_PACKING = Tag["Packing"]("packing")  # on a node that may skip the padded positions
_RESTORES = Tag[bool]("restores")  # on a node that puts the padding back
_INT64 = ir.DataType.INT64

Conversion = Callable[[ir.Value], ir.Value]


@dataclass(frozen=True)
class Packing:
    mask: ir.Value  # (batch, length), 1 or true at real tokens
    read: tuple[Position, ...]  # those that are read whether or not they are real


def plan_packing(program: Program, *, zero_outputs: bool) -> None:
    """With `zero_outputs`, outputs that hold every position get zeros at the padded ones."""
    attentions = [node for node in program.graph if op(node) == "core.Attention"]
    inputs = [value for value in program.bits if facts.known_rank(value) == 2]
    cut = [
        node.outputs[0] for node in program.graph if op(node) == "Slice" and uncut(program, node.outputs[0]) in inputs
    ]
    masks = dict.fromkeys(filter(None, [*(optional(node, KEY_MASK) for node in attentions), *inputs, *cut]))
    reasons = []
    for mask in masks if attentions else ():
        try:
            need(NAME not in program.disabled, f"{NAME} is disabled")
            _plan(program, mask, attentions, zero_outputs)
        except Refusal as refusal:
            reasons.append(str(refusal))
        else:
            program.note("padding-skipped", "per-token operators skip padding tokens")
            return
    if zero_outputs:
        program.note(
            "padding-kept", f"padding is not removed: {reasons[0] if reasons else 'no fused attention has a mask'}"
        )


def _plan(program: Program, mask: ir.Value, attentions: list[ir.Node], zero_outputs: bool) -> None:
    need(facts.shape(mask)[1] != 1, "a sequence has one token")
    zeroed = _per_token_outputs(program, mask, attentions) if zero_outputs else None
    demands = Demands(program, mask, zeroed)
    # Packing pays where whole layers can use it, and not for the keys of a cross-attention alone.
    queries = [operands(node)[0].producer() for node in attentions if demands.fill_of(node) is not None]
    reasons = [demands.of[node] for node in queries if node in demands.of]
    need(reasons, f"no fused self-attention without a KV cache is masked by {describe(mask)}")
    need(not isinstance(reasons[0], str), f"padded positions are needed, as {reasons[0]}")
    marked = {node: found for node, found in demands.of.items() if not isinstance(found, str)}
    need(any(op(node) == "MatMul" and _packed_inputs(node, mask) for node in marked), "no MatMul would gain")
    read = frozenset().union(*marked.values())
    computed = [value for node in program.graph for value in node.outputs if value in read]
    need(all(isinstance(position, int) or position in computed for position in read), "a position is an input")
    packing = Packing(mask, (*sorted(position for position in read if isinstance(position, int)), *computed))
    need(
        not program.target.has("ms.RemovePadding") or read <= {0},
        "the last position is read, and RemovePadding drops it",
    )
    _compute_first(program.graph, [mask, *computed])
    for node in marked:
        _PACKING.set(node, packing)
    for output in zeroed or ():
        _zero_padding(program, output, mask)


def _per_token_outputs(program: Program, mask: ir.Value, attentions: list[ir.Node]) -> list[ir.Value]:
    demands, tokens = Demands(program, mask, None), facts.shape(mask)
    if any(demands.has_tokens(node.outputs[0]) and demands.fill_of(node) is None for node in attentions):
        return []  # another sequence is as long, such as a decoder's, and the outputs may be its own
    ranks = [3] if isinstance(tokens[1], int) else [2, 3]  # a width may equal a fixed length by chance
    shapes = {value: facts.fact(value).shape or () for value in program.graph.outputs if facts.is_float(value)}
    return [value for value, dims in shapes.items() if dims[:2] == tokens and len(dims) in ranks and value.producer()]


def _compute_first(graph: ir.Graph, pending: list[ir.Value]) -> None:
    """Moves the nodes of the mask and of the positions ahead of all others."""
    ancestors = set()
    while pending:
        if (node := pending.pop().producer()) is not None and node not in ancestors:
            need(op(node) != "MatMul" and not any(subgraphs(node)), f"the mask depends on {describe(node)}")
            ancestors.add(node)
            pending += filter(None, node.inputs)
    first = next(node for node in graph if node not in ancestors)
    moved = [node for node in graph if node in ancestors]
    graph.remove(moved)
    graph.insert_before(first, moved)


def _zero_padding(program: Program, output: ir.Value, mask: ir.Value) -> None:
    graph = program.graph
    g = Builder.between_sweeps(program)
    column = g.reshape(mask, (*facts.shape(mask), 1)[: facts.rank(output)])
    zeroed = g.Mul(output, g.cast(column, facts.dtype(output)))
    zeroed.name, zeroed.doc_string = output.name, output.doc_string
    zeroed.type, zeroed.shape = output.type, output.shape
    graph.extend(g.created)
    replace_output(graph, output, zeroed)


def _packed_inputs(node: ir.Node, mask: ir.Value) -> list[int]:
    """The inputs to pack; none if the node cannot work on a matrix of tokens."""
    slots = row_inputs(node, 1)
    if not slots or row_inputs(node, 0) is None or facts.rank(node.outputs[0]) != 3:
        return []
    data = data_inputs(node) if op(node) in ELEMENTWISE else [operands(node)[slot] for slot in slots]
    fits = all(
        facts.shape(value)[:-1] == facts.shape(mask) if slot in slots else aligned(value, 3)[:2] == (1, 1)
        for slot, value in enumerate(data)
    )
    return list(slots) if fits else []


@rules.on(*ROW_WISE, name=NAME)
def skip_padding(g: Builder, node: ir.Node) -> Replacement | None:
    """Padded positions that cannot reach an output are left out of products, norms and activations."""
    if (packing := packing_of(node)) is None:
        return None
    return on_tokens(
        g,
        node,
        pack=lambda value: g.Gather(g.Flatten(value, axis=2), token_indices(g, packing)[0]),
        restore=lambda tokens: g.Gather(tokens, token_indices(g, packing)[1]),
    )


@rules.on("core.Attention", name=NAME)
def flag_causality(g: Builder, node: ir.Node) -> Replacement | None:
    """A bias that was kept for the queries without keys becomes flags, since those are padding that nobody reads."""
    if packing_of(node) is None or (bias := optional(node, BIAS)) is None or optional(node, KEY_MASK) is not None:
        return None
    query, key, value = operands(node)[:BIAS]
    batch, queries, _ = facts.shape(query)
    if facts.shape(key)[-2] != queries or len(node.outputs) > 1 or attribute(node, "causal", 0):
        return None
    mask = read_mask(g, bias, (batch, attribute(node, "heads"), queries, queries))
    if mask is None or not mask.causal:
        return None
    return g.copy(node, query, key, value, None, mask.keys, guarded=0, **mask.attributes(facts.dtype(query)))


def packing_of(node: ir.Node) -> Packing | None:
    return _PACKING.get(node)


def on_tokens(g: Builder, node: ir.Node, pack: Conversion, restore: Conversion) -> list[ir.Value] | None:
    """A marked node on the matrix of real tokens, between the two conversions."""
    if (packing := packing_of(node)) is None or not (slots := _packed_inputs(node, packing.mask)):
        return None
    packed = {slot: as_packed(operands(node)[slot]) for slot in slots}
    if op(node) != "MatMul" and not any(packed.values()):
        return None  # cheap work ahead of the first product, such as the embedding, keeps its own fusion
    data = {slot: value or pack(operands(node)[slot]) for slot, value in packed.items()}
    for slot, value in enumerate(data_inputs(node) if op(node) in ELEMENTWISE else ()):
        if slot not in data and facts.rank(value) == 3:
            data[slot] = g.reshape(value, facts.shape(value)[2:])
    return [mark_restored(restore(result)) for result in on_rows(g, node, data)]


def mark_restored(value: ir.Value) -> ir.Value:
    _RESTORES.set(maker_of(value), True)
    return value


def as_packed(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return node.inputs[0] if node is not None and _RESTORES.get(node) else None


def token_indices(g: Builder, packing: Packing) -> tuple[ir.Value, ir.Value]:
    """The flat position of each kept token, and for each (batch, length) position its row among them."""
    batch, length = facts.shape(packing.mask)
    # A padded query, or any in a sequence without a real token, may see no real key, and then it reads the padded
    # ones. So a sequence is kept whole unless it has a real token, and one at each position that is read.
    real = g.cast(packing.mask, _INT64)
    checks = [
        g.Gather(real, [at], axis=1) if isinstance(at, int) else g.GatherND(real, at, batch_dims=1)
        for at in packing.read
    ] or [g.ReduceMax(real, [1])]
    keep = g.Not(g.Less(real, functools.reduce(g.Mul, checks)))
    flat = g.cast(g.reshape(keep, [batch * length]), _INT64)
    places = g.Sub(g.CumSum(flat, g.constant(0)), g.constant(1))
    return g.Squeeze(g.NonZero(flat), [0]), g.reshape(places, (batch, length))
