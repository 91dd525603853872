"""Cuts and joins an export's graphs into those that GenAI runs. No node changes; they are optimized afterwards."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from ...models.decoders import cannot_run
from ...models.roles import read_signature
from ...models.signature import Input, Role, Signature

FRAMES = 3000
"""GenAI takes no other number of mel frames."""
_KINDS, STATE_KINDS = ("key", "value"), ("conv", "recurrent")
ATTENTION, CONVOLUTION, RECURRENCE = "full_attention", "conv", "linear_attention"


def template(names: Sequence[str], layers: Sequence[int] | None = None) -> str | None:
    """The pattern with %d that gives these names for their layers, by default 0, 1, and so on."""
    layers = layers or range(len(names))
    for number in re.finditer(str(layers[0]), names[0]):
        before, after = names[0][: number.start()], names[0][number.end() :]
        if "%" not in names[0] and all(name == f"{before}{layer}{after}" for layer, name in zip(layers, names)):
            return f"{before}%d{after}"
    return None


def layer_kinds(signature: Signature) -> list[tuple[str, list[Input]]]:
    """The inputs that each layer carries, in order, and what GenAI calls such a layer. Raises OptionError."""
    layers: list[tuple[str, list[Input]]] = []
    for spec in signature.with_role(Role.PAST, Role.STATE):
        kind, members = layers[-1] if layers else ("", [])
        if spec.role is Role.PAST and kind == ATTENTION and len(members) == 1:
            members.append(spec)
        elif spec.role is Role.PAST or len(spec.shape) == 3:
            layers.append((ATTENTION if spec.role is Role.PAST else CONVOLUTION, [spec]))
        elif kind == CONVOLUTION and len(spec.shape) == 4:
            layers[-1] = RECURRENCE, [*members, spec]
        else:
            raise cannot_run(f"its state {spec.name!r} is neither a convolution's nor a recurrence's after one")
    states = {(kind, *(spec.shape[1:] for spec in members)) for kind, members in layers if kind != ATTENTION}
    if len(states) > 1:
        raise cannot_run("its layers carry states of different kinds or sizes, and GenAI allocates one")
    return layers


def adapt_decoder(model: ir.Model) -> bool:
    """Gives a decoder the inputs that GenAI feeds, under names that it can spell. Returns whether it had to."""
    changed = _take_branch(model, with_past=True) | _drop_counters(model)
    signature, graph = read_signature(model), model.graph
    values = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    caches, cross = signature.with_role(Role.PAST), signature.with_role(Role.CROSS_PAST)
    if signature.with_role(Role.STATE):
        changed |= _name_hybrid(signature, values)
    elif all(spec.present for spec in caches):
        changed |= _number([values[spec.name] for spec in caches], "past_key_values.{}.{}")
        changed |= _number([values[spec.present] for spec in caches], "present.{}.{}")
    changed |= _number([values[spec.name] for spec in cross], "past_key_values.{}.encoder.{}")
    if cross or not (ids := signature.with_role(Role.IDS)):
        return changed
    masks, positions = signature.with_role(Role.MASK), signature.with_role(Role.POSITIONS)
    dtype = (positions or ids)[0].dtype
    if not masks:  # nothing reads it yet, but it will say how long each row is
        shape = ir.Shape([ids[0].shape[0], "total_sequence_length"])
        graph.inputs.append(ir.Value(name="attention_mask", type=ir.TensorType(dtype), shape=shape))
    elif masks[0].dtype != dtype:
        _retype(graph, values[masks[0].name], dtype)
    return changed or not masks or masks[0].dtype != dtype


def _drop_counters(model: ir.Model) -> bool:
    """transformers' caches pass integers along that no result depends on. One that does stays, and is refused."""
    counters = read_signature(model).with_role(Role.COUNTER)
    if not counters:
        return False
    graph, unread = model.graph, {spec.present for spec in counters}
    kept = [value for value in graph.outputs if value.name not in unread]
    graph.outputs.clear()
    graph.outputs.extend(kept)
    RemoveUnusedNodesPass()(model)
    for value in [value for value in graph.inputs if value.name in {spec.name for spec in counters}]:
        if not value.uses():
            graph.inputs.remove(value)
    return True


def _name_hybrid(signature: Signature, values: Mapping[str | None, ir.Value]) -> bool:
    """GenAI finds each kind of layer by its names, and sizes a state by its declared shape."""
    if not all(spec.present for spec in signature.with_role(Role.PAST, Role.STATE)):
        return False
    for layer, (kind, members) in enumerate(layer_kinds(signature)):
        stem, endings = ("past_key_values", _KINDS) if kind == ATTENTION else ("past", STATE_KINDS)
        for spec, ending in zip(members, endings):
            past, present = values[spec.name], values[spec.present]
            past.name, present.name = f"{stem}.{layer}.{ending}", f"present.{layer}.{ending}"
            past.shape = ir.Shape(spec.shape)
            present.shape = present.shape if kind == ATTENTION else past.shape.copy()
    return True


