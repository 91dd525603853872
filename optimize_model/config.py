"""The choices that decide an output's bytes: the user's, and those that a search adds to them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from .errors import OptionError

EVERYTHING = "all"  # what `--disable` takes for all other names


class Step(NamedTuple):
    """One rewrite, by its name and the node that it replaced."""

    rule: str
    node: str


@dataclass(frozen=True, kw_only=True)
class FusionOptions:
    """The defaults keep the model's interface and results. Each field is the command's flag of the same name."""

    disable: Collection[str] = ()
    """Names of rules and fusions to turn off, as `--list-passes` prints them."""
    enable: Collection[str] = ()
    """Names of those that are off by default, for some models or for all."""
    opset: int | None = None
    """The highest opset that the output may rise to."""

    # These change results, the interface, or the inputs that the model takes.
    float16: bool = False
    float16_io: bool = False
    quantize: Literal["int8", "int4"] | None = None
    keep_float: Collection[str] = ()
    """Patterns for the names of nodes and weights that are not to be quantized."""
    gelu_approximation: bool = False
    remove_padding: bool = False
    assume_right_padding: bool = False
    last_token_logits: bool = False
    input_int32: bool = False
    dynamic_axes: bool = False
    qordered: bool = False
    gemm_fast_gelu: bool = False
    genai: bool = False
    context_length: int | None = None
    """With `genai`: the most tokens that a text may have."""
    kv_cache: Literal["int8"] | None = None
    speculate: bool = False


@dataclass(frozen=True, kw_only=True)
class Config(FusionOptions):
    """Everything that decides the bytes of one graph. Each value is plain JSON, and each list is a sorted tuple."""

    target: str = "cpu"
    runtime: str | None = None
    external_data: bool | str = False
    short_context: int | None = None
    """From config.json: the length beyond which LongRoPE changes its factors."""
    fitted_to: tuple[str, ...] = ()
    """The flags whose inputs gave the ranges or the rounding, and which a replay needs again."""

    # What a search found.
    left_out: tuple[Step, ...] = ()
    """Rewrites that proved wrong, each at one node."""
    split_names: tuple[str, ...] = ()
    """Dimension names that turned out not to mean one size."""
    weighing_masks: tuple[str, ...] = ()
    """Mask inputs that turned out to hold more than 0 and 1."""
    keeps_opset: bool = False
    float32_groups: int = 0
    """How many of the groups of sensitive operators stay float32 under --float16."""
    scheme: str | None = None
    """The name of the Scheme for weights that are not calibrated; None takes one that is safe on any input."""
    calibrated: bool = False
    level: int | None = None
    """Of calibration's, from the cheapest model to the most accurate; None takes the balanced one."""
    dropped_neurons: int = 0
    """With `quantize`: the percentage of the feed-forward blocks' work that goes."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.default == ():
                if isinstance(items := getattr(self, field.name), str):
                    raise OptionError(f"{field.name} takes a collection of names; give [{items!r}]")
                object.__setattr__(self, field.name, tuple(sorted(set(items))))

    @classmethod
    def of(cls, options: FusionOptions, **choices: Any) -> Self:
        return cls(**vars(options) | choices)

    def amended(self, **changes: Any) -> Self:
        """A list adds to the one that is there."""
        joined: dict[str, Any] = {
            name: (*getattr(self, name), *new) for name, new in changes.items() if isinstance(new, list)
        }
        return dataclasses.replace(self, **changes | joined)

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, entries: Mapping[str, Any]) -> Self:
        """A missing entry takes its default. Raises OptionError."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        for name, value in entries.items():
            if name not in fields:
                raise OptionError(f"it has the unknown entry {name!r}; a later version may have written it")
            if not _suits(value, str(fields[name].type)):
                raise OptionError(f"its entry {name!r} has the wrong type")
        return cls(**{**entries, "left_out": [Step(*step) for step in entries.get("left_out", ())]})


def _suits(value: object, annotation: str) -> bool:
    """Whether a JSON value has the type that a field's annotation spells."""
    if "Step" in annotation:
        return isinstance(value, list) and all(_suits(step, "tuple[str]") and len(step) == 2 for step in value)
    if annotation.startswith(("tuple[", "Collection[")):
        return isinstance(value, list) and all(type(item).__name__ in annotation for item in value)
    kinds = ["str" if kind.startswith("Literal") else kind for kind in annotation.split(" | ")]
    return ("None" if value is None else type(value).__name__) in kinds
