"""Rewrites an exported ONNX transformer into a faster one for ONNX Runtime, and checks the result."""

import importlib
from typing import TYPE_CHECKING

from . import telemetry  # noqa: F401
from .errors import InputError, NotFusedError, OptimizeError, OptionError, OutputError, VerificationError
from .options import FusionOptions
from .version import __version__

if TYPE_CHECKING:
    from .pipeline.entry import optimize
    from .pipeline.result import Result
else:

    def __getattr__(name: str) -> object:
        # These pull in NumPy and ONNX, which `--help` should not wait for.
        if module := {"optimize": ".pipeline.entry", "Result": ".pipeline.result"}.get(name):
            return getattr(importlib.import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "FusionOptions",
    "InputError",
    "NotFusedError",
    "OptimizeError",
    "OptionError",
    "OutputError",
    "Result",
    "VerificationError",
    "__version__",
    "optimize",
]
