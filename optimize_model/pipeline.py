"""Load, rewrite, write under a hidden name, verify, and only then give the result its name."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import onnx

from . import tradeoffs
from .diagnosis import find_cause
from .errors import NotFusedError, VerificationError
from .job import Job, check_choices
from .models.options import FusionOptions
from .result import Result
from .storage import check_writable, stage
from .verify import Reference, timing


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
    external_data: bool = False,
    dry_run: bool = False,
    progress: Callable[[str], object] = lambda title: None,
) -> Result:
    """Optimizes a model into the file `output`, or without one into `Result.model`. Prints nothing.

    The arguments are the command's flags; `progress` is called with the title of each step.
    Raises an OptimizeError and leaves `output` as it was if the model cannot be read, written or verified.
    """
    started, options = time.perf_counter(), options or FusionOptions()
    source = source if isinstance(source, onnx.ModelProto) else Path(source)
    destination = None if output is None or dry_run else Path(output)
    samples = None if sample_inputs is None else Path(sample_inputs)
    check_choices(model_type, target, options)
    job, model = Job.load(source, target, options, progress)
    job.check_opset(will_run=verify)
    if destination:
        check_writable(destination)

    rewritten = job.rewrite(model)
    progress("writing")
    with stage(rewritten.model, destination, external_data=external_data) as staged:
        result = job.describe(rewritten, staged.size, model_type, num_heads, hidden_size)
        try:
            if verify:
                progress("verifying")
                comparison = tradeoffs.comparison(options)
                reference = Reference.record(source, job.signature, comparison, user_inputs=samples, target=target)
                result.verification = reference.check(staged.path)
                if result.verification.status == "failed":
                    cause = find_cause(job, rewritten.steps, reference, destination)
                    raise VerificationError(f"results differ: {result.verification.reason}; {cause}", result)
            if require_fused and not result.fully_optimized:
                raise NotFusedError(f"not fully optimized: {'; '.join(result.shortfalls)}", result)
            if benchmark:
                progress("timing")
                try:
                    result.timing = timing.benchmark(source, staged.path, job.signature, samples, target)
                except timing.NotTimed as obstacle:
                    result.warnings.append(f"not timed: {obstacle}")
            if destination:
                staged.commit()
            elif not dry_run:
                result.model = staged.to_proto()
        finally:
            result.seconds = time.perf_counter() - started
    return result
