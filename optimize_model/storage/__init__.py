"""Reads and writes model files without holding their weights in memory."""

from optimize_model.storage.files import check_writable, copy_atomically, make_folder, write_atomically
from optimize_model.storage.loading import load_model
from optimize_model.storage.parsing import side_files, stored_size
from optimize_model.storage.staging import Staged, stage
from optimize_model.storage.weights import fingerprint, release

__all__ = [
    "Staged",
    "check_writable",
    "copy_atomically",
    "fingerprint",
    "load_model",
    "make_folder",
    "release",
    "side_files",
    "stage",
    "stored_size",
    "write_atomically",
]
