"""Finds the data files, and the configuration files beside a model."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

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
