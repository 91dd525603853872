"""Fewer nodes for the onnx target only: ONNX Runtime's CPU kernels run these forms slower than the long ones."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...analysis.operands import uniform
from ...graph import facts, opsets
from ...graph.builder import Builder
from ...graph.dims import Shape
from ...graph.nodes import Refusal, attribute, both_orders, need, op, operands, private_producer, producer
from ...graph.ops import RESHAPES
from ...graph.rule import Replacement, RuleSet
from .matmuls import is_outer_product

final = RuleSet()

_EXTREMES = {"ReduceMax": "ArgMax", "ReduceMin": "ArgMin", "ArgMax": "ReduceMax", "ArgMin": "ReduceMin"}


def _is_portable(g: Builder) -> bool:
    return g.program.target.standard_only


@final.on("MatMul")
def multiply_outer_product(g: Builder, node: ir.Node) -> Replacement | None:
    """A column times a row is a Mul that broadcasts (onnx target)."""
    # A Transpose behind it is the better catch, and needs to find a MatMul.
    turned = any(op(reader) == "Transpose" for reader in node.outputs[0].consumers())
    return g.Mul(*node.inputs) if _is_portable(g) and not turned and is_outer_product(node) else None


@final.on("Add")
def select_masked_scores(g: Builder, node: ir.Node) -> Replacement | None:
    """Adding 0 or minus infinity to each score is selecting the score or minus infinity (onnx target)."""
    for scores, mask in both_orders(node) if _is_portable(g) else ():
        where = private_producer(mask, "Where")
        # A mask that broadcasts is selected once for all heads, which is less work.
        if where is not None and facts.shape(mask) == facts.shape(node.outputs[0]):
            condition, *branches = operands(where)
            fills = [facts.scalar_for(branch, condition) for branch in branches]
            if set(fills) == {0, -math.inf}:
                return g.Where(condition, *(scores if fill == 0 else value for fill, value in zip(fills, branches)))
    return None


@final.on(*_EXTREMES)
def extreme_with_position(g: Builder, node: ir.Node) -> Replacement | None:
    """One TopK gives the largest or smallest element and its position (onnx target)."""
    x = operands(node)[0]
    if not _is_portable(g) or facts.fact(x).dtype != ir.DataType.FLOAT:
        return None
    for twin in (reader for reader in x.consumers() if op(reader) == _EXTREMES[op(node)] and g.scope.is_ahead(reader)):
        reduction, position = (node, twin) if op(node).startswith("Reduce") else (twin, node)
        axis, first_of_ties = facts.axis_of(position, 0), not attribute(position, "select_last_index", 0)
        kept = all(attribute(each, "keepdims", 1) for each in (node, twin))
        if kept and first_of_ties and facts.reduced_axes(reduction) == [axis]:
            found = g.multi("TopK", 2, x, [1], axis=axis, largest=int(op(reduction) == "ReduceMax"))
            return dict(zip((reduction.outputs[0], position.outputs[0]), found))
    return None


def _made_by(value: ir.Value, *ops: str) -> ir.Node:
    """The operator behind a value, past any casts of numbers to floats."""
    while (cast := producer(value, "Cast")) and facts.is_float(value) and not producer(cast.inputs[0], "Not"):
        value = operands(cast)[0]
    if (node := producer(value, *ops)) is None:
        raise Refusal("it is not a cross-entropy")
    return node


def _total(value: ir.Value) -> ir.Value:
    """The vector that the value is the sum of."""
    node = _made_by(value, "ReduceSum")
    need(facts.rank(operands(node)[0]) == 1 and facts.reduced_axes(node) == [0], "it is not the sum of a vector")
    return operands(node)[0]


def _unless_ignored(value: ir.Value, ignored: ir.Value) -> ir.Value:
    condition, fill, kept = operands(_made_by(value, "Where"))
    need(condition is ignored and uniform(fill) == 0, "ignored labels do not count as 0")
    return kept


def _reshaped(value: ir.Value, dims: Shape) -> ir.Value:
    source = operands(_made_by(value, *RESHAPES))[0]
    need(facts.shape(source) == dims, "it is not a cross-entropy")
    return source


@final.on("Div")
def cross_entropy(g: Builder, node: ir.Node) -> Replacement | None:
    """The mean loss of a log-softmax at the labels that are not ignored is one operator (onnx target)."""
    result = node.outputs[0]
    if not _is_portable(g) or facts.fact(result).shape != () or not facts.is_float(result):
        return None
    need(g.program.ceiling >= opsets.INTRODUCED["SoftmaxCrossEntropyLoss"], "the opset is too low")
    losses, counted = map(_total, operands(node))
    ignored = operands(_made_by(operands(_made_by(counted, "Cast"))[0], "Not"))[0]
    labels, marker = operands(_made_by(ignored, "Equal"))
    column = (*facts.shape(labels), 1)
    picked = _made_by(_negated_column(_unless_ignored(losses, ignored), column), "GatherElements")
    need(_unless_ignored(_reshaped(operands(picked)[1], facts.shape(labels)), ignored) is labels, "other labels")
    softmax = _made_by(operands(picked)[0], "LogSoftmax")
    logits = operands(softmax)[0]
    need(facts.rank(logits) == 2 and facts.axis_of(picked, 0) == facts.axis_of(softmax, -1) == 1, "no class axis")
    need(g.sizes.resolve(facts.shape(logits)[0]) == facts.shape(labels)[0], "rows and labels may differ in number")
    need(facts.shape(marker) in ((), (1,)), "the ignored label differs between rows")
    # A stated limit: the mean of an empty batch, NaN in the long form, is an error in ONNX Runtime's operator.
    # The long form sums half-precision losses in float32, and the operator sums in the type that it is given.
    wide = g.cast(logits, ir.DataType.FLOAT) if facts.dtype(logits) in facts.HALF_TYPES else logits
    loss = g.SoftmaxCrossEntropyLoss(wide, labels, ignore_index=facts.integers(marker)[0], reduction="mean")
    return g.cast(loss, facts.dtype(result))


def _negated_column(value: ir.Value, column: Shape) -> ir.Value:
    """Reshapes move behind element-wise operators, so the Neg works on the column."""
    return operands(_made_by(_reshaped(value, column), "Neg"))[0]
