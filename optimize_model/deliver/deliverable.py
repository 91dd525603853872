"""Graphs that are written together, and the layout that they get."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config import Config
from ..models.export import Export, Part, Source
from ..progress import Progress
from ..search.candidate import Build
from .call import Call
from .result import Result


@dataclass
class Deliverable:
    """Plain model files. Another layout overrides the four methods."""

    exports: Sequence[Export]
    outputs: Mapping[Part, Path | None]
    """Where each graph goes, unless it is a dry run."""

    def origin(self, part: Part) -> Source:
        """The user's file."""
        return part.source

    def plan(self, part: Part, call: Call) -> tuple[Config, Path | None]:
        """The Config to start from, and the file that its builds are staged for."""
        return call.config_for(self.origin(part)), None if call.dry_run else self.outputs[part]

    def complete(self, results: Mapping[Build, Result], call: Call, progress: Progress) -> None:
        """Adds and checks what the layout needs besides the graphs. Raises OptimizeError."""

    def commit(self, results: Mapping[Build, Result]) -> None:
        for build, result in results.items():
            if build.original.destination:
                build.written.staged.commit()
            else:
                result.model = build.written.staged.to_proto()
