"""`optimize()`: the command, for Python."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import onnx

from ..config import Config, FusionOptions
from ..errors import InternalError
from ..measure.loss import Metric
from ..progress import Progress
from .call import Call, PathLike
from .result import Result
from .run import run


def optimize(
    source: PathLike | onnx.ModelProto,
    output: PathLike | None = None,
    *,
    model_type: str = "auto",
    target: Literal["cpu", "cuda", "onnx", "web"] = "cpu",
    runtime: str | None = None,
    options: FusionOptions | None = None,
    config: PathLike | Config | None = None,
    num_heads: int | None = None,
    hidden_size: int | None = None,
    verify: bool = True,
    sample_inputs: PathLike | None = None,
    data: PathLike | Iterable[Any] | None = None,
    data_field: str | None = None,
    data_label: str | None = None,
    max_loss: float | None = None,
    metric: Metric | None = None,
    draft: PathLike | None = None,
    require_fused: bool = False,
    benchmark: bool = False,
    external_data: bool | Literal[".data"] = False,
    loader: str | None = None,
    dry_run: bool = False,
    strict: bool = False,
    tune: bool = False,
    fastest: bool = False,
    time_limit: float | None = None,
    plot: PathLike | None = None,
    threads: int | None = None,
    batch: int | None = None,
    length: int | None = None,
    report: PathLike | None = None,
    jobs: int = 1,
    progress: Callable[[str], object] = lambda title: None,
) -> Result:
    """Optimizes a model or a folder into `output`, or without one into `Result.model`. Prints nothing.

    The arguments are the command's flags; `progress` is called with the title of each step. For a folder it returns
    the result of the last model, whose `models` has them all. Raises an OptimizeError, and leaves the output of that
    export as it was, if a model cannot be read, written or verified.
    """
    arguments = dict(locals())
    del arguments["progress"]
    done = run(call := Call.of(arguments), Progress(progress))
    if failure := done.failure:
        raise failure.__cause__ if isinstance(failure, InternalError) and failure.__cause__ else failure
    results = {outcome.input: outcome.result for outcome in done.outcomes if outcome.result}
    result = [*results.values()][-1]
    result.models = results if call.is_folder or call.writes_genai_folder else {}
    return result
