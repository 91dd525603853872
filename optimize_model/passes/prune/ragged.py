"""With `--remove-padding` on the CPU, attention runs on one sequence at a time, at that sequence's own length.

Its cost is quadratic in the length, and without a mask the runtime takes its flash path. On 16 sequences of 16 to 128
tokens, that is 2.7 times as fast as attention on the restored batch. Each turn of the Loop has a fixed cost, though,
which many threads on short sequences do not win back; so this is not done by default.
"""

from __future__ import annotations

import onnx_ir as ir

from ...analysis.masks import floor_of
from ...graph import facts
from ...graph.attention import BIAS, KEY_MASK, PAST_KEY, is_plain
from ...graph.builder import Builder
from ...graph.nodes import attribute, need, operands, optional
from ...graph.opsets import SEQUENCE_LOOP_OPSET
from ...graph.rule import Replacement, RuleSet
from ...graph.scope import Scope
from ...targets.operators import F32
from .padding import as_packed, mark_restored, packing_of, token_indices

rules = RuleSet()


@rules.on("core.Attention")
def attention_by_sequence(g: Builder, node: ir.Node) -> Replacement | None:
    """With --remove-padding, attention skips the padding too, in a Loop over the sequences."""
    packing, parts = packing_of(node), [found for part in operands(node)[:3] if (found := as_packed(part))]
    if packing is None or len(parts) < 3 or optional(node, KEY_MASK) is not packing.mask:
        return None
    need(is_plain(node), "it is no plain multi-head attention")
    need(optional(node, BIAS) is None and optional(node, PAST_KEY) is None, "it has a bias or a cache")
    need(facts.dtype(parts[0]) == F32, "it is not in float32")
    need(g.program.ceiling >= SEQUENCE_LOOP_OPSET, "the opset is too low")
    batch, length = facts.shape(packing.mask)
    kept, places = token_indices(g, packing)
    settings = {"num_heads": attribute(node, "heads"), "scale": attribute(node, "scale")}
    # Where a position is read even as padding, its whole sequence is kept, and still needs its mask.
    if packing.read:
        parts.append(g.Gather(g.cast(g.reshape(packing.mask, [batch * length]), ir.DataType.INT32), kept))
        settings["mask_filter_value"] = max(attribute(node, "fill"), floor_of(F32))
    ends = g.Add(g.Gather(places, g.constant(-1), axis=1), g.constant(1))
    bounds = g.Concat([0], ends, axis=0)
    body = _body(g, [g.Unsqueeze(part, [0]) for part in parts], bounds, settings)
    results = g.Loop(g.size_scalar(batch), None, g.SequenceEmpty(), body=body)
    results.type = body.outputs[1].type
    joined = g.ConcatFromSequence(results, axis=1)
    # No facts pass through a sequence, but a declared rank and width are believed.
    joined.type, joined.shape = ir.TensorType(F32), ir.Shape([1, None, facts.width(parts[2])])
    return mark_restored(g.Gather(g.Reshape(joined, [-1, facts.width(parts[2])]), places))


def _body(g: Builder, parts: list[ir.Value], bounds: ir.Value, settings: dict[str, object]) -> ir.Graph:
    """Attends within the tokens between two neighbouring bounds, and appends the result to those before."""
    turn = ir.val("sequence", ir.DataType.INT64, [])
    goes_on = ir.val("goes_on", ir.DataType.BOOL, [])
    earlier = ir.Value(name="attended", type=ir.SequenceType(ir.TensorType(F32)))
    body = ir.Graph([turn, goes_on, earlier], [], nodes=[], name="one_sequence")
    inner = Builder(g.program, Scope(body, g.program.sizes(body, g.sizes), g.scope, g.program.graph.inputs))
    index = inner.Reshape(turn, [1])
    start, end = inner.Gather(bounds, index), inner.Gather(bounds, inner.Add(index, [1]))
    query, key, value, *mask = (inner.Slice(part, start, end, [1]) for part in parts)
    attended = inner.op("ms.MultiHeadAttention", query, key, value, None, *mask, **settings)
    still, results = inner.Identity(goes_on), inner.SequenceInsert(earlier, attended)
    results.type = earlier.type
    body.extend(inner.created)
    body.outputs.extend([still, results])
    return body
