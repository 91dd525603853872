"""`--quantize`: products with weights, vocabulary lookups and convolutions, on integers."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ...analysis.linear import without_bias
from ...graph import facts
from ...graph.builder import Builder
from ...graph.driver import rewrite
from ...graph.nodes import op, operands, optional, private_producer, producer
from ...graph.program import Program
from ...graph.rule import Replacement, RuleSet
from . import products
from .casts import narrow_weights
from .convolutions import Convolutions, find_convolutions
from .experts import QuantizedExperts, find_experts
from .packing import Packer, side_by_side
from .plan import PRODUCTS, WeightPlan, make_plan
from .recipes import Recipes, recipe_key
from .schemes import Scheme
from .smoothing import smoothed
from .stored import READERS, StoredWeights, find_stored
from .summary import float_weights, mention_floats, summarize


def quantize(
    program: Program, scheme: Scheme, *, ids: Collection[str], recipes: Recipes | None, contexts: Collection[str] = ()
) -> None:
    """`scheme` is for the weights that have no recipe, and `ids` names the inputs that hold tokens.

    `contexts` names the inputs that hold an encoder's states, if their products are to get an encoder's scheme.
    """
    plan, before = make_plan(program, scheme, ids, recipes, contexts), float_weights(program)
    experts = QuantizedExperts(find_experts(program), scheme, recipes)
    found = find_convolutions(program)
    calibrated = {node: recipe for node in found if recipes and (recipe := recipes.get(recipe_key(found[node])))}
    plan.spared += len(found) - len(calibrated) if recipes else 0
    rules, convolutions, stored = RuleSet(), Convolutions(calibrated), StoredWeights(find_stored(program), scheme)
    rules.on(*PRODUCTS, "Gather", name="quantize")(_Quantizer(plan).replace)
    rules.on(*READERS, name="quantize")(stored.replace)
    rules.on("ms.MoE", name="quantize")(experts.replace)
    rules.on("Add", name="quantize")(_add_bias)
    for name, replace in {"Conv": convolutions.convolve, "MaxPool": convolutions.pool, "Add": convolutions.add}.items():
        rules.on(name, name="quantize")(replace)
    rewrite(program, rules)  # no folding yet: a weight looks private until its last reader is rewritten
    others, flag = [*(recipe.scheme for recipe in calibrated.values()), *stored.used.values()], f"int{scheme.bits}"
    plan.spared += len(experts.spared)
    summarize(program, plan, [*others, *experts.used.values()], flag)
    mention_floats(program, before, flag, has_data=recipes is not None)
    narrow_weights(program)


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
    if (product := private_producer(x, *products.BIAS_SLOTS)) is None or not products.takes_bias(g, product):
        earlier, first = without_bias(x) if private_producer(x, "Add") else (x, None)
        return g.Add(earlier, g.Add(first, bias)) if first and producer(earlier, *products.BIAS_SLOTS) else None
    *inputs, old_bias = (optional(product, index) for index in range(products.BIAS_SLOTS[op(product)] + 1))
    return g.copy(product, *inputs, g.add_bias(bias, old_bias))
