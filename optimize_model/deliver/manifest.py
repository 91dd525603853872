"""Records which files of an output folder are ours, so that a later run removes those that it no longer writes."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Collection
from pathlib import Path

from ..errors import InputError
from ..models.settings import read_json
from ..storage import entry, write_atomically
from ..storage.files import writing

NAME = ".optimize-model.json"


def renew(folder: Path, written: Collection[Path], kept: Collection[Path] = ()) -> None:
    """Removes our earlier files from the folders of the `written` ones. One that was edited since is the user's."""
    fresh = {path.relative_to(folder).as_posix(): path for path in written}
    places, spared = {path.parent for path in written}, set(map(entry, kept))
    recorded = {}
    with writing(folder):
        for name, digest in _recorded(folder).items():
            if name in fresh or not (path := folder / name).is_file():
                continue
            if path.parent not in places or entry(path) in spared:
                recorded[name] = digest
            elif _digest(path) == digest:
                path.unlink()
        recorded |= {name: _digest(path) for name, path in fresh.items()}
    write_atomically(folder / NAME, json.dumps({"sha256": dict(sorted(recorded.items()))}, indent=2).encode() + b"\n")


def _recorded(folder: Path) -> dict[str, str]:
    with contextlib.suppress(InputError):  # without a record, nothing is known to be ours
        if isinstance(digests := read_json(folder / NAME).get("sha256"), dict):
            return digests
    return {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
