"""One graph before any pass, and what is learnt about it once for all of its builds."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
import onnx
import onnx_ir as ir

from ..config import Config
from ..errors import InputError
from ..inputs.user_inputs import read_arrays
from ..measure.calibration import Calibration, NeuronOrder
from ..measure.kv_peaks import kv_peaks
from ..measure.loss import Meter
from ..measure.sameness import Comparison, Reference
from ..measure.timing import Stopwatch
from ..models.export import Part, Source
from ..models.figures import Figures
from ..models.roles import read_signature
from ..notes import Note
from ..passes.rewriting import collector_paused
from ..progress import Progress
from ..runtime.feeds import Sample
from ..runtime.session import newest_opset
from ..storage import load_model, scratch_folder, stored_size
from ..targets import Target
from .request import Request

if TYPE_CHECKING:
    from .candidate import Build
    from .contest import Standings

_VERIFIED_SAMPLES = 4


class Original:
    def __init__(
        self,
        part: Part,
        destination: Path | None,
        request: Request,
        target: Target,
        meter: Meter,
        progress: Progress,
        files: contextlib.ExitStack,
    ) -> None:
        """Builds are staged beside `destination`, and last until `files` closes."""
        self.part, self.destination, self.request, self.target = part, destination, request, target
        self.meter, self.progress, self.files = meter, progress, files
        self.truth: Source = part.source
        """What builds are compared with: the source, unless the runtime computes that wrongly."""
        self.notes: list[Note] = []
        """What the search did, for the report."""
        self.standings: Standings | None = None
        self.builds: WeakValueDictionary[Config, Build] = WeakValueDictionary()
        """Those that are still in use, so that none is made twice."""
        self.calibrations: dict[object, Calibration | None] = {}
        self.neuron_orders: dict[Config, NeuronOrder | None] = {}
        self._references: dict[object, Reference] = {}
        self._own_texts: dict[object, Reference | None] = {}
        progress("reading")
        if request.sample_inputs:
            read_arrays(request.sample_inputs)  # a wrong path should not cost a whole rewrite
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
    def has_data(self) -> bool:
        """Whether the user's data reaches this graph."""
        return self.meter.has_data and self.part in self.meter.parts

    @cached_property
    def samples(self) -> Path | None:
        """--sample-inputs, or else a typical batch of --data in their format."""
        request = self.request
        if request.sample_inputs or not self.has_data:
            return request.sample_inputs
        feeds = self.meter.typical(self.part, request.workload.batch, request.workload.length)
        path = self.scratch() / ((isinstance(request.data, Path) and request.data.absolute().name) or "data")
        with path.open("wb") as file:
            np.savez(file, **{name: _storable(array) for name, array in feeds.items()})  # type: ignore[arg-type]
        return path

    @property
    def data_samples(self) -> list[Sample]:
        """Those of --data that verification and float16's ranges see, besides `samples`."""
        return self.meter.probes(self.part)[:_VERIFIED_SAMPLES] if self.has_data else []

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.signature, self.target, self.samples, self.request.workload)

    @cached_property
    def kv_peaks(self) -> dict[str, np.ndarray]:
        self.progress("measuring the KV cache")
        samples = self.meter.samples(self.part) if self.part in self.meter.parts else []
        return kv_peaks(self.part.source, self.signature, samples)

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


def _storable(array: np.ndarray) -> np.ndarray:
    return array.astype(str if array.dtype.hasobject else np.float32 if array.dtype.name == "bfloat16" else array.dtype)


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
