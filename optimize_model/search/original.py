"""One graph as the user gave it, and what is learnt about it once for all of its builds."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir

from ..errors import InputError
from ..inputs.data import Dataset
from ..inputs.user_inputs import read_arrays
from ..measure.calibration import Calibration
from ..measure.sameness import Comparison, Reference
from ..measure.tasks import Task
from ..measure.timing import Stopwatch
from ..models.export import Part, Source
from ..models.figures import Figures
from ..models.signature import read_signature
from ..notes import Note
from ..passes.rewriting import collector_paused
from ..progress import Progress
from ..runtime.feeds import Sample
from ..runtime.session import newest_opset
from ..storage import load_model, scratch_folder, stored_size
from ..targets import Target
from .request import Request


class Original:
    def __init__(
        self,
        part: Part,
        destination: Path | None,
        request: Request,
        target: Target,
        progress: Progress,
        files: contextlib.ExitStack,
    ) -> None:
        """Builds are staged beside `destination`, and last until `files` closes."""
        self.part, self.destination, self.request, self.target = part, destination, request, target
        self.progress, self.files = progress, files
        self.truth: Source = part.source
        """What builds are compared with: the source, unless the runtime computes that wrongly."""
        self.samples = request.sample_inputs
        self.data: Dataset | None = None
        self.task: Task | None = None
        self.notes: list[Note] = []
        """What the search did, for the report."""
        self.calibrations: dict[object, Calibration | None] = {}
        self._references: dict[object, Reference] = {}
        self._own_texts: dict[object, Reference | None] = {}
        progress("reading")
        if self.samples:
            read_arrays(self.samples)  # a wrong path should not cost a whole rewrite
        with collector_paused():
            self._unused = [model := load_model(part.source)]
            self.signature = read_signature(model)
        size = stored_size(part.source) if isinstance(part.source, Path) else part.source.ByteSize()
        self.figures = Figures.of(model, size)
        _check_opset(self.figures.opset, will_run=request.verify)

    def load(self) -> ir.Model:
        """A model that the caller may consume."""
        with collector_paused():
            return self._unused.pop() if self._unused else load_model(self.part.source)

    def scratch(self) -> Path:
        return self.files.enter_context(scratch_folder(self.destination))

    @property
    def data_samples(self) -> list[Sample]:
        """Those of --data that verification and float16's ranges see, besides `samples`."""
        return self.data.verified if self.data else []

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.signature, self.target, self.samples, self.request.workload)

    def record(self, model: Source, comparison: Comparison) -> Reference:
        return Reference.record(
            model,
            self.signature,
            comparison,
            user_inputs=self.samples,
            data=self.data_samples,
            target=self.target,
            progress=self.progress.detail,
        )

    def reference(self, comparison: Comparison) -> Reference:
        """The original runs once for all comparisons that draw the same samples."""
        if (key := self._samples_key(comparison)) not in self._references:
            self._references[key] = self.record(self.truth, comparison)
        return replace(self._references[key], comparison=comparison)

    def reference_on_own_text(self, comparison: Comparison) -> Reference | None:
        if (key := self._samples_key(comparison)) not in self._own_texts:
            self.progress("generating text to verify on")
            self._own_texts[key] = self.reference(comparison).on_own_text()
        return (found := self._own_texts[key]) and replace(found, comparison=comparison)

    def _samples_key(self, comparison: Comparison) -> object:
        return id(self.truth), comparison.restrictions, comparison.generates, comparison.context_length


def _check_opset(opset: int, *, will_run: bool) -> None:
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
