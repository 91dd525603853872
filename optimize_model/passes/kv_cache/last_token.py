"""Logits for the last real token of each row. All the work after the last attention is done for that token alone.

Speculation needs logits for each of a few tokens. GenAI then allocates a row for each token of a prompt too, and those
all get the logits of the last real one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ...graph import facts
from ...graph.dims import Dim, as_atom, atoms_of, substitute
from ...graph.driver import rewrite
from ...graph.nodes import maker_of
from ...graph.program import Program
from ...models.decoders import LONGEST_RUN, Ports
from ...storage import subgraphs
from .editor import Editor


def keep_last_real_token(program: Program, ports: Ports, *, short_runs: bool = False) -> None:
    """Only attention may mix tokens in a decoder with a KV cache, so no other operator needs to be known here."""
    rewrite(program)
    editor = Editor(program, ports)
    logits = editor.output(ports.logits)
    if not (tail := _tail(editor, logits)) and facts.shape(logits)[1] == 1:
        program.note("logits-already-last", "the logits cover one position already")
        return
    sizes, length = editor.g.sizes, editor.length
    kept = 1 + (length - 1) * sizes.minimum(sizes.floor_divide(LONGEST_RUN, length), 1) if short_runs else 1
    for node in tail:
        for reader, slot, value in list(_reads(node)):
            if value.producer() not in tail and not facts.is_fixed(value):
                reader.replace_input_with(slot, _for_last_tokens(editor, value, kept))
        editor.place_before(node)
    batch, tokens = editor.ids.shape or [None, None]
    shape = ir.Shape([batch, tokens if short_runs else 1, facts.width(logits)])
    for value in (value for node in tail for inner in _with_bodies(node) for value in inner.outputs):
        value.shape = None
    if short_runs and tail:
        editor.give_out(logits, editor.g.Expand(logits, editor.g.shape_tensor([1, length, 1])), shape)
    elif short_runs or tail:
        logits.shape = shape
    else:
        editor.give_out(logits, _for_last_tokens(editor, logits, 1), shape)
    editor.place_before(None)
    program.forget_sizes()
    rewrite(program)


def _with_bodies(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in subgraphs(node) for inner in body.all_nodes())]


def _reads(node: ir.Node) -> Iterator[tuple[ir.Node, int, ir.Value]]:
    """What the node and its bodies read from the main graph."""
    for reader in _with_bodies(node):
        for slot, value in enumerate(reader.inputs):
            if value is not None and value.graph in (node.graph, None):
                yield reader, slot, value


def _ancestors(nodes: Iterable[ir.Node | None]) -> set[ir.Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [value.producer() for _, _, value in _reads(node)]
    return found


def _tail(editor: Editor, logits: ir.Value) -> dict[ir.Node, None]:
    """The nodes, in order, that only the logits need, and whose inputs can all be cut to one token."""
    needed = [value.producer() for value in editor.graph.outputs if value is not logits]
    needed += [node for node in editor.graph if any("Attention" in inner.op_type for inner in _with_bodies(node))]
    ahead = _ancestors(needed)
    while True:
        tail: dict[ir.Node, None] = {}
        for node in editor.graph:
            sources = [value for _, _, value in _reads(node)]
            # Work on sizes alone stays outside, where the facts say what it comes to.
            on_tokens = any(value.producer() in tail or _is_per_token(editor, value) for value in sources)
            if node not in ahead and on_tokens and facts.known_contents(node.outputs[0]) is None:
                tail[node] = None
        outside = [(node, value) for node in tail for _, _, value in _reads(node) if value.producer() not in tail]
        blocked = [node for node, value in outside if not _can_cut(editor, value)]
        blocked += [
            maker_of(value)
            for node in editor.graph
            if node not in tail and facts.known_contents(node.outputs[0]) is None
            for _, _, value in _reads(node)
            if value.producer() in tail
        ]
        if not blocked:
            return tail if logits.producer() in tail else {}
        ahead |= _ancestors(blocked)


def _is_per_token(editor: Editor, value: ir.Value) -> bool:
    return (facts.fact(value).shape or ())[:2] == (editor.batch, editor.length)


def _sizes_for(editor: Editor, value: ir.Value, tokens: Dim) -> list[Dim] | None:
    batch, length = as_atom(editor.batch), as_atom(editor.length)
    sizes = facts.known_contents(value)
    if sizes is None or length is None or any(atom not in (batch, length) for s in sizes for atom in atoms_of(s)):
        return None
    return [substitute(size, {length: tokens}) for size in sizes]


def _can_cut(editor: Editor, value: ir.Value) -> bool:
    return facts.is_fixed(value) or _is_per_token(editor, value) or _sizes_for(editor, value, 1) is not None


def _for_last_tokens(editor: Editor, value: ir.Value, kept: Dim) -> ir.Value:
    """`kept` is 1, or a size that is either 1 or the whole run."""
    g = editor.g
    if (sizes := _sizes_for(editor, value, kept)) is not None:
        return g.cast(g.reshape(g.shape_tensor(sizes), facts.shape(value)), facts.dtype(value))
    if editor.mask is None:
        return g.slice(value, 1, editor.length - kept, editor.length)
    if kept == 1:
        return g.Unsqueeze(g.GatherND(value, g.Sub(editor.new_lengths(), g.constant([1])), batch_dims=1), [1])
    first = g.Max(g.Sub(editor.new_lengths(), g.shape_tensor([kept])), [0])
    return g.GatherND(value, g.Unsqueeze(g.Add(first, g.range(0, kept)), [2]), batch_dims=1)
