"""Takes a loaded model through the passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ..fusions.attention.census import Blocks, count_blocks
from ..graph.builder import Builder
from ..graph.driver import rewrite
from ..graph.finish import finish
from ..graph.nodes import CORE, op
from ..graph.program import Program, Step
from ..graph.rule import RuleSet
from ..models.signature import Signature
from ..options import FusionOptions
from ..precision.float16.ranges import Sampler
from ..rules import CANONICAL
from ..targets import Target
from .actions import Actions
from .passes import LOWERING, Pass, passes
from .plan import Plan


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model
    blocks: Blocks
    steps: list[Step]
    notes: list[str]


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
    program = Program(
        model,
        target=target,
        right_padding=options.assume_right_padding,
        mask_inputs=frozenset(signature.mask_inputs),
        disabled=frozenset(options.disable),
        step_limit=step_limit,
    )
    program.ceiling = max(program.opset, min(program.ceiling, options.opset or program.ceiling))
    for stage in passes(target, Actions(options, signature, sampler, plan.float32_groups)):
        if stage.when:
            progress(stage.title)
            _run(stage, program)
    blocks = count_blocks(program)
    if blocks.left and (defaults := sum(value.is_initializer() for value in program.graph.inputs)):
        program.notes.append(f"{defaults} initializers are also inputs, so they are not read as constants")
    return Rewritten(finish(program), blocks, program.steps, program.notes)


def _run(stage: Pass, program: Program) -> None:
    if stage.name in program.disabled:
        rewrite(program, (rule for rule in RuleSet(CANONICAL, stage.rules or RuleSet()) if rule.required), _admit)
        return
    if stage.action:
        stage.action(program)
    if stage.rules is not None:
        rewrite(program, RuleSet(CANONICAL, stage.rules), _admit)


def _admit(g: Builder, node: ir.Node) -> None:
    """A neutral description is written only if the target can lower it."""
    if node.domain == CORE:
        for rule in LOWERING:
            if rule.required and op(node) in rule.ops:
                rule.rewrite(g, node)
