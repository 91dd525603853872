"""Real inputs: the user's text, images, audio or arrays, or text that stands in for them."""

from .files import all_data_files

__all__ = ["all_data_files"]
