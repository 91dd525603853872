"""Loads a checkpoint, and makes the inputs that it is traced and checked on."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from ....errors import InputError

Tensors = dict[str, torch.Tensor]
Calls = dict[str, tuple[Any, dict[str, Any]]]
"""Each component's module and arguments."""
_TOLERANCE = 1e-3  # of an output's largest magnitude
_WIDEST_WINDOW = 1024


class TraceSizes(NamedTuple):
    batch: int
    length: int
    past: int
    source: int


# Tracing fixes any axis of size 1, so those sizes are the ones to check.
TRACED, _CHECKED = TraceSizes(2, 5, 3, 7), (TraceSizes(3, 11, 6, 4), TraceSizes(1, 1, 9, 13), TraceSizes(1, 8, 0, 2))


def checked_sizes(model: Any) -> tuple[TraceSizes, ...]:
    """One is longer than a sliding window, which tracing on a short text might have left out."""
    config = model.config.get_text_config(decoder=True)
    window = getattr(config, "local_attention", None) or getattr(config, "sliding_window", None)
    if not isinstance(window, int) or window > min(_WIDEST_WINDOW, getattr(config, "max_position_embeddings", 0) - 16):
        return _CHECKED
    return (*_CHECKED, TraceSizes(1, window + 8, 3, 2))


def load(folder: Path, embeds: bool) -> Any:
    """With the head that it was saved with, unless only its hidden states are wanted."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise InputError("its weights are quantized; start from the model that they were made from")
    names = [name for name in config.architectures or [] if not embeds or name.endswith("EncoderModel")]
    kind = next((getattr(transformers, name) for name in names if hasattr(transformers, name)), None)
    if kind is None and names:
        raise InputError(f"transformers {transformers.__version__} has no {names[0]}, and we run no repository's code")
    kind = kind or transformers.MODEL_MAPPING[type(config)]
    # A checkpoint may name attention kernels to download, so the choice is ours.
    attention = "sdpa" if kind._supports_sdpa else "eager"
    model, found = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=attention, weights_only=True, output_loading_info=True
    )
    missing = set(found["missing_keys"])
    if getattr(model, "pooler", None) and (embeds or any(name.startswith("pooler.") for name in missing)):
        model.pooler, missing = None, {name for name in missing if not name.startswith("pooler.")}
    if missing:
        raise InputError(f"it has no weights for {min(missing)!r}, which would be random")
    return model.eval()


def token_ids(model: Any, batch: int, length: int) -> torch.Tensor:
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    return torch.randint(vocabulary // 8, vocabulary // 4, (batch, length))


def mask(batch: int, length: int) -> torch.Tensor:
    """With a hole, or tracing leaves the mask out. Every query keeps a key, so every output is defined."""
    ones = torch.ones(batch, length, dtype=torch.int64)
    ones[-1, 1:2] = 0
    return ones


def main_inputs(model: Any, batch: int, length: int) -> Tensors:
    """The text, image or recording that the model, or its encoder, reads."""
    config = getattr(model.config, "encoder", model.config)
    match model.main_input_name:
        case "input_ids":
            inputs = {"input_ids": token_ids(model, batch, length), "attention_mask": mask(batch, length)}
            if getattr(config, "type_vocab_size", 0) > 1:
                inputs["token_type_ids"] = torch.randint(2, (batch, length))
            return inputs
        case "pixel_values":
            side = getattr(config, "image_size", 224)
            sides = (side, side) if isinstance(side, int) else side
            return {"pixel_values": torch.randn(batch, getattr(config, "num_channels", 3), *sides)}
        case "input_features" if hasattr(config, "num_mel_bins"):
            return {"input_features": torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)}
        case "input_values":
            return {"input_values": torch.randn(batch, 1600 * (length + 1))}
    raise InputError(f"we cannot make its input {model.main_input_name!r}")


def difference(graph: str, want: torch.Tensor, got: torch.Tensor) -> float:
    """Relative to the largest magnitude. Raises InputError if it is more than rounding."""
    if want.shape != got.shape:
        raise InputError(f"the exported {graph} gives the shape {tuple(got.shape)}, and PyTorch {tuple(want.shape)}")
    error = float((want - got).abs().max() / want.abs().max().clamp(min=1e-6)) if want.numel() else 0.0
    if not error <= _TOLERANCE:
        raise InputError(f"the exported {graph} differs from PyTorch by {error:.1e} of an output's largest magnitude")
    return error
