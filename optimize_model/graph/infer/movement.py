"""Shapes of the operators that move data or make it from sizes."""

from __future__ import annotations

import onnx_ir as ir

from .. import facts
from ..dims import Dim, Shape, exact_quotient, product
from ..evaluate import slice_range
from ..nodes import Refusal, need, producer
from ..sizes import Sizes
from .call import Inferred, NodeCall, infers

_EXACT_FLOATS = 2**24
_FAR = 10**9  # a slice bound this large means "to the end": no axis of a dynamic size is longer


@infers("Shape")
def _shape(call: NodeCall) -> Inferred:
    return (len(call.shape()[call.attribute("start", 0) : call.attribute("end")]),)


@infers("Size")
def _size(call: NodeCall) -> Inferred:
    return ()


@infers("Reshape")
def _reshape(call: NodeCall) -> Inferred:
    target, source = call.entries(1), call.fact(0).shape
    source = None if source is None else call.shape()
    for axis, entry in enumerate(target):
        if entry == 0 and not call.attribute("allowzero", 0):
            target[axis] = None if source is None else source[axis]
        elif entry is not None and entry != -1 and not call.sizes.at_most(0, entry):
            target[axis] = None
    open_axes = [axis for axis, entry in enumerate(target) if entry is None or entry == -1]
    others = product(entry for entry in target if entry is not None and entry != -1)
    if -1 in target and call.trusted:
        call.sizes.learn_positive(others)
    target = [None if entry == -1 else entry for entry in target]
    if source is not None and len(open_axes) == 1 and others != 0:
        target[open_axes[0]] = exact_quotient(product(source), others)
    result = call.filled(target)
    if source is not None and call.trusted:
        call.sizes.learn_same_count(source, result)
    return result


@infers("Flatten")
def _flatten(call: NodeCall) -> Inferred:
    dims, axis = call.shape(), call.attribute("axis", 1)
    return product(dims[:axis]), product(dims[axis:])


@infers("Squeeze")
def _squeeze(call: NodeCall) -> Inferred:
    dims = call.shape()
    if not call.has(1):
        need(all(isinstance(dim, int) or call.sizes.at_most(2, dim) for dim in dims), "an axis may be 1")
        return tuple(dim for dim in dims if dim != 1)
    axes = {axis % len(dims) for axis in call.integers(1)}
    need(axes, "runtimes disagree on an empty list of axes")
    for axis in axes:
        call.require_equal(dims[axis], 1)
    return tuple(dim for axis, dim in enumerate(dims) if axis not in axes)


@infers("Unsqueeze")
def _unsqueeze(call: NodeCall) -> Inferred:
    dims, axes = list(call.shape()), call.integers(1)
    for axis in sorted(axis % (len(dims) + len(axes)) for axis in axes):
        dims.insert(axis, 1)
    return tuple(dims)


@infers("Transpose")
def _transpose(call: NodeCall) -> Inferred:
    dims = call.shape()
    return tuple(dims[axis] for axis in facts.permutation(call.node))


@infers("Expand")
def _expand(call: NodeCall) -> Inferred:
    dims, target = call.shape(), call.entries(1)
    ahead = max(len(dims) - len(target), 0)
    return call.broadcast(dims, call.filled([1] * ahead + _sizes_only(call.sizes, target)))


@infers("ConstantOfShape")
def _constant_of_shape(call: NodeCall) -> Inferred:
    return call.filled(_sizes_only(call.sizes, call.entries(0)))


def _sizes_only(sizes: Sizes, entries: list[Dim | None]) -> list[Dim | None]:
    return [entry if entry is not None and sizes.at_most(0, entry) else None for entry in entries]


@infers("Tile")
def _tile(call: NodeCall) -> Inferred:
    pairs = zip(call.shape(), call.entries(1), strict=True)
    return call.filled([None if repeat is None else dim * repeat for dim, repeat in pairs])


def _whole_number(call: NodeCall, index: int) -> Dim | None:
    """Also a float that is whole: a constant, or a size cast to a type that holds every position."""
    value = call.node.inputs[index]
    if call.fact(index).dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return call.entries(index)[0]
    if (number := facts.known_scalar(value)) is not None:
        return int(number) if float(number).is_integer() and abs(number) < _EXACT_FLOATS else None
    cast = producer(value, "Cast")
    return call.sizes.resolve(sizes[0]) if cast and (sizes := facts.known_contents(cast.inputs[0])) else None


@infers("Range")
def _range(call: NodeCall) -> Inferred:
    start, limit, step = (_whole_number(call, index) for index in range(3))
    if start is None or limit is None or not isinstance(step, int) or step == 0:
        return call.filled([None])
    span = call.sizes.maximum(call.sizes.resolve(limit - start if step > 0 else start - limit), 0)
    return (call.sizes.floor_divide(span + abs(step) - 1, abs(step)),)


