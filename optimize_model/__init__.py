"""Rewrites an exported ONNX transformer into a faster one for ONNX Runtime, and checks the result."""

import importlib

from . import telemetry  # noqa: F401
from .errors import InputError, NotFusedError, OptimizeError, OptionError, OutputError, VerificationError
from .version import __version__

TYPE_CHECKING = False  # not typing's: until the command handles Ctrl-C, it imports as little as it can
if TYPE_CHECKING:
    from .config import FusionOptions
    from .deliver.comparing import Compared, compare
    from .deliver.entry import optimize
    from .deliver.result import Result
else:
    # These pull in NumPy and ONNX, which `--help` should not wait for.
    _HOMES = {"FusionOptions": ".config", "optimize": ".deliver.entry", "Result": ".deliver.result"}
    _HOMES |= dict.fromkeys(("compare", "Compared"), ".deliver.comparing")

    def __getattr__(name: str) -> object:
        if module := _HOMES.get(name):
            return getattr(importlib.import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Compared",
    "FusionOptions",
    "InputError",
    "NotFusedError",
    "OptimizeError",
    "OptionError",
    "OutputError",
    "Result",
    "VerificationError",
    "__version__",
    "compare",
    "optimize",
]
