"""Finds the data files, and the configuration files beside a model."""

import importlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ...errors import InputError
from ...storage.parsing import reading

_LONGEST_LINE = 1 << 16
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # UTF-16 is full of NUL characters.
SUFFIXES = {
    "text": (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet"),
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"),
    "audio": (".wav", ".flac", ".ogg", ".mp3"),
    "arrays": (".npz",),
}


def data_files(path: Path) -> dict[str, list[Path]]:
    """The files of each kind that is there. Hidden files, such as those that macOS adds, are no data."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder for --data")
    below = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    files = [file for file in (sorted(below) if path.is_dir() else [path]) if file.is_file()]
    if any(
        file.suffix.lower() in endings and file.suffix != ".json" for file in files for endings in SUFFIXES.values()
    ):
        files = [file for file in files if file.suffix != ".json"]  # Beside other data, those describe it.
    kinds = {kind: [file for file in files if file.suffix.lower() in endings] for kind, endings in SUFFIXES.items()}
    if not any(kinds.values()):
        endings = ", ".join(ending for endings in SUFFIXES.values() for ending in endings)
        raise InputError(f"{path}: --data takes a file, or a folder of files, of these types: {endings}")
    return {kind: found for kind, found in kinds.items() if found}


def all_data_files(path: Path) -> list[Path]:
    return [file for files in data_files(path).values() for file in files]


def lines_of(path: Path, *, whole: bool = False) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. A very long one is cut, or with `whole` comes in pieces."""
    with reading(repr(str(path))), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        number, goes_on = 0, False
        while piece := file.readline(_LONGEST_LINE):
            number += not goes_on
            if _NOT_UTF8.search(piece):
                raise InputError(f"line {number} is not UTF-8, or holds a NUL character; save the file as UTF-8")
            if (whole or not goes_on) and not piece.isspace():
                yield number, piece
            goes_on = not piece.endswith("\n")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8; save the file as UTF-8") from error
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from error


def find_beside(model: Path | None, *names: str) -> Path | None:
    """Published models often lie in a folder `onnx`, one level below their tokenizer."""
    folders = (model.parent, model.absolute().parent.parent) if model else ()
    return next((folder / name for folder in folders for name in names if (folder / name).is_file()), None)


def require_beside(model: Path | None, *names: str) -> Path:
    if (found := find_beside(model, *names)) is None:
        raise InputError(f"this --data needs {names[0]} beside the model's file; copy it there, or give .npz files")
    return found


def read_config(path: Path | None) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path)) if path else {}
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}); download it again") from error
    if not isinstance(config, dict):
        raise InputError(f"{path}: not a JSON object; download it again")
    return config


def special_token(model: Path | None, name: str) -> int | None:
    configs = (read_config(find_beside(model, file)) for file in ("generation_config.json", "config.json"))
    return next((config[name] for config in configs if isinstance(config.get(name), int)), None)


@contextmanager
def preprocessing(path: Path) -> Iterator[None]:
    """Names the file of settings in any failure to follow them."""
    try:
        yield
    except (InputError, LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = error if isinstance(error, InputError) else f"cannot follow it ({type(error).__name__}: {error})"
        raise InputError(f"{path}: {cause}; run your own preprocessing, and give --data .npz files") from error


def library(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this --data needs {module}; install optimize-model[{extra}]") from error
