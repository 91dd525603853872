"""Decides which nodes of a float32 program can compute in float16."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.attention import BIAS
from ...graph.evaluate import MOVEMENT
from ...graph.facts import fact
from ...graph.nodes import CORE, attribute, op, optional, producer
from ...graph.ops import CONTROL_FLOW, ELEMENTWISE, NORMS, REDUCTIONS
from ...storage import release, subgraphs
from ...targets.operators import F16, F32, OPERATORS
from .ranges import Peaks

LARGEST = 2.0**14  # a quarter of float16's range, since other inputs give larger activations than the samples
SMALLEST = 2.0**-14  # below it float16 is subnormal, and loses precision
MASKED = -LARGEST  # leaves room to add two masks and a score
_LARGEST_SCORE = LARGEST / 4  # a mask must still outweigh it

# The input that takes an additive mask. It is clamped, so its size does not decide the node's type.
BIAS_INPUT = {"core.Attention": BIAS} | {
    name: record.attention_bias for name, record in OPERATORS.items() if record.attention_bias
}
# Inputs that are float32 whatever the data is.
FLOAT32_INPUTS = {name: record.float32_inputs for name, record in OPERATORS.items()} | dict.fromkeys(
    ("Resize", "core.GroupNorm"), (1, 2)
)
ANY_TYPE = frozenset({"Cast", "Shape", "Size"})

_MOVES = frozenset(MOVEMENT) | {"GatherElements", "GatherND", "Pad", "ScatterElements", "ScatterND", "Trilu", "Where"}
_CHEAP = _MOVES | ELEMENTWISE | REDUCTIONS | {"CumSum"}
_LAYERS = frozenset({
    "ArgMax", "ArgMin", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "Einsum", "Gemm",
    "GlobalAveragePool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LogSoftmax", "MatMul",
    "MaxPool", "PRelu", "Resize", "SimplifiedLayerNormalization", "Softmax", "SpaceToDepth", "TopK",
})  # fmt: skip
_WITH_FLOAT16 = (_CHEAP | _LAYERS | {name for name, record in OPERATORS.items() if F16 in record.cuda}) - {
    "Celu",
    "IsInf",
}
_SUMS = frozenset({"CumSum", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare"})
# An angle of 3000 has no fraction left in float16, and a bucket or an index depends on the last digit.
# A recurrent state would be rounded at every step, and a slow decay lost in that.
_NEED_EVERY_DIGIT = frozenset({"Ceil", "Cos", "Floor", "Mod", "Range", "Round", "Sin", "Tan", "core.Recurrence"})


def is_float32(value: ir.Value | None) -> bool:
    return fact(value).dtype == F32


def _is_residual(node: ir.Node) -> bool:
    is_norm = op(node) in NORMS or op(node) == "core.GroupNorm"
    return is_norm or (op(node) == "Add" and not any(map(facts.is_fixed, node.inputs)))


# Where rounding costs the most accuracy, in the order in which they are given up: the second rules out flash attention.
SENSITIVE: tuple[tuple[str, Callable[[ir.Node], bool]], ...] = (
    ("residual Adds and norms", _is_residual),
    ("attention", lambda node: op(node) in ("core.Attention", "core.Rotary")),
)


class Precision:
    """The nodes that stay in float32, and the values that do so across a subgraph's boundary.

    `caches` pairs past with present KV cache tensors. `float32_ends` are the model's inputs and
    outputs that keep their type in any case.
    """

    def __init__(
        self,
        graph: ir.Graph,
        peaks: Peaks,
        caches: Mapping[ir.Value, ir.Value],
        float32_ends: set[ir.Value],
        caution: int,
    ) -> None:
        nodes = list(graph.all_nodes())
        self._ties: dict[ir.Value, set[ir.Value]] = {}
        for group in (*(group for node in nodes for group in passed_on(node)), *caches.items()):
            for value in group:
                self._ties.setdefault(value, set()).update(group)
        sizes = _constant_peaks(nodes)
        measured = {item: peak for item, peak in peaks.items() if isinstance(item, ir.Value)}

        biases = [optional(node, BIAS_INPUT[op(node)]) for node in nodes if op(node) in BIAS_INPUT]
        biases += [node.inputs[0] for node in nodes if op(node) == "Softmax"]
        given_masks = self._spread(biases, _computed_from) & set(graph.inputs)
        masks = self._spread([*given_masks, *(value for value in sizes if sizes[value] > LARGEST)], _masked_by)
        self.too_large = masks | self._spread((value for value in measured if measured[value] > LARGEST), _moved_to)
        epsilons = [value for value in sizes if 0 < sizes[value] < SMALLEST and facts.known_scalar(value)]
        statistics = self._spread([*epsilons, *(node.outputs[0] for node in nodes if _sums(node))], _scaled_to)
        too_small = self._spread((value for value in measured if 0 < measured[value] < SMALLEST), _moved_to)
        self.out_of_range = self.too_large | statistics | too_small
        exact = self._spread((v for node in nodes if _needs_every_digit(node) for v in node.inputs), _computed_from)

        counting = _counting(nodes)
        self.overflowing = [
            node
            for node in nodes
            if node not in counting and (_touches(node, self.too_large) or peaks.get(node, 0) > _LARGEST_SCORE)
        ]
        self.nodes = counting | set(self.overflowing)
        self.nodes.update(node for _, is_sensitive in SENSITIVE[:caution] for node in filter(is_sensitive, nodes))
        for node in nodes:
            wanted_exact = _is_arithmetic(node) and not exact.isdisjoint(node.outputs)
            if wanted_exact or _needs_every_digit(node) or _touches(node, self.out_of_range) or not _has_half(node):
                self.nodes.add(node)
        self.values = self._spread(self.out_of_range | exact | float32_ends, lambda value: ())
        self._spare_round_trips(nodes, float32_ends | (self.too_large & set(graph.inputs)))

    def _spread(
        self, seeds: Iterable[ir.Value | None], step: Callable[[ir.Value], Iterable[ir.Value | None]]
    ) -> set[ir.Value]:
        """The float32 values that `step` leads to, in and out of subgraphs too."""
        pending, reached = list(seeds), set()
        while pending:
            if (value := pending.pop()) is not None and value not in reached and is_float32(value):
                reached.add(value)
                pending += [*step(value), *self._ties.get(value, ())]
        return reached

    def _spare_round_trips(self, nodes: list[ir.Node], float32_ends: set[ir.Value]) -> None:
        """Data that is only moved from one float32 place to another is not rounded on its way."""
        held = float32_ends - {value for node in nodes for value in node.outputs}
        between = []
        for node in nodes:
            data = [value for value in node.inputs if is_float32(value) and not facts.is_constant(value)]
            if op(node) in CONTROL_FLOW:
                held.update(self.values.intersection(node.outputs))
            elif node in self.nodes:
                held.update(node.outputs)
            elif op(node) in MOVEMENT and data and held.issuperset(data):
                held.update(node.outputs)
                between.append(node)
        for node in reversed(between):
            readers = {reader for value in node.outputs for reader in value.consumers() if op(reader) not in ANY_TYPE}
            if readers & self.nodes or self.values.intersection(node.outputs):
                self.nodes.add(node)


def passed_on(node: ir.Node) -> list[tuple[ir.Value, ...]]:
    """The groups of values that an If, Loop or Scan passes in and out, each of which must have one type."""
    if op(node) not in CONTROL_FLOW:
        return []
    bodies = list(subgraphs(node))
    if op(node) == "If":
        return list(zip(node.outputs, *(body.outputs for body in bodies)))
    (body,), counters = bodies, 2 if op(node) == "Loop" else 0
    entering = list(zip(node.inputs[counters:], body.inputs[counters:]))
    leaving = list(zip(node.outputs, body.outputs[counters // 2 :]))
    carried = len(entering) - attribute(node, "num_scan_inputs", 0)
    groups = [*map(tuple.__add__, entering[:carried], leaving[:carried]), *entering[carried:], *leaving[carried:]]
    return [tuple(value for value in group if value is not None) for group in groups]


def _constant_peaks(nodes: list[ir.Node]) -> dict[ir.Value, float]:
    peaks = {}
    for node in nodes:
        stored = [(value, fact(value).tensor) for value in node.inputs]
        if op(node) == "ConstantOfShape":
            stored.append((node.outputs[0], attribute(node, "value")))
        for value, tensor in stored:
            if value is not None and tensor is not None and tensor.dtype == F32 and value not in peaks:
                numbers = tensor.numpy()
                peaks[value] = float(np.fmax(numbers.max(initial=0), -numbers.min(initial=0)))
                release(tensor)
    return peaks


def _has_half(node: ir.Node) -> bool:
    known = all(value is None or fact(value).dtype is not None for value in node.inputs)
    # The runtime fuses a DequantizeLinear with its reader only if no Cast lies between them.
    quantized = any(producer(value, "DequantizeLinear") for value in node.inputs)
    convertible = node.domain == CORE or (op(node) in _WITH_FLOAT16 and op(node) != "Cast")
    return known and convertible and not quantized and any(map(is_float32, node.inputs))


def _touches(node: ir.Node, values: set[ir.Value]) -> bool:
    if op(node) in ANY_TYPE or op(node) in CONTROL_FLOW:
        return False
    apart = (BIAS_INPUT.get(op(node)), *FLOAT32_INPUTS.get(op(node), ()))
    inputs = [value for index, value in enumerate(node.inputs) if index not in apart]
    return not values.isdisjoint([*inputs, *node.outputs])


def _counting(nodes: list[ir.Node]) -> set[ir.Node]:
    """Arithmetic on positions and masks, which reads no weight or activation. It is cheap, and runs once."""
    found: set[ir.Node] = set()
    for node in nodes:
        floats = [value for value in node.inputs if value is not None and facts.is_float(value)]
        counted = all(value.producer() in found or facts.known_scalar(value) is not None for value in floats)
        if counted and (op(node) in _CHEAP or op(node) in ("ConstantOfShape", "Range")):
            found.add(node)
    return found


def _needs_every_digit(node: ir.Node) -> bool:
    return op(node) in _NEED_EVERY_DIGIT or (op(node) == "Cast" and ir.DataType(attribute(node, "to")).is_integer())


def _sums(node: ir.Node) -> bool:
    """Whether the result grows with the length of an axis, or is a square or an exponential about to be reduced."""
    grows = op(node) in ("Exp", "Pow") or (op(node) == "Mul" and node.inputs[0] is node.inputs[1])
    return op(node) in _SUMS or (grows and any(op(reader) in REDUCTIONS for reader in node.outputs[0].consumers()))


def _is_arithmetic(node: ir.Node) -> bool:
    """Cheap work, such as the outer product of positions and frequencies, and no layer."""
    if op(node) == "Einsum":
        operands_, _, result = attribute(node, "equation").partition("->")
        return set(operands_) <= set(result + ", ")
    return op(node) in _CHEAP or (op(node) == "MatMul" and (fact(node.inputs[0]).shape or ())[-1:] == (1,))


def _computed_from(value: ir.Value) -> Iterable[ir.Value | None]:
    node = value.producer()
    return node.inputs if node is not None and _is_arithmetic(node) else ()


def _moved_to(value: ir.Value) -> Iterable[ir.Value]:
    return (result for reader in value.consumers() if op(reader) in MOVEMENT for result in reader.outputs)


def _masked_by(value: ir.Value) -> Iterable[ir.Value]:
    """Where a huge number may end up. A constant that only bounds something does not."""
    for reader, index in value.uses():
        name = op(reader)
        bounded = name in ("Min", "Max") and not facts.is_constant(value)
        if name in _MOVES or name in ("Add", "Mul", "Neg", "Sub", "Sum") or bounded or (name, index) == ("Div", 0):
            yield from reader.outputs


def _scaled_to(value: ir.Value) -> Iterable[ir.Value]:
    """Where a sum or an epsilon goes before it meets the activations again."""
    for reader in value.consumers():
        others = [item for item in reader.inputs if item is not value and is_float32(item)]
        alone = all(map(facts.is_constant, others)) and op(reader) in _CHEAP
        if alone or (facts.is_constant(value) and op(reader) in ("Add", "Clip", "Max")):
            yield from reader.outputs
