"""The last line of a plain run: what `--fastest` is likely to gain. The ranges are those of docs/performance.md."""

from ..deliver.call import Call
from ..deliver.result import Outcome
from ..passes import tradeoffs
from ..passes.rewriting import target_of


def next_step(call: Call, outcomes: list[Outcome]) -> str | None:
    """None if the user has chosen a precision already."""
    results = [(outcome, outcome.result) for outcome in outcomes if outcome.result and not outcome.error]
    if not results or call.request.fastest or call.request.replays:
        return None
    outcome, result = results[-1]
    if tradeoffs.tolerance(result.config):
        return None
    target, within = target_of(result.config), "within a loss that it measures"
    is_text = result.model_type in ("bert", "bart", "gpt") and "Conv" not in result.before.operators
    has_inputs = (is_text and outcome.has_tokenizer) or call.request.data is not None
    flags = "--fastest" if has_inputs else "--fastest --data SAMPLES"
    if target.on_gpu:
        return f"{flags} would try float16, {within}"
    if target.in_browser or any("Quantize" in name or "NBits" in name for name in result.before.operators):
        return None
    return f"{flags} is likely to run {'1.6x to 2.9x' if is_text else '1.5x to 2x'} as fast as the original, {within}"
