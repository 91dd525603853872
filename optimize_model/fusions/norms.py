"""Layer and RMS normalization: x, or x less its mean, over the root of its mean square."""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_ir as ir

from ..analysis.algebra import agree, mentions, polynomial, power_of, times_term, upstream
from ..analysis.moments import Spread, is_mean, kept_shape, mean_square, of_centred, read_spreads
from ..analysis.operands import (
    aligned,
    is_single,
    need_free_rounding,
    need_full_precision,
    need_product_in_range,
    unexpanded,
    uniform,
)
from ..graph import facts
from ..graph.builder import Builder
from ..graph.dims import is_static, product
from ..graph.nodes import (
    attribute,
    both_orders,
    describe,
    is_private,
    need,
    only_first_output_used,
    op,
    operands,
    optional,
    private_producer,
    producer,
)
from ..graph.ops import NORMS, RESHAPES
from ..graph.rule import Replacement, RuleSet
from ..targets.kernels import need_kernel
from .rms_norm import decomposed, has_rms_norm

rules = RuleSet()
instance_rules = RuleSet()

_STATISTIC_DISTANCE = 6  # nodes
_MAX_COLUMNS = 1 << 16  # a norm needs a scale for each, whether or not the model has one


@rules.on("Mul", "Div", "Add", "Sub", name="layer-norm")
def fuse_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses LayerNorm and RMSNorm, with their scale and bias."""
    result = node.outputs[0]
    for value in upstream(result, _STATISTIC_DISTANCE) if facts.is_float(result) else ():
        for spread in read_spreads(value) if value is not result else ():
            if (fused := _read_normalized(g, result, value, spread)) is not None:
                return fused
    return None


def _read_normalized(g: Builder, result: ir.Value, radicand: ir.Value, spread: Spread) -> ir.Value | None:
    """`result` as a norm, times any factors, plus any terms."""
    x, mean, factor = spread.moment.x, spread.mean, spread.moment.factor
    variables = [x, radicand] if mean is None else [x, radicand, mean]
    whole, unit = polynomial(result, *variables, positive=radicand), power_of(x) | power_of(radicand, -0.5)
    main = next((term for term in whole if unit <= term), None)
    if main is None:
        return None
    others = {term: coefficient for term, coefficient in whole.items() if term != main}
    if mean is not None and not agree(others.pop(main - power_of(x) | power_of(mean), 0), -whole[main], x):
        return None
    if len(others) > 1 or any(mentions(term, variables) for term in (main - unit, *others)):
        return None
    norm = _plain_norm(g, x, spread.moment.axes, spread.epsilon / factor, centred=mean is not None)
    fused = times_term(g, norm, main - unit, whole[main] / math.sqrt(factor), result)
    for term, coefficient in others.items():
        fused = g.Add(fused, times_term(g, None, term, coefficient, result))
    return fused


@rules.on("BatchNormalization", name="layer-norm")
def fuse_own_statistics(g: Builder, node: ir.Node) -> Replacement | None:
    """A batch norm of one sample by its own statistics is a layer norm, with a channel for each row."""
    x, scale, shift, *statistics = operands(node)
    if any(map(facts.is_fixed, statistics)) or len(node.outputs) > 1 or attribute(node, "training_mode", 0):
        return None
    axes = [axis for axis in range(facts.rank(x)) if axis != 1]
    mean, variance = (g.reshape(value, kept_shape(x, axes)) for value in statistics)
    moment = mean_square(variance)
    spread = None if moment is None else of_centred(moment, attribute(node, "epsilon", 1e-5))
    if spread is None or (spread.moment.x, spread.moment.axes) != (x, axes) or not is_mean(mean, x, axes):
        return None
    need(agree(spread.moment.factor, 1, x), "its variance is scaled")
    need([uniform(unexpanded(g, value)) for value in (scale, shift)] == [1, 0], "each row has weights of its own")
    return _plain_norm(g, x, axes, spread.epsilon, centred=True)


def _plain_norm(g: Builder, x: ir.Value, axes: list[int], epsilon: float, *, centred: bool) -> ir.Value:
    name, dims, dtype = "LayerNormalization" if centred else "RMSNormalization", facts.shape(x), facts.dtype(x)
    axes = list(itertools.dropwhile(lambda axis: dims[axis] == 1, axes)) or axes
    need(axes == list(range(axes[0], len(dims))), f"{describe(x)} is not normalized over its last axes")
    if len(axes) > 1 and (reshape := producer(x, *RESHAPES)) is not None:
        rows = operands(reshape)[0]
        if (facts.fact(rows).shape or ())[-1:] == (product(dims[axes[0] :]),):
            return g.reshape(_plain_norm(g, rows, [facts.rank(rows) - 1], epsilon, centred=centred), dims)
    if centred and not is_static(dims[axes[0] :]) and _is_instance_norm(g, x, axes):
        ones, zeros = (g.constant(np.full(facts.static(dims[1]), number), dtype) for number in (1, 0))
        return g.InstanceNormalization(x, ones, zeros, epsilon=float(epsilon))
    need(dtype != ir.DataType.DOUBLE, "the fused norms keep their statistics in float32")
    if centred or not has_rms_norm(g.program, dtype):
        need_kernel(g.program, name, dtype)
    columns = [facts.static(dim, "the normalized size") for dim in dims[axes[0] :]]
    need(0 < math.prod(columns) <= _MAX_COLUMNS, "a scale for so many columns would be a large weight")
    return g.op(name, x, g.constant(np.ones(columns), dtype, "ones"), axis=-len(axes), epsilon=float(epsilon))


def _is_instance_norm(g: Builder, x: ir.Value, axes: list[int]) -> bool:
    """Whether each channel is normalized by itself, on a provider where that operator is known to be faster."""
    return axes[0] == 2 and facts.dtype(x) == ir.DataType.FLOAT and g.program.target.is_tuned_for_cpu


@instance_rules.on("Mul", "Add", name="instance-norm")
def absorb_channel_affine(g: Builder, node: ir.Node) -> Replacement | None:
    """An InstanceNormalization takes the per-channel scale or shift after it, also one computed at run time."""
    for value, other in both_orders(node):
        if (norm := private_producer(value, "InstanceNormalization")) is None:
            continue
        (x, scale, shift), dims = operands(norm), facts.shape(value)
        if aligned(other, len(dims)) != (1, dims[1], *[1] * (len(dims) - 2)):
            continue
        need_full_precision(value)
        need_free_rounding(node.outputs[0])
        weight = g.reshape(other, dims[1:2])
        if op(node) == "Add":
            return g.copy(norm, x, scale, weight if uniform(shift) == 0 else g.Add(shift, weight))
        for part in (scale, shift):
            need_product_in_range(part, weight)
        scale = weight if uniform(scale) == 1 else g.Mul(scale, weight)
        return g.copy(norm, x, scale, shift if uniform(shift) == 0 else g.Mul(shift, weight))
    return None


def _per_column(g: Builder, value: ir.Value, norm: ir.Node) -> ir.Value | None:
    """A weight that broadcasts against the norm's result, shaped like the normalized axes; or a scalar."""
    dims = facts.shape(norm.outputs[0])
    if not (facts.is_fixed(value) or value.is_graph_input()) or facts.rank(value) > len(dims):
        return None
    columns, given = dims[facts.axis_of(norm, -1) :], facts.shape(value)
    if is_single(value):
        return g.reshape(value, ())
    return g.reshape(value, columns) if given == (1,) * (len(given) - len(columns)) + columns else None


