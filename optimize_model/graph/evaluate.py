"""NumPy meanings of the operators that are folded. Those that only move data also work on symbolic elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .nodes import attribute, op

Evaluator = Callable[..., Any]


def _reshape(node: ir.Node, x: np.ndarray, target: np.ndarray) -> np.ndarray:
    copy_zeros = not attribute(node, "allowzero", 0)
    return x.reshape([x.shape[i] if size == 0 and copy_zeros else size for i, size in enumerate(target.tolist())])


def _flatten(node: ir.Node, x: np.ndarray) -> np.ndarray:
    axis = attribute(node, "axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def slice_range(size: int, start: int, end: int, step: int) -> range:
    """The positions that Slice takes. Going backwards it clamps the start to 0, which Python does not."""
    return range(size)[max(start, -size) : end : step]


def _slice(_: ir.Node, x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        axis, step = i if axes is None else axes[i], 1 if steps is None else int(steps[i])
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _split(node: ir.Node, x: np.ndarray, sizes: np.ndarray | None = None) -> list[np.ndarray]:
    axis, count = attribute(node, "axis", 0), len(node.outputs)
    lengths = [-(-x.shape[axis] // count)] * count if sizes is None else sizes.tolist()
    return np.split(x, np.cumsum(lengths)[:-1], axis)


def _trilu(node: ir.Node, x: np.ndarray, k: Any = None) -> np.ndarray:
    return (np.triu if attribute(node, "upper", 1) else np.tril)(x, 0 if k is None else k.item())


def _scatter(node: ir.Node, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    if attribute(node, "reduction", "none") != "none":
        raise ValueError("a reducing scatter is not folded")
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def _gather_elements(node: ir.Node, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    index: list[Any] = list(np.indices(indices.shape, sparse=True))
    index[attribute(node, "axis", 0)] = indices
    return x[tuple(index)]


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind not in "iu":
        return a / b
    if not np.all(b):
        raise ValueError("integer division by zero")
    return (a - np.fmod(a, b)) // b  # towards zero


def _reduction(function: Evaluator) -> Evaluator:
    def reduce(node: ir.Node, x: np.ndarray, axes: np.ndarray | None = None) -> Any:
        chosen = () if axes is None else tuple(axes.tolist())
        everything = not chosen and not attribute(node, "noop_with_empty_axes", 0)
        return function(x, axis=None if everything else chosen, keepdims=bool(attribute(node, "keepdims", 1)))

    return reduce


def _filled(node: ir.Node, dims: np.ndarray) -> np.ndarray:
    fill = attribute(node, "value")
    return np.full(dims.tolist(), np.float32(0) if fill is None else fill.numpy().reshape(()))


MOVEMENT: dict[str, Evaluator] = {
    "Concat": lambda node, *xs: np.concatenate(xs, attribute(node, "axis")),
    "Expand": lambda _, x, dims: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(dims.tolist()))),
    "Flatten": _flatten,
    "Gather": lambda node, x, indices: np.take(x, indices, attribute(node, "axis", 0)),
    "Identity": lambda _, x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda _, x, axes=None: np.squeeze(x, None if axes is None else tuple(axes.ravel().tolist())),
    "Tile": lambda _, x, repeats: np.tile(x, repeats.tolist()),
    "Transpose": lambda node, x: np.transpose(x, attribute(node, "perm")),
    "Unsqueeze": lambda _, x, axes: np.expand_dims(x, tuple(axes.ravel().tolist())),
}

_PLAIN: dict[str, Evaluator] = {
    "Abs": np.abs, "Add": np.add, "And": np.logical_and, "Ceil": np.ceil, "Cos": np.cos, "Div": _divide,
    "Equal": np.equal, "Exp": np.exp, "Floor": np.floor, "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan, "Less": np.less, "LessOrEqual": np.less_equal, "Log": np.log, "MatMul": np.matmul,
    "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not, "Or": np.logical_or, "Pow": np.power,
    "Reciprocal": np.reciprocal, "Round": np.rint, "Sign": np.sign, "Sin": np.sin, "Sqrt": np.sqrt,
    "Sub": np.subtract, "Tanh": np.tanh, "Where": np.where, "Xor": np.logical_xor,
    "Cast": lambda x: x,
    "Clip": lambda x, low=None, high=None: x if low is None and high is None else np.clip(x, low, high),
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Range": lambda start, limit, step: np.arange(start.item(), limit.item(), step.item()),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip

_WITH_NODE: dict[str, Evaluator] = {
    **MOVEMENT,
    "ConstantOfShape": _filled,
    "GatherElements": _gather_elements,
    "Mod": lambda node, a, b: (np.fmod if attribute(node, "fmod", 0) else np.mod)(a, b),
    "ReduceL2": _reduction(lambda x, **axes: np.sqrt(np.sum(np.square(x, dtype=float), **axes))),
    "ReduceMax": _reduction(np.max),
    "ReduceMean": _reduction(np.mean),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "ScatterND": _scatter,
    "Trilu": _trilu,
}

FOLDABLE = frozenset(_PLAIN) | frozenset(_WITH_NODE)


def evaluate(node: ir.Node, inputs: Sequence[np.ndarray | None], dtype: np.dtype[Any]) -> list[np.ndarray]:
    """The outputs of a `FOLDABLE` node, as `dtype`. Raises `ValueError` or `IndexError` where the node would fail."""
    name = op(node)
    with np.errstate(all="ignore"):
        result = _PLAIN[name](*inputs) if name in _PLAIN else _WITH_NODE[name](node, *inputs)
        parts = result if isinstance(result, list) else [result]
        return [np.asarray(part).astype(dtype, copy=False) for part in parts]
