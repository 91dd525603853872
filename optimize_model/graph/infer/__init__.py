"""Infers the facts of a node's outputs from those of its inputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from ...storage import subgraphs
from ..dims import Shape
from ..evaluate import FOLDABLE
from ..facts import Fact, fact, set_fact
from ..nodes import Refusal, op
from ..sizes import Sizes
from ..tags import Tag
from . import compute, movement, neutral  # noqa: F401  (they register their rules)
from .call import SHAPE_RULES, TYPED_BY_OPERATOR, Inferred, NodeCall, infers, result_type
from .contents import infer_contents
from .fallback import declared_type, infer_by_schema

# A malformed node, like an unknown shape, costs its facts and never the run.
MALFORMED = Tag[bool]("malformed")  # on a node that fails whenever it runs; no rule looks at it
_UNKNOWABLE = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


def infer(node: ir.Node, sizes: Sizes, opset: int, *, trusted: bool) -> None:
    """Sets the facts of the outputs. A fact that has not changed stays the same object."""
    name, call = op(node), NodeCall(node, sizes, trusted=trusted)
    outputs = [Fact() for _ in node.outputs]
    MALFORMED.clear(node)
    with contextlib.suppress(Refusal), _noting_malformation(node):
        if name in SHAPE_RULES:
            dtype = None if name == "If" else result_type(call, name)
            # In case the shape is unknown. Quantizers and integer products give another type than they take.
            outputs[0].dtype = dtype if _is_result_type(node, dtype) else declared_type(node.outputs[0])
            inferred = SHAPE_RULES[name](call)
            for output, found in zip(outputs, inferred if isinstance(inferred, list) else [inferred]):
                output.dtype, dims = (found.dtype, found.shape) if isinstance(found, Fact) else (dtype, found)
                output.shape = None if dims is None else tuple(map(sizes.resolve, dims))
            infer_contents(call, name, outputs)
        else:
            outputs = infer_by_schema(call, opset)
    fixed = (name in FOLDABLE or name == "DequantizeLinear") and all(v is None or fact(v).fixed for v in node.inputs)
    for value, known in zip(node.outputs, outputs):
        known.fixed = fixed
        if known.shape is not None and any(isinstance(dim, int) and dim < 0 for dim in known.shape):
            known.shape = None
        if not known.says_the_same(fact(value)):
            set_fact(value, known)


@contextlib.contextmanager
def _noting_malformation(node: ir.Node) -> Iterator[None]:
    try:
        yield
    except _UNKNOWABLE:
        MALFORMED.set(node, True)


def _is_result_type(node: ir.Node, dtype: ir.DataType | None) -> bool:
    """Whether `result_type` is right for the node, without the help of its shape rule."""
    if node.domain:
        return dtype is not None and dtype.is_floating_point()
    return node.op_type in TYPED_BY_OPERATOR or _keeps_type(node.op_type)


@functools.cache
def _keeps_type(op_type: str) -> bool:
    if not onnx.defs.has(op_type):
        return True  # SimplifiedLayerNormalization
    schema = onnx.defs.get_schema(op_type)
    return (
        bool(schema.inputs)
        and schema.inputs[0].type_str == schema.outputs[0].type_str
        and op_type not in ("Loop", "Scan")
    )


@infers("If")
def _either_branch(call: NodeCall) -> Inferred:
    merged: list = []
    for output, results in enumerate(zip(*(branch.outputs for branch in subgraphs(call.node)))):
        one, other = map(fact, results)
        merged.append(Fact(one.dtype or other.dtype, _either_shape(call, one, other, output)))
    return merged


def _either_shape(call: NodeCall, one: Fact, other: Fact, output: int) -> Shape | None:
    if one.shape is None or other.shape is None or len(one.shape) != len(other.shape):
        return None
    return call.filled([a if a == b else None for a, b in zip(one.shape, other.shape)], output)


@infers("Loop", "Scan")
def _body_types(call: NodeCall) -> Inferred:
    (body,), count = subgraphs(call.node), len(call.node.outputs)
    results = body.outputs[len(body.outputs) - count :]
    found = [Fact(fact(result).dtype or declared_type(value)) for result, value in zip(results, call.node.outputs)]
    # What a Loop carries comes out as the last turn left it, or as it went in.
    for output, start in enumerate(call.node.inputs[2:] if op(call.node) == "Loop" else ()):
        found[output].shape = _either_shape(call, fact(start), fact(results[output]), output)
    return [*found]