def _is_only_scaled(value: ir.Value) -> bool:
    """Parallel branches normalize one tensor with different weights, and merging equal nodes has joined them."""
    maker = value.producer()
    return not value.is_graph_output() and all(
        op(reader) == "Mul" and maker and reader.graph is maker.graph and facts.is_fixed(reader.inputs[1 - index])
        for reader, index in value.uses()
    )


@rules.on("Mul", "Add", name="layer-norm")
def absorb_affine(g: Builder, node: ir.Node) -> Replacement | None:
    """A norm takes the scale or the shift after it into its own weights."""
    for value, other in both_orders(node):
        norm = producer(value, *(NORMS if op(node) == "Mul" else ["LayerNormalization"]))
        if norm is None or not only_first_output_used(norm) or not (is_private(value) or _is_only_scaled(value)):
            continue
        if (weight := _per_column(g, other, norm)) is None:
            continue
        x, scale, shift = *operands(norm)[:2], optional(norm, 2)
        if op(node) == "Add":
            added = (
                g.expand(weight, facts.shape(x)[facts.axis_of(norm, -1) :]) if shift is None else g.Add(shift, weight)
            )
            return g.copy(norm, x, scale, added)
        need(facts.dtype(scale) == facts.dtype(weight), "the scale has another type")
        if facts.dtype(weight) in facts.HALF_TYPES and uniform(scale) != 1:
            return None  # the product of two weights may not fit
        for part in filter(None, (scale, shift)):
            need_product_in_range(part, weight)
        replaces = uniform(scale) == 1 and facts.shape(scale) == facts.shape(weight)
        return g.copy(norm, x, weight if replaces else g.Mul(scale, weight), shift and g.Mul(shift, weight))
    return None


