"""Chooses the weights to quantize. One that anything still needs as floats is left, or it would be stored twice."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from ...fusions.experts import scoring_products
from ...graph import facts
from ...graph.nodes import Refusal, attribute, describe, need, only_first_output_used, op, operands, optional, producer
from ...graph.ops import LAYOUT, NORMS
from ...graph.program import Program
from ...targets.operators import F16, F32
from .exemptions import KEPT_FLOAT
from .recipes import Recipe, Recipes, nearest, recipe_key
from .rotation import is_rotation, may_have_loud_channels
from .schemes import BLOCKS_8, ROTATED, ROWS, USUAL_BLOCK, WEIGHTS_ONLY, Scheme, runs
from .weights import Matrix

T = TypeVar("T")

PRODUCTS = ("MatMul", "Gemm", "ms.Attention")
# A narrower matrix is a classifier, a router or a table of frequencies: little time, and much harm.
MIN_SIDE = 16
_CARRIES_INPUT = LAYOUT | {"Cast", "Gather", "Slice", "Expand"}
_REARRANGES = ("Transpose", "Concat")


@dataclass
class WeightPlan:
    readers: dict[ir.Node, list[Matrix]] = field(default_factory=dict)  # each with its matrices, side by side
    left: dict[ir.Node, str] = field(default_factory=dict)  # products that stay as they are, and why
    recipes: dict[Matrix, Recipe] = field(default_factory=dict)
    uncalibrated: int = 0
    spared: int = 0  # weights that calibration leaves in floats

    def matrices(self, *ops: str) -> set[Matrix]:
        return {matrix for node, matrices in self.readers.items() if op(node) in ops for matrix in matrices}


def find_weights(program: Program, ids: Collection[str]) -> WeightPlan:
    """The readers of every weight that could be quantized. `ids` names the inputs that hold tokens."""
    # A router stays in floats, since a flipped choice costs more than any rounding.
    plan, routers = WeightPlan(), scoring_products(program)
    for node in program.graph.all_nodes():
        if node in routers or not (matrices := _matrices_of(node)):
            continue
        try:
            _check(node, matrices)
            plan.readers[node] = matrices
        except Refusal as refusal:
            plan.left[node] = str(refusal)
    while blocked := {node: reason for node in plan.readers if (reason := _other_reader(plan, node))}:
        plan.left |= blocked
        plan.readers = {node: matrices for node, matrices in plan.readers.items() if node not in blocked}
    # Of the other tables only the vocabularies: those of positions and rotations are small, and sensitive.
    wanted = plan.matrices(*PRODUCTS)
    wanted |= {table for node, (table, *_) in plan.readers.items() if _comes_from(operands(node)[1], ids)}
    plan.readers = {node: matrices for node, matrices in plan.readers.items() if matrices[0] in wanted}
    plan.left = {node: reason for node, reason in plan.left.items() if op(node) in PRODUCTS}
    return plan


def make_plan(
    program: Program, scheme: Scheme, ids: Collection[str], recipes: Recipes | None, contexts: Collection[str]
) -> WeightPlan:
    """`scheme` is for the weights that have no recipe, but for those that multiply one of the inputs `contexts`."""
    plan = find_weights(program, ids)
    multiplied, tables = plan.matrices(*PRODUCTS), plan.matrices("Gather")
    vocabularies = {table.channels for table in tables}
    for group in connected(plan.readers.values()):
        if recipes is not None:
            if (found := _calibrated(group, recipes)) is not None:
                plan.recipes |= found
                plan.spared += len(group) - len(found)
                continue
            plan.uncalibrated += len(group)
        chosen, gains = ROWS, None
        if not multiplied.isdisjoint(group):
            is_output = any(matrix.channels in vocabularies for matrix in group)
            inputs = {node: operands(node)[1 - slot] for m in group for node, slot in _readers(m.stored)}
            wanted = ROTATED if all(_comes_from(x, contexts) for x in inputs.values()) else scheme
            chosen = _nearest_that_runs(program, wanted, group, is_output)
            if not _gains_from_rotation(chosen, group[0].depth, inputs):
                chosen = replace(chosen, rotation=None)
            if is_output and len(group) == 1 and tables.isdisjoint(group):
                gains = _gains_before(group[0], list(inputs.values()))
        plan.recipes |= {matrix: nearest(matrix, chosen, gains) for matrix in group}
    plan.readers = {node: matrices for node, matrices in plan.readers.items() if matrices[0] in plan.recipes}
    return plan


def connected(groups: Iterable[Iterable[T]]) -> list[list[T]]:
    """Joins the groups that overlap, in a fixed order."""
    homes: dict[T, list[T]] = {}
    for group in groups:
        joined = list(dict.fromkeys(member for item in group for member in homes.get(item, [item])))
        homes |= dict.fromkeys(joined, joined)
    return list({id(home): home for home in homes.values()}.values())


def _calibrated(group: list[Matrix], recipes: Recipes) -> dict[Matrix, Recipe] | None:
    """None unless calibration has seen all of them, and gave them a form that one product can read."""
    keys = list(map(recipe_key, group))
    if not all(key in recipes for key in keys):
        return None
    found = [recipes[key] for key in keys]
    if len({recipe and (recipe.scheme, recipe.smoothing) for recipe in found}) > 1:
        return None
    return {matrix: recipe for matrix, recipe in zip(group, found) if recipe}


def _nearest_that_runs(program: Program, wanted: Scheme, group: list[Matrix], is_output: bool) -> Scheme:
    eight_bits = [WEIGHTS_ONLY] if program.target.in_browser else [BLOCKS_8[USUAL_BLOCK], ROTATED, WEIGHTS_ONLY]
    # The output layer's errors reach the logits undiminished.
    schemes = eight_bits if is_output and wanted.bits == 4 else [wanted, *eight_bits]
    dtype, is_rearranged = facts.dtype(group[0].stored), is_output or len(group) > 1
    return next(scheme for scheme in schemes if runs(program, scheme, dtype, is_rearranged=is_rearranged))


def _gains_from_rotation(scheme: Scheme, depth: int, inputs: dict[ir.Node, ir.Value]) -> bool:
    if not scheme.rotation or depth % scheme.rotation or None in map(facts.known_rank, inputs.values()):
        return False
    return any(may_have_loud_channels(x) for node, x in inputs.items() if op(node) in PRODUCTS)


def _gains_before(matrix: Matrix, inputs: list[ir.Value]) -> np.ndarray | None:
    """Those of the norm that makes the input. A merged decoder has it once in each branch."""
    norm = producer(inputs[0], *NORMS)
    gains = optional(norm, 1) if norm and inputs[0] is norm.outputs[0] and facts.dtype(inputs[0]) == F32 else None
    return facts.array(gains) if gains and facts.is_constant(gains) and facts.shape(gains) == (matrix.depth,) else None


def _weight_slot(node: ir.Node) -> int:
    return 0 if op(node) == "Gather" else 1


def _matrices_of(node: ir.Node) -> list[Matrix]:
    if op(node) == "Gather":
        is_table = facts.is_constant(node.inputs[0]) and facts.axis_of(node, 0) == 0
        found = _parts(operands(node)[0], 0) if is_table else []
    elif op(node) in PRODUCTS and not facts.is_fixed(node.inputs[0]):
        found = _parts(operands(node)[1], 1 - attribute(node, "transB", 0))
    else:
        return []
    return found if all(min(matrix.channels, matrix.depth) >= MIN_SIDE for matrix in found) else []


def _parts(weight: ir.Value, channel_axis: int) -> list[Matrix]:
    """The stored matrices in a weight. A shared one is left unfolded, behind a Transpose or a Concat."""
    if not facts.is_fixed(weight) or not facts.is_float(weight) or facts.known_rank(weight) != 2:
        return []
    if facts.is_constant(weight):
        return [] if is_rotation(weight) else [Matrix(weight, channel_axis)]
    if node := producer(weight, "Transpose"):
        return _parts(operands(node)[0], facts.permutation(node)[channel_axis])
    if (node := producer(weight, "Concat")) and facts.axis_of(node, 0) == channel_axis:
        parts = [_parts(value, channel_axis) for value in operands(node)]
        return [matrix for part in parts for matrix in part] if all(parts) else []
    return []


def _check(node: ir.Node, matrices: list[Matrix]) -> None:
    need(not KEPT_FLOAT.get(node), "--keep-float names it")
    dtype = facts.dtype(matrices[0].stored)
    need(dtype in (F32, F16), f"it computes in {dtype.name.lower()}")
    if op(node) == "Gemm":
        is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1 and not attribute(node, "transA", 0)
        need(is_plain, "it scales or transposes its operands")
    if op(node) == "ms.Attention":
        has_cache = optional(node, 4) is not None or not only_first_output_used(node)
        need(not has_cache and not attribute(node, "do_rotary", 0), "it has a cache or a rotation of its own")
        if (mask := optional(node, 3)) is not None and facts.rank(mask) == 1:
            need(facts.shape(mask) == facts.shape(operands(node)[0])[:1], "its mask may hold start positions")


def _other_reader(plan: WeightPlan, node: ir.Node) -> str | None:
    for matrix in plan.readers[node]:
        for reader, slot in _readers(matrix.stored):
            turned = Matrix(matrix.stored, 1 - matrix.channel_axis)
            if slot != _weight_slot(reader) or turned in plan.readers.get(reader, [turned]):
                return f"{describe(reader)} needs the same weight as it is"
    return None


def _readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    for reader, slot in value.uses():
        result = reader.outputs[0]
        if op(reader) in _REARRANGES and facts.is_fixed(result) and not result.is_graph_output():
            yield from _readers(result)
        else:
            yield reader, slot


def _comes_from(value: ir.Value, inputs: Collection[str]) -> bool:
    while node := producer(value, *_CARRIES_INPUT):
        value = operands(node)[0]
    return value.is_graph_input() and value.name in inputs
