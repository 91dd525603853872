"""The command line. NumPy, ONNX and rich are imported only when there is work, so that `--help` answers at once."""

from .command import main

__all__ = ["main"]
