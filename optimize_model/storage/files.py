"""Atomic file writes."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import InputError, OptionError, OutputError
from .parsing import reading

_REMEDIES = {
    errno.ENOSPC: "free some space or choose another location",
    errno.ENOENT: "create the folder first",
}


@contextlib.contextmanager
def writing(destination: Path | None) -> Iterator[None]:
    """Turns an OSError into an OutputError with a one-line message."""
    try:
        yield
    except OSError as error:
        subject = "a temporary file" if destination is None else repr(str(destination))
        remedy = _REMEDIES.get(error.errno or 0, "choose another location")
        raise OutputError(f"cannot write {subject}: {error.strerror or error}; {remedy}") from error


@contextlib.contextmanager
def scratch_folder(destination: Path | None) -> Iterator[Path]:
    """A hidden folder on the destination's file system, so that renaming out of it is atomic."""
    with writing(destination):
        if destination is not None:
            _check_replaceable(destination)
        folder = tempfile.mkdtemp(prefix=".optimize-model-", dir=destination and destination.absolute().parent)
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def check_writable(destination: str | os.PathLike[str]) -> None:
    """Raises OutputError now if writing there later is bound to fail."""
    with scratch_folder(Path(destination)):
        pass


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Whether the path names one of the files, by any equivalent path or link, or will once they exist."""

    def same(other: Path) -> bool:
        try:
            return path.samefile(other)
        except (OSError, ValueError):
            return os.path.realpath(path) == os.path.realpath(other)

    return any(map(same, files))


def refuse_to_overwrite(what: str, path: Path, files: Iterable[Path]) -> None:
    if is_among(path, files):
        raise OptionError(f"{what} would overwrite {str(path)!r}, which this command needs; give it another name")


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    with _replacing(Path(path)) as draft:
        draft.write_bytes(data)


def copy_atomically(source: Path, path: Path) -> None:
    """A link is copied as the file that it leads to."""
    with reading(repr(str(source))):
        if not stat.S_ISREG(source.stat().st_mode):
            raise InputError("it is not a regular file; move it out of the folder")
        original = source.open("rb")
    with original, _replacing(path) as draft, draft.open("wb") as copy:
        shutil.copyfileobj(original, copy)


def make_folder(path: Path) -> None:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    with scratch_folder(path) as folder, writing(path):
        draft = folder / "draft"
        yield draft
        flush_to_disk(draft)
        os.replace(draft, path)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _check_replaceable(destination: Path) -> None:
    if destination.is_dir():
        raise OSError("it is a directory")
    # Renaming onto /dev/stdout would replace that link itself, even where it leads to a regular file.
    if destination.exists() and (not destination.is_file() or destination.absolute().parent == Path("/dev")):
        raise OSError("it is not a regular file")
    if destination.exists() and not destination.is_symlink() and not os.access(destination, os.W_OK):
        raise OSError("it is read-only")


def entry(path: Path) -> Path:
    """Resolves the folder but not the last component, since renaming onto a link replaces only the link."""
    return Path(os.path.realpath(path.parent), path.name)
