"""Reads and writes model files without holding their weights in memory."""

from .consistency import drop_contradicted_records
from .files import (
    check_writable,
    copy_atomically,
    entry,
    is_among,
    make_folder,
    refuse_to_overwrite,
    scratch_folder,
    write_atomically,
)
from .loading import load_model
from .names import UniqueNames
from .parsing import by_reference, side_files, stored_size
from .staging import Staged, stage, stored_weights
from .traversal import subgraphs
from .weights import fingerprint, release

__all__ = [
    "Staged",
    "UniqueNames",
    "by_reference",
    "check_writable",
    "copy_atomically",
    "drop_contradicted_records",
    "entry",
    "fingerprint",
    "is_among",
    "load_model",
    "make_folder",
    "refuse_to_overwrite",
    "release",
    "scratch_folder",
    "side_files",
    "stage",
    "stored_size",
    "stored_weights",
    "subgraphs",
    "write_atomically",
]
