"""The libraries that load a folder: which graphs and files each reads, and where it looks for them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from ..errors import InputError
from ..models.export import COMPONENTS, Part
from ..models.settings import Settings

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja", "*.md", "LICENSE*", "NOTICE*")
_SINGLE, _MERGED = ("model",), ("encoder_model", "decoder_model_merged")
_SPLIT = ("encoder_model", "decoder_model", "decoder_with_past_model")
_OLD_DECODER = ("decoder_model_merged",)


@dataclass(frozen=True)
class Loader:
    name: str
    jobs: tuple[tuple[str, ...], ...]
    """The sets of graphs that it loads, the one that it prefers first."""
    layouts: tuple[str, ...] = ("flat",)
    """The exports of a model that generates which it takes: Optimum's inputs and outputs, or transformers' own."""
    subfolder: str = ""

    def choices(self, folder: Path) -> Iterator[list[str]]:
        """The sets of graphs as paths below the folder, whether they are there or not."""
        components = Settings((folder,)).read(COMPONENTS).get("components")
        if "native" in self.layouts and isinstance(components, dict):
            yield [str(entry.get("file")) for entry in components.values() if isinstance(entry, dict)]
        yield from ([f"{place}{stem}.onnx" for stem in job] for place in ("", "onnx/") for job in self.jobs)

    def graphs_in(self, folder: Path) -> list[Path]:
        found = ([folder / name for name in names] for names in self.choices(folder))
        present = (paths for paths in found if paths and all(path.is_file() for path in paths))
        return next((paths for paths in present if self.name != "optimum" or _has_usual_heads(paths[-1])), [])


def _has_usual_heads(decoder: Path) -> bool:
    """Optimum starts a merged decoder with an empty cache of heads that add up to its width. flan-T5's do not."""
    if decoder.stem != _MERGED[-1]:
        return True
    shapes = {spec.name: spec.shape for spec in Part(decoder).signature.inputs}
    match shapes.get("past_key_values.0.decoder.key"), shapes.get("encoder_hidden_states"):
        case (_, int(heads), _, int(size)), (_, _, int(width)):
            return size == width // heads
    return True


LOADERS = {
    loader.name: loader
    for loader in (
        Loader("sentence-transformers", (_SINGLE,)),
        Loader("optimum", (_SINGLE, _MERGED, _SPLIT, _SPLIT[:2], _OLD_DECODER)),
        Loader("transformers", (), ("native",)),
        Loader("transformers.js", (_SINGLE, _MERGED, _OLD_DECODER), subfolder="onnx"),
        Loader("genai", (_SINGLE, _SPLIT), ("flat", "native")),
    )
}


def modules_of(folder: Path) -> list[dict[str, str]]:
    """The steps of a sentence-transformers model, such as pooling and normalization."""
    modules = []
    with suppress(OSError, ValueError, RecursionError):
        modules = json.loads((folder / "modules.json").read_bytes())
    return [module for module in modules if isinstance(module, dict)] if isinstance(modules, list) else []


def module_folders(folder: Path) -> list[str]:
    names = [str(module["path"]) for module in modules_of(folder) if module.get("path")]
    if outside := [name for name in names if PurePosixPath(name).is_absolute() or ".." in Path(name).parts]:
        raise InputError(f"modules.json names the folder {outside[0]!r}, which is outside the model's")
    return names


def embeds(folder: Path) -> bool:
    return any(str(module.get("type")).endswith("Pooling") for module in modules_of(folder))


def reranks(folder: Path) -> bool:
    """Whether it is a cross-encoder of sentence-transformers."""
    settings = Settings((folder,))
    is_marked = any(settings.get(key) for key in ("sentence_transformers", "sbert_ce_default_activation_function"))
    return is_marked or settings.read("config_sentence_transformers.json").get("model_type") == "CrossEncoder"


def small_files(folder: Path) -> list[Path]:
    """The settings, the tokenizer and the licence; never PyTorch's weights or a repository's code."""
    top = set(filter(_is_small, folder.glob("*")))
    below = {path for name in module_folders(folder) for path in (folder / name).glob("*") if path.suffix != ".py"}
    return sorted(path for path in top | below if path.is_file() and path.name[0] != "." and path.name != COMPONENTS)


def _is_small(path: Path) -> bool:
    name = path.name.lower()
    return any(fnmatch(name, pattern.lower()) for pattern in SMALL_FILES) and not name.endswith(".index.json")
