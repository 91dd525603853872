"""Tells the user what was quantized, and what was not."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable

import onnx_ir as ir

from ...graph import facts
from ...graph.nodes import describe, op
from ...graph.ops import LAYOUT
from ...graph.program import Program
from .plan import PRODUCTS, WeightPlan
from .schemes import Scheme

_NOTABLE = 0.02  # of all weights


def summarize(program: Program, plan: WeightPlan, others: Iterable[Scheme], flag: str) -> None:
    """`others` are the schemes of the weights outside the plan."""
    schemes = Counter(map(str, (*(recipe.scheme for recipe in plan.recipes.values()), *others)))
    if schemes:
        counts = ", ".join(f"{count} {scheme}" for scheme, count in schemes.most_common())
        program.note("quantized", f"quantized weights: {counts}")
    elif not plan.spared:
        program.note("nothing-to-quantize", f"{flag}: no weight to quantize")
    kinds = {plan.recipes[matrix].scheme for matrix in plan.matrices(*PRODUCTS)}
    if program.target.on_gpu and kinds:
        advice = f"set ORT_FPA_INTB_GEMM=1 where the model runs, for CUDA's fast float16 x {flag} GEMM"
        program.note("cuda-fast-gemm", f"{flag}: {advice}")
    if program.target.in_browser and any(scheme.may_saturate for scheme in kinds):
        advice = "int8 products run in WebAssembly, also under WebGPU; for WebGPU, pass --float16 instead"
        program.note("int8-not-on-webgpu", advice)
    if program.target.in_browser and any(scheme.block for scheme in kinds):
        advice = "int4 is for WebGPU; in WebAssembly it is many times slower than float32, so pass int8 for that"
        program.note("int4-slow-in-webassembly", advice)
    if plan.spared:
        reason = "where integers would be slower or too inaccurate"
        program.note("weights-spared", f"{flag}: {plan.spared} weights stay in floats, {reason}")
    if plan.uncalibrated:
        text = f"the data did not reach {plan.uncalibrated} weights, which are rounded without it"
        program.note("weights-uncalibrated", f"{flag}: {text}")
    if plan.left:
        node, reason = next(iter(plan.left.items()))
        count = f" ({len(plan.left)} products are left in all)" if len(plan.left) > 1 else ""
        program.note("product-not-quantized", f"{flag}: {describe(node)} is not quantized: {reason}{count}")


def mention_floats(program: Program, before: Collection[ir.Value], flag: str, *, has_data: bool) -> None:
    """By the operator that reads them, whichever that is. `before` are the model's weights before quantizing."""
    total, left = sum(map(_size, before)), Counter[str]()
    for weight in before:
        if weight.uses():
            left[_reader(weight).op_type] += _size(weight)
    if notable := [f"{size / total:.0%} in {name}" for name, size in left.most_common() if size > _NOTABLE * total]:
        program.note("weights-in-floats", f"{flag}: of all weights, {', '.join(notable)} stay in floats")
    if left["Conv"] > _NOTABLE * total and not has_data and program.target.is_tuned_for_cpu:
        program.note("convolutions-in-floats", f"{flag}: convolutions are quantized only when calibrated on --data")


def float_weights(program: Program) -> list[ir.Value]:
    values = dict.fromkeys(value for node in program.graph.all_nodes() for value in node.inputs if value)
    return [value for value in values if facts.is_constant(value) and facts.is_float(value) and facts.rank(value) > 1]


def _size(weight: ir.Value) -> int:
    return math.prod(map(facts.static, facts.shape(weight)))


def _reader(weight: ir.Value) -> ir.Node:
    node = weight.consumers()[0]
    passes_on = (op(node) in LAYOUT or op(node) in ("Cast", "Concat")) and node.outputs[0].uses()
    return _reader(node.outputs[0]) if passes_on and facts.is_fixed(node.outputs[0]) else node
