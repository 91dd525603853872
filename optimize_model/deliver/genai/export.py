"""Finds the decoder of an export, and Whisper's encoder, by what their inputs mean."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ...errors import OptionError
from ...models.decoders import EXPORT_AGAIN, cannot_run
from ...models.roles import read_signature
from ...models.settings import Settings
from ...models.signature import Kind, Role, Signature
from ...storage import load_model
from ..folders import Folder

_VISION_TYPES = ("gemma3", "gemma4", "lfm2_vl", "mistral3", "phi3_v", "phi4mm", "qwen2_5_vl", "qwen3_5", "qwen3_vl")


@dataclass(frozen=True)
class Graphs:
    home: Path
    """The folder of config.json and the tokenizer."""
    decoder: Path
    """The model that takes a KV cache."""
    encoder: Path | None = None
    first_step: Path | None = None
    """The model that computes the cross-attention cache."""

    @property
    def models(self) -> list[Path]:
        return [path for path in (self.decoder, self.encoder, self.first_step) if path]


def find(source: Path, output: Path | None) -> Graphs:
    """`source` is the folder, or the decoder in it. Raises InputError or OptionError."""
    folder = source if source.is_dir() else source.parent
    decoders = _Models(Folder(folder, output).models if source.is_dir() else [source])
    decoder = decoders.one("decoder with a KV cache", Role.PAST)
    if decoder is None:
        raise cannot_run(f"{str(source)!r} holds no decoder with a KV cache; {EXPORT_AGAIN}")
    # A repository on the Hub keeps its models in onnx/, below the configuration.
    places = [decoder.parent, folder if source.is_dir() else folder.absolute().parent]
    home = next((place for place in places if (place / "config.json").exists()), folder)
    if decoders.with_role(Role.IMAGE):
        raise _no_vision(Settings((home,)), decoder)
    if not decoders.signatures[decoder].with_role(Role.CROSS_PAST, Role.CONTEXT):
        return Graphs(home, decoder)
    beside = decoders if source.is_dir() else _Models(sorted(folder.glob("*.onnx")))
    encoder, first_step = (
        beside.one("audio encoder", Role.AUDIO),
        beside.one("first decoder step", Role.CONTEXT, decoder),
    )
    if encoder is None or first_step is None:
        raise cannot_run(
            "of the encoder-decoders, GenAI runs only Whisper, which needs the audio encoder and both decoders of "
            "`optimum-cli export onnx --task automatic-speech-recognition-with-past`"
        )
    return Graphs(home, decoder, encoder, first_step)


def _no_vision(settings: Settings, decoder: Path) -> OptionError:
    """A folder for the decoder alone would ignore every image, so it is written only on request."""
    kind, remedy = str(settings.get("model_type")), f"for text alone, give {str(decoder)!r} as INPUT"
    if kind in _VISION_TYPES:
        return OptionError(f"--genai does not write the image processor and the embedding model of a {kind}; {remedy}")
    return cannot_run(f"it prepares images only for {', '.join(_VISION_TYPES)}, and this is a {kind!r}; {remedy}")


class _Models:
    def __init__(self, paths: list[Path]) -> None:
        self.signatures: dict[Path, Signature] = {path: read_signature(load_model(path)) for path in paths}

    def with_role(self, role: Role) -> list[Path]:
        return [path for path, signature in self.signatures.items() if signature.with_role(role)]

    def one(self, title: str, role: Role, last_resort: Path | None = None) -> Path | None:
        """Of several, the one that is neither merged nor quantized."""

        def rank(path: Path) -> tuple[float, bool, bool]:
            signature = self.signatures[path]
            return -signature.precision.itemsize, signature.kind is Kind.MERGED, path == last_resort

        found = self.with_role(role)
        best = [path for path in found if rank(path) == min(map(rank, found))]
        if len(best) > 1:
            names = ", ".join(repr(str(path)) for path in best)
            raise OptionError(f"there is more than one {title} ({names}); give one as INPUT, or move the others away")
        return next(iter(best), None)
