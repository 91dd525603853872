"""Turns any exception into an error of one line."""

from __future__ import annotations

import errno
import traceback
from pathlib import Path

from ..errors import InternalError, OptimizeError, OutputError


def explained(error: Exception, output: Path | None = None) -> OptimizeError:
    """For a fault of ours, it names the innermost place in our code."""
    if isinstance(error, OptimizeError):
        return error
    if isinstance(error, MemoryError):
        return OptimizeError("out of memory; --no-verify and --jobs 1 need the least")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        place = repr(str(path)) if (path := error.filename or output) else "a temporary file"
        return OutputError(f"cannot write {place}: {error.strerror}; free some space or choose another location")
    if isinstance(error, OSError):
        return OptimizeError(f"{error.filename!r}: {error.strerror}" if error.filename else str(error))
    package = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    place = f"{Path(ours.filename).relative_to(package).as_posix()}:{ours.lineno}"
    message = " ".join(str(error).split())[:200]
    fault = InternalError(f"internal error at {place} ({type(error).__name__}: {message}); please report it")
    fault.__cause__ = error
    return fault
