"""The oldest ONNX Runtime that runs a model rightly, and a mark that makes older ones refuse it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ..errors import OptionError
from ..graph import opsets
from ..graph.nodes import op
from ..graph.program import Program
from .operators import OPERATORS
from .releases import LIMITS, NEWEST, OLDEST, Version, first_to_load, gate, limits
from .target import Target

# A domain that every runtime knows up to its own newest opset, and that no model needs. Importing it changes no node.
GATE_DOMAIN = "com.ms.internal.nhwc"
# The types that came after IR version 10, which every runtime from 1.19 loads.
_LATER_TYPES = {"FLOAT4E2M1": 11, "FLOAT8E8M0": 12, "UINT2": 13, "INT2": 13}


@dataclass(frozen=True)
class Requirement:
    version: Version
    reason: str
    silent: bool = False
    """Whether an older runtime may run the model and give wrong numbers."""


def check_input(model: ir.Model, target: Target) -> None:
    """Refuses an input that the target's runtime cannot load, and lowers an IR version that it merely declares."""
    if target.version > NEWEST:
        return
    opset, most = model.opset_imports.get("", 0), limits(target.version)
    if opset > most.opset and target.version < NEWEST:
        raise OptionError(
            f"the model has opset {opset}, and ONNX Runtime {target.version} loads {most.opset} at most; "
            f"export it with a lower opset, or give --runtime {first_to_load(opset=opset)}"
        )
    if model.ir_version > most.ir_version:
        values = (
            *model.graph.inputs,
            *(value for node in model.graph.all_nodes() for value in (*node.inputs, *node.outputs)),
        )
        for dtype in {value.dtype for value in values if value is not None and value.dtype is not None}:
            known = dtype <= ir.DataType.INT4 or _LATER_TYPES.get(dtype.name, most.ir_version + 1) <= most.ir_version
            if not known:
                raise OptionError(
                    f"ONNX Runtime {target.version} does not know the model's type {dtype.name.lower()}; "
                    "give a later --runtime"
                )
        model.ir_version = most.ir_version


def operator_requirements(program: Program) -> list[Requirement]:
    return [
        found for node in program.graph.all_nodes() if op(node) in OPERATORS for found in _of_node(program.target, node)
    ]


def _of_node(target: Target, node: ir.Node) -> Iterator[Requirement]:
    record = OPERATORS[op(node)]
    yield Requirement(target.since(record), node.op_type)
    for form in record.forms:
        if target.since(form) > OLDEST and form.holds(node):
            yield Requirement(target.since(form), f"{node.op_type} with {form.title}", form.silent)


def settle_oldest(model: ir.Model, target: Target, operators: list[Requirement]) -> Requirement:
    """Marks a finished model if an older runtime would get it wrong. The result is `silent` if no mark can tell."""
    opset = model.opset_imports.get("", opsets.OLDEST)
    needs = [
        Requirement(OLDEST, "the oldest supported version"),
        *operators,
        Requirement(first_to_load(opset=opset), f"opset {opset}"),
        Requirement(first_to_load(opset=(mark := model.opset_imports.get(GATE_DOMAIN, 0))), f"{GATE_DOMAIN} {mark}"),
        Requirement(first_to_load(ir_version=model.ir_version), f"IR version {model.ir_version}"),
    ]
    oldest = max(needs, key=lambda need: need.version)
    refused_before = max(need.version for need in needs if not need.silent)
    # A mark means nothing to other runtimes, and might stop them.
    if oldest.version == refused_before or target.standard_only:
        return Requirement(oldest.version, oldest.reason, oldest.version > refused_before)
    marked = gate(oldest.version, target.version) or max(release for release in LIMITS if release <= oldest.version)
    if marked > refused_before:
        model.opset_imports[GATE_DOMAIN] = LIMITS[marked].opset
    return Requirement(max(marked, oldest.version), oldest.reason, marked < oldest.version)
