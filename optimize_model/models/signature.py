"""What a model's inputs mean: a role for each input, a meaning for each axis, and the kind of model they make."""

import re
from dataclasses import dataclass
from enum import StrEnum

import onnx_ir as ir

from ..graph.declared import Declared


class Kind(StrEnum):
    ENCODER = "encoder"
    DECODER = "decoder"
    WITH_PAST = "with-past"
    MERGED = "merged"
    ENCODER_DECODER = "encoder-decoder"
    IMAGE = "image"
    AUDIO = "audio"
    LATENT = "latent"
    OTHER = "other"


class Role(StrEnum):
    IDS = "ids"
    MASK = "mask"
    POSITIONS = "positions"
    LENGTHS = "lengths"
    EMBEDDINGS = "embeddings"
    CONTEXT = "context"  # The encoder's states, which cross-attention reads.
    PAST = "past"
    CROSS_PAST = "cross-past"
    STATE = "state"  # What a recurrence or a short convolution carries from step to step. Its size stays.
    COUNTER = "counter"  # An integer scalar that travels with a cache, as the number of tokens seen does.
    CACHE_BRANCH = "cache-branch"
    IMAGE = "image"
    AUDIO = "audio"
    LATENT = "latent"
    TIMESTEP = "timestep"
    OTHER = "other"


class Axis(StrEnum):
    BATCH = "batch"
    LENGTH = "length"  # New tokens.
    PAST = "past"
    TOTAL = "total"  # Past and new tokens.
    SOURCE = "source"  # The encoder's tokens, as a decoder sees them.
    FRAMES = "frames"
    HEIGHT = "height"
    WIDTH = "width"
    FREE = "free"


@dataclass(frozen=True)
class Input:
    name: str
    role: Role
    dtype: ir.DataType
    shape: tuple[Declared, ...]
    """As declared, but for an image's channels and a state's width, which their convolutions fix."""
    axes: tuple[Axis, ...]
    limit: int | None = None
    """The rows of the table that this input indexes."""
    present: str | None = None
    """The output that a caller feeds back into this cache, state or counter."""
    is_sequence: bool = False
    patch: int = 1
    """For a mask over an image: the pixels along the side of each of its elements."""


@dataclass(frozen=True)
class Signature:
    kind: Kind
    inputs: tuple[Input, ...]
    """What a caller must feed, so without the inputs that have an initializer."""
    outputs: tuple[str, ...]
    pooled_outputs: tuple[str, ...] = ()
    """Those that are declared with no axis for tokens, as a classifier's logits are."""
    max_length: int | None = None
    """The rows of the position table."""
    image_size: int | None = None
    """The side in pixels that the position table and the patch size suggest."""
    causal: bool = False
    """Whether some attention may hide later tokens. A hint for verification, not a proof."""
    window: int | None = None
    """The narrowest window that some attention may have. A hint for verification, not a proof."""
    precision: ir.DataType = ir.DataType.FLOAT
    """The coarsest type that the model rounds activations to; INT8 stands for any quantization."""
    random: bool = False
    speaks: bool = False
    """Whether it turns tokens into a waveform, at a cost of thousands of samples for each."""
    traced_sizes: tuple[tuple[int | None, int | None], ...] = ()
    """Pairs that may be the batch and the length, in either order, which tracing baked into the graph."""

    def with_role(self, *roles: Role) -> tuple[Input, ...]:
        return tuple(spec for spec in self.inputs if spec.role in roles)

    @property
    def safe_length(self) -> int | None:
        """The most tokens that surely fit the position table: some models start counting positions at 2."""
        return self.max_length - 2 if self.max_length else None

    @property
    def mask_inputs(self) -> tuple[str, ...]:
        """The inputs that mark real tokens with 1 and padding with 0."""
        return tuple(spec.name for spec in self.with_role(Role.MASK))

    @property
    def discrete_masks(self) -> tuple[str, ...]:
        """Those that are taken to hold nothing else. A float mask may also weigh its tokens."""
        return tuple(spec.name for spec in self.with_role(Role.MASK) if not spec.dtype.is_floating_point())

    @property
    def main_input(self) -> Input | None:
        """The one whose batch the others follow."""
        return next(
            iter(
                self.with_role(Role.IDS, Role.EMBEDDINGS, Role.IMAGE, Role.LATENT, Role.AUDIO)
                or [spec for spec in self.inputs if spec.role is Role.OTHER]
            ),
            None,
        )

    @property
    def presents(self) -> dict[str, str]:
        """For each cache input, the output that holds its next value."""
        return {spec.name: spec.present for spec in self.inputs if spec.present}

    def output_for(self, cache: str) -> str | None:
        """The output to feed into this cache input, which may be another graph's: a first step has none itself."""
        alike = (name for name in self.outputs if cache_stem(name) == cache_stem(cache))
        return self.presents.get(cache) or next(alike, None)

    @property
    def cache_outputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.outputs if CACHE_NAME.search(name))


CARRIED = (Role.PAST, Role.CROSS_PAST, Role.STATE, Role.COUNTER)
"""The roles of the inputs that an earlier step computes."""
CACHE_NAME = re.compile(r"present|cache|past", re.IGNORECASE)


def cache_stem(cache: str) -> str:
    """What the names of a cache's input and output share."""
    return re.sub(r"^(input|output)\.|(past|present)(_key_values?)?", "", cache)
