"""Reads and writes model files without holding their weights in memory."""

from .files import check_writable, copy_atomically, make_folder, write_atomically
from .loading import load_model
from .names import UniqueNames
from .parsing import side_files, stored_size
from .staging import Staged, stage
from .traversal import subgraphs
from .weights import fingerprint, release

__all__ = [
    "Staged",
    "UniqueNames",
    "check_writable",
    "copy_atomically",
    "fingerprint",
    "load_model",
    "make_folder",
    "release",
    "side_files",
    "stage",
    "stored_size",
    "subgraphs",
    "write_atomically",
]
