"""One model with its options: the steps that the pipeline takes, each of which can be repeated."""

from __future__ import annotations

import contextlib
import gc
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
import onnx_ir as ir

from ..errors import InputError, OptionError
from ..graph.opsets import OLDEST
from ..graph.program import Program
from ..inputs.data import Dataset
from ..inputs.sampling import sampled_outputs
from ..inputs.user_inputs import read_arrays
from ..measure.timing import NotTimed, Workload, benchmark
from ..models import handlers
from ..models.signature import Signature, read_signature
from ..options import FusionOptions
from ..runtime.feeds import Sample
from ..runtime.noise import fix_noise
from ..runtime.session import newest_opset
from ..storage import load_model, side_files, stored_size
from ..targets import Target
from ..version import __version__
from . import generation, tradeoffs
from .passes import optional_names
from .plan import Plan
from .progress import Progress
from .result import Result, Runtime, Statistics
from .rewriting import Rewritten, before_quantizing, binary_masks, rewrite_model


def check_choices(model_type: str, options: FusionOptions) -> None:
    """Raises OptionError for what is wrong whatever the model."""
    handlers.named(model_type)
    if isinstance(options.disable, str):
        raise OptionError(f"disable takes a collection of names; give [{options.disable!r}]")
    if unknown := sorted(set(options.disable) - set(optional_names())):
        raise OptionError(f"no rule is called {unknown[0]!r}; --list-passes shows the names that --disable takes")
    if options.quantize not in (None, "int8", "int4"):
        raise OptionError(f"cannot quantize to {options.quantize!r}; give int8 or int4")
    if options.opset is not None and options.opset < OLDEST:
        raise OptionError(f"--opset must be {OLDEST} or more")


@dataclass(frozen=True)
class Job:
    source: Path | onnx.ModelProto
    model_type: str
    target: Target
    options: FusionOptions
    samples: Path | None
    progress: Progress
    signature: Signature
    before: Statistics
    strict: bool = False  # a failure is reported, and not repaired
    plan: Plan = field(default_factory=Plan)
    data: Dataset | None = None

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str] | onnx.ModelProto,
        model_type: str,
        target: Target,
        options: FusionOptions,
        sample_inputs: str | os.PathLike[str] | None,
        progress: Progress,
        strict: bool = False,
    ) -> tuple[Job, ir.Model]:
        check_choices(model_type, options)
        options = generation.settled(replace(options, float16=options.float16 or options.float16_io))
        source = source if isinstance(source, onnx.ModelProto) else Path(source)
        samples = None if sample_inputs is None else Path(sample_inputs)
        progress("reading")
        if samples:
            read_arrays(samples)  # a wrong path should not cost a whole rewrite
        with _collector_paused():
            model = load_model(source)
            before = Statistics.of(model, stored_size(source) if isinstance(source, Path) else source.ByteSize())
            return cls(
                source, model_type, target, options, samples, progress, read_signature(model), before, strict
            ), model

    @property
    def files_read(self) -> list[Path]:
        """Those that the output must not replace: all but the model itself, which may be optimized in place."""
        sides = side_files(self.source) if isinstance(self.source, Path) else []
        return [*sides, *filter(None, [self.samples])]

    @property
    def data_samples(self) -> list[Sample]:
        """Those of --data that verification and float16's ranges see, besides `samples`."""
        return self.data.verified if self.data else []

    @property
    def mask_inputs(self) -> frozenset[str]:
        return binary_masks(self.signature, self.options, self.plan)

    def check_opset(self, *, will_run: bool) -> None:
        opset = self.before.opset
        if opset > (known := onnx.defs.onnx_opset_version()):
            raise InputError(
                f"the model has opset {opset}, and the installed onnx package knows {known} at most; "
                "export it with a lower opset, or upgrade onnx and ONNX Runtime"
            )
        if will_run and opset > (loaded := newest_opset() or known):
            raise InputError(
                f"the model has opset {opset}, and the installed ONNX Runtime loads {loaded} at most; "
                "export it with a lower opset, upgrade ONNX Runtime, or pass --no-verify"
            )

    def rewrite(self, model: ir.Model, step_limit: int | None = None) -> Rewritten:
        """Consumes `model`."""
        restrictions = tradeoffs.comparison(self.options).restrictions
        with _collector_paused():
            rewritten = rewrite_model(
                model,
                self.signature,
                self.options,
                self.target,
                progress=self.progress,
                step_limit=step_limit,
                sampler=lambda probed: sampled_outputs(
                    probed, self.signature, restrictions, self.target, self.samples, self.data_samples
                ),
                plan=self.plan,
            )
        rewritten.model.metadata_props["optimize_model.version"] = __version__
        rewritten.model.metadata_props["optimize_model.target"] = str(self.target)
        rewritten.model.metadata_props["optimize_model.oldest_runtime"] = str(rewritten.oldest.version)
        rewritten.model.metadata_props["optimize_model.oldest_runtime_reason"] = rewritten.oldest.reason
        return rewritten

    def before_quantizing(self) -> Program | None:
        """For calibration, which needs the same numbers in every run."""
        with _collector_paused():
            fix_noise(model := load_model(self.source))
            return before_quantizing(model, self.signature, self.options, self.target, self.plan)

    def rewrite_again(self, step_limit: int | None = None) -> Rewritten:
        """A trial from the source, without progress."""
        return replace(self, progress=Progress()).rewrite(load_model(self.source), step_limit)

    def time(self, candidate: Path, result: Result, workload: Workload) -> None:
        self.progress("timing")
        try:
            result.timing = benchmark(
                self.source, candidate, self.signature, self.target, self.samples, workload, self.progress.detail
            )
            result.warnings += result.timing.warnings()
        except NotTimed as obstacle:
            result.warnings.append(f"not timed: {obstacle}")

    def describe(self, rewritten: Rewritten, size: int, num_heads: int | None, hidden_size: int | None) -> Result:
        after = Statistics.of(rewritten.model, size)
        handler = handlers.named(self.model_type) or handlers.detect(self.signature, rewritten.blocks, after.operators)
        warnings = [
            *self.plan.repairs,
            *rewritten.crashes,
            *handlers.hint_warnings(rewritten.blocks, num_heads, hidden_size),
        ]
        if self.options.float16 and self.target.widens_float16:
            warnings.append("float16 halves the file but does not speed up the CPU; for a GPU, pass --target cuda")
        if self.options.opset and self.options.opset < self.before.opset:
            warnings.append(
                f"--opset {self.options.opset} is below the input's {self.before.opset}, which is kept; "
                "export the model with the lower opset"
            )
        if self.target.in_browser and self.options.quantize == "int8":
            warnings.append("int8 products run in WebAssembly, also under WebGPU; for WebGPU, pass --float16 instead")
        notes, oldest = [note.text for note in rewritten.notes], rewritten.oldest
        if oldest.silent:
            notes.append(
                f"some versions of ONNX Runtime before {oldest.version} load this model and may give wrong numbers"
            )
        return Result(
            runtime=Runtime(str(self.target.version), str(oldest.version), oldest.reason),
            model_type=handler.name,
            target=str(self.target),
            before=self.before,
            after=after,
            attention=rewritten.blocks,
            shortfalls=handler.shortfalls(rewritten.blocks, after.operators),
            rules=dict(Counter(step.rule for step in rewritten.steps).most_common()),
            changes=tradeoffs.chosen(self.options, self.target),
            notes=notes,
            warnings=warnings,
        )


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is many small objects that stay alive, and walking them again and again takes a quarter of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
