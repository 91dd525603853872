"""A folder of transformers' own exporter, which its `ExportedModel` loads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..config import Config
from ..models.export import Duty, Export, Part, listed_beside
from ..notes import Note
from ..search.candidate import Build
from ..storage import load_model, side_files, stage, stored_weights, write_atomically
from .call import Call
from .deliverable import Deliverable
from .result import Result

_DATA = ".data"


class ListedGraphs(Deliverable):
    """Graphs that an export.json lists. Its loader wants NAME.onnx.data beside each, and then has them all.

    So a weight that several hold is stored once: with the decode step, which is the one that is also used alone.
    """

    def plan(self, part: Part, call: Call) -> tuple[Config, Path | None]:
        config, destination = super().plan(part, call)
        return replace(config, external_data=_DATA), destination

    def commit(self, results: Mapping[Build, Result]) -> None:
        builds = sorted(results, key=lambda build: build.original.part.duty is not Duty.STEP)
        places = {build: place for build in builds if (place := build.original.destination)}
        # An earlier output must stop reading another graph's weights before those are replaced.
        for build in reversed(builds[1:]):
            if places[build].exists():
                build.written.staged.commit()
        builds[0].written.staged.commit()
        lent = stored_weights(places[builds[0]]) if builds[1:] else {}
        for build in builds[1:]:
            with stage(load_model(build.path), places[build], external_data=_DATA, borrowed=lent) as staged:
                staged.commit()
            results[build].after = replace(results[build].after, size=staged.size)
            if shared := set(side_files(places[build])) & set(side_files(places[builds[0]])):
                text = (
                    f"it reads the weights that it shares from {shared.pop().name!r}, so move the two graphs together"
                )
                results[build].coded_notes.append(Note("shared-weights", text))
        for place in places.values():
            if not (data := place.with_name(place.name + _DATA)).exists():
                write_atomically(data, b"")


def deliverable_for(exports: Sequence[Export], outputs: Mapping[Part, Path | None], *, whole: bool) -> Deliverable:
    """With `whole`, the files beside the input are copied along; without, those beside the output count."""
    listed = all(
        output and output.name in listed_beside(part.path if whole else output) for part, output in outputs.items()
    )
    return (ListedGraphs if listed and len(exports) == 1 else Deliverable)(exports, outputs)
