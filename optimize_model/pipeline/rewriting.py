"""Takes a loaded model through the passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

import onnx_ir as ir

from ..errors import OptionError
from ..fusions.attention.census import Blocks, count_blocks
from ..graph.builder import Builder
from ..graph.conversion import at_oldest_opset
from ..graph.driver import rewrite
from ..graph.facts import is_fixed
from ..graph.finish import finish
from ..graph.nodes import CORE, MICROSOFT, Refusal, op
from ..graph.opsets import OLDEST
from ..graph.program import Program, Step
from ..graph.rule import RuleSet
from ..models.signature import Signature
from ..notes import Note
from ..options import FusionOptions
from ..passes.float16.ranges import Sampler
from ..passes.simplify import CANONICAL
from ..storage import drop_contradicted_records
from ..targets import Target
from ..targets.kernels import lacks_cpu_kernel, need_forms
from ..targets.oldest import Requirement, check_input, operator_requirements, settle_oldest
from . import tradeoffs
from .actions import Actions
from .passes import LOWERING, Pass, passes
from .plan import Plan


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model
    blocks: Blocks
    steps: list[Step]
    notes: list[Note]
    crashes: list[str]
    """A warning for each rule that crashed."""
    oldest: Requirement


def binary_masks(signature: Signature, options: FusionOptions, plan: Plan) -> frozenset[str]:
    """The inputs that are taken to hold only 0 and 1. The flags about padding say so of float masks too."""
    promised = options.assume_right_padding or options.remove_padding
    return frozenset(signature.mask_inputs if promised else signature.discrete_masks) - plan.weighing_masks


def rewrite_model(
    model: ir.Model,
    signature: Signature,
    options: FusionOptions,
    target: Target,
    *,
    progress: Callable[[str], object] = lambda title: None,
    step_limit: int | None = None,
    sampler: Sampler | None = None,
    plan: Plan,
) -> Rewritten:
    """Consumes `model`. With `step_limit`, only that many optional rewrites are made, always the same ones."""
    if (program := _program(model, signature, options, target, plan, step_limit)) is None:
        return _left_as_it_is(model, options, target)
    for stage in passes(target, Actions(options, signature, sampler, plan.float32_groups, plan.recipes)):
        if stage.when:
            progress(stage.title)
            _run(stage, program)
    blocks = count_blocks(program)
    if blocks.left and (defaults := sum(value.is_initializer() for value in program.graph.inputs)):
        program.note(
            "initializers-as-inputs", f"{defaults} initializers are also inputs, so they are not read as constants"
        )
    crashes = [
        (
            f"the rewrite {rule} crashed at {node} ({error}), so it was left out there; "
            f"please report it, or pass --disable {rule}"
        )
        for rule, (node, error) in program.crashes.items()
    ]
    requirements = operator_requirements(program)
    drop_contradicted_records(finished := finish(program))
    return Rewritten(
        finished, blocks, program.steps, program.notes, crashes, settle_oldest(finished, target, requirements)
    )


def before_quantizing(
    model: ir.Model, signature: Signature, options: FusionOptions, target: Target, plan: Plan
) -> Program | None:
    """Consumes `model`. None if it cannot be rewritten."""
    if program := _program(model, signature, options, target, plan):
        for stage in takewhile(lambda stage: stage.name != "quantize", passes(target, Actions(options, signature))):
            if stage.when:
                _run(stage, program)
    return program


def _program(
    model: ir.Model,
    signature: Signature,
    options: FusionOptions,
    target: Target,
    plan: Plan,
    step_limit: int | None = None,
) -> Program | None:
    check_input(model, target)
    opset = model.opset_imports.get("", OLDEST)
    if (modern := None if plan.keeps_opset else at_oldest_opset(model)) is None:
        return None
    program = Program(
        modern,
        target=target,
        right_padding=options.assume_right_padding,
        mask_inputs=binary_masks(signature, options, plan),
        split_names=plan.split_names,
        left_out=plan.left_out,
        disabled=frozenset(options.disable) | plan.disabled,
        step_limit=step_limit,
    )
    if opset < OLDEST:
        program.note("opset-raised", f"opset raised from {opset} to {OLDEST}, the oldest supported")
    program.ceiling = max(program.opset, min(program.ceiling, target.newest_opset, options.opset or program.ceiling))
    return program


def _left_as_it_is(model: ir.Model, options: FusionOptions, target: Target) -> Rewritten:
    obstacle = (
        f"opset {model.opset_imports['']} cannot be converted to {OLDEST}, the oldest supported, with the same results"
    )
    if flags := tradeoffs.chosen(options):
        raise OptionError(
            f"{next(iter(flags))} cannot be applied, as this model's {obstacle}; export it with a newer opset"
        )
    note = f"left as it is: its {obstacle}; export it with a newer opset to have it optimized"
    return Rewritten(
        model, Blocks(0, (), frozenset()), [], [Note("opset-too-old", note)], [], settle_oldest(model, target, [])
    )


def _run(stage: Pass, program: Program) -> None:
    if stage.name in program.disabled:
        rewrite(program, (rule for rule in RuleSet(CANONICAL, stage.rules or RuleSet()) if rule.required), _admit)
        return
    if stage.action:
        stage.action(program)
    if stage.rules is not None:
        rewrite(program, RuleSet(CANONICAL, stage.rules), _admit)


def _admit(g: Builder, node: ir.Node) -> None:
    """A node is written only if the target has a kernel for it, or can lower it."""
    if (
        g.program.loads_on_cpu
        and not g.program.target.on_gpu
        and lacks_cpu_kernel(node)
        and not is_fixed(node.outputs[0])
    ):
        raise Refusal(f"the CPU has no {node.op_type} kernel for this type")
    if node.domain == MICROSOFT:
        need_forms(g.program, node)
    if node.domain == CORE:
        for rule in LOWERING:
            if rule.required and op(node) in rule.ops:
                rule.rewrite(g, node)
