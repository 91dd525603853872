"""`--quantize`: products with weights, vocabulary lookups and convolutions, on integers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ...analysis.linear import without_bias
from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import describe, op, operands, optional, private_producer
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from . import products
from .convolutions import Convolutions, find_convolutions
from .packing import Packer
from .plan import PRODUCTS, Plan, make_plan
from .recipes import Recipe, Recipes, recipe_key
from .smoothing import smoothed
from .weights import BLOCKS, CHANNELS, GPU_BLOCKS, ROWS, Matrix, Rounded, Rounder

_DESCRIPTIONS = {
    CHANNELS: "per-channel",
    BLOCKS: f"in blocks of {BLOCKS.block}",
    GPU_BLOCKS: f"in symmetric blocks of {GPU_BLOCKS.block}",
    ROWS: "by embedding row",
}


def quantize(program: Program, *, bits: int, causal: bool, ids: Collection[str], recipes: Recipes | None) -> None:
    """`causal` says that the model is a decoder, and `ids` names its inputs that hold tokens."""
    plan = make_plan(program, bits=bits, causal=causal, ids=ids, recipes=recipes)
    found = find_convolutions(program)
    calibrated = {node: recipe for node in found if recipes and (recipe := recipes.get(recipe_key(found[node])))}
    plan.spared += len(found) - len(calibrated) if recipes else 0
    for text in _notes(program, plan, list(calibrated.values()), f"int{bits}"):
        program.note("quantization", text)
    if found and recipes is None and sum(m.channels * m.depth for m in found.values()) > _size(plan) / 50:
        program.note(
            "convolutions-in-floats", f"{len(found)} convolutions stay in floats; with --data they are quantized too"
        )
    rules, convolutions = RuleSet(), Convolutions(calibrated)
    rules.on(*PRODUCTS, "Gather", name="quantize")(_Quantizer(plan).replace)
    rules.on("Add", name="quantize")(_add_bias)
    for name, replace in {"Conv": convolutions.convolve, "MaxPool": convolutions.pool, "Add": convolutions.add}.items():
        rules.on(name, name="quantize")(replace)
    rewrite(program, rules)  # no folding yet: a weight looks private until its last reader is rewritten


def _size(plan: Plan) -> int:
    return sum(matrix.channels * matrix.depth for matrix in plan.matrices(*PRODUCTS))


def _notes(program: Program, plan: Plan, convolutions: list[Recipe], flag: str) -> list[str]:
    grids = Counter(plan.grids.values())
    forms = Counter(str(recipe.form) for recipe in (*plan.recipes.values(), *convolutions))
    done = [f"{count} {form}" for form, count in forms.most_common()]
    done += [f"{grids[grid]} {'int8 ' * bool(forms)}{text}" for grid, text in _DESCRIPTIONS.items() if grids[grid]]
    notes = [f"{'quantized' if forms else 'int8'} weights: {', '.join(done)}"] if done else []
    if not done and not plan.spared:
        notes.append(f"{flag}: no weight to quantize")
    if program.target.on_gpu and plan.matrices(*PRODUCTS):
        notes.append(f"{flag}: set ORT_FPA_INTB_GEMM=1 where the model runs, for CUDA's fast float16 x {flag} GEMM")
    if plan.spared:
        notes.append(f"{flag}: {plan.spared} weights stay in floats, where integers would be slower or too inaccurate")
    if plan.uncalibrated:
        notes.append(f"{flag}: the data did not reach {plan.uncalibrated} weights, which are rounded without it")
    if plan.left:
        node, reason = next(iter(plan.left.items()))
        others = f" ({len(plan.left)} products are left in all)" if len(plan.left) > 1 else ""
        notes.append(f"{flag}: {describe(node)} is not quantized: {reason}{others}")
    return notes


class _Quantizer:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._rounder, self._packer = plan, Rounder(), Packer()
        self._shared: set[ir.Value] = set()

    def replace(self, g: Builder, node: ir.Node) -> Replacement | None:
        """Reads the weight as integers."""
        if (matrices := self._plan.readers.get(node)) is None:
            return None
        recipes = [self._plan.recipes[matrix] for matrix in matrices if matrix in self._plan.recipes]
        smoothing, depth = recipes[0].smoothing if recipes else None, matrices[0].depth
        weight = _side_by_side(g, [self._rounded(g, matrix) for matrix in matrices])
        if op(node) == "Gather":
            rows = products.lookup(g, operands(node)[1], weight, depth, facts.dtype(matrices[0].stored))
            return g.Mul(rows, g.constant(smoothing.factors, facts.dtype(rows))) if smoothing else rows
        x, bias = operands(node)[0], optional(node, 2)
        if products.is_shared(x):  # Its last reader no longer sees the others.
            self._shared.add(x)
        is_shared = x in self._shared
        if offsets := [recipe.bias for recipe in recipes if recipe.bias is not None]:
            bias = g.add_bias(g.constant(np.concatenate(offsets), facts.dtype(x)), bias)
        x, per_token = smoothed(g, x, smoothing) if smoothing else x, bool(recipes) and recipes[0].form.per_token
        product = products.Product(x, weight, depth, bias, per_token, is_shared)
        return products.attend(g, node, product) if op(node) == "ms.Attention" else products.multiply(g, product)

    def _rounded(self, g: Builder, matrix: Matrix) -> Rounded:
        if recipe := self._plan.recipes.get(matrix):
            return self._packer(g, matrix, recipe)
        return self._rounder(g, matrix, self._plan.grids[matrix])


def _side_by_side(g: Builder, parts: list[Rounded]) -> Rounded:
    if len(parts) == 1:
        return parts[0]
    widest = max((facts.dtype(part.scales) for part in parts), key=lambda dtype: dtype.itemsize)
    return parts[0]._replace(
        codes=g.Concat(*(part.codes for part in parts), axis=0),
        scales=g.Concat(*(g.cast(part.scales, widest) for part in parts), axis=0),
        zero_points=parts[0].zero_points and g.Concat(*(part.zero_points for part in parts), axis=0),
    )


def _add_bias(g: Builder, node: ir.Node) -> Replacement | None:
    """On the CPU, a product adds its bias while it turns its sums into floats."""
    x, bias = without_bias(node.outputs[0])
    if bias is None or not g.program.target.has_integer_products:
        return None
    if (product := private_producer(x, *products.BIAS_SLOTS)) is None:
        earlier, first = without_bias(x) if private_producer(x, "Add") else (x, None)
        return g.Add(earlier, g.Add(first, bias)) if first and private_producer(earlier, "Mul") else None
    *inputs, old_bias = (optional(product, index) for index in range(products.BIAS_SLOTS[op(product)] + 1))
    return g.copy(product, *inputs, g.add_bias(bias, old_bias))
