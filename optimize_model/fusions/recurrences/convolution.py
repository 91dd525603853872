"""A short depthwise convolution over time that carries its last inputs from one step to the next."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim
from ...graph.infer.movement import slice_position
from ...graph.nodes import Refusal, attribute, describe, need, op, operands, optional, producer, sole_consumer
from ...graph.ops import LAYOUT, UNARY
from ...graph.rule import Replacement, RuleSet

rules = RuleSet()

MAX_TAPS = 8  # the kernel is a plain loop, so Conv is faster with more
_TIME = 2


class _Window(NamedTuple):
    """Positions on the time axis."""

    start: Dim
    stop: Dim


def _is_state(value: ir.Value) -> bool:
    while (node := producer(value, "Cast", *LAYOUT)) is not None:
        value = operands(node)[0]
    return value.is_graph_input()


def _is_returned(value: ir.Value) -> bool:
    onward = (reader.outputs[0] for reader in value.consumers() if op(reader) in ("Cast", "Identity", "Pad", *LAYOUT))
    return value.is_graph_output() or any(map(_is_returned, onward))


def _past_and_new(x: ir.Value) -> tuple[ir.Value | None, ir.Value]:
    join = producer(x, "Concat")
    if join is not None and len(join.inputs) == 2 and attribute(join, "axis") in (_TIME, -1):
        past, new = operands(join)
        if _is_state(past):
            return past, new
    return None, x


def is_short_convolution(node: ir.Node) -> bool:
    """Whether it is a depthwise Conv of a few taps that takes or returns a state."""
    dims = facts.fact(optional(node, 1)).shape if op(node) == "Conv" else None
    if dims is None or len(dims) != 3 or dims[:2] != (attribute(node, "group"), 1):
        return False
    x = operands(node)[0]
    returns = any(op(reader) in ("Slice", "Pad") and _is_returned(reader.outputs[0]) for reader in x.consumers())
    return dims[_TIME] in range(2, MAX_TAPS + 1) and (_past_and_new(x)[0] is not None or returns)


def _cut(g: Builder, cut: ir.Node, window: _Window) -> _Window | None:
    """The part of a window that a Slice keeps; None if it does anything else."""
    if op(cut) != "Slice" or facts.sliced_axes(cut) != [_TIME] or facts.slice_steps(cut) != [1]:
        return None
    bounds = [facts.known_contents(bound) for bound in cut.inputs[1:3]]
    places = [window.start + slice_position(g.sizes, bound[0], window.stop - window.start) for bound in bounds if bound]
    return _Window(*places) if len(places) == 2 else None


def _follow(g: Builder, conv: ir.Node, wanted: _Window) -> tuple[ir.Value, list[ir.Node]]:
    """The value that holds just the wanted positions, and the element-wise nodes on the way to it."""
    value, between = conv.outputs[0], []
    window = _Window(0, facts.shape(value)[_TIME])
    while window != wanted:
        reader = sole_consumer(value)
        if reader is not None and op(reader) in UNARY and len(reader.inputs) == 1:
            between.append(reader)
        elif reader is not None and (smaller := _cut(g, reader, window)):
            window = smaller
        else:
            raise Refusal(f"{describe(value)} is not one causal position for each new token")
        value = reader.outputs[0]
    return value, between


def _next_state(g: Builder, joined: ir.Value, length: int) -> ir.Value | None:
    """The last `length` positions of the past and the new tokens, if the graph takes them."""
    total = facts.shape(joined)[_TIME]
    last = _Window(total - length, total)
    return next((cut.outputs[0] for cut in joined.consumers() if _cut(g, cut, _Window(0, total)) == last), None)


@rules.on("Conv", name="short-convolution")
def fuse_short_convolution(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses a causal depthwise convolution with the state that it carries."""
    if not is_short_convolution(node):
        return None
    joined, weight = operands(node)[:2]
    (past, x), taps = _past_and_new(joined), facts.width(weight)
    need(facts.is_constant(weight), "its weights are not constant")
    need(all(list(attribute(node, name, [1])) == [1] for name in ("strides", "dilations")), "it skips positions")
    need(attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID"), "its padding is automatic")
    length, total = facts.shape(x)[_TIME], facts.shape(joined)[_TIME]
    g.sizes.learn_positive(length)  # as for attention, there is at least one token
    kept, zeros = total - length, attribute(node, "pads", [0, 0])[0]
    need(g.sizes.at_most(taps - 1, kept + zeros), "its state may be shorter than its taps need")
    stop = total + zeros - (taps - 1)
    result, between = _follow(g, node, _Window(stop - length, stop))

    replacement, state = {}, None
    if past is not None and isinstance(kept, int) and taps - 1 <= kept < MAX_TAPS:
        state = _next_state(g, joined, kept)
    if isinstance(kept, int) and state is not None:
        # The operator keeps one position fewer than it has taps, so a longer state gets taps of zero.
        weight = g.constant(np.pad(facts.array(weight), [(0, 0), (0, 0), (kept + 1 - taps, 0)]), name=weight.name)
    elif past is not None:
        if zeros and not g.sizes.at_most(taps - 1, kept):
            past = g.Pad(past, [0, 0, zeros, 0, 0, 0])
        past = g.Slice(past, [1 - taps], [np.iinfo(np.int64).max], [_TIME])
    y, present = g.multi("core.ShortConv", 2, x, weight, optional(node, 2), past)
    if state is not None:
        replacement[state] = present
    for step in between:
        y = g.copy(step, y)
    return {result: y, **replacement}
