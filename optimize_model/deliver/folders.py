"""Finds the models of an export and copies what goes with them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError
from ..storage import side_files
from ..storage.parsing import reading


def contents(folder: Path, output: Path | None) -> tuple[list[Path], list[Path]]:
    """The models below the folder, and the other files but for the models' weights; both relative to the folder."""
    with reading(repr(str(folder))):
        files = list(_walk(folder, {os.path.realpath(path) for path in (folder, output) if path}))
    models = [file for file in files if file.suffix.lower() == ".onnx"]
    if not models:
        raise InputError(f"there is no .onnx file below {str(folder)!r}; export with `optimum-cli export onnx` first")
    weights = weights_of(models)
    # By name too: the side file of an unreadable model must not replace that of its old output.
    stems = tuple(f"{model}{ending}" for model in models for ending in ("_data", ".data"))
    others = [file for file in files if file not in models and file not in weights and not str(file).startswith(stems)]
    return [file.relative_to(folder) for file in models], [file.relative_to(folder) for file in others]


def weights_of(models: list[Path]) -> set[Path]:
    weights: set[Path] = set()
    for model in models:
        with contextlib.suppress(InputError):  # reported when that model is optimized
            weights.update(side_files(model))
    return weights


def _walk(folder: Path, excluded: set[str]) -> Iterator[Path]:
    """Follows links, though not in circles. Hidden folders hold version control, caches and unfinished outputs."""
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif not path.name.startswith(".") and (real := os.path.realpath(path)) not in excluded:
            yield from _walk(path, excluded | {real})
