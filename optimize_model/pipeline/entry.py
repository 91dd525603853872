"""Load, rewrite, write under a hidden name, verify, and only then give the result its name."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import onnx

from ..errors import NotFusedError, OptionError, VerificationError
from ..inputs.data import all_data_files
from ..measure.accuracy import LayerCost
from ..measure.timing import Workload
from ..options import FusionOptions
from ..runtime.process import free_dropped_sessions
from ..runtime.session import installed_version
from ..storage import check_writable, refuse_to_overwrite, scratch_folder
from ..targets import Target
from . import tuning
from .attempts import best_attempt
from .calibration import calibrated
from .job import Job
from .measuring import Meter, check_max_loss, with_data
from .progress import Progress
from .result import Result

_NO_BROWSER = "the graph was checked on the installed runtime's CPU provider, and did not run in a browser"
_NO_GPU = (
    "the graph was checked on the CPU and did not run on a GPU; "
    "to check CUDA's kernels too, run this command with optimize-model[gpu] on a machine that has one"
)


def optimize(
    source: str | os.PathLike[str] | onnx.ModelProto,
    output: str | os.PathLike[str] | None = None,
    *,
    model_type: str = "auto",
    target: Literal["cpu", "cuda", "onnx", "web"] = "cpu",
    runtime: str | None = None,
    options: FusionOptions | None = None,
    num_heads: int | None = None,
    hidden_size: int | None = None,
    verify: bool = True,
    sample_inputs: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    max_loss: float | None = None,
    require_fused: bool = False,
    benchmark: bool = False,
    external_data: bool | Literal[".data"] = False,
    dry_run: bool = False,
    strict: bool = False,
    tune: bool = False,
    threads: int | None = None,
    batch: int | None = None,
    length: int | None = None,
    progress: Callable[[str], object] = lambda title: None,
) -> Result:
    """Optimizes a model into the file `output`, or without one into `Result.model`. Prints nothing.

    The arguments are the command's flags; `progress` is called with the title of each step.
    Raises an OptimizeError and leaves `output` as it was if the model cannot be read, written or verified.
    """
    started = time.perf_counter()
    destination = None if output is None or dry_run else Path(output)
    padded = bool(options and options.remove_padding)
    workload = _workload(benchmark or tune, sample_inputs, padded, threads=threads, batch=batch, length=length)
    check_max_loss(max_loss, data is not None, options or FusionOptions())
    data_read = [] if data is None else all_data_files(Path(data))
    job, model = Job.load(
        source,
        model_type,
        Target.chosen(target, runtime, installed_version),
        options or FusionOptions(),
        sample_inputs,
        Progress(progress),
        strict,
    )
    job.check_opset(will_run=verify)
    if tune and job.target.in_browser:
        raise OptionError("--tune times on the installed runtime, which says nothing about a browser; leave it out")
    if destination:
        refuse_to_overwrite("the output", destination, [*job.files_read, *data_read])
        check_writable(destination)
    with contextlib.ExitStack() as stack:
        stack.callback(free_dropped_sessions)
        meter, costliest = None, list[LayerCost]()
        if data is not None:
            folder = stack.enter_context(scratch_folder(destination))
            job = with_data(job, Path(data), workload, folder)
            meter = Meter.of(job, max_loss, destination)
        # Before calibration, so that the flags which tuning reports give the same bytes.
        job, notes, warnings = tuning.tune(job, workload, destination, require_fused) if tune else (job, [], [])
        if meter:
            job, costliest = calibrated(job, meter, folder)
        job, rewritten, staged, verification = stack.enter_context(
            best_attempt(job, model, destination, external_data, verify)
        )
        result = job.describe(rewritten, staged.size, num_heads, hidden_size)
        result.verification = verification
        result.notes += notes
        result.warnings += warnings
        if not verification.on_target:
            result.notes.append(_NO_BROWSER if job.target.in_browser else _NO_GPU)
        if (
            verification.status == "passed"
            and job.target.is_tuned_for_cpu
            and (ran := installed_version()) != job.target.version
        ):
            result.notes.append(f"the check ran on the installed ONNX Runtime {ran}, and not on {job.target.version}")
        too_lossy = meter and verification.status != "failed" and meter.judge(job, staged.path, result, costliest)
        if (benchmark or tune) and verification.status != "failed":
            job.time(staged.path, result, workload)
        result.seconds = time.perf_counter() - started
        if verification.status == "failed":
            raise VerificationError(f"results differ: {verification.reason}", result)
        if too_lossy:
            raise VerificationError(too_lossy, result)
        if strict and rewritten.crashes:
            raise VerificationError(rewritten.crashes[0].replace(", so it was left out there", ""), result)
        if require_fused and not result.fully_optimized:
            raise NotFusedError(f"not fully optimized: {'; '.join(result.shortfalls)}", result)
        if destination:
            staged.commit()
        elif not dry_run:
            result.model = staged.to_proto()
    return result


def _workload(benchmark: bool, sample_inputs: object, padded: bool, **sizes: int | None) -> Workload:
    for name, size in sizes.items():
        if size is not None and (size < 1 or not benchmark):
            raise OptionError(
                f"--{name} must be 1 or more"
                if benchmark
                else f"--{name} sets what is timed; pass --benchmark too, or --tune"
            )
        if size is not None and sample_inputs and name != "threads":
            raise OptionError(f"timing uses --sample-inputs, which have their own sizes; leave --{name} out")
    return Workload(**sizes, padded=padded)
