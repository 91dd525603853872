"""Takes a loaded model through the passes."""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ..config import Config, Step
from ..errors import OptimizeError, OptionError
from ..fusions.attention.census import ATTENTION_BLOCKS, Blocks, with_details
from ..fusions.census import BlockKind, Tally, count_blocks
from ..graph.builder import Builder
from ..graph.conversion import at_oldest_opset
from ..graph.driver import rewrite
from ..graph.facts import is_fixed
from ..graph.finish import finish
from ..graph.nodes import CORE, MICROSOFT, Refusal, op
from ..graph.opsets import OLDEST
from ..graph.program import WHOLE_MODEL, Program
from ..graph.rule import RuleSet
from ..models.signature import Signature
from ..notes import Note
from ..storage import drop_contradicted_records
from ..targets import Target
from ..targets.kernels import lacks_cpu_kernel, need_forms
from ..targets.oldest import Requirement, check_input, operator_requirements, settle_oldest
from ..version import __version__
from . import tradeoffs
from .actions import Actions
from .simplify import CANONICAL
from .table import BLOCK_KINDS, LOWERING, Pass, passes, up_to_quantizing


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model
    blocks: Blocks
    census: dict[BlockKind, Tally]
    steps: list[Step]
    notes: list[Note]
    crashes: list[str]
    """Where each rule that crashed did so."""
    oldest: Requirement

    @property
    def rules(self) -> dict[str, int]:
        """How often each rule fired."""
        return dict(Counter(step.rule for step in self.steps if step.node != WHOLE_MODEL).most_common())


class PassCrashed(Exception):
    """A pass that edits the graph itself may have left it half changed, so the model must be loaded again."""

    def __init__(self, stage: Pass, error: Exception) -> None:
        super().__init__(
            f"the pass {stage.name} crashed ({type(error).__name__}: {' '.join(str(error).split())[:120]})"
        )
        self.stage = stage


def binary_masks(signature: Signature, config: Config) -> frozenset[str]:
    """The inputs that are taken to hold only 0 and 1. The flags about padding say so of float masks too."""
    promised = config.assume_right_padding or config.remove_padding
    return frozenset(signature.mask_inputs if promised else signature.discrete_masks) - set(config.weighing_masks)


def target_of(config: Config) -> Target:
    return Target.chosen(config.target, config.runtime, lambda: None)


def rewrite_model(
    model: ir.Model,
    actions: Actions,
    progress: Callable[[str], object] = lambda title: None,
    step_limit: int | None = None,
) -> Rewritten:
    """Consumes `model`. With `step_limit`, only that many optional rewrites are made, always the same ones."""
    target = target_of(actions.config)
    with collector_paused():
        if program := _program(model, actions, step_limit):
            for stage in passes(target, actions):
                if stage.when:
                    progress(stage.title)
                    _run(stage, program, actions.config)
            rewritten = _finished(program)
        else:
            rewritten = _left_as_it_is(model, actions.config)
    ours = {"version": __version__, "target": target, "oldest_runtime": rewritten.oldest.version}
    for key, value in (ours | {"oldest_runtime_reason": rewritten.oldest.reason}).items():
        rewritten.model.metadata_props[f"optimize_model.{key}"] = str(value)
    return rewritten


def before_quantizing(model: ir.Model, actions: Actions) -> Program | None:
    """Consumes `model`. None if it cannot be rewritten."""
    with collector_paused():
        if program := _program(model, actions):
            for stage in up_to_quantizing(passes(program.target, actions)):
                if stage.when:
                    _run(stage, program, actions.config)
    return program


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is many small objects that stay alive, and walking them again and again takes a quarter of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _program(model: ir.Model, actions: Actions, step_limit: int | None = None) -> Program | None:
    config = actions.config
    check_input(model, target := target_of(config))
    opset = model.opset_imports.get("", OLDEST)
    if (modern := None if config.keeps_opset else at_oldest_opset(model)) is None:
        return None
    program = Program(
        modern,
        target=target,
        right_padding=config.assume_right_padding,
        mask_inputs=binary_masks(actions.signature, config),
        split_names=frozenset(config.split_names),
        left_out=frozenset(config.left_out),
        disabled=frozenset(config.disable),
        enabled=frozenset(config.enable),
        step_limit=step_limit,
    )
    if opset < OLDEST:
        program.note("opset-raised", f"opset raised from {opset} to {OLDEST}, the oldest supported")
    program.ceiling = max(program.opset, min(program.ceiling, target.newest_opset, config.opset or program.ceiling))
    return program


def _finished(program: Program) -> Rewritten:
    census = count_blocks(program, BLOCK_KINDS)
    blocks = with_details(program, census.get(ATTENTION_BLOCKS, Tally()))
    is_any_left = any(tally.left for tally in census.values())
    if is_any_left and (defaults := sum(value.is_initializer() for value in program.graph.inputs)):
        program.note(
            "initializers-as-inputs", f"{defaults} initializers are also inputs, so they are not read as constants"
        )
    crashes = [f"the rewrite {rule} crashed at {node} ({error})" for rule, (node, error) in program.crashes.items()]
    requirements = operator_requirements(program)
    drop_contradicted_records(model := finish(program))
    oldest = settle_oldest(model, program.target, requirements)
    return Rewritten(model, blocks, census, program.steps, program.notes, crashes, oldest)


def _left_as_it_is(model: ir.Model, config: Config) -> Rewritten:
    obstacle = (
        f"opset {model.opset_imports['']} cannot be converted to {OLDEST}, the oldest supported, with the same results"
    )
    if flags := [*map(tradeoffs.flag, tradeoffs.taken(config))]:
        raise OptionError(f"{flags[0]} cannot be applied, as this model's {obstacle}; export it with a newer opset")
    note = Note("opset-too-old", f"left as it is: its {obstacle}; export it with a newer opset to have it optimized")
    return Rewritten(model, Blocks(), {}, [], [note], [], settle_oldest(model, target_of(config), []))


def _run(stage: Pass, program: Program, config: Config) -> None:
    if stage.name in program.disabled:
        rewrite(program, (rule for rule in RuleSet(CANONICAL, stage.rules or RuleSet()) if rule.required), _admit)
        return
    if stage.action:
        is_asked_for = any(stage.name in tradeoff.passes for tradeoff in tradeoffs.taken(config).values())
        if stage.name is None or is_asked_for:
            stage.action(program)
        else:
            _take_step(stage, stage.name, stage.action, program)
    if stage.rules is not None:
        rewrite(program, RuleSet(CANONICAL, stage.rules), _admit)


def _take_step(stage: Pass, name: str, action: Callable[[Program], None], program: Program) -> None:
    """An optional action counts among the rules' steps, so that one bisection finds either."""
    if not stage.guards:
        if program.step_limit is not None and len(program.steps) >= program.step_limit:
            return
        program.steps.append(Step(name, WHOLE_MODEL))
    try:
        action(program)
    except Exception as error:
        if program.strict or isinstance(error, MemoryError | OSError | OptimizeError):
            raise
        raise PassCrashed(stage, error) from error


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
