"""Takes a loaded model through the passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ..fusions.attention.census import Blocks, count_blocks
from ..graph.finish import finish
from ..graph.program import Program, Step
from ..targets.ranges import Sampler
from .options import FusionOptions
from .passes import passes
from .signature import Signature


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
    target: str,
    *,
    progress: Callable[[str], object] = lambda title: None,
    step_limit: int | None = None,
    strict: bool = False,
    sampler: Sampler | None = None,
    caution: int = 0,
) -> Rewritten:
    """Consumes `model`. With `step_limit`, only that many optional rewrites are made, always the same ones."""
    program = Program(
        model,
        target=target,
        right_padding=options.assume_right_padding,
        mask_inputs=frozenset(signature.mask_inputs),
        disabled=frozenset(options.disable),
        step_limit=step_limit,
        strict=strict,
    )
    program.ceiling = max(program.opset, min(program.ceiling, options.opset or program.ceiling))
    for stage in passes(options, target, signature, sampler, caution):
        progress(stage.title)
        stage.run(program)
    blocks = count_blocks(program)
    return Rewritten(finish(program), blocks, program.steps, program.notes)
