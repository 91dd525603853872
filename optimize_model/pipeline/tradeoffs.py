"""What each option that changes results or the interface gives up, for verification and for the report."""

from ..measure.sameness import Comparison
from ..options import FusionOptions
from ..targets import CPU, Target

# Option: its line in the report, and the error that verification then accepts.
_TRADEOFFS: dict[str, tuple[str, float | None]] = {
    "float16": ("computes in half precision", 0.03),
    "float16_io": ("float inputs and outputs are float16", 0.03),
    "quantize": ("matrix products use 8-bit integers", 0.5),
    "qordered": ("MatMuls use 8-bit integers, and lengths must be multiples of 16", 0.25),
    "gelu_approximation": ("GELU is approximated with tanh", 5e-3),
    "remove_padding": ("outputs at padding positions are zeros", None),
    "assume_right_padding": ("every mask must be ones followed by zeros", None),
    "last_token_logits": ("a decoder's logits cover the last position only", None),
    "genai": ("pad prompts on the right; the logits are those of each row's last real token", None),
    "input_int32": ("int64 inputs are int32", None),
    "dynamic_axes": ("batch and sequence axes are symbolic, and the same in all inputs", None),
    "gemm_fast_gelu": ("GemmFastGelu has no kernel on the CPU or on CUDA", None),
}


def chosen(options: FusionOptions, target: Target = CPU) -> dict[str, str]:
    """The flags that weaken the promise, and how."""
    lines = {"--" + name.replace("_", "-"): line for name, (line, _) in _TRADEOFFS.items() if getattr(options, name)}
    if options.quantize == "int4":
        lines["--quantize"] = "matrix products use 4-bit and 8-bit integers"
    if options.assume_right_padding and target.on_gpu:
        lines["--assume-right-padding"] += ", and outputs at padding positions may differ"
    return lines


def comparison(options: FusionOptions, target: Target = CPU) -> Comparison:
    tolerances = [error for name, (_, error) in _TRADEOFFS.items() if error and getattr(options, name)]
    return Comparison(
        tolerance=max(tolerances, default=None),
        right_padding_only=options.assume_right_padding,
        padding_zeroed=options.remove_padding or (options.assume_right_padding and target.on_gpu),
        last_token_logits=options.last_token_logits,
        length_multiple=16 if options.qordered else 1,
        generates=options.genai,
        context_length=options.context_length,
        axes_renamed=options.dynamic_axes,
        # On generated inputs, single elements of a sound int8 model move by half their range.
        on_average=options.quantize is not None,
    )