@infers("Concat")
def _concat(call: NodeCall) -> Inferred:
    shapes = [call.shape(index) for index in range(len(call.node.inputs))]
    axis = facts.axis_of(call.node, 0)
    # ONNX Runtime does not look at the other axes of an empty operand, so only a non-empty one is a witness.
    solid = [dims for dims in shapes if call.sizes.at_most(1, dims[axis])] or shapes[-1:]
    result = list(solid[0])
    for dims in solid[1:]:
        result = [a if i == axis else call.require_equal(a, b) for i, (a, b) in enumerate(zip(result, dims))]
    result[axis] = sum(dims[axis] for dims in shapes)
    return tuple(result)


@infers("Split")
def _split(call: NodeCall) -> Inferred:
    dims, axis, count = call.shape(), facts.axis_of(call.node, 0), len(call.node.outputs)
    if call.has(1):
        lengths = call.entries(1)
    else:
        chunk = call.sizes.floor_divide(dims[axis] + count - 1, count)
        lengths = [*[chunk] * (count - 1), dims[axis] - chunk * (count - 1)]
    return [call.filled([*dims[:axis], length, *dims[axis + 1 :]], output) for output, length in enumerate(lengths)]


def slice_position(sizes: Sizes, bound: Dim, size: Dim) -> Dim:
    """Where a bound of a forward Slice falls on an axis."""
    if isinstance(bound, int) and abs(bound) >= _FAR and not isinstance(size, int):
        return size if bound > 0 else 0
    if sizes.at_most(0, bound):
        return sizes.minimum(bound, size)
    if sizes.at_most(bound, -1):
        return sizes.maximum(size + bound, 0)
    raise Refusal("the sign of a slice bound is unknown")


def _slice_length(sizes: Sizes, size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim | None:
    if start is None or end is None or not isinstance(step, int):
        return None
    if step < 0 and isinstance(end, int) and end >= _FAR:
        return None  # empty by the standard, and back to the first element in ONNX Runtime
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(slice_range(size, start, end, step))
    if step < 0:
        return size if step == -1 and start == -1 and isinstance(end, int) and end <= -_FAR else None
    try:
        span = sizes.maximum(slice_position(sizes, end, size) - slice_position(sizes, start, size), 0)
    except Refusal:
        return None
    return sizes.floor_divide(span + step - 1, step)


@infers("Slice")
def _slice(call: NodeCall) -> Inferred:
    source, starts, ends = call.shape(), call.entries(1), call.entries(2)
    axes = call.integers(3) if call.has(3) else range(len(starts))
    steps = call.entries(4) if call.has(4) else [1] * len(starts)
    dims: list[Dim | None] = list(source)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        dims[axis] = _slice_length(call.sizes, source[axis], start, end, step)
    return call.filled(dims)


@infers("Gather")
def _gather(call: NodeCall) -> Inferred:
    dims, axis = call.shape(), facts.axis_of(call.node, 0)
    return dims[:axis] + call.shape(1) + dims[axis + 1 :]


@infers("GatherElements")
def _gather_elements(call: NodeCall) -> Inferred:
    return call.shape(1)


@infers("GatherND")
def _gather_nd(call: NodeCall) -> Inferred:
    *outer, depth = call.shape(1)
    return (*outer, *call.shape()[call.attribute("batch_dims", 0) + facts.static(depth) :])


@infers("NonZero")
def _non_zero(call: NodeCall) -> Inferred:
    return call.filled([max(len(call.shape()), 1), None])


@infers("Pad")
def _pad(call: NodeCall) -> Inferred:
    source, pads = call.shape(), call.entries(1)
    dims: list[Dim | None] = list(source)
    axes = call.integers(3) if call.has(3) else range(len(source))
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        dims[axis] = None if before is None or after is None else source[axis] + before + after
    return call.filled(dims)


@infers("Resize")
def _resize(call: NodeCall) -> Inferred:
    source = call.shape()
    if call.attribute("axes") or call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        return call.filled([None] * len(source))
    if call.has(3) and call.shape(3) != (0,):
        return call.filled(call.entries(3))
    cropping = call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if cropping or call.fact(2).tensor is None:
        return call.filled([None] * len(source))
    scales = facts.array(call.node.inputs[2]).tolist()
    return call.filled([dim * int(s) if s == int(s) else None for dim, s in zip(source, scales, strict=True)])


@infers("DepthToSpace")
def _depth_to_space(call: NodeCall) -> Shape:
    (batch, channels, height, width), block = call.shape(), call.attribute("blocksize")
    return batch, call.sizes.floor_divide(channels, block * block), height * block, width * block
