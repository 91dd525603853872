"""One buffer for past and present. Each row keeps its real tokens at the start, so a slot's index is its position."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...analysis.masks import HIDES
from ...graph import facts
from ...graph.attention import BIAS, KEY, KEY_MASK, PAST_KEY, QUERY
from ...graph.builder import Builder
from ...graph.nodes import Refusal, attribute, describe, maker_of, need, op, operands, optional, producer
from ...graph.ops import RESHAPES
from ...models.decoders import CAPACITY
from ..lower.attention import in_place
from .editor import Editor
from .positional import Positional, spans

_SAME_BIAS = 1e-3  # of the bias's largest magnitude, which float16 resolves


@dataclass(frozen=True)
class CachedLayer:
    node: ir.Node
    pasts: list[ir.Value]
    presents: list[ir.Value]
    rotation: in_place.Rotation | None


def read_layers(editor: Editor, positional: Positional, context: int) -> list[CachedLayer]:
    """Raises Refusal if some attention cannot append to its cache in place."""
    nodes = [node for node in editor.graph if op(node) == "core.Attention" and optional(node, PAST_KEY)]
    tables = _Tables(positional, context)
    layers = [_read_layer(editor, node, tables) for node in nodes]
    taken = {past for layer in layers for past in layer.pasts}
    for past in editor.pasts:
        need(past in taken, f"the cache {past.name!r} does not go straight into a fused attention")
    for layer in layers:
        in_place.need_support(editor.g, layer.node, cache_type(layers))
    for mask in {mask for node in nodes if (mask := optional(node, KEY_MASK))}:
        is_padding = mask in positional.values and all(positional.at(mask, *span).all() for span in spans(context))
        need(is_padding, f"the mask {describe(mask)} hides more than padding")
    for bias, causal in {(optional(node, BIAS), attribute(node, "causal")) for node in nodes}:
        _need_relative_and_causal(positional, bias, context, flagged=bool(causal))
    return layers


def adopt(editor: Editor) -> bool:
    """Declares the caches of a model that appends in place already, as some published files do."""
    nodes = [node for node in editor.graph if op(node) == "ms.GroupQueryAttention" and _counts_by_mask(editor, node)]
    pairs = {(node.inputs[3 + kind], node.outputs[1 + kind]) for node in nodes for kind in (0, 1)}
    caches = [(past, editor.output(editor.ports.presents[past.name or ""])) for past in editor.pasts]
    if not pairs.issuperset(caches) or any(len(past.uses()) > 1 or present.uses() for past, present in caches):
        return False
    for past, present in caches:
        assert past.shape is not None
        past.shape = present.shape = ir.Shape([past.shape[0], past.shape[1], CAPACITY, past.shape[3]])
    _free_the_mask(editor)
    return True


def _counts_by_mask(editor: Editor, node: ir.Node) -> bool:
    """Whether each row's last slot is the sum of its mask less 1, and no bias hides slots."""

    def source(value: ir.Value) -> ir.Value:
        while (step := producer(value, "Cast", *RESHAPES)) is not None:
            value = operands(step)[0]
        return value

    step = producer(source(operands(node)[5]), "Sub", "Add")
    if step is None or optional(node, 10) is not None or len(node.outputs) < 3:
        return False
    total, one = operands(step)
    count = producer(source(total), "ReduceSum")
    is_one = facts.is_constant(one) and (facts.array(one) == (1 if op(step) == "Sub" else -1)).all()
    return bool(is_one) and count is not None and source(operands(count)[0]) is editor.mask


