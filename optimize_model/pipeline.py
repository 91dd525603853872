"""Load, rewrite, write under a hidden name, verify, and only then give the result its name."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir

from .diagnosis import verify_and_explain
from .errors import NotFusedError, VerificationError
from .job import Job
from .models.options import FusionOptions
from .models.rewriting import Rewritten
from .result import SKIPPED, Result
from .storage import Staged, check_writable, load_model, stage
from .verify import Verification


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
    job, model = Job.load(source, model_type, target, options or FusionOptions(), sample_inputs, progress)
    job.check_opset(will_run=verify)
    if destination:
        check_writable(destination)
    with _draft(job, model, destination, external_data, verify) as (rewritten, staged, verification):
        result = job.describe(rewritten, staged.size, num_heads, hidden_size)
        result.verification = verification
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


@contextlib.contextmanager
def _draft(
    job: Job, model: ir.Model, destination: Path | None, external_data: bool | str, verify: bool
) -> Iterator[tuple[Rewritten, Staged, Verification]]:
    """The rewritten model under its hidden name. Where float16 proves inexact, it is made again with more float32."""
    while True:
        rewritten = job.rewrite(model)
        job.progress("writing")
        with stage(rewritten.model, destination, external_data=external_data) as staged:
            verification = verify_and_explain(job, staged.path, rewritten.steps, destination) if verify else SKIPPED
            if (retry := job.with_more_float32(verification)) is None:
                yield rewritten, staged, verification
                return
        job, model = retry, load_model(job.source)
