"""Records the original's outputs once, for all the candidates that are checked against them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...inputs import conversations
from ...inputs.own_text import can_write_text, with_own_text
from ...inputs.sampling import Run, accepted_runs
from ...inputs.user_inputs import read_arrays, run_original, run_user_sample
from ...models.export import Source
from ...models.signature import Signature
from ...runtime.feeds import Feeds, Sample
from ...runtime.noise import fix_noise
from ...runtime.process import OutOfMemory, Refused, RuntimeMissing
from ...runtime.session import Edit, Session
from ...targets import Target
from .difference import TOLERANCES, DifferenceTally
from .influence import unaffected_rows
from .interface import Interface
from .long_prompts import run_in_pieces
from .positions import Layout, read_layouts
from .randomness import mark_random
from .result import Comparison


@dataclass
class Reference:
    """The samples that the original accepts, and its outputs for them."""

    original: Source
    signature: Signature
    comparison: Comparison
    target: Target
    progress: Callable[[str], object] = lambda detail: None
    runs: list[Run] = field(default_factory=list)
    obstacle: str = ""
    """Why there are no runs."""
    interface: Interface | None = None
    own: Feeds = field(default_factory=dict)
    """The user's prompt, for a model that generates."""
    variant: int = 0
    """Of the generated prompts."""
    too_long: Run | None = None
    """A prompt that the original takes only in pieces."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    unaffected: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)
    """For each sample's label, how far rounding alone moves the original. Measured only when it could matter."""

    @classmethod
    def record(
        cls,
        original: Source,
        signature: Signature,
        comparison: Comparison,
        *,
        user_inputs: Path | None = None,
        data: Sequence[Sample] = (),
        target: Target,
        progress: Callable[[str], object] = lambda detail: None,
    ) -> Self:
        arrays = read_arrays(user_inputs) if user_inputs else {}
        empty = cls(original, signature, comparison, target, progress)
        try:
            session = empty.session(original)
        except RuntimeMissing as missing:
            return replace(empty, obstacle=str(missing))
        except Refused as refusal:
            remedy = (
                "verify on a larger machine"
                if isinstance(refusal, OutOfMemory)
                else "check the export, and test the result where it will run"
            )
            return replace(empty, obstacle=f"ONNX Runtime does not load the original: {refusal}; {remedy}")
        own = [run_user_sample(user_inputs, arrays, session)] if user_inputs else []
        if comparison.generates:
            return empty.with_conversations(session, arrays)
        own += [(sample, run_original(session, sample)) for sample in data]
        generated, obstacle = accepted_runs(session, signature, comparison.restrictions, progress)
        observed = [(sample.feeds, outputs) for sample, outputs in generated + own]
        layouts = read_layouts(signature, observed) if observed else {}
        if signature.random:  # Apart, since the user's sample may turn the noise off.
            generated, own = mark_random(session, generated), mark_random(session, own)
        interface = Interface(session.inputs, session.outputs)
        runs = generated + own
        unaffected = unaffected_rows(session, signature, runs, layouts)
        found = replace(empty, runs=runs, obstacle=obstacle, interface=interface, layouts=layouts)
        return replace(found, unaffected=unaffected, too_long=run_in_pieces(session, signature) if runs else None)

    def with_conversations(self, session: Session, own: Feeds) -> Self:
        self.progress("generating with the original")
        try:
            runs = conversations.record(
                session, self.signature, self.comparison.context_length, own=own, variant=self.variant
            )
        except Refused as refusal:
            return replace(self, obstacle=f"the original does not generate ({refusal}); check the export")
        return replace(self, runs=runs, own=own)

    def session(self, model: Source, *edits: Edit, **settings: Any) -> Session:
        return Session(model, self.target, [*edits, *([fix_noise] if self.signature.random else [])], **settings)

    def on_own_text(self) -> Self | None:
        """The same check on text that the original writes itself; None for a model that writes none."""
        if not can_write_text(self.signature) or self.signature.random or not self.runs or self.comparison.generates:
            return None
        generated = [sample for sample, _ in self.runs if not sample.from_user]
        runs = [run for run in self.runs if run[0].from_user]
        try:
            session = self.session(self.original)
            for sample, outcome in session.replay(with_own_text(session, self.signature, generated)):
                if isinstance(outcome, Refused):
                    return None
                runs.append((sample, outcome))
        except Refused:
            return None
        return replace(self, runs=runs, noise={}, unaffected={})

    @property
    def tolerance(self) -> float:
        return max(TOLERANCES[self.signature.precision], self.comparison.tolerance or 0)

    def tally(self) -> DifferenceTally:
        return DifferenceTally(self.tolerance, self.comparison.tolerance is None, self.comparison.on_average)
