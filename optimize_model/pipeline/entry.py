"""Load, rewrite, write under a hidden name, verify, and only then give the result its name."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import onnx

from ..errors import NotFusedError, VerificationError
from ..options import FusionOptions
from ..storage import check_writable
from ..targets import Target
from .attempts import best_attempt
from .job import Job
from .result import Result

_NO_GPU = (
    "the graph was checked on the CPU and did not run on a GPU; "
    "to check CUDA's kernels too, run this command with optimize-model[gpu] on a machine that has one"
)


def optimize(
    source: str | os.PathLike[str] | onnx.ModelProto,
    output: str | os.PathLike[str] | None = None,
    *,
    model_type: str = "auto",
    target: Literal["cpu", "cuda", "onnx"] = "cpu",
    options: FusionOptions | None = None,
    num_heads: int | None = None,
    hidden_size: int | None = None,
    verify: bool = True,
    sample_inputs: str | os.PathLike[str] | None = None,
    require_fused: bool = False,
    benchmark: bool = False,
    external_data: bool | Literal[".data"] = False,
    dry_run: bool = False,
    progress: Callable[[str], object] = lambda title: None,
) -> Result:
    """Optimizes a model into the file `output`, or without one into `Result.model`. Prints nothing.

    The arguments are the command's flags; `progress` is called with the title of each step.
    Raises an OptimizeError and leaves `output` as it was if the model cannot be read, written or verified.
    """
    started = time.perf_counter()
    destination = None if output is None or dry_run else Path(output)
    job, model = Job.load(source, model_type, Target(target), options or FusionOptions(), sample_inputs, progress)
    job.check_opset(will_run=verify)
    if destination:
        check_writable(destination)
    with best_attempt(job, model, destination, external_data, verify) as (rewritten, staged, verification):
        result = job.describe(rewritten, staged.size, num_heads, hidden_size)
        result.verification = verification
        if not verification.on_target:
            result.notes.append(_NO_GPU)
        if benchmark and verification.status != "failed":
            job.time(staged.path, result)
        result.seconds = time.perf_counter() - started
        if verification.status == "failed":
            raise VerificationError(f"results differ: {verification.reason}", result)
        if require_fused and not result.fully_optimized:
            raise NotFusedError(f"not fully optimized: {'; '.join(result.shortfalls)}", result)
        if destination:
            staged.commit()
        elif not dry_run:
            result.model = staged.to_proto()
    return result