def cache_type(layers: list[CachedLayer]) -> ir.DataType:
    """GenAI gives all caches one type. Attention kernels sum in float32 whatever it is."""
    dtypes = (facts.dtype(value) for layer in layers for value in (layer.node.outputs[0], *layer.pasts))
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def _read_layer(editor: Editor, node: ir.Node, tables: _Tables) -> CachedLayer:
    pasts = [_before_casts(past) for past in operands(node)[PAST_KEY:]]
    need(all(past in editor.pasts for past in pasts), f"{describe(node)} reads a cache that was rearranged")
    presents = [editor.output(editor.ports.presents[past.name or ""]) for past in pasts]
    for past, present, own in zip(pasts, presents, node.outputs[1:]):
        need(_before_casts(present) is own, f"the output {present.name!r} is not the whole cache")
        for reader in (*_readers(past), *_readers(own)):
            need(reader is node, f"{describe(reader)} reads the cache {past.name!r} too")
    return CachedLayer(node, pasts, presents, _rotation(node, tables))


def _before_casts(value: ir.Value) -> ir.Value:
    while (node := producer(value, "Cast", "Identity")) is not None:
        value = operands(node)[0]
    return value


def _readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that compute with a value's elements."""
    found = []
    for node in value.consumers():
        found += (
            _readers(node.outputs[0]) if op(node) in ("Cast", "Identity") else [] if op(node) == "Shape" else [node]
        )
    return found


class _Tables:
    """Cosines and sines for each position. Layers share them, so each is computed once."""

    def __init__(self, positional: Positional, context: int) -> None:
        self._positional, self._context = positional, context
        self._known: dict[ir.Value, np.ndarray | None] = {}

    def of(self, value: ir.Value) -> np.ndarray | None:
        if value not in self._known:
            try:
                need(value in self._positional.values, "it depends on the tokens")
                self._known[value] = self._positional.table(value, self._context).reshape(self._context, -1)
            except Refusal:
                self._known[value] = None
        return self._known[value]


def _rotation(node: ir.Node, tables: _Tables) -> in_place.Rotation | None:
    """The RoPE that the attention operator can do by itself: the same one, right before it, on queries and keys."""
    query, key = (producer(_before_casts(operands(node)[slot]), *in_place.ROTARIES) for slot in (QUERY, KEY))
    if query is None or key is None or query.inputs[1:] != key.inputs[1:] or len(query.inputs) != 3:
        return None
    for turn, count in ((query, "heads"), (key, "kv_heads")):
        if (attribute(turn, "heads") or attribute(turn, "num_heads")) != attribute(node, count):
            return None
    interleaved, (cos, sin) = attribute(query, "interleaved", 0), map(tables.of, operands(query)[1:])
    if cos is None or sin is None or interleaved != attribute(key, "interleaved", 0):
        return None
    return in_place.Rotation(cos, sin, interleaved, (query, key)) if in_place.can_rotate(node, cos.shape[1]) else None


def _need_relative_and_causal(positional: Positional, bias: ir.Value | None, context: int, *, flagged: bool) -> None:
    """A bias is computed for the longest row and shifted for the others, which is right for ALiBi and its like."""
    if bias is None:
        need(flagged, "its attention is not causal")
        return
    name = f"the attention bias {describe(bias)}"
    is_plain = facts.is_fixed(bias) or (bias in positional.values and bias not in positional.of_position_ids)
    need(is_plain, f"{name} depends on more than the mask")
    for past, length in spans(context):
        own = _centred(positional.at(bias, past, length), past, length)
        seen = np.tri(length, past + length, past, dtype=bool)
        need(flagged or np.isneginf(own[..., ~seen]).all(), "its attention is not causal")
        if past + length < context:
            later = _centred(positional.at(bias, past + 1, length), past + 1, length)[..., 1:]
            room = _SAME_BIAS * np.abs(own[np.isfinite(own)]).max(initial=1)
            need(np.allclose(own[..., seen], later[..., seen], atol=room), f"{name} depends on more than distances")


def _centred(bias: np.ndarray, past: int, length: int) -> np.ndarray:
    """Softmax ignores what is added to a whole row, so each query's own key gets 0. Hidden keys get -inf."""
    full = np.broadcast_to(bias.astype(np.float64), (*bias.shape[:2], length, past + length))
    own = np.diagonal(full, past, -2, -1)[..., None]
    with np.errstate(invalid="ignore"):
        return np.where(full - own <= HIDES, -np.inf, full - own)


