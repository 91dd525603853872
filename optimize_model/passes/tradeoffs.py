"""What each option gives up and what it assumes. The report and verification read it from the settled Config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..config import EVERYTHING, Config
from ..errors import OptionError
from ..graph.opsets import OLDEST
from ..models.decoders import LONGEST_RUN
from ..targets import Target
from .quantize.schemes import Scheme
from .table import OPT_IN, optional_names


@dataclass(frozen=True)
class Tradeoff:
    line: str
    """For the report."""
    passes: tuple[str, ...] = ()
    """The names without any of which the option does nothing."""
    tolerance: float | None = None
    """The error that verification then accepts."""
    assumes: Mapping[str, str] = field(default_factory=dict)
    """By subject. Two options contradict each other if they assume different things of one subject."""
    measures_ranges: bool = False
    """Whether it reads the calibration split, even if the weights are not calibrated."""


TRADEOFFS = {
    "float16": Tradeoff("computes in half precision", ("float16",), 0.03, measures_ranges=True),
    "float16_io": Tradeoff("float inputs and outputs are float16", ("float16",), 0.03),
    "quantize": Tradeoff("matrix products use 8-bit integers", ("quantize",), 0.5),
    "qordered": Tradeoff(
        "MatMuls use 8-bit integers, and lengths must be multiples of 16",
        ("qordered",),
        0.25,
        {"lengths": "lengths that are multiples of 16"},
    ),
    "gelu_approximation": Tradeoff("GELU is approximated with tanh", ("gelu-approximation",), 5e-3),
    "remove_padding": Tradeoff(
        "outputs at padding positions are zeros", ("padding",), assumes={"rows": "rows that are packed into one"}
    ),
    "assume_right_padding": Tradeoff(
        "every mask must be ones followed by zeros", assumes={"padding": "padding on the right"}
    ),
    "last_token_logits": Tradeoff(
        "a decoder's logits cover the last position only",
        ("last-token-logits",),
        assumes={"padding": "padding on the left (--genai gives the last real token of a row padded on the right)"},
    ),
    "input_int32": Tradeoff("int64 inputs are int32", ("input-int32",)),
    "dynamic_axes": Tradeoff(
        "batch and sequence axes are symbolic, and the same in all inputs",
        ("dynamic-axes",),
        assumes={"axes": "its own names for the axes"},
    ),
    "gemm_fast_gelu": Tradeoff("GemmFastGelu has no kernel on the CPU or on CUDA", ("gemm-fast-gelu",)),
    "genai": Tradeoff(
        "pad prompts on the right; the logits are those of each row's last real token",
        assumes={"lengths": "any length", "rows": "a KV buffer for each row", "axes": "the axes that GenAI feeds"},
    ),
    "kv_cache": Tradeoff(
        "keys and values in a shared buffer are rounded to 8 bits", ("kv-buffers",), 0.5, measures_ranges=True
    ),
    "speculate": Tradeoff(f"a run of up to {LONGEST_RUN} tokens gets logits for each, so that guesses can be checked"),
}
SHARED_ROWS = "shared-rows"


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def settled(config: Config) -> Config:
    """With what its options imply, and without those whose pass is disabled. Raises OptionError."""
    _check_values(config)
    config = replace(config, float16=config.float16 or config.float16_io)
    if config.genai:  # GenAI's masks replace the promises about padding
        config = replace(config, float16_io=config.float16, assume_right_padding=False, last_token_logits=False)
    idle = [name for name, tradeoff in TRADEOFFS.items() if any(is_disabled(config, own) for own in tradeoff.passes)]
    config = replace(config, **{name: getattr(Config, name) for name in idle})
    assumed: dict[str, tuple[str, str]] = {}
    for name, tradeoff in taken(config).items():
        for subject, need in tradeoff.assumes.items():
            other, other_need = assumed.setdefault(subject, (name, need))
            if other_need != need:
                raise OptionError(
                    f"{flag(name)} does not go with {flag(other)}: it needs {need}, and not {other_need}; leave one out"
                )
    return config


def _check_values(config: Config) -> None:
    if unknown := sorted(set(config.disable) - set(optional_names())):
        raise OptionError(f"no rule is called {unknown[0]!r}; --list-passes shows the names that --disable takes")
    if unknown := sorted(set(config.enable) - set(OPT_IN)):
        raise OptionError(f"cannot enable {unknown[0]!r}; only {', '.join(OPT_IN)} are off by default")
    if both := sorted(set(config.enable) & set(config.disable)):
        raise OptionError(f"{both[0]} is both enabled and disabled; leave one out")
    if config.quantize not in (None, "int8", "int4"):
        raise OptionError(f"cannot quantize to {config.quantize!r}; give int8 or int4")
    if config.scheme is not None:
        Scheme.parse(config.scheme)
    if config.opset is not None and config.opset < OLDEST:
        raise OptionError(f"--opset must be {OLDEST} or more")
    if config.context_length is not None and (config.context_length < 2 or not config.genai):
        raise OptionError("--context-length must be 2 or more" if config.genai else "--context-length needs --genai")
    if config.kv_cache not in (None, "int8"):
        raise OptionError(f"a KV cache cannot hold {config.kv_cache!r}; give int8")
    for option in ("kv_cache", "speculate"):
        if getattr(config, option) and not config.genai:
            raise OptionError(f"{flag(option)} needs --genai")
    if config.kv_cache and (not Target(config.target).has_int8_kv_cache or config.float16 or config.float16_io):
        raise OptionError("--kv-cache is for float32 activations on the CPU; leave out it, or --target and --float16")
    if config.external_data not in (False, True, ".data"):
        raise OptionError(f"external_data is true, false or '.data', and not {config.external_data!r}")


def is_disabled(config: Config, name: str) -> bool:
    return name in config.disable or EVERYTHING in config.disable


def taken(config: Config) -> dict[str, Tradeoff]:
    return {name: tradeoff for name, tradeoff in TRADEOFFS.items() if getattr(config, name)}


def tolerance(config: Config) -> float | None:
    """None if no option is lossy."""
    return max(filter(None, (tradeoff.tolerance for tradeoff in taken(config).values())), default=None)


def rounds_to_integers(config: Config) -> bool:
    """Generated inputs then show only that the model runs."""
    return bool(config.quantize or config.kv_cache)


def is_fitted(config: Config) -> bool:
    """Whether it has seen the calibration split, which then cannot measure it."""
    return config.calibrated or bool(config.dropped_neurons) or any(t.measures_ranges for t in taken(config).values())


def exact(config: Config) -> Config:
    """The same rewrites in full precision."""
    return replace(
        config,
        quantize=None,
        scheme=None,
        kv_cache=None,
        float16=False,
        float16_io=False,
        calibrated=False,
        level=None,
        dropped_neurons=0,
        fitted_to=(),
    )


def chosen(config: Config) -> dict[str, str]:
    """The flags that weaken the promise, and how."""
    lines = {flag(name): tradeoff.line for name, tradeoff in taken(config).items()}
    if config.quantize == "int4":
        lines["--quantize"] = "matrix products use 4-bit and 8-bit integers"
    if config.assume_right_padding and Target(config.target).on_gpu:
        lines["--assume-right-padding"] += ", and outputs at padding positions may differ"
    if SHARED_ROWS in config.disable:
        lines[f"--disable {SHARED_ROWS}"] = "masks, positions and token types need a row for each row of the batch"
    return lines
