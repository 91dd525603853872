"""Writes a mixture as `core.Experts`, which `graph/experts.py` describes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import as_atom, product
from ...graph.nodes import Refusal, describe, need, op
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from ...graph.tags import Tag
from ...storage import release
from ...targets.kernels import need_kernel
from ...targets.operators.experts import quantized_tile
from .layer import Expert, Strided, read_expert
from .routers import ROUTER, Router
from .sums import Mixture, read_mixture, sum_goes_on
from .weighting import chosen_experts, is_never_negative, slot_weights

rules = RuleSet()

NAME = "experts"
# From this many weights in an expert, packing them in each run costs a prompt more than the saved nodes gain.
_COSTLY_TO_PACK = 1 << 15
_SLOWER = "in floats, MoE is slower on a prompt than these nodes; --quantize or --enable experts fuses them"
_Parts = tuple[tuple[Strided | None, ...], ...]
_STACKED = Tag[dict[_Parts, ir.Value]]("stacked")  # on a weight, so that the branches of an If share one stack


@rules.on("Add", "Sum", "Mul", "Gemm", "MatMul", "ReduceSum", "ScatterND", "ScatterElements", name=NAME)
def fuse_experts(g: Builder, node: ir.Node) -> Replacement | None:
    """Fuses the experts that a router chooses among."""
    router, result = ROUTER.get(node), node.outputs[0]
    if router is None or router.is_settled or not facts.is_float(result) or sum_goes_on(result):
        return None
    # A result as narrow as the slots is the router's own arithmetic.
    if facts.width(result) <= router.top_k or product(facts.shape(result)) != router.tokens * facts.width(result):
        return None
    try:
        mixture = read_mixture(router, result)
        if len(mixture.terms) < router.experts:
            router.found = max(router.found, len(mixture.terms))
            return None
        column = as_atom(mixture.column)
        assert column is not None
        terms = (mixture.terms[expert] for expert in range(router.experts))
        experts = [read_expert(mixture.slots, term, column, facts.dtype(result)) for term in terms]
    except Refusal as refusal:
        if not router.refusal and facts.width(result) != router.experts:  # as wide as that, it may be the router's too
            router.refusal = str(refusal)
        raise
    router.is_settled = True
    try:
        _need_unshared(g, mixture, experts, result)
        fused = _write(g, mixture, experts)
    except Refusal as refusal:
        router.refusal = str(refusal)
        raise
    router.refusal, router.replaced = "", node
    total = g.cast(g.reshape(fused, facts.shape(result)), facts.dtype(result))
    for other in reversed(mixture.others):
        total = g.Add(g.reshape(other, facts.shape(result)), total)
    return total


def _need_unshared(g: Builder, mixture: Mixture, experts: list[Expert], result: ir.Value) -> None:
    """Whatever else reads an expert keeps its nodes alive, and a second copy of its weights."""
    layers = mixture.slots.layers
    stored = {linear.weight.stored for expert in experts for linear in (*expert.first, expert.second)}
    pending = list(stored)
    seen = set(pending)
    for value in pending:
        need(not value.is_graph_output(), f"{describe(value)} is an output of the model too")
        for reader, _ in value.uses():
            if op(reader) == "Shape" or (
                facts.is_fixed(value) and reader.graph not in (g.scope.graph, g.program.graph)
            ):
                continue
            need(reader in layers, f"{describe(reader)} reads the experts too")
            pending += [made for made in reader.outputs if made is not result and made not in seen]
            seen.update(reader.outputs)


def _write(g: Builder, mixture: Mixture, experts: list[Expert]) -> ir.Value:
    slots, router, sample = mixture.slots, mixture.slots.router, experts[0]
    x, (width, hidden) = sample.x, sample.second.weight.dims
    dtype = facts.dtype(x)
    need_kernel(g.program, "ms.MoE", dtype)
    need(all(expert.x is x for expert in experts), "its experts read different inputs")
    need(all(expert.activation == sample.activation for expert in experts), "its experts differ in their activations")
    linears = [linear for expert in experts for linear in (*expert.first, expert.second)]
    sizes = [(hidden, width)] * len(sample.first) + [(width, hidden)]
    need([linear.weight.dims for linear in linears] == sizes * len(experts), "its layers differ in their widths")
    if NAME not in g.program.enabled and not _wastes_work(mixture):
        _need_gain(g.program, router, width, width * hidden * len(sizes))
    weights = slot_weights(g, slots, [expert.weights for expert in experts])
    need(is_never_negative(weights), "the weights of its experts may be negative, which MoE cannot take")
    if facts.rank(x) not in (2, 3) or facts.width(x) != width:
        x = g.reshape(x, (router.tokens, width))
    if any(expert.input_weights for expert in experts):
        need(router.top_k == 1, "it weighs the input of each expert, and not the result")
        factors = slot_weights(g, slots, [expert.input_weights for expert in experts])
        x = g.Mul(x, g.cast(g.reshape(factors, (*facts.shape(x)[:-1], 1)), dtype))
    return g.op(
        "core.Experts",
        x,
        chosen_experts(g, router),
        g.cast(weights, dtype),
        _stacked(g, tuple(tuple(half.weight for half in expert.first) for expert in experts), dtype),
        _stacked(g, tuple(tuple(half.bias for half in expert.first) for expert in experts), dtype),
        _stacked(g, tuple((expert.second.weight,) for expert in experts), dtype),
        _stacked(g, tuple((expert.second.bias,) for expert in experts), dtype),
        **sample.activation._asdict(),
    )


def _need_gain(program: Program, router: Router, width: int, size: int) -> None:
    """Over nodes that compute only the chosen experts, each with `size` weights."""
    if router.is_for_integers:  # the plain nodes can be quantized for any target
        need_kernel(program, "ms.QMoE", ir.DataType.FLOAT16)
        tile = quantized_tile(on_gpu=program.target.on_gpu)
        need(width % tile == 0, f"QMoE needs a width that is a multiple of {tile}")
    else:
        need(size < _COSTLY_TO_PACK or not program.target.repacks_experts, _SLOWER)


def _wastes_work(mixture: Mixture) -> bool:
    """Whether the graph computes twice the experts that it needs, or copies the weights of those that it does."""
    router = mixture.slots.router
    products = (node for node in mixture.slots.layers if op(node) == "MatMul" and node.outputs[0] not in mixture.sums)
    copies = any(not any(map(facts.is_fixed, node.inputs)) for node in products)
    return copies or (mixture.is_dense and router.experts >= 2 * router.top_k)


def _stacked(g: Builder, parts: _Parts, dtype: ir.DataType) -> ir.Value | None:
    """The experts' matrices or biases in one tensor, with the rows of an expert's parts in turn."""
    if (first := next((part for own in parts for part in own if part), None)) is None:
        return None
    stored = facts.dtype(first.stored)  # narrower than the layer computes in, if the graph casts its weights
    need(all(facts.dtype(part.stored) == stored for own in parts for part in own if part), "its weights differ in type")
    made = _STACKED.get(first.stored) or _STACKED.set(first.stored, {})
    if parts not in made:
        dims = (len(parts), first.dims[0] * len(parts[0]), *first.dims[1:])
        made[parts] = g.lazy(lambda: _stack(parts, dims, stored), stored, dims, f"{first.stored.name}.experts")
    return g.cast(made[parts], dtype)


def _stack(parts: _Parts, dims: Sequence[int], dtype: ir.DataType) -> np.ndarray:
    stack = np.zeros(dims, dtype.numpy())
    wanted: dict[ir.Value, list[tuple[np.ndarray, Strided]]] = {}
    for expert, own in enumerate(parts):
        for row, part in enumerate(own):
            if part is not None:
                wanted.setdefault(part.stored, []).append((stack[expert, row :: len(own)], part))
    for stored, copies in wanted.items():
        tensor = facts.fact(stored).tensor
        assert tensor is not None
        elements = np.ravel(tensor.numpy())
        for rows, part in copies:
            strides = [stride * elements.itemsize for stride in part.strides]
            rows[...] = np.lib.stride_tricks.as_strided(elements[part.start :], part.dims, strides, writeable=False)
        release(tensor)
    return stack
