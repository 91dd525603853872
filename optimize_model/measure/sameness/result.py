"""What a verification is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Literal

from ...inputs.samples import Restrictions

NOT_MEASURED = "accuracy not measured"
"""How the reason begins, where a quantized model is unverified only for want of real inputs."""


@dataclass(frozen=True)
class Comparison:
    """How the lossy flags weaken the promise. The default is the full promise."""

    tolerance: float | None = None
    """Widens the tolerance of the original's precision. Also lets float inputs and outputs become float16."""
    right_padding_only: bool = False
    padding_zeroed: bool = False
    """Per-token outputs are compared at real tokens only."""
    last_token_logits: bool = False
    """A per-token output that shrank to one position is compared with the original's last position."""
    length_multiple: int = 1
    shared_rows: bool = True
    axes_renamed: bool = False
    on_average: bool = False
    """The tolerance bounds each output's root mean square error over all samples, and not its largest one."""
    calibrated: bool = False
    """The result is fitted to the user's data, so on generated inputs it only has to run and be finite."""

    generates: bool = False
    """The result takes onnxruntime-genai's inputs, and is compared along the original's greedy tokens."""
    context_length: int | None = None

    @property
    def restrictions(self) -> Restrictions:
        return Restrictions(self.right_padding_only, self.length_multiple, self.shared_rows)


@dataclass(frozen=True)
class Verification:
    status: Literal["passed", "failed", "unverified", "skipped"]
    reason: str = ""
    """One line. After a pass it is empty, or says why a larger difference was accepted."""
    samples: int = 0
    """The samples that both models ran."""
    largest_difference: float | None = None
    """Relative to the output's largest magnitude; None when no numbers were compared."""
    where: str = ""
    """Where the optimized model ran; empty when it did not."""
    on_target: bool = True
    """False when a model for a GPU was checked on the CPU."""
    numbers_differ: bool = field(default=False, repr=False, compare=False)
    """Whether it failed on the outputs of the last of the samples, and not on loading, running or the interface."""


class Mismatch(Exception):
    """The optimized model breaks the promise. The message says how."""