def _number(values: list[ir.Value], pattern: str) -> bool:
    if len(values) % 2 or not values or all(template([v.name or "" for v in values[kind::2]]) for kind in (0, 1)):
        return False
    for index, value in enumerate(values):
        value.name = pattern.format(index // 2, _KINDS[index % 2])
    return True


def _retype(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> None:
    uses = list(value.uses())
    cast = ir.node("Cast", [value], {"to": int(value.dtype or dtype)})
    graph.insert_before(graph[0], cast)
    for reader, slot in uses:
        reader.replace_input_with(slot, cast.outputs[0])
    value.type = ir.TensorType(dtype)


def _take_branch(model: ir.Model, *, with_past: bool) -> bool:
    """Keeps one half of a merged decoder."""
    graph, signature = model.graph, read_signature(model)
    names = [spec.name for spec in signature.with_role(Role.CACHE_BRANCH)]
    flags = [value for value in graph.inputs if value.name in names]
    choice = next((node for node in graph if node.op_type == "If" and node.inputs[0] in flags), None)
    if choice is None:
        return False
    body = choice.attributes["then_branch" if with_past else "else_branch"].as_graph()
    results, nodes, weights = list(body.outputs), list(body), list(body.initializers.values())
    body.outputs.clear()
    body.initializers.clear()
    body.remove(nodes)
    graph.insert_before(choice, nodes)
    for weight in weights:
        graph.initializers.add(weight)
    copies = [ir.node("Identity", [result]) for result in results]
    graph.insert_before(choice, copies)
    ir.convenience.replace_nodes_and_values(graph, choice, [], [], choice.outputs, [copy.outputs[0] for copy in copies])
    # The half with a past gives empty stand-ins for the cross-attention cache.
    unused = {spec.present for spec in signature.with_role(Role.CROSS_PAST)} if with_past else set()
    for other in choice.attributes.values():
        for node in other.as_graph().all_nodes():
            for slot in range(len(node.inputs)):
                node.replace_input_with(slot, None)
    graph.remove(choice, safe=True)
    _keep_outputs(model, [value for value in graph.outputs if value.name not in unused])
    return True


def _keep_outputs(model: ir.Model, outputs: list[ir.Value]) -> None:
    graph = model.graph
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    RemoveUnusedNodesPass()(model)
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    NameFixPass()(model)


def add_cross_cache(encoder: ir.Model, first_step: ir.Model, count: int) -> None:
    """GenAI takes the cross-attention cache from the encoder, and exports compute it in the decoder's first step."""
    graph, features = encoder.graph, encoder.graph.inputs[0]
    dims = list(features.shape or ())
    if len(graph.inputs) > 1 or len(dims) != 3 or (isinstance(dims[2], int) and dims[2] != FRAMES):
        raise cannot_run(f"GenAI feeds an audio encoder (batch, mel bins, {FRAMES}) and nothing else")
    _take_branch(first_step, with_past=False)
    caches = [value for value in first_step.graph.outputs if re.search("present.*(encoder|cross)", value.name or "")]
    if len(caches) != count or first_step.opset_imports[""] != encoder.opset_imports[""]:
        raise cannot_run("its encoder and its decoders are not of one export; export them again")
    _keep_outputs(first_step, caches)
    step, signature = first_step.graph, read_signature(first_step)
    # The projections may read the batch size from the tokens. Any token will do, and simplifying removes its work.
    graph.extend(start := _start_tokens(features))
    sources = {Role.CONTEXT: graph.outputs[0], Role.IDS: start[-1].outputs[0]}
    for spec, value in zip(signature.inputs, list(step.inputs)):
        if spec.role not in sources:
            raise cannot_run(f"GenAI has nothing to feed its input {spec.name!r}")
        value.replace_all_uses_with(sources[spec.role])
    nodes, weights = list(step), list(step.initializers.values())
    step.outputs.clear()
    step.initializers.clear()
    step.remove(nodes)
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        value.name = value.name and f"decoder/{value.name}"
    graph.extend(nodes)
    for weight in weights:
        graph.initializers.add(weight)
    for index, value in enumerate(caches):
        value.name = f"present.{index // 2}.encoder.{_KINDS[index % 2]}"
        value.shape = value.shape and ir.Shape([dims[0], value.shape[1], FRAMES // 2, value.shape[3]])
    encoder.opset_imports.update(first_step.opset_imports)
    _keep_outputs(encoder, [graph.outputs[0], *caches])


def _start_tokens(features: ir.Value) -> list[ir.Node]:
    """Nodes that end in zeros of the shape (batch, 1)."""
    zero, one = (ir.node("Constant", [], {"value": ir.tensor(np.array([n], np.int64))}) for n in (0, 1))
    shape = ir.node("Shape", [features])
    batch = ir.node("Gather", [shape.outputs[0], zero.outputs[0]])
    dims = ir.node("Concat", [batch.outputs[0], one.outputs[0]], {"axis": 0})
    return [zero, one, shape, batch, dims, ir.node("Expand", [zero.outputs[0], dims.outputs[0]])]
