"""The passes, in the order that their dependencies allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..graph.driver import rewrite
from ..graph.program import Program
from ..graph.rule import Rule, RuleSet
from ..rules import CANONICAL, FINAL
from .options import FusionOptions
from .signature import Signature


@dataclass(frozen=True)
class Pass:
    title: str  # shown as progress
    rules: RuleSet | None = None  # run together with the canonical rules, which tidy up after them
    action: Callable[[Program], None] | None = None  # for a change to the whole model; runs before the rules

    def run(self, program: Program) -> None:
        if self.action:
            self.action(program)
        if self.rules is not None:
            rewrite(program, RuleSet(CANONICAL, self.rules))


def passes(options: FusionOptions, target: str, signature: Signature) -> list[Pass]:
    return [Pass("simplifying", RuleSet()), Pass("tidying", FINAL)]


def all_rules() -> list[Rule]:
    """Every rule that `--disable` accepts, once for each name."""
    return list({rule.name: rule for rule in RuleSet(CANONICAL, FINAL) if not rule.required}.values())