def share(editor: Editor, layers: list[CachedLayer], mask_readers: list[ir.Node]) -> None:
    """`mask_readers` are the graph's own, which from now on only compute biases, for rows without padding."""
    g, mask, dtype = editor.g, editor.mask, cache_type(layers)
    assert mask is not None
    # A builder of their own: these go to the top, ahead of what the editor has placed so far.
    top = Builder.between_sweeps(editor.program)
    ones, total = top.Expand(top.constant(1, facts.dtype(mask)), top.Shape(mask)), top.Gather(top.Shape(mask), [1])
    editor.graph.insert_before(editor.graph[0], top.created)
    for reader in mask_readers:
        _swap_input(reader, mask, ones)

    for layer in layers:
        lengths = in_place.Lengths(g.Squeeze(editor.lengths(), [1]), g.Squeeze(editor.new_lengths(), [1]), total)
        bias = _shifted(editor, found) if (found := optional(layer.node, BIAS)) else None
        result, *presents = in_place.attend(g, layer.node, layer.pasts, lengths, bias, layer.rotation, dtype)
        editor.place_before(layer.node)
        layer.node.outputs[0].replace_all_uses_with(result)
        size = in_place.head_size(layer.node)
        for past, old, new in zip(layer.pasts, layer.presents, presents):
            assert past.shape is not None
            shape = ir.Shape([past.shape[0], attribute(layer.node, "kv_heads"), CAPACITY, size])
            past.type, past.shape = ir.TensorType(dtype), shape
            editor.give_out(old, new, shape)
    _measure_the_mask(editor, layers, total)
    _free_the_mask(editor)


def _free_the_mask(editor: Editor) -> None:
    """Its length no longer follows from the cache's."""
    assert editor.mask is not None and editor.mask.shape is not None
    editor.mask.shape = ir.Shape([editor.mask.shape[0], "total_sequence_length"])


def _swap_input(node: ir.Node, old: ir.Value, new: ir.Value) -> None:
    for slot in [slot for slot, value in enumerate(node.inputs) if value is old]:
        node.replace_input_with(slot, new)


def _shifted(editor: Editor, bias: ir.Value) -> ir.Value:
    """A row that is shorter than the mask by some tokens takes the bias from that many keys on."""
    assert editor.mask is not None
    g, total = editor.g, facts.shape(editor.mask)[1]
    dims = (editor.batch, *facts.shape(bias)[1:3], total)
    missing = g.Sub(g.shape_tensor([total - editor.length]), editor.starts())
    keys = g.Min(g.Add(missing, g.range(0, total)), g.shape_tensor([total - 1]))
    return g.GatherElements(g.expand(bias, dims), g.expand(g.Unsqueeze(keys, [1, 2]), dims), axis=3)


def _measure_the_mask(editor: Editor, layers: list[CachedLayer], total: ir.Value) -> None:
    """A buffer's shape no longer counts tokens. Whatever measured it gets its sizes from the mask and the ids."""
    for layer in layers:
        caches = [*operands(layer.node)[PAST_KEY:], *layer.pasts, *layer.node.outputs[1:], *layer.presents]
        for index, cache in enumerate(caches):
            for reader in [node for node in cache.consumers() if op(node) == "Shape"]:
                g, (_, heads, _, size) = Builder.between_sweeps(editor.program), facts.shape(cache)
                batch, length = (g.Gather(g.Shape(editor.ids), [axis]) for axis in (0, 1))
                tokens = g.Sub(total, length) if index < len(caches) // 2 else total
                dims = [batch, g.constant([facts.static(heads)]), tokens, g.constant([facts.static(size)])]
                wanted = dims[attribute(reader, "start", 0) : attribute(reader, "end")]
                reader.outputs[0].replace_all_uses_with(g.Concat(*wanted, axis=0))
                editor.graph.insert_after(maker_of(total), g.created)
