"""One rule of broadcasting: compute on the small operands, and repeat the result only if someone needs it."""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.operands import aligned, data_inputs, on_data, unexpanded
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import product
from ...graph.nodes import is_private, need, op, operands, private_producer, producer, sole_consumer
from ...graph.ops import BROADCASTING, ELEMENTWISE, LAYOUT, RESHAPES
from ...graph.rule import Replacement, RuleSet
from ...graph.view import View, plan

rules = RuleSet()
final = RuleSet()

_MAX_DETOUR = 8  # nodes


def _readers_rejoin(value: ir.Value) -> bool:
    """Whether element-wise operators alone read the value and lead to one result, which one Expand can repeat."""
    maker, ends = value.producer(), set()
    for node in value.consumers():
        if op(node) not in ELEMENTWISE or maker is None or node.graph is not maker.graph:
            return False
        for _ in range(_MAX_DETOUR):
            following = sole_consumer(node.outputs[0])
            if following is not None and op(following) in ELEMENTWISE:
                node = following
        ends.add(node)
        if len(ends) > 1:
            return False
    return not value.is_graph_output()


@rules.on(*ELEMENTWISE)
def expand_late(g: Builder, node: ir.Node) -> Replacement | None:
    """An element-wise operator broadcasts by itself, so an Expand before it moves after it or goes."""
    data = data_inputs(node)
    repeated = [value for value in data if producer(value, "Expand", "ConstantOfShape")]
    if not repeated or op(node) == "Identity":
        return None
    # The new node is a reader too, so who else reads must be asked first.
    frees_one = any(is_private(value) or _readers_rejoin(value) for value in repeated)
    small, dims = on_data(g, node, [unexpanded(g, value) for value in data]), facts.shape(node.outputs[0])
    return g.expand(small, dims) if frees_one or facts.shape(small) == dims else None


@rules.on("Expand")
def spell_expand(g: Builder, node: ir.Node) -> Replacement | None:
    """An Expand names only the axes that it repeats, and starts from the smallest tensor."""
    x, dims = unexpanded(g, operands(node)[0]), facts.shape(node.outputs[0])
    if aligned(x, len(dims)) == dims:
        return g.reshape(x, dims)
    return g.expand(x, dims)


@rules.on("MatMul")
def broadcast_in_matmul(g: Builder, node: ir.Node) -> Replacement | None:
    """MatMul broadcasts its batch axes by itself."""
    for index, value in enumerate(operands(node)):
        if (expand := producer(value, "Expand")) is not None:
            small, inputs = operands(expand)[0], list(node.inputs)
            if facts.rank(small) >= 2 and facts.shape(small)[-2:] == facts.shape(value)[-2:]:
                inputs[index] = small
                frees = is_private(value)
                result, dims = g.MatMul(*inputs), facts.shape(node.outputs[0])
                if facts.shape(result) == dims or (frees and facts.rank(result) == len(dims)):
                    return g.expand(result, dims)
    return None


@rules.on(*LAYOUT)
def arrange_before_expand(g: Builder, node: ir.Node) -> Replacement | None:
    """A reshape or transpose of a repeated tensor works on the small one, where repeated axes stay apart."""
    x, result = operands(node)[0], node.outputs[0]
    if private_producer(x, "Expand", "ConstantOfShape") is None:
        return None
    view = View.of(unexpanded(g, x)).expanded(facts.shape(x))
    view = view and view.through(result, g.sizes)
    if view is None or any(factor.stride == 0 for factor in view.without_repeats().factors):
        return None
    return g.expand(plan(view.without_repeats()).build(g), facts.shape(result))


@rules.on("Tile")
def tile_is_expand(g: Builder, node: ir.Node) -> Replacement | None:
    """Tiling axes of size 1 is broadcasting."""
    x, dims = operands(node)[0], facts.shape(node.outputs[0])
    return g.expand(x, dims) if all(have in (1, want) for have, want in zip(facts.shape(x), dims)) else None


@final.on("Gather")
def look_up_once(g: Builder, node: ir.Node) -> Replacement | None:
    """Repeated indices are looked up once, where the reader can broadcast the result."""
    (table, indices), result = operands(node), node.outputs[0]
    reader = sole_consumer(result)
    if producer(indices, "Expand") is None or reader is None or op(reader) not in BROADCASTING:
        return None
    need(facts.axis_of(node, 0) == 0, "broadcasting would not align the axes")
    need(any(v is not result and facts.shape(v) == facts.shape(result) for v in operands(reader)), "nothing repeats it")
    # With no index at all, none is out of range.
    need(g.sizes.at_most(1, product(facts.shape(indices))), "the indices may be empty")
    return g.expand(g.copy(node, table, unexpanded(g, indices)), facts.shape(result))


@final.on(*BROADCASTING)
def drop_leading_axes(g: Builder, node: ir.Node) -> Replacement | None:
    """Broadcasting adds leading axes of size 1 by itself."""
    data, rank = list(operands(node)), facts.rank(node.outputs[0])
    for index, value in enumerate(data):
        reshape = producer(value, *RESHAPES)
        if reshape is None or not any(other is not value and facts.rank(other) == rank for other in data):
            continue
        source = operands(reshape)[0]
        if facts.rank(source) < facts.rank(value) and aligned(source, rank) == aligned(value, rank):
            data[index] = source
            return None if facts.known_contents(node.outputs[0]) else g.copy(node, *data)
    return None
