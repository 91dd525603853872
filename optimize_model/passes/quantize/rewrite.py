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
from .packing import Packer, side_by_side
from .plan import PRODUCTS, WeightPlan, make_plan
from .recipes import Recipe, Recipes, recipe_key
from .schemes import Scheme
from .smoothing import smoothed


def quantize(program: Program, scheme: Scheme, *, ids: Collection[str], recipes: Recipes | None) -> None:
    """`scheme` is for the weights that have no recipe, and `ids` names the inputs that hold tokens."""
    plan = make_plan(program, scheme, ids, recipes)
    found = find_convolutions(program)
    calibrated = {node: recipe for node in found if recipes and (recipe := recipes.get(recipe_key(found[node])))}
    plan.spared += len(found) - len(calibrated) if recipes else 0
    for text in _notes(program, plan, list(calibrated.values()), f"int{scheme.bits}"):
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


def _size(plan: WeightPlan) -> int:
    return sum(matrix.channels * matrix.depth for matrix in plan.matrices(*PRODUCTS))


def _notes(program: Program, plan: WeightPlan, convolutions: list[Recipe], flag: str) -> list[str]:
    schemes = Counter(str(recipe.scheme) for recipe in (*plan.recipes.values(), *convolutions))
    done = [f"{count} {scheme}" for scheme, count in schemes.most_common()]
    notes = [f"quantized weights: {', '.join(done)}"] if done else []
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
    def __init__(self, plan: WeightPlan) -> None:
        self._plan, self._packer = plan, Packer()
        self._shared: set[ir.Value] = set()

    def replace(self, g: Builder, node: ir.Node) -> Replacement | None:
        """Reads the weight as integers."""
        if (matrices := self._plan.readers.get(node)) is None:
            return None
        recipes = [self._plan.recipes[matrix] for matrix in matrices]
        smoothing = recipes[0].smoothing
        weight = side_by_side(g, [self._packer(g, matrix, recipe) for matrix, recipe in zip(matrices, recipes)])
        if op(node) == "Gather":
            rows = products.lookup(g, operands(node)[1], weight, facts.dtype(matrices[0].stored))
            return g.Mul(rows, g.constant(smoothing.factors, facts.dtype(rows))) if smoothing else rows
        x, bias = operands(node)[0], optional(node, 2)
        if products.is_shared(x):  # Its last reader no longer sees the others.
            self._shared.add(x)
        is_shared = x in self._shared
        if offsets := [recipe.bias for recipe in recipes if recipe.bias is not None]:
            bias = g.add_bias(g.constant(np.concatenate(offsets), facts.dtype(x)), bias)
        product = products.Product(smoothed(g, x, smoothing) if smoothing else x, weight, bias, is_shared)
        return products.attend(g, node, product) if op(node) == "ms.Attention" else products.multiply(g, product)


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
