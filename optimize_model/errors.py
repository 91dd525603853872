"""The failures that a caller can act on. Each message is one line that names the cause."""

from __future__ import annotations

TYPE_CHECKING = False  # see __init__.py
if TYPE_CHECKING:
    from .deliver.result import Result


class OptimizeError(Exception):
    """The base of every expected failure."""

    exit_status = 1

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result
        """The result for the model that was not written; None if the failure came earlier."""


class InputError(OptimizeError):
    """The input cannot be read, or exceeds a documented limit."""


class OutputError(OptimizeError):
    """The output cannot be written."""


class OptionError(OptimizeError):
    """The options contradict each other or do not suit the model."""

    exit_status = 2


class VerificationError(OptimizeError):
    """The optimized model does not give the original's results."""

    exit_status = 3


class NotFusedError(OptimizeError):
    """`require_fused` is set, and the model is not fully optimized."""

    exit_status = 4


class InternalError(OptimizeError):
    """A fault of ours, which is its `__cause__`."""
