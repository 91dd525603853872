"""`--data`: the user's text, images, audio or arrays, as inputs of the model."""

from .dataset import Dataset, read_dataset
from .files import all_data_files

__all__ = ["Dataset", "all_data_files", "read_dataset"]
