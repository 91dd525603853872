"""Whether the target runs an operator, by the operator's record."""

from __future__ import annotations

import onnx_ir as ir

from ..errors import OptionError
from ..graph import facts, opsets
from ..graph.nodes import MICROSOFT, Refusal, describe, op, optional
from ..graph.program import Program
from .operators import F64, OPERATORS
from .operators.primitives import WITHOUT_CPU_KERNEL


def missing_kernel(program: Program, name: str, dtype: ir.DataType) -> str | None:
    """Why the target cannot run the operator on this type; None if it can."""
    title = name.removeprefix("ms.")
    if (since := program.target.since(OPERATORS[name])) > program.target.version:
        return f"{title} needs ONNX Runtime {since}, and the output is for {program.target.version}"
    if opsets.INTRODUCED.get(name, 0) > program.ceiling:
        return f"{title} needs opset {opsets.INTRODUCED[name]}, and the output may not rise above {program.ceiling}"
    if program.target.standard_only:
        return f"{title} is not a standard operator" if name.startswith("ms.") else None
    if dtype not in program.target.types(name):
        return f"{program.target} has no {title} kernel for {dtype.name.lower()}"
    return None


def has_kernel(program: Program, name: str, dtype: ir.DataType) -> bool:
    return missing_kernel(program, name, dtype) is None


def need_kernel(program: Program, name: str, dtype: ir.DataType) -> None:
    if reason := missing_kernel(program, name, dtype):
        raise Refusal(reason)


def need_forms(program: Program, node: ir.Node) -> None:
    """Refuses inputs and attributes that the target's runtime does not compute."""
    target = program.target
    for form in OPERATORS[op(node)].forms if op(node) in OPERATORS else ():
        if not target.computes(form) and form.holds(node):
            lack = f"needs ONNX Runtime {target.since(form)}, and the output is for {target.version}"
            raise Refusal(
                f"{node.op_type} with {form.title} "
                f"{lack if target.since(form) > target.version else 'does not run on WebGPU'}"
            )


def lacks_cpu_kernel(node: ir.Node) -> bool:
    """For a plain operator, which has no record."""
    return (op(node), facts.fact(optional(node, int(node.op_type == "Where"))).dtype) in WITHOUT_CPU_KERNEL


def note_whether_it_loads(program: Program) -> None:
    """A model that the CPU provider does not load is meant for elsewhere, and need not be kept loadable there."""
    program.loads_on_cpu = not any(map(lacks_cpu_kernel, program.graph.all_nodes()))


def need_limits(result: ir.Value) -> ir.Value:
    """The value, if the node that makes it is within its kernel's limits."""
    if (node := result.producer()) is not None and (record := OPERATORS.get(op(node))) and record.limits:
        record.limits(node)
    return result


def check_kernels(program: Program) -> None:
    """Refuses a model with a node that the target cannot run, whether we wrote it or the input had it."""
    for node in program.graph.all_nodes():
        try:
            _check_node(program, node)
        except Refusal as refusal:
            raise OptionError(f"{describe(node)} cannot run on {program.target}: {refusal}") from None


def _check_node(program: Program, node: ir.Node) -> None:
    name = op(node)
    if node.domain == MICROSOFT and program.target.standard_only:
        raise Refusal(f"{node.op_type} is not a standard operator")
    if (record := OPERATORS.get(name)) is None:
        return
    dtype = facts.fact(optional(node, record.typed_by)).dtype
    # The runtime expands a standard operator into primitives, which all take float64.
    if dtype is None or (dtype == F64 and not node.domain):
        return
    if program.target.on_gpu and dtype not in record.cuda and dtype in record.cpu:
        note = f"CUDA has no {node.op_type} kernel for {dtype.name.lower()}: the input's nodes will run on the CPU"
        program.note("kernel-missing", note)
        return
    if (
        program.target.in_browser
        and dtype in record.cpu
        and (dtype not in record.web or any(not form.on_web and form.holds(node) for form in record.forms))
    ):
        program.note(
            "webgpu-kernel-missing",
            f"WebGPU may not run the input's own {node.op_type} nodes; optimize the unfused export instead",
        )
        return
    need_kernel(program, name, dtype)
    need_forms(program, node)
    need_limits(node.outputs[0])
