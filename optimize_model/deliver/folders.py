"""A folder of exports. The output has the same layout, so it loads wherever the input did."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import InputError, OptimizeError, OptionError
from ..models.export import Export, exports_among
from ..notes import Note, warning
from ..storage import copy_atomically, entry, make_folder, side_files
from ..storage.parsing import parse, reading
from . import manifest
from .deliverable import Deliverable
from .exported_model import deliverable_for
from .report import is_report
from .result import Outcome

_PIPELINE = "model_index.json"  # diffusers: the models below it need each other


class Folder:
    def __init__(self, source: Path, output: Path | None) -> None:
        self._source, self._output = source, output
        files = _files(source, output)
        models = [file for file in files if file.suffix.lower() == ".onnx"]
        if not models:
            raise InputError(f"there is no .onnx file below {str(source)!r}, and no checkpoint of transformers in it")
        pipelines = [file.parent for file in files if file.name == _PIPELINE]
        groups: dict[object, list[Export]] = {}
        for export in exports_among(models):
            home = next((place for place in pipelines if _paths([export])[0].is_relative_to(place)), id(export))
            groups.setdefault(home, []).append(export)
        fresh = [group for group in groups.values() if not all(map(_is_ours, _paths(group)))]
        self._groups = fresh or list(groups.values())
        self.models = sorted(path for group in self._groups for path in _paths(group))
        skipped = [model for model in models if model not in self.models]
        self.notes: list[Note] = [
            warning("earlier-output-skipped", f"{str(model)!r} is an earlier output, and is skipped")
            for model in skipped
        ]
        # By name too: the side file of an unreadable model must not replace that of its old output.
        stems = tuple(f"{model}{ending}" for model in models for ending in ("_data", ".data"))
        excluded = {*models, *weights_of(models)}
        others = (file for file in files if file not in excluded and not str(file).startswith(stems))
        self.others = [file for file in others if self._serves(file, self.models, skipped)]

    def placed(self, path: Path) -> Path:
        assert self._output is not None
        return self._output / path.relative_to(self._source)

    def with_copies(self, files: list[Path]) -> list[Path]:
        """An earlier report among them is not needed."""
        needed = [file for file in files if not is_report(file)]
        return needed + ([*map(self.placed, needed)] if self._output else [])

    def deliverables(self) -> list[Deliverable]:
        return [
            deliverable_for(
                group,
                {part: self._output and self.placed(part.path) for export in group for part in export.parts},
                whole=True,
            )
            for group in self._groups
        ]

    @property
    def _is_in_place(self) -> bool:
        return os.path.realpath(self.placed(self._source)) == os.path.realpath(self._source)

    def refuse_to_overwrite(self, given: list[Path]) -> None:
        """Links are replaced, not followed, so only a name in the same folder is the same file."""
        read = [*self.models, *weights_of(self.models), *given]
        needed = {*map(entry, [*read, *self.others]), *(Path(os.path.realpath(path)) for path in read)}
        for path in () if self._is_in_place else map(self.placed, [*self.models, *self.others]):
            if entry(path) in needed:
                raise OptionError(
                    f"the output would overwrite {str(path)!r}, which is part of the input; choose another folder"
                )

    def complete(self, outcomes: list[Outcome], given: list[Path]) -> tuple[int, list[OptimizeError]]:
        """Copies the files that go with the models that were written. Returns their number, and what failed."""
        written, failed = (
            [Path(found.input) for found in outcomes if found.written is wanted] for wanted in (True, False)
        )
        if self._is_in_place or not written:
            return 0, []
        copies, errors = [], []
        for file in self.others:
            if self._serves(file, written, failed):
                try:
                    make_folder(self.placed(file).parent)
                    copy_atomically(file, self.placed(file))
                    copies.append(self.placed(file))
                except OptimizeError as error:
                    errors.append(error)
        models = [*map(self.placed, written)]
        kept = [*map(self.placed, failed), *self.models, *self.others, *given]
        manifest.renew(self.placed(self._source), [*models, *weights_of(models), *copies], [*kept, *weights_of(kept)])
        return len(copies), errors

    def _serves(self, file: Path, models: list[Path], others: list[Path]) -> bool:
        """Whether the nearest folder with any model below it has one of `models`."""
        homes = (place for place in file.parents if any(path.is_relative_to(place) for path in (*models, *others)))
        home = next(homes, self._source)
        return any(model.is_relative_to(home) for model in models)


def has_models(folder: Path, output: Path | None) -> bool:
    """Earlier outputs in folders below it do not count."""
    models = [file for file in _files(folder, output) if file.suffix.lower() == ".onnx"]
    return bool(models) and ((folder / manifest.NAME).exists() or not all(map(_is_ours, models)))


def _files(folder: Path, output: Path | None) -> list[Path]:
    with reading(repr(str(folder))):
        return list(_walk(folder, {os.path.realpath(path) for path in (folder, output) if path}))


def weights_of(models: Iterable[Path]) -> set[Path]:
    weights: set[Path] = set()
    for model in (model for model in models if model.suffix.lower() == ".onnx"):
        with contextlib.suppress(InputError):  # reported when that model is optimized
            weights.update(side_files(model))
    return weights


def _paths(exports: list[Export]) -> list[Path]:
    return [part.path for export in exports for part in export.parts]


def _is_ours(model: Path) -> bool:
    with contextlib.suppress(InputError), reading(repr(str(model))):
        return any(found.key == "optimize_model.version" for found in parse(model).proto.metadata_props)
    return False


def _walk(folder: Path, excluded: set[str]) -> Iterator[Path]:
    """Follows links, though not in circles. Hidden folders hold version control, caches and unfinished outputs."""
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            if not path.name.startswith("._") and path.name != manifest.NAME:  # macOS keeps attributes in ._NAME
                yield path
        elif not path.name.startswith(".") and (real := os.path.realpath(path)) not in excluded:
            yield from _walk(path, excluded | {real})