@rules.on("Cast", name="layer-norm")
def absorb_casts(g: Builder, node: ir.Node) -> Replacement | None:
    """A norm of half-precision data needs no casts to float32 around it."""
    norm, half = private_producer(node.inputs[0], *NORMS), facts.fact(node.outputs[0]).dtype
    widening = producer(norm.inputs[0], "Cast") if norm else None
    if norm is None or widening is None or half not in facts.HALF_TYPES or not only_first_output_used(norm):
        return None
    x = operands(widening)[0]
    if facts.dtype(x) != half or facts.dtype(widening.outputs[0]) != ir.DataType.FLOAT:
        return None
    if op(norm) == "LayerNormalization" or not has_rms_norm(g.program, half):
        need_kernel(g.program, op(norm), half)
    weights = [weight for weight in norm.inputs[1:] if weight is not None]
    for weight in weights:
        widened = (cast := producer(weight, "Cast")) is not None and facts.dtype(operands(cast)[0]) == half
        need(widened or np.abs(facts.array(weight)).max() <= float(half.max), "a weight does not fit the narrow type")
    # Whatever the type of the data, stash type 1 keeps the statistics in float32.
    return g.copy(norm, x, *(g.cast(weight, half) for weight in weights), stash_type=1)


@rules.on("Mul", name="layer-norm")
def scale_before_narrowing(g: Builder, node: ir.Node) -> Replacement | None:
    """A scale after the cast back to half precision moves before it, next to the norm."""
    for value, weight in both_orders(node):
        narrowing = private_producer(value, "Cast") if facts.fact(value).dtype in facts.HALF_TYPES else None
        norm = private_producer(narrowing.inputs[0], *NORMS) if narrowing else None
        if norm is not None and facts.is_constant(weight) and _per_column(g, weight, norm) is not None:
            wide = norm.outputs[0]
            return g.cast(g.Mul(wide, g.cast(weight, facts.dtype(wide))), facts.dtype(value))
    return None


@rules.on("SimplifiedLayerNormalization", required=True)
def standard_rms_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """ONNX Runtime's RMS norm claims the standard domain, where ONNX's checker does not know it."""
    need(only_first_output_used(node), "its statistics are read")
    x, scale = operands(node)
    axis, epsilon = attribute(node, "axis", -1), attribute(node, "epsilon", 1e-5)
    if facts.dtype(x) == facts.dtype(scale) and has_rms_norm(g.program, facts.dtype(x)):
        return g.RMSNormalization(x, scale, axis=axis, epsilon=epsilon)
    return decomposed(g, node)


@rules.on("ms.SkipLayerNormalization", "ms.SkipSimplifiedLayerNormalization", required=True)
def standard_skip_norm(g: Builder, node: ir.Node) -> Replacement | None:
    """The onnx target adds the residual in a node of its own."""
    if not g.program.target.standard_only:
        return None
    centred = op(node) == "ms.SkipLayerNormalization"
    name, total = "LayerNormalization" if centred else "RMSNormalization", g.Add(*node.inputs[:2])
    need_kernel(g.program, name, facts.dtype(total))
    total = g.add_bias(total, optional(node, 3 + centred))
    norm = g.op(name, total, *node.inputs[2 : 3 + centred], axis=-1, epsilon=attribute(node, "epsilon", 1e-12))
    return [norm, None, None, total]
