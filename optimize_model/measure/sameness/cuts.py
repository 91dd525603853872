"""Splits a model into stages, each of which is fed the original's intermediate tensors.

Some operators turn a change in the last bit into a large one: an ArgMax at a near-tie, a rounded duration, the phase of
a near-zero number. No two runs then agree at the end. Stage by stage they still must, since each stage gets the same
bits in both models.
"""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from ...graph.nodes import op
from ...graph.ops import COMPARISONS

SELECTIONS = frozenset({"ArgMax", "ArgMin", "Hardmax", "TopK", "NonMaxSuppression"})
_STEPS = frozenset({"Ceil", "Floor", "Mod", "Round", "Sign", "DynamicQuantizeLinear", "QuantizeLinear"})
_ANGLES = frozenset({"Atan", "Cos", "CumSum", "DFT", "STFT", "Sin", "Tan"})
_AMPLIFIERS = SELECTIONS | COMPARISONS | _STEPS | _ANGLES
_EVEN_CUTS = 24  # for chaos that no single operator explains
_REACH = 6  # nodes


def fed_name(name: str) -> str:
    return f"{name} (of the original)"


def choose_cuts(original: ir.Model, candidate: ir.Model, *, chaotic: bool) -> list[str]:
    """The names of float tensors that both models compute, in order. Rewrites keep the name of what they replace."""
    kept = {value.name for value in _computed(candidate) if value.dtype and value.dtype.is_floating_point()}
    varying = set(original.graph.inputs)
    for node in original.graph:
        if not varying.isdisjoint(node.inputs) and op(node) not in ("Shape", "Size"):
            varying.update(node.outputs)
    common = [value for value in _computed(original) if value.name in kept and value in varying]
    shared, chosen = set(common), set(common[:: len(common) // _EVEN_CUTS + 1] if chaotic else ())
    for node in original.graph:
        if op(node) in (_AMPLIFIERS if chaotic else SELECTIONS):
            chosen.update(_nearest(node, shared, _REACH))
    return [value.name for value in common if value in chosen and value.name]


def _computed(model: ir.Model) -> list[ir.Value]:
    return [value for node in model.graph if op(node) != "Constant" for value in node.outputs if value.name]


def _nearest(node: ir.Node, shared: set[ir.Value], reach: int) -> Iterable[ir.Value]:
    for value in filter(None, node.inputs):
        if value in shared:
            yield value
        elif reach and (maker := value.producer()) is not None and op(maker) not in ("Shape", "Size"):
            yield from _nearest(maker, shared, reach - 1)


def expose(model: ir.Model, names: Iterable[str]) -> bool:
    """Makes the tensors outputs."""
    values = {value.name: value for value in _computed(model)}
    model.graph.outputs.extend(values[name] for name in names if not values[name].is_graph_output())
    return True


def cut(model: ir.Model, types: Mapping[str, ir.DataType]) -> bool:
    """Makes the tensors outputs, and feeds their consumers from new inputs. A declared type overrides `types`."""
    values = {value.name: value for value in _computed(model)}
    for name, dtype in types.items():
        fed = ir.Value(name=fed_name(name), type=ir.TensorType(values[name].dtype or dtype))
        model.graph.inputs.append(fed)
        for reader, slot in values[name].uses():
            reader.replace_input_with(slot, fed)
    return expose(model, types)
