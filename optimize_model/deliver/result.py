"""What one run of the optimizer did."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from ..config import Config
from ..errors import OptimizeError
from ..fusions.attention.census import Blocks
from ..fusions.census import Tally
from ..measure.loss import Accuracy
from ..measure.sameness import Verification
from ..measure.timing import Timing
from ..models import handlers
from ..models.decoders import speculation_obstacle
from ..models.figures import Figures
from ..notes import Note, warning
from ..passes import tradeoffs
from ..runtime.session import installed_version
from ..search.candidate import Build
from ..search.contest import Standings


@dataclass(frozen=True)
class Runtime:
    """Versions of ONNX Runtime."""

    written_for: str
    oldest: str
    """The oldest that runs the result rightly, as all later ones do."""
    reason: str
    """The operator, opset or IR version that sets it."""


@dataclass(kw_only=True)
class Result:
    model_type: str
    """The handler that was chosen: bert, bart, gpt, vae, speech, or other for a model without attention."""
    target: str
    runtime: Runtime
    before: Figures
    after: Figures
    attention: Blocks
    blocks: dict[str, Tally]
    """For each kind that the model has: attention, experts, recurrences and short_convolutions."""
    shortfalls: list[str]
    """Why the model is not fully optimized."""
    rules: dict[str, int]
    """How often each rule fired."""
    changes: dict[str, str]
    """The flags that changed results or the interface, and how."""
    coded_notes: list[Note]
    """The notes and the warnings, each with its stable code."""
    config: Config
    """Passed as `config`, it gives the same bytes again."""
    verification: Verification
    timing: Timing | None = None
    accuracy: Accuracy | None = None
    """What a lossy flag cost the whole job, so the same for all graphs of an export."""
    search: Standings | None = None
    """What --fastest tried."""
    seconds: float = 0.0
    model: onnx.ModelProto | None = field(default=None, repr=False)
    """The optimized model, if it was not asked for as a file."""
    models: dict[str, Result] = field(default_factory=dict, repr=False)
    """For a folder: the result of each model in it, by its path."""

    @property
    def notes(self) -> list[str]:
        return [note.text for note in self.coded_notes if note.level == "note"]

    @property
    def warnings(self) -> list[str]:
        return [note.text for note in self.coded_notes if note.level == "warning"]

    @property
    def fully_optimized(self) -> bool:
        return not self.shortfalls

    @property
    def fused_operators(self) -> dict[str, int]:
        """The count of each fused operator in the optimized model."""
        return self.after.fused_operators


@dataclass
class Outcome:
    """What became of one model."""

    input: str
    output: Path | None
    has_tokenizer: bool = False
    written: bool = False
    error: OptimizeError | None = None
    result: Result | None = None


def describe(build: Build) -> Result:
    original, (config, rewritten, _) = build.original, build.written
    request, target, oldest = original.request, original.target, rewritten.oldest
    crashes = (f"{crash}, so it was left out; please report it" for crash in rewritten.crashes)
    hints = handlers.hint_warnings(rewritten.blocks, request.num_heads, request.hidden_size)
    return Result(
        model_type=build.handler.name,
        target=str(target),
        runtime=Runtime(str(target.version), str(oldest.version), oldest.reason),
        before=original.figures,
        after=build.figures,
        attention=rewritten.blocks,
        blocks={kind.name: tally for kind, tally in rewritten.census.items()},
        shortfalls=build.shortfalls,
        rules=rewritten.rules,
        changes=tradeoffs.chosen(_in_effect(build)),
        coded_notes=[
            *rewritten.notes,
            *dict.fromkeys(original.notes),
            *(warning("rewrite-crashed", text) for text in crashes),
            *(warning("hint-ignored", text) for text in hints),
            *_caveats(build),
        ],
        config=config,
        verification=build.verdict,
        search=original.standings,
    )


def _in_effect(build: Build) -> Config:
    """Without the options that found nothing to change."""
    config, rewritten, _ = build.written
    return config.amended(
        quantize=config.quantize if "quantize" in rewritten.rules else None,
        kv_cache=config.kv_cache if any(note.code == "kv-cache-int8" for note in rewritten.notes) else None,
        speculate=config.speculate and speculation_obstacle(build.original.signature) is None,
    )


def _caveats(build: Build) -> Iterator[Note]:
    config, target, oldest = build.config, build.original.target, build.written.rewritten.oldest
    if config.float16 and target.widens_float16:
        yield warning(
            "float16-on-cpu", "float16 halves the file but does not speed up the CPU; for a GPU, pass --target cuda"
        )
    if config.opset and config.opset < (opset := build.original.figures.opset):
        yield warning(
            "opset-not-lowered",
            f"--opset {config.opset} is below the input's {opset}, which is kept; export it with the lower opset",
        )
    if oldest.silent:
        yield Note(
            "older-runtimes-wrong",
            f"some versions of ONNX Runtime before {oldest.version} load this model and may give wrong numbers",
        )
    if not build.verdict.on_target and target.in_browser:
        yield Note(
            "not-run-in-browser",
            "the graph was checked on the installed runtime's CPU provider, and did not run in a browser",
        )
    elif not build.verdict.on_target:
        yield Note(
            "not-run-on-gpu",
            "the graph was checked on the CPU and did not run on a GPU; "
            "to check CUDA's kernels too, run this command with optimize-model[gpu] on a machine that has one",
        )
    if build.verdict.status == "passed" and target.is_tuned_for_cpu and (ran := installed_version()) != target.version:
        yield Note(
            "other-runtime-ran", f"the check ran on the installed ONNX Runtime {ran}, and not on {target.version}"
        )
